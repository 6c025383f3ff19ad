"""Loading an adapter with PEFT: into a new `PeftModel`, an existing one, or a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from peft import (
    MODEL_TYPE_TO_PEFT_MODEL_MAPPING,
    PeftConfig,
    PeftModel,
    inject_adapter_in_model,
    set_peft_model_state_dict,
)
from safetensors.torch import load_file
from torch import Tensor, nn

from kuramoto_hf.modeling.hooks import get_layer_device, iter_blocks
from kuramoto_hf.storage.checkpoint import Checkpoint, read_checkpoint
from kuramoto_hf.storage.config import AdapterConfig
from kuramoto_hf.storage.files import ADAPTER_WEIGHTS_NAME, select_hub_options
from kuramoto_hf.storage.fingerprint import get_dtype_name
from kuramoto_hf.storage.loading import (
    check_base_model,
    get_class_name,
    load_adapter_weights,
    load_base_model,
    select_base_options,
)
from kuramoto_hf.storage.state import attach_state, get_adapter_configs, get_state
from kuramoto_hf.storage.steps import pop_step_count
from kuramoto_hf.storage.weights import PEFT_PREFIX, check_tensors, get_named_tensors, select_base_tensors
from kuramoto_hf.tuner import compat
from kuramoto_hf.tuner.base_model_info import get_base_name
from kuramoto_hf.tuner.config import KuramotoConfig
from kuramoto_hf.tuner.model import rollback_on_error
from kuramoto_hf.tuner.runtime_checks import remove_runtime_checks
from linsys_hf._shared.errors import UserError


def _build_peft_config(
    checkpoint: Checkpoint, is_trainable: bool, overrides: KuramotoConfig | None = None, steps: int | None = None
) -> KuramotoConfig:
    """Return the saved config, updated by the fields of `overrides` that are not None, and then by `steps`."""
    saved = checkpoint.config
    values = {entry.name: getattr(saved, entry.name) for entry in fields(AdapterConfig)}
    for name in ("width", "channels_first"):
        values[name] = {path: getattr(target, name) for path, target in saved.targets.items()}
    if overrides is not None:
        names = (*overrides.settings, "task_type", "layers", "stack")
        values |= {name: value for name in names if (value := getattr(overrides, name)) is not None}
        values["modules_to_save"] = (saved.modules_to_save or []) + (overrides.modules_to_save or [])
    values["inference_mode"], values["steps"] = not is_trainable, steps or values["steps"]
    return KuramotoConfig(**values)


def _add_other_adapters(base: Any, checkpoint: Checkpoint, is_trainable: bool) -> dict[str, dict[str, Tensor]]:
    """Add the adapters of other PEFT methods that were saved with the blocks, and return their validated weights."""
    state_dicts = {}
    for name in checkpoint.config.other_adapters:
        directory = checkpoint.directory / name
        if name not in vars(base).get("peft_config", {}):
            config = PeftConfig.from_pretrained(str(directory))
            config.inference_mode = not is_trainable
            base.add_adapter(config, name)
        state_dicts[name] = load_file(directory / ADAPTER_WEIGHTS_NAME)
        expected = {PEFT_PREFIX + key: tensor for key, tensor in base.get_adapter_state_dict(name).items()}
        check_tensors(expected, state_dicts[name], directory)
    return state_dicts


def _can_reuse_base_info(config: AdapterConfig, base: nn.Module) -> bool:
    """Return whether the `BaseInfo` that `base` was verified against is also exact for its name and dtypes."""
    fingerprints, tensors = config.base.fingerprints, select_base_tensors(get_named_tensors(base))
    has_same_dtypes = all(f and k in tensors and f.dtype == get_dtype_name(tensors[k]) for k, f in fingerprints.items())
    return bool(fingerprints) and has_same_dtypes and config.base_model_name_or_path == get_base_name(base)


def _allocate_meta_blocks(base: nn.Module, adapter_name: str, default_device: Any) -> None:
    """Allocate the blocks that `low_cpu_mem_usage` created on the meta device."""
    for path, name, block in iter_blocks(base):
        if name == adapter_name and any(parameter.is_meta for parameter in block.parameters()):
            device = get_layer_device(base, path)
            device = torch.device(default_device or "cpu") if device.type == "meta" else device
            state_dict = {key: torch.empty_like(tensor, device=device) for key, tensor in block.state_dict().items()}
            block.load_state_dict(state_dict, assign=True)
            block.to(device)


@contextmanager
def _restore_adapter(
    base: Any, checkpoint: Checkpoint, name: str, is_trainable: bool, check_base: bool, device: Any = None
) -> Iterator[None]:
    """Verify `base`, let the body add the adapter `name` to it, and load the weights. A failure changes nothing."""
    saved = checkpoint.config
    check_base_model(base, checkpoint, check_base)
    with rollback_on_error(base):
        if check_base and not get_adapter_configs(base) and _can_reuse_base_info(saved, base):
            attach_state(base).base = saved.base  # This avoids two more passes over all weights.
        other_state_dicts = _add_other_adapters(base, checkpoint, is_trainable)
        yield
        _allocate_meta_blocks(base, name, device)
        load_adapter_weights(base, name, checkpoint)
    for other_name, state_dict in other_state_dicts.items():
        set_peft_model_state_dict(base, state_dict, other_name)
    state = get_state(base)
    info = state.base or saved.base
    own_weights = sorted({*info.own_weights, *saved.base.own_weights})
    state.base = replace(info, own_weights=own_weights, new_tokens=info.new_tokens or saved.base.new_tokens)
    if checkpoint.location:
        state.adapter_locations[name] = checkpoint.location
    # Trained blocks have run before, and an input that skips them (text, for blocks in a vision tower) is valid.
    remove_runtime_checks(base, name)


def _read_with_peft_options(source: str | Path, options: dict[str, Any]) -> Checkpoint:
    """Like PEFT's loaders, ignore the options that apply to the base model."""
    if options.get("key_mapping"):
        raise UserError("key_mapping is not supported: blocks are saved under the keys of the loaded model.")
    return read_checkpoint(source, str(options.get("torch_device") or "cpu"), **select_hub_options(options))


