"""Each coupling, with its default 16 steps, against a dense form of the same equations."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from block import PASSES, compute_reference_output, count_flops
from timing import DEVICE, Row, compare_calls

from kuramoto_hf import KuramotoBlock
from kuramoto_hf.modeling.coupling import KEY_SIZE
from kuramoto_hf.modeling.entity_block import EntityBlock
from kuramoto_hf.ops import graph
from kuramoto_hf.ops.dispatch import Backends

WIDTH = 576


def count_coupled_flops(block: KuramotoBlock, tokens: int) -> int:
    """Count the operations, with the attention weights computed once and only for the visible half of the pairs."""
    state = block.H * block.N
    coupling = 2 * WIDTH * KEY_SIZE + tokens * KEY_SIZE + block.steps * (tokens * state + 2 * state**2)
    return tokens * (count_flops(block) + coupling)


def generate_entity_rows() -> Iterator[Row]:
    """The baseline is the block's own dense form, which it uses for short inputs."""
    torch.manual_seed(0)
    block = EntityBlock(WIDTH, WIDTH, couple_tokens=True, coupling="entity", device=DEVICE).eval()
    torch.nn.init.normal_(block.readout.weight, std=0.1)
    block.graph.gates.bias.data += 1
    h = torch.randn(1, 4096, WIDTH, device=DEVICE)
    embeddings = h[:, torch.randint(500, (4096,))]
    for is_causal in False, True:
        call_block = partial(block, is_causal=is_causal, embeddings=embeddings)
        call_dense = mock.patch.object(graph, "MAX_DENSE_KEYS", 4096)(partial(call_block))
        with torch.no_grad():
            torch.testing.assert_close(call_block(h), call_dense(h), atol=1e-2, rtol=1e-2)
        for name, call, _ in PASSES:
            label = f"entity, {'causal' if is_causal else 'bidirectional'}, {name}, 4096 tokens"
            yield compare_calls(label, partial(call, call_block, h), partial(call, call_dense, h), warm_up=False)


@torch.no_grad()
def generate_cuda_graph_rows() -> Iterator[Row]:
    block = EntityBlock(WIDTH, WIDTH, couple_tokens=True, coupling="entity", device=DEVICE).eval()
    h = torch.randn(8, 128, WIDTH, device=DEVICE)
    for steps in 32, 64, 256:
        call = partial(block, h, steps, embeddings=h)
        call_eager = mock.patch.object(Backends, "capture_step", None)(partial(call))
        yield compare_calls(f"entity, 8 x 128 tokens, {steps} steps, against no CUDA graph", call, call_eager, calls=5)


def generate_rows() -> Iterator[Row]:
    yield from generate_entity_rows()
    yield from generate_cuda_graph_rows() if DEVICE == "cuda" else ()
    torch.manual_seed(0)
    block = KuramotoBlock(WIDTH, couple_tokens=True, device=DEVICE).eval()
    torch.nn.init.normal_(block.out.weight, std=0.1)
    for tokens, calls in (128, 20), (4096, 1):
        h = torch.randn(1, tokens, WIDTH, device=DEVICE)
        visible = torch.ones(tokens, tokens, dtype=torch.bool, device=DEVICE).tril()
        call_block, call_reference = (
            partial(block, is_causal=True),
            partial(compute_reference_output, block, visible=visible),
        )
        with torch.no_grad():
            torch.testing.assert_close(call_block(h), call_reference(h), atol=1e-3, rtol=1e-3)
        for name, call, pass_count in PASSES:
            # Gradients flow through half of the steps.
            work = count_coupled_flops(block, tokens) * (1 + pass_count) / 2
            timed = partial(call, call_block, h), partial(call, call_reference, h)
            yield compare_calls(
                f"attention, {name}, {tokens} tokens", *timed, calls=calls, warm_up=calls > 1, flops=work
            )
