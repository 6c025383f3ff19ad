"""Default blocks with a large update, and their float64 oracle."""

import copy

import torch

from kuramoto_hf import KuramotoBlock
from tests.kuramoto.modeling.reference import compute_reference_output
from tests.kuramoto.modeling.test_block import compute_output_and_gradients


def build_default_block(width=40, H=5, **settings):
    torch.manual_seed(0)
    block = KuramotoBlock(width, H, dynamics="free", gain=4 * H, **settings)
    torch.nn.init.normal_(block.out.weight, std=H**-0.5 / 4)
    torch.nn.init.normal_(block.out.bias, std=0.2)
    return block


def sample_hidden_states(*shape):
    """The first channel is clipped, and the tokens differ in scale."""
    generator = torch.Generator().manual_seed(1)
    h = torch.randn(shape, generator=generator) * torch.randn(*shape[:-1], 1, generator=generator).exp()
    h[..., 0] *= 20
    return h


def compute_expected(block, h):
    """Return the output and the gradients of `h` and of every parameter."""
    oracle = copy.deepcopy(block).to("cpu", torch.float64)
    return compute_output_and_gradients(lambda h: compute_reference_output(oracle, h), oracle, h.cpu().double())


def assert_relative_errors_below(actual, expected, tolerance):
    errors = [
        float((a.detach().cpu() - e.detach()).norm() / e.detach().norm()) for a, e in zip(actual, expected, strict=True)
    ]
    assert all(error < tolerance for error in errors), errors
