"""Iteration of the equations of `reference.py`, with early exit and several initial states."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kuramoto_hf.ops.loop import State, get_stop_condition, iter_steps, record_steps, run_steps, select_step
from kuramoto_hf.ops.reference import (
    StepWeights,
    compute_displacement,
    compute_energy,
    compute_unnormalized_step,
    normalize_oscillators,
)

# Random features read at most this many components of the drive. Their phases have this standard deviation in
# radians, which decorrelates the occurrences of one token in different contexts.
MAX_RANDOM_FEATURE_INPUTS, RANDOM_PHASE_STD = 64, 8.0
# Initial states that reach the same fixed point differ by rounding error, which must not decide between them.
ENERGY_RELATIVE_TOLERANCE = 1e-4


class Schedule(NamedTuple):
    """The iteration settings of one call. Remote code of earlier releases reads these fields by name."""

    steps: int
    """A scalar CPU tensor if it was sampled in compiled code."""
    tolerance: float = 0.0
    starts: int = 1
    seed: int = 0
    noise: float = 0.0


class TokenInteraction(Protocol):
    """The coupling between tokens. Arguments named `past` are cached values, `(batch, past_length, ...)`."""

    def compute_term(self, x: Tensor, past: Tensor | None) -> Tensor:
        """Return dt times the coupling term, in the shape of `x`."""

    def average_visible(self, values: Tensor, past: Tensor | None) -> Tensor:
        """Return the mean of `values`, `(tokens,)`, over the tokens that each token attends to."""

    def compute_weights(self) -> Tensor:
        """Return the attention weights, `(batch, heads, queries, keys)`."""


class SolverOutput(NamedTuple):
    x: Tensor
    z: Tensor
    """`x` before its normalization."""
    trajectories: Tensor | None = None
    """If recorded, `(tokens, starts, steps + 1, H·N)`."""
    energies: Tensor | None = None
    """If recorded for several initial states, `(tokens, starts)`."""


@torch.compiler.assume_constant_result
def _draw_feature_weights(seed: int, count: int, size: int) -> Tensor:
    generator, shape = torch.Generator().manual_seed(seed), (size, min(size, MAX_RANDOM_FEATURE_INPUTS))
    return torch.stack([torch.randn(shape, generator=generator, device="cpu") for _ in range(count)])


def compute_random_features(drive: Tensor, weights: Tensor) -> Tensor:
    """Return values of mean 0 and variance 1, `(len(weights), tokens)`, for normally distributed `weights`.

    They are a function of each token's drive, so they do not depend on batching, padding or caching.
    """
    directions = normalize_oscillators(drive.detach()).flatten(0, 1)[:MAX_RANDOM_FEATURE_INPUTS]
    size = directions.shape[0]
    phases = weights[:, :size].to(directions) @ directions * (RANDOM_PHASE_STD * (drive.shape[1] / size) ** 0.5)
    return 2**0.5 * phases.sin()


def add_drive_noise(drive: Tensor, noise: float) -> Tensor:
    """Multiply each token's drive by a log-normal factor with standard deviation `noise` in the logarithm."""
    weights = torch.randn(1, MAX_RANDOM_FEATURE_INPUTS, device="cpu")
    return drive * (noise * compute_random_features(drive, weights)).exp()


