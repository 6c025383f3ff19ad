"""Replaying the step of a long loop as a CUDA graph, which launches all of its kernels in one call.

The graph reads the tensors that the step function captures, so it is valid for one loop only.
"""

import threading
import warnings

import torch
from torch import Tensor

from kuramoto_hf.ops.loop import State, StepFunction
from linsys_hf._shared.cuda_graphs import MAX_GRAPH_ELEMENTS, capture_graph, do_outputs_match

# A capture runs the step three times and synchronizes with the host, which a short loop does not amortize.
MIN_REPLAYED_STEPS = 32

# The latest graph of each device and thread. It keeps their memory pool allocated for the next capture.
_latest_graphs: dict[tuple[torch.device, int], torch.cuda.CUDAGraph] = {}


def _supports_replay(state: State, steps: int) -> bool:
    return (
        steps >= MIN_REPLAYED_STEPS
        and state[0].is_cuda
        and state[0].numel() <= MAX_GRAPH_ELEMENTS
        and not (torch.is_grad_enabled() or torch.cuda.is_current_stream_capturing())
        and all(type(tensor) is Tensor and torch.func.debug_unwrap(tensor) is tensor for tensor in state)
    )


class _ReplayedStep:
    """Holds `step`, the state and the step index, because the graph accesses their tensors by address."""

    def __init__(self, step: StepFunction, start: State) -> None:
        self.step, device = step, start[0].device
        self.state = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in start)
        self.index = torch.zeros((), dtype=torch.long, device=device)
        latest = _latest_graphs.get(key := (device, threading.get_ident()))
        with torch.cuda.device(start[0].get_device()):
            self.graph, _, expected = capture_graph(self._advance_state, None if latest is None else latest.pool())
        _latest_graphs[key] = self.graph
        self._reset_state(start)
        if not do_outputs_match(self(0, start), expected, 1e-4):
            raise RuntimeError("the replayed state differs from the eager state")
        self._reset_state(start)

    def _advance_state(self) -> State:
        torch._foreach_copy_(self.state, self.step(self.index, self.state))
        self.index.add_(1)
        return self.state

    def _reset_state(self, start: State) -> None:
        torch._foreach_copy_(self.state, start)
        self.index.zero_()

    def __call__(self, index: int | Tensor, state: State) -> State:
        self.graph.replay()
        return self.state


def capture_step(step: StepFunction, state: State, steps: int) -> StepFunction:
    """Return `step`, or an equivalent for the consecutive steps from `state` that overwrites its previous result."""
    if _supports_replay(state, steps):
        try:
            return _ReplayedStep(step, state)
        except RuntimeError as error:
            warnings.warn(f"CUDA graph capture failed, so the steps run eagerly: {error}", stacklevel=2)
    return step
