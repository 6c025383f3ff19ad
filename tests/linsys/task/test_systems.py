import numpy as np
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

from linsys_hf._shared.errors import UserError
from linsys_hf.task import systems


@given(st.sampled_from([2, 3, 5, 11, 13, 127]), st.integers(1, 5), st.integers(0, 2**32))
def test_elimination_finds_the_determinant_and_the_solution(p, n, seed):
    rng = np.random.default_rng(seed)
    A = rng.integers(0, p, (6, n, n)) * (rng.random((6, n, n)) < 0.7)
    x = rng.integers(0, p, (6, n))
    determinants, solutions = systems.eliminate(np.concatenate([A, A @ x[..., None] % p], -1), p)
    assert determinants.tolist() == [sympy.Matrix(matrix).det() % p for matrix in A]
    assert systems.is_invertible(A, p).tolist() == (determinants != 0).tolist()
    assert (solutions[..., 0] == x)[determinants != 0].all()


@given(st.lists(st.integers(-(10**30), 10**30), min_size=1, max_size=5))
def test_integers_of_any_size_are_reduced_exactly(values):
    assert systems.reduce_modulo(values, 7, "b").tolist() == [value % 7 for value in values]


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, lambda rows: np.array(rows, dtype=np.float32)])
def test_system_accepts_any_array_type(convert):
    assert systems.solve(convert([[4, -1], [0, 5]]), convert([[-1], [7]])).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("A", "b", "message"),
    [
        ([[1, 2], [2, 1]], [0, 0], "singular mod 3"),
        ([[[1]], [[3]]], [[1], [1]], "system 1 is singular"),
        ([[1, 0, 0], [0, 1, 0]], [0, 0], "must be square"),
        ([[1, 0], [0, 1]], [0, 0, 0], "one entry for each row"),
        ([[1, 0], [0]], [0, 0], "differ in length"),
        ([[1.5]], [0], "only integers"),
        ([[1]], [float("nan")], "only integers"),
        ([[1]], [None], "only integers"),
        ([["1"]], [1], "only integers"),
        ([[1e20]], [1], "too large to be exact"),
        (np.array([[2**24 + 1]], dtype=np.float32), [1], "too large to be exact"),
        (torch.tensor([[2.0**24 + 1]]), [1], "too large to be exact"),
    ],
)
def test_invalid_system_is_rejected(A, b, message):
    with pytest.raises(UserError, match=message):
        systems.solve(A, b)


@pytest.mark.parametrize("p", [1, 4, 9, 131])
def test_modulus_must_be_a_prime_below_128(p):
    with pytest.raises(UserError, match="prime from 2 to 127"):
        systems.solve([[1]], [1], p)
