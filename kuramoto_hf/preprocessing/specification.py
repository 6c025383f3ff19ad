"""The preprocessing that training resolved. It is saved with the adapter, and inference applies it unchanged."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from kuramoto_hf.data.prompts import PromptFormat
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.tasks.arguments import TaskArguments
from kuramoto_hf.tasks.base import Columns, Task
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import build_dataclass

# The key in tokenizer_config.json or preprocessor_config.json, so that checkpoints and hub repositories have it too.
CONFIG_KEY = "kuramoto_task"
FORMAT_VERSION = 2
FILE_ARGUMENTS = "encoding", "column_names", "sheet_name"


@dataclass(frozen=True)
class TaskSpecification:
    """The defaults describe an adapter that was not trained by `kuramoto finetune`."""

    arguments: TaskArguments = field(default_factory=TaskArguments)
    """With the resolved `task` and `max_length`. The chat template is saved by the tokenizer instead."""
    prompt_kind: str | None = None
    columns: Columns = field(default_factory=dict)
    ignore_columns: list[str] | None = None
    state: dict[str, Any] = field(default_factory=dict)
    """What the task learned from the training data, such as the generation length."""
    encoding: str = "utf-8"
    column_names: list[str] | None = None
    sheet_name: str | None = None
    dtype: str = "auto"
    mixed_precision: str | None = None
    eval_batch_size: int = 8
    data_seed: int = 42
    head_seed: int | None = None
    """The seed that reproduces the untrained head, or None if it cannot be reproduced."""

    @classmethod
    def from_task(cls, task: Task, arguments: DataArguments, **run_settings: Any) -> Self:
        """Describe `task` after it has read the training data. `run_settings` are the fields from `dtype` on."""
        resolved = {"task": task.name, "max_length": task.max_length or None}
        resolved |= {"chat_template": None, "chat_template_kwargs": None}
        return cls(
            arguments=build_dataclass(TaskArguments, vars(arguments) | resolved),
            prompt_kind=getattr(task, "prompt_kind", None),
            columns=task.columns,
            state=task.state,
            **{name: getattr(arguments, name) for name in ("ignore_columns", *FILE_ARGUMENTS)},
            **run_settings,
        )

    def save_to(self, processor: Any) -> None:
        """Attach the specification to `processor`, whose `save_pretrained` then writes it."""
        _get_config(processor)[CONFIG_KEY] = {"version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_processor(cls, processor: Any, directory: Path) -> Self:
        """Read any format version. Version 1 is completed from the run record in the adapter's `directory`, if any."""
        stored = dict(_get_config(processor).get(CONFIG_KEY, {"version": 1}))
        if (version := stored.pop("version", None)) not in (1, FORMAT_VERSION):
            raise UserError(f"{CONFIG_KEY} has format version {version}. Upgrade kuramoto-hf to read it.")
        try:
            if version == 1:
                return cls._migrate_version_1(stored, processor, directory)
            return cls(TaskArguments(**stored.pop("arguments")), **stored)
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise UserError(f"The adapter's {CONFIG_KEY} or run record is corrupt: {error}") from error

    @classmethod
    def _migrate_version_1(cls, stored: dict[str, Any], processor: Any, directory: Path) -> Self:
        """Version 1 has the columns and lengths. The prompt format is separate, and the rest is in the run record."""
        path = directory / "kuramoto_run.json"
        record = json.loads(path.read_bytes()) if path.is_file() else {}
        flags = record.get("defaults", {}) | record.get("flags", {})
        prompt = PromptFormat.from_tokenizer(processor) if hasattr(processor, "init_kwargs") else None
        columns = stored.pop("columns", {})
        # Without the run record, every role may have been set by a flag, so default names must not extend any.
        explicit_roles = [role for role in columns if not record or flags.get(f"{role}_column")]
        specification = cls(
            arguments=TaskArguments(
                max_length=stored.pop("max_length", None) or flags.get("max_length"),
                num_beams=stored.pop("num_beams", 1),
                prompt_template=prompt.template if prompt else "{prompt}",
                missing_labels=flags.get("missing_labels"),
            ),
            prompt_kind=prompt.kind if prompt else None,
            columns=columns,
            state=stored | {"explicit_roles": explicit_roles},
            **{name: flags[name] for name in ("ignore_columns", *FILE_ARGUMENTS, "dtype") if name in flags},
        )
        if not record:
            return specification
        # Version 1 lacks the label statistics from which a regression or multi-label head was initialized.
        is_reproducible = not record.get("before", {}).keys() & {"eval_rmse", "eval_micro_f1"}
        is_bfloat16 = flags.get("bf16", specification.dtype in ("auto", "bfloat16"))
        is_float16 = flags.get("fp16", specification.dtype == "float16")
        return replace(
            specification,
            mixed_precision="fp16" if is_float16 else "bf16" if is_bfloat16 else "no",
            eval_batch_size=flags.get("per_device_eval_batch_size", cls.eval_batch_size),
            data_seed=flags.get("data_seed", flags.get("seed", 42)),
            head_seed=flags.get("seed", 42) if is_reproducible else None,
        )


def _get_config(processor: Any) -> dict[str, Any]:
    """Return the dictionary that `processor.save_pretrained` writes."""
    return processor.init_kwargs if hasattr(processor, "init_kwargs") else vars(processor)