def _create_peft_model(
    cls: type,
    base: nn.Module,
    checkpoint: Checkpoint,
    name: str,
    is_trainable: bool,
    config: KuramotoConfig | None = None,
    **options: Any,
) -> Any:
    if hasattr(base, "get_base_model"):
        raise UserError("This model already has adapters. Call its load_adapter(source, name), or unload() it first.")
    config = _build_peft_config(checkpoint, is_trainable, config, pop_step_count(options))
    peft_options = {key: options[key] for key in ("autocast_adapter_dtype", "low_cpu_mem_usage") if key in options}
    check_base, device = options.get("check_base", True), options.get("torch_device")
    with _restore_adapter(base, checkpoint, name, is_trainable, check_base, device):
        model = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, cls)(base, config, name, **peft_options)
    return model if is_trainable else model.eval()


def load_kuramoto(
    source: str | Path,
    base: nn.Module | None = None,
    *,
    steps: int | None = None,
    is_trainable: bool = False,
    adapter_name: str = "default",
    check_base: bool = True,
    **options: Any,
) -> Any:
    """Load an adapter from a directory or a Hub repo, and return a `PeftModel`. On an error, `base` is unchanged.

    Args:
        base: The model to load it into. Defaults to the recorded base model at its recorded commit.
        steps: The step count of the blocks. Defaults to the saved one.
        is_trainable: Whether the adapter will be trained further.
        check_base: Whether to reject a base model whose weights differ from those used in training.
        options: As for `from_pretrained`. `revision` and `subfolder` select the adapter, and `base_revision` the base.
            `quantization_config=False` loads a base model that was quantized for training unquantized.
    """
    options["steps"] = steps
    steps = pop_step_count(options)
    hub_options, options = select_hub_options(options), select_base_options(options)
    if base is not None and (unused := sorted(set(options) - set(hub_options) - {"token", "cache_dir"})):
        raise UserError(f"{', '.join(unused)} would be used to load the base model, but base= was passed.")
    if isinstance(options.get("config"), PeftConfig):
        raise UserError("config= is the base model's config here. Use PeftModel.from_pretrained to pass a PeftConfig.")
    checkpoint = read_checkpoint(source, **hub_options)
    base = load_base_model(checkpoint.config, **options) if base is None else base
    return _create_peft_model(
        PeftModel, base, checkpoint, adapter_name, is_trainable, check_base=check_base, steps=steps
    )


def load_peft_model(
    cls: type, model: Any, model_id: Any, adapter_name: str = "default", is_trainable: bool = False, **options: Any
) -> Any:
    """Implements `PeftModel.from_pretrained`."""
    checkpoint = _read_with_peft_options(model_id, options)
    return _create_peft_model(cls, model, checkpoint, adapter_name, is_trainable, **options)


def load_into_peft_model(
    model: Any, model_id: Any, adapter_name: str, is_trainable: bool = False, torch_device: Any = None, **options: Any
) -> Any:
    """Implements `PeftModel.load_adapter`: add an adapter, or reload an existing one, as Trainer does to resume."""
    base = model.base_model.model
    existing = get_adapter_configs(base).get(adapter_name)
    if existing is None and adapter_name in model.peft_config:
        return type(model).load_adapter(model, model_id, adapter_name, is_trainable, torch_device, **options)
    steps = pop_step_count(options)
    checkpoint = _read_with_peft_options(model_id, options | {"torch_device": torch_device})
    config = _build_peft_config(checkpoint, is_trainable, steps=steps)
    if existing is not None:
        current, saved = (entry.settings | {"targets": entry.targets} for entry in (existing, config))
        if changes := [f"{key}={saved[key]!r}, not {current[key]!r}" for key in current if current[key] != saved[key]]:
            raise UserError(f"{model_id} has other settings than the adapter {adapter_name!r}: {'; '.join(changes)}.")
    if missing := sorted(set(checkpoint.config.other_adapters) - set(model.peft_config)):
        raise UserError(f"{model_id} also needs the adapters {missing}. Load it with load_kuramoto.")
    with _restore_adapter(base, checkpoint, adapter_name, is_trainable, options.get("check_base", True), torch_device):
        if existing is None:
            model.add_adapter(adapter_name, config)
    if not is_trainable:
        model.eval()
    elif existing is None:
        model.set_requires_grad(adapter_name)
    return nn.Module().load_state_dict({})  # The result of a load without missing or unexpected keys.


def load_into_base(
    base: Any,
    checkpoint: Checkpoint,
    name: str = "default",
    *,
    is_trainable: bool = False,
    check_base: bool = True,
    config: KuramotoConfig | None = None,
    steps: int | None = None,
) -> None:
    """Implements transformers' `load_adapter`. A model without a head gets the adapter without its head."""
    is_other_class = get_class_name(base) != checkpoint.config.base.model_class
    if is_other_class and base.base_model is base and "AutoModel" in compat.list_auto_classes(base):
        checkpoint = checkpoint.drop_head(base)
    with _restore_adapter(base, checkpoint, name, is_trainable, check_base):
        inject_adapter_in_model(_build_peft_config(checkpoint, is_trainable, config, steps), base, name)
    compat.set_transformers_adapters(base, True)
    if not is_trainable:
        base.eval()
