"""Muon for matrices and AdamW for other parameters, combined into the single optimizer that Trainer expects.

`torch.optim.Muon` accepts only matrices and always computes in bfloat16, which many CPUs emulate slowly.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices`, shape (count, rows, columns), near 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


class MuonWithAdamW(torch.optim.AdamW):
    """Parameter groups with `muon=True` take orthogonalized Nesterov steps.

    Such a group may set its `momentum`, and `rms`, the root mean square of an update divided by the learning rate.
    """

    def _apply_muon_update(self, group: dict[str, Any]) -> None:
        momentum, weights_by_shape = group.get("momentum", 0.95), defaultdict(list)
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            # `AdamW.load_state_dict` expects a step count in every state.
            if not (state := self.state[weight]):
                state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
            weights_by_shape[weight.shape, weight.device].append(weight)
        # On a GPU, a `_foreach` call updates many weights in one kernel launch.
        for (shape, _), weights in weights_by_shape.items():
            gradients = [weight.grad for weight in weights]
            averages = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(averages, gradients, 1 - momentum)
            updates = orthogonalize(torch.stack(torch._foreach_lerp(gradients, averages, momentum)))
            step_size = group["lr"] * group.get("rms", 0.2) * max(shape) ** 0.5
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(weights, (updates * step_size).contiguous().unbind())

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups: list[dict[str, Any]] = self.param_groups
        for group in (group for group in groups if group.get("muon")):
            self._apply_muon_update(group)
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups
