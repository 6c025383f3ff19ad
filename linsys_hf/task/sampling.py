"""Sampling random full-rank systems, and determining their split and difficulty."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from linsys_hf._shared.errors import UserError
from linsys_hf.task.systems import Integers, as_system, check_task, is_invertible, multiply_modulo, reduce_modulo

TEST_FRACTION = 0.05
MAX_ATTEMPTS_PER_WEIGHT_LIMIT = 200
# Candidates per round of `sample_batch`: enough to amortize NumPy's overhead, few enough to fit in cache.
_CHUNK_SIZE = 4096
# The test split of a tiny task can be empty. Otherwise this many consecutive rejections are vanishingly unlikely.
_MAX_REJECTIONS = 2000


class Instance(NamedTuple):
    """A x = b (mod p). From `sample_batch`, each array has a leading batch axis."""

    A: Integers
    b: Integers
    x: Integers


def is_held_out(A: ArrayLike, b: ArrayLike, p: int = 3) -> NDArray[np.bool_]:
    """Return which systems belong to the `"test"` split: 5% of all, chosen by a hash of A and b."""
    matrix, rhs = as_system(A, b, p)
    *batch, n = rhs.shape
    parts = [matrix.reshape(*batch, -1), np.full((*batch, 1), ord("|")), rhs]
    messages = np.concatenate(parts, axis=-1, dtype=np.int8).reshape(-1, n * n + 1 + n)
    digests = b"".join([hashlib.blake2b(message.tobytes(), digest_size=8).digest() for message in messages])
    return np.frombuffer(digests, dtype=">u8").reshape(batch) % 10_000 < 10_000 * TEST_FRACTION


def peel_depths(A: ArrayLike, p: int = 3) -> Integers:
    """Return the 1-based round of substitution that determines each unknown, or -1 if it requires elimination."""
    present = reduce_modulo(A, p, "A") != 0
    depths = np.full(present.shape[:-1], -1, dtype=np.int64)
    for depth in range(1, depths.shape[-1] + 1):
        unresolved = present & (depths < 0)[..., None, :]
        resolved = (unresolved & (unresolved.sum(-1, keepdims=True) == 1)).any(-2)
        if not resolved.any():
            break
        depths[resolved] = depth
    return depths


def needs_elimination(A: ArrayLike, p: int = 3) -> NDArray[np.bool_]:
    """Return which systems substitution alone cannot solve."""
    return np.asarray((peel_depths(A, p) < 0).any(-1))


def _is_test_split(split: str) -> bool:
    if split not in ("train", "test"):
        raise UserError(f"split must be 'train' or 'test', got {split!r}.")
    return split == "test"


def _make_empty_split_error(split: str, n: int, p: int) -> UserError:
    return UserError(f"The {split!r} split of {n} unknowns mod {p} is empty: use more unknowns or a larger modulus.")


def sample_instance(rng: np.random.Generator, split: str = "train", n: int = 8, p: int = 3) -> Instance:
    """Sample one system. It consumes `rng` as the authors' code does, so a seed gives the instance of the paper."""
    check_task(n, p)
    is_test = _is_test_split(split)
    for _ in range(_MAX_REJECTIONS):
        weight_limit = rng.integers(1, n + 1)
        candidates = (_sample_matrix(rng, weight_limit, n, p) for _ in range(MAX_ATTEMPTS_PER_WEIGHT_LIMIT))
        A = next((matrix for matrix in candidates if is_invertible(matrix, p)), None)
        if A is None:
            continue
        x = rng.integers(0, p, size=n)
        b = multiply_modulo(A, x, p)
        if is_held_out(A, b, p) == is_test:
            return Instance(A, b, x)
    raise _make_empty_split_error(split, n, p)


def _sample_matrix(rng: np.random.Generator, weight_limit: np.int64, n: int, p: int) -> Integers:
    A = np.zeros((n, n), dtype=np.int64)
    weights = rng.integers(1, weight_limit + 1, size=n)
    singles = np.flatnonzero(weights == 1)
    groups = [(singles, len(singles))] if len(singles) else []
    for rows, count in groups + [(row, weights[row]) for row in np.flatnonzero(weights > 1)]:
        columns = rng.choice(n, size=count, replace=False)
        A[rows, columns] = rng.integers(1, p, size=count)
    return A


def sample_batch(rng: np.random.Generator, size: int, split: str = "train", n: int = 8, p: int = 3) -> Instance:
    """Sample `size` systems from the distribution of `sample_instance`, vectorized and with another random stream."""
    check_task(n, p)
    is_test = _is_test_split(split)
    if size < 1:
        raise UserError(f"size must be at least 1, got {size}.")
    fraction = TEST_FRACTION if is_test else 1 - TEST_FRACTION
    parts, accepted_count, sampled_count = [], 0, 0
    while accepted_count < size:
        if not accepted_count and sampled_count > _MAX_REJECTIONS:
            raise _make_empty_split_error(split, n, p)
        count = min(_CHUNK_SIZE, int(1.05 * (size - accepted_count) / fraction) + 16)
        A = _sample_invertible_matrices(rng, count, n, p)
        x = rng.integers(0, p, size=(len(A), n))
        b = multiply_modulo(A, x, p)
        keep = is_held_out(A, b, p) == is_test
        parts.append((A[keep], b[keep], x[keep]))
        accepted_count, sampled_count = accepted_count + int(keep.sum()), sampled_count + count
    return Instance(*(np.concatenate(arrays, dtype=np.int64)[:size] for arrays in zip(*parts, strict=True)))


def _sample_invertible_matrices(rng: np.random.Generator, count: int, n: int, p: int) -> NDArray[np.int8]:
    """Sample up to `count` matrices. Retries keep the row weight limit, because resampling it would bias it."""
    weight_limits = rng.integers(1, n + 1, size=count, dtype=np.int8)
    matrices = np.empty((count, n, n), dtype=np.int8)
    pending, total_attempts = np.arange(count), 0
    while len(pending) and total_attempts < MAX_ATTEMPTS_PER_WEIGHT_LIMIT:
        # When few matrices are pending, each gets several attempts per round, which avoids many tiny rounds.
        attempts = min(max(count, 256) // len(pending), MAX_ATTEMPTS_PER_WEIGHT_LIMIT - total_attempts)
        candidates = _sample_matrices(rng, np.repeat(weight_limits[pending], attempts), n, p)
        invertible = is_invertible(candidates, p).reshape(-1, attempts)
        accepted = np.flatnonzero(invertible.any(1))
        matrices[pending[accepted]] = candidates[accepted * attempts + invertible[accepted].argmax(1)]
        pending, total_attempts = np.delete(pending, accepted), total_attempts + attempts
    return np.delete(matrices, pending, axis=0)


def _sample_matrices(rng: np.random.Generator, weight_limits: NDArray[np.int8], n: int, p: int) -> NDArray[np.int8]:
    """Sample one candidate for each row weight limit, computing with the batch axis innermost."""
    shape = (n, len(weight_limits))
    weights = (rng.random(shape) * weight_limits).astype(np.int8) + 1
    single = weights == 1
    single_column = rng.permuted(np.broadcast_to(np.arange(n, dtype=np.int8)[:, None], shape), axis=0)
    missing = np.where(single, 0, weights)
    A = rng.integers(1, p, size=(n, *shape), dtype=np.int8)
    for column in range(n):
        # Taking a column with probability (still missing) / (columns left) makes every subset equally likely.
        taken = rng.integers(0, n - column, size=shape, dtype=np.int16) < missing
        missing -= taken
        A[:, column] *= taken | (single & (single_column == column))
    return A.transpose(2, 0, 1)
