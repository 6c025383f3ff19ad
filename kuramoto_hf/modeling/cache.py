"""The per-token state that a coupled block keeps during generation."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, cache_utils
from transformers.cache_utils import StaticLayer

from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.ops.solver import Schedule
from linsys_hf._shared.errors import UserError

# Inference servers pin releases of transformers without this class, and must still import an exported model.
DummyLayer: Any = getattr(cache_utils, "DummyLayer", object)
MASK_TENSORS = "first", "last", "is_key", "explicit"


def _allocate_static_buffer(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return zeros at an address that CUDA graphs treat as static. `StaticLayer` is the public way to mark one."""
    layer, template = StaticLayer(1), like.new_empty(1, 1, 0, torch.Size(shape).numel())
    layer.lazy_initialization(template, template[..., :0])
    return layer.keys.view(shape) if torch.compiler.is_compiling() else layer.keys.resize_(shape)


class OscillatorCache(DummyLayer):
    """Named tensors of shape `(batch, tokens, ...)`, stored as one more layer of the model's cache.

    The model's cache therefore crops, copies, resets and reorders them. As a `DummyLayer` it is skipped when the
    cache builds masks or offloads, so it stays on its device.

    In a static cache every tensor has `capacity` slots and is updated in place. The tokens are right-aligned: the last
    slot is always the newest token, and `AttentionMask.is_key` is False for the unused slots before the oldest.
    """

    def __init__(self, owner: str, capacity: int | None = None) -> None:
        super().__init__()
        self.owner, self.capacity = owner, capacity
        self.tensors: dict[str, Tensor] = {}
        self.static_length: Tensor | None = None
        self.slot_count = 0
        """The size of axis 1 of the tensors that `get_past` returns."""
        self.schedule: Schedule | None = None
        self.deferred_mask: AttentionMask | None = None
        """If set, `tensors` contains the block's inputs instead of its states."""

    @classmethod
    def get_or_create(cls, cache: Cache, owner: str, layer_count: int, new_token_count: int) -> "OscillatorCache":
        """Return the layer of the block `owner`, in a cache to which the model has just added `new_token_count`."""
        layer = next((layer for layer in cache.layers if getattr(layer, "owner", None) == owner), None)
        if layer is None:
            if DummyLayer is object:
                raise UserError(
                    "couple_tokens with a cache requires transformers>=5.27. Upgrade, or pass use_cache=False."
                )
            # A cache that creates its layers lazily would otherwise take this one for a layer of the model.
            while cache.layer_class_to_replicate and len(cache.layers) < layer_count:
                cache.layers.append(cache.layer_class_to_replicate())
            capacities = [layer.max_cache_len for layer in cache.layers if isinstance(layer, StaticLayer)]
            cache.layers.append(layer := cls(owner, max(capacities) if capacities else None))
        # The length of a static cache is a tensor, which compiled code cannot branch on. Prefill runs eagerly.
        if layer.capacity is None or not torch.compiler.is_compiling():
            expected, actual = cache.get_seq_length() - new_token_count, layer.get_seq_length()
            if int(expected) != int(actual):
                raise UserError(
                    f"The cache contains {int(expected)} earlier tokens, but the coupled block {owner} has seen "
                    f"{int(actual)}. Fill the cache with this adapter active and without labels, or pass "
                    "use_cache=False."
                )
        return layer

    def get_seq_length(self) -> int | Tensor:
        """Return the number of tokens appended so far. It is a tensor in a static cache."""
        return self.static_length if self.slot_count and self.static_length is not None else self.slot_count

    def check_schedule(self, schedule: Schedule) -> None:
        """Record `schedule` if the cache is empty, and otherwise raise if it was filled under another."""
        if not self.slot_count:
            self.schedule = schedule
        elif not torch.compiler.is_compiling() and schedule != self.schedule:
            raise UserError(
                f"The cache was filled under {self.schedule}, but this call has {schedule}. Use a new cache after "
                "changing settle_steps."
            )

    def get_past(self) -> Mapping[str, Tensor]:
        """Return the appended tensors, each `(batch, slot_count, ...)`. The mapping is empty before the first token."""
        return dict(self.tensors) if self.slot_count else {}

    def append(self, tensors: Mapping[str, Tensor]) -> None:
        """Store the detached tensors of the new tokens, each `(batch, new tokens, ...)`."""
        example = next(iter(tensors.values()))
        if self.capacity is None:
            past = self.get_past()
            self.tensors = {
                name: torch.cat((past[name], new.detach()), dim=1) if past else new.detach()
                for name, new in tensors.items()
            }
            self.slot_count += example.shape[1]
            return
        if self.static_length is None:
            self.static_length = _allocate_static_buffer(example.new_empty(0, dtype=torch.long), ())
        for name, new in tensors.items():
            buffer, shape = self.tensors.get(name), (new.shape[0], self.capacity, *new.shape[2:])
            if buffer is None or (not self.slot_count and (buffer.shape, buffer.dtype) != (shape, new.dtype)):
                buffer = self.tensors[name] = _allocate_static_buffer(new, shape)
            buffer.copy_(torch.cat((buffer, new.detach()), dim=1)[:, -self.capacity :])
        self.static_length.add_(example.shape[1])
        self.slot_count = self.capacity

    def defer(self, inputs: Mapping[str, Tensor], mask: AttentionMask) -> None:
        """Store the block's per-token `inputs` for the first tokens, so that it can compute their states later.

        Decoders create a cache in every forward pass, and most are never read. The states take memory in proportion
        to the step count, and the inputs do not.
        """
        shape = next(iter(inputs.values())).shape[:2]
        fields = {name: value for name in MASK_TENSORS if (value := getattr(mask, name)) is not None}
        self.append({**inputs, **{name: value.expand(*shape, *value.shape[2:]) for name, value in fields.items()}})
        self.deferred_mask = mask

    def pop_deferred(self) -> tuple[dict[str, Tensor], AttentionMask] | None:
        """Empty the cache and return the arguments of `defer`, after any cropping and reordering, if it was called."""
        if self.deferred_mask is None:
            return None
        inputs, length = dict(self.tensors), self.slot_count
        first, last, is_key = (inputs.pop(name) for name in MASK_TENSORS[:3])
        explicit = inputs.pop("explicit")[..., :length] if "explicit" in inputs else None
        last = last.clamp_max(length - 1)
        mask = replace(self.deferred_mask, query_count=length, first=first, last=last, is_key=is_key, explicit=explicit)
        self.reset()
        return inputs, mask

    def _transform_tensors(self, transform: Callable[[Tensor], Tensor]) -> None:
        for name, tensor in self.get_past().items():
            result = transform(tensor)
            is_in_place = self.capacity is not None and result.shape == tensor.shape
            self.tensors[name] = tensor.copy_(result) if is_in_place else result

    def reset(self) -> None:
        self.slot_count, self.deferred_mask = 0, None
        if self.static_length is None:
            self.tensors = {}
            return
        for tensor in (self.static_length, *self.tensors.values()):
            tensor.zero_()

    def crop(self, tokens_to_remove: int) -> None:
        count = abs(tokens_to_remove)
        if self.static_length is not None and self.slot_count:
            self._transform_tensors(lambda tensor: tensor.roll(count, dims=1))
            self.static_length.sub_(count)
        elif count < self.slot_count:
            self._transform_tensors(lambda tensor: tensor[:, : self.slot_count - count])
            self.slot_count -= count
        else:
            self.reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._transform_tensors(lambda tensor: tensor[torch.as_tensor(indices, device=tensor.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._transform_tensors(lambda tensor: tensor.repeat_interleave(repeats, dim=0))
