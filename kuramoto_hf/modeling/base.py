"""The behavior that all blocks share, whatever their equations."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from kuramoto_hf.modeling.cache import OscillatorCache
from kuramoto_hf.modeling.config import check_count
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.modeling.schedule import ScheduleOverrides, sample_training_schedule
from kuramoto_hf.ops.solver import Schedule
from linsys_hf._shared.errors import UserError


def disable_autocast(device: torch.device, except_dtype: torch.dtype | None = None) -> AbstractContextManager[Any]:
    """Return a context without autocast, unless its dtype is `except_dtype`."""
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != except_dtype:
        return torch.autocast(kind, enabled=False)
    return nullcontext()


class OscillatorBlock(nn.Module):
    """Base class that resolves the schedule, the mask and the cache of a call. Subclasses define `compute_output`."""

    steps: int
    grad_steps: int
    couple_tokens: bool
    drive_noise: float | None

    def __init__(self, d_model: int) -> None:
        super().__init__()
        check_count("d_model", d_model)
        self.d_model = d_model
        self.requests = ScheduleOverrides()  # `settle_steps` reads this name from the blocks of every release.
        self.step_sampling: bool | None = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the parameters in float32 under `model.half()` and `model.to(torch.bfloat16)`."""

        def keep_precision(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype.itemsize < min(4, tensor.dtype.itemsize) else result

        return super()._apply(keep_precision, recurse)

    def compute_output(
        self, h: Tensor, schedule: Schedule, mask: AttentionMask | None, cache: OscillatorCache | None
    ) -> Tensor:
        """Return the updated hidden states. `mask` and `cache` are `None` unless `couple_tokens` is set.

        With a `cache`, read the earlier tokens from `cache.get_past()`, and call `cache.append` once, after reading.
        """
        raise NotImplementedError

    def sample_schedule(self) -> Schedule:
        """Return the schedule of one supervised training pass."""
        return sample_training_schedule(self.steps, self.grad_steps, self.drive_noise or 0.0)

    def get_schedule(self, steps: int | None = None) -> Schedule | None:
        """Return the schedule that `steps` or `settle_steps` requests, if either does."""
        override = self.requests.get_schedule(self.training)
        if steps is None:
            return override
        check_count("steps", steps)
        return Schedule(steps) if override is None else override._replace(steps=steps)

    def forward(
        self,
        h: Tensor,
        steps: int | None = None,
        *,
        attention_mask: Tensor | AttentionMask | None = None,
        is_causal: bool = False,
        cache: OscillatorCache | None = None,
        is_supervised: bool = True,
        **token_inputs: Tensor,
    ) -> Tensor:
        """Map `(..., d_model)` to the same shape and dtype. With `couple_tokens`, `h` is `(batch, tokens, d_model)`.

        Args:
            steps: Overrides the step count for this call.
            attention_mask: 0 for padding, `(batch, tokens)`; or a complete mask, `(batch, 1, tokens, tokens)`, which
                overrides `is_causal`.
            is_supervised: Whether a coupled block in training mode may sample its schedule.
            token_inputs: Further tensors of shape `(batch, tokens, ...)` for a subclass's `compute_output`.
        """
        if h.shape[-1:] != (self.d_model,) or not h.is_floating_point():
            raise UserError(f"h must be floating point with last axis {self.d_model}, not {h.dtype} {tuple(h.shape)}.")
        schedule = self.get_schedule(steps)
        if not self.couple_tokens:
            return self.compute_output(h, schedule or Schedule(self.steps), None, None, **token_inputs)
        if h.ndim != 3:
            raise UserError(f"couple_tokens requires h of shape (batch, tokens, width), not {tuple(h.shape)}.")
        if h.numel() == 0:
            return h
        mask = attention_mask
        if not isinstance(mask, AttentionMask):
            mask = AttentionMask.from_attention_mask(mask, is_causal, h, cache)
        has_past = cache is not None and cache.slot_count > 0
        may_sample = is_supervised if self.step_sampling is None else self.step_sampling
        if schedule is None and self.training and may_sample and not has_past:
            return self.compute_output(h, self.sample_schedule(), mask, None, **token_inputs)
        schedule = schedule or Schedule(self.steps)
        if cache is not None:
            cache.check_schedule(schedule)
            if not has_past and cache.capacity is None:
                cache.defer({"h": h, **token_inputs}, mask)
                cache = None
            elif (deferred := cache.pop_deferred()) is not None:
                with torch.no_grad():
                    self.compute_output(schedule=schedule, mask=deferred[1], cache=cache, **deferred[0])
        return self.compute_output(h, schedule, mask, cache, **token_inputs)
