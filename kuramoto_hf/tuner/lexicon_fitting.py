"""Fitting the classifiers of a `Lexicon` to token sequences and to the spelling of the vocabulary."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kuramoto_hf.modeling.lexicon import ENTITY_PRIOR_LOGIT, Lexicon
from kuramoto_hf.tuner.vocabulary import Spelling

# Bounds the embeddings that the classifiers are fitted to. The lowest ids are the most frequent tokens.
MAX_VOCABULARY_ELEMENTS = 1 << 26
# A token is an entity to the degree that its burstiness is above the first value, and fully so at the second.
MIN_BURSTINESS, MAX_BURSTINESS = 0.1, 0.4
SEEN_PENALTY, ENTITY_PENALTY, SPELLING_PENALTY = 3e-3, 1e-3, 1e-7
ENTITY_SHARPNESS = 2.0
# If this fraction of the entities is capitalized, spelling labels the unseen tokens.
MIN_CAPITALIZED_FRACTION = 0.9
# Otherwise an unseen token resembles an entity above this fraction of the entities' median logit.
MIN_LOGIT_FRACTION = 0.4
# The weight of each group of unseen tokens as a fraction of that of all seen ones, and its largest sample.
GROUP_WEIGHT, MAX_GROUP_SIZE = 0.5, 2000
# A seen token's weight is tripled, at most this many times, while the groups add more than this to its error.
MAX_REWEIGHTINGS, MAX_ADDED_ERROR = 6, 0.03


class _Samples(NamedTuple):
    ids: Tensor
    targets: Tensor
    weights: Tensor

    @property
    def is_entity(self) -> Tensor:
        return self.targets > 0.5


def measure_burstiness(sequences: Sequence[Sequence[int]], boundary_ids: set[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the token ids that occur, the number of sequences with each, and how much it recurs beyond chance.

    Burstiness is Cohen's kappa for "the token occurs in a second sentence of the sequence", against a Poisson model.
    It is near 1 for names, and near 0 for the words of templates.
    """
    occurrences: Counter[int] = Counter()
    repeats: Counter[int] = Counter()
    for sequence in sequences:
        sentences, sentence_index = defaultdict(set), 0
        for token in sequence:
            sentences[token].add(sentence_index)
            sentence_index += token in boundary_ids
        if sentence_index <= sum(token in boundary_ids for token in (*sequence[:1], *sequence[-2:])):
            sentences = defaultdict(set, {token: set(range(count)) for token, count in Counter(sequence).items()})
        occurrences.update(sentences.keys())
        repeats.update(token for token, indices in sentences.items() if len(indices) > 1)
    ids = sorted(occurrences)
    counts, repeat_counts = (torch.tensor([each[token] for token in ids]).double() for each in (occurrences, repeats))
    probability = counts / len(sequences)
    expected = 1 + torch.xlogy(1 - probability, 1 - probability) / probability
    return torch.tensor(ids), counts.float(), ((repeat_counts / counts - expected) / (1.05 - expected)).float()


