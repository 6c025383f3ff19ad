"""Accuracy on the test split, by loop count and by difficulty."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from linsys_hf import task
from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.fixed_point import check_loop_count
from linsys_hf.modeling.solving import run_systems

DEFAULT_LOOPS = (1, 2, 4, 8, 16, 32, 64, 128)
MAX_SYSTEMS = 1_000_000


@dataclass(frozen=True)
class Evaluation:
    """The fraction of systems whose whole answer is correct, for each of `loops`. An empty group has `None`."""

    systems: int
    systems_needing_elimination: int
    loops: list[int]
    accuracy: list[float]
    substitution_accuracy: list[float] | None
    elimination_accuracy: list[float] | None

    def __str__(self) -> str:
        columns = (self.accuracy, self.substitution_accuracy, self.elimination_accuracy)
        lines = [
            f"{self.systems:,} test systems, of which {self.systems_needing_elimination:,} need elimination",
            f"{'loops':>6}{'all':>14}{'substitution':>14}{'elimination':>14}",
        ]
        for index, loops in enumerate(self.loops):
            cells = (f"{column[index]:.2%}" if column else "-" for column in columns)
            lines.append(f"{loops:>6}" + "".join(f"{cell:>14}" for cell in cells))
        return "\n".join(lines)


def evaluate(
    model: PreTrainedModel,
    systems: int = 2048,
    loops: int | Sequence[int] = DEFAULT_LOOPS,
    *,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Evaluation:
    """Sample `systems` systems from the test split, and score the model's answers after each of `loops`.

    A trajectory stops early only if its state repeats exactly, so the scores are those of running every loop.
    """
    record_loops = sorted(set(np.atleast_1d(loops).tolist()))
    for loop_count in record_loops or [0]:
        check_loop_count(loop_count)
    if not 1 <= systems <= MAX_SYSTEMS:
        raise UserError(f"systems must be from 1 to {MAX_SYSTEMS:,}, got {systems:,}.")
    if not 0 <= seed < 2**64 // MAX_SYSTEMS:
        raise UserError(f"seed must be from 0 to {2**64 // MAX_SYSTEMS - 1}, got {seed}.")
    n, p, width = model.config.num_unknowns, model.config.modulus, model.config.hidden_size
    A, b, x = task.sample_batch(np.random.default_rng(seed), systems, "test", n, p)
    generator = torch.Generator()

    def sample_noise(indices: np.ndarray) -> torch.Tensor:
        # Each system has its own seed, so the result is independent of the batch size and of the finishing order.
        seeds = (int(seed) * MAX_SYSTEMS + index for index in indices.tolist())
        return torch.stack([torch.randn(n, width, generator=generator.manual_seed(value)) for value in seeds])

    input_ids = torch.from_numpy(task.encode(A, b, p))
    with tqdm(total=systems, unit="system", delay=2, leave=False, disable=not progress) as progress_bar:
        results = run_systems(model, input_ids, sample_noise, record_loops, batch_size, progress_bar.update)
    is_correct, needs_elimination = (results.answers == x[:, None]).all(-1), task.needs_elimination(A, p)
    groups = (~needs_elimination, needs_elimination)
    group_accuracies = (is_correct[group].mean(0).tolist() if group.any() else None for group in groups)
    accuracy = is_correct.mean(0).tolist()
    return Evaluation(systems, int(needs_elimination.sum()), record_loops, accuracy, *group_accuracies)
