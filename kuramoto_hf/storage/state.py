"""Everything that this package stores on a base model, other than its blocks and PEFT's `peft_config`."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from kuramoto_hf.storage.config import PEFT_TYPE, AdapterConfig, BaseInfo
from kuramoto_hf.storage.files import CheckpointLocation

_STATE_ATTRIBUTE = "kuramoto_state"
# The attributes of `model.config` and `model.generation_config` that belong to the active adapter.
ADAPTER_ATTRIBUTES = {
    "config": ("id2label", "label2id", "problem_type"),
    "generation_config": ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
}

TaskSettings = dict[str, dict[str, Any]]
"""The values of `ADAPTER_ATTRIBUTES`."""


@dataclass
class ModelState:
    location: CheckpointLocation | None = None
    """Where `from_pretrained` loaded the base model from. All other fields are reset with the last adapter."""
    base: BaseInfo | None = None
    trainable_keys: set[str] = field(default_factory=set)
    """The parameters that required gradients before injection."""
    remote_configs: dict[str, AdapterConfig] = field(default_factory=dict)
    """Replaces `peft_config` in a model that remote code loaded without PEFT."""
    adapter_locations: dict[str, CheckpointLocation] = field(default_factory=dict)
    active_adapter: str | None = None
    """The adapter whose task settings are in the model's configs. None is the base model."""
    inactive_task_settings: dict[str | None, TaskSettings] = field(default_factory=dict)


def get_state(model: nn.Module) -> ModelState:
    """Return the state of `model`, or an empty one that is not attached to it."""
    return vars(model).get(_STATE_ATTRIBUTE) or ModelState()


def attach_state(model: nn.Module) -> ModelState:
    return vars(model).setdefault(_STATE_ATTRIBUTE, ModelState())


def reset_state(model: nn.Module) -> None:
    activate_task_settings(model, None)
    if location := vars(model).pop(_STATE_ATTRIBUTE, ModelState()).location:
        attach_state(model).location = location


def get_adapter_configs(model: nn.Module) -> dict[str, AdapterConfig]:
    """Return the Kuramoto adapters of a base model, whether PEFT or remote code added them."""
    configs = get_state(model).remote_configs or vars(model).get("peft_config", {})
    return {name: config for name, config in configs.items() if config.peft_type == PEFT_TYPE}


def get_task_settings(model: nn.Module, adapter_name: str | None) -> TaskSettings:
    """Return an adapter's labels, problem type and special tokens."""
    if (settings := get_state(model).inactive_task_settings.get(adapter_name)) is not None:
        return settings
    return {
        owner: {name: deepcopy(getattr(config, name)) for name in names if hasattr(config, name)}
        for owner, names in ADAPTER_ATTRIBUTES.items()
        if (config := getattr(model, owner, None)) is not None
    }


def set_task_settings(model: nn.Module, adapter_name: str | None, settings: TaskSettings) -> None:
    state = get_state(model)
    if adapter_name != state.active_adapter:
        state.inactive_task_settings[adapter_name] = deepcopy(settings)
        return
    for owner, values in settings.items():
        vars(getattr(model, owner)).update(deepcopy(values))


def activate_task_settings(model: nn.Module, adapter_name: str | None) -> None:
    """Put an adapter's task settings into the model's configs, and keep the previous adapter's, with any edits."""
    state = get_state(model)
    if adapter_name != state.active_adapter and adapter_name in state.inactive_task_settings:
        state.inactive_task_settings[state.active_adapter] = get_task_settings(model, state.active_adapter)
        state.active_adapter = adapter_name
        set_task_settings(model, adapter_name, state.inactive_task_settings.pop(adapter_name))


def copy_adapter_config(model: nn.Module, adapter_name: str | None, owner: str) -> Any:
    """Return a copy of `model.config` or `model.generation_config`, as `owner` selects, with an adapter's settings."""
    config = deepcopy(getattr(model, owner, None))
    if values := get_task_settings(model, adapter_name).get(owner):
        vars(config).update(values)
    return config
