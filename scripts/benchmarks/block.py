"""The block against the original implementation, or against the tests' plain transcription where that is absent."""

import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import DEVICE, Row, compare_calls, find_fastest
from torch import Tensor

from kuramoto_hf import KuramotoBlock

ROOT = Path(__file__).resolve().parents[2]
ORIGINAL = ROOT.parent / "shared" / "kuramoto" / "kuramoto_torch.py"
BASELINE = "the original kuramoto_torch.py" if ORIGINAL.exists() else "tests/kuramoto/modeling/reference.py"
compute_reference_output = runpy.run_path(str(ROOT / "tests/kuramoto/modeling/reference.py"))[
    "compute_reference_output"
]

Block = Callable[[Tensor], Tensor]


def build_checked_blocks(width: int, H: int = 256) -> tuple[KuramotoBlock, Block]:
    """Return a block of the default dynamics, and the baseline of the same size and step count."""
    torch.manual_seed(0)
    block, original = (KuramotoBlock(width, H, groups=32, steps=4, dynamics=kind) for kind in ("free", "original"))
    for each in block, original:
        torch.nn.init.normal_(each.to(DEVICE).out.weight, std=0.02)
    baseline: Any = partial(compute_reference_output, original)
    if ORIGINAL.exists():
        baseline = runpy.run_path(str(ORIGINAL))["KuramotoBlock"](width, H, steps=4).to(DEVICE)
        baseline.load_state_dict(original.state_dict())
    h = torch.randn(2, 300, width, device=DEVICE)
    torch.testing.assert_close(original(h), baseline(h), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(block(h), compute_reference_output(block, h), atol=1e-4, rtol=1e-4)
    return block, baseline


def run_forward(block: Block, h: Tensor, batch: int | None = None) -> None:
    with torch.no_grad():
        for part in h.split(batch or h.shape[1], dim=1):
            block(part)


def run_forward_and_backward(block: Block, h: Tensor, batch: int | None = None) -> None:
    for part in h.split(batch or h.shape[1], dim=1):
        block(part.detach().requires_grad_()).backward(part)


PASSES = ("forward", run_forward, 1), ("forward and backward", run_forward_and_backward, 3)


def count_flops(block: KuramotoBlock) -> int:
    """Count the operations of the matrix products in the forward pass of one token."""
    state = block.H * block.N
    return 2 * block.d_model * (2 * state + block.groups) + 2 * state * (block.steps * block.H + block.groups)


def compare_passes(
    label: str, block: KuramotoBlock, function: Block, baseline: Block, h: Tensor, batches: tuple[int, ...]
) -> Iterator[Row]:
    for name, call, pass_count in PASSES:
        batch = find_fastest(batches, partial(call, baseline, h))
        notes: Any = {
            "flops": pass_count * count_flops(block) * h.shape[1],
            "against": BASELINE,
            "baseline_batch": batch,
        }
        yield compare_calls(f"{name}, {label}", partial(call, function, h), partial(call, baseline, h, batch), **notes)


def generate_rows() -> Iterator[Row]:
    for width, H, tokens in (768, 256, 4096), (2048, 256, 1001), (576, 17, 4096):
        block, baseline = build_checked_blocks(width, H)
        h = torch.randn(1, tokens, width, device=DEVICE)
        yield from compare_passes(f"width {width}, H {H}, {tokens} tokens", block, block, baseline, h, (128, 512, 4096))
    timed = (partial(run_forward, each, h[:, :1]) for each in (block, baseline))
    yield compare_calls(f"one token, width {width}, H {H}", *timed, calls=200, against=BASELINE)
