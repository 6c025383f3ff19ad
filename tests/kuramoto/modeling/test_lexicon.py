"""How the lexicon combines the tokens of a word, with one-hot embeddings and classifiers that are set by hand."""

import pytest
import torch

from kuramoto_hf.modeling.lexicon import Lexicon, normalize_embeddings
from tests.kuramoto.modeling.coupled import classify_embeddings

# The entity logit of each token. "+" marks a continuation, and a capitalized token is a prefix.
ENTITY_LOGITS = {"Ann": 9, "Under": -9, "black": -2, "overse": -19, "+wood": 9, "+es": 6, "+s": -9, "met": -9, "(": -9}


@torch.no_grad()
def find_entities(text, is_causal):
    vocabulary, tokens = list(ENTITY_LOGITS), text.split()
    lexicon, embeddings = Lexicon(len(vocabulary)), torch.eye(len(vocabulary))
    flags = [[token == "(", False, token[0] == "+", token[0].isupper()] for token in vocabulary]
    logits = torch.cat((torch.tensor([list(ENTITY_LOGITS.values())]), 2.0 * torch.tensor(flags).T - 1))
    lexicon.directions.copy_(logits / normalize_embeddings(embeddings).max())
    lexicon.bias.zero_()
    entity = classify_embeddings(lexicon, embeddings[[vocabulary.index(each) for each in tokens]], is_causal).entity
    return " ".join(token for token, probability in zip(tokens, entity[0], strict=True) if probability > 0.8)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ann overse +es +es Ann", "Ann Ann"),
        ("met Under met", ""),
        ("met Under +wood", "+wood"),
        ("Ann Under +wood met", "Ann Under +wood"),
        ("Ann +s met", "Ann"),
        ("met ( +wood", "+wood"),
    ],
)
def test_tokens_of_a_word_are_classified_together(text, expected, is_causal):
    assert find_entities(text, is_causal) == expected


def test_continuation_makes_its_first_token_an_entity_only_if_that_can_see_it():
    assert [find_entities("met black +wood", causal) for causal in (False, True)] == ["black +wood", "+wood"]
