"""The `kuramoto` command. Each subcommand is the module of that name."""

import argparse
import importlib
import io
import sys

from transformers.utils import logging

from linsys_hf._shared import console

COMMANDS = {
    "finetune": "train blocks in a frozen model",
    "evaluate": "compute an adapter's metrics on labeled records",
    "predict": "add an adapter's prediction to each record of a file",
    "generate": "generate text with an adapter",
    "export": "write an adapter and its base model as one standalone model",
    "inspect": "show where an adapter's blocks are and how they converge",
    "compare": "compare blocks with LoRA on your model and data",
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="kuramoto", description="Kuramoto blocks for transformers models.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Printing the user's text must not fail when stdout is not UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    console.run(lambda: importlib.import_module(f"{__name__}.{command}").main(argv[1:]))
