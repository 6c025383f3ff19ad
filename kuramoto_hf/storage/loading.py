"""Loading an adapter's base model, verifying it, and copying the saved weights into it."""

import json
from typing import Any

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig

from kuramoto_hf.storage.backbone import load_pretrained
from kuramoto_hf.storage.checkpoint import Checkpoint, build_meta_block_tensors
from kuramoto_hf.storage.config import AdapterConfig, BaseInfo
from kuramoto_hf.storage.files import select_hub_options
from kuramoto_hf.storage.state import get_adapter_configs, get_task_settings, set_task_settings
from kuramoto_hf.storage.weights import (
    check_tensors,
    format_summary,
    get_named_tensors,
    is_inside,
    materialize_offloaded_tensor,
    select_adapter_tensors,
    select_base_tensors,
    strip_torch_wrappers,
)
from linsys_hf._shared.errors import UserError


def get_class_name(model: nn.Module) -> str:
    return type(model).__name__.removeprefix("FSDP")


def select_base_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options of an adapter's `from_pretrained` call that apply to its base model."""
    adapter_options = ("revision", "subfolder", "adapter_kwargs", "code_revision", "name_or_path")
    return {key: value for key, value in options.items() if key not in adapter_options and not key.startswith("_")}


def decode_model_config(values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a stored model config, in which transformers writes infinity and NaN as `{"__float__": ...}`."""
    return json.loads(
        json.dumps(values), object_hook=lambda item: float(item["__float__"]) if item.keys() == {"__float__"} else item
    )


def _build_base_config(adapter: AdapterConfig, options: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """Return the config that the base model was trained with, updated by `options`, and the remaining options."""
    name, hub_options = adapter.base_model_name_or_path, select_hub_options(options)
    values = decode_model_config(adapter.base.config)
    if values.get("model_type") in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[values["model_type"]]
    else:
        trust_remote_code = options.get("trust_remote_code")
        config_class = type(AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub_options))
    key = "quantization_config"
    quantization_config = options.pop(key, None)
    if key in values and key not in PreTrainedConfig.get_config_dict(name, **hub_options)[0]:
        # The model was quantized during loading. In the config, this would declare the checkpoint itself quantized.
        stored = AutoQuantizationConfig.from_dict(values.pop(key))
        quantization_config = stored if quantization_config is None else quantization_config
    config, options = config_class.from_dict(values, return_unused_kwargs=True, **options)
    return config, options | {key: quantization_config or None}


def load_base_model(adapter: AdapterConfig, loader: Any = None, **options: Any) -> nn.Module:
    """Load the recorded base model at its recorded commit, with the class `loader` or else its recorded class."""
    name, base = adapter.base_model_name_or_path, adapter.base
    if not name or not base.config:
        raise UserError(
            f"The adapter was trained on a {base.model_class or 'model'} that has no name on the Hub. Load that model "
            "yourself and call load_kuramoto(..., base=model)."
        )
    options = base.load_options | options | {"revision": options.get("base_revision", adapter.revision)}
    options.pop("base_revision", None)
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    if (config := options.pop("config", None)) is None:
        config, options = _build_base_config(adapter, options)
    if loader is None:
        loader = getattr(transformers, base.model_class or "", None)
        is_model_class = isinstance(loader, type) and issubclass(loader, PreTrainedModel)
        if not (is_model_class and isinstance(config, loader.config_class)):
            loader = getattr(transformers, base.auto_classes[0])
    saved_names = [*base.own_weights, *(adapter.modules_to_save or ())]
    if loader is transformers.AutoModel:
        saved_names += [key.partition(".")[2] for key in saved_names]
    model, new_keys = load_pretrained(loader, name, allowed_missing=saved_names, config=config, dtype=dtype, **options)
    uninitialized = [key for key in new_keys if not is_inside(key, saved_names)]
    if uninitialized and get_class_name(model) == base.model_class:
        raise UserError(f"Neither {name} nor the adapter contains these weights: {format_summary(uninitialized)}.")
    if base.generation_config and hasattr(model, "generation_config") and not options.get("generation_config"):
        model.generation_config = GenerationConfig.from_dict(dict(base.generation_config))
    return model


def _list_differences(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """Compare `model` with the recorded base model, except for the tensors that the checkpoint replaces."""
    fingerprints, tensors = checkpoint.config.base.fingerprints, select_base_tensors(get_named_tensors(model))
    replaced = {id(tensor) for key, tensor in tensors.items() if key in checkpoint.tensors}
    # A quantized module has other tensors than its original, so presence is compared by module.
    modules, expected_modules = ({key.rpartition(".")[0] for key in keys} for keys in (tensors, fingerprints))
    parameter_keys = [key for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)]
    compared = {id(t): key for key, t in tensors.items() if fingerprints.get(key) and id(t) not in replaced}
    return [
        *(f"{key} is missing" for key in fingerprints if key.rpartition(".")[0] not in modules),
        *(f"{key} is extra" for key in parameter_keys if key.rpartition(".")[0] not in expected_modules),
        *(
            f"{key} differs"
            for key in compared.values()
            if (expected := fingerprints[key])
            and not expected.matches(materialize_offloaded_tensor(model, key, tensors[key]))
        ),
    ]


def check_base_model(model: nn.Module, checkpoint: Checkpoint, compare_weights: bool = True) -> None:
    """Raise unless `model` is the base model that the adapter was trained on."""
    config = checkpoint.config
    name, expected = config.base_model_name_or_path or "its base model", config.base.model_class
    if expected not in (None, actual := get_class_name(model)):
        raise UserError(f"The adapter was trained in a {expected}, not a {actual}. Load {name} as that class.")
    modules = {strip_torch_wrappers(f"{path}.") for path, _ in model.named_modules(remove_duplicate=False)}
    if missing := [path for path in config.targets if f"{path}." not in modules]:
        raise UserError(f"The adapter targets {missing}, which this model lacks. It was trained on {name}.")
    if compare_weights and config.base.fingerprints and (differences := _list_differences(model, checkpoint)):
        raise UserError(
            f"This is not the model that the adapter was trained on ({name}): {format_summary(differences)}. Pass that "
            "model as base=, or pass check_base=False to use this one."
        )


def load_adapter_weights(model: nn.Module, adapter_name: str, checkpoint: Checkpoint) -> None:
    """Copy the checkpoint into an adapter of `model` and into its base, or raise and copy nothing."""
    config, stored, tensors = checkpoint.config, checkpoint.tensors, get_named_tensors(model)
    base, adapter = select_base_tensors(tensors), select_adapter_tensors(tensors, adapter_name)
    trained = {key: tensor for key, tensor in (base | adapter).items() if is_inside(key, config.modules_to_save)}
    live_config = get_adapter_configs(model)[adapter_name]
    destinations = {
        **{key: base[key] for key in config.base.own_weights if key in base},
        **{key: tensor for key, tensor in trained.items() if isinstance(tensor, nn.Parameter) or key in stored},
        **{key: adapter[key] for key in build_meta_block_tensors(live_config)},
    }
    try:
        check_tensors(destinations, stored, checkpoint.directory)
    except UserError as error:
        raise UserError(f"{error} Omit base=, or give it the same head and vocabulary as in training.") from None
    checkpoint.check_digest()
    if offloaded := [key for key in stored if destinations[key].is_meta]:
        raise UserError(f"The adapter replaces offloaded weights: {format_summary(offloaded)}. Change device_map.")
    is_only_adapter = len(get_adapter_configs(model)) == 1
    shared = [] if is_only_adapter else [key for key in stored if key not in adapter]
    if not all(torch.equal(destinations[key], stored[key].to(destinations[key])) for key in shared):
        raise UserError(f"{checkpoint.directory} changes base weights that other adapters share. Load it separately.")
    with torch.no_grad():
        for key, tensor in stored.items():
            target: Any = destinations[key]
            if hasattr(target, "device_mesh"):
                tensor = torch.distributed.tensor.distribute_tensor(tensor, target.device_mesh, target.placements)
            target.copy_(tensor)
    _restore_task_settings(model, adapter_name, config.base, is_only_adapter)


def _restore_task_settings(model: nn.Module, adapter_name: str, saved: BaseInfo, is_only_adapter: bool) -> None:
    """Restore the labels and special tokens of training. The sampling settings remain the base model's."""
    settings = get_task_settings(model, adapter_name)
    # A stored config omits default values. They must not be inherited from another adapter.
    defaults = {"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "problem_type": None}
    values: dict[str, Any] = dict(defaults) if saved.config and not is_only_adapter else {}
    stored = {"id2label": saved.labels, "problem_type": saved.config.get("problem_type")}
    values |= {name: value for name, value in stored.items() if value}
    if labels := values.get("id2label"):
        values["label2id"] = {label: index for index, label in labels.items()}
    for owner, updates in (("config", values), ("generation_config", saved.generation_config)):
        current = settings.get(owner, {})
        current |= {name: updates[name] for name in current if name in updates}
    set_task_settings(model, adapter_name, settings)
