"""The fused kernels of one default block, against the reference."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from block import run_forward, run_forward_and_backward
from models import DTYPE
from timing import DEVICE, Call, Row, compare_calls

from kuramoto_hf import KuramotoBlock
from kuramoto_hf.ops.dispatch import Backends

# The width and the default H of the 135M and 1B models.
SIZES = (576, 17), (2048, 21)


def run_reference(call: Call) -> object:
    with mock.patch.object(Backends, "kernels", {}):
        return call()


def generate_rows() -> Iterator[Row]:
    cases = [("one token", run_forward, 1)]
    if DEVICE == "cuda":
        cases += [("forward, 8192 tokens", run_forward, 8192)]
        cases += [(f"forward and backward, {count} tokens", run_forward_and_backward, count) for count in (512, 8192)]
    for width, H in SIZES:
        block = KuramotoBlock(width, H, dynamics="free", device=DEVICE)
        torch.nn.init.normal_(block.out.weight, std=0.5)
        for name, run, token_count in cases:
            h = torch.randn(1, token_count, width, device=DEVICE, dtype=DTYPE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                with torch.no_grad():
                    torch.testing.assert_close(block(h), run_reference(partial(block, h)), atol=0.05, rtol=0.02)
                call = partial(run, block, h)
                row = compare_calls(f"{name}, width {width}, H {H}", call, partial(run_reference, call), calls=50)
            yield row
