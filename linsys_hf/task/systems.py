"""Linear systems over the prime field GF(p), single or batched: exact solutions and tokenization."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from linsys_hf._shared.errors import UserError

Integers = NDArray[np.int64]

# The train/test split hashes the entries as int8.
MAX_MODULUS = 127
MAX_UNKNOWNS = 64
# The digits are tokens 0..p-1; the special tokens are these offsets from p.
BAR, END_OF_ROW, EQUALS, SLOT, PAD = range(5)


def check_task(n: int, p: int) -> None:
    """Raise unless `n` unknowns mod `p` is a supported task."""
    if not 2 <= p <= MAX_MODULUS or any(p % factor == 0 for factor in range(2, math.isqrt(p) + 1)):
        raise UserError(f"modulus must be a prime from 2 to {MAX_MODULUS}, got {p}.")
    if not 1 <= n <= MAX_UNKNOWNS:
        raise UserError(f"num_unknowns must be from 1 to {MAX_UNKNOWNS}, got {n}.")


def eliminate(augmented: np.ndarray, p: int) -> tuple[Integers, Integers]:
    """Gauss-Jordan elimination of `[A | B]`, shaped (..., n, n + m), with entries in 0..p-1.

    Returns det A and the (..., n, m) solution X of A X = B, which is undefined where det A = 0.
    """
    *batch, n, columns = augmented.shape
    # The batch axis is innermost, in the narrowest dtype that fits p², so each step is a few long vector operations.
    rows = augmented.reshape(-1, n, columns).transpose(1, 2, 0).astype(np.int8 if p <= 11 else np.int16, order="C")
    inverses = np.array([0] + [pow(value, -1, p) for value in range(1, p)], dtype=rows.dtype)
    systems = np.arange(rows.shape[-1])
    determinant = np.ones_like(rows[0, 0])

    def reduce(values: np.ndarray) -> np.ndarray:
        return values - values // p * p  # NumPy vectorizes division by a constant, but not the remainder.

    for column in range(n):
        # Adding a lower row fills a missing pivot and, unlike a swap, keeps the determinant's sign.
        source_row = (rows[column:, column] != 0).argmax(0)
        pivot_row = reduce(rows[column, column:] + rows[column + source_row, column:, systems].T * (source_row > 0))
        determinant = reduce(determinant * pivot_row[0])
        pivot_row = reduce(pivot_row * inverses[pivot_row[0]])
        rows[:, column:] = reduce(rows[:, column:] - rows[:, column, None] * pivot_row)
        rows[column, column:] = pivot_row
    solution = rows[:, n:].transpose(2, 0, 1).reshape(*batch, n, columns - n)
    return determinant.reshape(batch).astype(np.int64), solution.astype(np.int64)


def is_invertible(A: np.ndarray, p: int) -> NDArray[np.bool_]:
    """Return which of the (..., n, n) matrices, with entries in 0..p-1, have full rank."""
    # An empty column is the most common cause of singularity in a sparse matrix, and is cheap to detect.
    invertible = np.asarray(A.any(-2).all(-1))
    if invertible.any():
        invertible[invertible.copy()] = eliminate(A[invertible], p)[0] != 0
    return invertible


def reduce_modulo(values: ArrayLike, p: int, name: str) -> Integers:
    """Reduce integers of any sign and size to 0..p-1. Other values raise an error that refers to `name`."""
    if isinstance(values, torch.Tensor):
        values = values.float().numpy(force=True) if values.dtype == torch.bfloat16 else values.numpy(force=True)
    # Python's integers stay exact as objects, where NumPy would round a mix of huge and negative ones to floats.
    array = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
    if array.dtype.kind in "iub":
        return np.asarray(array % p, dtype=np.int64)
    for value in array.flat:
        if isinstance(value, list | tuple | np.ndarray):
            raise UserError(f"The rows of {name} differ in length.")
        if isinstance(value, float | np.floating):
            if not value.is_integer():  # type: ignore[union-attr]
                raise UserError(f"{name} must contain only integers, but contains {value}.")
            if abs(float(value)) >= 2.0 ** (np.finfo(type(value)).nmant + 1):
                raise UserError(f"{name} contains {value}, too large to be exact as a float. Pass it as an integer.")
        elif not isinstance(value, int | np.integer | np.bool_):
            raise UserError(f"{name} must contain only integers, but contains {value!r}.")
    return np.asarray(array % p).astype(np.int64)


def as_system(A: ArrayLike, b: ArrayLike, p: int) -> tuple[Integers, Integers]:
    """Return `A` with shape (..., n, n) and `b` with shape (..., n), reduced mod p. `b` may be a column vector."""
    matrix, rhs = reduce_modulo(A, p, "A"), reduce_modulo(b, p, "b")
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or matrix.size == 0:
        raise UserError(f"A must be square, with one row for each unknown, but its shape is {matrix.shape}.")
    if rhs.shape not in (matrix.shape[:-1], (*matrix.shape[:-1], 1)):
        raise UserError(f"b must have one entry for each row of A, shape {matrix.shape[:-1]}, but has {rhs.shape}.")
    return matrix, rhs.reshape(matrix.shape[:-1])


def solve(A: ArrayLike, b: ArrayLike, p: int = 3) -> Integers:
    """Return the exact solution x of A x = b (mod p). Raise if A is singular."""
    check_task(1, p)
    matrix, rhs = as_system(A, b, p)
    determinant, solution = eliminate(np.concatenate([matrix, rhs[..., None]], axis=-1), p)
    if not determinant.all():
        location = f" of system {np.flatnonzero(determinant == 0)[0]}" if determinant.ndim else ""
        raise UserError(f"The matrix{location} is singular mod {p}, so the system has no solution or several.")
    return solution[..., 0]


def multiply_modulo(A: np.ndarray, x: np.ndarray, p: int) -> Integers:
    """Compute A x mod p, for A shaped (..., n, n) and x shaped (..., n)."""
    return np.einsum("...ij,...j->...i", A, x, dtype=np.int64) % p


def encode(A: ArrayLike, b: ArrayLike, p: int = 3) -> Integers:
    """Return input IDs of shape (..., n(n + 4) + 1): each row as `coefficients | b ;`, then `=` and n answer slots."""
    matrix, rhs = as_system(A, b, p)
    *batch, n = rhs.shape
    rows = np.empty((*batch, n, n + 3), dtype=np.int64)
    rows[..., :n], rows[..., n], rows[..., n + 1], rows[..., n + 2] = matrix, p + BAR, rhs, p + END_OF_ROW
    answer_tokens = np.broadcast_to([p + EQUALS] + [p + SLOT] * n, (*batch, n + 1))
    return np.concatenate([rows.reshape(*batch, -1), answer_tokens], axis=-1)


def _compute_place_values(n: int, p: int) -> Integers:
    if p**n > 2**63:
        raise UserError(f"The answer codes of {n} unknowns mod {p} overflow a 64-bit integer.")
    return p ** np.arange(n, dtype=np.int64)


def answer_code(x: ArrayLike, p: int = 3) -> Integers:
    """Encode answers of shape (..., n) as integers: the sum of x[i] · p^i."""
    digits = reduce_modulo(x, p, "x")
    return digits @ _compute_place_values(digits.shape[-1], p)


def answer_digits(code: ArrayLike, n: int = 8, p: int = 3) -> Integers:
    """Invert `answer_code`, and return answers of shape (..., n)."""
    return np.asarray(code)[..., None] // _compute_place_values(n, p) % p
