"""Time each Triton kernel with several tile sizes, to choose `LAUNCH_OPTIONS`: python scripts/benchmarks/tune_tiles.py

Worker processes compile in parallel, and time one at a time.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch
from fused_block import SIZES

from kuramoto_hf.ops import triton_kernels, triton_launch
from kuramoto_hf.ops.verification import CHECK_GAINS, sample_inputs

TOKEN_COUNT = 8192
KERNEL_NAMES = {
    "decode": "compute_output",
    "forward": "compute_output",
    "features": "compute_feature_gradients",
    "dynamics": "compute_dynamics_gradients",
    "projections": "compute_projection_gradients",
}
# TOKEN_TILE, WIDTH_TILE, num_warps and num_stages.
CANDIDATES = {
    "dynamics": [(16, 0, 2, 1), (16, 0, 4, 1), (16, 0, 8, 1), (32, 0, 2, 1)],
    "forward": [
        (16, 64, 4, 2),
        (32, 64, 4, 2),
        (64, 32, 4, 3),
        (64, 32, 8, 3),
        (64, 64, 4, 2),
        (64, 64, 8, 1),
        (64, 64, 8, 2),
        (64, 64, 8, 3),
        (128, 32, 8, 3),
    ],
    "projections": [
        (32, 32, 4, 2),
        (32, 64, 4, 2),
        (32, 64, 8, 2),
        (64, 32, 4, 2),
        (64, 64, 8, 1),
        (64, 64, 8, 2),
        (32, 64, 8, 3),
        (32, 128, 8, 2),
    ],
    "features": [
        (32, 64, 4, 2),
        (64, 32, 4, 3),
        (64, 64, 4, 2),
        (64, 64, 8, 1),
        (64, 64, 8, 2),
        (64, 64, 8, 3),
        (64, 128, 8, 2),
        (128, 64, 8, 2),
    ],
    "decode": [(16, 64, 4, 3), (16, 64, 8, 2), (16, 128, 8, 1), (16, 128, 8, 2), (16, 128, 8, 3)],
}


def time_kernel(lock: Any, task: tuple[str, int, int, tuple[int, ...]]) -> str:
    """Return one line of the table. The other kernels of the pass are replaced by mocks."""
    name, width, H, candidate = task
    names = "TOKEN_TILE", "WIDTH_TILE", "num_warps", "num_stages"
    triton_launch.LAUNCH_OPTIONS[name, True] = {
        key: value for key, value in zip(names, candidate, strict=True) if value
    }
    weights = [weight.cuda() for weight in sample_inputs(1, width, H, 2)[2]]
    h = torch.randn(1 if name == "decode" else TOKEN_COUNT, width, device="cuda", dtype=torch.bfloat16)
    saved = None if name == "decode" else torch.rand(TOKEN_COUNT, 8 * H + 4, device="cuda") + 0.5
    arguments: Any = h, saved, weights, CHECK_GAINS, 2, "bf16"
    is_forward = name in ("decode", "forward")
    launch = triton_launch.launch_forward if is_forward else partial(triton_launch.launch_backward, torch.randn_like(h))
    others = {other: mock.MagicMock() for other in KERNEL_NAMES.values() if other != KERNEL_NAMES[name]}
    label = f"{name:12} width {width:4} {candidate!s:18}"
    try:
        with mock.patch.multiple(triton_kernels, **others):
            start = time.perf_counter()
            launch(*arguments)
            compile_seconds = time.perf_counter() - start
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(10):
                    launch(*arguments)
    except Exception as error:
        return f"{label} {str(error)[-150:]}"
    with lock:
        microseconds = min(_time_replay(graph) for _ in range(5)) * 100
    return f"{label} {microseconds:7.1f} us, compiled in {compile_seconds:.0f} s"


def _time_replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def main() -> None:
    print(f"bfloat16, {TOKEN_COUNT} tokens. The time of a backward kernel includes both reductions of partial sums.")
    tasks = [(name, *size, each) for name, candidates in CANDIDATES.items() for size in SIZES for each in candidates]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(min(14, os.cpu_count() or 1), context) as executor:
        for line in executor.map(partial(time_kernel, manager.Lock()), tasks):
            print(line, flush=True)


if __name__ == "__main__":
    main()
