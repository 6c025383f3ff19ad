"""The schema of adapter_config.json, and its migrations. See docs/formats.md."""

import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from torch import Tensor

from kuramoto_hf.modeling.config import BlockSettings, migrate_v1_settings
from kuramoto_hf.modeling.hooks import Target, create_block
from kuramoto_hf.storage.files import ADAPTER_CONFIG_NAME, read_json
from kuramoto_hf.storage.fingerprint import Fingerprint
from linsys_hf._shared.errors import UserError

FORMAT_VERSION = 3
PEFT_TYPE = "KURAMOTO"
BASE_LOAD_OPTIONS = ("subfolder", "variant", "gguf_file")


@dataclass
class BaseInfo:
    """How to load the base model, and how to verify its weights."""

    model_class: str | None = None
    auto_classes: list[str] = field(default_factory=lambda: ["AutoModel"])
    load_options: dict[str, str] = field(default_factory=dict)
    """The `BASE_LOAD_OPTIONS` that select its checkpoint within a directory or repo."""
    fingerprints: dict[str, Fingerprint | None] = field(default_factory=dict)
    own_weights: list[str] = field(default_factory=list)
    """The weights that differ from its checkpoint, and are therefore saved with the adapter."""
    new_weights: list[str] = field(default_factory=list)
    """The weights that were randomly initialized when it was loaded."""
    new_tokens: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    generation_config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        entries: dict[str, Any] = self.fingerprints
        self.fingerprints = {key: Fingerprint(**e) if isinstance(e, dict) else e for key, e in entries.items()}
        if unknown := self.load_options.keys() - set(BASE_LOAD_OPTIONS):
            raise UserError(f"base.load_options has the unsupported keys {sorted(unknown)}.")

    @property
    def labels(self) -> dict[int, str]:
        return {int(index): label for index, label in (self.config.get("id2label") or {}).items()}


@dataclass
class AdapterConfig(BlockSettings):
    """The config of one adapter, independent of PEFT. `KuramotoConfig` documents the fields that users set."""

    layers: Any = None
    stack: str | None = None
    width: int | dict[str, int] | None = None
    channels_first: bool | dict[str, bool] | None = None
    modules_to_save: list[str] | None = None

    # The fields of PeftConfig.
    task_type: Any = None
    peft_type: Any = PEFT_TYPE
    auto_mapping: dict[str, str] | None = None
    peft_version: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    inference_mode: bool = False

    # Set by injection.
    targets: dict[str, Target] = field(default_factory=dict, repr=False)
    # Set only in a saved config.
    format_version: int = field(default=FORMAT_VERSION, repr=False)
    base: BaseInfo = field(default_factory=BaseInfo, repr=False)
    other_adapters: list[str] = field(default_factory=list, repr=False)
    weights_digest: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        targets: dict[str, Any] = self.targets
        try:
            self.targets = {
                path: Target(**target) if isinstance(target, dict) else target for path, target in targets.items()
            }
            self.base = self.base if isinstance(self.base, BaseInfo) else BaseInfo(**self.base)
        except (TypeError, AttributeError) as error:
            raise UserError(f"{ADAPTER_CONFIG_NAME} is incomplete or corrupt: {error!r}") from None
        if invalid := [name for name in self.other_adapters if not re.fullmatch(r"[\w-]+", name)]:
            raise UserError(f"other_adapters contains {invalid[0]!r}, which is not a valid adapter name.")

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments of the blocks."""
        return {entry.name: getattr(self, entry.name) for entry in fields(BlockSettings)}

    @property
    def hub_name(self) -> str | None:
        """The base model's repo name, or None if it is a path on any operating system."""
        try:
            validate_repo_id(self.base_model_name_or_path or "")
        except HFValidationError:
            return None
        return self.base_model_name_or_path

    def build_meta_state_dicts(self) -> dict[str, dict[str, Tensor]]:
        """Return each target's block state dict on the meta device. It defines the keys and shapes that are saved."""
        return {path: create_block(target, self.settings, "meta").state_dict() for path, target in self.targets.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON representation."""
        content = asdict(self) | {"targets": {path: target._asdict() for path, target in self.targets.items()}}
        fingerprints = content["base"]["fingerprints"]
        for key, entry in fingerprints.items():
            fingerprints[key] = entry and {name: value for name, value in entry.items() if value is not None}
        return _to_json_value(content)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):  # Ranges within a list of layers are expanded.
        return [_to_json_value(item) for entry in value for item in (entry if isinstance(entry, range) else [entry])]
    if isinstance(value, slice):
        return ":".join("" if part is None else str(part) for part in (value.start, value.stop, value.step or 1))
    return value.item() if hasattr(value, "item") else value  # NumPy scalars


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    def parse_fingerprint(entry: str) -> dict[str, Any]:
        shape, *samples = entry.split()
        return {"shape": shape, "samples": [float(sample) for sample in samples]}

    content, base = dict(stored), dict(stored["base"])
    base["model_class"] = base.pop("class")
    base["fingerprints"] = {key: parse_fingerprint(e) if e else None for key, e in base.pop("fingerprint").items()}
    content["targets"], content["other_adapters"] = content.pop("sites"), content.pop("companions")
    names = ("H", "N", "groups", "steps", "dt", "frustrated", "grad_steps", "dynamics")
    return content | migrate_v1_settings({name: stored[name] for name in names}) | {"base": base, "format_version": 2}


def _migrate_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"coupling": "attention" if stored.get("couple_tokens") else None, "format_version": 3}


_MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2}


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert a stored config to `FORMAT_VERSION`. Unknown settings raise, since they would change the outputs."""
    while (version := stored.get("format_version")) != FORMAT_VERSION:
        if not isinstance(version, int) or version not in _MIGRATIONS:
            raise UserError(f"The adapter has format_version {version!r}. Upgrade kuramoto-hf to load it.")
        try:
            stored = _MIGRATIONS[version](stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{ADAPTER_CONFIG_NAME} is incomplete or corrupt: {error!r}") from error
    if unknown := sorted(stored.keys() - {entry.name for entry in fields(AdapterConfig)}):
        raise UserError(f"The adapter has the unknown settings {unknown}. Upgrade kuramoto-hf to load it.")
    return stored


def parse_config(stored: dict[str, Any], source: object) -> AdapterConfig:
    """Validate and migrate the config of a saved or exported adapter. `source` names it in error messages."""
    config = AdapterConfig(**migrate_config(stored))
    if not config.targets:
        raise UserError(f"{source} is incomplete: it lacks targets.")
    # A setting that was introduced after the file was written takes its default.
    vars(config).update(config.resolve_defaults())
    if null_settings := [name for name, value in config.settings.items() if value != stored.get(name, value)]:
        raise UserError(f"{source} is incomplete: it has no value for {', '.join(null_settings)}.")
    return config


def read_config(directory: Path) -> AdapterConfig:
    stored = read_json(directory / ADAPTER_CONFIG_NAME)
    if stored.get("peft_type") != PEFT_TYPE:
        raise UserError(f"{directory} contains an adapter with peft_type={stored.get('peft_type')!r}, not {PEFT_TYPE}.")
    return parse_config(stored, directory / ADAPTER_CONFIG_NAME)
