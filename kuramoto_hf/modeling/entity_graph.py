"""Building the graph of entity coupling from token embeddings. `ops/entities.py` iterates the oscillators on it.

Every quantity depends on the nearby tokens and on relative positions only, so long inputs resemble short ones.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kuramoto_hf.modeling.lexicon import ENTITY_PRIOR_LOGIT, Lexicon, TokenClasses
from kuramoto_hf.modeling.projection import ScaledProjection
from kuramoto_hf.modeling.token_history import TokenHistory
from kuramoto_hf.ops.entities import EntitySystem, MatchInputs, compute_rotation, find_matches
from kuramoto_hf.ops.graph import Graph, Neighborhood, exponentiate, gather_tokens, normalize_logits

FEATURE_SIZE, MATCH_KEY_SIZE, CONTEXT_LAYER_COUNT, CONVOLUTION_SIZE = 128, 64, 2, 5
# Half of the oscillators have a constant drive, and half are driven by the words of a sentence.
OSCILLATOR_COUNT = 16
# Weights are stored divided by these gains, so that the learning rate of the other blocks suits them.
VECTOR_GAIN, GAP_GAIN = 7.5, 0.25
# Without calibration the gaps must find the sentence boundaries, so they learn this many times faster.
UNCALIBRATED_GAP_GAIN = 12.0
# Initial standard deviations. With a larger content, training learns the words of a sentence before its lags.
CONTENT_STD, PHASE_STD, FREQUENCY_STD = 0.2, 0.1, 0.15

SENTENCE_RADIUS = 64
# Distances, in the logarithm of a weight: between adjacent tokens, and the bounds after a punctuation mark.
TOKEN_DISTANCE, INIT_GAP, MAX_LOG_GAP = 0.1, 0.2, 4.5
READOUT_TOKEN_DISTANCE, READOUT_GAP_SCALE, READOUT_PRIOR_SCALE = 0.6, 0.2, 2.5
MATCH_LOGIT_SCALE = 20.0
MAX_MATCHES, MAX_CAUSAL_MATCHES = 32, 3
OPEN_GATE_LOGIT = 2.0
# The null key absorbs a row whose gates are all closed, and makes each step a contraction.
NULL_WEIGHT, NEGLIGIBLE_NULL_WEIGHT = 1e-2, 1e-12
# In evaluation mode, weaker edges and drives are pruned. They would add up over a long input.
PRUNING_THRESHOLD = 0.05
# Drives start below their threshold, so a word that training has not seen drives nothing.
DRIVE_LOGIT, DRIVE_FLOOR, DRIVE_THRESHOLD = -2.5, 0.03, 0.15
# Lags are small angles, so that their sum does not wrap around on a long chain. The imaginary part of a source's
# oscillators is measured in this unit. The readout is then a monotonic, saturating function of the sum.
LAG_SCALE = 0.02
NOISE_PHASE_STD = 8.0


class Gates(NamedTuple):
    """Logits, each `(batch, tokens)`."""

    source: Tensor
    content: Tensor
    match: Tensor
    sentence: Tensor
    readout: Tensor
    span: Tensor


class ContextLayer(nn.Module):
    """An MLP over a token, its adjacent tokens, and the words before and after it in its sentence."""

    def __init__(self, **factory: Any) -> None:
        super().__init__()
        self.split = ScaledProjection(FEATURE_SIZE, 3 * FEATURE_SIZE, 1.0, **factory)
        self.convolution = nn.Parameter(torch.randn(CONVOLUTION_SIZE, FEATURE_SIZE, **factory) * 0.3 / VECTOR_GAIN)
        self.merge = ScaledProjection(FEATURE_SIZE, FEATURE_SIZE, 0.5, **factory)

    def forward(
        self,
        features: Tensor,
        before: Graph,
        after: Graph | None,
        taps: dict[int, Tensor],
        history: TokenHistory,
        name: str,
    ) -> Tensor:
        """`taps` has the weight of the token at each offset, which is zero in another sentence."""
        total, earlier, later = self.split(features).chunk(3, dim=-1)
        earlier = history.extend(name, earlier)
        total = total + before.aggregate(earlier) + (0 if after is None else after.aggregate(later))
        for (offset, tap), weight in zip(taps.items(), (self.convolution * VECTOR_GAIN).unbind(), strict=True):
            total = torch.addcmul(total, history.shift(earlier, offset, tap), weight)
        return features + self.merge(F.gelu(total))


def _compute_log_sigmoid(logits: Tensor) -> Tensor:
    return -F.softplus(-logits)  # `logsigmoid` exports to ONNX as the logarithm of a sigmoid, which underflows.


def _open_gate(logits: Tensor) -> Tensor:
    return _compute_log_sigmoid(logits + OPEN_GATE_LOGIT)


def _compute_drive_amplitudes(logits: Tensor, floor_scale: Tensor | float, is_pruned: bool) -> Tensor:
    """In training every candidate token has a small drive, so the drives that matter must exceed the threshold."""
    amplitudes = (logits + DRIVE_LOGIT).sigmoid()
    if is_pruned:
        return (amplitudes - DRIVE_THRESHOLD).relu()[..., None] / (1 - DRIVE_THRESHOLD)
    return (amplitudes + DRIVE_FLOOR * floor_scale)[..., None]


def _measure_sentence_distances(neighborhood: Neighborhood, gap_positions: Tensor) -> Tensor:
    token_distances = TOKEN_DISTANCE * neighborhood.offsets.abs().to(gap_positions.dtype)
    return neighborhood.measure_distances(gap_positions) + token_distances


def _match_all_mentions(
    queries: Tensor, keys: Tensor, key_logits: Tensor, history: TokenHistory, threshold: float
) -> Graph:
    inputs = MatchInputs(queries, history.positions, history.first, history.last)
    return find_matches(
        inputs, keys, key_logits, history.is_key, MAX_MATCHES, threshold, NEGLIGIBLE_NULL_WEIGHT, return_indices=False
    )


def _match_earlier_mentions(
    queries: Tensor, query_logits: Tensor, keys: Tensor, key_logits: Tensor, history: TokenHistory, threshold: float
) -> tuple[Graph, Neighborhood]:
    """Return M, and for each of its edges the tokens around the earlier mention that precede the query."""
    queries, keys = torch.cat((queries, query_logits[..., None]), dim=-1), F.pad(keys, (0, 1), value=1.0)
    inputs = MatchInputs(queries, history.positions, history.first, history.positions - 1)
    matches = find_matches(
        inputs, keys, key_logits, history.is_key, MAX_CAUSAL_MATCHES, threshold, NULL_WEIGHT, return_indices=True
    )
    first, last = (bound.repeat_interleave(MAX_CAUSAL_MATCHES, dim=1) for bound in (inputs.first, inputs.last))
    centers = cast(Tensor, matches.indices).flatten(1)
    return matches, Neighborhood(centers, first, last, history.is_key, SENTENCE_RADIUS)


class EntityGraphBuilder(nn.Module):
    """The weights that decide which tokens are coupled, with which phase lags, and which are driven."""

    def __init__(self, embedding_size: int, **factory: Any) -> None:
        super().__init__()
        self.lexicon = Lexicon(embedding_size, **factory)
        self.words = ScaledProjection(embedding_size, FEATURE_SIZE, 1.0, **factory)
        self.name = nn.Parameter(torch.randn(FEATURE_SIZE, **factory) / VECTOR_GAIN)
        self.keys = ScaledProjection(embedding_size, MATCH_KEY_SIZE, 1.0, **factory)
        self.gaps = ScaledProjection(embedding_size, 1, 0.0, GAP_GAIN, **factory)
        self.context = nn.ModuleList(ContextLayer(**factory) for _ in range(CONTEXT_LAYER_COUNT))
        self.gates = ScaledProjection(FEATURE_SIZE, len(Gates._fields), 0.0, **factory)
        self.content = ScaledProjection(FEATURE_SIZE, OSCILLATOR_COUNT, CONTENT_STD, **factory)
        self.phases = ScaledProjection(FEATURE_SIZE, OSCILLATOR_COUNT, PHASE_STD, **factory)
        self.frequencies = ScaledProjection(FEATURE_SIZE, OSCILLATOR_COUNT, FREQUENCY_STD, **factory)

    def _compute_gap_positions(self, u: Tensor, classes: TokenClasses, history: TokenHistory) -> Tensor:
        """Return the sum of the gaps before each key. A sentence includes all boundary tokens at its end."""
        gain = torch.where(self.lexicon.is_calibrated, 1.0, UNCALIBRATED_GAP_GAIN)
        log_gaps = (gain * self.gaps(u)[..., 0] + MAX_LOG_GAP * classes.is_boundary).clamp_max(MAX_LOG_GAP)
        gaps = history.extend("gaps", (INIT_GAP * log_gaps.exp() * classes.is_punctuation)[..., None])
        return history.accumulate("gap_positions", history.shift(gaps, -1)[..., 0] * ~classes.is_boundary)

    def _compute_gates(self, features: Tensor, noise: float) -> Gates:
        logits = self.gates(features)
        if noise:
            # A random function of the features, so that the noise does not depend on how a batch is split.
            weights = torch.randn(FEATURE_SIZE, logits.shape[-1], device="cpu").to(features)
            phases = F.normalize(features.detach(), dim=-1) @ weights * NOISE_PHASE_STD
            logits = logits + noise * 2**0.5 * phases.sin()
        return Gates(*logits.unbind(-1))

    def _compute_match_vectors(
        self, u: Tensor, span_logits: Tensor, nearby: Neighborhood, history: TokenHistory
    ) -> tuple[Tensor, Tensor]:
        """Return queries and keys whose product is 0 for mentions of one name, and otherwise negative.

        Adjacent entity tokens form a span. Equal tokens do not match if both have a span on one side and these differ,
        so "Ann Lee" matches "Ann" but not "Ann Kim".
        """
        own = F.normalize(self.keys(u), dim=-1)
        all_keys = history.extend("token_keys", own)
        costs = -_compute_log_sigmoid(span_logits)
        # Centered on each token, so that the distance of two tokens is the cost of both and of all between them.
        centers = history.accumulate("span_ends", costs) - (half_costs := history.extend("span_costs", costs / 2))
        weights = exponentiate(-nearby.measure_distances(centers) - nearby.select(half_costs) - costs[..., None] / 2)
        ones = torch.ones_like(own[..., :1])
        queries, keys = [own, ones], [own, -ones]
        for is_on_side in (nearby.offsets < 0,) if history.is_causal else (nearby.offsets < 0, nearby.offsets > 0):
            side = nearby.build_graph(weights * is_on_side)
            sums, presence = side.aggregate(all_keys), side.weights.sum(-1, keepdim=True).clamp_max(1)
            half_squares = sums.square().sum(-1, keepdim=True) / 2
            queries.append(presence * torch.cat((sums, half_squares, ones), dim=-1))
            keys.append(presence * torch.cat((sums, -ones, -half_squares), dim=-1))
        return MATCH_LOGIT_SCALE * torch.cat(queries, dim=-1), torch.cat(keys, dim=-1)

    def _compute_features(
        self, words: Tensor, word_weights: Tensor, nearby: Neighborhood, gap_positions: Tensor, history: TokenHistory
    ) -> Tensor:
        weights = exponentiate(-_measure_sentence_distances(nearby, gap_positions))
        weights = weights * nearby.select(history.extend("word_weights", word_weights))
        weights = weights * weights.sum(-1, keepdim=True).clamp_min(1).rsqrt()
        before = nearby.build_graph(weights * (nearby.offsets < 0))
        after = None if history.is_causal else nearby.build_graph(weights * (nearby.offsets > 0))
        first_offset = 1 - CONVOLUTION_SIZE if history.is_causal else -(CONVOLUTION_SIZE // 2)
        positions, taps = gap_positions[..., None], {}
        for offset in range(first_offset, first_offset + CONVOLUTION_SIZE):
            taps[offset] = exponentiate(-(history.shift(positions, offset) - positions[:, history.past_length :]).abs())
        for index, layer in enumerate(self.context):
            words = layer(words, before, after, taps, history, f"context_{index}")
        return words

    def _compute_drive(
        self,
        words: Tensor,
        word_weights: Tensor,
        gates: Gates,
        prior: Tensor,
        context: Graph,
        rows: Neighborhood,
        history: TokenHistory,
        is_pruned: bool,
    ) -> Tensor:
        """Return c: a constant at the mentions that are sources, and the content of the words around each mention."""
        sources = _compute_drive_amplitudes(gates.source + prior, _open_gate(prior).exp(), is_pruned)
        contents = self.content(words) * _compute_drive_amplitudes(
            gates.content + (word_weights + 1e-6).log(), word_weights, is_pruned
        )
        real, imaginary = context.aggregate(history.extend("contents", contents)).chunk(2, dim=-1)
        constant = gather_tokens(history.extend("sources", sources), rows.centers).expand_as(real)
        return torch.cat((constant, real, torch.zeros_like(real), imaginary), dim=-1)

    def _compute_angles(self, words: Tensor, features: Tensor, history: TokenHistory) -> Tensor:
        """Return θ. Its cumulative sum makes a lag depend on the words between two mentions, and on their order."""
        sums = history.accumulate("angle_sums", self.frequencies(words))
        return LAG_SCALE * (sums + history.extend("phases", self.phases(features)))

    def forward(self, embeddings: Tensor, history: TokenHistory, noise: float, is_pruned: bool) -> EntitySystem:
        threshold = PRUNING_THRESHOLD if is_pruned else 0.0
        nearby = Neighborhood(history.positions, history.first, history.last, history.is_key, SENTENCE_RADIUS)
        u, classes = self.lexicon(embeddings, nearby, history)
        gap_positions = self._compute_gap_positions(u, classes, history)
        # All names have one vector, so that a sentence has the same features whoever it is about.
        word_weights = (1 - classes.entity).square()
        words = torch.lerp(self.name.to(u) * VECTOR_GAIN, self.words(u), word_weights[..., None])
        features = self._compute_features(words, word_weights, nearby, gap_positions, history)
        gates = self._compute_gates(features, noise)

        span_logits = ENTITY_PRIOR_LOGIT * (classes.entity - 0.5) + gates.span.clamp(-ENTITY_PRIOR_LOGIT, 0.0)
        queries, keys = self._compute_match_vectors(u, span_logits, nearby, history)
        keys, match_logits = history.extend("keys", keys), _open_gate(gates.match + classes.prior)
        match_logits = history.extend("match_logits", match_logits)
        if history.is_causal:
            # A causal token cannot tell whether its name continues, so only the last token of a name is read.
            end_logits = F.pad(_compute_log_sigmoid(-2 * history.extend("span_logits", span_logits))[:, 1:], (0, 1))
            matches, rows = _match_earlier_mentions(
                queries, classes.prior, keys, match_logits + end_logits, history, threshold
            )
            # A first mention has no state, and would only dilute the others.
            state_logits = history.extend("state_logits", (matches.weights.sum(-1) + NULL_WEIGHT).log())
        else:
            matches, rows = _match_all_mentions(queries, keys, match_logits, history, threshold), nearby
            end_logits = state_logits = torch.zeros_like(match_logits)

        distances = _measure_sentence_distances(rows, gap_positions)
        mention_logits = history.extend("mention_logits", _open_gate(gates.sentence + classes.prior))
        logits = rows.select(mention_logits + state_logits + end_logits) - distances
        sentences = rows.build_graph(normalize_logits(logits, threshold, NULL_WEIGHT))

        readout_logits = _open_gate(gates.readout + READOUT_PRIOR_SCALE * classes.prior)
        logits = nearby.select(history.extend("readout_logits", readout_logits) + state_logits)
        logits = logits + nearby.select(end_logits) * (nearby.offsets < 0)
        logits = logits - READOUT_GAP_SCALE * nearby.measure_distances(gap_positions)
        logits = logits - READOUT_TOKEN_DISTANCE * nearby.offsets.abs().to(logits.dtype)
        readout = nearby.build_graph(normalize_logits(logits, threshold, NEGLIGIBLE_NULL_WEIGHT))

        mention_gates = (gather_tokens(mention_logits, rows.centers).exp() - threshold).relu()[..., None]
        context = rows.build_graph(mention_gates * (exponentiate(-distances) - threshold**3).relu())
        drive = self._compute_drive(words, word_weights, gates, classes.prior, context, rows, history, is_pruned)
        angles = self._compute_angles(words, features, history)
        units = F.pad(angles.new_full((OSCILLATOR_COUNT // 2,), LAG_SCALE), (0, OSCILLATOR_COUNT // 2), value=1.0)
        key_rotation = compute_rotation(angles, units)
        row_rotation = compute_rotation(-gather_tokens(angles, rows.centers), units)
        return EntitySystem(matches, sentences, drive, key_rotation, row_rotation, readout, history.is_causal)
