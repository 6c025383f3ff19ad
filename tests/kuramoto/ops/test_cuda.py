"""The Triton kernels, on a GPU or, in a subprocess with TRITON_INTERPRET=1, on CPU tensors."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kuramoto_hf import settle_steps
from kuramoto_hf.ops import cuda
from kuramoto_hf.ops.dispatch import Backends
from tests.conftest import ROOT
from tests.kuramoto.modeling.test_block import compute_output_and_gradients
from tests.kuramoto.ops.blocks import (
    assert_relative_errors_below,
    build_default_block,
    compute_expected,
    sample_hidden_states,
)

pytest.importorskip("triton")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CHECK_KERNELS = cuda.check_kernels
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def test_kernels_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not interpreter"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
    assert "skipped" not in result.stdout


def interpret_bfloat16_products(monkeypatch):
    """The interpreter stores bfloat16 as uint16, and would multiply those integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    create_dot = InterpreterBuilder.create_dot

    def upcast(tensor):
        is_bfloat16 = tensor.dtype == tl.bfloat16
        return TensorHandle((tensor.data.astype("uint32") << 16).view("float32"), tl.float32) if is_bfloat16 else tensor

    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: create_dot(self, upcast(a), upcast(b), *rest)
    )


@pytest.fixture
def launches(monkeypatch):
    """A mock that records the forward launches."""
    if not (IS_INTERPRETED or torch.cuda.is_available()):
        pytest.skip("requires CUDA or TRITON_INTERPRET=1")
    if IS_INTERPRETED:
        interpret_bfloat16_products(monkeypatch)
        monkeypatch.setitem(Backends.kernels, "cpu", cuda.run_cuda_kernel)
        monkeypatch.setattr(cuda, "_supports_device", lambda device: True)
        monkeypatch.setattr(cuda, "check_kernels", lambda *variant: None)  # It would double the time of each test.
    launchers = cuda._import_launchers()
    monkeypatch.setattr(cuda, "_check_results", {})
    monkeypatch.setattr(launchers, "launch_forward", mock.Mock(wraps=launchers.launch_forward))
    yield launchers.launch_forward
    assert all(cuda._check_results.values())


@pytest.mark.parametrize(
    ("dtype", "shape", "H", "settings"),
    [
        (torch.float32, (2, 35, 70), 17, {}),
        (torch.bfloat16, (2, 67, 72), 17, {}),
        (torch.float16, (19, 33), 32, {"groups": 15, "steps": 3, "dt": 0.5}),
        (torch.float32, (1, 7), 2, {"groups": 1, "steps": 1}),
        (torch.bfloat16, (1, 3, 128), 16, {}),
    ],
    ids=str,
)
def test_output_and_every_gradient_match_reference(dtype, shape, H, settings, launches):
    block, h = build_default_block(shape[-1], H, **settings).to(DEVICE), sample_hidden_states(*shape).to(DEVICE, dtype)
    actual, expected = compute_output_and_gradients(block, block, h), compute_expected(block, h)
    assert launches.call_args.args[0].shape == shape
    assert actual[0].dtype == actual[1].dtype == dtype
    assert_relative_errors_below(actual, expected, TOLERANCES[dtype])
    launches.reset_mock()
    with torch.inference_mode():
        assert_relative_errors_below([block(h).float() - h], [expected[0] - h.cpu()], TOLERANCES[dtype])
    assert launches.called


@torch.no_grad()
def test_inference_follows_strides_step_counts_and_weight_edits(launches):
    block, h = build_default_block().to(DEVICE), sample_hidden_states(3, 2, 40).to(DEVICE).transpose(0, 1)
    block(h)
    block.J.data.mul_(-1)
    with settle_steps(block, 5):
        actual = block(h)
    assert launches.call_args.args[4] == 5
    block.steps = 5
    with torch.enable_grad():
        assert_relative_errors_below([actual], compute_expected(block, h)[:1], 1e-4)


def test_new_block_is_the_identity_and_extreme_states_stay_finite(launches):
    block = build_default_block().to(DEVICE)
    h = torch.tensor([[60_000.0] * 40, [0] * 40], dtype=torch.float16, device=DEVICE)
    output, *gradients = compute_output_and_gradients(block, block, h)
    assert all(tensor.isfinite().all() for tensor in (output, gradients[0][0], *gradients[1:]))
    block.out.weight.data.zero_()
    block.out.bias.data.zero_()
    assert torch.equal(block(h), h)
    assert launches.called


def test_checkpointing_and_second_derivatives_work(launches, monkeypatch):
    block, h = build_default_block().to(DEVICE), sample_hidden_states(3, 40).to(DEVICE)
    actual = compute_output_and_gradients(lambda h: checkpoint(block, h, use_reentrant=False), block, h)
    assert_relative_errors_below(actual, compute_expected(block, h), 1e-4)
    assert launches.called

    def compute_hessian_product():
        return torch.autograd.functional.vhp(lambda h: block(h).square().sum(), h, torch.ones_like(h))[1]

    fused = compute_hessian_product()
    monkeypatch.delitem(Backends.kernels, DEVICE)
    assert_relative_errors_below([fused], [compute_hessian_product().cpu()], 1e-3)


def test_operator_compiles_with_dynamic_shapes(launches):
    torch.compiler.reset()
    block = build_default_block().to(DEVICE)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager" if IS_INTERPRETED else "inductor")
    for token_count in (3, 6):
        h = sample_hidden_states(2, token_count, 40).to(DEVICE)
        with torch.compiler.set_stance("default" if token_count == 3 else "fail_on_recompile"):
            actual = compute_output_and_gradients(compiled, block, h)
        assert launches.call_args.args[0].shape == h.shape
        assert_relative_errors_below(actual, compute_expected(block, h), 1e-4)


@pytest.mark.parametrize("fault", [None, "wrong_gradient", "build_error"])
def test_first_call_check_falls_back_if_a_kernel_fails(fault, launches, monkeypatch):
    launchers = cuda._import_launchers()
    launch_backward = launchers.launch_backward
    monkeypatch.setattr(cuda, "check_kernels", CHECK_KERNELS)
    if fault == "wrong_gradient":
        monkeypatch.setattr(launchers, "launch_backward", lambda *args: [1.1 * each for each in launch_backward(*args)])
    elif fault == "build_error":
        launches.side_effect = RuntimeError("out of resource: shared memory")
    block, h = build_default_block().to(DEVICE), sample_hidden_states(3, 40).to(DEVICE)
    with mock.patch("warnings.warn") as warn:
        for _ in range(2):
            actual = compute_output_and_gradients(block, block, h)
            assert_relative_errors_below(actual, compute_expected(block, h), 1e-4)
    assert sum("Triton kernel is disabled" in str(call) for call in warn.call_args_list) == (fault is not None)
    assert launches.call_count == (1 if fault else 3)
    cuda._check_results.clear()
