"""Convergence and early exit, on maps whose trajectories are known."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from linsys_hf import LoopedTransformer, LoopedTransformerConfig, basin, evaluate
from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.convergence import has_converged, may_have_converged
from linsys_hf.modeling.fixed_point import BatchedFixedPointSolver, TrajectoryResults
from tests.linsys.support import HARD_SYSTEM


class ScriptedModel(LoopedTransformer):
    """Channel 0 follows `rule` from `first`, and the others stay at 1. Each digit is 1 if channel 0 is above 1/2."""

    def __init__(self, first, rule):
        super().__init__(LoopedTransformerConfig(hidden_size=4, num_attention_heads=1, num_unknowns=3))
        self.first, self.rule, self.ln_f = first, rule, torch.nn.Identity()
        with torch.no_grad():
            self.lm_head.weight.zero_()
            self.lm_head.weight[1, :2] = torch.tensor([1, -0.5])

    def loop(self, state, *constants):
        channel = torch.where(state[..., 1] == 1, self.rule(state[..., 0]), self.first)
        return torch.stack([channel, *[torch.ones_like(channel)] * 3], -1)


def build_saddle_model(distance):
    """The answer 000 is a saddle at 0, which the state leaves by 5% a loop for the answer 111."""
    return ScriptedModel(distance, lambda y: y + 0.05 * y * (1 - y))


def compute_early_and_full_fields(model, loops):
    return (basin.compute_field(model, *HARD_SYSTEM, res=6, loops=loops, early_exit=early) for early in (True, False))


def test_slow_saddle_does_not_count_as_converged():
    # Its answer is constant for 190 loops, and its first steps, of 5e-6, are each within the tolerance.
    early, full = compute_early_and_full_fields(build_saddle_model(1e-4), loops=600)
    assert not early.audit_failed
    assert (full.settle > 180).all()
    assert (early.answers == 13).all()
    assert np.array_equal(early.settle, full.settle)
    assert early.converged.all()
    assert (early.loops_run < 600).all()


def test_saddle_within_rounding_error_gives_the_result_of_a_full_run():
    early, full = compute_early_and_full_fields(build_saddle_model(1e-7), loops=400)
    assert early.audit_failed
    assert (early.answers == 13).all()
    assert np.array_equal(early.settle, full.settle)


def test_evaluation_does_not_exit_at_a_saddle():
    slow, fast = (evaluate(build_saddle_model(distance), 200, [2, 400]) for distance in (1e-7, 1e-2))
    assert slow == fast
    assert slow.accuracy[0] != slow.accuracy[1]


def test_solve_continues_past_a_wrong_answer_at_a_saddle():
    solution = build_saddle_model(1e-7).solve(np.eye(3), [1, 1, 1])
    assert solution.correct
    assert solution.settle_time > 300


def test_settle_times_are_exact_after_the_clock_exceeds_int16():
    def step(state):
        return state + 1, (state > 0).long()

    def get_initial_states(indices):
        return (-1.0 - torch.from_numpy(indices % 7 * 100)[:, None],)

    results = TrajectoryResults.allocate(34, 1, 1)
    BatchedFixedPointSolver(step, get_initial_states, [1001], batch_size=1).run(results, np.arange(34))
    assert np.array_equal(results.settle_times[:, 0], 2 + np.arange(34) % 7 * 100)


@pytest.mark.parametrize(("rule", "capped"), [(lambda y: 0.4 - y, False), (lambda y: 1 - y, True)])
def test_cycle_never_counts_as_converged(rule, capped):
    field = basin.compute_field(ScriptedModel(0.1, rule), *HARD_SYSTEM, res=6, loops=30)
    assert not field.converged.any()
    assert (field.capped == capped).all()
    assert (field.settle == (29 if capped else 0)).all()


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_cycle_with_a_constant_answer_does_not_converge_for_any_period(period):
    field = basin.compute_field(
        ScriptedModel(0.0, lambda y: (y + 1 / 64) % (period / 64)), *HARD_SYSTEM, res=6, loops=40
    )
    assert not field.converged.any()


@given(st.integers(0, 2**32), st.sets(st.integers(1, 14), min_size=1), st.integers(1, 6), st.booleans())
def test_results_match_the_full_history_at_any_batch_size(seed, record_loops, batch_size, keeps_shape):
    record_loops, rng = np.array(sorted(record_loops)), np.random.default_rng(seed)
    ends = rng.integers(1, 12, 5)
    history = ((rng.random((20, 5, 3)) < 0.2) & (np.arange(20)[:, None] < ends)[..., None]).cumsum(0) % 3

    def step(state):  # A state is a trajectory index and a clock, which stops when its history does.
        state = torch.stack([state[:, 0], (state[:, 1] + 1).minimum(torch.from_numpy(ends)[state[:, 0].long()])], 1)
        return state, torch.from_numpy(history)[state[:, 1].long() - 1, state[:, 0].long()]

    def get_initial_states(index):
        return (torch.tensor([[trajectory, 0.0] for trajectory in index.tolist()]),)

    compiled_step = functools.partial(step) if keeps_shape else None
    results = TrajectoryResults.allocate(5, len(record_loops), 3)
    BatchedFixedPointSolver(step, get_initial_states, record_loops, batch_size, compiled_step=compiled_step).run(
        results, np.arange(5)
    )
    assert np.array_equal(results.answers, history[record_loops - 1].swapaxes(0, 1))
    assert np.array_equal(results.loops_run, np.minimum(record_loops[-1], 4 * np.ceil(ends / 4) + 4))
    for trajectory, unknown in np.ndindex(5, 3):
        digits = history[: record_loops[-1], trajectory, unknown]
        assert results.settle_times[trajectory, unknown] == max(np.flatnonzero(digits != digits[-1]) + 1, default=0)


def test_accelerator_bookkeeping_in_torch_matches_numpy(monkeypatch):
    def compute_map():
        system = torch.square, lambda z: z.abs() < 0.5, torch.tensor(0j), (1, 1j)
        return basin.settle_map(*system, res=20, half_width=1.2, loops=14, batch_size=30)

    expected = compute_map()
    for module in ("fixed_point", "convergence"):
        monkeypatch.setattr(f"linsys_hf.modeling.{module}.view_as_array", lambda tensor: tensor)
    actual = compute_map()
    assert expected.diverged.any()
    assert expected.converged.any()
    for name in ("readouts", "settle", "converged", "diverged", "loops_run"):
        assert np.array_equal(getattr(actual, name), getattr(expected, name)), name


def test_half_precision_does_not_loosen_the_convergence_threshold():
    model = ScriptedModel(0.05, lambda y: y + 0.01).bfloat16()
    field = basin.compute_field(model, *HARD_SYSTEM, res=6, loops=60)
    assert not field.audit_failed
    assert (field.answers == 13).all()


def test_divergence_raises_instead_of_giving_an_answer():
    with pytest.raises(UserError, match="infinite or NaN"):
        ScriptedModel(2.0, lambda y: y * y).solve(*HARD_SYSTEM, max_loops=20)


@given(st.integers(0, 2**32), st.sampled_from([(2,), (3, 8), (5, 16), (200,)]), st.floats(-8, -3))
def test_prefilter_accepts_every_converged_state_and_rejects_a_moving_one(seed, shape, log_step):
    generator = torch.Generator().manual_seed(seed)
    first, direction = torch.randn(2, 30, *shape, generator=generator)
    last = first + 10**log_step * direction
    last[0] += 1
    is_candidate = may_have_converged(first, last, 0.0)
    assert is_candidate[has_converged(first, last, last, 0.0).numpy()].all()
    assert not is_candidate[0]
