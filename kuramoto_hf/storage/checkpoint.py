"""Reading and writing an adapter's config and tensors."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from kuramoto_hf.storage.config import AdapterConfig, read_config
from kuramoto_hf.storage.files import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_WEIGHTS_NAME,
    CheckpointLocation,
    locate_adapter,
    write_json,
)
from kuramoto_hf.storage.weights import BLOCKS_PATH, PEFT_PREFIX, check_tensors, get_named_tensors, is_block_key
from linsys_hf._shared.errors import UserError


def build_meta_block_tensors(config: AdapterConfig) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers of an adapter's blocks on the meta device, by checkpoint key."""
    state_dicts = config.build_meta_state_dicts()
    return {f"{path}.{BLOCKS_PATH}.{key}": value for path in state_dicts for key, value in state_dicts[path].items()}


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors ignores the umask, and creates a file that only its owner can read.
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    path.chmod(mode)


@dataclass
class Checkpoint:
    """An adapter in memory. The keys of `tensors` are relative to the base model, without PEFT's prefix."""

    config: AdapterConfig
    tensors: dict[str, Tensor]
    location: CheckpointLocation | None = None
    is_digest_valid: bool = True
    """Whether the config was saved with exactly these tensors."""

    def __post_init__(self) -> None:
        block_tensors = {key: tensor for key, tensor in self.tensors.items() if is_block_key(key)}
        check_tensors(build_meta_block_tensors(self.config), block_tensors, self.directory)

    @property
    def directory(self) -> Path:
        return self.location.directory if self.location else Path()

    def check_digest(self) -> None:
        if not self.is_digest_valid:
            raise UserError(
                f"{ADAPTER_WEIGHTS_NAME} and {ADAPTER_CONFIG_NAME} in {self.directory} are from different saves. If "
                f"you changed the weights on purpose, delete weights_digest from {ADAPTER_CONFIG_NAME}."
            )

    def write(self, directory: Path) -> None:
        digest = _compute_weights_digest(self.tensors)
        write_json(directory / ADAPTER_CONFIG_NAME, self.config.to_dict() | {"weights_digest": digest})
        write_tensors(directory / ADAPTER_WEIGHTS_NAME, {PEFT_PREFIX + k: value for k, value in self.tensors.items()})

    def drop_head(self, backbone: nn.Module) -> "Checkpoint":
        """Return the part of this checkpoint that belongs to `backbone`, the base model without its head."""
        config, backbone_tensors = self.config, get_named_tensors(backbone)
        first_target = next(iter(config.targets))
        prefix = "" if first_target in dict(backbone.named_modules()) else f"{first_target.partition('.')[0]}."

        def strip_prefix(entries: Any) -> dict[str, Any]:
            pairs = entries if isinstance(entries, dict) else dict.fromkeys(entries or ())
            return {key.removeprefix(prefix): value for key, value in pairs.items() if key.startswith(prefix)}

        # Embeddings that are tied to the head may be stored under the head's key only.
        fingerprints = config.base.fingerprints
        saved_names = (*config.base.own_weights, *(config.modules_to_save or ()))
        saved_keys = [key for key in fingerprints if key in saved_names or key.rpartition(".")[0] in saved_names]
        aliases = {
            alias: tensor
            for key, tensor in self.tensors.items()
            for alias in saved_keys
            if fingerprints.get(key) and fingerprints[key] == fingerprints[alias]
        }
        tensors = strip_prefix(aliases | self.tensors)
        tensors = {key: tensor for key, tensor in tensors.items() if key in backbone_tensors or is_block_key(key)}
        backbone_fingerprints = strip_prefix(fingerprints)
        base = replace(
            config.base,
            model_class=type(backbone).__name__,
            auto_classes=["AutoModel"],
            new_weights=[],
            fingerprints={key: backbone_fingerprints.get(key) for key in backbone_tensors},
            own_weights=[key for key in strip_prefix(config.base.own_weights) if key in backbone_tensors],
        )
        modules = [p for p in strip_prefix(config.modules_to_save) if any(key.startswith(f"{p}.") for key in tensors)]
        targets = strip_prefix(config.targets)
        config = replace(
            config, base=base, layers=list(targets), targets=targets, modules_to_save=modules or None, task_type=None
        )
        return replace(self, config=config, tensors=tensors)


def _compute_weights_digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(tensors[key].cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_checkpoint(source: str | Path, device: str = "cpu", **hub_options: Any) -> Checkpoint:
    """Read an adapter from a directory or a Hub repo."""
    location = locate_adapter(source, [ADAPTER_WEIGHTS_NAME], **hub_options)
    config, path = read_config(location.directory), location.directory / ADAPTER_WEIGHTS_NAME
    if config.other_adapters:
        filenames = [f"{a}/{name}" for a in config.other_adapters for name in (ADAPTER_CONFIG_NAME, path.name)]
        hub_options["revision"] = location.commit
        locate_adapter(source, filenames, **hub_options)
    try:
        with safe_open(path, "pt", device=device) as file:
            tensors = {key.removeprefix(PEFT_PREFIX): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{path} cannot be read, and may be truncated: {error}") from error
    is_digest_valid = config.weights_digest is None or config.weights_digest == _compute_weights_digest(tensors)
    return Checkpoint(config, tensors, location, is_digest_valid)
