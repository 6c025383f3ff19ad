"""Sampling, and a training step of the looped model against the reference implementation."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import timing
import torch
from linsys_basin import IS_CPU, ReferenceModel, count_loop_flops
from torch.nn import functional as F

from linsys_hf import task
from linsys_hf.training.recipe import build_arguments
from linsys_hf.training.run import build_model
from linsys_hf.training.trainer import LinsysTrainer


def compare_training_step(name: str, loops: int, calls: int, bf16: bool = False, **flags: Any) -> timing.Row:
    """Time forward and backward. The optimizer step is the same for both, and is excluded."""
    with tempfile.TemporaryDirectory() as directory:
        flags |= {"bf16": False, "hint_weight": 0.0, "convergence_weight": 0.0}
        recipe, args = build_arguments(output_dir=directory, **flags)
        name += ", compiled" if args.torch_compile else ", uncompiled"
        model = build_model(recipe)
        trainer = LinsysTrainer(model, recipe, args)
    reference, batch = ReferenceModel(model), trainer.train_dataset[0] | {"loops": loops}
    n, device = recipe.num_unknowns, args.device
    input_ids, answers = batch["input_ids"].to(device), batch["labels"][:, -n:].to(device)
    # As accelerate applies it, but without its process-wide state.
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=bf16)
    model.forward = autocast(model.forward)  # type: ignore[method-assign]

    def run_baseline(size: int) -> None:
        generator = torch.Generator(device).manual_seed(batch["noise_seed"])
        noise = 0.1 * torch.randn(len(input_ids), n, recipe.hidden_size, generator=generator, device=device)
        for ids, slots, labels in zip(input_ids.split(size), noise.split(size), answers.split(size), strict=True):
            logits = autocast(reference.compute_slot_logits)(ids, slots, loops).flatten(0, 1).float()
            (F.cross_entropy(logits, labels.flatten(), reduction="sum") / answers.numel()).backward()

    run_step = partial(trainer.training_step, model, batch)
    first_call_seconds = timing.time_call(run_step)
    run_step()  # Captures the CUDA graph, if one is used.
    model.zero_grad()
    run_step()
    run_baseline(len(input_ids))
    for key, weight in model.named_parameters():
        expected = reference.weights[key].grad
        torch.testing.assert_close(weight.grad, expected, atol=(0.1 if bf16 else 1e-3) * expected.abs().max(), rtol=0)
    size = timing.find_fastest({len(input_ids), len(input_ids) // 4}, run_baseline)
    notes = {
        "flops": recipe.batch_size * count_loop_flops(model.config) * (loops + 2 * min(loops, recipe.grad_loops)),
        "bf16": bf16,
        "baseline_batch": size,
        "first_call_seconds": timing.round_significant(first_call_seconds),
        "cuda_graph": any(trainer.graphed_gradients.graphs.values()),
    }
    return timing.compare_calls(name, run_step, partial(run_baseline, size), calls=calls, warm_up=False, **notes)


def generate_rows() -> Iterator[timing.Row]:
    yield compare_training_step("training step, small preset, batch 64, 6 loops", 6, 10, preset="small")
    if not IS_CPU:
        yield compare_training_step("training step, published model, batch 1024, 16 loops, bfloat16", 16, 2, bf16=True)
        return
    # At the recipe's batch size of 1,024, the reference keeps over 12 GB for its backward pass.
    yield compare_training_step("training step, published model, batch 64, 16 loops", 16, 1, batch_size=64)
    rng = np.random.default_rng(0)
    for split, size in (("train", 1024), ("test", 2048)):
        row = timing.measure_call(
            f"sample_batch, {size:,} of the {split} split", partial(task.sample_batch, rng, size, split)
        )
        yield row | {"instances_per_second": timing.round_significant(size / row["seconds"])}
    yield timing.measure_call("sample_instance", lambda: task.sample_instance(rng), calls=200)
