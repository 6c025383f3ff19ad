import random
from itertools import pairwise

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerFast

from kuramoto_hf import calibrate_kuramoto, inject_kuramoto, load_kuramoto
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.tuner.lexicon_fitting import measure_burstiness
from kuramoto_hf.tuner.vocabulary import read_spelling
from scripts.thinking import english
from tests.kuramoto.modeling.coupled import classify_embeddings
from tests.kuramoto.models import build_model, compute_logits, take_snapshot

NAMES = [f"name{index}" for index in range(30)]
VOCABULARY = ["[PAD]", "[UNK]", "</s>", ".", ",", "?", "likes", "knows", "the", "very", *NAMES]


def build_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", eos_token="</s>")


def generate_texts(count=200):
    """Names recur between sentences. "very" recurs only within one."""
    rng = random.Random(0)
    chains = (rng.sample(NAMES, 4) for _ in range(count))
    verbs = ["likes", "knows", "likes , the", "very very likes"]
    return [" ".join(f"{names[i]} {rng.choice(verbs)} {names[i + 1]} ." for i in range(3)) for names in chains]


def build_base():
    return build_model(hidden_size=64, num_hidden_layers=1)


def classify_ids(model, ids):
    [(_, _, block)] = iter_blocks(model)
    return classify_embeddings(block.graph.lexicon, model.get_input_embeddings().weight[list(ids)])


def classify_vocabulary(model):
    classes = classify_ids(model, range(len(VOCABULARY)))
    flags = classes.entity[0] > 0.5, classes.is_punctuation[0], classes.is_boundary[0]
    return [[word for word, flag in zip(VOCABULARY, each, strict=True) if flag] for each in flags]


@pytest.mark.parametrize("form", ["dataset", "padded_batch", "stream_of_batches"])
def test_calibration_finds_names_and_sentence_boundaries(form):
    tokenizer, texts = build_tokenizer(), generate_texts()
    data = {
        "dataset": Dataset.from_dict(dict(tokenizer(texts))),
        "padded_batch": tokenizer(texts, padding=True, return_tensors="pt"),
        "stream_of_batches": (tokenizer(texts[index::4], padding=True) for index in range(4)),
    }[form]
    model = inject_kuramoto(build_base(), couple_tokens=True, calibration_data=data, tokenizer=tokenizer)
    entities, punctuation, boundaries = classify_vocabulary(model)
    assert [word for word in entities if word in " ".join(texts).split()] == NAMES
    assert (punctuation, boundaries) == (["[PAD]", "</s>", ".", ",", "?"], ["[PAD]", "</s>", ".", "?"])
    assert torch.equal(compute_logits(model), compute_logits(build_base()))


def test_training_without_calibration_warns():
    model, ids = inject_kuramoto(build_base(), couple_tokens=True).train(), torch.tensor([[10, 6, 11]])
    with pytest.warns(UserWarning, match="calibration_data="):
        model(input_ids=ids, labels=ids)


@pytest.mark.filterwarnings("error:.*without calibration")
def test_calibration_uses_the_base_tokenizer_is_saved_and_does_not_train(tmp_path):
    build_base().save_pretrained(tmp_path / "base")
    (tokenizer := build_tokenizer()).save_pretrained(tmp_path / "base")
    base = type(build_base()).from_pretrained(tmp_path / "base")
    batch = tokenizer(generate_texts(), padding=True, return_tensors="pt")
    model = inject_kuramoto(base, couple_tokens=True, calibration_data=batch).train()
    [(_, _, block)] = iter_blocks(model)
    expected = {name: weight.clone() for name, weight in block.graph.lexicon.state_dict().items()}
    optimizer = torch.optim.Adam(block.parameters())
    for _ in range(2):
        model(input_ids=batch.input_ids[:2], labels=batch.input_ids[:2]).loss.backward()
        optimizer.step()
    assert all(weight.grad is not None for weight in block.parameters())
    model.save_pretrained(tmp_path / "adapter")
    [(_, _, loaded)] = iter_blocks(load_kuramoto(tmp_path / "adapter"))
    torch.testing.assert_close(loaded.graph.lexicon.state_dict(), expected, atol=0, rtol=0)


def test_data_without_recurring_tokens_closes_no_gate():
    model, tokenizer = inject_kuramoto(build_base(), couple_tokens=True), build_tokenizer()
    calibrate_kuramoto(model, tokenizer([f"the {name} . likes very" for name in NAMES]), tokenizer)
    assert not classify_ids(model, range(len(VOCABULARY))).prior.any()


