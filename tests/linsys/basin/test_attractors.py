"""Early exit gives the result of a full run, on systems whose rare saddle points look converged."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from linsys_hf import basin

RES = 32


def build_saddle_system(center, radius, offset=1e-8, growth=0.2, angle=0.0):
    """The states (s, t, 0, 0) within `radius` of `center` land `offset` from a saddle point, and leave it late.

    All other states converge at the same rate to a stable point with the same answer. So until they leave, the
    saddle's pixels have the answers and settle times of their neighbors, and form no boundary.
    """

    def step(states):
        s, t, marker, y = states.unbind(-1)
        is_inside = torch.hypot(s - center[0], t - center[1]) < radius
        first_y = torch.where(is_inside, offset * (1 + s.abs()), -1.0)
        y = torch.where(marker == 0, first_y, torch.where(y < -0.5, y, y + growth * y * (1 - y)))
        cos, sin = 0.7 * math.cos(angle), 0.7 * math.sin(angle)  # A spiral, which never repeats exactly.
        return torch.stack([cos * s - sin * t, sin * s + cos * t, torch.ones_like(s), y], -1)

    return {"step": step, "readout": lambda x: x[:, 3] > 0.5, "origin": torch.zeros(4), "axes": torch.eye(4)[:2]}


def compute_early_and_full(**options):
    fields = [basin.settle_map(**{"res": RES} | options, early_exit=early_exit) for early_exit in (True, False)]
    for name in ("readouts", "settle_by_unknown", "converged", "diverged"):
        assert np.array_equal(*(getattr(field, name) for field in fields)), name
    return fields


@settings(max_examples=8)
@given(st.integers(0, RES - 1), st.integers(0, RES - 1), st.sampled_from([0.01, 0.23]), st.sampled_from([1e-12, 1e-13]))
def test_saddle_of_one_pixel_or_one_percent_is_found_anywhere(row, column, radius, offset):
    center = np.linspace(-2, 2, RES)[[row, column]]
    early, full = compute_early_and_full(**build_saddle_system(center, radius, offset, angle=1.0), loops=200)
    assert 0 < full.readouts.mean() < 0.015
    assert early.audit_failed
    assert early.loops_run.mean() < 0.3 * 200


def test_saddle_is_found_although_its_first_pixels_never_leave():
    system = build_saddle_system((0, 0), 1.0, offset=1e-12)

    def step(states):
        """The central pixels, which converge first, land exactly on the saddle."""
        outputs = system["step"](states)
        outputs[(states[:, 2] == 0) & (states[:, :2].norm(dim=1) < 0.5), 3] = 0
        return outputs

    _, full = compute_early_and_full(**system | {"step": step}, loops=200)
    assert 0.1 < full.readouts.mean() < 0.2


def test_fixed_point_on_a_readout_boundary_is_not_exited_at():
    system = build_saddle_system((9, 9), 0, angle=0.2) | {"readout": lambda x: x[:, 0] > 0}
    _, full = compute_early_and_full(**system, loops=100)
    assert full.settle.min() > 80


@pytest.mark.parametrize("batch_size", [3, None])
def test_more_fixed_points_than_the_cache_can_test_are_exact(batch_size):
    def step(states):
        """Each value of s is a fixed point. It is unstable along y only for s > 1.5."""
        s, t, y = states.unbind(-1)
        return torch.stack([s, 0.5 * t, torch.where(s > 1.5, 1.2 * y * (1 - y / 6), 0.9 * y)], -1)

    system = {"step": step, "readout": lambda x: x[:, 2] > 0.5, "origin": torch.tensor([0, 0, 1e-10])}
    _, full = compute_early_and_full(**system, axes=torch.eye(3)[:2], res=8, loops=150, batch_size=batch_size)
    assert full.readouts.mean() == 1 / 8
