import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kuramoto_hf.storage.fingerprint import Fingerprint

DTYPES = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16])
SEEDS, INDICES = st.integers(0, 1000), st.integers(0, 34)


def build_weights(seed, scale=1.0):
    return scale * torch.randn(5, 7, generator=torch.Generator().manual_seed(seed))


@given(SEEDS, st.sampled_from([1e-9, 1e-5, 0.02, 100.0]), DTYPES, DTYPES, DTYPES)
def test_fingerprint_matches_across_dtypes(seed, scale, stored, first, second):
    checkpoint = build_weights(seed, scale).to(stored)
    assert Fingerprint.from_tensor(checkpoint.to(first)).matches(checkpoint.to(second))


@given(SEEDS, DTYPES, INDICES)
def test_one_ulp_change_of_any_element_is_detected(seed, dtype, index):
    tensor = build_weights(seed).to(dtype)
    fingerprint, entries = Fingerprint.from_tensor(tensor), tensor.view(-1)
    entries[index] *= 1 + max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    assert not fingerprint.matches(tensor)


@given(SEEDS, DTYPES, DTYPES)
def test_order_scale_and_shape_are_compared_across_dtypes(seed, first, second):
    tensor = build_weights(seed)
    for other in (tensor.flip(0), tensor.roll(1), -tensor, tensor * 1.02, tensor.view(7, 5)):
        assert not Fingerprint.from_tensor(tensor.to(first)).matches(other.to(second))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_all_chunks_are_compared_for_any_strides(dtype):
    tensor = torch.ones(1025, 2048, dtype=dtype)
    fingerprint = Fingerprint.from_tensor(tensor)
    assert fingerprint.matches(tensor.T.contiguous().T)
    tensor[-1, -1] = 2
    assert not fingerprint.matches(tensor)
