"""Blocks compile without graph breaks, and without a graph for each layer or step count."""

from unittest import mock

import pytest
import torch
from transformers import CompileConfig

from kuramoto_hf import settle_steps
from kuramoto_hf.ops.solver import Schedule
from tests.kuramoto.modeling.coupled import (
    assert_outputs_close,
    build_coupled_block,
    build_coupled_model,
    sample_token_ids,
)
from tests.kuramoto.modeling.test_block import build_block, compute_output_and_gradients
from tests.kuramoto.modeling.test_cache import LEFT_PADDED, generate_with_logits
from tests.kuramoto.models import build_trained_model


class GraphCounter(list):
    def __call__(self, graph, inputs):
        self.append(graph)
        return graph.forward

    def __deepcopy__(self, memo):
        return self


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return GraphCounter()


@pytest.mark.parametrize("couple_tokens", [False, True])
@pytest.mark.parametrize("options", [{}, {"tolerance": 0.05, "starts": 2}], ids=str)
@torch.no_grad()
def test_all_blocks_and_step_counts_share_graphs_under_settle_steps(couple_tokens, options, graphs):
    blocks = [build_coupled_block() if couple_tokens else build_block(dynamics="free").double() for _ in range(2)]
    h = torch.randn(2, 5, 6, dtype=torch.float64)
    for steps in (2, 5, 1, 7, 40):
        for block in blocks:
            with settle_steps(block, steps, **options):
                torch.testing.assert_close(torch.compile(block, backend=graphs, fullgraph=True)(h), block(h))
    assert len(graphs) == 2  # The first step count, then any.
    torch.testing.assert_close(torch.compile(block, backend=graphs, fullgraph=True)(h), block(h))


@pytest.mark.parametrize("couple_tokens", [False, True])
def test_compiled_layers_share_one_graph_for_their_blocks_in_training(couple_tokens, graphs):
    model = build_trained_model(
        layers=(1, 2, 3), couple_tokens=couple_tokens, coupling="attention" if couple_tokens else None
    ).train()
    ids = sample_token_ids(2, 6)

    def compute_losses():
        torch.manual_seed(0)
        return torch.stack([model(input_ids=ids, labels=ids, use_cache=False).loss.detach() for _ in range(4)])

    expected = compute_losses()
    for layer in model.model.model.layers[2:]:
        layer.compile(backend=graphs, fullgraph=True)
    torch.testing.assert_close(compute_losses(), expected)
    assert len(graphs) == 2  # One for the layers, and one for their hooks.
    assert any("kuramoto" in node.name for node in graphs[1].graph.nodes)
    assert (len(set(expected.tolist())) > 1) == couple_tokens


def test_whole_coupled_model_compiles_for_training(build_model, graphs):
    model, ids = build_model(layers=[1]).train(), sample_token_ids(2, 6)
    compiled = torch.compile(model, backend=graphs, fullgraph=True)
    losses = []
    for function in (model, compiled):
        torch.manual_seed(0)
        losses.append([function(input_ids=ids, labels=ids).loss.item() for _ in range(4)])
    assert losses[1] == pytest.approx(losses[0])
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_loop_has_the_eager_gradients_for_each_sampled_step_count(backend, graphs):
    block, h = build_coupled_block(grad_steps=3).train(), torch.randn(2, 5, 6, dtype=torch.float64)
    compiled, count = torch.compile(block, backend=backend, fullgraph=True), torch.tensor(0)
    with mock.patch.object(block, "sample_schedule", lambda: Schedule(count)):  # noqa: PT008  # Dynamo traces it.
        for steps in (2, 3, 7):
            count.fill_(steps)
            expected = compute_output_and_gradients(lambda h, steps=steps: block(h, steps), block, h)
            torch.testing.assert_close(compute_output_and_gradients(compiled, block, h), expected)


def test_static_cache_decodes_in_one_graph(build_model, graphs):
    model, config = build_model(layers=[1]), CompileConfig(backend=graphs, mode=None, fullgraph=True)
    config._compile_all_devices = True  # The default on CUDA.
    for steps in (2, 4, 7, 20):
        with settle_steps(model, steps):
            actual = generate_with_logits(model, cache_implementation="static", compile_config=config)
            assert_outputs_close(actual, generate_with_logits(model, use_cache=False))
        assert len(graphs) == (1 if steps == 2 else 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize("couple_tokens", [False, True])
def test_static_cache_with_cuda_graphs_equals_uncached(couple_tokens, graphs):
    model = (build_coupled_model(layers=[1]).float() if couple_tokens else build_trained_model()).cuda()
    inputs = {name: tensor.cuda() for name, tensor in LEFT_PADDED.items()}
    config = CompileConfig(fullgraph=True)
    expected = generate_with_logits(model, inputs, use_cache=False)
    for _ in range(2):
        actual = generate_with_logits(model, inputs, cache_implementation="static", compile_config=config)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
