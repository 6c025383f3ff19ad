import copy
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kuramoto_hf import KuramotoBlock, settle_steps
from kuramoto_hf.ops.reference import compute_displacement, compute_unnormalized_step, normalize_oscillators
from linsys_hf._shared import matmul
from tests.kuramoto.modeling.reference import compute_reference_output
from tests.kuramoto.models import perturb

ORIGINAL = Path(__file__).parents[4] / "shared" / "kuramoto" / "kuramoto_torch.py"
EACH_DYNAMICS = pytest.mark.parametrize("dynamics", ["free", "stable", "original"])


def build_block(width=6, size=0.3, **settings):
    torch.manual_seed(0)
    return perturb(KuramotoBlock(width, **{"H": 5, "groups": 3, **settings}), size=size)


def compute_output_and_gradients(function, block, h):
    h = h.clone().requires_grad_()
    output = function(h)
    weights = torch.linspace(-1, 2, output.numel()).view_as(output).to(output)
    return output, *torch.autograd.grad((output * weights).sum(), [h, *block.parameters()], materialize_grads=True)


def assert_matches_reference(block, h, tolerance=1e-9):
    expected = compute_output_and_gradients(lambda h: compute_reference_output(block, h), block, h)
    torch.testing.assert_close(compute_output_and_gradients(block, block, h), expected, atol=tolerance, rtol=tolerance)


@EACH_DYNAMICS
@given(
    settings=st.fixed_dictionaries(
        {
            "H": st.integers(1, 12),
            "N": st.sampled_from([2, 4, 6]),
            "groups": st.integers(1, 4),
            "steps": st.integers(1, 5),
            "dt": st.floats(0.05, 1),
            "frustrated": st.booleans(),
            "grad_steps": st.integers(0, 6),
            "drive_length": st.none() | st.floats(0.5, 20),
            "coupling_cap": st.none() | st.floats(0.1, 10),
            "gain": st.floats(0.1, 10),
        }
    ),
    leading=st.lists(st.integers(1, 3), max_size=3),
)
def test_output_and_gradients_match_reference(dynamics, settings, leading):
    block = build_block(dynamics=dynamics, **settings).double()
    assert_matches_reference(block, torch.randn(*leading, 6, dtype=torch.float64))


