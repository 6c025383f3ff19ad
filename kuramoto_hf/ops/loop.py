"""The step loop, for any step equation, in eager, compiled and exported code."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from kuramoto_hf.ops.dispatch import Backends, is_eager, is_exporting

State = tuple[Tensor, ...]
StepFunction = Callable[[int | Tensor, State], State]
"""Maps the step index and the state to the next state. The tensors that it captures must not alias each other."""

# Compilation time grows with the unrolled step count, so longer loops become one `torch.while_loop`.
MAX_UNROLLED_STEPS = 16


def select_step(trajectory: Tensor, index: int | Tensor, dim: int) -> Tensor:
    """Return `trajectory.select(dim, index)`, for the index that a `StepFunction` receives."""
    if isinstance(index, Tensor):
        return trajectory.index_select(dim, index.to(trajectory.device)[None]).squeeze(dim)
    return trajectory.select(dim, index)


def is_loop_compiled(steps: int | Tensor) -> bool:
    """Return whether `run_steps` emits a `torch.while_loop`, whose graph is the same for every step count."""
    if not torch.compiler.is_compiling() or is_exporting():
        return False
    return isinstance(steps, Tensor) or not has_static_value(steps) or steps > MAX_UNROLLED_STEPS


def _prepare_step(step: StepFunction, state: State, steps: int) -> StepFunction:
    """Return the fastest form of `step` for one loop from `state`. It may overwrite the state that it receives."""
    return Backends.capture_step(step, state, steps) if is_eager() and Backends.capture_step is not None else step


def get_stop_condition(tolerance: float) -> Callable[[State], Tensor] | None:
    """Return `is_converged` for a state whose last tensor is `has_stopped`, or `None` if `tolerance` is 0."""
    return (lambda state: state[-1].all()) if tolerance else None


def iter_steps(
    step: StepFunction, state: State, steps: int, is_converged: Callable[[State], Tensor] | None = None
) -> Iterator[State]:
    """Yield the state after each step, until `is_converged`."""
    for index in range(steps):
        yield (state := step(index, state))
        if is_converged is not None and is_converged(state):
            return


def run_steps(
    step: StepFunction,
    state: State,
    steps: int | Tensor,
    grad_steps: int = 0,
    is_converged: Callable[[State], Tensor] | None = None,
) -> State:
    """Apply `step` to `state` `steps` times.

    Args:
        steps: An integer or, in compiled code, a scalar CPU tensor.
        grad_steps: Backpropagate through only this many final steps; 0 means all.
        is_converged: Returns a boolean scalar that permits an early exit. `step` must leave a converged state
            unchanged, because unrolled graphs run every step.
    """
    if is_loop_compiled(steps):
        return _run_compiled_steps(step, state, steps, grad_steps, is_converged)
    can_exit, step = is_eager(), _prepare_step(step, state, int(steps))
    for index in range(steps):
        with torch.no_grad() if 0 < grad_steps < steps - index else nullcontext():
            state = step(index, state)
        if can_exit and is_converged is not None and is_converged(state):
            break
    return state


def record_steps(step: StepFunction, state: State, steps: int) -> tuple[State, Tensor]:
    """Return the final state, and the detached `state[0]` before each step and after the last, stacked on axis 0."""
    if not is_loop_compiled(steps):
        trajectory, prepared = [state[0].detach()], _prepare_step(step, state, steps)
        for index in range(steps):
            state = prepared(index, state)
            trajectory.append(state[0].detach() if prepared is step else state[0].clone())
        return state, torch.stack(trajectory)

    def step_and_record(index: int | Tensor, carried: State) -> State:
        following = step(index, carried[1:])
        position = torch.as_tensor(index + 1, device=following[0].device)[None]
        return carried[0].index_copy(0, position, following[0].detach()[None]), *following

    carried = run_steps(step_and_record, (state[0].detach().expand(steps + 1, *state[0].shape), *state), steps)
    return carried[1:], carried[0]


def _run_compiled_steps(
    step: StepFunction,
    state: State,
    steps: int | Tensor,
    grad_steps: int,
    is_converged: Callable[[State], Tensor] | None,
) -> State:
    def copy_state(state: State) -> State:
        # `while_loop` requires equal strides in every iteration, and no aliasing.
        return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in state)

    def run_range(start: Tensor, stop: Tensor, state: State) -> State:
        def should_continue(index: Tensor, *state: Tensor) -> Tensor:
            return index < stop if is_converged is None else (index < stop) & ~is_converged(state).cpu()

        def run_body(index: Tensor, *state: Tensor) -> State:
            return index + 1, *copy_state(step(index, state))

        return tuple(torch.while_loop(should_continue, run_body, (start, *copy_state(state)))[1:])

    # The counter is on the CPU, so that testing it does not synchronize with an accelerator.
    zero = torch.zeros((), dtype=torch.long, device="cpu")
    stop = zero + steps
    if not (grad_steps and torch.is_grad_enabled()):
        return run_range(zero, stop, state)
    boundary = (stop - grad_steps).clamp_min(0)
    with torch.no_grad():
        truncated = run_range(zero, boundary, tuple(tensor.detach() for tensor in state))
    state = tuple(torch.where(boundary > 0, new, old) for new, old in zip(truncated, state, strict=True))
    return run_range(boundary, stop, state)
