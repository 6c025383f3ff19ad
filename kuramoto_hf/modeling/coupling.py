"""Coupling between tokens by attention over lagged keys. The weights are computed once from the hidden states `u`.

p_t = match(u_t)        q_t = b + Σ_j v_j ⊙ p_(t−j)        k_s = Σ_j w_j ⊙ p_(s−j)        j = 0 to 3
a_ts = softmax of 20·cos(q_t, k_s) over the tokens s that t attends to, in each of four heads
term_t = 3·V Σ_s a_ts x_s, where each head mixes its own quarter of the state
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kuramoto_hf.modeling.config import COUPLING_HEAD_COUNT
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.modeling.projection import Projection, compute_unit_gain
from kuramoto_hf.ops.dispatch import is_exporting
from kuramoto_hf.ops.reference import upcast_to_float32

HEAD_SIZE, LAG_COUNT = 64, 4
KEY_SIZE = COUPLING_HEAD_COUNT * HEAD_SIZE
ATTENTION_LOGIT_SCALE, TOKEN_COUPLING_SCALE = 20.0, 3.0
# Smaller than INIT_RANGE, because these projections must move much further from their initialization.
COUPLED_INIT_RANGE = 0.004
# The lags and V are stored divided by these factors, so that they learn as fast as the projections.
LAG_GAIN, VALUE_GAIN = 60.0, 12.0
# Up to this many keys, a_ts is computed once and stored. With more, fused attention recomputes it at each step.
MAX_STORED_KEYS = 512
# 1% of the initial norm of a key. Normalizing a shorter key to 1 would amplify its gradient.
KEY_NORM_EPS = 0.01 * HEAD_SIZE**0.5 / LAG_GAIN


def _split_heads(x: Tensor) -> Tensor:
    """Map `(batch, tokens, heads · size)` to `(batch, heads, tokens, size)`."""
    return x.reshape(x.shape[0], x.shape[1], COUPLING_HEAD_COUNT, -1).transpose(1, 2)


def _normalize_heads(x: Tensor) -> Tensor:
    """Split `x` into heads of norm 1. A key whose lag is masked is zero, and stays zero."""
    x = _split_heads(x)
    return x * (x.square().sum(-1, keepdim=True) + KEY_NORM_EPS**2).rsqrt()


def _prepend_past(new: Tensor, past: Tensor | None) -> Tensor:
    return new if past is None else torch.cat((past, new), dim=1)


class TokenAttention:
    """The `TokenInteraction` of the new tokens of one call."""

    def __init__(self, queries: Tensor, keys: Tensor, value_weight: Tensor, mask: AttentionMask) -> None:
        self.queries, self.keys = _normalize_heads(queries) * ATTENTION_LOGIT_SCALE, _normalize_heads(keys)
        self.value_weight, self.mask = value_weight, mask
        # An exported graph must not branch on the length. One query takes linear memory for any number of keys.
        is_stored = is_exporting() or mask.query_count * mask.key_count <= MAX_STORED_KEYS**2
        self.weights = self.compute_weights() if is_stored else None
        self.bias = None if is_stored or mask.is_trivial else self._compute_bias()

    def _compute_bias(self) -> Tensor:
        # The bias is finite, so that a padding token that attends to nothing does not become NaN.
        return (~self.mask.to_dense()[:, None]).to(self.queries.dtype) * -1e30

    def compute_weights(self) -> Tensor:
        logits = self.queries @ self.keys.transpose(2, 3)
        if self.mask.is_causal or not self.mask.is_trivial:
            logits = logits + self._compute_bias()
        # Sharp attention produces denormal numbers, on which a CPU is many times slower.
        weights = logits.softmax(-1)
        return weights.masked_fill(weights <= 1e-20, 0.0)

    def compute_term(self, x: Tensor, past: Tensor | None) -> Tensor:
        size = self.value_weight.shape[0]
        values = _split_heads(_prepend_past(x.flatten(0, 1).T.reshape(self.queries.shape[0], -1, size), past))
        if self.weights is None:
            # The fused attention kernels require equal sizes of keys and values.
            head_size = max(values.shape[-1], HEAD_SIZE)
            q, k, v = (F.pad(t, (0, head_size - t.shape[-1])).contiguous() for t in (self.queries, self.keys, values))
            is_causal = self.bias is None and self.mask.is_causal
            mean = F.scaled_dot_product_attention(q, k, v, self.bias, is_causal=is_causal, scale=1.0)
            mean = mean[..., : values.shape[-1]]
        else:
            mean = self.weights @ values
        return (self.value_weight @ mean.transpose(1, 2).reshape(-1, size).T).view(x.shape)

    def average_visible(self, values: Tensor, past: Tensor | None) -> Tensor:
        values = _prepend_past(values.view(self.queries.shape[0], -1), past)
        return (self.mask.sum_visible(values) / self.mask.sum_visible(torch.ones_like(values)).clamp_min(1)).flatten()


class TokenCoupling(nn.Module):
    """The parameters that couple tokens.

    Training depends on this initialization. Queries and keys share a projection, so similar tokens attract. V is the
    identity, so attraction synchronizes. Head m attends to the token m positions after a match.
    """

    def __init__(self, d_model: int, state_size: int, **factory: Any) -> None:
        super().__init__()
        self.match = Projection(d_model, KEY_SIZE, COUPLED_INIT_RANGE, **factory)
        lags = torch.eye(LAG_COUNT, COUPLING_HEAD_COUNT, **factory).repeat_interleave(HEAD_SIZE, dim=1) / LAG_GAIN
        self.query_lags = nn.Parameter(F.pad(lags.sum(0, keepdim=True), (0, 0, 0, LAG_COUNT - 1)))
        self.query_bias = nn.Parameter(torch.zeros(KEY_SIZE, **factory))
        self.key_lags = nn.Parameter(lags)
        self.V = nn.Parameter(torch.eye(state_size, **factory) / VALUE_GAIN)
        self.input_gain = compute_unit_gain(d_model, COUPLED_INIT_RANGE)

    def forward(
        self, u: Tensor, mask: AttentionMask, dt: float, past: Mapping[str, Tensor]
    ) -> tuple[TokenAttention, dict[str, Tensor]]:
        """Return the attention of `u`, `(batch, tokens, d_model)`, and the tensors that later calls need in `past`."""
        p = self.match(u.flatten(0, 1)).view(u.shape[0], u.shape[1], KEY_SIZE) * self.input_gain
        with torch.autocast(u.device.type, enabled=False):
            recent = _prepend_past(p, past["projections"][:, -LAG_COUNT:] if past else None)
            recent = F.pad(recent, (0, 0, LAG_COUNT, 0))
            queries, keys = torch.addcmul(self.query_bias, p, self.query_lags[0]), p * self.key_lags[0]
            for lag in range(1, LAG_COUNT):
                lagged = recent[:, -p.shape[1] - lag : -lag].masked_fill(~mask.is_lag_visible(lag)[..., None], 0.0)
                queries = torch.addcmul(queries, lagged, self.query_lags[lag])
                keys = torch.addcmul(keys, lagged, self.key_lags[lag])
            value_weight = upcast_to_float32(self.V) * (dt * TOKEN_COUPLING_SCALE * VALUE_GAIN)
            attention = TokenAttention(queries, _prepend_past(keys, past.get("keys")), value_weight, mask)
        return attention, {"projections": p, "keys": keys}