@EACH_DYNAMICS
def test_uneven_chunks_match_reference(dynamics, monkeypatch):
    monkeypatch.setattr("kuramoto_hf.modeling.block.CPU_CHUNK_ELEMENTS", 60)
    assert_matches_reference(build_block(dynamics=dynamics).double(), torch.randn(2, 21, 6, dtype=torch.float64))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_onednn_backend_matches_reference(monkeypatch):
    monkeypatch.setattr(matmul, "USE_ONEDNN", True)
    monkeypatch.setattr(matmul, "MIN_ONEDNN_MULTIPLICATIONS", 0)
    block, h = build_block(frustrated=True), torch.randn(2, 7, 6)
    assert "OneDnn" in matmul.linear(h, block.cond.weight).grad_fn.name()
    assert_matches_reference(block, h, tolerance=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@given(shape=st.tuples(*[st.integers(1, 9)] * 3), by_columns=st.tuples(*[st.booleans()] * 3))
def test_onednn_gradients_are_correct_in_every_layout(shape, by_columns):
    rows, inputs, outputs = shape
    sizes = (rows, inputs), (outputs, inputs), (rows, outputs)
    x, weight, grad = (
        (torch.randn(size[::-1]).T if flip else torch.randn(size)).requires_grad_()
        for size, flip in zip(sizes, by_columns, strict=True)
    )
    with mock.patch.multiple(matmul, USE_ONEDNN=True, MIN_ONEDNN_MULTIPLICATIONS=0):
        actual = torch.autograd.grad(matmul.linear(x, weight), (x, weight), grad)
    torch.testing.assert_close(actual, (grad @ weight, grad.T @ x))


@EACH_DYNAMICS
def test_second_derivatives_are_correct(dynamics):
    h = torch.randn(3, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    h[0, 0] = 50  # Large enough to be clipped.
    assert torch.autograd.gradgradcheck(build_block(dynamics=dynamics).double(), h.requires_grad_())


@EACH_DYNAMICS
@pytest.mark.parametrize("couple_tokens", [False, True])
def test_torch_func_transforms_work(dynamics, couple_tokens):
    block = build_block(dynamics=dynamics, couple_tokens=couple_tokens, steps=3).double().eval()
    h = torch.randn(3, 1, 2, 6, dtype=torch.float64)
    expected = torch.autograd.functional.jacobian(block, h[0])
    torch.testing.assert_close(torch.func.jacrev(block)(h[0]), expected)
    torch.testing.assert_close(torch.func.jacfwd(block)(h[0]), expected)
    torch.testing.assert_close(torch.func.vmap(block)(h), block(h[:, 0])[:, None])


def test_clipped_channel_gradients_match_reference():
    h = torch.randn(4, 6, dtype=torch.float64)
    h[:, 0] *= 100
    assert_matches_reference(build_block().double(), h)


@pytest.mark.skipif(not ORIGINAL.exists(), reason="the original file is not available")
@pytest.mark.parametrize("settings", [{}, {"frustrated": True, "grad_steps": 2}])
def test_original_dynamics_match_original_file(settings):
    original = perturb(runpy.run_path(str(ORIGINAL))["KuramotoBlock"](6, H=5, groups=3, **settings)).double()
    block = build_block(dynamics="original", **settings).double()
    block.load_state_dict(original.state_dict())
    h = torch.randn(2, 3, 6, dtype=torch.float64)
    torch.testing.assert_close(
        compute_output_and_gradients(block, block, h), compute_output_and_gradients(original, original, h)
    )


@EACH_DYNAMICS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_new_block_is_exactly_the_identity(dynamics, dtype):
    h = (100 * torch.randn(3, 4, 6)).to(dtype)
    output = KuramotoBlock(6, H=5, dynamics=dynamics)(h)
    assert output.dtype == dtype
    assert torch.equal(output, h)


@EACH_DYNAMICS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_large_and_zero_hidden_states_stay_finite_in_half_precision(dynamics, dtype, autocast):
    block = build_block(dynamics=dynamics).to(dtype)
    h = torch.tensor([[20_000.0] * 6, [-20_000, 1, 2, 3, 4, 5], [0] * 6], dtype=dtype)
    results = compute_output_and_gradients(torch.autocast("cpu", dtype, enabled=autocast)(block.forward), block, h)
    assert {weight.dtype for weight in block.parameters()} == {torch.float32}
    assert all(result.isfinite().all() for result in results)


def test_casting_to_half_keeps_float32_weights():
    block = build_block()
    torch.testing.assert_close(copy.deepcopy(block).half().float().state_dict(), block.state_dict(), atol=0, rtol=0)


@EACH_DYNAMICS
def test_truncated_backpropagation_under_autocast_reaches_every_looped_weight(dynamics):
    block = build_block(dynamics=dynamics, frustrated=True, grad_steps=1)
    with torch.autocast("cpu", torch.bfloat16):
        block(torch.randn(4, 6)).square().sum().backward()
    assert [name for name, weight in block.named_parameters() if not weight.grad.any()] == ["x0"] * (dynamics != "free")


def test_step_count_is_overridden_by_argument_or_context():
    block, h = build_block(dynamics="original").double(), torch.randn(4, 6, dtype=torch.float64)
    torch.testing.assert_close(block(h, steps=9), compute_reference_output(block, h, 9))
    with settle_steps(block, 9):
        torch.testing.assert_close(block(h), compute_reference_output(block, h, 9))
    torch.testing.assert_close(block(h), compute_reference_output(block, h, 4))


@given(size=st.floats(0.01, 100), H=st.integers(1, 16), frustrated=st.booleans(), seed=st.integers(0, 1000))
def test_stable_dynamics_contract_for_any_weights(size, H, frustrated, seed):
    weights = build_block(size=size, H=H, frustrated=frustrated).double().compute_step_weights()
    torch.manual_seed(seed)
    c, x, other = torch.randn(3, H, 4, 50, dtype=torch.float64)
    x, other = (torch.nn.functional.normalize(state, dim=1) for state in (x, other))
    drive = 0.5 * 16 * normalize_oscillators(c)
    stepped = (normalize_oscillators(compute_unnormalized_step(weights, state, drive)) for state in (x, other))
    assert (compute_displacement(*stepped) <= 7 / 9 * compute_displacement(x, other)).all()


@pytest.mark.parametrize("dynamics", ["free", "stable"])
def test_block_is_scale_equivariant(dynamics):
    block, h = build_block(dynamics=dynamics).double(), torch.randn(4, 6, dtype=torch.float64)
    torch.testing.assert_close(block(1000 * h), 1000 * block(h))


def test_tolerance_stops_each_token_independently():
    block, h = build_block(size=1.0).double(), torch.randn(20, 6, dtype=torch.float64)
    assert 2 < len(list(block.build_system(h)[0].iter_states(64, tolerance=1e-3))) < 12
    with settle_steps(block, 64, tolerance=1e-3):
        together, alone = block(h), torch.stack([block(token) for token in h])
    torch.testing.assert_close(together, alone, atol=1e-12, rtol=0)
    assert 0 < (together - block(h, steps=64)).abs().max() < 1e-3 * (together - h).abs().max()


def test_saved_activations_do_not_grow_with_steps():
    def count_saved_elements(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            build_block(steps=steps)(torch.randn(50, 6))
        return sum(sizes)

    assert count_saved_elements(2) == count_saved_elements(32) > 0


def test_empty_input_gives_empty_output():
    assert build_block()(torch.empty(2, 0, 6)).shape == (2, 0, 6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("d_model", 0), ("H", 0), ("H", 2.5), ("H", 10**9), ("N", 3), ("N", 0), ("groups", -1), ("steps", 0)],
        *[("steps", True), ("dt", 0), ("dt", float("nan")), ("grad_steps", -1), ("dynamics", "fast")],
        *[
            ("frustrated", "no"),
            ("couple_tokens", 1),
            ("drive_noise", 0.5),
            ("drive_length", 0),
            ("coupling_cap", -1),
            ("gain", float("inf")),
        ],
    ],
)
def test_invalid_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        KuramotoBlock(**{"d_model": 6, name: value})


def test_invalid_call_raises():
    with pytest.raises(ValueError, match="steps must"):
        build_block()(torch.randn(2, 6), steps=0)
    with pytest.raises(ValueError, match="last axis 6"):
        build_block()(torch.randn(2, 12))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_block_matches_reference(dynamic, monkeypatch):
    monkeypatch.setattr(matmul, "USE_ONEDNN", torch.backends.mkldnn.is_available() and not dynamic)
    monkeypatch.setattr(matmul, "MIN_ONEDNN_MULTIPLICATIONS", 0)
    block, h = build_block(frustrated=True, grad_steps=2), torch.randn(2, 9, 6)
    expected = compute_output_and_gradients(lambda h: compute_reference_output(block, h), block, h)
    compiled = compute_output_and_gradients(torch.compile(block, fullgraph=True, dynamic=dynamic), block, h)
    torch.testing.assert_close(compiled, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@EACH_DYNAMICS
def test_block_matches_reference_on_cuda(dynamics):
    block = build_block(dynamics=dynamics, frustrated=True).to("cuda", torch.float64)
    assert_matches_reference(block, torch.randn(2, 300, 6, dtype=torch.float64, device="cuda"))
