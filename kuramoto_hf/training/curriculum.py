"""A sampler that begins training with the shortest examples, on which coupling learns to follow a single fact."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import RandomSampler, Sampler

# The curriculum takes at most this fraction of a run, and draws from this fraction of the examples.
MAX_RUN_FRACTION, SHORT_FRACTION = 0.25, 0.4


class CurriculumSampler(Sampler[int]):
    """Reorders the first epoch of `sampler`, which still has every example once.

    Args:
        lengths: The token count of each example.
        total_example_count: The number of examples that the run trains on, counting each epoch.
        generator: Shuffles the examples if `sampler` is random. The caller seeds it before each epoch.
    """

    def __init__(
        self, sampler: Sampler[int], lengths: np.ndarray, total_example_count: float, generator: torch.Generator
    ) -> None:
        self.sampler = (
            RandomSampler(range(len(lengths)), generator=generator) if isinstance(sampler, RandomSampler) else sampler
        )
        self.is_short = lengths <= np.quantile(lengths, SHORT_FRACTION)
        self.short_count = int(MAX_RUN_FRACTION * total_example_count)
        self.is_first_epoch = True

    def __len__(self) -> int:
        return len(self.is_short)

    def __iter__(self) -> Iterator[int]:
        order = np.fromiter(self.sampler, dtype=np.int64)
        positions = np.flatnonzero(self.is_short[order])[: self.short_count if self.is_first_epoch else 0]
        # A run that ends within the epoch would otherwise see only long examples after the curriculum.
        end = positions[-1] + 1 if len(positions) else 0
        yield from np.concatenate((order[positions], order[end:], np.delete(order[:end], positions))).tolist()
