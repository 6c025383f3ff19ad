"""The default block on CUDA: the Triton kernels as a differentiable custom operator."""

import importlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kuramoto_hf.ops.dispatch import BlockWeights, Gains
from kuramoto_hf.ops.reference import compute_default_block
from kuramoto_hf.ops.verification import (
    CHECK_GAINS,
    CHECK_STEPS,
    are_plain_tensors,
    compare_with_reference,
    run_check,
    sample_inputs,
)
from linsys_hf._shared.hardware import has_compiler

MAX_OSCILLATORS, MAX_GROUPS = 32, 15
# The backward kernel recomputes the input of each step from the start, so its time is quadratic in the step count.
MAX_BACKWARD_STEPS = 16
# The relative error allowed in the first-call check, by the precision of the projections.
TOLERANCES = {"tf32x3": 1e-4, "tf32": 1e-2, "bf16": 4e-2}

_check_results: dict[tuple[Any, ...], bool] = {}


@cache
def _import_launchers() -> Any:
    return importlib.import_module("kuramoto_hf.ops.triton_launch")


def _launch_forward(
    h: Tensor, weights: Sequence[Tensor], gains: Sequence[float], steps: int, precision: str, save: bool
) -> list[Tensor]:
    """Return the output and, with `save`, the tensor that the backward pass requires."""
    saved = _allocate_saved(h, weights) if save else None
    with torch.cuda.device(h.get_device()):
        output = _import_launchers().launch_forward(h, saved, weights, gains, steps, precision)
    return [output] if saved is None else [output, saved]


def _launch_backward(
    grad_output: Tensor,
    h: Tensor,
    saved: Tensor,
    weights: Sequence[Tensor],
    gains: Sequence[float],
    steps: int,
    precision: str,
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.cuda.device(h.get_device()):
        return _import_launchers().launch_backward(grad_output, h, saved, weights, gains, steps, precision)


def _allocate_saved(h: Tensor, weights: Sequence[Tensor]) -> Tensor:
    return h.new_empty(h.numel() // h.shape[-1], 2 * weights[0].shape[0] + 4, dtype=torch.float32)


# Compiled code calls these operators. Eager code calls the same functions directly, which saves the dispatch time.
_OPERATOR_OPTIONS: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.needs_exact_strides,)}
_forward_operator = torch.library.custom_op("kuramoto::block_forward", _launch_forward, **_OPERATOR_OPTIONS)
_backward_operator = torch.library.custom_op("kuramoto::block_backward", _launch_backward, **_OPERATOR_OPTIONS)


@_forward_operator.register_fake
def _infer_forward_shapes(
    h: Tensor, weights: Sequence[Tensor], gains: Sequence[float], steps: int, precision: str, save: bool
) -> list[Tensor]:
    return [torch.empty_like(h), _allocate_saved(h, weights)] if save else [torch.empty_like(h)]


@_backward_operator.register_fake
def _infer_backward_shapes(
    grad_output: Tensor, h: Tensor, saved: Tensor, weights: Sequence[Tensor], *constants: Any
) -> tuple[Tensor, Tensor, Tensor]:
    sizes = [weight.numel() for weight in weights]
    return torch.empty_like(h), saved.new_empty(sum(sizes[1:5])), saved.new_empty(sizes[0] + sum(sizes[5:]))


def _unpack_gradients(weights: Sequence[Tensor], grad_h: Tensor, dynamics: Tensor, projections: Tensor) -> list[Tensor]:
    """Return the gradients of `h` and of each weight, from the results of `launch_backward`."""
    sizes = [weight.numel() for weight in weights]
    input_weight, *output_gradients = projections.split_with_sizes([sizes[0], *sizes[5:]])
    flat = zip((input_weight, *dynamics.split_with_sizes(sizes[1:5]), *output_gradients), weights, strict=True)
    return [grad_h, *(gradient if weight.ndim == 1 else gradient.view(weight.shape) for gradient, weight in flat)]


class FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gains: Gains, steps: int, precision: str, h: Tensor, *weights: Tensor) -> Tensor:
        launch = _forward_operator if torch.compiler.is_compiling() else _launch_forward
        output, saved = launch(h, list(weights), list(gains), steps, precision, True)
        ctx.save_for_backward(saved, h, *weights)
        ctx.gains, ctx.steps, ctx.precision = gains, steps, precision
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved, h, *weights = ctx.saved_tensors
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # Only the reference has second derivatives.
            inputs = [tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in (h, *weights)]
            output = compute_default_block(inputs[0], BlockWeights(*inputs[1:]), ctx.gains, ctx.steps)
            return None, None, None, *torch.autograd.grad(output, inputs, grad_output, create_graph=True)
        launch = _backward_operator if torch.compiler.is_compiling() else _launch_backward
        results = launch(grad_output.contiguous(), h, saved, weights, list(ctx.gains), ctx.steps, ctx.precision)
        return None, None, None, *_unpack_gradients(weights, *results)


def check_kernels(
    device: torch.device, dtype: torch.dtype, precision: str, width: int, H: int, groups: int, has_backward: bool
) -> None:
    """Build the kernels for these sizes, and raise if they differ from the reference."""
    decode_limit = _import_launchers().MAX_DECODE_TOKENS
    for token_count in (2 * decode_limit + 3,) if has_backward else (3, decode_limit + 3):
        h, grad_output, weights = sample_inputs(token_count, width, H, groups)
        h, grad_output = h.to(device, dtype), grad_output.to(device, dtype)
        weights = BlockWeights(*(weight.to(device) for weight in weights))
        actual = _launch_forward(h, weights, CHECK_GAINS, CHECK_STEPS, precision, has_backward)
        if has_backward:
            results = _launch_backward(grad_output, h, actual.pop(), weights, CHECK_GAINS, CHECK_STEPS, precision)
            actual += _unpack_gradients(weights, *results)
        compare_with_reference(actual, h, grad_output, weights, TOLERANCES[precision])


def _supports_device(device: torch.device) -> bool:
    return has_compiler(device) and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8


@torch.compiler.assume_constant_result
def _is_verified(device: torch.device, *variant: Any) -> bool:
    """Run `check_kernels` once for each variant."""
    if (key := (device, *variant)) not in _check_results:
        if not _supports_device(device):
            _check_results[key] = False
        elif device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # The check synchronizes, which a CUDA graph capture forbids.
        else:
            _check_results[key] = run_check("Triton kernel", partial(check_kernels, device, *variant))
    return _check_results[key]


def _select_precision(h: Tensor) -> str:
    """Return the precision of the projections. TF32 has the mantissa of float16, and cannot overflow as it does."""
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else h.dtype
    if torch.bfloat16 in (dtype, h.dtype):
        return "bf16"
    return "tf32" if torch.float16 in (dtype, h.dtype) else "tf32x3"


def run_cuda_kernel(h: Tensor, weights: BlockWeights, gains: Gains, steps: int) -> Tensor | None:
    if not are_plain_tensors(h, weights):
        return None
    (groups, H), width = weights.M.shape, weights.output_bias.shape[0]
    has_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (h, *weights))
    if (
        H > MAX_OSCILLATORS
        or groups > MAX_GROUPS
        or (has_backward and steps > MAX_BACKWARD_STEPS)
        or not _is_verified(h.device, h.dtype, precision := _select_precision(h), width, H, groups, has_backward)
    ):
        return None
    if has_backward:
        return FusedBlock.apply(gains, steps, precision, h.contiguous(), *weights)
    launch = _forward_operator if torch.compiler.is_compiling() else _launch_forward
    return launch(h.contiguous(), list(weights), list(gains), steps, precision, False)[0]
