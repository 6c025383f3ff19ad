"""Registration of the optimized backends with `dispatch.py`."""

from kuramoto_hf.ops.cpu import run_cpu_kernel
from kuramoto_hf.ops.cuda import run_cuda_kernel
from kuramoto_hf.ops.dispatch import Backends
from kuramoto_hf.ops.step_graph import capture_step
from linsys_hf._shared import matmul


def register_backends() -> None:
    Backends.linear = staticmethod(matmul.linear)
    Backends.capture_step = staticmethod(capture_step)
    Backends.kernels.update(cpu=run_cpu_kernel, cuda=run_cuda_kernel)