class OscillatorSystem(NamedTuple):
    """The oscillators of some tokens. `drive` is `(H, N, tokens)`, and `start` broadcasts to it."""

    weights: StepWeights
    drive: Tensor
    start: Tensor
    dt: float
    is_tangent: bool
    interaction: TokenInteraction | None = None

    def compute_step(self, x: Tensor, past: Tensor | None = None) -> Tensor:
        """Return the next state before its normalization."""
        drive = self.drive if self.interaction is None else self.drive + self.interaction.compute_term(x, past)
        return compute_unnormalized_step(self.weights, x, drive, self.is_tangent)

    def compute_energy(self, x: Tensor, past: Tensor | None = None) -> Tensor:
        token_term = 0.0 if self.interaction is None else self.interaction.compute_term(x, past)
        return compute_energy(self.weights, x, self.drive, token_term, self.dt)

    def _create_state(self, start: Tensor, tolerance: float) -> State:
        """Return `(x, z)` or, with a tolerance, `(x, z, has_stopped)`."""
        x = start.expand_as(self.drive)
        return (x, x, torch.zeros_like(x[0, 0], dtype=torch.bool)) if tolerance else (x, x)

    def _advance_state(self, tolerance: float, past: Tensor | None, index: int | Tensor, state: State) -> State:
        """Run one step. `past` is the trajectory of the cached tokens, `(batch, past_length, steps + 1, H·N)`.

        A token stops after the first step in which no token that it attends to moved more than `tolerance`.
        """
        past_x = None if past is None else select_step(past, index, dim=2)
        z = self.compute_step(state[0], past_x)
        if not tolerance:
            return normalize_oscillators(z), z
        z = torch.where(state[2], state[1], z)
        x = normalize_oscillators(z)
        is_moving = (compute_displacement(x, state[0]) > tolerance).to(x.dtype)
        if self.interaction is not None:
            was_moving = None
            if past is not None and past_x is not None:
                difference = (select_step(past, index + 1, dim=2) - past_x).unflatten(-1, x.shape[:2])
                was_moving = (difference.square().sum(-1).amax(-1).sqrt() > tolerance).to(x.dtype)
            is_moving = self.interaction.average_visible(is_moving, was_moving)
        return x, z, state[2] | (is_moving == 0)

    def iter_states(self, steps: int, tolerance: float = 0.0) -> Iterator[Tensor]:
        """Yield `x` after each step from the default initial state, until every token has stopped."""
        step, start = partial(self._advance_state, tolerance, None), self._create_state(self.start, tolerance)
        return (state[0] for state in iter_steps(step, start, steps, get_stop_condition(tolerance)))

    def list_initial_states(self, count: int, seed: int) -> list[Tensor]:
        """Return the default initial state and `count − 1` random ones."""
        if count == 1:
            return [self.start]
        weights = _draw_feature_weights(seed, count - 1, self.drive.shape[0] * self.drive.shape[1])
        features = [compute_random_features(self.drive, weights[index]) for index in range(count - 1)]
        return [self.start, *(normalize_oscillators(each.view(self.drive.shape)) for each in features)]

    def solve(
        self,
        schedule: Schedule,
        grad_steps: int = 0,
        past_trajectories: Tensor | None = None,
        past_energies: Tensor | None = None,
        record: bool = False,
    ) -> SolverOutput:
        """Return each token's final state, from the initial state with the lowest mean energy over its visible tokens.

        `record` also returns the tensors that a later call takes as `past_trajectories` and `past_energies`.
        """
        trajectories, energies = [], []
        best: State = ()
        for index, start in enumerate(self.list_initial_states(schedule.starts, schedule.seed)):
            past = None if past_trajectories is None else past_trajectories[:, :, index]
            step = partial(self._advance_state, schedule.tolerance, past)
            state = self._create_state(start, schedule.tolerance)
            if record:
                state, trajectory = record_steps(step, state, schedule.steps)
                trajectories.append(trajectory.flatten(1, 2).permute(2, 0, 1))
            else:
                state = run_steps(step, state, schedule.steps, grad_steps, get_stop_condition(schedule.tolerance))
            x, z = state[:2]
            if grad_steps and start.requires_grad:
                x = x + 0 * start  # DistributedDataParallel requires a gradient for the parameter `x0`.
            if schedule.starts == 1:
                return SolverOutput(x, z, trajectories[0][:, None] if record else None)
            energies.append(energy := self.compute_energy(x, None if past is None else past[:, :, -1]).detach())
            if self.interaction is not None:
                past_energy = None if past_energies is None else past_energies[..., index]
                energy = self.interaction.average_visible(energy, past_energy)
            best = best or (energy, x, z)
            is_lower = energy < best[0] - ENERGY_RELATIVE_TOLERANCE * best[0].abs()
            best = tuple(torch.where(is_lower, new, old) for new, old in zip((energy, x, z), best, strict=True))
        if record:
            return SolverOutput(best[1], best[2], torch.stack(trajectories, dim=1), torch.stack(energies, dim=1))
        return SolverOutput(best[1], best[2])
