"""Weighted graphs over the tokens of a batch: dense for short inputs, and with index lists for long ones.

Both forms compute the same function. The dense one is faster up to `MAX_DENSE_KEYS`; the other takes linear memory.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from kuramoto_hf.ops.dispatch import is_exporting

MAX_DENSE_KEYS = 224
# Queries are compared with all keys in chunks of this size, so that memory stays linear.
MATCH_CHUNK_SIZE = 256
MASKED_LOGIT = -1e4
# Smaller weights are set to zero, because their products are denormal numbers, on which a CPU is slow.
MIN_WEIGHT = 1e-9


def is_dense(key_count: int) -> bool:
    """Return whether to use the dense form. An exported graph must have one form for every length."""
    return is_exporting() or key_count <= MAX_DENSE_KEYS


def gather_tokens(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[b, indices[b, ...]]`, for `values` of shape `(batch, keys, ...)`."""
    batch_indices = torch.arange(values.shape[0], device=values.device)
    return values[batch_indices.view(-1, *[1] * (indices.ndim - 1)), indices]


def map_query_chunks(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], use_checkpoint: bool
) -> tuple[Tensor, ...]:
    """Apply `function` to chunks of `inputs` along axis 1, and concatenate each of its outputs.

    Without `use_checkpoint`, autograd keeps the tensors that `function` computes for all pairs of tokens.
    """
    call = partial(checkpoint, function, use_reentrant=False) if use_checkpoint else function
    chunks = zip(*(tensor.split(MATCH_CHUNK_SIZE, dim=1) for tensor in inputs), strict=True)
    return tuple(torch.cat(parts, dim=1) for parts in zip(*(call(*chunk) for chunk in chunks), strict=True))


def exponentiate(logits: Tensor) -> Tensor:
    return (logits.clamp_min(-30).exp() - MIN_WEIGHT).relu()


def normalize_logits(logits: Tensor, threshold: float, null_weight: float, floor_logit: Tensor | None = None) -> Tensor:
    """Return a sparse softmax over the last axis and a null key of weight `null_weight`, whose value is zero.

    `threshold` times the largest weight, or `exp(floor_logit)` if that is greater, is subtracted from every weight.
    The result is therefore continuous in `logits`, and rounding errors cannot add or remove a strong edge.
    """
    null_logit = math.log(null_weight)
    maximum = logits.amax(-1, keepdim=True).clamp_min(null_logit)
    floor: Tensor | float = threshold
    if floor_logit is not None:
        floor = exponentiate(floor_logit - maximum).clamp_min(threshold)
    weights = (exponentiate(logits - maximum) - floor).relu()
    return weights / (weights.sum(-1, keepdim=True) + (null_logit - maximum).exp())


class Graph(NamedTuple):
    weights: Tensor  # (batch, rows, candidates)
    indices: Tensor | None = None
    """The key of each candidate, in the shape of `weights`. If `None`, the candidates are all keys."""

    def aggregate(self, values: Tensor) -> Tensor:
        """Return the weighted sums of `values`, from `(batch, keys, features)` to `(batch, rows, features)`."""
        if self.indices is None:
            return self.weights @ values
        batch_size, key_count, _ = values.shape
        indices = self.indices + key_count * torch.arange(batch_size, device=values.device)[:, None, None]
        weights = self.weights.flatten(0, 1)
        sums = F.embedding_bag(indices.flatten(0, 1), values.flatten(0, 1), mode="sum", per_sample_weights=weights)
        return sums.unflatten(0, self.weights.shape[:2])

    def to_dense(self, key_count: int) -> Tensor:
        if self.indices is None:
            return self.weights
        zeros = self.weights.new_zeros(*self.weights.shape[:2], key_count)
        return zeros.scatter_add(2, self.indices.expand_as(self.weights), self.weights)


class Neighborhood:
    """For each row, the visible keys within `radius` tokens of its center.

    Args:
        centers: The key index of each row, `(batch or 1, rows)`.
        first, last: The range of visible keys, `(batch or 1, rows or 1)`.
        is_key: False for padding, `(batch, keys)`.
    """

    def __init__(self, centers: Tensor, first: Tensor, last: Tensor, is_key: Tensor, radius: int) -> None:
        key_count = is_key.shape[1]
        self.centers, self.indices = centers, None
        if is_dense(key_count):
            candidates = torch.arange(key_count, device=centers.device)
        else:
            candidates = centers[..., None] + torch.arange(-radius, radius + 1, device=centers.device)
            self.indices = candidates.clamp(0, key_count - 1)
        self.offsets = candidates - centers[..., None]
        is_in_range = (first[..., None] <= candidates) & (candidates <= last[..., None])
        self.is_visible = is_in_range & (self.offsets.abs() <= radius) & self.select(is_key)

    def select(self, values: Tensor) -> Tensor:
        """Return a scalar of each candidate, from `(batch, keys)` to `(batch, rows or 1, candidates)`."""
        return values[:, None] if self.indices is None else gather_tokens(values, self.indices)

    def measure_distances(self, positions: Tensor) -> Tensor:
        """Return the distance of each candidate from its center, or `−MASKED_LOGIT` if it is not visible."""
        distances = (self.select(positions) - gather_tokens(positions, self.centers)[..., None]).abs()
        return distances.masked_fill(~self.is_visible, -MASKED_LOGIT)

    def build_graph(self, weights: Tensor) -> Graph:
        return Graph(weights, self.indices)
