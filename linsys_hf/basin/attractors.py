"""The exit condition of a basin map: a trajectory may stop only at a fixed point that was tested for stability."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from linsys_hf._shared.cuda_graphs import CudaGraphFunction
from linsys_hf.modeling.convergence import compute_convergence_thresholds, compute_norms
from linsys_hf.modeling.fixed_point import (
    CONVERGENCE_CHECK_INTERVAL,
    StepFunction,
)

# The radius of a fixed point's neighborhood, in convergence thresholds. A state that converges slowly is still several
# thresholds from its limit when it counts as converged.
RADIUS_MULTIPLE = 32
_DIRECTION_COUNT = 2


class _FixedPoint(NamedTuple):
    state: Tensor  # with a batch axis of size 1, like the other fields
    answer: Tensor
    radii: Tensor  # one for each state vector

    def contains(self, states: Tensor, answers: Tensor) -> Tensor:
        return (compute_norms(states - self.state) <= self.radii).all(1) & (answers == self.answer).all(1)


@dataclasses.dataclass
class AttractorCache:
    """Tests each new fixed point once, and recognizes the trajectories that converge to a stable one.

    The test runs the fixed point and perturbed copies on the boundary of its neighborhood for `loop_count` loops. It
    passes if no answer ever changes and all copies end inside the neighborhood. A saddle point fails, however few
    trajectories reach it. After `capacity` tests, trajectories at other fixed points run to the loop limit.
    """

    step: StepFunction
    loop_count: int
    tolerance: float
    capacity: int
    batch_size: int
    use_cuda_graph: bool = False
    stable: list[_FixedPoint] = dataclasses.field(default_factory=list)
    tested: list[_FixedPoint] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._run_loops = CudaGraphFunction(functools.partial(_run_loops, self.step), self.use_cuda_graph)

    def can_exit(self, indices: np.ndarray, states: Tensor, answers: Tensor) -> np.ndarray:
        is_stable = _match_any(self.stable, states, answers)
        if len(self.tested) < self.capacity and not is_stable.all():
            new_points = self._find_new_points(states[~is_stable], answers[~is_stable])
            self.tested += new_points
            self.stable += (new_stable := self._filter_stable(new_points) if new_points else [])
            is_stable |= _match_any(new_stable, states, answers)
        return is_stable.numpy(force=True)

    def _find_new_points(self, states: Tensor, answers: Tensor) -> list[_FixedPoint]:
        points: list[_FixedPoint] = []
        is_new = ~_match_any(self.tested, states, answers)
        while is_new.any() and len(self.tested) + len(points) < self.capacity:
            first = is_new.nonzero()[0]
            radii = RADIUS_MULTIPLE * compute_convergence_thresholds(states[first], self.tolerance)
            points.append(_FixedPoint(states[first], answers[first], radii))
            is_new &= ~points[-1].contains(states, answers)
        return points

    def _filter_stable(self, points: list[_FixedPoint]) -> list[_FixedPoint]:
        # Each point is repeated once for each of its perturbed copies.
        copies = torch.cat([_perturb(point) for point in points])
        repeated = [
            torch.cat(field).repeat_interleave(len(copies) // len(points), 0) for field in zip(*points, strict=True)
        ]
        passed = []
        for states, *fields in zip(*(tensor.split(self.batch_size) for tensor in (copies, *repeated)), strict=True):
            targets, is_unchanged = _FixedPoint(*fields), torch.ones_like(fields[1], dtype=torch.bool)
            for start in range(0, self.loop_count, CONVERGENCE_CHECK_INTERVAL):
                loop_count = min(CONVERGENCE_CHECK_INTERVAL, self.loop_count - start)
                states, is_unchanged = self._run_loops(states, targets.answer, is_unchanged, loop_count=loop_count)
            passed.append(is_unchanged.all(1) & targets.contains(states, targets.answer))
        is_stable = torch.cat(passed).view(len(points), -1).all(1).tolist()
        return [point for point, passes in zip(points, is_stable, strict=True) if passes]


def _run_loops(
    step: StepFunction, states: Tensor, expected_answers: Tensor, is_unchanged: Tensor, loop_count: int
) -> tuple[Tensor, Tensor]:
    for _ in range(loop_count):
        states, answers = step(states)
        is_unchanged = is_unchanged & (answers == expected_answers)
    return states, is_unchanged


def _match_any(points: list[_FixedPoint], states: Tensor, answers: Tensor) -> Tensor:
    is_match = torch.zeros(len(states), dtype=torch.bool, device=states.device)
    for point in points:
        is_match |= point.contains(states, answers)
    return is_match


def _perturb(point: _FixedPoint) -> Tensor:
    """Return the state, and copies in which every vector is displaced by its radius in opposite random directions."""
    state, generator = point.state, torch.Generator().manual_seed(0)
    dtype = torch.promote_types(state.dtype, torch.float32)
    noise = torch.randn(_DIRECTION_COUNT, *state.shape[1:], dtype=dtype, generator=generator).to(state.device)
    scales = point.radii / compute_norms(noise)
    offsets = (noise.view(*scales.shape, -1) * scales[..., None]).view_as(noise)
    return torch.cat([state, state + offsets, state - offsets]).to(state.dtype)
