"""Verify blocks in every model type of the installed transformers: python scripts/sweep/all_types.py [TYPE ...]"""

import argparse
import copy
import csv
import logging
import multiprocessing
import resource
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from shrinking import build_model_and_inputs
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from verifying import VerificationError, verify, verify_coupled

TABLE = Path(__file__).parents[2] / "docs" / "models.csv"
TIMEOUT_SECONDS, MAX_MEMORY_BYTES = 40, 12 << 30
COLUMNS = "model_type", "outcome", "reason", "coupled_outcome", "coupled_reason"

Row = tuple[str, ...]


def _format_reason(error: BaseException) -> str:
    message = " ".join(str(error).replace(sys.prefix, "...").split())
    return f"{type(error).__name__}: {message}"[:160]


def _run_check(check: Callable[..., object], *args: Any) -> tuple[str, str]:
    try:
        check(*args)
    except VerificationError as error:
        return "unverified", str(error)
    except Exception as error:
        is_package_error = "kuramoto_hf" in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts
        return "refused" if is_package_error and isinstance(error, ValueError) else "error", _format_reason(error)
    return "verified", ""


def verify_model_type(model_type: str) -> Row:
    """Return the outcome and its reason for uncoupled blocks, and then for a coupled block."""
    try:
        model, inputs = build_model_and_inputs(model_type)
    except Exception as error:
        return "not run", _format_reason(error), "not run", ""
    return *_run_check(verify, copy.deepcopy(model), inputs), *_run_check(verify_coupled, model, inputs)


def _send_outcome(model_type: str, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (TIMEOUT_SECONDS, TIMEOUT_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    pipe.send(verify_model_type(model_type))


def verify_in_subprocess(model_type: str) -> Row:
    """Run in a subprocess, so that a timeout, memory error or crash does not end the sweep."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_send_outcome, args=(model_type, writer))
    process.start()
    process.join()
    return (
        reader.recv()
        if reader.poll()
        else ("not run", f"needs over {TIMEOUT_SECONDS} s or {MAX_MEMORY_BYTES >> 30} GiB", "not run", "")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="verify only these model types, and update their rows")
    parser.add_argument("--output", type=Path, default=TABLE)
    args = parser.parse_args()
    # Some default configs name a backbone on the Hub, which must not be downloaded.
    constants.HF_HUB_OFFLINE = True
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    rows = {}
    if args.types and args.output.exists():
        rows = {name: tuple(row) for name, *row in csv.reader(args.output.read_text().splitlines()[1:])}
    for model_type in args.types or sorted(CONFIG_MAPPING_NAMES):
        rows[model_type] = verify_in_subprocess(model_type)
        print(model_type, *rows[model_type], sep="\t", flush=True)
    with args.output.open("w", newline="") as file:
        table = [COLUMNS, *((name, *row) for name, row in sorted(rows.items()))]
        csv.writer(file, lineterminator="\n").writerows(table)
    for name, column in ("uncoupled", 0), ("coupled", 2):
        print(name, dict(Counter(row[column] for row in rows.values())), f"of {len(rows)}", file=sys.stderr)


if __name__ == "__main__":
    main()
