import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from linsys_hf._shared.errors import UserError
from linsys_hf.basin.fractal import (
    basin_entropy,
    boundary_entropy,
    find_roughest_window,
    median_split_exponent,
    uncertainty_exponent,
)
from linsys_hf.basin.lyapunov import compute_finite_time_exponent


def build_carpet(levels):
    pattern = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]])
    return pattern if levels == 1 else np.kron(build_carpet(levels - 1), pattern)


def test_straight_boundary_is_smooth():
    labels = np.broadcast_to(np.arange(503) < 252, (503, 503))
    fit, entropy = uncertainty_exponent(labels), basin_entropy(labels)
    assert (fit.alpha, fit.dimension, fit.r_squared) == pytest.approx((1, 1, 1), abs=0.01)
    split = -0.4 * math.log(0.4) - 0.6 * math.log(0.6)  # One column of boxes in 100 is cut 2 to 3.
    assert entropy == pytest.approx((split / 100, split))


def test_noise_has_the_entropy_of_its_labels_and_no_dimension():
    labels = np.random.default_rng(0).integers(0, 4, (300, 300))
    fit = uncertainty_exponent(labels)
    assert math.isnan(fit.dimension)
    assert "saturated" in fit.reason
    assert fit.shares == pytest.approx([0.75] * 5, abs=0.01)
    # The plug-in estimate from 25 samples of 4 labels falls short by about (4 - 1) / (2 · 25).
    assert basin_entropy(labels) == pytest.approx([math.log(4) - 0.06] * 2, abs=0.01)


def test_sierpinski_carpet_has_its_known_dimension():
    # The holes of each size are one basin. The carpet repeats itself at every third of the scale, so ε does too.
    labels = sum(np.kron(build_carpet(level), np.ones((3 ** (6 - level),) * 2, int)) for level in range(1, 7))
    fit = uncertainty_exponent(labels, distances=(1, 3, 9, 27))
    assert (fit.dimension, fit.r_squared) == pytest.approx((math.log(8) / math.log(3), 1), abs=0.01)


@pytest.mark.parametrize("size", [48, 96, 200])
def test_interval_of_a_smooth_boundary_contains_1(size):
    rng, (i, j) = np.random.default_rng(size), np.indices((size, size)) / size - 0.5
    fits = []
    for angle, offset, radius in rng.uniform((0, -0.25, 0.2), (math.pi, 0.25, 0.5), (10, 3)):
        for labels in (i * math.cos(angle) + j * math.sin(angle) > offset, np.hypot(i - offset, j) < radius):
            fits += [uncertainty_exponent(labels), median_split_exponent(labels.astype(int))]
    assert sum(low <= 1 <= high < low + 0.5 for low, high in (fit.interval for fit in fits)) >= 0.9 * len(fits)


def test_median_split_matches_the_authors_definition():
    # Noise with a power spectrum of k^-3 has level lines of dimension 1.5.
    rng, frequencies = np.random.default_rng(0), np.hypot(*np.meshgrid(*[np.fft.fftfreq(256)] * 2))
    times = np.fft.ifft2(np.fft.fft2(rng.normal(size=(256, 256))) / frequencies.clip(1 / 256) ** 1.5).real
    is_slow, distances = times >= np.median(times), 2 ** np.arange(6)
    shares = np.array([np.mean([is_slow[k:] != is_slow[:-k], is_slow.T[k:] != is_slow.T[:-k]]) for k in distances])
    slope = np.polyfit(np.log(distances[shares < 0.35]), np.log(shares[shares < 0.35]), 1)[0]
    fit = median_split_exponent(times)
    assert (fit.alpha, *fit.shares) == pytest.approx((slope, *shares))
    assert fit.interval[0] < 0.5 < fit.interval[1]


def generate_degenerate_fields():
    i, j = np.indices((96, 96))
    rng = np.random.default_rng(0)
    yield pytest.param(i * i + j * j < 5, "too few", id="a small corner")
    yield pytest.param(rng.integers(40, 60, i.shape), "saturated", id="white noise")
    yield pytest.param(rng.random(i.shape) < 0.03, "saturated", id="sparse noise")
    yield pytest.param((i + j) % 2, "saturated|too few", id="a chessboard")
    yield pytest.param((i < 48) ^ (rng.random(i.shape) < 0.03), "power law", id="an edge in noise")
    yield pytest.param(np.eye(3), "too few", id="three pixels a side")


@pytest.mark.parametrize(("labels", "reason"), list(generate_degenerate_fields()))
def test_degenerate_field_gives_nan_and_a_reason(labels, reason):
    for fit in (uncertainty_exponent(labels), median_split_exponent(labels.astype(int))):
        assert np.isnan([fit.alpha, fit.dimension, *fit.interval]).all()
        assert re.search(reason, str(fit))
    assert (boundary_entropy(labels).reason is not None) == (reason == "too few")


def test_uniform_field_has_no_boundary():
    labels = np.zeros((10, 10), int)
    assert basin_entropy(labels) == pytest.approx((0, math.nan), nan_ok=True)
    assert math.isnan(uncertainty_exponent(labels).alpha)
    assert find_roughest_window(labels, 0.5) is None


def test_invalid_pixels_form_no_boundary():
    labels = np.eye(12, dtype=int)
    assert uncertainty_exponent(labels).shares[0] > 0
    assert uncertainty_exponent(labels, valid=labels == 0).shares == (0,) * 5


@given(arrays(np.int8, (10, 15), elements=st.integers(0, 3), fill=st.nothing()))
def test_metrics_are_invariant_to_relabeling_and_rotation(labels):
    changed = np.rot90(7 - 2 * labels)
    assert basin_entropy(changed) == pytest.approx(basin_entropy(labels), nan_ok=True)
    assert uncertainty_exponent(changed).shares == pytest.approx(uncertainty_exponent(labels).shares)
    assert 0 <= basin_entropy(labels).basin <= math.log(4)


def test_roughest_window_prefers_noise_to_a_long_edge():
    labels = (np.arange(64) < 10) * np.ones((64, 1), int)
    labels[40:56, 20:36] = np.random.default_rng(0).integers(2, 9, (16, 16))
    assert find_roughest_window(labels, 0.25) == pytest.approx((47.5, 27.5), abs=1.5)


@pytest.mark.parametrize(("labels", "message"), [([1, 2], "two-dim"), ([[1, 2]], "no box"), ([[math.nan]], "NaN")])
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(UserError, match=message):
        basin_entropy(labels)


@given(st.integers(0, 999), st.integers(1, 12))
def test_linear_map_has_the_exponent_of_its_matrix_power(seed, steps):
    generator = torch.Generator().manual_seed(seed)
    matrix = torch.linalg.qr(torch.randn(4, 4, generator=generator).double())[0] @ torch.diag(
        torch.tensor([1.7, 1.0, 0.6, 0.2]).double()
    )
    directions = torch.eye(4)[1:3]
    start = torch.randn(2, 4, generator=generator).double()
    actual = compute_finite_time_exponent(lambda x: x @ matrix.T, start, directions, steps)
    expected = torch.linalg.matrix_norm(matrix.matrix_power(steps)[:, 1:3], 2).log() / steps
    torch.testing.assert_close(actual, expected.expand(2), atol=1e-5, rtol=0)


def test_logistic_map_has_exponent_ln_2_without_overflow():
    start = torch.tensor([[0.123]], dtype=torch.float64)
    actual = compute_finite_time_exponent(lambda x: 4 * x * (1 - x), start, torch.ones(1, 1), 1500)
    assert actual.item() == pytest.approx(math.log(2), abs=0.01)
