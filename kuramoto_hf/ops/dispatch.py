"""The one place that chooses between the reference and an optimized backend.

Importing `kuramoto_hf` registers the backends. Remote code registers none, so it always runs the reference.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F


class BlockWeights(NamedTuple):
    """The parameters of a default block, as stored."""

    input_weight: Tensor  # (H·N, width)
    input_bias: Tensor  # (H·N,)
    J: Tensor  # (H, H)
    Om: Tensor  # (H, N, N)
    M: Tensor  # (groups, H)
    output_weight: Tensor  # (width, H·N + groups)
    output_bias: Tensor  # (width,)


class Gains(NamedTuple):
    """Constant factors between a block's stored parameters and the terms of its equations."""

    drive: float  # Includes the step size dt.
    coupling: float  # Includes the step size dt.
    amplitude: float
    update: float


class Kernel(Protocol):
    def __call__(self, h: Tensor, weights: BlockWeights, gains: Gains, steps: int) -> Tensor | None:
        """Return the output of `compute_default_block`, or `None` if the kernel does not support these arguments."""


class Backends:
    linear: ClassVar[Callable[..., Tensor]] = staticmethod(F.linear)
    kernels: ClassVar[dict[str, Kernel]] = {}
    """The fused implementation of the default block for each device type."""
    capture_step: ClassVar[Callable[..., Any] | None] = None
    """Prepares the step function of an eager loop, as `step_graph.capture_step` does."""


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return Backends.linear(x, weight, bias)


def is_exporting() -> bool:
    """Return whether the call is being recorded by `torch.export` or by the TorchScript tracer."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_eager() -> bool:
    """Return whether the call is neither compiled nor exported, so that it may branch on tensor values."""
    return not (torch.compiler.is_compiling() or is_exporting())


def run_kernel(h: Tensor, weights: BlockWeights, gains: Gains, steps: int) -> Tensor | None:
    """Return the default block's output from a fused kernel, or `None` if the caller must run the reference."""
    kernel = Backends.kernels.get("cuda" if h.is_cuda else "cpu" if h.is_cpu else "")  # `device.type` is slow.
    return None if kernel is None or is_exporting() else kernel(h, weights, gains, steps)
