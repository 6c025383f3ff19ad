"""The run record that each checkpoint stores, and the checks that protect the output directory."""

import json
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from linsys_hf._shared.atomic_write import list_directory
from linsys_hf._shared.checkpoints import find_checkpoint, get_checkpoint_step, is_resume_requested, list_checkpoints
from linsys_hf._shared.errors import UserError
from linsys_hf.training.recipe import Recipe

FORMAT_VERSION = 1
RECORD_FILENAME = "linsys_run.json"
INITIAL_CHECKPOINT = "checkpoint-0"

_RECORDED_ARGUMENTS = ["seed", "max_steps", "warmup_steps", "lr_scheduler_type", "max_grad_norm", "bf16", "fp16"]
_RECORDED_ARGUMENTS += ["optim", "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"]
# A resumed run may change its length or its hardware. Any other change would make it a different run.
_CHANGEABLE_FIELDS = {"max_steps", "cooldown_share", "micro_batch_size", "provenance", "bf16", "fp16"}


def build_run_record(recipe: Recipe, args: TrainingArguments) -> dict[str, Any]:
    arguments = {name: getattr(args, name) for name in _RECORDED_ARGUMENTS}
    return {"format_version": FORMAT_VERSION, **vars(recipe), **arguments}


def resolve_checkpoint(recipe: Recipe, args: TrainingArguments) -> str | None:
    """Return the checkpoint to resume from, or `None` for a new run. Raise if the run would overwrite other work."""
    output_directory, resume = Path(args.output_dir), args.resume_from_checkpoint
    has_files = bool(list_directory(output_directory))
    if checkpoint := find_checkpoint(resume, output_directory, RECORD_FILENAME):
        if has_files and checkpoint.resolve().parent != output_directory.resolve():
            raise UserError(f"{output_directory} is not empty and does not contain {checkpoint}. Use a new directory.")
        changes = _find_changes(checkpoint, build_run_record(recipe, args))
        if forbidden := [text for name, text in changes.items() if name not in _CHANGEABLE_FIELDS]:
            raise UserError(f"{checkpoint} was trained with {', '.join(forbidden)}. Use those values to resume.")
        is_explicit = Path(str(resume)).expanduser().resolve() == checkpoint.resolve()
        last_step = max(map(get_checkpoint_step, list_checkpoints(output_directory)), default=0)
        if changes and is_explicit and last_step > get_checkpoint_step(checkpoint):
            raise UserError(
                f"{output_directory} has later checkpoints, trained with {', '.join(changes.values())}, which this run "
                "would overwrite. Use a new --output_dir."
            )
        return str(checkpoint)
    if has_files and not is_resume_requested(resume):
        raise UserError(f"{output_directory} is not empty. Pass --resume_from_checkpoint true, or use a new directory.")
    # A run that stopped during its first save starts again, so that one command works for every restart of a job.
    initial = output_directory / INITIAL_CHECKPOINT
    has_started = initial.is_dir() and ((initial / RECORD_FILENAME).exists() or not list_directory(initial))
    if has_files and ((output_directory / RECORD_FILENAME).exists() or not has_started):
        raise UserError(f"{output_directory} is not empty and has no checkpoint to resume from. Use a new directory.")
    return None


def _find_changes(checkpoint: Path, current: dict[str, Any]) -> dict[str, str]:
    """Describe each field of the checkpoint's record that differs from `current`."""
    # A field that was added after the record was written had its default value.
    saved = vars(Recipe()) | json.loads((checkpoint / RECORD_FILENAME).read_text())
    if (version := saved.pop("format_version")) > FORMAT_VERSION:
        raise UserError(
            f"{checkpoint} has format {version}; this version reads up to {FORMAT_VERSION}. Upgrade kuramoto-hf."
        )
    if unknown := sorted(saved.keys() - current.keys()):
        raise UserError(f"{checkpoint / RECORD_FILENAME} has unknown fields: {', '.join(unknown)}.")
    return {name: f"--{name} {value} (now {current[name]})" for name, value in saved.items() if current[name] != value}
