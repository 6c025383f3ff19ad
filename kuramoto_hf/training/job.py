"""A training job: the task, its preprocessed data, and the calls that load a model and create its trainer."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate.utils import gather_object, parse_flag_from_env, send_to_device
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, set_seed
from transformers.integrations import get_reporting_integration_callbacks

from kuramoto_hf.data.prompts import PromptFormat
from kuramoto_hf.data.source import Source
from kuramoto_hf.preprocessing.columns import select_task
from kuramoto_hf.preprocessing.pipeline import DatasetSplits, compute_checksum, prepare_evaluation, prepare_splits
from kuramoto_hf.preprocessing.scratch import create_scratch_directory
from kuramoto_hf.preprocessing.sources import open_data
from kuramoto_hf.preprocessing.specification import TaskSpecification
from kuramoto_hf.preprocessing.summary import format_data_summary, set_progress_bars
from kuramoto_hf.runtime import compilation, frozen, precision
from kuramoto_hf.runtime.model_loader import ModelLoader
from kuramoto_hf.tasks.base import Columns, Task
from kuramoto_hf.tasks.registry import TASKS
from kuramoto_hf.training.arguments import OPTIMIZER_FLAGS, FinetuneArguments
from kuramoto_hf.training.optimizer import LEARNING_RATES
from kuramoto_hf.training.trainer import TaskTrainer
from kuramoto_hf.tuner.calibration import calibrate_kuramoto
from linsys_hf._shared.console import convert_to_user_error
from linsys_hf._shared.errors import UserError

# bfloat16 and compilation are checked on this many validation examples, or on fewer that reach this many tokens.
PROBE_EXAMPLES, PROBE_TOKENS = 8, 256
DEMO_MAX_LENGTH = 256


@dataclass
class Job:
    arguments: FinetuneArguments
    loader: ModelLoader
    task: Task
    splits: DatasetSplits
    scratch_directory: Path
    checkpoint: Path | None = None
    """The checkpoint from which the run resumes."""
    has_model_defaults: bool = False
    """Whether the defaults that depend on the model are resolved. A resumed run has them recorded."""

    @property
    def compute(self) -> precision.ComputeSettings:
        return precision.ComputeSettings(self.arguments.training.device, self.arguments.training.mixed_precision)

    @property
    def total_example_count(self) -> float:
        """The number of examples that the run trains on, counting each epoch."""
        training = self.arguments.training
        by_epochs = len(self.splits.train) * training.num_train_epochs
        return training.max_steps * self.arguments.total_batch_size if training.max_steps > 0 else by_epochs

    def print_on_main_process(self, text: str) -> None:
        if self.arguments.training.process_index == 0:
            print(text, flush=True)

    def get_resume_invariants(self) -> dict[str, Any]:
        """Return the values that a resumed run must share with the original. The keys are stored in checkpoints."""
        arguments = self.arguments
        return {
            "model_name_or_path": Path(arguments.model.model_name_or_path).as_posix(),
            "train_checksum": compute_checksum(self.splits.train),
            "eval_samples": len(self.splits.validation),
            "eval_checksum": compute_checksum(self.splits.validation),
            "total_batch_size": arguments.total_batch_size,
            **{name: getattr(arguments.run, name) for name in ("muon", "head_learning_rate")},
            **{name: getattr(arguments.training, name) for name in ("data_seed", "learning_rate", *OPTIMIZER_FLAGS)},
        }

    def prepare_test_examples(self, files: list[str], group_by: str | None = None) -> datasets.Dataset:
        """Preprocess `files` for `evaluate_examples`, to evaluate a model that is not a saved adapter."""
        unset = "validation_file", "dataset_name", "dataset_config_name", "dataset_validation_split"
        changes: dict[str, Any] = dict.fromkeys(unset)
        arguments = replace(self.arguments.data, train_file=files, max_eval_samples=None, streaming=False, **changes)
        seed, directory = self.arguments.training.data_seed, self.scratch_directory
        sources, _ = open_data(arguments, seed, self.arguments.hub_token)
        return prepare_evaluation(self.task, sources, arguments, directory, seed=seed, group_by=group_by).validation

    def load_base(self) -> PreTrainedModel:
        """Load the base model, with the same initial head as `load_model`."""
        set_seed(self.arguments.training.seed)
        return self.loader.load_base(self.task, self.compute, self.arguments.blocks.modules_to_save or ())

    def load_model(self, **block_overrides: Any) -> PeftModel:
        """Load the model with its blocks. The first call also chooses the default learning rate and precision."""
        training, explicit = self.arguments.training, self.arguments.explicit
        block_settings = self.arguments.blocks.get_settings() | block_overrides
        if "couple_tokens" not in explicit:
            block_settings = self.loader.find_task_defaults(self.task, block_settings) | block_settings
        set_seed(training.seed)
        model = self.loader.load_trainable_model(self.task, self.compute, block_settings)
        if model.active_peft_config.coupling == "entity" and not self.loader.adapter_config:
            calibrate_kuramoto(model, self.splits.train, getattr(self.task.processor, "tokenizer", self.task.processor))
        if self.has_model_defaults:
            return model
        self.has_model_defaults = True
        if "learning_rate" not in explicit:
            learning_rate = LEARNING_RATES[model.active_peft_config.dynamics]
            training.learning_rate = self.arguments.defaults["learning_rate"] = learning_rate
        is_bfloat16_automatic = training.bf16 and precision.is_automatic(explicit)
        if is_bfloat16_automatic and not all(gather_object([self._supports_bfloat16(model)])):
            self.print_on_main_process(
                "bfloat16 changes this model's outputs, so it runs in float32; --bf16 forces it."
            )
            training.bf16, training.mixed_precision = False, "no"
            if model.dtype != torch.float32 or getattr(model, "is_quantized", False):
                del model
                gc.collect()
                return self.load_model(**block_overrides)
        return model

    def _supports_bfloat16(self, model: PeftModel) -> bool:
        training = self.arguments.training
        is_sharded = any(parse_flag_from_env(f"ACCELERATE_USE_{name}") for name in ("FSDP", "DEEPSPEED"))
        # These models cannot run in float32 on one device, so the dtype of their checkpoint is the only evidence.
        if is_sharded or training.fsdp or training.deepspeed or getattr(model, "is_quantized", False):
            return self.loader.config.dtype == torch.bfloat16
        model.to(training.device).eval()
        return precision.is_accurate_in_bfloat16(model, lambda: self._compute_probe_loss(model))

    def _compute_probe_loss(self, model: PeftModel) -> Tensor:
        """Return the mean loss of a few validation examples, run one at a time."""
        examples, losses, target_count, token_count = self.splits.validation, [], 0, 0
        for example in examples.select(range(len(examples) // 2, len(examples))[:PROBE_EXAMPLES]):
            batch = send_to_device(self.task.collate([example]), model.device)
            losses.append(self.task.compute_losses(model, batch).sum())
            target_count += int(self.task.count_targets(batch).sum())
            if (token_count := token_count + example["length"]) >= PROBE_TOKENS:
                break
        return torch.stack(losses).sum() / max(target_count, 1)

    def _store_specification(self) -> None:
        """Attach the specification to the processor, which every checkpoint and the final adapter include."""
        training = self.arguments.training
        specification = TaskSpecification.from_task(
            self.task,
            self.arguments.data,
            dtype=self.arguments.model.dtype,
            mixed_precision=training.mixed_precision,
            eval_batch_size=training.per_device_eval_batch_size,
            data_seed=training.data_seed,
            head_seed=None if self.loader.adapter_config else training.seed,
        )
        if self.checkpoint:  # The head was initialized from the state of the original run.
            original = self.loader.load_specification(self.task.processor_class)
            state = specification.state | {key: value for key, value in original.state.items() if value is not None}
            specification = replace(specification, state=state, head_seed=original.head_seed)
        specification.save_to(self.task.processor)

    def create_trainer(self, model: PeftModel, *, verbose: bool = True) -> TaskTrainer:
        """Return the trainer for `model`, which may have any PEFT method."""
        run, training, explicit = self.arguments.run, self.arguments.training, self.arguments.explicit
        if "head_learning_rate" in explicit and not self.task.has_head:
            raise UserError(f"--head_learning_rate is not supported with {self.task.name}, which trains no head.")
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in parameters if training.mixed_precision != "no" else ():
            parameter.data = parameter.data.float()  # A half-precision head would lose its small updates.
        if not run.base_dropout:
            frozen.disable_dropout(model)
        self._store_specification()
        trainer = TaskTrainer(model, self.arguments, self.task, self.splits)

        fast_paths = []
        # The fast paths run the model and its head outside the wrappers that gather sharded weights.
        if not trainer.is_sharded:
            with trainer.accelerator.autocast():
                self.task.check_model(model.eval())
                if self.arguments.model.shortcuts:
                    fast_paths = frozen.enable_fast_paths(model, self.task, training.world_size)
                fast_paths += ["compiled layers"] if self._compile_layers(model) else []
        elif explicit.get("muon"):
            raise UserError("--muon is not supported with a sharded model, because it needs whole matrices.")
        elif run.compile_layers == "yes":
            raise UserError("--compile_layers is not supported with a sharded model. Pass --torch_compile instead.")
        if verbose:
            dtype = f"{model.dtype}".removeprefix("torch.")
            dtype += "" if training.mixed_precision == "no" else f" with {training.mixed_precision} autocast"
            self.print_on_main_process(
                f"Training {sum(parameter.numel() for parameter in parameters):,} of {model.num_parameters():,} "
                f"parameters with {'Muon' if trainer.uses_muon else training.optim.value} at {training.learning_rate:g}"
                f", in {'; '.join([f'{dtype} on {training.world_size} x {training.device.type}', *fast_paths])}"
            )
        return trainer

    def _compile_layers(self, model: PeftModel) -> bool:
        """Compile the layers if that is requested or worthwhile, and return whether they are compiled."""
        mode, training = self.arguments.run.compile_layers, self.arguments.training
        token_count = self.total_example_count * self.splits.train.data["length"].to_numpy().mean()
        # Two operations per parameter and token in the forward pass, and two in the backward pass.
        flop = 4 * model.num_parameters() * token_count / training.world_size
        is_worthwhile = not training.torch_compile and compilation.should_compile(flop, training.device)
        if mode == "no" or (mode == "auto" and not is_worthwhile):
            return False
        try:
            compilation.compile_layers(model, lambda: self._compute_probe_loss(model), strict=mode == "yes")
        except compilation.CompilationError as error:
            if mode == "yes":
                raise UserError(f"--compile_layers yes: {error}") from error
            self.print_on_main_process(f"The layers are not compiled: {error}")
            return False
        return True


def _select_task(arguments: FinetuneArguments, config: Any, sources: Sequence[Source]) -> tuple[type[Task], Columns]:
    task_class, columns = select_task(TASKS, arguments.data, sources[0], config)
    for source in sources[1:] if task_class.name == "causal_lm" and "prompt" in columns else ():
        # A later file may be the first with a system prompt or a history, which makes all records conversations.
        other, _ = select_task(TASKS, arguments.data, source, config, saved_columns=columns)
        if other.target == task_class.target and other.priority > task_class.priority:
            task_class = other
    task_flags = {name for each in TASKS for name in each.supported_arguments}
    for name in sorted(task_flags - set(task_class.supported_arguments)):
        if arguments.explicit.get(name):
            raise UserError(f"--{name} is not supported with {task_class.name} on the columns {columns}.")
    return task_class, columns


def _create_task(arguments: FinetuneArguments, loader: ModelLoader, sources: Sequence[Source]) -> Task:
    data = arguments.data
    task_class, columns = _select_task(arguments, loader.config, sources)
    loader.check_task(task_class)
    loader.check_block_settings(task_class, arguments.blocks.get_settings())
    processor = loader.load_processor(task_class.processor_class)
    if "prompt" in columns and "prompt_template" not in arguments.explicit:
        data.prompt_template = (PromptFormat.from_tokenizer(processor) or PromptFormat("text")).template
    task = task_class(data, columns, loader.config, processor)
    if not (data.train_file or data.dataset_name or data.max_length):
        task.max_length = min(task.max_length, DEMO_MAX_LENGTH)
    return task


def _resolve_best_metric(arguments: FinetuneArguments, task: Task) -> None:
    training, names = arguments.training, ("loss", *task.metric_names)
    if (name := (training.metric_for_best_model or "loss").removeprefix("eval_")) not in names:
        raise UserError(f"--metric_for_best_model must be one of {', '.join(names)} for {task.name}, not {name}.")
    if name in task.lower_is_better and "greater_is_better" not in arguments.explicit:
        training.greater_is_better = False


@contextmanager
def open_job(arguments: FinetuneArguments, checkpoint: Path | None = None) -> Iterator[Job]:
    """Preprocess the data and run every check that needs no weights. The data is deleted when the context exits."""
    training, data = arguments.training, arguments.data
    with convert_to_user_error("--report_to", RuntimeError, ImportError):
        for callback_class in get_reporting_integration_callbacks(training.report_to):
            callback_class()
    with create_scratch_directory() as directory:
        with set_progress_bars(training.local_process_index == 0 and not training.disable_tqdm):
            loader = ModelLoader(arguments.model, arguments.hub_token, checkpoint)
            train, validation = open_data(data, training.data_seed, arguments.hub_token)
            task = _create_task(arguments, loader, train)
            budget = training.max_steps * arguments.total_batch_size if training.max_steps > 0 else None
            splits = prepare_splits(
                task, train, validation, data, directory, seed=training.data_seed, example_budget=budget
            )
        loader.check_labels(task)
        _resolve_best_metric(arguments, task)
        job = Job(arguments, loader, task, splits, directory, checkpoint, has_model_defaults=checkpoint is not None)
        job.print_on_main_process(format_data_summary(task, [*train, *validation], splits, verbose=data.dry_run))
        if training.n_gpu > 1:
            training._n_gpu = 1
            job.print_on_main_process("Using one GPU. To use all, run: accelerate launch -m kuramoto_hf.finetune")
        yield job
