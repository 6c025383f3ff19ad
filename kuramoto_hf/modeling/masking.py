"""Which tokens each token attends to, derived from the arguments of the layer's own attention."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache

from kuramoto_hf.ops.dispatch import is_eager, is_exporting
from linsys_hf._shared.errors import UserError

# An additive mask hides a key with −10,000 or less. Position biases, which some models add to it, are far smaller.
MASKED_LOGIT_THRESHOLD = -9000.0
# The layer types whose mask determines their keys. Other types select or compress keys.
MASKED_LAYER_TYPES = "full_attention", "sliding_attention", "chunked_attention", "hybrid", "hybrid_sliding"
# The names under which transformers and inference servers pass the state of earlier tokens to a layer.
CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past", "block_table", "attention_instances")


@dataclass(frozen=True)
class AttentionMask:
    """The keys that each query attends to.

    The queries are the `query_count` new tokens. The keys are the `past_length` slots of the cache, followed by the
    new tokens. Query q attends to key k if `first[q] <= k <= last[q]` and `is_key[k]`. This range form takes linear
    memory, and is exact for padding, causality, sliding windows, chunks, prefixes and packed sequences.
    """

    query_count: int
    past_length: int
    is_causal: bool
    """Whether the layer's attention is causal. The other fields already account for it."""
    first: Tensor  # (batch or 1, queries or 1)
    last: Tensor  # (batch or 1, queries or 1); less than `first` if the query attends to nothing.
    is_key: Tensor  # (batch or 1, keys); False for padding and for unused slots of a static cache.
    explicit: Tensor | None = None
    """The layer's own mask, `(batch or 1, queries or 1, keys)`, if it has one. It takes precedence over the ranges."""
    is_trivial: bool = False
    """Whether `is_causal` alone describes the mask, as in `scaled_dot_product_attention`."""

    @property
    def key_count(self) -> int:
        return self.past_length + self.query_count

    @classmethod
    def from_attention_mask(
        cls,
        mask: Any,
        is_causal: bool,
        h: Tensor,
        cache: Any = None,
        window: int | None = None,
        sequence_ids: Tensor | None = None,
    ) -> "AttentionMask":
        """Convert a mask of transformers for the hidden states `h`, `(batch, queries, width)`.

        Args:
            mask: `None`, a padding mask `(batch, keys)`, or a complete mask `(batch, heads, queries, keys)`, which
                overrides `window` and `sequence_ids`.
            cache: The block's `OscillatorCache`, before the new tokens are appended.
            window: The size of the sliding window.
            sequence_ids: The non-decreasing index of each token's packed sequence, `(batch or 1, queries)`.
        """
        query_count, past_length = h.shape[1], 0 if cache is None else cache.slot_count
        indices = torch.arange(past_length + query_count, device=h.device)
        # The position of each key in its sequence, which is negative for an unused slot.
        positions = indices if cache is None else indices - past_length + cache.get_seq_length()
        is_key = (positions >= 0)[None]
        if mask is not None:
            mask = _align_mask(mask, query_count, positions, has_cache=cache is not None)
            if mask.ndim == 3:
                has_key, columns = mask.any(-1), mask.to(torch.uint8)
                last = torch.where(has_key, indices[-1] - columns.flip(-1).argmax(-1), -1)
                return cls(query_count, past_length, is_causal, columns.argmax(-1), last, mask.any(1), mask)
            is_key = mask
        own = indices[None, past_length:]
        first, last = indices.new_zeros(1, 1), own if is_causal else indices[None, -1:]
        is_windowed = window is not None and (is_exporting() or past_length + query_count > window)
        if window is not None and is_windowed:
            first, last = (own - window + is_causal).clamp_min(0), torch.minimum(last, own + window)
        if sequence_ids is not None:
            first = torch.maximum(first, torch.searchsorted(sequence_ids, sequence_ids))
            last = torch.minimum(last, torch.searchsorted(sequence_ids, sequence_ids, right=True) - 1)
        is_trivial = mask is None and sequence_ids is None and not is_windowed and past_length == 0
        return cls(query_count, past_length, is_causal, first, last, is_key, None, is_trivial)

    def _expand_ranges(self) -> Tensor:
        keys = torch.arange(self.key_count, device=self.is_key.device)
        return (self.first[..., None] <= keys) & (keys <= self.last[..., None]) & self.is_key[:, None]

    def to_dense(self) -> Tensor:
        """Return the boolean mask, `(batch or 1, queries or 1, keys)`."""
        return self._expand_ranges() if self.explicit is None else self.explicit

    def check_ranges(self) -> None:
        """Raise if the range form is not exact. Compiled and exported code cannot branch on values, and skips this."""
        if self.explicit is None or not is_eager():
            return
        if not torch.equal(self._expand_ranges(), self.explicit):
            raise UserError(
                "couple_tokens requires each token to attend to one contiguous range of tokens, apart from padding, "
                f"but the attention_mask of shape {tuple(self.explicit.shape)} has gaps."
            )

    def is_lag_visible(self, lag: int) -> Tensor:
        """Return whether each query attends to the key `lag` positions before it, `(batch or 1, queries)`."""
        queries = torch.arange(self.query_count, device=self.is_key.device)
        keys = queries + (self.past_length - lag)
        if self.explicit is None:
            return (self.first <= keys) & (keys <= self.last) & self.is_key[:, keys.clamp_min(0)]
        explicit = self.explicit.expand(-1, self.query_count, -1)
        return explicit.gather(2, keys.clamp_min(0)[:, None].expand_as(explicit[..., :1]))[..., 0] & (keys >= 0)

    def sum_visible(self, values: Tensor) -> Tensor:
        """Sum `values`, `(batch, keys)`, over the keys of each query, `(batch, queries)`."""
        if self.explicit is not None:
            return (self.explicit.to(values.dtype) @ values[..., None])[..., 0].expand(-1, self.query_count)
        sums = F.pad(values.where(self.is_key, 0).cumsum(1), (1, 0))
        first, end = (bound.expand(values.shape[0], self.query_count) for bound in (self.first, self.last + 1))
        return sums.gather(1, end) - sums.gather(1, first)


