"""Run benchmarks and record them: python scripts/benchmarks/run.py [SUITE ...]

A suite is a module in this directory with a generator `generate_rows()`. It checks that a call and its baseline agree,
and then yields rows from `timing.compare_calls` or `timing.measure_call`, or any dict with a "name".
"""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
from datetime import date
from importlib.metadata import version
from pathlib import Path

import timing
import torch

SUITE_DIRECTORY = Path(__file__).parent
SUITES = sorted(path.stem for path in SUITE_DIRECTORY.glob("*.py") if "\ndef generate_rows(" in path.read_text())
# glibc then keeps freed memory. Otherwise a baseline's large tensors would cost it page faults at each call.
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}


def describe_machine() -> dict[str, object]:
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "hardware": torch.cuda.get_device_name() if timing.DEVICE == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "matmul_gflops": round(timing.measure_matmul_rate() / 1e9),
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "transformers", "peft")},
        "date": date.today().isoformat(),
    }


def record_suite(suite: str, output: Path) -> None:
    rows = []
    for row in importlib.import_module(suite).generate_rows():
        print(json.dumps(row, ensure_ascii=False), flush=True)
        rows.append(row)
    recorded = json.loads(output.read_text()) if output.exists() else {}
    machine = describe_machine()
    recorded[f"{suite} ({machine['hardware']})"] = {"machine": machine, "rows": rows}
    output.write_text(json.dumps(dict(sorted(recorded.items())), indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Check, time and record the benchmarks.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--output", type=Path, default=SUITE_DIRECTORY.parents[1] / "docs" / "benchmarks.json")
    args = parser.parse_args()
    if unknown := sorted(set(args.suites) - set(SUITES)):
        parser.error(f"no suite named {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if len(args.suites) == 1 and WARM_HEAP.items() <= os.environ.items():
        return record_suite(args.suites[0], args.output)
    # Each suite runs in its own process, so that a failure loses only its rows.
    commands = ([sys.executable, __file__, suite, "--output", args.output] for suite in args.suites or SUITES)
    sys.exit(max(subprocess.run(command, env=os.environ | WARM_HEAP).returncode != 0 for command in commands))


if __name__ == "__main__":
    main()
