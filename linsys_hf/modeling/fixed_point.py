"""Batched fixed-point iteration of any step function, with early exit. Solving, evaluation and basin maps use it.

Convergence alone does not allow an early exit, because a trajectory can stay within rounding error of a saddle point
for many loops. A converged trajectory exits only if its state repeats exactly, or if the caller's `can_exit` agrees.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from linsys_hf._shared.cuda_graphs import CudaGraphFunction
from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.convergence import has_converged, is_finite, may_have_converged, view_as_array

# The number of loops between checks. Displacement is measured over the whole interval, which accumulates a slow drift.
CONVERGENCE_CHECK_INTERVAL = 4
# A converged trajectory that was not allowed to exit is checked again after this many loops.
EXIT_CHECK_INTERVAL = 8 * CONVERGENCE_CHECK_INTERVAL
MAX_LOOPS = 100_000

# Maps (states, *inputs) to the next states and their integer answers, of shape (batch, k).
StepFunction = Callable[..., tuple[Tensor, Tensor]]
# Maps (states, *inputs, loop_count=...) to the outputs of that many consecutive steps.
MultiStepFunction = Callable[..., Iterable[tuple[Tensor, Tensor]]]
# Maps the indices, states and answers of converged trajectories to whether each one may exit.
ExitCondition = Callable[[np.ndarray, Tensor, Tensor], np.ndarray]


@dataclasses.dataclass
class TrajectoryResults:
    """The first axis of every array is the trajectory. The field names are stored in partial basin maps."""

    answers: np.ndarray  # (trajectories, len(record_loops), k)
    settle_times: np.ndarray  # (trajectories, k): loops before each entry of the answer took its final value
    converged: np.ndarray
    escaped: np.ndarray  # the answer changed after the state had converged
    diverged: np.ndarray  # the state became infinite or NaN, which ended the trajectory
    loops_run: np.ndarray  # 0 until the trajectory has finished; the other fields are valid only then

    @classmethod
    def allocate(cls, count: int, record_count: int, k: int, dtype: DTypeLike = np.int8) -> "TrajectoryResults":
        converged, escaped, diverged = np.zeros((3, count), bool)
        answers, settle_times = np.zeros((count, record_count, k), dtype), np.zeros((count, k), np.int32)
        return cls(answers, settle_times, converged, escaped, diverged, np.zeros(count, np.int32))

    def merge(self, other: "TrajectoryResults") -> None:
        """Copy the trajectories that have run for more loops in `other`."""
        is_longer = other.loops_run > self.loops_run
        for name, array in vars(self).items():
            array[is_longer] = getattr(other, name)[is_longer]


@dataclasses.dataclass
class _Slots:
    """The trajectories in the batch. Times are read from a clock that counts the loops of the whole batch."""

    indices: np.ndarray
    start_times: np.ndarray
    is_active: np.ndarray
    tensors: list[Tensor]  # the states, then the step's inputs
    answers: Tensor
    change_times: Tensor  # (batch, k): the last loop in which each entry of the answer changed

    def rewind_clock(self) -> int:
        """Subtract the earliest start time from all times, and return it. This lets the times use a narrow dtype."""
        offset = int(self.start_times[self.is_active].min())
        self.start_times -= offset
        self.change_times.sub_(offset).clamp_(min=0)
        return offset

    def select(self, slots: np.ndarray) -> "_Slots":
        answers, change_times, *tensors = _select_rows(slots, self.answers, self.change_times, *self.tensors)
        return _Slots(
            self.indices[slots], self.start_times[slots], self.is_active[slots], tensors, answers, change_times
        )


@dataclasses.dataclass
class _Interval:
    """The outputs of up to `CONVERGENCE_CHECK_INTERVAL` consecutive loops."""

    start_time: int
    states: Sequence[Tensor]  # before the first loop, before the last loop, and after it
    divergence_loops: Tensor  # the first loop, from 1, after which the state was not finite; otherwise 0
    answers: Sequence[Tensor]  # after each loop


@dataclasses.dataclass
class BatchedFixedPointSolver:
    """Iterates `step` on a batch of slots, and refills each slot when its trajectory finishes.

    Args:
        get_initial_states: Maps trajectory indices to `(states, *inputs)`.
        record_loops: The loop counts after which answers are recorded, in ascending order. The last is the limit.
        tolerance: A displacement that counts as convergence regardless of the vector's norm.
        early_exit: Whether a converged trajectory may stop before the limit.
        can_exit: Decides for a converged trajectory whose state does not repeat exactly. The default is no.
        compiled_step: Replaces `step` for batches of the initial size.
        use_cuda_graph: Replay each interval as a CUDA graph. `step` must have no side effects.
        multi_step: A faster equivalent of calling `step` repeatedly.
    """

    step: StepFunction
    get_initial_states: Callable[[np.ndarray], Sequence[Tensor]]
    record_loops: Sequence[int]
    batch_size: int
    tolerance: float = 0.0
    early_exit: bool = True
    can_exit: ExitCondition | None = None
    compiled_step: StepFunction | None = None
    use_cuda_graph: bool = False
    multi_step: MultiStepFunction | None = None

    @torch.no_grad()
    def run(self, results: TrajectoryResults, queue: np.ndarray, on_finish: Callable[[int], object] = id) -> None:
        """Fill in `results` for the trajectory indices in `queue`. `on_finish` receives each count of finished ones."""
        if not len(queue):
            return
        slots, queue = self._create_slots(queue[: self.batch_size], results), queue[self.batch_size :]
        eager_steps = self.multi_step or functools.partial(_repeat_step, self.step)
        steps = functools.partial(_repeat_step, self.compiled_step) if self.compiled_step else eager_steps
        run_interval = CudaGraphFunction(_run_interval, self.use_cuda_graph and slots.answers.is_cuda)
        clock, first_deadline, last_deadline = 0, self.record_loops[-1], self.record_loops[-1]
        while True:
            loop_count = min(CONVERGENCE_CHECK_INTERVAL, last_deadline - clock)
            outputs = run_interval(*slots.tensors, multi_step=steps, loop_count=loop_count)
            interval = _Interval(clock, outputs[:3], outputs[3], outputs[4:])
            clock += loop_count
            finished = self._process_interval(results, slots, interval, first_deadline)
            del outputs, interval  # Frees two copies of the states before the next interval.
            if not len(finished):
                continue
            on_finish(len(finished))
            slots.is_active[finished[len(queue) :]] = False
            if len(queue):
                self._refill_slots(slots, finished[: len(queue)], queue[: len(finished)], clock)
                queue = queue[len(finished) :]
            if not len(active := np.flatnonzero(slots.is_active)):
                return
            # A new shape needs a new graph or compilation, so then up to half of the slots may idle.
            keeps_shape = run_interval.is_enabled or steps is not eager_steps
            if len(active) <= (len(slots.indices) // 2 if keeps_shape else len(slots.indices) - 1):
                slots, steps = slots.select(active), eager_steps
            if clock + 2 * self.record_loops[-1] > torch.iinfo(slots.change_times.dtype).max:
                clock -= slots.rewind_clock()
            deadlines = slots.start_times[slots.is_active] + self.record_loops[-1]
            first_deadline, last_deadline = int(deadlines.min()), int(deadlines.max())

    def _create_slots(self, indices: np.ndarray, results: TrajectoryResults) -> _Slots:
        tensors = list(self.get_initial_states(indices))
        answers = torch.from_numpy(results.answers[: len(indices), -1].copy()).to(tensors[0].device)
        start_times, is_active = np.zeros(len(indices), np.int32), np.ones(len(indices), bool)
        change_times = torch.zeros_like(answers, dtype=torch.int16 if self.record_loops[-1] < 10_000 else torch.int32)
        return _Slots(indices.copy(), start_times, is_active, tensors, answers, change_times)

    def _refill_slots(self, slots: _Slots, free_slots: np.ndarray, indices: np.ndarray, clock: int) -> None:
        """The old answers and change times can stay, because a change up to the first loop gives settle time 0."""
        slots.indices[free_slots], slots.start_times[free_slots] = indices, clock
        rows, new_tensors = torch.as_tensor(free_slots, device=slots.answers.device), self.get_initial_states(indices)
        if len(free_slots) == len(slots.indices):
            slots.tensors = list(new_tensors)
        else:
            slots.tensors = [old.index_copy(0, rows, new) for old, new in zip(slots.tensors, new_tensors, strict=True)]

    def _process_interval(
        self, results: TrajectoryResults, slots: _Slots, interval: _Interval, first_deadline: int
    ) -> np.ndarray:
        """Update `slots` and `results`, and return the slots that have finished.

        Work on the whole batch stays on the device. Only slots that may have finished are examined on the host.
        """
        end_time, deadlines = interval.start_time + len(interval.answers), None
        if first_deadline < end_time:
            deadlines = torch.as_tensor(slots.start_times + self.record_loops[-1], device=slots.answers.device)
        _update_change_times(slots, interval, deadlines)
        slots.tensors[0], slots.answers = interval.states[-1], interval.answers[-1]

        if first_deadline <= end_time or len(self.record_loops) > 1:
            candidates = np.flatnonzero(slots.is_active)
        else:
            is_candidate = may_have_converged(interval.states[0], interval.states[-1], self.tolerance)
            is_candidate |= view_as_array(interval.divergence_loops) > 0
            is_candidate = is_candidate.numpy(force=True) if isinstance(is_candidate, Tensor) else is_candidate
            candidates = np.flatnonzero(is_candidate & slots.is_active)
        return self._examine_slots(results, slots, interval, candidates) if len(candidates) else candidates

    def _examine_slots(
        self, results: TrajectoryResults, slots: _Slots, interval: _Interval, candidates: np.ndarray
    ) -> np.ndarray:
        """Update the `results` of the slots `candidates`, and return those that have finished."""
        indices, start_times = slots.indices[candidates], slots.start_times[candidates]
        max_loops = self.record_loops[-1]
        selected = _select_rows(candidates, slots.change_times, interval.divergence_loops)
        change_times, divergence_loops = (tensor.numpy(force=True) for tensor in selected)
        loops_before = interval.start_time - start_times
        loops_after = np.minimum(loops_before + len(interval.answers), max_loops)
        diverged = (divergence_loops > 0) & (loops_before + divergence_loops <= max_loops)
        loops_after[diverged] = (loops_before + divergence_loops)[diverged]
        # NumPy is slow along short contiguous rows, so the trajectories become the innermost axis.
        settle_times = (np.asfortranarray(change_times, np.int32) - start_times[:, None]).clip(0)
        settle_times[diverged] = loops_after[diverged, None] - 1
        settle_time = settle_times.max(1)

        converged = results.converged[indices]
        if converged.any():
            escaped = converged & (settle_time > np.asfortranarray(results.settle_times.take(indices, 0)).max(1))
            results.escaped[indices[escaped]], converged = True, converged & ~escaped
        is_unchanged = (settle_time < loops_before.clip(1)) & (loops_after - loops_before == CONVERGENCE_CHECK_INTERVAL)
        is_due = ~converged | (self.early_exit & (loops_after % EXIT_CHECK_INTERVAL == 0))
        is_finished = diverged | (loops_after == max_loops)
        if len(checked := np.flatnonzero(is_unchanged & is_due & ~diverged)):
            is_converged, exits = self._check_states(indices[checked], candidates[checked], interval)
            converged[checked] |= is_converged
            is_finished[checked] |= exits

        _assign_rows(results.settle_times, indices, settle_times)
        results.converged[indices], results.diverged[indices] = converged, diverged
        recorded = np.flatnonzero(is_finished | (len(self.record_loops) > 1))
        if len(recorded):
            self._record_answers(results, indices[recorded], candidates[recorded], loops_before[recorded], interval)
            results.loops_run[indices[is_finished]] = loops_after[is_finished]
        return candidates[is_finished]

    def _check_states(
        self, indices: np.ndarray, slots: np.ndarray, interval: _Interval
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which of `slots` have converged, and which may exit."""
        first, penultimate, last, answers = _select_rows(slots, *interval.states, interval.answers[-1])
        converged = has_converged(first, penultimate, last, self.tolerance).numpy(force=True)
        if not (self.early_exit and converged.any()):
            return converged, np.zeros_like(converged)
        exits = converged & (last == first).reshape(len(slots), -1).all(1).numpy(force=True)
        if self.can_exit and len(undecided := np.flatnonzero(converged & ~exits)):
            exits[undecided] = self.can_exit(indices[undecided], *_select_rows(undecided, last, answers))
        return converged, exits

    def _record_answers(
        self,
        results: TrajectoryResults,
        indices: np.ndarray,
        slots: np.ndarray,
        loops_before: np.ndarray,
        interval: _Interval,
    ) -> None:
        """Write each record that is not yet final. After an early exit, later records keep the last answer."""
        history = torch.cat(_select_rows(slots, *interval.answers)).numpy(force=True)
        for column, record_loop in enumerate(self.record_loops):
            pending = np.flatnonzero(loops_before < record_loop)
            loops = np.minimum(record_loop - loops_before[pending], len(interval.answers))
            _assign_rows(
                results.answers[:, column], indices[pending], history.take((loops - 1) * len(slots) + pending, 0)
            )