@given(st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=12), min_size=1, max_size=8))
def test_burstiness_is_at_most_1_and_positive_only_for_tokens_that_recur(sequences):
    ids, counts, burstiness = measure_burstiness(sequences, {0})
    for token, count, value in zip(ids.tolist(), counts, burstiness, strict=True):
        assert count == sum(token in sequence for sequence in sequences)
        assert value <= (1 if any(sequence.count(token) > 1 for sequence in sequences) else 0)


@pytest.mark.parametrize("sequence_count", [5, 100, 2000])
def test_word_in_every_sentence_is_not_bursty_for_any_number_of_sequences(sequence_count):
    sequences = [[1, name, 0, 1, name, 0, 1, 0] for name in range(2, 2 + sequence_count)]
    burstiness = measure_burstiness(sequences, {0})[2]
    assert burstiness[1] == 0
    assert burstiness[2:].min() > 0.9


def test_unknown_token_is_not_punctuation():
    assert not read_spelling(build_tokenizer(), len(VOCABULARY)).is_punctuation[VOCABULARY.index("[UNK]")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration_data": ["some text"]}, "tokenized examples with input_ids"),
        ({"calibration_data": []}, "no tokens"),
        ({"calibration_data": [{"input_ids": [3, 40]}]}, "outside the vocabulary"),
        ({"calibration_data": [{"input_ids": [3]}], "tokenizer": None}, "Pass tokenizer="),
        ({"calibration_data": [{"input_ids": [3]}], "couple_tokens": False}, "requires couple_tokens"),
        ({}, "tokenizer requires calibration_data"),
    ],
)
def test_invalid_calibration_raises_and_leaves_the_base_unchanged(arguments, message):
    base = build_base()
    before = take_snapshot(base)
    with pytest.raises(ValueError, match=message):
        inject_kuramoto(base, **{"couple_tokens": True, "tokenizer": build_tokenizer()} | arguments)
    assert take_snapshot(base) == before


@pytest.mark.parametrize("kind", ["wordpiece", "byte_level"])
def test_spelling_is_read_from_each_kind_of_tokenizer(kind):
    texts = ["!", " the", "s", " The", " Ann", " ann", "7", "雨"]
    if kind == "wordpiece":
        tokens = [text.strip() if text != "s" else "##s" for text in texts]
    else:
        encode_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        tokens = [encode_bytes(text)[0][0] for text in texts]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}))
    backend.decoder = decoders.WordPiece() if kind == "wordpiece" else decoders.ByteLevel()
    spelling = read_spelling(PreTrainedTokenizerFast(tokenizer_object=backend), len(texts))
    assert {name: [texts[index] for index in flags.nonzero()] for name, flags in spelling._asdict().items()} == {
        "is_punctuation": ["!"],
        "is_boundary": ["!"],
        "is_continuation": ["s"],
        "is_lowercase": [" the", " ann"],
        "is_capitalized": [" The", " Ann"],
        "is_proper": [" Ann"],
        "is_frequent_word": [" the", " The", " ann"],
    }


def test_entity_that_is_written_without_a_space_is_separate_from_the_token_before_it():
    tokens, rng = [";", "▁var", "▁is", *"abcdefghijklmnop"], random.Random(0)
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}))
    backend.decoder = decoders.Metaspace()
    chains = (rng.sample(range(3, len(tokens)), 4) for _ in range(200))
    sequences = [[token for a, b in pairwise(chain) for token in (1, a, 2, 1, b, 0)] for chain in chains]
    model = inject_kuramoto(build_base(), couple_tokens=True)
    calibrate_kuramoto(model, {"input_ids": sequences}, PreTrainedTokenizerFast(tokenizer_object=backend))
    assert (classify_ids(model, sequences[0]).entity[0] > 0.5).tolist() == [token > 2 for token in sequences[0]]


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google/bert_uncased_L-2_H-128_A-2", "distilbert/distilgpt2"])
def test_calibration_recognizes_names_and_words_that_its_examples_lack(name):
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(name)
    examples = tokenizer([english.generate_story(rng)["story"] for _ in range(500)])
    model = inject_kuramoto(AutoModel.from_pretrained(name), couple_tokens=True, calibration_data=examples)

    def compute_probabilities(text):
        return classify_ids(model, tokenizer(text, add_special_tokens=False).input_ids).entity

    assert compute_probabilities(" Giorgio Haraldsson Underwood").min() > 0.6
    assert compute_probabilities(". All spring our deputy mentors and evaluates a junior analyst").max() < 0.4
