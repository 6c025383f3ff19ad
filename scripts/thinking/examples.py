"""The reasoning examples: a base model, a training budget, and training and test records with a `hops` column."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import english
import symbolic

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
VALIDATION_SIZE = 100
# The records of one test, over all of its depths. Tagging has many answers in each record.
TEST_SIZE, TAGGING_TEST_SIZE = 400, 50

Records = list[dict[str, Any]]
Splits = dict[str, Records]
"""Has "train", "validation" and the tests. The figure shows the first test."""


class Example(NamedTuple):
    title: str
    model: str
    max_steps: int
    batch_size: int
    max_training_hops: int
    column_flags: str
    build_splits: Callable[[int, Path | None], Splits]
    """Takes the number of training records and `--data_dir`."""


def get_data_file(adapter_directory: Path, split: str) -> str:
    return f"{adapter_directory}-{split}.jsonl"


def list_tests(splits: Splits) -> list[str]:
    return [name for name in splits if name.startswith("test")]


def _generate_splits(
    generate_training: Callable[[random.Random], dict[str, Any]], tests: dict[str, Callable[[random.Random], Records]]
) -> Callable[[int, Path | None], Splits]:
    def build_splits(count: int, _: Path | None) -> Splits:
        rng = random.Random(0)
        records = [generate_training(rng) for _ in range(VALIDATION_SIZE + count)]
        splits = {"validation": records[:VALIDATION_SIZE], "train": records[VALIDATION_SIZE:]}
        return splits | {name: generate_test(random.Random(name)) for name, generate_test in tests.items()}

    return build_splits


def _sweep_hops(generate: Callable[[random.Random, int], dict[str, Any]], depths: tuple[int, ...]) -> Callable:
    """The deepest level gets half of the records."""
    levels = [*depths[:-1] * (TEST_SIZE // 2 // max(len(depths) - 1, 1)), *depths[-1:] * (TEST_SIZE // 2)]
    return lambda rng: [generate(rng, hops) for hops in levels]


def _build_english(format_story: Callable[[dict], dict], max_hops: int, ordered: bool) -> Callable:
    def generate(rng: random.Random, hops: int | None = None, vocabulary: Any = english.SEEN) -> dict[str, Any]:
        return format_story(english.generate_story(rng, hops, vocabulary, ordered=ordered))

    tests = {"test": _sweep_hops(generate, (1, 2, 4, 8, max_hops))}
    for name, vocabulary in ("test_unseen", english.UNSEEN), ("test_held_out", english.HELD_OUT):
        tests[name] = _sweep_hops(partial(generate, vocabulary=vocabulary), (max_hops,))
    return _generate_splits(generate, tests)


def _build_tagging(generate: Callable[[random.Random, bool], symbolic.Program]) -> Callable:
    def generate_test(rng: random.Random) -> Records:
        return [symbolic.to_tagged_words(rng, generate(rng, True)) for _ in range(TAGGING_TEST_SIZE)]

    return _generate_splits(lambda rng: symbolic.to_tagged_words(rng, generate(rng, False)), {"test": generate_test})


def _generate_query(rng: random.Random, hops: int | None = None) -> dict[str, Any]:
    return symbolic.to_query(rng, symbolic.generate_chains(rng, hops is not None), hops)


def _read_stepgame(_: int, directory: Path | None) -> Splits:
    if directory is None:
        raise SystemExit("error: stepgame requires --data_dir. docs/coupling.md describes its files.")

    def read_records(name: str, is_kept: Callable[[int], bool]) -> Records:
        dataset = datasets.Dataset.from_json(str(directory / f"{name}.jsonl.gz"))
        return [record for record in dataset if is_kept(record["k"])]

    # The weights are selected on stories of the trained lengths.
    splits = {name: read_records(name, lambda k: k <= 5) for name in ("train", "validation")}
    return splits | {name: read_records(name, lambda k: k == 10) for name in ("test_corrected", "test_noise")}


STORY_FLAGS = "--text_column question story --label_column label"
EXAMPLES = {
    "english": Example(
        "Reporting chains in English", ENCODER, 200, 16, 4, STORY_FLAGS, _build_english(dict, 16, ordered=False)
    ),
    "causal-english": Example(
        "Reporting chains in English, in order",
        DECODER,
        200,
        16,
        4,
        "",
        _build_english(english.to_prompt_and_completion, 12, ordered=True),
    ),
    "causal-english-shuffled": Example(
        "Reporting chains in English, shuffled",
        DECODER,
        200,
        16,
        4,
        "",
        _build_english(english.to_prompt_and_completion, 12, ordered=False),
    ),
    "stepgame": Example("StepGame, stories of 10 sentences", ENCODER, 3000, 32, 5, STORY_FLAGS, _read_stepgame),
    "chains": Example("dog = cat ; cat = 7 ;", ENCODER, 200, 6, 4, "", _build_tagging(symbolic.generate_chains)),
    "causal-chains": Example(
        "cat = 7 ; dog = cat ;",
        DECODER,
        300,
        8,
        4,
        "",
        _generate_splits(_generate_query, {"test": _sweep_hops(_generate_query, (1, 2, 4, 8, 16))}),
    ),
    "islands": Example("Connected components", ENCODER, 200, 4, 4, "", _build_tagging(symbolic.generate_islands)),
}
