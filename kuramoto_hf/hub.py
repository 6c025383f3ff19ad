"""Uploading an adapter or an export. Only its own files are staged, never data, pickles or training checkpoints."""

import glob
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import nn

from kuramoto_hf.storage import files
from kuramoto_hf.storage.card import CardDetails, render_adapter_card
from kuramoto_hf.storage.checkpoint import read_checkpoint
from kuramoto_hf.storage.export_files import EXPORT_FILES, list_model_files, read_export_config, render_export_card
from kuramoto_hf.storage.processors import copy_base_processor, copy_saved_processor, list_files
from kuramoto_hf.storage.saving import build_checkpoint, write_adapter, write_loader_files
from kuramoto_hf.storage.state import get_adapter_configs, get_state
from linsys_hf._shared.cards import CARD_FILENAME
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.hub import Repo, prepare_repo


@dataclass
class _PushOptions:
    repo_id: str
    private: bool | None = None
    token: str | bool | None = None
    revision: str | None = None
    create_pr: bool = False
    commit_message: str | None = None
    commit_description: str | None = None
    tags: list[str] | None = None
    base_model: str | None = None
    trust_remote_code: bool = False

    @property
    def processor_options(self) -> dict[str, Any]:
        return {"token": self.token, "trust_remote_code": self.trust_remote_code}

    def prepare_repo(self, model_type: str) -> Repo:
        options = {name: getattr(self, name) for name in ("private", "token", "revision", "create_pr")}
        return prepare_repo(self.repo_id, model_type, **options)


def prepare_adapter_repo(repo_id: str, **options: Any) -> Repo:
    """Raise unless an adapter can be pushed to `repo_id`. The options are those of `prepare_repo`."""
    return prepare_repo(repo_id, files.MODEL_TYPE, **options)


def _has_independent_processor(repo: Repo, base_name: str | None) -> bool:
    """Return whether the repo has a processor that no earlier adapter brought, such as one pushed separately."""
    previous = repo.read_config()
    has_same_base = base_name is not None and previous.get("base_model_name_or_path") == base_name
    is_independent = not previous or (previous.get("own_processor") is False and has_same_base)
    return is_independent and not repo.files.isdisjoint(files.PROCESSOR_CONFIGS)


def _stage_adapter(directory: Path, staging_directory: Path, options: _PushOptions) -> tuple[Repo, list[str]]:
    """Add the adapter in `directory` to its staged processor. Return the repo, and the patterns of files to replace."""
    checkpoint = read_checkpoint(directory)
    checkpoint.check_digest()
    repo = options.prepare_repo(files.MODEL_TYPE)
    config = replace(checkpoint.config, base_model_name_or_path=options.base_model or checkpoint.config.hub_name)
    managed_patterns = [*files.ADAPTER_FILES, f"{files.HUB_SUBFOLDER}/*"]
    processor_files = repo.read_config().get("processor_files", [])
    has_own_processor = bool(list_files(staging_directory))
    if has_own_processor or not _has_independent_processor(repo, config.hub_name):
        managed_patterns += [*files.PROCESSOR_FILES, *map(glob.escape, processor_files)]
        # `pipeline` looks for the processor in the adapter's repo.
        if not has_own_processor:
            copy_base_processor(checkpoint.config, staging_directory, **options.processor_options)
        processor_files = list_files(staging_directory)

    adapter_directory = staging_directory / files.HUB_SUBFOLDER
    replace(checkpoint, config=config).write(adapter_directory)
    for name in config.other_adapters:
        source, destination = checkpoint.directory / name, adapter_directory / name
        content = files.read_json(source / files.ADAPTER_CONFIG_NAME) | {"base_model_name_or_path": config.hub_name}
        files.write_json(destination / files.ADAPTER_CONFIG_NAME, content)
        shutil.copyfile(source / files.ADAPTER_WEIGHTS_NAME, destination / files.ADAPTER_WEIGHTS_NAME)
    config_path = directory / files.MODEL_CONFIG_NAME
    details = files.read_json(config_path).get("card", {}) if config_path.exists() else {}
    write_loader_files(
        staging_directory, config, own_processor=has_own_processor, processor_files=processor_files, card=details
    )
    card = render_adapter_card(config, CardDetails(**details), repo.repo_id, options.tags)
    (staging_directory / CARD_FILENAME).write_text(card, "utf-8")
    return repo, managed_patterns


