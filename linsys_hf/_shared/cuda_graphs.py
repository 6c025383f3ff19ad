"""Replaying a function of tensors as a CUDA graph, after verifying the graph against eager execution."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Above this many elements per activation, kernels outlast their launches, and a graph only costs memory.
MAX_GRAPH_ELEMENTS = 1 << 22


def has_hooks(model: nn.Module) -> bool:
    """Return whether calling `model` runs forward or backward hooks, whose Python code a graph replay would skip."""
    suffixes = ("forward_hooks", "backward_hooks", "ward_pre_hooks")
    owners = (nn.modules.module, *model.modules())  # The first has the global hooks.
    return any(value for owner in owners for name, value in vars(owner).items() if name.endswith(suffixes))


def do_outputs_match(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Compare by relative norm, or for integers by the fraction of unequal elements, ignoring non-finite values."""

    def is_close(actual: Tensor, expected: Tensor) -> bool:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if not (expected.is_floating_point() or expected.is_complex()):
            return bool((actual != expected).sum() <= tolerance * expected.numel())
        is_finite, dtype = expected.isfinite(), torch.promote_types(expected.dtype, torch.float32)
        actual, expected = actual.where(is_finite, 0).to(dtype), expected.where(is_finite, 0).to(dtype)
        return bool((actual - expected).norm() <= tolerance * expected.norm())

    return len(actual) == len(expected) and all(map(is_close, actual, expected))


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self.graph.replay()
        return [output.clone() for output in self.outputs]  # All graphs share one memory pool.


class CudaGraphFunction:
    """Wraps `function(*tensors, **constants)`, which returns a sequence of tensors and has no side effects.

    Each combination of shapes and constants runs eagerly once, is captured on its second call, and is replayed
    afterwards. If the function synchronizes with the host, or a replay differs from the eager result by more than
    `tolerance`, all later calls are eager. So is a call whose first tensor is not on a GPU or is large.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], enabled: bool = True, tolerance: float = 1e-4
    ) -> None:
        self.function, self.tolerance = function, tolerance
        self.graphs: dict[Hashable, _Graph | None] = {}
        self.is_enabled = enabled
        self._pool: Any = None

    def __call__(self, *tensors: Tensor, **constants: Hashable) -> Sequence[Tensor]:
        if not (self.is_enabled and tensors[0].is_cuda and tensors[0].numel() <= MAX_GRAPH_ELEMENTS):
            return self.function(*tensors, **constants)
        signature = (*((tensor.shape, tensor.dtype) for tensor in tensors), *constants.items())
        if signature not in self.graphs:
            self.graphs[signature] = None
        elif graph := self.graphs[signature]:
            return graph.replay(tensors)
        else:
            try:
                self.graphs[signature], outputs = self._capture(tensors, constants)
                return outputs
            except RuntimeError as error:
                warnings.warn(f"CUDA graph capture failed, so the loop runs eagerly: {error}", stacklevel=2)
                self.is_enabled = False
                self.graphs.clear()
        return self.function(*tensors, **constants)

    def _capture(self, tensors: Sequence[Tensor], constants: dict[str, Any]) -> tuple[_Graph, Sequence[Tensor]]:
        with torch.cuda.device(tensors[0].device):
            if self._pool is None:
                torch.cuda.empty_cache()  # Releases the pools of graphs that no longer exist.
                self._pool = torch.cuda.graph_pool_handle()
            inputs = [tensor.clone() for tensor in tensors]
            graph, outputs, expected = capture_graph(lambda: self.function(*inputs, **constants), self._pool)
        captured = _Graph(graph, inputs, outputs)
        if not do_outputs_match(replayed := captured.replay(tensors), expected, self.tolerance):
            raise RuntimeError("the replayed outputs differ from the eager outputs")
        return captured, replayed


def capture_graph(
    run: Callable[[], Sequence[Tensor]], pool: Any
) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor], list[Tensor]]:
    """Call `run` eagerly and then capture it. Return the graph, its output buffers, and the eager outputs.

    Raises:
        RuntimeError: if `run` synchronizes with the host.
    """
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(_get_capture_stream(torch.cuda.current_device(), threading.get_ident())):
            # The eager run initializes cuBLAS for this stream. It also reveals a host synchronization, which during
            # capture would leave the stream and the random generator unusable.
            with _forbid_synchronization():
                eager_outputs = [output.clone() for output in run()]
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = run()
            finally:
                graph.capture_end()
    finally:
        torch.cuda.synchronize()
    return graph, outputs, eager_outputs


@functools.cache
def _get_capture_stream(device: int, thread_id: int) -> torch.cuda.Stream:
    """Streams are reused, because cuBLAS keeps a workspace for each one."""
    return torch.cuda.Stream(device)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
