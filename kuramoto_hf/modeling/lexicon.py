"""What entity coupling knows about a token before training, from its embedding and those of its word."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuramoto_hf.modeling.token_history import TokenHistory
from kuramoto_hf.ops.graph import Neighborhood
from kuramoto_hf.ops.reference import normalize_hidden_states

# The logit by which the gates of a token that is no entity start lower than those of an entity.
ENTITY_PRIOR_LOGIT = 8.0
# Gives normalized embeddings an RMS of about 1.
EMBEDDING_SCALE = 0.8


class TokenLogits(NamedTuple):
    """The outputs of the classifiers, which see one token at a time."""

    entity: Tensor
    punctuation: Tensor
    boundary: Tensor
    continuation: Tensor
    """Whether the token continues the word of the previous one."""
    prefix: Tensor
    """Whether a name could begin with the token."""


class TokenClasses(NamedTuple):
    """All are `(batch, tokens)`."""

    entity: Tensor
    """The probability that the token is part of a name."""
    prior: Tensor
    """The offset of its gate logits, from `−ENTITY_PRIOR_LOGIT` to 0."""
    is_punctuation: Tensor
    is_boundary: Tensor


def normalize_embeddings(embeddings: Tensor) -> Tensor:
    return normalize_hidden_states(embeddings)[0] * EMBEDDING_SCALE


def _compute_entity_probabilities(logits: TokenLogits, nearby: Neighborhood, history: TokenHistory) -> Tensor:
    """Combine the tokens of each word. An error on one of them would split a name, or link unrelated sentences."""
    own, is_punctuation = logits.entity.sigmoid(), logits.punctuation > 0
    is_first, is_prefix = ((logits.continuation <= 0) | is_punctuation).to(own), (logits.prefix > 0) & ~is_punctuation
    # The tokens after a punctuation mark form a word without a first token.
    counts = history.accumulate("word_counts", is_first)[:, history.past_length :]
    word_ids = 2 * counts - is_punctuation.to(own)
    is_same_word = nearby.is_visible & (nearby.select(history.extend("word_ids", word_ids)) == word_ids[..., None])
    suppression = is_first * (1 - own) * ~is_prefix
    terms = history.extend("word_terms", torch.stack((torch.ones_like(own), logits.entity, suppression), dim=-1))
    count, logit_sum, word_suppression = nearby.build_graph(is_same_word.to(own)).aggregate(terms).unbind(-1)
    # A continuation counts only if its word begins like a name, or if the word as a whole resembles one.
    entity = torch.maximum(own * (1 - word_suppression + suppression), (logit_sum / count.clamp_min(1)).sigmoid())
    previous = history.shift(history.extend("word_entities", entity[..., None]), -1)[..., 0]
    return torch.maximum(entity, previous * is_first * is_prefix)  # As the "Black" of "Ann Blackwood".


class Lexicon(nn.Module):
    """The mean embedding, and a linear classifier for each field of `TokenLogits`.

    `calibrate_kuramoto` fits them. Until then no token is a known entity or boundary, and any may learn to be one.
    They are parameters, so that trainers which copy an adapter's parameters copy them, and their gradient is zero.
    """

    def __init__(self, embedding_size: int, **factory: Any) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(embedding_size, **factory))
        self.directions = nn.Parameter(torch.zeros(len(TokenLogits._fields), embedding_size, **factory))
        self.bias = nn.Parameter(torch.tensor([-20.0, 1.0, -1.0, -1.0, -1.0], **factory))
        self.prior_bias = nn.Parameter(torch.zeros((1,), **factory))

    @property
    def is_calibrated(self) -> Tensor:
        return self.directions.abs().sum() > 0

    def forward(self, embeddings: Tensor, nearby: Neighborhood, history: TokenHistory) -> tuple[Tensor, TokenClasses]:
        """Return the normalized and centered `embeddings`, and the class of each token."""
        # DistributedDataParallel requires a gradient for every parameter.
        mean, directions, bias, prior_bias = (
            (weight.detach() + 0 * weight).to(embeddings.dtype)
            for weight in (self.mean, self.directions, self.bias, self.prior_bias)
        )
        normalized = normalize_embeddings(embeddings)
        logits = TokenLogits(*(normalized @ directions.T + bias).unbind(-1))
        entity = _compute_entity_probabilities(logits, nearby, history)
        classes = TokenClasses(entity, prior_bias * (1 - entity), logits.punctuation > 0, logits.boundary > 0)
        return normalized - mean, classes
