"""A `linear` function that uses oneDNN for float32 where that is faster.

torch sends float32 matrix products to MKL, which does not use AVX-512 on AMD processors; oneDNN does. On all other
hardware, `linear` is `torch.nn.functional.linear`.
"""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _is_onednn_faster() -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    cpu = torch.cpu.get_capabilities()
    return "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


USE_ONEDNN = _is_onednn_faster()
# Below this many multiplications, the overhead of a oneDNN call exceeds the gain.
MIN_ONEDNN_MULTIPLICATIONS = 1 << 21


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        USE_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not (torch.compiler.is_exporting() or torch.jit.is_tracing())  # The graph may run on other hardware.
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * weight.shape[0] >= MIN_ONEDNN_MULTIPLICATIONS
        # The operator has no rules for torch.func transforms, which wrap their tensors.
        and (torch.compiler.is_compiling() or all(torch.func.debug_unwrap(each) is each for each in (x, weight)))
    )


def _call_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# Inductor lowers that operator only for constant weights, so compiled code calls it through an opaque custom op.
# The name depends on the module, because remote code registers its own copy.
_onednn_custom_op = torch.library.custom_op(
    f"kuramoto::linear_{zlib.crc32(__name__.encode())}", _call_onednn, mutates_args=()
)
_onednn_custom_op.register_fake(lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])))


def _apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN would make x contiguous internally, where the compiler could not fuse the copy.
    return (_onednn_custom_op if torch.compiler.is_compiling() else _call_onednn)(x.contiguous(), weight, bias)


def _is_column_major(matrix: Tensor) -> bool:
    return matrix.ndim == 2 and matrix.stride(0) < matrix.stride(1)


def _multiply_matrices(a: Tensor, b: Tensor, column_major: bool) -> Tensor:
    """Compute `a @ b` in the given layout. oneDNN copies a column-major left operand, so copy the smallest tensor."""
    if column_major:
        return _multiply_matrices(b.T, a.T, False).T
    if _is_column_major(a) and a.numel() > a.shape[0] * b.shape[1] + (0 if _is_column_major(b) else b.numel()):
        return linear(b.T, a).T.contiguous()
    return linear(a, b.T)


class _OneDnnLinear(torch.autograd.Function):
    """The oneDNN operator has no backward formula: called directly, it leaves gradients at `None`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        # A gradient whose layout differs from its tensor's slows down every later operation.
        ctx.column_major = _is_column_major(x), _is_column_major(weight)
        return _apply_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad_2d = grad.reshape(-1, grad.shape[-1])
        return (
            _multiply_matrices(grad_2d, weight, ctx.column_major[0]).view(*grad.shape[:-1], -1) if needs_x else None,
            _multiply_matrices(grad_2d.T, x.reshape(-1, x.shape[-1]), ctx.column_major[1]) if needs_weight else None,
            grad_2d.sum(0) if needs_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A drop-in replacement for `torch.nn.functional.linear`, including gradients."""
    if _should_use_onednn(x, weight):
        return (_OneDnnLinear.apply if torch.is_grad_enabled() else _apply_onednn_linear)(x, weight, bias)
    return F.linear(x, weight, bias)
