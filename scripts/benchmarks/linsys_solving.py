"""Solving and evaluating with the bundled model, for one system and for many, and startup costs."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import timing
import torch
from linsys_basin import HARD_SYSTEM, IS_CPU, build_fastest_reference, check_agreement

from linsys_hf import WrongAnswerWarning, basin, evaluate, task
from linsys_hf.modeling.evaluation import DEFAULT_LOOPS

LOOPS = DEFAULT_LOOPS[-1]


def generate_rows() -> Iterator[timing.Row]:
    warnings.simplefilter("ignore", WrongAnswerWarning)
    model = basin.load("bundled", timing.DEVICE)
    reference = build_fastest_reference(model, task.encode(*HARD_SYSTEM))
    A, b, _ = task.sample_batch(np.random.default_rng(0), 500, "test", n=3)
    noise = 0.1 * torch.randn(3, model.config.hidden_size, generator=torch.Generator().manual_seed(0))

    def solve_with_reference(batches: list[slice]) -> list[np.ndarray]:
        inputs = (torch.from_numpy(task.encode(A[batch], b[batch])).to(timing.DEVICE) for batch in batches)
        histories = (reference.decode_digits(ids, noise.expand(len(ids), -1, -1), LOOPS) for ids in inputs)
        return [history[:, -1].cpu().numpy() for history in histories]

    def solve(batches: list[slice]) -> list[np.ndarray]:
        return [model.solve(A[batch], b[batch], max_loops=LOOPS).x for batch in batches]

    check_agreement("solve", (solve([slice(200)])[0] == solve_with_reference([slice(200)])[0]).all(1))
    jobs = {
        "solve 1 that does not converge": ([slice(1)], 9),
        "solve 20, one at a time": ([slice(index, index + 1) for index in range(20)], 2),
        "solve 500": ([slice(500)], 2),
    }
    for name, (batches, rounds) in jobs.items():
        calls = partial(solve, batches), partial(solve_with_reference, batches)
        yield timing.compare_calls(f"{name}, against {LOOPS} reference loops", *calls, rounds=rounds, warm_up=False)
    yield timing.measure_call(f"evaluate 2,048, {LOOPS} loops", partial(evaluate, model, progress=False), rounds=1)
    if not IS_CPU:
        return

    with tempfile.TemporaryDirectory() as directory:
        yield timing.measure_call("save_pretrained", lambda: model.save_pretrained(directory))
        yield timing.measure_call("from_pretrained", lambda: basin.load(directory))
    system = str([[*row, value] for row, value in zip(*HARD_SYSTEM, strict=True)])
    programs = {
        "imports transformers' PreTrainedModel": "from transformers import PreTrainedModel",
        "runs linsys solve": f"from linsys_hf.cli import main; main(['solve', '{system}', '--model=bundled'])",
    }
    for name, code in programs.items():
        run = partial(subprocess.run, [sys.executable, "-c", code], check=True, capture_output=True)
        yield timing.measure_call(f"a new process that {name}", run, rounds=1)
