"""Finite-time Lyapunov exponents: the growth rate of small differences between initial states."""

from collections.abc import Callable

import torch
from torch import Tensor

from linsys_hf._shared.errors import UserError


def compute_finite_time_exponent(
    step: Callable[[Tensor], Tensor], states: Tensor, directions: Tensor, steps: int
) -> Tensor:
    """Return ln(s) / steps for tensor state, where s is the largest singular value of the Jacobian of `steps` steps.

    Args:
        step: Maps states to states. It need not be differentiable, and should compute in float64.
        states: Shape (batch, ...).
        directions: Shape (k, ...), orthonormal. The Jacobian is restricted to the space that they span.
        steps: How many times to apply the map.
    """
    if steps < 1:
        raise UserError(f"steps must be at least 1, got {steps}.")
    if states.is_complex():
        states, directions = (torch.view_as_real(tensor.resolve_conj()) for tensor in (states, directions))
        return compute_finite_time_exponent(
            lambda state: torch.view_as_real(step(torch.view_as_complex(state)).resolve_conj()),
            states,
            directions,
            steps,
        )
    if states.dtype != torch.float64:
        raise UserError(f"The finite differences require float64 states, got {states.dtype}.")
    batch, k = len(states), len(directions)
    state, frame = states.flatten(1), directions.to(states).flatten(1).expand(batch, -1, -1)
    # The accumulated Jacobian is exp(log_scale) · frameᵀ · triangular, with the scale factored out against overflow.
    triangular = torch.eye(k).to(states).expand(batch, -1, -1)
    log_scale = states.new_zeros(batch)
    for _ in range(steps):
        # Perturbations are rescaled to this norm after every step, so they stay in the linear regime.
        epsilon = 1e-8 * state.norm(dim=1).clamp(min=1)[:, None, None]
        points = torch.cat([state[:, None], state[:, None] + epsilon * frame], dim=1)
        outputs = step(points.reshape(-1, *states.shape[1:])).reshape(batch, k + 1, -1)
        state = outputs[:, 0]
        basis, stretch = torch.linalg.qr(((outputs[:, 1:] - outputs[:, :1]) / epsilon).mT)
        frame, triangular = basis.mT, stretch @ triangular
        norm = triangular.norm(dim=(1, 2))
        triangular, log_scale = triangular / norm.clamp(min=1e-300)[:, None, None], log_scale + norm.log()
    # log_scale is NaN for a diverged trajectory. The SVD would raise on NaN inputs.
    return (torch.linalg.svdvals(triangular.nan_to_num(0, 0, 0))[:, 0].log() + log_scale) / steps
