"""A block that couples the mentions of entities across a text, and then applies the per-token block."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kuramoto_hf.modeling.cache import OscillatorCache
from kuramoto_hf.modeling.entity_graph import OSCILLATOR_COUNT, EntityGraphBuilder
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.modeling.projection import ScaledProjection
from kuramoto_hf.modeling.text_block import TextBlock
from kuramoto_hf.modeling.token_history import TokenHistory
from kuramoto_hf.ops.dispatch import is_exporting
from kuramoto_hf.ops.entities import (
    MIN_AMPLITUDE,
    MIN_TRAINING_AMPLITUDE,
    EntitySystem,
    compute_phase_displacement,
    normalize_amplitudes,
)
from kuramoto_hf.ops.loop import State, get_stop_condition, is_loop_compiled, record_steps, run_steps, select_step
from kuramoto_hf.ops.reference import upcast_to_float32
from kuramoto_hf.ops.solver import Schedule
from linsys_hf._shared.errors import UserError

READOUT_GAIN = 9.0


def advance_entity_state(
    system: EntitySystem, mask: AttentionMask, tolerance: float, past: Tensor | None, index: int | Tensor, state: State
) -> State:
    """Run one step on `(y,)` or, with a tolerance, on `(y, has_stopped)`. `past` is `(batch, keys, steps + 1, size)`.

    A token stops after the first step in which no token that it attends to moved more than `tolerance`.
    """

    def prepend_past(y: Tensor, step: int | Tensor) -> Tensor:
        return y if past is None else torch.cat((select_step(past, step, dim=2), y), dim=1)

    previous = prepend_past(state[0], index)
    y = system.compute_step(previous)
    if not tolerance:
        return (y,)
    y = torch.where(state[1][..., None], state[0], y)
    is_moving = compute_phase_displacement(prepend_past(y, index + 1), previous) > tolerance
    return y, state[1] | (mask.sum_visible(is_moving.to(y.dtype)) <= 0)


def create_entity_state(system: EntitySystem, tolerance: float) -> State:
    start = system.compute_start()
    return (start, torch.zeros_like(start[..., 0], dtype=torch.bool)) if tolerance else (start,)


class EntityBlock(TextBlock):
    """Adds the phases that reach each token to its hidden state.

    `steps`, `grad_steps` and `drive_noise` apply to the coupling, and the other settings to the per-token block.
    """

    def __init__(
        self, d_model: int, embedding_size: int, device: torch.device | str | None = None, **settings: Any
    ) -> None:
        super().__init__(d_model, device, **settings)
        factory: dict[str, Any] = {"device": device, "dtype": self.J.dtype}
        self.graph = EntityGraphBuilder(embedding_size, **factory)
        self.readout = ScaledProjection(2 * OSCILLATOR_COUNT, d_model, 0.0, READOUT_GAIN, **factory)

    def sample_schedule(self) -> Schedule:
        """Sample the step count uniformly from `steps / 4` to `steps`, from the global CPU generator."""
        count: Any = torch.randint(max(self.steps // 4, 1), self.steps + 1, (), device="cpu")
        steps = count if torch.compiler.is_compiling() else int(count)
        return Schedule(steps, noise=self.drive_noise or 0.0)

    def build_entity_system(
        self,
        embeddings: Tensor,
        mask: AttentionMask,
        schedule: Schedule,
        cache: OscillatorCache | None = None,
        is_pruned: bool = True,
    ) -> tuple[EntitySystem, TokenHistory]:
        mask.check_ranges()
        history = TokenHistory({} if cache is None else cache.get_past(), mask, embeddings.shape[0])
        if history.past and not mask.is_causal:
            raise UserError('coupling="entity" requires causal attention to use a cache. Pass use_cache=False.')
        embeddings = embeddings.to(upcast_to_float32(self.J))
        return self.graph(embeddings, history, schedule.noise, is_pruned), history

    def _solve(
        self,
        system: EntitySystem,
        history: TokenHistory,
        mask: AttentionMask,
        schedule: Schedule,
        cache: OscillatorCache | None,
    ) -> Tensor:
        """Return the oscillators that each token reads."""
        past = history.past.get("trajectories")
        step = partial(advance_entity_state, system, mask, schedule.tolerance, past)
        state = create_entity_state(system, schedule.tolerance)
        if cache is None:
            y = run_steps(step, state, schedule.steps, self.grad_steps, get_stop_condition(schedule.tolerance))[0]
        else:
            (y, *_), trajectories = record_steps(step, state, schedule.steps)
            y = y if past is None else torch.cat((past[:, :, -1], y), dim=1)
            cache.append(history.new | {"trajectories": trajectories.movedim(0, 2)})
        return system.readout.aggregate(y)

    def get_per_token_schedule(self, schedule: Schedule) -> Schedule:
        return Schedule(self.per_token_steps)

    def compute_coupling_update(
        self, h: Tensor, embeddings: Tensor, schedule: Schedule, mask: AttentionMask, cache: OscillatorCache | None
    ) -> Tensor:
        update = self._compute_update(embeddings, mask, schedule, cache, is_pruned=not self.training)
        if self.training or not update.requires_grad or cache is not None or is_exporting():
            return update
        # Pruned drives have no gradient, so a loop that never calls `train()` gets that of the whole graph.
        unpruned = self._compute_update(embeddings, mask, schedule, None, is_pruned=False)
        return update.detach() + (unpruned - unpruned.detach())

    def _compute_update(
        self,
        embeddings: Tensor,
        mask: AttentionMask,
        schedule: Schedule,
        cache: OscillatorCache | None,
        is_pruned: bool,
    ) -> Tensor:
        system, history = self.build_entity_system(embeddings, mask, schedule, cache, is_pruned)
        solve = partial(self._solve, system, history, mask, schedule, cache)
        if cache is None and self._should_recompute_steps(system.drive, schedule):
            solve = partial(checkpoint, solve, use_reentrant=False, preserve_rng_state=False)
        return self.readout(normalize_amplitudes(solve(), MIN_AMPLITUDE if is_pruned else MIN_TRAINING_AMPLITUDE))

    def _should_recompute_steps(self, drive: Tensor, schedule: Schedule) -> bool:
        """Return whether there are more steps than in training, whose states the backward pass then recomputes."""
        if not drive.requires_grad or self.grad_steps or is_exporting() or is_loop_compiled(schedule.steps):
            return False
        return schedule.steps > self.steps