def _repeat_step(
    step: StepFunction, state: Tensor, *inputs: Tensor, loop_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(loop_count):
        state, answer = step(state, *inputs)
        yield state, answer


def _run_interval(
    initial_state: Tensor, *inputs: Tensor, multi_step: MultiStepFunction, loop_count: int
) -> list[Tensor]:
    """Return the tensors of an `_Interval`, as a flat list."""
    first = penultimate = initial_state.clone()  # A step may work in place.
    answers, divergence_loops = [], first.new_zeros(first.shape[0], dtype=torch.uint8)
    for loop, (state, answer) in enumerate(multi_step(initial_state, *inputs, loop_count=loop_count), 1):
        if loop == loop_count - 1:
            penultimate = state.clone()
        answers.append(answer)
        # One sum is far cheaper than a check of each state, but on an accelerator it would synchronize.
        if not (state.is_cpu and math.isfinite(abs(state.sum().item()))):
            divergence_loops.masked_fill_((divergence_loops == 0) & ~is_finite(state), loop)
    return [first, penultimate, state, divergence_loops, *answers]


def _update_change_times(slots: _Slots, interval: _Interval, deadlines: Tensor | None) -> None:
    """Changes at or after a slot's entry of `deadlines` are ignored."""
    times, answers = slots.change_times, [slots.answers, *interval.answers]
    for time, (previous, answer) in enumerate(itertools.pairwise(answers), interval.start_time):
        changed = previous != answer
        if deadlines is not None:
            changed &= deadlines[:, None] > time
        # A masked assignment would mispredict its branches, and the cast from bool is not vectorized.
        times.clamp_min_(changed.view(torch.uint8).to(times.dtype).mul_(time))


def _select_rows(rows: np.ndarray, *tensors: Tensor) -> list[Tensor]:
    """`rows` is strictly ascending."""
    if len(rows) == len(tensors[0]):
        return list(tensors)
    index = torch.as_tensor(rows, device=tensors[0].device)
    return [tensor.index_select(0, index) for tensor in tensors]


def _assign_rows(matrix: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """Do `matrix[rows] = values` with each row as one opaque element, which is much faster for short rows."""
    row_dtype = np.dtype((np.void, matrix.shape[1] * matrix.itemsize))
    matrix.view(row_dtype)[:, 0][rows] = np.ascontiguousarray(values, matrix.dtype).view(row_dtype)[:, 0]


def check_loop_count(loops: int, name: str = "loops") -> None:
    if not isinstance(loops, int | np.integer) or not 1 <= loops <= MAX_LOOPS:
        raise UserError(f"{name} must be an integer from 1 to {MAX_LOOPS:,}, got {loops!r}.")


def check_seed(seed: object) -> int:
    if not isinstance(seed, int | np.integer) or not -(2**63) <= int(seed) < 2**64:
        raise UserError(f"seed must be a 64-bit integer, got {seed!r}.")
    return int(seed)


def resolve_batch_size(batch_size: int | None, state_shape: Sequence[int], device: torch.device) -> int:
    """Validate `batch_size`, or choose one: states should fit in a CPU's cache, and should saturate an accelerator."""
    if batch_size is not None:
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        return batch_size
    element_count = 400_000 * max(1, torch.get_num_threads() // 2) if device.type == "cpu" else 25_000_000
    return max(1, element_count // max(6, math.prod(state_shape)))  # The minimum accounts for a slot's bookkeeping.
