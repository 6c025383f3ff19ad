"""Copying a tokenizer or processor: all of its files, and no other file from its directory or repo."""

import glob
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoProcessor

from kuramoto_hf.storage.config import AdapterConfig
from kuramoto_hf.storage.files import PROCESSOR_CONFIGS, PROCESSOR_FILES, CheckpointLocation, read_json, write_json
from linsys_hf._shared.errors import UserError

_CONFIG_FILES = [name for name in PROCESSOR_CONFIGS if name.endswith("config.json")]
_CLASS_KEYS = ("tokenizer_class", "processor_class", "image_processor_type", "feature_extractor_type")


def list_files(directory: Path) -> list[str]:
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def _fetch_files(name: str, patterns: Iterable[str], subfolder: str, **hub_options: Any) -> dict[str, Path]:
    """Return the files that match `patterns` in an absolute directory or a repo, by their path within `subfolder`."""
    root, patterns = Path(name), list(patterns)
    if not root.is_absolute():
        allow_patterns = [str(PurePosixPath(subfolder, pattern)) for pattern in patterns]
        root = Path(snapshot_download(name, allow_patterns=allow_patterns, **hub_options))
    paths = (path for pattern in patterns for path in (root / subfolder).glob(pattern))
    return {path.relative_to(root / subfolder).as_posix(): path for path in paths}


def _copy_processor(
    name: str, subfolder: str, destination: Path, *, trust_remote_code: bool = False, **hub_options: Any
) -> bool:
    """Copy the processor in `subfolder`, or else at the root, and return whether there is one."""
    if not (paths := _fetch_files(name, PROCESSOR_FILES, subfolder, **hub_options)):
        options = {"trust_remote_code": trust_remote_code, **hub_options}
        return bool(subfolder) and _copy_processor(name, "", destination, **options)
    if not trust_remote_code and any(read_json(paths[file]).get("auto_map") for file in _CONFIG_FILES if file in paths):
        raise UserError(
            f"The tokenizer or processor of {name} has custom code. Pass trust_remote_code=True to load it, or pass "
            "it as processing_class=."
        )
    # File names differ between classes, so the processor is saved again to list them. The original files are
    # copied, because some classes do not save their vocabulary exactly.
    processor = AutoProcessor.from_pretrained(
        name, subfolder=subfolder, trust_remote_code=trust_remote_code, **hub_options
    )
    with tempfile.TemporaryDirectory() as scratch_name:
        processor.save_pretrained(scratch := Path(scratch_name))
        paths |= _fetch_files(name, map(glob.escape, list_files(scratch)), subfolder, **hub_options)
        saved_configs = {file: read_json(scratch / file) for file in _CONFIG_FILES if (scratch / file).exists()}
    for file, path in paths.items():
        (destination / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination / file)
    # Older repos leave the class to their model_type, which the destination does not share.
    for file, saved in saved_configs.items():
        original = read_json(paths[file]) if file in paths else {}
        if classes := {key: saved[key] for key in _CLASS_KEYS if key in saved and key not in original}:
            write_json(destination / file, original | classes if original else saved)
    return True


def copy_saved_processor(location: CheckpointLocation | None, destination: Path, **options: Any) -> bool:
    """Copy the processor that was saved with an adapter or a model, and return whether there is one."""
    if location is None:
        return False
    name, subfolder = location.name if location.commit else str(location.root), location.options.get("subfolder", "")
    return _copy_processor(name, subfolder, destination, revision=location.commit, **options)


def copy_base_processor(config: AdapterConfig, destination: Path, **options: Any) -> bool:
    """Copy the processor of an adapter's base model at its recorded commit, and return whether there is one."""
    if config.base.new_tokens:
        raise UserError("The vocabulary was resized, so its tokenizer is required: pass processing_class=tokenizer.")
    name, subfolder = config.base_model_name_or_path or "", config.base.load_options.get("subfolder", "")
    is_available = bool(config.hub_name) or Path(name).is_absolute()
    return is_available and _copy_processor(name, subfolder, destination, revision=config.revision, **options)