@torch.enable_grad()
def fit_classifier(inputs: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """Return the coefficients of a weighted logistic regression, with the intercept last."""
    coefficients = torch.zeros(inputs.shape[1] + 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([coefficients], max_iter=100, tolerance_grad=1e-8, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = _compute_logits(inputs, coefficients)
        loss = F.binary_cross_entropy_with_logits(logits, targets, weights / weights.sum(), reduction="sum")
        loss = loss + penalty / 2 * coefficients.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return coefficients.detach()


def _compute_logits(inputs: Tensor, coefficients: Tensor) -> Tensor:
    return inputs @ coefficients[:-1] + coefficients[-1]


def _has_capitalized_entities(seen: _Samples, spelling: Spelling) -> bool:
    entity_ids = seen.ids[seen.is_entity & ~spelling.is_continuation[seen.ids]]
    return bool(spelling.is_capitalized[entity_ids].float().mean() > MIN_CAPITALIZED_FRACTION)


def _label_unseen_tokens(seen: _Samples, spelling: Spelling, logits: Tensor) -> list[_Samples]:
    """Return groups of unseen tokens with their likely class. `logits` are those of a fit to the seen tokens alone."""
    if not seen.is_entity.any() or (seen.is_entity | spelling.is_punctuation[seen.ids]).all():
        return []
    frequent, lowercase = spelling.is_frequent_word, spelling.is_lowercase
    if _has_capitalized_entities(seen, spelling):
        # The lexicon suppresses a continuation unless its word begins like a name.
        groups = [(spelling.is_proper, 1.0), (spelling.is_continuation, 1.0), (lowercase, 0.0), (frequent, 0.0)]
    else:
        is_similar = logits > MIN_LOGIT_FRACTION * logits[seen.ids[seen.is_entity]].median()
        groups = [(lowercase & is_similar, 1.0), (frequent & ~is_similar, 0.0)]
    samples = []
    for flags, target in groups:
        candidates = (flags.index_fill(0, seen.ids, False) & logits.isfinite()).nonzero()[:, 0]
        ids = candidates[:: 1 + len(candidates) // MAX_GROUP_SIZE]
        if len(ids):
            ones = torch.ones(len(ids))
            samples.append(_Samples(ids, target * ones, GROUP_WEIGHT * seen.weights.sum() / len(ids) * ones))
    return samples


def _fit_entity_classifier(inputs: Tensor, rows: Tensor, seen: _Samples, spelling: Spelling) -> Tensor:
    """Fit to the seen tokens and to labelled unseen ones. Without those, a fifth of common words pass as entities.

    `inputs[rows[id]]` is the embedding of a token id, if `rows[id] >= 0`.
    """
    seen_inputs = inputs[rows[seen.ids]]

    def compute_errors(coefficients: Tensor) -> Tensor:
        return (_compute_logits(seen_inputs, ENTITY_SHARPNESS * coefficients).sigmoid() - seen.targets).abs()

    coefficients = fit_classifier(seen_inputs, seen.targets, seen.weights, SEEN_PENALTY)
    logits = _compute_logits(inputs, coefficients)[rows].where(rows >= 0, torch.nan)
    if groups := _label_unseen_tokens(seen, spelling, logits):
        max_errors = compute_errors(coefficients) + MAX_ADDED_ERROR
        ids, targets, weights = map(torch.cat, zip(seen, *groups, strict=True))
        for _ in range(MAX_REWEIGHTINGS):
            coefficients = fit_classifier(inputs[rows[ids]], targets, weights, ENTITY_PENALTY)
            if not (is_worse := compute_errors(coefficients) > max_errors).any():
                break
            weights[: len(is_worse)][is_worse] *= 3
    return ENTITY_SHARPNESS * coefficients


def _find_continuations(sequences: Sequence[Sequence[int]], seen: _Samples, spelling: Spelling) -> Tensor:
    """Exclude the tokens that usually differ in class from the token before them, as the x of `varx` does."""
    is_entity = torch.zeros_like(spelling.is_continuation).index_put((seen.ids,), seen.is_entity)
    previous, current = torch.tensor([pair for each in sequences for pair in pairwise(each)]).view(-1, 2).long().T
    votes = torch.where(is_entity[previous] == is_entity[current], 1, -1) * ~spelling.is_punctuation[previous]
    return spelling.is_continuation & (torch.zeros_like(is_entity, dtype=torch.long).index_add(0, current, votes) >= 0)


def fit_lexicon(
    lexicon: Lexicon, embed: Callable[[Tensor], Tensor], sequences: Sequence[Sequence[int]], spelling: Spelling
) -> None:
    """Set the parameters of `lexicon`. `embed` maps token ids to normalized embeddings on the CPU."""
    is_punctuation = spelling.is_punctuation
    ids, counts, burstiness = measure_burstiness(sequences, set(spelling.is_boundary.nonzero()[:, 0].tolist()))
    targets = ((burstiness - MIN_BURSTINESS) / (MAX_BURSTINESS - MIN_BURSTINESS)).clamp(0, 1) * ~is_punctuation[ids]
    seen = _Samples(ids, targets, counts.sqrt())

    # The seen tokens weigh more, since an error on one of them would recur in most inputs.
    weights = (torch.arange(len(is_punctuation)) * len(lexicon.mean) < MAX_VOCABULARY_ELEMENTS) + 10.0 * is_punctuation
    weights[ids] += 10 * seen.weights
    is_fitted = weights > 0
    inputs, rows = embed(is_fitted.nonzero()[:, 0]), (is_fitted.cumsum(0) - 1).where(is_fitted, -1)

    def fit_flags(flags: Tensor, is_relevant: Tensor | bool = True) -> Tensor:
        if not flags.any():
            return F.pad(torch.zeros(inputs.shape[1]), (0, 1), value=-1.0)
        return fit_classifier(inputs, flags[is_fitted].float(), (weights * is_relevant)[is_fitted], SPELLING_PENALTY)

    is_prefix = spelling.is_capitalized.index_put((ids,), seen.is_entity) & _has_capitalized_entities(seen, spelling)
    is_continuation = _find_continuations(sequences, seen, spelling)
    coefficients = torch.stack(
        [
            _fit_entity_classifier(inputs, rows, seen, spelling),
            fit_flags(is_punctuation),
            fit_flags(spelling.is_boundary),
            fit_flags(is_continuation),
            fit_flags(is_prefix, ~is_continuation),
        ]
    )
    lexicon.directions.copy_(coefficients[:, :-1])
    lexicon.bias.copy_(coefficients[:, -1])
    seen_inputs = inputs[rows[ids]]
    lexicon.prior_bias.fill_(-ENTITY_PRIOR_LOGIT * bool((_compute_logits(seen_inputs, coefficients[0]) > 0).any()))
    frequencies = torch.bincount(torch.tensor([token for each in sequences for token in each]))[ids].float()
    lexicon.mean.copy_(frequencies @ seen_inputs / frequencies.sum())
