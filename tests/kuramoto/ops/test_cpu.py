from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from kuramoto_hf.ops import cpu
from kuramoto_hf.ops.reference import compute_default_block
from linsys_hf._shared.hardware import has_compiler
from tests.kuramoto.modeling.test_block import compute_output_and_gradients
from tests.kuramoto.ops.blocks import (
    assert_relative_errors_below,
    build_default_block,
    compute_expected,
    sample_hidden_states,
)

requires_compiler = pytest.mark.skipif(not has_compiler(torch.device("cpu")), reason="requires a C++ compiler")


def run_inference(block, h, uses_kernel=True, tolerance=1e-4):
    is_available = cpu.is_kernel_available()
    with torch.inference_mode(), mock.patch.object(cpu, "_launch_kernel", wraps=cpu._launch_kernel) as launch:
        output = block(h)
    assert (is_available and launch.called) == uses_kernel
    assert output.dtype == h.dtype
    assert_relative_errors_below([output], compute_expected(block, h)[:1], tolerance)
    return output


def test_kernel_specification_matches_the_equations():
    block, h = build_default_block(steps=3, dt=0.7).double(), sample_hidden_states(2, 3, 40).double()
    actual = compute_output_and_gradients(
        lambda h: compute_default_block(h, block.get_weights(), block.gains, 3), block, h
    )
    torch.testing.assert_close(actual, compute_expected(block, h))


@requires_compiler
@given(
    width=st.integers(1, 70),
    H=st.integers(1, 32),
    settings=st.fixed_dictionaries({"groups": st.integers(1, 4), "steps": st.integers(1, 4), "dt": st.floats(0.05, 1)}),
    leading=st.lists(st.integers(1, 4), max_size=2),
)
def test_kernel_matches_reference(width, H, settings, leading):
    run_inference(build_default_block(width, H, **settings), sample_hidden_states(*leading, width))


@requires_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_kernel_supports_half_precision_and_strides(dtype):
    run_inference(build_default_block(), sample_hidden_states(2, 3, 40).to(dtype).transpose(0, 1), tolerance=1e-2)


@requires_compiler
@pytest.mark.parametrize("name", ["J", "Om", "M", "cond.weight", "out.bias"])
def test_edit_that_autograd_does_not_record_takes_effect(name):
    block, h = build_default_block(), sample_hidden_states(1, 40)
    before = run_inference(block, h)
    block.get_parameter(name).data.mul_(-0.5)
    assert not torch.allclose(run_inference(block, h), before)


@requires_compiler
def test_optimizer_step_loading_and_step_size_take_effect():
    block, h = build_default_block(), sample_hidden_states(1, 40)
    before = run_inference(block, h)
    block(h).sum().backward()
    torch.optim.AdamW(block.parameters(), lr=0.01, fused=True).step()
    assert not torch.allclose(run_inference(block, h), before)
    block.load_state_dict(build_default_block().state_dict(), assign=True)
    assert torch.equal(run_inference(block, h), before)
    block.dt = 0.25
    assert not torch.allclose(run_inference(block, h), before)


@pytest.mark.parametrize(
    "settings", [{"N": 2}, {"frustrated": True}, {"coupling_cap": 1}, {"drive_length": 2}], ids=str
)
def test_other_settings_use_the_reference(settings):
    run_inference(build_default_block(**settings), sample_hidden_states(1, 40), uses_kernel=False)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_missing_or_failing_compiler_falls_back_to_the_reference(compiler, monkeypatch, recwarn):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(cpu, "build_kernel", cpu.build_kernel.__wrapped__)
    monkeypatch.setattr(cpu, "is_kernel_available", cpu.is_kernel_available.__wrapped__)
    run_inference(build_default_block(), sample_hidden_states(1, 40), uses_kernel=False)
    assert any("CPU kernel is disabled" in str(warning.message) for warning in recwarn) == (compiler == "false")


@torch.no_grad()
def test_traced_graph_contains_the_block():
    block, h = build_default_block(), sample_hidden_states(2, 40)
    torch.testing.assert_close(make_fx(block)(h)(-h), block(-h))
