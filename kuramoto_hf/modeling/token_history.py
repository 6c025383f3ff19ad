"""Per-token tensors that extend over the cached tokens and the new ones, so that one code path serves both."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from kuramoto_hf.modeling.masking import AttentionMask


class TokenHistory:
    """Joins the per-token tensors of a call to those of the cached tokens, and collects them for the cache."""

    def __init__(self, past: Mapping[str, Tensor], mask: AttentionMask, batch_size: int) -> None:
        self.past = past
        self.new: dict[str, Tensor] = {}
        self.past_length, self.is_causal = mask.past_length, mask.is_causal
        self.is_key = mask.is_key.expand(batch_size, -1)
        self.positions = torch.arange(mask.past_length, mask.key_count, device=self.is_key.device)[None]
        self.first = mask.first.expand(-1, mask.query_count)
        self.last = (
            torch.minimum(mask.last, self.positions) if mask.is_causal else mask.last.expand(-1, mask.query_count)
        )

    def extend(self, name: str, values: Tensor) -> Tensor:
        """Return the values of all keys, given those of the new tokens."""
        self.new[name] = values
        return torch.cat((self.past[name], values), dim=1) if self.past else values

    def accumulate(self, name: str, increments: Tensor) -> Tensor:
        """Return the cumulative sums for all keys, given the increments of the new tokens. Padding adds nothing."""
        is_key = self.is_key[:, self.past_length :]
        sums = increments.where(is_key if increments.ndim == 2 else is_key[..., None], 0).cumsum(1)
        return self.extend(name, sums + self.past[name][:, -1:] if self.past else sums)

    def shift(self, values: Tensor, offset: int, scale: Tensor | float = 1.0) -> Tensor:
        """Return the value of the key at `offset` from each new token, times `scale`, or zero if it is not visible."""
        indices = self.positions + offset
        is_key = F.pad(self.is_key, (max(-offset, 0), max(offset, 0)))
        padded = F.pad(values, (0, 0, max(-offset, 0), max(offset, 0)))
        window = slice(self.past_length + max(offset, 0), values.shape[1] + max(offset, 0))
        is_visible = (self.first <= indices) & (indices <= self.last) & is_key[:, window]
        return padded[:, window] * (is_visible[..., None].to(values.dtype) * scale)