def _stage_export(directory: Path, staging_directory: Path, options: _PushOptions) -> tuple[Repo, list[str]]:
    """Add the export in `directory` to its staged processor. Return the repo, and the patterns of files to replace."""
    config, paths = files.read_json(directory / files.MODEL_CONFIG_NAME), list_model_files(directory)
    config["kuramoto"]["base_model"] = options.base_model or config["kuramoto"]["base_model"]
    config["kuramoto"]["processor_files"] = list_files(staging_directory)
    repo = options.prepare_repo(config["model_type"])
    previous_files = repo.read_config().get("kuramoto", {}).get("processor_files", [])
    files.write_json(staging_directory / files.MODEL_CONFIG_NAME, config)
    (staging_directory / CARD_FILENAME).write_text(render_export_card(config, repo.repo_id, options.tags), "utf-8")
    for path in paths:
        # Shards are too large to copy, but creating a symbolic link needs a privilege on Windows.
        (shutil.copyfile if os.name == "nt" else os.symlink)(path, staging_directory / path.name)
    return repo, [*EXPORT_FILES, *map(glob.escape, previous_files)]


def _upload(directory: Path, staging_directory: Path, options: _PushOptions) -> CommitInfo:
    stage_files = _stage_export if read_export_config(directory) else _stage_adapter
    repo, managed_patterns = stage_files(directory, staging_directory, options)
    message, description = options.commit_message or "Upload Kuramoto blocks", options.commit_description
    return repo.upload_directory(
        staging_directory, managed_patterns, commit_message=message, commit_description=description
    )


def push_folder(folder: str | Path, repo_id: str, **options: Any) -> CommitInfo:
    """Upload a saved adapter or an export with its tokenizer or processor, replacing the repo's previous one.

    Args:
        options: `private`, `token`, `revision`, `create_pr`, `commit_message`, `commit_description` and `tags`, as in
            transformers. `base_model` is the Hub name of a base model that was loaded from a directory, whose path is
            never uploaded. `trust_remote_code` allows loading a processor with custom code, to list its files.
    """
    directory, push_options = Path(folder).expanduser().absolute(), _PushOptions(repo_id, **options)
    location = files.CheckpointLocation(str(folder), directory, None, {})
    with tempfile.TemporaryDirectory() as staging_directory:
        copy_saved_processor(location, Path(staging_directory), **push_options.processor_options)
        return _upload(directory, Path(staging_directory), push_options)


def push_to_hub(
    model: nn.Module, repo_id: str, *, adapter_name: str | None = None, processing_class: Any = None, **options: Any
) -> CommitInfo:
    """Upload one adapter and the tokenizer or processor `processing_class`. The options are those of `push_folder`."""
    names = list(get_adapter_configs(model))
    if adapter_name not in names and (adapter_name or len(names) != 1):
        raise UserError(f"A repo contains one adapter: pass adapter_name=, one of {names}.")
    adapter_name = adapter_name or names[0]
    for ignored in ("max_shard_size", "safe_serialization"):
        options.pop(ignored, None)
    push_options = _PushOptions(repo_id, **options)
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as staging_directory:
        write_adapter(model, build_checkpoint(model, adapter_name), Path(directory))
        if processing_class is not None:
            processing_class.save_pretrained(staging_directory)
        else:
            location = get_state(model).adapter_locations.get(adapter_name)
            copy_saved_processor(location, Path(staging_directory), **push_options.processor_options)
        return _upload(Path(directory), Path(staging_directory), push_options)
