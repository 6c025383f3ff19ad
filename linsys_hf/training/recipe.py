"""The arguments of a training run, and the presets that set their defaults."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import TrainingArguments

from linsys_hf._shared.console import convert_to_user_error
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser, declare_flag
from linsys_hf._shared.hardware import has_compiler, has_fast_bfloat16
from linsys_hf.modeling.compilation import should_compile
from linsys_hf.modeling.looped import LoopedTransformerConfig


@dataclass
class Recipe:
    """The arguments that `TrainingArguments` lacks. The defaults are those of the published run."""

    num_unknowns: int = declare_flag(8, "Size of the systems.")
    modulus: int = declare_flag(3, "The prime p of GF(p).")
    hidden_size: int = declare_flag(256, "Width of the model.")
    num_attention_heads: int = declare_flag(8, "Attention heads.")
    intermediate_size: int | None = declare_flag(None, "Width of the MLP; by default the model's.")
    num_loops: int = declare_flag(16, "Loops at evaluation, and the saved model's default.")
    grad_loops: int = declare_flag(8, "Gradients flow through this many of the last loops.")
    step_size: float = declare_flag(1.0, "Fraction of the block's update that a loop applies.")
    init_std: float = declare_flag(0.1, "Standard deviation of the answer slots' initial state.")
    provenance: str | None = declare_flag(None, "A short description for the model card and plots.")
    init: Literal["published", "fan_in"] = declare_flag("published", "Narrow models need the larger fan_in.")
    batch_size: int = declare_flag(1024, "Systems in one update, over all processes.")
    mean_loops: float | None = declare_flag(None, "Mean loop count of a training step; by default num_loops.")
    loop_sigma: float = declare_flag(0.3, "Standard deviation of the log of the loop count's Poisson rate.")
    cooldown_share: float = declare_flag(0.05, "Final fraction of steps, with a 1 - sqrt learning rate decay.")
    muon: bool = declare_flag(False, "Train the block's matrices with Muon, scaled to AdamW's update size.")
    curriculum_steps: int = declare_flag(0, "Steps over which a bias toward coefficients 0 and 1 decays.")
    elimination_weight: float = declare_flag(1.0, "Relative sampling weight of systems that need elimination.")
    hint_weight: float = declare_flag(0.0, "Weight of an auxiliary loss on the terms of Cramer's rule.")
    convergence_weight: float = declare_flag(0.0, "Weight of a loss on the last loop's update, after the curriculum.")
    eval_systems: int = declare_flag(2048, "Test systems in each evaluation.")
    micro_batch_size: int | None = declare_flag(None, "Systems per forward pass; chosen for the device by default.")

    def __post_init__(self) -> None:
        minima = {"batch_size": 1, "mean_loops": 1, "elimination_weight": 1, "eval_systems": 1, "micro_batch_size": 1}
        minima |= dict.fromkeys(
            ("loop_sigma", "cooldown_share", "curriculum_steps", "hint_weight", "convergence_weight"), 0
        )
        for name, minimum in minima.items():
            if (value := getattr(self, name)) is not None and not minimum <= value < math.inf:
                raise UserError(f"--{name} must be at least {minimum}, got {value}.")
        if self.cooldown_share > 1:
            raise UserError(f"--cooldown_share must be at most 1, got {self.cooldown_share}.")
        self.build_model_config()

    def build_model_config(self) -> LoopedTransformerConfig:
        config_fields = {field.name for field in dataclasses.fields(LoopedTransformerConfig)}
        return LoopedTransformerConfig(**{name: value for name, value in vars(self).items() if name in config_fields})


_PUBLISHED: dict[str, Any] = {
    "max_steps": 300_000,
    "learning_rate": 2e-4,
    "adam_beta1": 0.9,
    "adam_beta2": 0.99,
    "weight_decay": 1e-3,
    "warmup_steps": 2000,
    "lr_scheduler_type": "warmup_stable_decay",
    "max_grad_norm": 0.0,
    "bf16": True,
    "eval_strategy": "steps",
    "eval_steps": 2000,
    "save_steps": 2000,
    "logging_steps": 100,
    "metric_for_best_model": "accuracy",
    "ddp_find_unused_parameters": False,
    "logging_nan_inf_filter": False,
}
_SMALL: dict[str, Any] = {
    "num_unknowns": 3,
    "hidden_size": 64,
    "intermediate_size": 192,
    "grad_loops": 3,
    "init": "fan_in",
    "batch_size": 64,
    "mean_loops": 6.0,
    "cooldown_share": 0.5,
    "muon": True,
    "curriculum_steps": 12_000,
    "elimination_weight": 2.5,
    "hint_weight": 1.0,
    "convergence_weight": 0.3,
    "max_steps": 50_000,
    "learning_rate": 3e-3,
    "weight_decay": 0.02,
    "warmup_steps": 50,
    "bf16": False,
}
PRESETS = {"published": _PUBLISHED, "small": _PUBLISHED | _SMALL}

# Trainer's flags that would be ignored here, with their alternatives.
_UNSUPPORTED_FLAGS = {
    "num_train_epochs": "the stream of systems is infinite, so use --max_steps",
    "push_to_hub": "upload the finished model with `linsys convert DIR --push_to_hub REPO`",
    "auto_find_batch_size": "use --micro_batch_size",
    "ignore_data_skip": "resuming skips no data",
    "data_seed": "use --seed",
    **dict.fromkeys(("label_smoothing_factor", "neftune_noise_alpha"), "this recipe has no such option"),
    **dict.fromkeys(("deepspeed", "fsdp"), "the model is too small to shard"),
}


def parse_arguments(argv: Sequence[str], prog: str = "linsys train") -> tuple[Recipe, TrainingArguments]:
    """Parse a preset, overridden by any flags of `Recipe` and `TrainingArguments`."""
    description = "Train a looped transformer. The preset overrides the defaults that are shown."
    parser = FlagParser(prog, description, (Recipe, TrainingArguments))
    parser.add_argument("--preset", choices=PRESETS, default="published", help="Sets the defaults of the other flags.")
    return build_arguments(**parser.parse_explicit_arguments(argv))


def build_arguments(preset: str = "published", **overrides: Any) -> tuple[Recipe, TrainingArguments]:
    if preset not in PRESETS:
        raise UserError(f"preset must be one of {', '.join(PRESETS)}, got {preset!r}.")
    if not overrides.get("output_dir"):
        raise UserError("--output_dir is required, for the model and its checkpoints.")
    for name, remedy in _UNSUPPORTED_FLAGS.items():
        if overrides.get(name):
            raise UserError(f"--{name} is not supported: {remedy}.")
    if overrides.get("do_train") is False or overrides.get("do_eval") is False or overrides.get("do_predict"):
        raise UserError("This command always trains and evaluates. See `linsys eval` and `linsys solve`.")
    values = PRESETS[preset] | overrides
    if values["max_steps"] < 1:
        raise UserError(f"--max_steps must be at least 1, got {values['max_steps']}.")
    values["use_cpu"] = values.get("use_cpu") or not torch.accelerator.is_available()
    if "bf16" not in overrides and values["bf16"] and (values.get("fp16") or not has_fast_bfloat16(values["use_cpu"])):
        values["bf16"] = False
        if not values.get("fp16"):
            print("This device has no bf16 arithmetic, so training runs in fp32. Pass --bf16 to emulate it.")

    recipe = Recipe(
        **{field.name: values.pop(field.name) for field in dataclasses.fields(Recipe) if field.name in values}
    )
    if values["lr_scheduler_type"] == "warmup_stable_decay":
        cooldown = {"num_decay_steps": round(recipe.cooldown_share * values["max_steps"]), "decay_type": "1-sqrt"}
        values.setdefault("lr_scheduler_kwargs", cooldown)
    if recipe.muon and "optim" in overrides:
        raise UserError("--optim cannot be combined with Muon. Pass --muon false.")
    accumulation = values.pop("gradient_accumulation_steps", 1)
    with convert_to_user_error("Invalid training arguments"):
        arguments = TrainingArguments(**values)
    if not 0 <= arguments.seed < 2**32:
        raise UserError(f"--seed must be from 0 to {2**32 - 1}, got {arguments.seed}.")
    if not all(value >= 0 for value in (arguments.learning_rate, arguments.weight_decay, arguments.adam_epsilon)):
        raise UserError("--learning_rate, --weight_decay and --adam_epsilon must not be negative.")
    if not (0 <= arguments.adam_beta1 < 1 and 0 <= arguments.adam_beta2 < 1):
        raise UserError("--adam_beta1 and --adam_beta2 must be at least 0 and less than 1.")
    recipe = _resolve_batch_flags(recipe, arguments, accumulation, overrides)
    arguments.per_device_train_batch_size = math.ceil(recipe.batch_size / arguments.world_size)
    if "torch_compile" not in overrides:
        token_count = recipe.num_unknowns * (recipe.num_unknowns + 4) + 1
        element_count = arguments.per_device_train_batch_size * token_count * recipe.hidden_size
        loops_per_step = (recipe.mean_loops or recipe.num_loops) + 2 * recipe.grad_loops  # Backward costs double.
        arguments.torch_compile |= should_compile(arguments.device, element_count, arguments.max_steps * loops_per_step)
    elif arguments.torch_compile_backend == "inductor" and not has_compiler(arguments.device):
        raise UserError(f"--torch_compile requires a compiler for {arguments.device}, and none was found.")
    return recipe, arguments


def _resolve_batch_flags(
    recipe: Recipe, arguments: TrainingArguments, accumulation: int, overrides: dict[str, Any]
) -> Recipe:
    """Trainer's per-device flags only set the total batch size. The split into micro-batches changes no update."""
    if "per_device_train_batch_size" in overrides:
        total = arguments.per_device_train_batch_size * accumulation * arguments.world_size
        if overrides.get("batch_size", total) != total:
            raise UserError(f"--batch_size {recipe.batch_size} contradicts the per-device flags, which give {total}.")
        recipe = dataclasses.replace(recipe, batch_size=total)
    elif accumulation != 1:
        raise UserError("--batch_size is the size of one update. To save memory, use --micro_batch_size.")
    if recipe.batch_size < arguments.world_size:
        raise UserError(f"--batch_size {recipe.batch_size} cannot be split across {arguments.world_size} processes.")
    return recipe
