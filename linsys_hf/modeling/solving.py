"""Solving linear systems with a looped transformer, and verifying its answers."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from linsys_hf._shared.cuda_graphs import has_hooks
from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.fixed_point import (
    BatchedFixedPointSolver,
    MultiStepFunction,
    StepFunction,
    TrajectoryResults,
    check_loop_count,
    check_seed,
    resolve_batch_size,
)
from linsys_hf.task.parsing import parse_system
from linsys_hf.task.systems import Integers, as_system, encode, solve

DEFAULT_MAX_LOOPS = 512


class WrongAnswerWarning(UserWarning):
    """The model's answer does not satisfy the system."""


@dataclass(frozen=True, eq=False)
class Solution:
    """The model's answer and its verification. For a batch of systems, each field has one entry per system."""

    x: Integers
    correct: bool | np.ndarray  # whether A x = b
    exact: Integers  # the solution by Gaussian elimination
    converged: bool | np.ndarray  # whether the state converged within `max_loops`
    loops: int | np.ndarray  # loops run
    settle_time: int | np.ndarray  # loops before the answer took its final value

    def __str__(self) -> str:
        if self.x.ndim > 1:
            return f"{np.sum(self.correct):,} of {np.size(self.correct):,} systems solved correctly."
        check = "Correct: A x = b." if self.correct else f"WRONG: A x is not b. The solution is {self.exact.tolist()}."
        convergence = "had converged" if self.converged else "had not converged"
        return (
            f"x = {self.x.tolist()}\n{check}\n"
            f"The answer was final from loop {self.settle_time + 1}, and the state {convergence} at loop {self.loops}."
        )


def decode_digits(logits: Tensor, modulus: int) -> Tensor:
    return logits[..., :modulus].argmax(-1).to(torch.int8)