def _align_mask(mask: Any, query_count: int, positions: Tensor, has_cache: bool) -> Tensor:
    """Return `mask` as booleans without a head axis, with one column for each key in `positions`."""
    is_valid = isinstance(mask, Tensor) and mask.ndim in (2, 4)
    if not (is_valid and (mask.shape[-1] >= query_count if has_cache else mask.shape[-1] == query_count)):
        description = f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"type {type(mask).__name__}"
        raise UserError(
            f"couple_tokens does not support an attention_mask of {description} for {query_count} tokens. "
            'Load the model with attn_implementation="sdpa".'
        )
    mask = mask.to(positions.device)
    if mask.ndim == 4:
        mask = (mask > MASKED_LOGIT_THRESHOLD if mask.is_floating_point() else mask.bool()).all(1)
    if not has_cache:
        return mask.bool()
    # The mask of a static cache extends past the newest token. That of a sliding window omits the oldest tokens.
    columns = positions - (positions[-1] + 1 - mask.shape[-1]).clamp_min(0)
    return mask.bool()[..., columns.clamp_min(0)] & (columns >= 0)


@dataclass(frozen=True)
class LayerAttention:
    """The properties of a layer's self-attention that are known before it runs."""

    parameter_names: tuple[str, ...]
    is_causal: bool
    window: int | None
    layer_count: int
    """The number of layers in the model's cache."""

    @classmethod
    def from_layer(cls, layer: nn.Module, path: str) -> "LayerAttention":
        """Inspect `layer`. Only attention that uses transformers' `AttentionInterface` is known to follow its mask."""
        names = tuple(inspect.signature(layer.forward).parameters)
        attention: Any = next((module for module in layer.modules() if hasattr(module, "is_causal")), None)
        uses_interface = hasattr(sys.modules.get(type(attention).__module__), "ALL_ATTENTION_FUNCTIONS")
        if not uses_interface or "attention_mask" not in names or "cu_seqlens" in names:
            raise UserError(
                f"couple_tokens cannot tell which tokens {path} ({type(layer).__name__}) attends to. It requires a "
                "layer that takes an attention_mask and uses transformers' AttentionInterface. Choose other layers, "
                "or set couple_tokens=False."
            )
        config: Any = getattr(attention, "config", None)
        layer_types, index = getattr(config, "layer_types", None), getattr(attention, "layer_idx", None)
        layer_type = layer_types[index % len(layer_types)] if layer_types and index is not None else None
        if layer_type not in (None, *MASKED_LAYER_TYPES):
            raise UserError(
                f"couple_tokens cannot tell which tokens {path} attends to, because its layer type is {layer_type!r}. "
                "Choose other layers, or set couple_tokens=False."
            )
        if index is not None and getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[index]
        window = getattr(config, "sliding_window", None) if layer_type is None or "sliding" in layer_type else None
        return cls(names, bool(attention.is_causal), window or None, getattr(config, "num_hidden_layers", 0))

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return all arguments of a call of the layer by name."""
        return dict(zip(self.parameter_names, args, strict=False)) | kwargs

    def build_mask(self, h: Tensor, arguments: dict[str, Any], cache: Any) -> AttentionMask:
        """Return the mask of the call with `arguments`. Flash attention gets its window and packing separately."""
        is_causal = self.is_causal if arguments.get("is_causal") is None else bool(arguments["is_causal"])
        mask = arguments.get("attention_mask")
        may_be_packed = mask is None and (cache is None or cache.slot_count == 0)
        sequence_ids = _find_packed_sequences(h, arguments) if may_be_packed else None
        return AttentionMask.from_attention_mask(mask, is_causal, h, cache, self.window, sequence_ids)


def find_model_cache(arguments: dict[str, Any]) -> Cache | None:
    """Return the self-attention cache among the arguments of a layer. An unrecognized cache is an error."""
    for name, value in arguments.items():
        if isinstance(value, Cache):
            return getattr(value, "self_attention_cache", value)
        if name in CACHE_ARGUMENTS and value is not None:
            raise UserError(
                f"couple_tokens requires a transformers.Cache, but the layer received {name} of type "
                f"{type(value).__name__}. Continuous batching and paged attention are not supported; use generate()."
            )
    return None


def _find_packed_sequences(h: Tensor, arguments: dict[str, Any]) -> Tensor | None:
    """Return the index of each token's sequence, `(batch or 1, tokens)`, or `None` if no row is packed."""
    if (boundaries := arguments.get("cu_seq_lens_q")) is not None:
        offsets = torch.arange(h.shape[0] * h.shape[1], device=boundaries.device)
        return torch.bucketize(offsets, boundaries.long(), right=True).view(h.shape[:2]).to(h.device)
    positions = arguments.get("position_ids")
    # An exported model never uses flash attention, so it passes a complete mask for packed rows.
    if is_exporting() or not isinstance(positions, Tensor) or positions.shape[1:] != h.shape[1:2]:
        return None
    ids = (positions == positions.amin(1, keepdim=True)).cumsum(1).to(h.device)
    return ids if torch.compiler.is_compiling() or bool((ids[:, -1] != ids[:, 0]).any()) else None
