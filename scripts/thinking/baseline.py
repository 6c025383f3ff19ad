"""LoRA as the baseline of a coupled block: the same loop, curriculum and optimizer, and at least as many parameters."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from curves import count_correct_answers, format_counts
from examples import Splits, get_data_file, list_tests

from kuramoto_hf.comparison.baselines import add_lora, count_block_parameters
from kuramoto_hf.training.arguments import parse_finetune_arguments
from kuramoto_hf.training.job import open_job
from kuramoto_hf.training.run import TrainingRun

# `add_lora` may miss a parameter count by half of one layer's rank, and LoRA must not have fewer than the block.
PARAMETER_MARGIN = 1.02


def shift_positions_hook(max_shift: int, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In training, move the text to random positions, because the tests reach positions that training does not.

    The question of a pair stays at the start, as does the first token of an encoder's input.
    """
    if not model.training:
        return None
    ids = kwargs["input_ids"]
    indices = torch.arange(ids.shape[1], device=ids.device)
    is_shifted = kwargs["token_type_ids"] > 0 if "token_type_ids" in kwargs else indices >= 0
    is_shifted = torch.where(is_shifted.any(-1, keepdim=True), is_shifted, indices > 0)
    limit = max(0, min(max_shift, model.config.max_position_embeddings - ids.shape[1]))
    shifts = torch.randint(limit + 1, (len(ids), 1), device=ids.device)
    return args, kwargs | {"position_ids": kwargs.get("position_ids", indices) + shifts * is_shifted}


def run_lora(flags: list[str], splits: Splits, directory: Path, learning_rate: float, max_shift: int) -> dict[str, Any]:
    flags = [*flags, "--learning_rate", str(learning_rate), "--save_strategy", "no"]
    with open_job(parse_finetune_arguments([*flags, "--output_dir", f"{directory}-lora"])) as job:
        blocks = job.load_model()
        parameter_count = int(PARAMETER_MARGIN * count_block_parameters(blocks))
        model = add_lora(job.load_base(), parameter_count, list(blocks.active_peft_config.modules_to_save or ()))
        # The curriculum takes a quarter of a run only if its first epoch has that many short examples.
        examples = job.splits.train
        job.splits = replace(job.splits, train=examples.repeat(math.ceil(job.total_example_count / len(examples))))
        run, trained = TrainingRun(job, model), job.task
        if max_shift:
            model.register_forward_pre_hook(partial(shift_positions_hook, max_shift), with_kwargs=True)
        metrics = run.train()
        task = type(trained)(
            trained.arguments, trained.columns, trained.config, trained.processor, labelled=False, state=trained.state
        )
        counts = {}
        for name in "validation", *list_tests(splits):
            arguments = replace(job.arguments.data, train_file=[get_data_file(directory, name)], validation_file=None)
            counts[name] = count_correct_answers(task, model, arguments, splits[name])
            print(f"{name}, LoRA at {learning_rate:g}: {format_counts(counts[name])}", flush=True)
    settings = {"learning_rate": learning_rate, "max_shift": max_shift, "batch_size": job.arguments.total_batch_size}
    result = {"steps": metrics["steps"], "seconds": metrics["train_runtime"], "validation": counts.pop("validation")}
    return settings | result | {"tests": counts}
