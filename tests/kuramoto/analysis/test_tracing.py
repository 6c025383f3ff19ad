import pytest
import torch

from kuramoto_hf import settle_steps, trace
from kuramoto_hf.analysis.tracing import disable_coupling
from kuramoto_hf.modeling.hooks import iter_blocks
from tests.kuramoto.modeling.coupled import build_coupled_model, compute_output
from tests.kuramoto.modeling.reference import compute_reference_coupling, compute_reference_states
from tests.kuramoto.models import IDS, build_model, build_trained_model, compute_logits, take_snapshot


@pytest.mark.parametrize("dynamics", ["stable", "original"])
def test_trace_matches_reference(dynamics):
    model = build_trained_model(build_model().double(), [1], dynamics=dynamics)
    [(path, _, block)], [actual] = iter_blocks(model), trace(model, {"input_ids": IDS}, steps=6)
    h = build_model().double()(IDS, output_hidden_states=True).hidden_states[2]
    start = torch.nn.functional.normalize(block.x0, dim=-1).expand(12, -1, -1)
    x = torch.stack([start, *(compute_reference_states(block, h.flatten(0, 1), steps)[0] for steps in range(1, 7))])
    x = x.unflatten(1, IDS.shape)
    assert actual.layer == path
    torch.testing.assert_close(actual.order_parameters, (block.M @ x[1:]).norm(dim=-1), atol=1e-6, rtol=0)
    torch.testing.assert_close(actual.synchrony, x[1:].mean(-2).norm(dim=-1))
    torch.testing.assert_close(actual.movement, x.diff(dim=0).norm(dim=-1).amax(-1))
    torch.testing.assert_close(actual.change, ((block(h) - h).norm(dim=-1) / h.norm(dim=-1)).float())
    if dynamics == "original":
        c = (h @ block.cond.weight.T + block.cond.bias).unflatten(-1, (4, 4))
        torch.testing.assert_close(actual.energy, -(x[1:] * (c + block.J @ x[1:] / 2)).sum(-1).mean(-1))


def test_energy_decreases_with_symmetric_coupling_and_no_rotation():
    model = build_trained_model(build_model().double(), [1], dynamics="stable")
    [(_, _, block)] = iter_blocks(model)
    with torch.no_grad():
        block.J.copy_((block.J + block.J.T) / 4)
        block.Om.zero_()
    [actual] = trace(model, {"input_ids": IDS}, steps=8)
    assert (actual.energy.diff(dim=0) < 1e-12).all()
    assert (actual.energy[1] < actual.energy[0]).all()


def test_trace_leaves_the_model_unchanged():
    model = build_trained_model().train()
    before = take_snapshot(model)
    assert len(trace(model, {"input_ids": IDS})) == 2
    assert take_snapshot(model) == before
    assert all(module.training for module in model.modules())
    with model.disable_adapter(), pytest.raises(ValueError, match="no active"):
        trace(model, {"input_ids": IDS})


def test_more_steps_change_original_dynamics_but_not_stable_dynamics():
    def measure_drift(dynamics, steps):
        model = build_trained_model(dynamics=dynamics)
        settled = compute_logits(model)
        with settle_steps(model, steps):
            return (compute_logits(model) - settled).abs().max()

    for steps in (5, 6, 63, 64):
        assert measure_drift("stable", steps) < 0.02 * measure_drift("original", steps)


def test_trace_contains_states_and_token_coupling():
    model = build_coupled_model(layers=[0])
    [(_, _, block)], [actual] = iter_blocks(model), trace(model, {"input_ids": IDS}, steps=5)
    with model.disable_adapter():
        h = model(IDS, output_hidden_states=True).hidden_states[1][1]
    visible = torch.ones(6, 6, dtype=torch.bool).tril()
    x, _ = compute_reference_states(block, h, 5, visible)
    u = (h / h.abs().mean(-1, keepdim=True)).clamp(-4, 4)
    torch.testing.assert_close(actual.states[-1, 1], x)
    torch.testing.assert_close(actual.coupling[1], compute_reference_coupling(block, u, visible))
    torch.testing.assert_close(actual.token_synchrony()[1, 2, 4], (x[2] * x[4]).sum(-1).mean())


def test_disable_coupling_makes_tokens_independent():
    model = build_coupled_model(layers=[-1])
    before = compute_output(model, IDS)
    with disable_coupling(model):
        [actual] = trace(model, {"input_ids": IDS})
        [(_, _, block)] = iter_blocks(model)
        h = torch.randn(1, 3, 16, dtype=torch.float64)
        torch.testing.assert_close(block(h)[:, :1], block(h[:, :1]))
    assert not torch.allclose(actual.states, trace(model, {"input_ids": IDS})[0].states)
    assert torch.equal(compute_output(model, IDS), before)
