"""Access to blocks built by the remote code that release 0.3.0 published, whose methods have other names."""

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor


class ReleasedSystem:
    """Presents the oscillators of one call of such a block as an `OscillatorSystem`."""

    def __init__(self, block: Any, h: Tensor, kwargs: dict[str, Any]) -> None:
        mask = None
        if block.couple_tokens:
            mask_class = sys.modules[type(block).__module__].Visibility
            mask = mask_class.of(kwargs["attention_mask"], kwargs["is_causal"], h.shape[1], 0, h.device)
        self.system = system = block.system(h, mask)[0]
        self.drive, self.start = system.drive, system.start
        self.compute_step, self.compute_energy = system.push, system.energy
        self.interaction = system.graph and SimpleNamespace(compute_weights=system.graph.weights)

    def iter_states(self, steps: int, tolerance: float = 0.0) -> Iterator[Tensor]:
        return (x for x, _ in self.system.states(steps, tolerance=tolerance))
