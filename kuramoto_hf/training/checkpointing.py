"""The output directory of a run: its checkpoints, and kuramoto_run.json, which resuming needs."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from kuramoto_hf.storage.files import SAVED_FILES
from linsys_hf._shared.checkpoints import list_checkpoints
from linsys_hf._shared.errors import UserError

RECORD_NAME = "kuramoto_run.json"
FORMAT_VERSION = 3
OUTPUT_FILES = RECORD_NAME, "all_results.json", "trainer_state.json", *SAVED_FILES
STAGING_DIRECTORY = ".unfinished-checkpoint"
BACKUP_DIRECTORY = ".overwritten-checkpoints"
# Not restored on resume: a checkpoint must not enable remote code, uploads or overwriting, or choose output_dir.
NON_RESTORED_ARGUMENTS = (
    *("trust_remote_code", "push_to_hub", "overwrite_output_dir"),
    *("resume_from_checkpoint", "output_dir"),
)
# The keys of the resume invariants in formats 1 and 2. The others were flags, such as "--optim".
_VERSION_2_INVARIANTS = {
    "the model": "model_name_or_path",
    "the checksum of the training data": "train_checksum",
    "the number of held-out examples": "eval_samples",
    "the checksum of the held-out data": "eval_checksum",
    "the total batch size": "total_batch_size",
    "the data seed": "data_seed",
    "the learning rate": "learning_rate",
}


@dataclass
class RunRecord:
    flags: dict[str, Any]
    """The explicit flags."""
    defaults: dict[str, Any]
    """The values of the other flags, so that a later release's defaults do not change a resumed run."""
    invariants: dict[str, Any]
    """The values that must not change on resume."""
    initial_metrics: dict[str, float] = field(default_factory=dict)
    best_metrics: dict[str, float] = field(default_factory=dict)
    """Those of the best evaluation so far, with its "step"."""
    sample: list[str] | None = None
    """A validation prompt, and the text that the model generated for it before training."""
    totals: dict[str, float] = field(default_factory=lambda: {"steps": 0, "loss": 0.0, "seconds": 0.0})
    """Sums over the training steps so far."""

    def __post_init__(self) -> None:
        self.flags, self.defaults = (
            {name: value for name, value in values.items() if name not in NON_RESTORED_ARGUMENTS}
            for values in (self.flags, self.defaults)
        )

    def save(self, directory: Path) -> None:
        (directory / RECORD_NAME).write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, directory: Path) -> Self:
        path = directory / RECORD_NAME
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("version")) > FORMAT_VERSION:
                raise UserError(f"{path} has format version {version}. Upgrade kuramoto-hf to read it.")
            for migrate in (_migrate_version_1, _migrate_version_2)[version - 1 :]:
                stored = migrate(stored)
            return cls(**stored)
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{path} is corrupt: {error}") from error

    def check_invariants(self, current: dict[str, Any]) -> None:
        if unknown := sorted(self.invariants.keys() - current.keys()):
            raise UserError(f"Cannot resume: {RECORD_NAME} has the unknown invariant(s) {unknown}.")
        for name, value in self.invariants.items():
            if current[name] != value:
                raise UserError(
                    f"Cannot resume: {name} changed from {value} to {current[name]}. "
                    "To continue from these weights in a new run, pass the checkpoint as --model_name_or_path."
                )


def _migrate_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has only the explicit flags. The others had the defaults of release 0.2.0."""
    flags = stored["flags"]
    defaults = {"learning_rate": 6e-3, "optim": "adamw_torch_fused", "adam_beta1": 0.6, "adam_beta2": 0.999}
    defaults |= {"weight_decay": 0.0, "max_grad_norm": 1.0, "lr_scheduler_type": "linear", "warmup_steps": 0.05}
    defaults |= {"muon": False, "head_learning_rate": None, "ramp_steps": 0, "keep_best": False}
    defaults |= {"logging_steps": 10, "per_device_train_batch_size": 8}
    if not flags.keys() & {"train_file", "dataset_name"}:
        defaults |= {"max_steps": 32, "per_device_train_batch_size": 4, "logging_steps": 4}
    if flags.get("streaming"):
        defaults |= {"streaming_megabytes": 0}
    optimizer_flags = "optim", "muon", "head_learning_rate", "adam_beta1", "adam_beta2", "weight_decay"
    invariants = stored["fixed"] | {"eval_samples": stored["before"]["eval_samples"]}
    invariants |= {name: (defaults | flags)[name] for name in optimizer_flags}
    return stored | {"defaults": defaults, "fixed": invariants}


def _migrate_version_2(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 2 has other field names, and English phrases as the keys of its invariants."""
    field_names = {"fixed": "invariants", "before": "initial_metrics", "best": "best_metrics"}
    migrated = {field_names.get(name, name): value for name, value in stored.items()}
    migrated["invariants"] = {
        _VERSION_2_INVARIANTS.get(key, key.removeprefix("--")): value for key, value in stored["fixed"].items()
    }
    migrated["defaults"] = {"curriculum": False} | stored["defaults"]
    return migrated


def list_run_outputs(output_directory: Path) -> list[Path]:
    """Return the checkpoints and the adapter files of an earlier run."""
    if any(any(output_directory.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin")):
        raise UserError(f"--output_dir {output_directory} contains a whole model. Use another directory.")
    files = [path for pattern in OUTPUT_FILES for path in output_directory.glob(pattern)]
    return [*list_checkpoints(output_directory), *files]


def delete_checkpoints(*checkpoints: Path) -> None:
    """Each directory is renamed first, so that a kill cannot leave a partial checkpoint under a valid name."""
    for checkpoint in filter(Path.exists, checkpoints):
        trash = checkpoint.with_name(".discarded-checkpoint")
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(trash))


@dataclass
class SupersededCheckpoints:
    """The checkpoints in `output_directory` that a run replaces, or that follow the one from which it resumes.

    They stay in place until the run writes a checkpoint. If it `overwrites` an earlier run, they then move to
    BACKUP_DIRECTORY, and return if it does not improve.
    """

    output_directory: Path
    paths: list[Path] = field(default_factory=list)
    overwrites: bool = False

    def remove(self) -> None:
        backup = self.output_directory / BACKUP_DIRECTORY
        if self.overwrites and not backup.exists():
            backup.mkdir()
            for path in filter(Path.exists, self.paths):
                path.rename(backup / path.name)
        delete_checkpoints(*self.paths)
        self.paths = []

    def restore(self) -> bool:
        """Replace this run's checkpoints with those of the overwritten run. Return whether there was such a run."""
        if not (backup := self.output_directory / BACKUP_DIRECTORY).exists():
            return self.overwrites
        delete_checkpoints(*list_checkpoints(self.output_directory))
        for path in list_checkpoints(backup):
            path.rename(self.output_directory / path.name)
        backup.rmdir()
        return True

    def delete(self) -> None:
        delete_checkpoints(*self.paths, self.output_directory / BACKUP_DIRECTORY)