def make_step_function(model: PreTrainedModel) -> StepFunction:
    """Return one loop of `model` with its decoded digits. It is an ordinary call, so hooks and adapters apply."""
    n, p = model.config.num_unknowns, model.config.modulus

    def step(state: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        input_ids = input_ids.expand(len(state), -1)
        output = model(input_ids, loops=1, initial_state=state, logits_to_keep=n, skip_padding_check=True)
        return output.last_hidden_state, decode_digits(output.logits, p)

    return step


def make_multi_step_function(model: Any) -> MultiStepFunction | None:
    """Return loops that embed and decode once for all of them, or `None` if that would skip a custom `forward`."""
    if getattr(model, "stock_forward", None) != model.forward:
        return None
    n, p = model.config.num_unknowns, model.config.modulus

    def run_steps(state: Tensor, input_ids: Tensor, loop_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        embedded = model.wte(input_ids)
        rotary = model.resolve_rotary_table(embedded, None)
        states = [state := model.loop(state.to(embedded), embedded, rotary, None) for _ in range(loop_count)]
        digits = decode_digits(model.compute_logits(torch.stack([each[:, -n:] for each in states])), p)
        return zip(states, digits.unbind(), strict=True)

    return run_steps


@contextlib.contextmanager
def use_eval_mode(model: PreTrainedModel) -> Iterator[None]:
    """Disable the dropout of any adapters, and restore the mode of each module afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def pad_slot_states(slot_states: Tensor, token_count: int) -> Tensor:
    """Extend the states of the answer slots, shape (..., n, width), to all tokens by prepending zeros."""
    return F.pad(slot_states, (0, 0, token_count - slot_states.shape[-2], 0))


def run_systems(
    model: PreTrainedModel,
    input_ids: Tensor,
    sample_noise: Callable[[np.ndarray], Tensor],
    record_loops: Sequence[int],
    batch_size: int | None = None,
    on_finish: Callable[[int], object] = id,
    **solver_options: Any,
) -> TrajectoryResults:
    """Run one trajectory for each row of `input_ids`. `sample_noise` maps row indices to standard normal noise."""
    config, (count, token_count) = model.config, input_ids.shape

    def get_initial_states(indices: np.ndarray) -> tuple[Tensor, Tensor]:
        slot_states = (config.init_std * sample_noise(indices)).to(model.device, model.dtype)
        return pad_slot_states(slot_states, token_count), input_ids[indices].to(model.device)

    # Hooks must see every loop as a call of the model, and may keep its tensors for use with autograd.
    has_no_hooks = not has_hooks(model)
    solver = BatchedFixedPointSolver(
        make_step_function(model),
        get_initial_states,
        record_loops,
        resolve_batch_size(batch_size, (token_count, config.hidden_size), model.device),
        use_cuda_graph=has_no_hooks,
        multi_step=make_multi_step_function(model) if has_no_hooks else None,
        **solver_options,
    )
    results = TrajectoryResults.allocate(count, len(record_loops), config.num_unknowns)
    with use_eval_mode(model), torch.inference_mode(has_no_hooks):
        solver.run(results, np.arange(count), on_finish)
    if results.diverged.any():
        raise UserError("The state became infinite or NaN, so there is no answer. The weights may be corrupt.")
    return results


def parse_and_validate_system(
    config: PreTrainedConfig, A: ArrayLike | str, b: ArrayLike | None
) -> tuple[Integers, Integers, Integers]:
    """Return A, b and the exact solution. If `b` is `None`, `A` is text or the augmented matrix."""
    if isinstance(A, str) and b is None:
        A, b = parse_system(A)
    elif b is None:
        augmented = np.array(A.tolist() if hasattr(A, "tolist") else A, dtype=object)
        if augmented.ndim < 2 or augmented.shape[-1] != augmented.shape[-2] + 1:
            raise UserError(f"Pass A and b, or an augmented matrix of shape (n, n + 1); got shape {augmented.shape}.")
        A, b = augmented[..., :-1], augmented[..., -1]
    matrix, rhs = as_system(A, b, config.modulus)
    if rhs.shape[-1] != config.num_unknowns:
        raise UserError(f"This model solves systems of {config.num_unknowns} unknowns, but this has {rhs.shape[-1]}.")
    return matrix, rhs, solve(matrix, rhs, config.modulus)


def solve_systems(
    model: PreTrainedModel, A: ArrayLike | str, b: ArrayLike | None, max_loops: int, seed: int
) -> Solution:
    """See `LoopedTransformer.solve`."""
    check_loop_count(max_loops, "max_loops")
    matrix, rhs, exact = parse_and_validate_system(model.config, A, b)
    n, p = model.config.num_unknowns, model.config.modulus
    input_ids = torch.from_numpy(encode(matrix.reshape(-1, n, n), rhs.reshape(-1, n), p))
    # All systems share the noise, so that a system has the same answer alone and in any batch.
    noise = torch.randn(n, model.config.hidden_size, generator=torch.Generator().manual_seed(check_seed(seed)))

    def is_correct(indices: np.ndarray, states: Tensor, answers: Tensor) -> np.ndarray:
        """A wrong answer does not exit early, because it may be a saddle point that the state will leave."""
        return (answers.numpy(force=True) == exact.reshape(-1, n)[indices]).all(1)

    results = run_systems(
        model, input_ids, lambda indices: noise.expand(len(indices), -1, -1), [max_loops], can_exit=is_correct
    )
    x = results.answers.reshape(rhs.shape).astype(np.int64)
    fields = {
        "correct": (x == exact).all(-1),
        "converged": results.converged,
        "loops": results.loops_run,
        "settle_time": results.settle_times.max(-1),
    }
    if wrong_count := np.sum(~fields["correct"]):
        message = f"The model's answer is wrong for {wrong_count:,} of {len(input_ids):,} systems."
        warnings.warn(f"{message} See `.correct` and `.exact`.", WrongAnswerWarning, stacklevel=3)
    fields = {name: array.reshape(rhs.shape[:-1]) if rhs.ndim > 1 else array.item() for name, array in fields.items()}
    return Solution(x=x, exact=exact, **fields)
