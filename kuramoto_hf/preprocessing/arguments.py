"""The command-line arguments that select and describe the data."""

# ruff: noqa: RUF009 (`declare_flag` returns a dataclass field)
import codecs
from dataclasses import dataclass, make_dataclass
from typing import Any

from kuramoto_hf.tasks.arguments import TaskArguments
from kuramoto_hf.tasks.registry import ROLES, TASKS
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import declare_flag

MAX_VALIDATION_SIZE = 1000
TASK_NAMES = sorted({task.name for task in TASKS})

ColumnArguments: Any = make_dataclass(
    "ColumnArguments",
    [
        (f"{role}_column", list[str] | None if spec.multiple else str | None, declare_flag(None, spec.help))
        for role, spec in ROLES.items()
    ],
)


@dataclass
class DataArguments(TaskArguments, ColumnArguments):
    _argument_group_name = "data"

    task: str = declare_flag(
        "auto", f"One of {', '.join(TASK_NAMES)}; by default, inferred from the model and columns."
    )
    dry_run: bool = declare_flag(False, "Print the prepared examples, their counts and their lengths, and exit.")
    train_file: list[str] | None = declare_flag(
        None, "TXT, CSV, TSV, XLSX, JSON, JSON Lines, Parquet, CoNLL or fastText files, or directories."
    )
    validation_file: list[str] | None = declare_flag(
        None, "Validation files; by default, a split of the training data."
    )
    dataset_name: str | None = declare_flag(None, "A dataset on the Hub, or a directory with the same layout.")
    dataset_config_name: str | None = declare_flag(None, "The configuration of the dataset.", "--dataset_config")
    dataset_train_split: str = declare_flag("train", "The training split, or a slice such as train[:5000].")
    dataset_validation_split: str | None = declare_flag(
        None, "The validation split; by default validation or dev, if present.", "--dataset_test_split"
    )
    streaming: bool = declare_flag(False, "Train on a sample of the dataset, without downloading all of it.")
    streaming_megabytes: int = declare_flag(256, "The minimum amount of the stream from which the sample is drawn.")
    encoding: str = declare_flag("utf-8", "The encoding of text files, such as cp1252 or utf-16.")
    column_names: list[str] | None = declare_flag(None, "The column names of a file without a header.")
    sheet_name: str | None = declare_flag(None, "The sheet to read from a workbook that has several.")
    ignore_columns: list[str] | None = declare_flag(None, "Columns to exclude from detection and from the checks.")
    validation_split_percentage: float | None = declare_flag(
        None, f"The percentage of records for validation; by default 5, up to {MAX_VALIDATION_SIZE} records."
    )
    max_train_samples: int | None = declare_flag(None, "Train on a seeded random sample of this many records.")
    max_eval_samples: int | None = declare_flag(None, "Evaluate on a seeded random sample of this many records.")

    def __post_init__(self) -> None:
        if self.task not in ("auto", *TASK_NAMES):
            raise UserError(f"Unknown --task {self.task}. The tasks are: {', '.join(TASK_NAMES)}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError as error:
            raise UserError(f"--encoding {self.encoding} is unknown. Try cp1252, latin-1 or utf-16.") from error
        for name, minimum in ("max_length", 2), ("max_train_samples", 1), ("max_eval_samples", 1), ("num_beams", 1):
            if (value := getattr(self, name)) is not None and value < minimum:
                raise UserError(f"--{name} must be at least {minimum}, not {value}.")
        if (percentage := self.validation_split_percentage) is not None and not 0 < percentage < 100:
            raise UserError(f"--validation_split_percentage must be between 0 and 100, not {percentage}.")
        if "{prompt}" not in self.prompt_template:
            raise UserError(f"--prompt_template must contain {{prompt}}, but is {self.prompt_template!r}.")
        if self.train_file and self.dataset_name:
            raise UserError("Pass --train_file or --dataset_name, not both.")
        if self.validation_file and not (self.train_file or self.dataset_name):
            raise UserError("--validation_file requires --train_file or --dataset_name.")
        for name in "dataset_config_name", "dataset_validation_split", "streaming":
            if getattr(self, name) and not self.dataset_name:
                raise UserError(f"--{name} requires --dataset_name.")
