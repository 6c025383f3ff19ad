"""The `linsys` command."""

__lazy_modules__ = ["linsys_hf.basin.series", "linsys_hf.training.recipe", "linsys_hf.training.run"]

import argparse
import dataclasses
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers.utils import logging

from linsys_hf import basin, task
from linsys_hf._shared import console
from linsys_hf._shared.atomic_write import list_directory, lock_directory
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser
from linsys_hf.basin.linear_systems import describe_model
from linsys_hf.basin.series import write_series
from linsys_hf.basin.settings import DTYPES
from linsys_hf.modeling import evaluation
from linsys_hf.modeling.checkpoints import BUNDLED_NAME, PUBLISHED_REPO
from linsys_hf.modeling.solving import DEFAULT_MAX_LOOPS, WrongAnswerWarning
from linsys_hf.task import parsing
from linsys_hf.training.recipe import parse_arguments
from linsys_hf.training.run import train

WRONG_ANSWER_STATUS = 3
COMMANDS = {
    "solve": f"Solve one system and check the answer. The exit status is {WRONG_ANSWER_STATUS} if it is wrong.",
    "eval": "Measure test accuracy by loop count and by difficulty.",
    "basin": "Map settle times over a plane of initial states, with metrics and a plot.",
    "convert": "Save a model as safetensors, with a model card and remote code.",
    "train": "Train a model.",
}
_CONFIG_FLAGS = ("num_attention_heads", "num_unknowns", "modulus")


def main(argv: Sequence[str] | None = None) -> None:
    logging.disable_progress_bar()
    console.run(lambda: _run_command(sys.argv[1:] if argv is None else argv))


def _run_command(argv: Sequence[str]) -> None:
    args = parse_command_line(argv)
    runners = {"solve": _run_solve, "eval": _run_eval, "basin": _run_basin, "convert": _run_convert}
    if args.command == "train":
        train(args.recipe, args.training_arguments)
    else:
        runners[args.command](args)


def parse_command_line(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("linsys", description="A looped transformer for linear systems over GF(p).")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    if command == "train":
        recipe, training_arguments = parse_arguments(argv[1:])
        return argparse.Namespace(command=command, recipe=recipe, training_arguments=training_arguments)
    command_parser = _build_command_parser(command)
    defaults = {action.dest: action.default for action in command_parser.actions_by_flag.values()}
    return argparse.Namespace(command=command, **defaults | command_parser.parse_explicit_arguments(argv[1:]))


def _build_command_parser(command: str) -> FlagParser:
    parser = FlagParser(f"linsys {command}", COMMANDS[command], ())

    def add_flag(name: str, default: Any, help_text: str, **options: Any) -> None:
        """Both --two_words and --two-words are accepted, as in transformers."""
        options |= {"action": "store_true"} if default is False else {}
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*flags, default=default, help=help_text, **options)

    model_help = f"A Hub repo, a directory, a .pt file, or '{BUNDLED_NAME}' for the included model of 3 unknowns."
    parser.usage = "%(prog)s [--FLAG VALUE ...]"
    if command == "convert":
        parser.usage = "%(prog)s MODEL [OUTPUT] [--FLAG VALUE ...]"
        parser.add_argument("model", help=model_help)
        parser.add_argument("output", nargs="?", type=Path, help="The output directory.")
        add_flag("output_dir", None, "The same as OUTPUT.", type=Path)
        add_flag("push_to_hub", None, "Upload to this repo, which must be private unless --public.", metavar="REPO")
        add_flag("public", False, "Allow a public repo.")
        add_flag("overwrite", False, "Write into a directory that is not empty.")
    else:
        add_flag("model", PUBLISHED_REPO, model_help)
    if command in ("solve", "basin"):
        parser.usage = "%(prog)s [SYSTEM] [--FLAG VALUE ...]"
        parser.add_argument("system", nargs="?", help="A file, - for standard input, or rows: '1 2 | 0; 0 1 | 2'.")
        add_flag("seed", None, "Sample the system from this seed instead.", type=int)
        add_flag("split", "train", "The split that --seed samples from.", choices=("train", "test"))
    if command == "solve":
        add_flag("max_loops", DEFAULT_MAX_LOOPS, "The loop limit.", type=int)
    if command == "eval":
        add_flag("systems", 2048, "The number of test systems.", type=int)
        add_flag("loops", evaluation.DEFAULT_LOOPS, "The loop counts to report.", type=int, nargs="+")
        add_flag("seed", 0, "The seed of the systems and their initial states.", type=int)
    if command in ("solve", "eval"):
        add_flag("json", False, "Print JSON.")
    if command == "basin":
        add_flag("output_dir", Path("basin"), "The output directory. A repeated command resumes in it.", type=Path)
        add_flag("res", 128, "Pixels along each side.", type=int)
        add_flag("loops", 320, "The loop limit.", type=int)
        add_flag("half_width", 2.0, "Half of the window's side, in norms of an initial state.", type=float)
        add_flag("center", (0.0, 0.0), "The center of the window.", type=float, nargs=2, metavar=("U1", "U2"))
        add_flag("plane_seed", 29, "The seed of the plane.", type=int)
        add_flag("zoom", 0, "The number of zooms into the roughest region.", type=int, nargs="?", const=3)
        add_flag("zoom_factor", 4.0, "The magnification of each zoom.", type=float)
        add_flag("lyapunov", 0, "Add finite-time Lyapunov exponents over this many loops.", type=int, metavar="LOOPS")
        add_flag("dtype", None, "By default float32, or float64 if the pixels require it.", choices=DTYPES)
        add_flag("no_early_exit", False, "Run every pixel to the loop limit.")
        add_flag("overwrite", False, "Replace maps that were computed with other settings.")
        checkpoint_help = "Files or checkpoint directories within the model, with one map for each."
        parser.add_argument("--checkpoint", "--checkpoints", nargs="+", help=checkpoint_help)
    else:
        add_flag("checkpoint", None, "A file or checkpoint directory within the model.")
    add_flag("revision", None, "The revision of the Hub repo.")
    add_flag("device", "cpu", "The device, such as cuda.")
    for name in _CONFIG_FLAGS:
        add_flag(name, None, "For a .pt file that differs from the published model.", type=int)
    return parser


