"""Interleaved timing of a call and its baseline, so that a change in the machine's speed affects both."""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any
from unittest import mock

import torch

from linsys_hf._shared import matmul

Row = dict[str, Any]
Call = Callable[[], object]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Only some processors benefit from oneDNN, so the ratios exclude it, and its ratio is reported separately.
HAS_ONEDNN, matmul.USE_ONEDNN = matmul.USE_ONEDNN and DEVICE == "cpu", False


def synchronize_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def time_call(call: Call, calls: int = 1) -> float:
    """Return the mean duration of one call, in seconds."""
    synchronize_device()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize_device()
    return (time.perf_counter() - start) / calls


def round_significant(value: float) -> float:
    return float(f"{value:.3g}")


def find_fastest(settings: Iterable[Any], run: Callable[[Any], object]) -> Any:
    """Return the setting, such as a batch size, with which `run` takes the least time."""
    return min(settings, key=lambda setting: min(time_call(lambda: run(setting)) for _ in range(4)))


def measure_call(name: str, call: Call, *, rounds: int = 3, calls: int = 1, **notes: object) -> Row:
    """Return a row for a call that has no baseline."""
    times = [time_call(call, calls) for _ in range(rounds)]
    spread = [round_significant(min(times)), round_significant(max(times))]
    return {"name": name, "seconds": round_significant(statistics.median(times)), "seconds_range": spread, **notes}


def compare_calls(
    name: str, call: Call, baseline: Call, *, rounds: int = 3, calls: int = 1, warm_up: bool = True, **notes: Any
) -> Row:
    """Return a row whose ratio is the median, over the rounds, of the time of `baseline` divided by that of `call`."""
    if warm_up:
        call()
        baseline()
    row = build_ratio_row(name, [(time_call(call, calls), time_call(baseline, calls)) for _ in range(rounds)], **notes)
    if HAS_ONEDNN and "flops" in notes:
        with mock.patch.object(matmul, "USE_ONEDNN", True):
            if warm_up:
                call()
            seconds = statistics.median(time_call(call, calls) for _ in range(rounds))
        row["ratio_with_onednn"] = round_significant(row["baseline_seconds"] / seconds)
    return row


def build_ratio_row(
    name: str, pairs: list[tuple[float, float]], flops: float = 0, bf16: bool = False, **notes: Any
) -> Row:
    """Return a row from `(time, baseline time)` of each round. `flops` counts the matrix products of one call."""
    ratios = [baseline_seconds / seconds for seconds, baseline_seconds in pairs]
    seconds, baseline_seconds = (statistics.median(column) for column in zip(*pairs, strict=True))
    return {
        "name": name,
        "ratio": round_significant(statistics.median(ratios)),
        "ratio_range": [round_significant(min(ratios)), round_significant(max(ratios))],
        "seconds": round_significant(seconds),
        "baseline_seconds": round_significant(baseline_seconds),
        **({"share_of_matmul_rate": round_significant(flops / seconds / measure_matmul_rate(bf16))} if flops else {}),
        **notes,
    }


def measure_peak_memory(call: Call) -> int:
    """Return the bytes of GPU memory that `call` allocates beyond those in use before it, or 0 without a GPU."""
    if DEVICE != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - allocated


@cache
def measure_matmul_rate(bf16: bool = False) -> float:
    """Return the best rate of torch's matrix products on this machine, in FLOP per second."""
    size = 8192 if DEVICE == "cuda" else 1024
    x = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if bf16 else torch.float32)
    return 2 * size**3 / min(time_call(lambda: x @ x) for _ in range(20))
