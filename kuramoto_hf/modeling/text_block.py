"""The base class of blocks that read the model's input embeddings to couple tokens."""

from typing import Any

import torch
from torch import Tensor

from kuramoto_hf.modeling.base import disable_autocast
from kuramoto_hf.modeling.block import KuramotoBlock
from kuramoto_hf.modeling.cache import OscillatorCache
from kuramoto_hf.modeling.config import BlockSettings, get_per_token_settings
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.modeling.projection import ScaledProjection
from kuramoto_hf.ops.reference import add_update, normalize_hidden_states
from kuramoto_hf.ops.solver import Schedule
from linsys_hf._shared.errors import UserError


class TextBlock(KuramotoBlock):
    """Adds the update of a coupling between tokens, and then applies the per-token block.

    It is exactly the identity until trained. Subclasses define `readout` and `compute_coupling_update`.
    """

    readout: ScaledProjection

    def __init__(self, d_model: int, device: torch.device | str | None = None, **settings: Any) -> None:
        settings = BlockSettings(**settings).resolve_defaults()
        super().__init__(d_model, device=device, **get_per_token_settings(settings))
        self.per_token_steps = self.steps
        vars(self).update(settings)

    def get_coupling_weights(self) -> list[Tensor]:
        return [*super().get_coupling_weights(), self.readout.weight]

    def compute_coupling_update(
        self, h: Tensor, embeddings: Tensor, schedule: Schedule, mask: AttentionMask, cache: OscillatorCache | None
    ) -> Tensor:
        """Return the update of `h`, in units of each token's mean absolute value."""
        raise NotImplementedError

    def get_per_token_schedule(self, schedule: Schedule) -> Schedule:
        return schedule

    def compute_output(  # type: ignore[override]
        self, h: Tensor, schedule: Schedule, mask: AttentionMask, cache: OscillatorCache | None, **token_inputs: Tensor
    ) -> Tensor:
        h = self.add_coupling_update(h, schedule, mask, cache, **token_inputs)
        return super().compute_output(h, self.get_per_token_schedule(schedule), None, None)

    def add_coupling_update(
        self,
        h: Tensor,
        schedule: Schedule,
        mask: AttentionMask,
        cache: OscillatorCache | None,
        embeddings: Tensor | None = None,
    ) -> Tensor:
        if embeddings is None or embeddings.shape[:2] != h.shape[:2]:
            raise UserError(
                f'coupling="{self.coupling}" requires the input embedding of each of the {h.shape[1]} tokens, but this '
                'model did not pass them to its layers. Inject with coupling="attention".'
            )
        # Sums over many steps or tokens are never computed in half precision.
        with disable_autocast(h.device):
            update = self.compute_coupling_update(h, embeddings, schedule, mask, cache)
            return add_update(h, update * normalize_hidden_states(h.to(update.dtype))[1])