def _load_model(args: argparse.Namespace, checkpoint: str | None) -> Any:
    options = {name: value for name in (*_CONFIG_FLAGS, "revision") if (value := getattr(args, name)) is not None}
    return basin.load(args.model, args.device, checkpoint=checkpoint, **options)


def _read_system(args: argparse.Namespace) -> tuple[Any, Any] | None:
    """Return the system from the command line, a file or standard input, or `None` if `--seed` selects it."""
    if (args.system is None) == (args.seed is None):
        raise UserError("Pass either a system (a file, - or its rows) or --seed.")
    if args.system is None:
        return None
    try:
        if args.system == "-":
            return parsing.parse_system(sys.stdin.read(parsing.MAX_CHARACTERS + 1))
        if os.path.exists(args.system):
            with open(args.system, encoding="utf-8-sig") as file:
                return parsing.parse_system(file.read(parsing.MAX_CHARACTERS + 1))
    except UnicodeDecodeError:
        raise UserError(f"{'Standard input' if args.system == '-' else args.system} is not UTF-8 text.") from None
    if not set(args.system) & set(",;|=[{\n") and any(character.isalpha() for character in args.system):
        raise UserError(f"There is no file {args.system}.")
    return parsing.parse_system(args.system)


def _sample_system(args: argparse.Namespace, config: Any) -> tuple[Any, Any]:
    if args.seed < 0:
        raise UserError(f"--seed must not be negative, got {args.seed}.")
    return task.sample_instance(np.random.default_rng(args.seed), args.split, config.num_unknowns, config.modulus)[:2]


def _run_solve(args: argparse.Namespace) -> None:
    explicit_system = _read_system(args)
    model = _load_model(args, args.checkpoint)
    A, b = explicit_system or _sample_system(args, model.config)
    with warnings.catch_warnings(action="ignore", category=WrongAnswerWarning):
        solution = model.solve(A, b, max_loops=args.max_loops)
    if args.json:
        fields = {"model": describe_model(model), "A": A, "b": b, **vars(solution)}
        print(json.dumps(fields, default=np.ndarray.tolist))
    else:
        print(f"Model: {describe_model(model)}")
        if explicit_system is None:
            print(*(f"{' '.join(map(str, row))} | {value}" for row, value in zip(A, b, strict=True)), sep="\n")
        print(solution)
    if not np.all(solution.correct):
        sys.exit(WRONG_ANSWER_STATUS)


def _run_eval(args: argparse.Namespace) -> None:
    model = _load_model(args, args.checkpoint)
    result, name = evaluation.evaluate(model, args.systems, args.loops, seed=args.seed), describe_model(model)
    print(json.dumps({"model": name, **dataclasses.asdict(result)}) if args.json else f"Model: {name}\n{result}")


def _run_basin(args: argparse.Namespace) -> None:
    explicit_system = _read_system(args)
    models = {checkpoint: _load_model(args, checkpoint) for checkpoint in args.checkpoint or [None]}
    A, b = explicit_system or _sample_system(args, next(iter(models.values())).config)
    names = ("res", "loops", "half_width", "center", "dtype", "zoom", "zoom_factor", "lyapunov", "overwrite")
    options = {name: getattr(args, name) for name in names}
    write_series(models, A, b, args.output_dir, seed=args.plane_seed, early_exit=not args.no_early_exit, **options)


def _run_convert(args: argparse.Namespace) -> None:
    if args.output and args.output_dir:
        raise UserError("Pass the output directory once: as OUTPUT or as --output_dir.")
    output_directory = args.output or args.output_dir
    if not (output_directory or args.push_to_hub):
        raise UserError("Pass an output directory, or --push_to_hub REPO.")
    model = _load_model(args, args.checkpoint)
    if output_directory:
        with lock_directory(output_directory):
            if list_directory(output_directory) and not args.overwrite:
                raise UserError(f"{output_directory} is not empty. Use a new directory, or pass --overwrite.")
            model.save_pretrained(output_directory)
        print(f"Saved to {output_directory}")
    if args.push_to_hub:
        print("Uploaded:", model.push_to_hub(args.push_to_hub, private=not args.public))
