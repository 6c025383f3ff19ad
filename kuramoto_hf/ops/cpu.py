"""The default block on a CPU during generation, where the time depends on the number of operators and not their size.

`cpu_kernel.cpp` is compiled on first use, which takes under a second.
"""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kuramoto_hf.ops import reference
from kuramoto_hf.ops.dispatch import BlockWeights, Gains
from kuramoto_hf.ops.verification import (
    CHECK_GAINS,
    CHECK_STEPS,
    are_plain_tensors,
    compare_with_reference,
    run_check,
    sample_inputs,
)
from linsys_hf._shared.hardware import has_compiler

# With more tokens or oscillators, torch's multithreaded matrix products are faster.
MAX_KERNEL_TOKENS, MAX_KERNEL_OSCILLATORS = 16, 32
COMPILER_FLAGS = "-std=c++17", "-O3", "-march=native", "-fopenmp-simd", "-fno-math-errno", "-shared", "-fPIC"
MACROS = "SQUARED_NORM_EPS", "SQUARED_ORDER_EPS", "MIN_INPUT_SCALE", "INPUT_LIMIT"


@cache
def build_kernel() -> Any:
    """Compile and load the kernel. It is built for this processor, so it is not stored."""
    macros = [f"-D{name}={getattr(reference, name)}" for name in MACROS]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        source, library = Path(__file__).with_name("cpu_kernel.cpp"), os.path.join(directory, "kernel.so")
        command = [os.environ.get("CXX", "g++"), *COMPILER_FLAGS, *macros, str(source), "-o", library]
        subprocess.run(command, check=True, capture_output=True)
        kernel = ctypes.CDLL(library).compute_output
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 9 + [ctypes.c_int] * 5 + [ctypes.c_float] * 4, None
    return kernel


def _launch_kernel(h: Tensor, weights: BlockWeights, gains: Gains, steps: int) -> Tensor:
    output, width, (groups, H) = torch.empty_like(h), h.shape[-1], weights.M.shape
    addresses = map(Tensor.data_ptr, (h, output, *weights))
    build_kernel()(*addresses, h.numel() // width, width, H, groups, steps, *gains)
    return output


def _check_kernel() -> None:
    h, grad_output, weights = sample_inputs(5, 37, 5, 2)
    compare_with_reference([_launch_kernel(h, weights, CHECK_GAINS, CHECK_STEPS)], h, grad_output, weights, 1e-5)


@cache
def is_kernel_available() -> bool:
    return has_compiler(torch.device("cpu")) and run_check("CPU kernel", _check_kernel)


def run_cpu_kernel(h: Tensor, weights: BlockWeights, gains: Gains, steps: int) -> Tensor | None:
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or h.numel() > MAX_KERNEL_TOKENS * h.shape[-1]
        or not are_plain_tensors(h, weights)
        or weights.J.shape[0] > MAX_KERNEL_OSCILLATORS
        or not is_kernel_available()
    ):
        return None
    if h.dtype is torch.float32:
        return _launch_kernel(h.contiguous(), weights, gains, steps)
    return reference.cast_output(_launch_kernel(h.float().contiguous(), weights, gains, steps), h.dtype)
