"""Resolving `--resume_from_checkpoint` to a Trainer checkpoint, and validating its files."""

import json
import re
import sys
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from linsys_hf._shared.errors import UserError

_TRAINER_STATE = "trainer_state.json"
# Without the optimizer, scheduler or RNG state, Trainer resumes silently and reaches different weights.
_REQUIRED_FILE_PATTERNS = {
    "weights": ("*.safetensors",),
    "optimizer.pt": ("optimizer*", "global_step*"),  # DeepSpeed stores the optimizer and scheduler in global_step*.
    "scheduler.pt": ("scheduler.pt", "global_step*"),
    "rng_state.pth": ("rng_state*.pth",),
}


def get_checkpoint_step(checkpoint: Path) -> int:
    return int(re.sub(r"\D", "", checkpoint.name) or 0)


def list_checkpoints(directory: Path) -> list[Path]:
    """List the `checkpoint-N` directories in ascending order of N."""
    checkpoints = [path for path in directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(checkpoints, key=get_checkpoint_step)


def is_resume_requested(resume_from_checkpoint: str | bool | None) -> bool:
    return bool(resume_from_checkpoint) and str(resume_from_checkpoint).lower() != "false"


def find_checkpoint(
    resume_from_checkpoint: str | bool | None, output_directory: Path, record_filename: str
) -> Path | None:
    """Return the validated checkpoint to resume from, or `None` to start a new run.

    Args:
        resume_from_checkpoint: A checkpoint, the directory of a run, or "last" or "true" for the last checkpoint in
            `output_directory` if it has one.
        record_filename: The run record that every checkpoint must contain.
    """
    if not is_resume_requested(resume_from_checkpoint):
        return None
    uses_output_directory = str(resume_from_checkpoint).lower() in ("last", "true")
    directory = output_directory if uses_output_directory else Path(str(resume_from_checkpoint)).expanduser()
    checkpoints = list_checkpoints(directory)
    # Trainer writes its state last, so the state of an interrupted save is missing or truncated.
    while checkpoints and not _is_readable(checkpoints[-1] / _TRAINER_STATE):
        if get_checkpoint_step(incomplete := checkpoints.pop()):
            print(f"Skipping {incomplete}, whose {_TRAINER_STATE} is missing or corrupt.", file=sys.stderr)
    if not checkpoints and uses_output_directory:
        return None
    if not checkpoints and not any((directory / name).exists() for name in (_TRAINER_STATE, record_filename)):
        available = ", ".join(map(str, list_checkpoints(output_directory)))
        hint = f" Available checkpoints: {available}." if available else ""
        raise UserError(f"{directory} contains no checkpoint to resume from.{hint}")
    checkpoint = checkpoints.pop() if checkpoints else directory
    if defect := _find_defect(checkpoint, record_filename):
        hint = f" To use the previous one, pass --resume_from_checkpoint {checkpoints[-1]}." if checkpoints else ""
        raise UserError(f"{checkpoint} is not a complete checkpoint: {defect}.{hint}")
    return checkpoint


def _find_defect(checkpoint: Path, record_filename: str) -> str | None:
    required = {name: (name,) for name in (record_filename, _TRAINER_STATE)} | _REQUIRED_FILE_PATTERNS
    for name, patterns in required.items():
        if not any(any(checkpoint.glob(pattern)) for pattern in patterns):
            return f"it has no {name}"
    return next((f"{path.name} is corrupt" for path in sorted(checkpoint.iterdir()) if not _is_readable(path)), None)


def _is_readable(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
        elif path.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile):
        return False
    return True
