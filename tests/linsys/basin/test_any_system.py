"""`settle_map` on systems whose basins are known."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from linsys_hf import basin
from linsys_hf._shared.errors import UserError
from tests.linsys.support import DATA

ROOTS = torch.exp(2j * torch.pi * torch.arange(3) / 3)


def apply_newton_step(z):
    return z - (z**3 - 1) / (3 * z**2)


def find_nearest_root(z):
    return (z[:, None] - ROOTS).abs().argmin(-1)


def compute_newton_field(step=apply_newton_step, **options):
    return basin.settle_map(
        step, find_nearest_root, torch.tensor(0j), (1, 1j), **{"half_width": 1.5, "loops": 60} | options
    )


def apply_double_well(x):
    return x + 0.3 * (x - x**3)


def read_signs(x):
    return x > 0


def compute_reference_map(step, readout, states, loops):
    """Return the final readouts and the settle times, running every trajectory for every loop."""
    history = torch.stack([readout(states := step(states)).reshape(len(states), -1) for _ in range(loops)])
    changes = (history[1:] != history[:-1]) * torch.arange(1, loops)[:, None, None]
    return history[-1].numpy(), changes.amax(0).numpy()


@given(st.integers(0, 999), st.integers(2, 45), st.integers(1, 40))
def test_map_matches_the_reference_at_any_loop_limit_and_batch_size(seed, loops, batch_size):
    origin, *axes = 0.2 * torch.randn(3, 2, 3, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)

    def step(x):
        return torch.tanh(1.6 * x + 0.5 * x.roll(1, -1))

    field = basin.settle_map(step, read_signs, origin, axes, res=5, center=(1, 0), loops=loops, batch_size=batch_size)
    grid = torch.linspace(-2, 2, 5)
    states = torch.stack([origin + (1 + s) * axes[0] + t * axes[1] for s in grid for t in grid])
    readouts, times = compute_reference_map(step, read_signs, states, loops)
    assert np.array_equal(field.readouts.reshape(25, 6), readouts)
    assert np.array_equal(field.settle_by_unknown.reshape(25, 6), times)
    labels = field.answers.ravel()
    assert np.array_equal(labels[:, None] == labels, (readouts[:, None] == readouts).all(-1))


def test_newton_basins_keep_their_known_dimension_through_zooms_into_float64():
    field = compute_newton_field(res=192)
    assert field.converged.all()
    assert field.loops_run.mean() < 20
    assert basin.uncertainty_exponent(field.answers).dimension == pytest.approx(1.43, abs=0.03)
    for _ in range(3):
        field = compute_newton_field(res=96, loops=100, **basin.zoom_window(field, 30))
        assert basin.uncertainty_exponent(field.answers).dimension == pytest.approx(1.43, abs=0.1)
    assert field.settings.dtype == "float64"


def test_smooth_boundary_has_dimension_one():
    field = basin.settle_map(apply_double_well, read_signs, torch.tensor([0.1, 0.2]), res=128, half_width=1.0, loops=60)
    fit = basin.uncertainty_exponent(field.answers)
    assert fit.interval[0] < 1 < fit.interval[1] < fit.interval[0] + 0.15
    assert basin.boundary_entropy(field.answers).interval[1] < math.log(2)


def test_early_exit_changes_no_pixel_with_long_chaotic_transients():
    def apply_henon_map(state):
        """Chaotic until it falls into a small hole in the attractor, where it stays."""
        x, y = state.unbind(-1)
        return torch.where((x - 0.3).abs()[:, None] < 0.01, state, torch.stack([1 - 1.4 * x * x + y, 0.3 * x], -1))

    early, full = (
        basin.settle_map(
            apply_henon_map, read_signs, torch.zeros(2), res=48, half_width=0.2, loops=400, early_exit=early_exit
        )
        for early_exit in (True, False)
    )
    assert early.settle.max() > 300
    assert early.loops_run.mean() < 0.5 * full.loops_run.mean()
    assert not early.audit_failed
    for name in ("readouts", "settle_by_unknown", "converged"):
        assert np.array_equal(getattr(early, name), getattr(full, name))


@pytest.mark.parametrize("early_exit", [True, False])
def test_diverged_pixels_have_their_own_label_and_escape_time(early_exit, tmp_path):
    def read_side(z):
        return -(z.real < 0).long()

    window = {"origin": torch.tensor(0j), "axes": (1, 1j), "res": 20, "half_width": 1.5}
    field = basin.settle_map(torch.square, read_side, **window, loops=40, early_exit=early_exit)
    radius = np.hypot(*np.meshgrid(*field.settings.coordinates))
    assert np.array_equal(field.diverged, radius > 1)
    assert np.array_equal(field.answers == field.answers[0, 0], field.diverged)
    assert not (field.diverged & (field.converged | field.capped)).any()
    assert field.settle[0, 0] == math.floor(math.log2(math.log(torch.finfo().max) / math.log(radius[0, 0])))
    assert field.measures()["diverged"] == np.mean(radius > 1)
    assert np.array_equal(np.isnan(basin.lyapunov_map(torch.square, **window, loops=20)), radius > 1)
    field.save(tmp_path / "field.npz")
    assert np.array_equal(basin.Field.load(tmp_path / "field.npz").answers, field.answers)


def test_divergence_after_the_loop_limit_is_ignored():
    def double_until_overflow(x):
        return torch.where(x.abs() > 100, math.inf, 2 * x)

    window = {"origin": torch.full((2,), 3.0), "res": 3, "half_width": 0.1}
    assert not basin.settle_map(double_until_overflow, read_signs, **window, loops=6).diverged.any()
    assert basin.settle_map(double_until_overflow, read_signs, **window, loops=7).diverged.all()


def test_in_place_step_does_not_count_as_converged():
    field = basin.settle_map(lambda x: x.add_(0.1), read_signs, torch.full((2,), -3.0), res=6, half_width=0.1, loops=50)
    assert field.readouts.all()
    assert not field.converged.any()


def test_tolerance_allows_convergence_to_zero():
    strict, loose = (
        basin.settle_map(lambda x: x / 2, read_signs, torch.ones(2), res=6, loops=50, tolerance=tolerance)
        for tolerance in (0.0, 1e-6)
    )
    assert (strict.converged.mean(), loose.converged.mean()) == (0, 1)


def test_default_axes_are_orthonormal_and_seeded():
    def get_corners(seed):
        recorded = []
        basin.settle_map(
            lambda x: recorded.append(x) or x, read_signs, torch.zeros(3, 4), res=2, half_width=0.5, loops=1, seed=seed
        )
        return recorded[0].flatten(1)

    axes = get_corners(1)[1:3] - get_corners(1)[0]
    torch.testing.assert_close(axes @ axes.T, torch.eye(2))
    assert not torch.allclose(get_corners(1), get_corners(2))


def test_lyapunov_map_of_a_complex_function_matches_its_derivative():
    actual = basin.lyapunov_map(apply_newton_step, torch.tensor(0j), (2, 2j), res=4, half_width=0.6, loops=1)
    z = np.add.outer(np.linspace(-1.2, 1.2, 4), 1j * np.linspace(-1.2, 1.2, 4))
    assert actual == pytest.approx(np.log(abs(2 / 3 * (1 - z**-3))), abs=1e-5)


def test_map_resumes_only_with_the_same_plane_step_and_readout(tmp_path):
    calls, interrupt_at = [], None

    def step_until_interrupt(z):
        calls.append(len(z))
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return apply_newton_step(z)

    window = {"res": 32, "batch_size": 20, "resume": tmp_path}
    uninterrupted = compute_newton_field(step_until_interrupt, **window)
    calls, interrupt_at, total_work = [], 2 * len(calls) // 3, sum(calls)
    with pytest.raises(KeyboardInterrupt):
        compute_newton_field(step_until_interrupt, **window)
    for step, readout, axes, message in [
        (apply_newton_step, find_nearest_root, (1j, 1), "setup"),
        (lambda z: 1.1 * apply_newton_step(z), find_nearest_root, (1, 1j), "step function"),
        (apply_newton_step, lambda z: 1 + find_nearest_root(z), (1, 1j), "step function"),
    ]:
        with pytest.raises(UserError, match=message):
            basin.settle_map(step, readout, torch.tensor(0j), axes, half_width=1.5, loops=60, **window)
    resumed = compute_newton_field(step_until_interrupt, **window)
    assert np.array_equal(resumed.settle, uninterrupted.settle)
    assert sum(calls[interrupt_at:]) < 0.7 * total_work


def test_half_precision_uses_autocast_and_missing_float64_support_is_reported():
    torch.manual_seed(0)
    layer, recorded = torch.nn.Linear(4, 4), set()
    layer.register_forward_hook(lambda module, inputs, output: recorded.add(output.dtype))
    assert (
        basin.settle_map(layer, read_signs, torch.ones(4), res=3, loops=9, dtype="bfloat16").settings.dtype
        == "bfloat16"
    )
    assert torch.bfloat16 in recorded
    with pytest.raises(UserError, match=r"requires states in torch\.float64"):
        basin.settle_map(layer, read_signs, torch.ones(4), res=3, half_width=1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda x: x[:, :1]}, "preserve the dtype and shape"),
        ({"step": lambda x: x.double()}, "preserve the dtype and shape"),
        ({"step": lambda x: (x,)}, "got tuple"),
        ({"step": lambda x: x + torch.rand_like(x)}, "random"),
        ({"step": lambda x: x / x.norm()}, "mixes"),
        ({"readout": torch.sign}, "integers"),
        ({"readout": lambda x: x.argmax()}, r"\(batch, k\)"),
        ({"axes": torch.ones(2, 3)}, "origin's shape"),
        ({"axes": [[1, 2], [2, 4]]}, "no plane"),
        ({"axes": torch.zeros(2, 2)}, "no plane"),
        ({"origin": torch.tensor(0.0)}, "no plane"),
        ({"origin": torch.tensor([0.0, math.nan])}, "finite"),
        ({"origin": torch.full((2,), 1e6), "dtype": "float32"}, "Use float64"),
        ({"seed": None}, "seed"),
        ({"tolerance": -1.0}, "tolerance"),
    ],
)
def test_invalid_system_is_rejected(changes, message):
    torch.manual_seed(0)
    with pytest.raises(UserError, match=message):
        basin.settle_map(
            **{"step": apply_double_well, "readout": read_signs, "origin": torch.zeros(2), "res": 4} | changes
        )


def test_field_of_format_2_matches_a_recomputation():
    stored, current = basin.Field.load(DATA / "field_v2.npz"), compute_newton_field(res=9, name="Newton")
    assert stored.settings == current.settings
    assert stored.diverged.sum() == 1
    assert (
        np.mean(stored.answers == current.answers) > 0.9
    )  # The negative axis is all boundary, where rounding decides.
    assert not hasattr(stored, "correct")
