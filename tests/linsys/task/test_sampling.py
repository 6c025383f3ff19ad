import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from linsys_hf import task
from linsys_hf._shared.errors import UserError
from tests.linsys.support import DATA

REFERENCES = [json.loads(line) for line in (DATA / "expected_instances.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("expected", REFERENCES, ids=lambda row: f"{row['split']}-{row['seed']}")
def test_seed_gives_the_authors_instance(expected):
    A, b, x = task.sample_instance(np.random.default_rng(expected["seed"]), expected["split"])
    actual = {"A": A, "b": b, "x": x, "tokens": task.encode(A, b)}
    actual |= {"answer_code": task.answer_code(x), "peel_depths": task.peel_depths(A)}
    assert {name: value.tolist() for name, value in actual.items()} == {name: expected[name] for name in actual}
    assert task.solve(A, b).tolist() == expected["x"]
    assert task.is_held_out(A, b) == (expected["split"] == "test")


@given(st.sampled_from([2, 3, 7, 127]), st.integers(3, 6), st.sampled_from(["train", "test"]), st.integers(0, 999))
def test_batch_contains_solved_systems_of_its_split(p, n, split, seed):
    A, b, x = task.sample_batch(np.random.default_rng(seed), 5, split, n, p)
    assert A.shape == (5, n, n)
    assert np.array_equal(task.solve(A, b, p), x)
    assert [bool(task.is_held_out(*system, p)) for system in zip(A, b, strict=True)] == [split == "test"] * 5
    assert np.array_equal(task.answer_digits(task.answer_code(x, p), n, p), x)
    assert np.array_equal(task.encode(A, b, p)[2], task.encode(A[2], b[2], p))


def test_batch_statistics_match_the_authors_sampler():
    A = task.sample_batch(np.random.default_rng(0), 20_000).A
    entries = np.count_nonzero(A, axis=(1, 2))
    # The authors' figures also come from 20,000 draws; each bound is about three standard errors of the difference.
    assert entries.mean() == pytest.approx(22.4, abs=0.35)
    assert entries.std() == pytest.approx(10.1, abs=0.25)
    assert np.mean(entries == 8) == pytest.approx(0.130, abs=0.011)
    assert task.needs_elimination(A).mean() == pytest.approx(0.615, abs=0.015)


def compute_matrix_distribution(n, p):
    """Each matrix's probability among training instances, from the definition, by enumeration."""
    matrices = np.array(list(itertools.product(range(p), repeat=n * n))).reshape(-1, n, n)
    matrices = matrices[np.round(np.linalg.det(matrices)) % p != 0]
    weights = np.count_nonzero(matrices, axis=2)
    rows = np.array([1 / math.comb(n, w) / (p - 1) ** w if w > 1 else 1 / (p - 1) for w in range(n + 1)])
    probabilities = rows[weights].prod(1) / [math.perm(n, singles) for singles in (weights == 1).sum(1)]
    by_limit = [probabilities * (weights.max(1) <= limit) for limit in range(1, n + 1)]
    distribution = sum(within / within.sum() for within in by_limit)
    sides = itertools.product(range(p), repeat=n)
    distribution = distribution * sum(~task.is_held_out(matrices, np.tile(b, (len(matrices), 1)), p) for b in sides)
    return matrices, distribution / distribution.sum()


@pytest.mark.parametrize(
    ("sample", "key"),
    [
        (lambda rng: task.sample_batch(rng, 60_000, n=3).A, lambda A: (A != 0).tobytes()),
        (lambda rng: task.sample_batch(rng, 60_000, n=3).A, lambda A: np.diag(A).tobytes()),
        (lambda rng: [task.sample_instance(rng, n=3).A for _ in range(1500)], np.count_nonzero),
    ],
    ids=["batch patterns", "batch values", "single weights"],
)
def test_both_samplers_follow_the_exact_distribution(sample, key):
    samples = sample(np.random.default_rng(0))
    observed, expected = Counter(map(key, samples)), Counter()
    for matrix, probability in zip(*compute_matrix_distribution(3, 3), strict=True):
        expected[key(matrix)] += probability * len(samples)
    assert observed.keys() <= expected.keys()
    chi_squared, degrees_of_freedom = (
        sum((observed[cell] - mean) ** 2 / mean for cell, mean in expected.items()),
        len(expected) - 1,
    )
    assert chi_squared < degrees_of_freedom + 4 * math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize("sample", [task.sample_instance, lambda rng, **task_: task.sample_batch(rng, 4, **task_)])
def test_impossible_request_raises(sample):
    rng = np.random.default_rng(0)
    with pytest.raises(UserError, match="'train' or 'test'"):
        sample(rng, split="validation")
    with pytest.raises(UserError, match="from 1 to 64"):
        sample(rng, n=65)
    with pytest.raises(UserError, match="is empty"):
        sample(rng, split="test", n=1, p=2)


def test_overflowing_answer_codes_are_rejected():
    with pytest.raises(UserError, match="64-bit"):
        task.answer_code([2] * 40)
