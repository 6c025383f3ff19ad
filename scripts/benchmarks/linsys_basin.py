"""Basin maps against the reference implementation, which runs every pixel for every loop."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timing
import torch

from linsys_hf import LoopedTransformer, LoopedTransformerConfig, basin, task

sys.path.append(str(Path(__file__).parents[2]))
from tests.linsys.reference import ReferenceModel
from tests.linsys.support import AUTHORS_DATA, DATA, HARD_SYSTEM

IS_CPU = timing.DEVICE == "cpu"


def count_loop_flops(config: LoopedTransformerConfig) -> int:
    """Count the FLOPs of the matrix products, including attention, in one loop of one system."""
    token_count, width = config.num_unknowns * (config.num_unknowns + 4) + 1, config.hidden_size
    return 2 * token_count * width * (4 * width + 2 * (config.intermediate_size or width) + 2 * token_count)


def build_fastest_reference(model: Any, tokens: Any) -> Any:
    sizes, res = ((16, 64, 256), 16) if IS_CPU else ((256, 1024), 32)
    batch_size = timing.find_fastest(sizes, lambda size: ReferenceModel(model, size).compute_field(tokens, res, 2))
    return ReferenceModel(model, batch_size)


def check_agreement(name: str, is_equal: np.ndarray) -> float:
    if (agreement := is_equal.mean()) < 0.995:
        raise AssertionError(f"{name}: only {agreement:.2%} of the pixels match the reference.")
    return timing.round_significant(agreement)


def compare_field(name: str, model: Any, A: Any, b: Any, res: int, loops: int, **options: Any) -> timing.Row:
    """The first call, which includes any compilation, is timed separately."""
    name, tokens, fields = f"{name}, {res} × {res}, {loops} loops", task.encode(A, b), []
    reference = build_fastest_reference(model, tokens)
    compute = partial(basin.compute_field, model, A, b, res=res, loops=loops, progress=False, **options)
    baseline = partial(reference.compute_field, tokens, res, loops)
    first_call_seconds = timing.time_call(lambda: fields.append(compute()))
    (field,), (answers, settle, _) = fields, baseline()
    notes = {
        "agreement": check_agreement(name, (field.answers == answers) & (field.settle == settle)),
        "flops": int(field.loops_run.sum()) * count_loop_flops(model.config),
        "baseline_batch": reference.batch_size,
        "gain_from_early_exit": timing.round_significant(loops / field.loops_run.mean()),
        "first_call_seconds": timing.round_significant(first_call_seconds),
    }
    return timing.compare_calls(name, compute, baseline, rounds=2, warm_up=False, **notes)


def compare_cheap_map(name: str, step: Any, readout: Any, origin: torch.Tensor, axes: torch.Tensor) -> timing.Row:
    res, loops, origin, axes = 1024, 100, origin.to(timing.DEVICE), axes.to(timing.DEVICE)
    name = f"settle_map, {name}, {res} × {res}, {loops} loops"

    def compute_map() -> np.ndarray:
        return basin.settle_map(
            step, readout, origin, axes, res=res, half_width=1.5, loops=loops, progress=False
        ).settle

    def compute_baseline() -> np.ndarray:
        grid = torch.linspace(-1.5, 1.5, res, dtype=torch.float64).float().to(timing.DEVICE)
        initial_states, times = origin + torch.cartesian_prod(grid, grid).to(axes) @ axes, []
        # On a CPU, batches that fit in cache are faster than a single batch.
        for state in initial_states.split(1 << 15 if IS_CPU else len(initial_states)):
            previous = readout(state := step(state))
            settle = torch.zeros_like(previous)
            for loop in range(1, loops):
                answer = readout(state := step(state))
                settle, previous = torch.where(answer != previous, loop, settle), answer
            times.append(settle.view(len(state), -1).amax(1))
        return torch.cat(times).view(res, res).cpu().numpy()

    agreement = check_agreement(name, compute_map() == compute_baseline())
    return timing.compare_calls(name, compute_map, compute_baseline, rounds=11, warm_up=False, agreement=agreement)


def compare_dtype(model: Any, dtype: str) -> timing.Row:
    compute = partial(basin.compute_field, model, *HARD_SYSTEM, res=12, loops=32, half_width=8.0, progress=False)
    field, expected = compute(dtype=dtype), compute()
    return timing.compare_calls(
        f"{dtype} against float32, bundled model, 12 × 12, 32 loops",
        partial(compute, dtype=dtype),
        compute,
        rounds=1,
        warm_up=False,
        same_answer=timing.round_significant(np.mean(field.answers == expected.answers)),
        same_settle_time=timing.round_significant(np.mean(field.settle == expected.settle)),
        converged=timing.round_significant(field.converged.mean()),
    )


def generate_rows() -> Iterator[timing.Row]:
    bundled = basin.load("bundled", timing.DEVICE)
    yield compare_field("whole field, bundled model", bundled, HARD_SYSTEM[0], HARD_SYSTEM[1], 24, 256)
    if (path := AUTHORS_DATA / "small_trained.pt").exists():
        model = basin.load(path, timing.DEVICE, num_attention_heads=6, num_unknowns=3)
        system = json.loads((DATA / "expected_field.json").read_text())
        yield compare_field("whole field, small_trained.pt", model, system["A"], system["b"], 24, 256)
    torch.manual_seed(0)
    model = LoopedTransformer(LoopedTransformerConfig()).to(timing.DEVICE)
    A, b, _ = task.sample_instance(np.random.default_rng(10))
    res, loops = (16, 8) if IS_CPU else (64, 24)
    for mode in ("eager", "compiled"):
        name = f"each loop at full size, random weights, {mode}"
        yield compare_field(name, model, A, b, res, loops, early_exit=False, compile=mode == "compiled")

    roots = torch.exp(2j * torch.pi * torch.arange(3, device=timing.DEVICE) / 3)
    yield compare_cheap_map(
        "Newton's method",
        lambda z: z - (z**3 - 1) / (3 * z**2),
        lambda z: (z[:, None] - roots).abs().argmin(-1),
        torch.tensor(0j),
        torch.tensor([1, 1j]),
    )
    yield compare_cheap_map(
        "a chaotic map that never converges",
        lambda x: 1 - 1.9 * x * x,
        lambda x: (x > 0).long(),
        torch.zeros(2),
        torch.eye(2) / 2,
    )
    if IS_CPU:
        yield from (compare_dtype(bundled, dtype) for dtype in ("float64", "bfloat16"))
        labels = np.random.default_rng(0).integers(0, 50, (1024, 1024))
        yield timing.measure_call(
            "entropies and exponent of a 1024 × 1024 field",
            lambda: (basin.basin_entropy(labels), basin.uncertainty_exponent(labels)),
        )
