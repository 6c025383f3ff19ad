"""Command-line flags, declared as dataclass fields and read from the command line or a YAML file."""

import argparse
import difflib
import json
import textwrap
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser, TrainingArguments

from linsys_hf._shared.errors import UserError

_TRAINER_GROUP = "TrainingArguments"


def declare_flag(default: object, help_text: str, *aliases: str) -> Any:
    return field(default=default, metadata={"help": help_text, "aliases": list(aliases)})


def select_flags(dataclass_type: Any, names: Collection[str]) -> type:
    """Return a dataclass with only the fields `names` of `dataclass_type`, for a command that takes a subset."""
    selected = [(item.name, item.type, copy(item)) for item in fields(dataclass_type) if item.name in names]
    return make_dataclass("_", selected, namespace={"_argument_group_name": dataclass_type._argument_group_name})


def build_dataclass(dataclass_type: Any, values: Mapping[str, Any]) -> Any:
    """Instantiate `dataclass_type` from those `values` that are its fields."""
    return dataclass_type(**{item.name: values[item.name] for item in fields(dataclass_type) if item.name in values})


class FlagParser(HfArgumentParser):
    """A parser that raises a one-line UserError instead of printing its usage, and that reads YAML files."""

    def __init__(self, prog: str, description: str, dataclass_types: Sequence[type]) -> None:
        # TrainingArguments becomes a named group, so that --help lists its flags last.
        trainer_group = type("_", (TrainingArguments,), {"_argument_group_name": _TRAINER_GROUP})
        super().__init__(
            [trainer_group if each is TrainingArguments else each for each in dataclass_types],
            prog=prog,
            description=description,
            usage="%(prog)s [FILE.yaml] [--FLAG VALUE ...]",
            allow_abbrev=False,
        )
        self.add_argument("--config", help="A YAML file of flags, which the command line overrides.")
        self.add_argument("--help_all", action="help", help="Also describe the flags of TrainingArguments, if any.")
        self.actions_by_flag = self._option_string_actions
        self._shows_all_help = False

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """Only name the flags of TrainingArguments, which are many, unless --help_all was passed."""
        group = next((group for group in self._action_groups if group.title == _TRAINER_GROUP), None)
        if group is None or self._shows_all_help:
            return super().format_help(*args, **kwargs)
        self._action_groups.remove(group)
        try:
            own_help = super().format_help(*args, **kwargs)
        finally:
            self._action_groups.append(group)
        names = " ".join(action.option_strings[0] for action in group._group_actions)
        listing = textwrap.indent(textwrap.fill(f"--help_all describes these: {names}", 100), "  ")
        return f"{own_help}\n{_TRAINER_GROUP}:\n{listing}\n"

    def parse_explicit_arguments(self, argv: Sequence[str]) -> dict[str, Any]:
        """Return only the flags that `argv` sets, merged over those of the YAML file that it names."""
        self._shows_all_help = "--help_all" in argv
        if argv and argv[0].lower().endswith((".yaml", ".yml")):
            argv = ["--config", *argv]
        values = self._parse_argv(argv)
        if path := values.pop("config", None):
            try:
                values = self._parse_argv(self._convert_yaml_to_argv(Path(path))) | values
            except (UserError, UnicodeError, yaml.YAMLError) as error:
                raise UserError(f"{path}: {error}") from error
        return values

    def _raise_unknown_argument(self, argument: str) -> NoReturn:
        known = [flag for flag in self.actions_by_flag if "-" not in flag[2:]]
        matches = difflib.get_close_matches(argument.partition("=")[0], known)
        hint = f"Did you mean {' or '.join(matches)}?" if matches else f"`{self.prog} --help` lists the flags."
        raise UserError(f"Unknown argument {argument!r}. {hint}")

    def _parse_argv(self, argv: Sequence[str]) -> dict[str, Any]:
        unset = object()
        namespace = argparse.Namespace(**{action.dest: unset for action in self._actions})
        values, unknown = self.parse_known_args(argv, namespace)
        if unknown:
            self._raise_unknown_argument(unknown[0])
        return {name: value for name, value in vars(values).items() if value is not unset}

    def _convert_yaml_to_argv(self, path: Path) -> list[str]:
        """Scalars stay strings, so that `1e-3` and `no` mean what they do on the command line."""
        text = path.read_text(encoding="utf-8-sig")
        values = yaml.load(text, yaml.BaseLoader)
        if not isinstance(values, dict):
            raise UserError("expected lines such as `learning_rate: 1e-3`.")
        root: Any = yaml.compose(text, yaml.BaseLoader)
        keys = [key.value for key, _ in root.value]
        argv = []
        for name, value in values.items():
            if f"--{name}" not in self.actions_by_flag or name in ("config", "help", "help_all"):
                self._raise_unknown_argument(f"--{name}")
            if keys.count(name) > 1:
                raise UserError(f"{name} is set twice.")
            if isinstance(value, list):
                argv += [f"--{name}", *map(str, value)] if value else []
            elif value not in ("", "~", "null"):
                argv.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
        return argv
