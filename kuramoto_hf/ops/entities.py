"""The equations of entity coupling. A state holds complex oscillators as pairs of reals, `(batch, tokens, 2·count)`.

    x_s = c_s + Σ_r S_sr·exp(i(θ_r − θ_s))·y_r      S joins the entities of a sentence, with a phase lag
    y_t ← Σ_s M_ts·x_s                              M joins the mentions of one entity

One step therefore crosses one sentence, and the lags add up along a chain. Amplitudes are not normalized between
steps, so a token that no drive has reached has no phase to spread.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kuramoto_hf.ops.graph import MASKED_LOGIT, Graph, is_dense, map_query_chunks, normalize_logits

# Below this amplitude, an oscillator is read out as zero. A signal shrinks at each hop, so this limits the depth.
MIN_AMPLITUDE = 1e-30
# The gradient of a phase is inversely proportional to the amplitude.
MIN_TRAINING_AMPLITUDE = 1e-8
# Equal matches are ranked by this power of their distance, so that the strongest ones are the nearest.
MATCH_DISTANCE_EXPONENT = 0.1


def rotate_oscillators(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Multiply by exp(iθ). The real parts are the first half of the last axis, and the imaginary parts the second."""
    return torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), sines)


def compute_rotation(angles: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Return the arguments of `rotate_oscillators` for `angles`, `(..., count)`.

    The state stores each imaginary part divided by its entry of `units`, `(count,)`.
    """
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat((cosines, cosines), dim=-1), torch.cat((-sines * units, sines / units), dim=-1)


def normalize_amplitudes(x: Tensor, min_amplitude: float = MIN_AMPLITUDE) -> Tensor:
    """Return `x / sqrt(|x|² + min_amplitude²)`. It scales each oscillator first, so that no square underflows."""
    half, magnitudes = x.shape[-1] // 2, x.detach().abs()
    scale = torch.maximum(magnitudes, magnitudes.roll(half, -1)).clamp_min(min_amplitude)
    squares = (x := x / scale).square()
    return x * (squares + squares.roll(half, -1) + (scale / min_amplitude).pow(-2)).rsqrt()


def compute_phase_displacement(x: Tensor, previous: Tensor) -> Tensor:
    """Return the largest distance that a normalized oscillator of each token has moved, `(batch, tokens)`."""
    difference = normalize_amplitudes(x.detach()) - normalize_amplitudes(previous.detach())
    return difference.square().unflatten(-1, (2, -1)).sum(-2).amax(-1).sqrt()


class MatchInputs(NamedTuple):
    """The logit of query t for key s is `queries[t]·keys[s] + key_logits[s]`, if `first[t] <= s <= last[t]`."""

    queries: Tensor  # (batch, queries, size)
    positions: Tensor  # (1, queries); the key index of each query.
    first: Tensor  # (batch or 1, queries)
    last: Tensor  # (batch or 1, queries)


def _compute_match_logits(inputs: MatchInputs, keys: Tensor, key_logits: Tensor, is_key: Tensor) -> Tensor:
    indices = torch.arange(keys.shape[1], device=keys.device)
    distances = (inputs.positions[..., None] - indices).abs().to(keys.dtype)
    logits = inputs.queries @ keys.transpose(1, 2) + key_logits[:, None] - MATCH_DISTANCE_EXPONENT * distances.log1p()
    is_visible = (inputs.first[..., None] <= indices) & (indices <= inputs.last[..., None]) & is_key[:, None]
    return logits.masked_fill(~is_visible, MASKED_LOGIT)


def _select_largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, indices = F.pad(logits, (0, count), value=MASKED_LOGIT).topk(count)
    return values, indices.clamp_max(logits.shape[-1] - 1)


def find_matches(
    inputs: MatchInputs,
    keys: Tensor,
    key_logits: Tensor,
    is_key: Tensor,
    count: int,
    threshold: float,
    null_weight: float,
    *,
    return_indices: bool,
) -> Graph:
    """Return M, with at most `count` keys for each query. `return_indices` prevents the dense form."""
    if is_dense(keys.shape[1]):
        logits = _compute_match_logits(inputs, keys, key_logits, is_key)
        values, indices = _select_largest(logits, count + 1)
        if not return_indices:
            return Graph(normalize_logits(logits, threshold, null_weight, values[..., -1:]))
    else:

        def select_chunk(*chunk: Tensor) -> tuple[Tensor, Tensor]:
            return _select_largest(_compute_match_logits(MatchInputs(*chunk), keys, key_logits, is_key), count + 1)

        values, indices = map_query_chunks(select_chunk, inputs, use_checkpoint=keys.requires_grad)
    return Graph(normalize_logits(values[..., :-1], threshold, null_weight, values[..., -1:]), indices[..., :-1])


class EntitySystem(NamedTuple):
    """The oscillators of the new tokens of one call.

    A row is the sentence around one mention. With bidirectional attention there is one row for each token. With causal
    attention there is one for each pair of a token and an earlier mention that it matches, because that row may
    contain the tokens that follow the mention, up to the token that reads it.
    """

    matches: Graph
    """M. If `is_causal`, candidate k of token t is row `t·candidates + k`."""
    sentences: Graph
    """S, from keys to rows."""
    drive: Tensor
    """c, for each row."""
    key_rotation: tuple[Tensor, Tensor]
    row_rotation: tuple[Tensor, Tensor]
    readout: Graph
    """The mentions whose state each token reads after the last step."""
    is_causal: bool

    def _aggregate_matches(self, x: Tensor) -> Tensor:
        if not self.is_causal:
            return self.matches.aggregate(x)
        weights = self.matches.weights
        return (weights[..., None] * x.unflatten(1, weights.shape[1:])).sum(2)

    def compute_start(self) -> Tensor:
        return self._aggregate_matches(self.drive)

    def compute_step(self, y: Tensor) -> Tensor:
        """Return the next state of the new tokens, from the state `y` of all keys."""
        neighbors = self.sentences.aggregate(rotate_oscillators(y, *self.key_rotation))
        return self._aggregate_matches(self.drive + rotate_oscillators(neighbors, *self.row_rotation))

    def compute_edge_weights(self, key_count: int) -> tuple[Tensor, Tensor]:
        """Return M and S between tokens, each `(batch, tokens, keys)`, for a call without cached tokens."""
        matches, sentences = self.matches.to_dense(key_count), self.sentences.to_dense(key_count)
        if self.is_causal and self.matches.indices is not None:
            # The mean of the rows of each mention, over the later tokens that read them.
            weights, centers = self.matches.weights.flatten(1)[..., None], self.matches.indices.flatten(1)[..., None]
            sums = torch.zeros_like(matches).scatter_add(1, centers.expand_as(sentences), weights * sentences)
            sentences = sums / matches.sum(1).clamp_min(1)[..., None]
        return matches, sentences
