"""A saved adapter with the task, the preprocessing and the precision that it was trained with."""

import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel, set_seed

from kuramoto_hf.data.records import normalize_name
from kuramoto_hf.data.source import Source
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.preprocessing.columns import get_explicit_columns, select_task
from kuramoto_hf.preprocessing.sources import open_data
from kuramoto_hf.preprocessing.specification import FILE_ARGUMENTS, TaskSpecification
from kuramoto_hf.runtime import frozen
from kuramoto_hf.runtime.arguments import DEFAULT_OUTPUT_DIRECTORY, ModelArguments
from kuramoto_hf.runtime.model_loader import ModelLoader
from kuramoto_hf.runtime.precision import ComputeSettings, resolve_autocast_flags
from kuramoto_hf.tasks.base import Columns, Task
from kuramoto_hf.tasks.registry import TASKS
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import build_dataclass


class SavedAdapter:
    """Applies an adapter's `TaskSpecification`. Each of the explicit `flags` overrides its stored value.

    Args:
        flags: as parsed by `create_inference_parser`.
        use_trained_precision: whether a CPU uses the precision of training too, rather than float32.
    """

    def __init__(self, flags: dict[str, Any], *, use_trained_precision: bool) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError("This command runs in one process. Start it without a launcher.")
        self.flags = flags = {"model_name_or_path": DEFAULT_OUTPUT_DIRECTORY, **flags}
        self.show_progress = not flags.get("disable_tqdm", not sys.stderr.isatty())
        self.loader = loader = ModelLoader(build_dataclass(ModelArguments, flags), flags.get("hub_token"))
        self.task_classes = [task_class for task_class in TASKS if loader.was_trained_for(task_class)]
        self.specification = TaskSpecification()
        if self.task_classes:
            self.specification = loader.load_specification(self.task_classes[0].processor_class)
        self.compute = self._resolve_compute_settings(use_trained_precision)

    def _resolve_compute_settings(self, use_trained_precision: bool) -> ComputeSettings:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = accelerator if accelerator and not self.flags.get("use_cpu") else torch.device("cpu")
        is_cpu, arguments, trained = device.type == "cpu", self.loader.arguments, self.specification
        if "dtype" not in self.flags and trained.mixed_precision:
            uses_float16 = trained.mixed_precision == "fp16" or trained.dtype == "float16"
            if not is_cpu or (use_trained_precision and not uses_float16):
                arguments.dtype = trained.dtype  # type: ignore[assignment]
                return ComputeSettings(device, trained.mixed_precision)
        # In float32 the outputs do not depend on the batch. On a GPU, memory matters more.
        if arguments.dtype == "auto" and (is_cpu or self.loader.config.dtype != torch.bfloat16):
            return ComputeSettings(device)
        autocast_flags = resolve_autocast_flags({"dtype": arguments.dtype}, is_cpu)
        return ComputeSettings(device, next((name for name, is_set in autocast_flags.items() if is_set), "no"))

    @cached_property
    def data_arguments(self) -> DataArguments:
        """The stored arguments under the explicit ones."""
        if not self.task_classes:
            raise UserError(f"{self.loader.name} is not an adapter that was trained for a task of this command.")
        stored = self.specification
        values = asdict(stored.arguments) | {"task": self.task_classes[0].name, "chat": stored.prompt_kind == "chat"}
        # The column flags of training took precedence over --ignore_columns. The group column is never a new input.
        used = {normalize_name(name) for names in stored.columns.values() for name in names}
        ignored = self.flags.get("ignore_columns") or [
            name for name in stored.ignore_columns or () if normalize_name(name) not in used
        ]
        if (group_by := self.flags.get("group_by")) and normalize_name(group_by) not in used:
            ignored = [*ignored, group_by]
        values |= self.flags | {"ignore_columns": ignored}
        return build_dataclass(DataArguments, values)

    def open_sources(self, files_flag: str, *, verbatim: bool = False) -> list[Source]:
        """Open the files of the flag `files_flag`, or the dataset. With `verbatim`, no record is skipped or changed."""
        if (files_flag in self.flags) == ("dataset_name" in self.flags):
            raise UserError(f"Pass either --{files_flag} or --dataset_name.")
        if files_flag in self.flags and "split" in self.flags:
            raise UserError("--split requires --dataset_name.")
        stored, files, split = self.specification, self.flags.get(files_flag), self.flags.get("split", "test")
        # The readers recognize a header by the column names that the flags mention.
        columns = stored.columns | get_explicit_columns(self.data_arguments)
        column_flags: dict[str, Any] = {f"{role}_column": names for role, names in columns.items()}
        arguments = replace(self.data_arguments, train_file=files, dataset_train_split=split, **column_flags)

        def open_with(names: tuple[str, ...]) -> list[Source]:
            changed = replace(arguments, **{name: getattr(stored, name) for name in names})
            return open_data(changed, stored.data_seed, self.flags.get("hub_token"), verbatim=verbatim)[0]

        # These describe training's files. They would corrupt a UTF-8 file with a header, so only as many of them are
        # applied as the new file needs.
        names = [n for n in FILE_ARGUMENTS if n not in self.flags and getattr(stored, n) != getattr(arguments, n)]
        subsets = [subset for size in range(len(names) + 1) for subset in combinations(names, size)]
        for subset in subsets if names and files else ():
            with suppress(UserError):
                sources = open_with(subset)
                if all(_has_input_columns(source, self.task_classes, columns) for source in sources):
                    for source in sources:
                        deque(source.read_records(), maxlen=0)
                    return sources
        return open_with(())

    def _select_task(self, source: Source, arguments: DataArguments, labelled: bool) -> tuple[type[Task], Columns]:
        """Return the trained task. The source decides only where several tasks share the trained prompt format."""
        stored, explicit = self.specification, get_explicit_columns(arguments)
        prompt_kind = "chat" if arguments.chat else stored.prompt_kind
        candidates = [
            task_class
            for task_class in self.task_classes
            if task_class.name == arguments.task
            and getattr(task_class, "prompt_kind", None) == prompt_kind
            and explicit.keys() <= task_class.roles.keys()
        ]
        columns = stored.columns | explicit
        for task_class in candidates if stored.columns else ():
            has_roles = columns.keys() <= task_class.roles.keys()
            if has_roles and (len(candidates) == 1 or _has_input_columns(source, [task_class], columns)):
                return task_class, {role: columns[role] for role in task_class.roles if role in columns}
        task_classes, config = candidates or self.task_classes, self.loader.config
        return select_task(task_classes, arguments, source, config, labelled=labelled, saved_columns=stored.columns)

    def create_task(self, source: Source, *, labelled: bool) -> Task:
        """Return the task for records like those of `source`, which need references only if `labelled`."""
        arguments, state = self.data_arguments, self.specification.state
        processor = self.loader.load_processor(self.task_classes[0].processor_class)
        if self.specification.prompt_kind is None and not self.task_classes[0].has_head and "chat" not in self.flags:
            arguments.chat = bool(processor.chat_template) and not self.loader.config.is_encoder_decoder
        if max_new_tokens := self.flags.get("max_new_tokens"):
            state = state | {"max_new_tokens": max_new_tokens}
        task_class, columns = self._select_task(source, arguments, labelled)
        return task_class(arguments, columns, self.loader.config, processor, labelled=labelled, state=state)

    def load_model(self, *tasks: Task) -> PeftModel:
        """Load the adapter for inference with each of `tasks`."""
        return self._prepare_model(self.loader.load_adapter(tasks[0] if tasks else None, self.compute), tasks)

    def load_untrained_model(self, task: Task, quantization_bits: int | None) -> PreTrainedModel | None:
        """Load the base model with the head that training began with, or return None if that is not known."""
        if self.specification.head_seed is None:
            return None
        self.loader.arguments.load_in_4bit = quantization_bits == 4
        self.loader.arguments.load_in_8bit = quantization_bits == 8
        set_seed(self.specification.head_seed)
        return self._prepare_model(self.loader.load_base(task, self.compute).requires_grad_(False), [task])

    def _prepare_model(self, model: nn.Module, tasks: Sequence[Task]) -> Any:
        model = model.to(self.compute.device).eval()
        with self.compute.autocast():
            for task in tasks if self.loader.arguments.shortcuts else ():
                frozen.enable_fast_paths(model, task)
        return model


def _has_input_columns(source: Source, task_classes: list[type[Task]], columns: Columns) -> bool:
    """Return whether `source` has all of `columns`, apart from optional ones and separate targets."""
    specs = {role: spec for task_class in task_classes for role, spec in task_class.roles.items()}
    required = {role: names for role, names in columns.items() if role in specs and not specs[role].optional}
    targets = {task_class.target for task_class in task_classes} if len(required) > 1 else set()
    return all(source.find_column(name) for role, names in required.items() if role not in targets for name in names)
