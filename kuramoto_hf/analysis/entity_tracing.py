"""The oscillators of entity coupling, in the layout in which `trace` measures those of any block."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kuramoto_hf.modeling.entity_block import advance_entity_state, create_entity_state
from kuramoto_hf.ops.entities import normalize_amplitudes
from kuramoto_hf.ops.loop import get_stop_condition, iter_steps
from kuramoto_hf.ops.solver import Schedule


def _to_unit_oscillators(y: Tensor) -> Tensor:
    """Convert `(batch, tokens, 2·count)` to `(count, 2, batch·tokens)`. An oscillator without amplitude is zero."""
    return normalize_amplitudes(y).flatten(0, 1).unflatten(1, (2, -1)).permute(2, 1, 0)


class TracedEntitySystem:
    def __init__(self, block: Any, embeddings: Tensor, mask: Any, schedule: Schedule) -> None:
        self.system, self.mask = block.build_entity_system(embeddings, mask, schedule)[0], mask
        self.y = self.system.compute_start()
        self.start, self.interaction = _to_unit_oscillators(self.y), self
        # The order parameters of the oscillators with a constant drive, and of those that words drive.
        group_size = len(self.start) // 2
        self.M = torch.eye(2).to(self.y).repeat_interleave(group_size, dim=1) / group_size

    def iter_states(self, steps: int, tolerance: float) -> Iterator[Tensor]:
        step = partial(advance_entity_state, self.system, self.mask, tolerance, None)
        start = create_entity_state(self.system, tolerance)
        for state in iter_steps(step, start, steps, get_stop_condition(tolerance)):
            self.y = state[0]
            yield _to_unit_oscillators(self.y)

    def compute_energy(self, x: Tensor) -> Tensor:
        """Return minus the mean cosine between the latest state `x` and its field."""
        return -(x * _to_unit_oscillators(self.system.compute_step(self.y))).sum(1).mean(0)

    def compute_weights(self) -> Tensor:
        key_count = self.mask.key_count
        return torch.stack((*self.system.compute_edge_weights(key_count), self.system.readout.to_dense(key_count)), 1)

    def compute_drive_norms(self) -> Tensor:
        return self.system.compute_start().norm(dim=-1)
