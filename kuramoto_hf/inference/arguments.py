"""The flags of the commands that run a saved adapter."""

import argparse
from collections.abc import Collection
from dataclasses import dataclass, fields

from kuramoto_hf.preprocessing.arguments import ColumnArguments, DataArguments
from kuramoto_hf.preprocessing.specification import FILE_ARGUMENTS
from kuramoto_hf.runtime.arguments import DEFAULT_OUTPUT_DIRECTORY, ModelArguments
from kuramoto_hf.tasks.arguments import TaskArguments
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser, declare_flag, select_flags

# The flags of DataArguments that also apply to inference.
DATA_FLAGS = frozenset(
    {item.name for dataclass_type in (TaskArguments, ColumnArguments) for item in fields(dataclass_type)}
    | {"dataset_name", "dataset_config_name", "ignore_columns", *FILE_ARGUMENTS}
)


@dataclass
class DeviceArguments:
    _argument_group_name = "device and hub"

    use_cpu: bool = declare_flag(False, "Run on the CPU even if there is an accelerator.")
    hub_token: str | None = declare_flag(None, "The token for a private model or dataset.")


@dataclass
class BatchArguments:
    """The flags of the commands that run an adapter over a file or a dataset."""

    _argument_group_name = "input and output"

    overwrite: bool = declare_flag(False, "Replace output files that exist.")
    split: str = declare_flag("test", "The split of --dataset_name to read.")
    batch_size: int | None = declare_flag(
        None, "The maximum number of examples in a batch.", "--per_device_eval_batch_size"
    )
    max_new_tokens: int | None = declare_flag(
        None, "The maximum number of tokens to generate; by default, enough for the training targets."
    )
    disable_tqdm: bool | None = declare_flag(None, "Hide the progress bars; by default, unless stderr is a terminal.")

    def __post_init__(self) -> None:
        for name in "batch_size", "max_new_tokens":
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"--{name} must be at least 1, not {value}.")


def create_inference_parser(command: str, description: str, own_type: type, data_flags: Collection[str]) -> FlagParser:
    """Return a parser for an adapter's path, the fields of `own_type`, `data_flags`, and the model flags."""
    model_flags = {item.name for item in fields(ModelArguments)} - {"model_name_or_path"}
    shared_types = select_flags(DataArguments, data_flags), select_flags(ModelArguments, model_flags), DeviceArguments
    parser = FlagParser(f"kuramoto {command}", description, [own_type, *shared_types])
    parser.usage = "%(prog)s [ADAPTER] [--FLAG VALUE ...]"
    help_text = f"A directory or a hub repository; by default {DEFAULT_OUTPUT_DIRECTORY}."
    parser.add_argument("model_name_or_path", metavar="ADAPTER", nargs="?", default=argparse.SUPPRESS, help=help_text)
    return parser
