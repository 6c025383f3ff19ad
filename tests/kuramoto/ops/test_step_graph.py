"""Long loops on a GPU, whose step is replayed as a CUDA graph."""

from unittest import mock

import pytest
import torch

from kuramoto_hf import settle_steps
from kuramoto_hf.ops import graph, step_graph
from kuramoto_hf.ops.dispatch import Backends
from kuramoto_hf.ops.loop import run_steps
from tests.kuramoto.modeling.coupled import build_coupled_model, compute_output, sample_token_ids
from tests.kuramoto.modeling.test_cache import LEFT_PADDED, generate_with_logits
from tests.linsys.support import needs_cuda

STEPS = step_graph.MIN_REPLAYED_STEPS + 3


def add_index(index, state):
    return (0.5 * state[0] + index,)


def simulate_capture(run, pool):
    eager_outputs = [output.clone() for output in run()]
    return mock.Mock(replay=run), None, eager_outputs


@pytest.fixture
def captures(monkeypatch):
    monkeypatch.setattr(step_graph, "capture_graph", mock.Mock(wraps=step_graph.capture_graph))
    return step_graph.capture_graph


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, captures, monkeypatch):
    """On a CPU, a replay calls the captured function."""
    if request.param == "cpu":
        captures.side_effect = simulate_capture
        monkeypatch.setattr(step_graph, "_supports_replay", lambda state, steps: True)
        monkeypatch.setattr(step_graph, "_latest_graphs", {})
    return request.param


@pytest.mark.filterwarnings("error:CUDA graph")
@pytest.mark.parametrize("tolerance", [0.0, 1e-3])
@pytest.mark.parametrize(("coupling", "max_dense_keys"), [("attention", 224), ("entity", 224), ("entity", 0)])
def test_replayed_steps_equal_eager_steps(coupling, max_dense_keys, tolerance, device, captures, monkeypatch):
    monkeypatch.setattr(graph, "MAX_DENSE_KEYS", max_dense_keys)
    encoder, decoder = (
        build_coupled_model(name, [1], coupling=coupling).float().to(device) for name in ("bert", "llama")
    )
    inputs = {name: tensor.to(device) for name, tensor in LEFT_PADDED.items()}

    def compute_outputs():
        with settle_steps(encoder, STEPS, tolerance=tolerance), settle_steps(decoder, STEPS, tolerance=tolerance):
            return compute_output(encoder, sample_token_ids(2, 30).to(device)), generate_with_logits(decoder, inputs)

    actual = compute_outputs()
    assert captures.call_count > 5
    monkeypatch.setattr(Backends, "capture_step", None)
    torch.testing.assert_close(actual, compute_outputs(), atol=1e-4, rtol=1e-4)


@needs_cuda
@torch.no_grad()
def test_repeated_captures_on_cuda_reuse_their_memory(captures):
    start, reserved = (torch.ones(1 << 20, device="cuda"),), []
    for _ in range(20):
        run_steps(add_index, start, STEPS)
        reserved.append(torch.cuda.memory_reserved())
    assert captures.call_count == 20
    assert reserved[-1] == reserved[4]


@needs_cuda
@torch.no_grad()
def test_step_that_synchronizes_on_cuda_runs_eagerly():
    with pytest.warns(UserWarning, match="CUDA graph capture failed"):
        (actual,) = run_steps(lambda _, state: (state[0] + state[0].item(),), (torch.ones(1, device="cuda"),), STEPS)
    assert actual.item() == 2**STEPS
