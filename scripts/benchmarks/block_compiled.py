"""The block and its baseline, both under `torch.compile`."""

from collections.abc import Iterator

import torch
from block import build_checked_blocks, compare_passes
from timing import DEVICE, Row


def generate_rows() -> Iterator[Row]:
    block, baseline = build_checked_blocks(768)
    h = torch.randn(1, 4096, 768, device=DEVICE)
    compiled, compiled_baseline = (torch.compile(module, dynamic=False) for module in (block, baseline))
    with torch.no_grad():
        torch.testing.assert_close(compiled(h), block(h), atol=1e-4, rtol=1e-4)
    yield from compare_passes("width 768, H 256, 4096 tokens", block, compiled, compiled_baseline, h, (512, 4096))
