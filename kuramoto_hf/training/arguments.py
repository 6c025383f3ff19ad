"""The arguments of a training run: their flags, defaults and validation."""

import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from transformers import TrainingArguments

from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.runtime.arguments import DEFAULT_OUTPUT_DIRECTORY, ModelArguments
from kuramoto_hf.runtime.precision import resolve_autocast_flags
from kuramoto_hf.training.block_arguments import BlockArguments
from kuramoto_hf.training.optimizer import HEAD_LEARNING_RATE, LEARNING_RATES
from linsys_hf._shared.console import convert_to_user_error
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser, build_dataclass, declare_flag

# The defaults that differ from those of TrainingArguments.
DEFAULTS: dict[str, Any] = {
    "output_dir": DEFAULT_OUTPUT_DIRECTORY,
    "learning_rate": LEARNING_RATES["free"],
    "warmup_steps": 0.05,
    "adam_beta1": 0.6,  # With 0.9, both blocks and LoRA end at a higher loss.
    "logging_steps": 10,
    "save_total_limit": 2,
}
# Without data, the run is a demo that takes a few minutes on two CPU cores.
DEMO_DEFAULTS = {"max_steps": 32, "per_device_train_batch_size": 4, "logging_steps": 4}
# Loading an optimizer's state restores these, regardless of the flags.
OPTIMIZER_FLAGS = "optim", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"
# The TrainingArguments whose defaults affect the trained weights, and are therefore recorded for resuming.
_RECORDED_FLAGS = (
    *("lr_scheduler_type", "max_grad_norm", "num_train_epochs", "max_steps", "seed", "train_sampling_strategy"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", *OPTIMIZER_FLAGS, *DEFAULTS),
)

_EVALUATION_REASON = "each task computes its own metrics from its own outputs"
_COLUMNS_REASON = "the task selects its own columns; see --label_column"
_UPLOAD_REASON = "only the final adapter is uploaded, never a checkpoint"
_CAST_REASON = "it would cast the blocks' weights; pass --dtype instead"
# The TrainingArguments that support only one value: that value, and the reason.
_FIXED_FLAGS: dict[str, tuple[Any, str]] = {
    "do_train": (True, "to evaluate an adapter without training, use `kuramoto evaluate`"),
    "do_eval": (True, "validation decides whether a run has improved; --max_eval_samples shortens it"),
    "do_predict": (False, "use `kuramoto predict` on the saved adapter"),
    "hub_strategy": ("end", _UPLOAD_REASON),
    "hub_always_push": (False, _UPLOAD_REASON),
    "bf16_full_eval": (False, _CAST_REASON),
    "fp16_full_eval": (False, _CAST_REASON),
    "enable_jit_checkpoint": (True, "SIGTERM always saves a checkpoint"),
    "use_cache": (False, "training never uses the cache, and the saved model keeps its own setting"),
    "prediction_loss_only": (False, _EVALUATION_REASON),
    "batch_eval_metrics": (False, _EVALUATION_REASON),
    "eval_do_concat_batches": (True, _EVALUATION_REASON),
    "eval_use_gather_object": (False, _EVALUATION_REASON),
    "include_for_metrics": ([], _EVALUATION_REASON),
    "remove_unused_columns": (False, _COLUMNS_REASON),
    "label_names": (["labels"], _COLUMNS_REASON),
    "length_column_name": ("length", _COLUMNS_REASON),
}
# The flags that have an effect only with one of some others.
_FLAG_DEPENDENCIES = {
    **dict.fromkeys(("hub_model_id", "hub_private_repo", "hub_revision"), ("push_to_hub",)),
    **dict.fromkeys(
        ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"),
        ("gradient_checkpointing", "activation_checkpointing"),
    ),
    **dict.fromkeys(("optim_args", "optim_target_modules"), ("optim",)),
    "eval_delay": ("eval_strategy", "eval_steps"),
    "fsdp_config": ("fsdp",),
}


@dataclass
class RunArguments:
    """The training flags that TrainingArguments lacks."""

    _argument_group_name = "training"

    base_dropout: bool = declare_flag(False, "Keep the frozen base model's dropout on during training.")
    compile_layers: Literal["auto", "yes", "no"] = declare_flag(
        "auto", "Compile each layer with its blocks; auto does so when the run is long enough to benefit."
    )
    muon: bool = declare_flag(True, "Train the blocks' projections with Muon; off with --optim or a sharded model.")
    head_learning_rate: float | None = declare_flag(HEAD_LEARNING_RATE, "The learning rate of a task head.")
    ramp_steps: int = declare_flag(
        8, "The minimum number of warmup steps; 0 with --warmup_steps or --lr_scheduler_type."
    )
    curriculum: bool = declare_flag(False, "Begin with the shortest examples; on with --couple_tokens.")
    keep_best: bool = declare_flag(True, "Save the weights with the best validation metric instead of the last ones.")
    overwrite_output_dir: bool = declare_flag(False, "Replace the adapter in --output_dir if this run succeeds.")

    def __post_init__(self) -> None:
        if self.ramp_steps < 0:
            raise UserError(f"--ramp_steps must be at least 0, not {self.ramp_steps}.")


@dataclass
class FinetuneArguments:
    model: ModelArguments
    blocks: BlockArguments
    data: DataArguments
    run: RunArguments
    training: TrainingArguments
    explicit: dict[str, Any]
    """The flags that the user set, without the hub token."""
    defaults: dict[str, Any]
    """The values of the unset flags that affect the trained weights."""
    hub_token: str | None

    @property
    def total_batch_size(self) -> int:
        training = self.training
        return training.per_device_train_batch_size * training.gradient_accumulation_steps * training.world_size


def create_training_parser(prog: str, description: str = "", extra_types: Sequence[type] = ()) -> FlagParser:
    dataclass_types = [*extra_types, ModelArguments, BlockArguments, DataArguments, RunArguments, TrainingArguments]
    parser = FlagParser(prog, description, dataclass_types)
    parser.set_defaults(**DEFAULTS)
    actions = parser.actions_by_flag
    actions["--report_to"].nargs = "+"
    actions["--frustrated"].nargs, actions["--frustrated"].const = "?", True
    resume = actions["--resume_from_checkpoint"]
    resume.nargs, resume.const = "?", "last"
    resume.help = "A checkpoint directory; without a value, the last checkpoint in --output_dir."
    return parser


def check_unsupported_arguments(flags: dict[str, Any]) -> None:
    """Raise for an explicit flag that would have no effect."""
    for name, (value, reason) in _FIXED_FLAGS.items():
        if flags.get(name, value) != value:
            raise UserError(f"--{name} {flags[name]} is not supported: {reason}.")
    # A resumed run also has its recorded flags.
    for name, dependencies in () if "resume_from_checkpoint" in flags else _FLAG_DEPENDENCIES.items():
        if name in flags and not flags.keys() & dependencies:
            raise UserError(f"--{name} requires --{dependencies[0]}.")
    for event in "eval", "save", "logging":
        if f"{event}_steps" in flags and (strategy := flags.get(f"{event}_strategy", "steps")) != "steps":
            raise UserError(f"--{event}_steps is not supported with --{event}_strategy {strategy}.")
    if flags.get("warmup_steps") and flags.get("lr_scheduler_type") in ("constant", "reduce_lr_on_plateau"):
        raise UserError(f"--warmup_steps is not supported with --lr_scheduler_type {flags['lr_scheduler_type']}.")
    if flags.get("compile_layers") == "yes" and flags.get("torch_compile"):
        raise UserError("Pass --compile_layers yes or --torch_compile, not both.")
    for name, other in ("muon", "optim"), ("keep_best", "load_best_model_at_end"):
        if flags.get(name) and other in flags:
            raise UserError(f"Pass --{name} or --{other}, not both.")


def _check_values(values: dict[str, Any]) -> None:
    sizes = "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"
    for name in (*sizes, "learning_rate", "head_learning_rate", "num_train_epochs"):
        if values.get(name) is not None and not 0 < values[name] < math.inf:
            raise UserError(f"--{name} must be a positive number, not {values[name]}.")
    if values.get("max_steps") == 0:
        raise UserError("--max_steps must be positive, or -1 to train for --num_train_epochs.")


def _get_implied_defaults(explicit: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that depend on other flags or on the machine."""
    return (
        {"disable_tqdm": not sys.stderr.isatty(), "dataloader_pin_memory": torch.cuda.is_available()}
        | ({} if explicit.keys() & {"train_file", "dataset_name"} else DEMO_DEFAULTS)
        | ({"ramp_steps": 0} if explicit.keys() & {"warmup_steps", "lr_scheduler_type"} else {})
        | ({"curriculum": True} if explicit.get("couple_tokens") and explicit.get("coupling") != "match" else {})
        | ({"muon": False} if "optim" in explicit else {})
        | ({"keep_best": False} if "load_best_model_at_end" in explicit else {})
        | ({"eval_strategy": "steps"} if "eval_steps" in explicit else {})
    )


def build_arguments(flags: dict[str, Any], recorded_defaults: dict[str, Any] | None = None) -> FinetuneArguments:
    """Complete the explicit `flags`. The `recorded_defaults` of a resumed run override the current defaults."""
    explicit, recorded_defaults = dict(flags), recorded_defaults or {}
    # Trainer pickles its arguments into every checkpoint, so the token must not be among them.
    hub_token = explicit.pop("hub_token", None)
    values: dict[str, Any] = DEFAULTS | _get_implied_defaults(explicit) | recorded_defaults | explicit
    if "num_train_epochs" in explicit and "max_steps" not in explicit:
        values.pop("max_steps", None)
    _check_values(values)
    values.setdefault("data_seed", values.get("seed", TrainingArguments.seed))
    # A batch that fits in memory for training also fits for evaluation.
    batch_sizes = values.get("per_device_train_batch_size", 1), TrainingArguments.per_device_eval_batch_size
    values.setdefault("per_device_eval_batch_size", max(batch_sizes))
    # accelerate joins CPU processes into a group only if use_cpu is set.
    values["use_cpu"] = values.get("use_cpu") or not torch.accelerator.is_available()
    values |= resolve_autocast_flags(values, values["use_cpu"])
    # The collators need every column, and the program uploads the final adapter itself.
    values |= {"remove_unused_columns": False, "push_to_hub": False, "enable_jit_checkpoint": False}
    model, blocks, data, run = (
        build_dataclass(each, values) for each in (ModelArguments, BlockArguments, DataArguments, RunArguments)
    )
    with convert_to_user_error("Invalid training arguments", ImportError):
        training = build_dataclass(TrainingArguments, values)
    effective = asdict(model) | asdict(run) | asdict(data) | {name: getattr(training, name) for name in _RECORDED_FLAGS}
    defaults = recorded_defaults | {name: value for name, value in effective.items() if name not in explicit}
    return FinetuneArguments(model, blocks, data, run, training, explicit, defaults, hub_token)


def parse_finetune_arguments(argv: Sequence[str]) -> FinetuneArguments:
    """Parse the flags of `kuramoto finetune`, for a script that calls `open_job`."""
    flags = create_training_parser("kuramoto finetune").parse_explicit_arguments(argv)
    check_unsupported_arguments(flags)
    return build_arguments(flags)
