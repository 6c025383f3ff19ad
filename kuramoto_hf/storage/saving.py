"""Saving an adapter: its weights, its config, a model card, and the remote code that loads it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn
from transformers import PreTrainedModel

from kuramoto_hf.modeling.hooks import get_adapter_layers
from kuramoto_hf.storage.card import CardDetails, render_adapter_card, write_card
from kuramoto_hf.storage.checkpoint import Checkpoint, build_meta_block_tensors, write_tensors
from kuramoto_hf.storage.config import AdapterConfig, BaseInfo
from kuramoto_hf.storage.files import (
    ADAPTER_FILES,
    ADAPTER_WEIGHTS_NAME,
    GENERATION_CONFIG_NAME,
    MODEL_CONFIG_NAME,
    MODEL_TYPE,
    REMOTE_MODULE,
    write_json,
)
from kuramoto_hf.storage.fingerprint import format_shape, is_float
from kuramoto_hf.storage.state import copy_adapter_config, get_adapter_configs, get_state
from kuramoto_hf.storage.weights import (
    PEFT_PREFIX,
    format_summary,
    get_named_tensors,
    is_inside,
    materialize_offloaded_tensor,
    select_adapter_tensors,
    select_base_tensors,
    strip_torch_wrappers,
)
from linsys_hf._shared.atomic_write import write_directory_atomically
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.remote_code import bundle_modules

FULL_MODEL_FILE = re.compile(r"model.*\.safetensors|pytorch_model.*\.bin|model\.pt")


def serialize_config(config: Any) -> dict[str, Any]:
    """Return the JSON values of a model or generation config, without local paths."""

    def drop_paths(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key not in ("_name_or_path", "name_or_path")}

    return json.loads(config.to_json_string(), object_hook=drop_paths) if hasattr(config, "to_json_string") else {}


def _gather_shards(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _collect_modified_base_tensors(
    model: nn.Module, info: BaseInfo, live: dict[str, Tensor], gathered: dict[str, Tensor] | None
) -> dict[str, Tensor]:
    """Return the base tensors that the base model's checkpoint cannot restore: new, resized, edited or unfrozen."""
    modified: dict[str, Tensor] = {}
    unfrozen, tensors = {key for key, tensor in live.items() if tensor.requires_grad}, live | (gathered or {})
    # Sorted, because all ranks must gather their shards in the same order.
    for key in sorted(unfrozen | (tensors.keys() & info.fingerprints)):
        # A caller that passes a state dict may be the only rank here, so nothing else is gathered.
        tensor = _gather_shards(tensors[key]) if gathered is None or key in gathered else tensors[key]
        tensor, fingerprint = materialize_offloaded_tensor(model, key, tensor), info.fingerprints.get(key)
        if key in info.own_weights or key in unfrozen or (fingerprint and not fingerprint.matches(tensor)):
            modified[key] = tensor
    return modified


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    if keys := [key for key, tensor in tensors.items() if is_float(tensor) and not tensor.isfinite().all()]:
        raise UserError(f"Cannot save weights that are not finite: {format_summary(keys)}. Training diverged.")


def build_checkpoint(model: nn.Module, adapter_name: str, state_dict: Mapping[str, Tensor] | None = None) -> Checkpoint:
    """Collect an adapter. For a sharded model, call this on every rank, or on one rank with a full `state_dict`."""
    config, live = get_adapter_configs(model)[adapter_name], get_named_tensors(model)
    info = get_state(model).base or BaseInfo()
    gathered = {
        strip_torch_wrappers(key).removeprefix("module.").removeprefix(PEFT_PREFIX): tensor
        for key, tensor in (state_dict or {}).items()
    }
    base = select_base_tensors(live)
    modified = _collect_modified_base_tensors(model, info, base, select_base_tensors(gathered) if gathered else None)
    # A model from remote code has no copies of `modules_to_save`: the trained values are in the originals.
    current = base | modified | select_adapter_tensors(live | gathered, adapter_name)
    trained = [key for key in current if is_inside(key, config.modules_to_save)]
    keys = {*build_meta_block_tensors(config), *modified, *(key for key in trained if key in info.fingerprints)}
    identities = current | base | select_adapter_tensors(live, adapter_name)
    unique_keys = {id(identities[key]): key for key in sorted(keys, reverse=True)}  # Tied tensors have several keys.

    tensors = {key: _gather_shards(current[key]) for key in sorted(unique_keys.values())}
    if empty := [key for key, tensor in tensors.items() if tensor.is_meta or tensor.numel() == 0]:
        raise UserError(
            f"Cannot save offloaded or partitioned weights: {format_summary(empty)}. Pass a full state_dict=."
        )
    tensors = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    check_finite(tensors)

    base = select_base_tensors(gathered) | base
    dtype = next((base[key].dtype for key in info.fingerprints if key in base and is_float(base[key])), "float32")
    model_config = serialize_config(copy_adapter_config(model, adapter_name, "config"))
    is_resized = any((old := info.fingerprints.get(k)) and old.shape != format_shape(modified[k]) for k in modified)
    info = replace(
        info,
        own_weights=[key for key in modified if key not in trained],
        new_tokens=info.new_tokens or is_resized,
        config=model_config and model_config | {"dtype": str(dtype).removeprefix("torch.")},
        generation_config=serialize_config(copy_adapter_config(model, adapter_name, "generation_config")),
    )
    other_adapters = list_other_adapters(model)
    return Checkpoint(replace(config, base=info, other_adapters=other_adapters, inference_mode=True), tensors)


def list_other_adapters(model: nn.Module) -> list[str]:
    """Return the active adapters of other PEFT methods, such as LoRA."""
    wrappers = [module for module in model.modules() if hasattr(module, "base_layer")]
    active = {name for wrapper in wrappers for name in getattr(wrapper, "active_adapters", ())}
    return [name for name in vars(model).get("peft_config", ()) if name in active - get_adapter_configs(model).keys()]


def write_loader_files(directory: Path, config: AdapterConfig, **extra_fields: Any) -> None:
    """Write the files that the Auto classes and servers read: config.json, the code and the generation config."""
    (directory / f"{REMOTE_MODULE}.py").write_text(bundle_modules("kuramoto_hf.storage.remote"), "utf-8")
    classes = {"AutoConfig": "KuramotoRepoConfig", "AutoModel": "KuramotoBackboneLoader"}
    if config.base.auto_classes != ["AutoModel"]:
        classes |= dict.fromkeys(config.base.auto_classes, "KuramotoLoader")
    content = {
        "model_type": MODEL_TYPE,
        "auto_map": {auto_class: f"{REMOTE_MODULE}.{name}" for auto_class, name in classes.items()},
        **{key: getattr(config, key) for key in ("format_version", "base_model_name_or_path", "revision")},
        "base_config": config.base.config,
    }
    write_json(directory / MODEL_CONFIG_NAME, content | extra_fields)
    if config.base.generation_config:
        write_json(directory / GENERATION_CONFIG_NAME, config.base.generation_config)


def write_adapter(model: Any, checkpoint: Checkpoint, directory: Path) -> None:
    checkpoint.write(directory)
    for name in checkpoint.config.other_adapters:
        model.peft_config[name].save_pretrained(directory / name)
        tensors = {PEFT_PREFIX + key: tensor.contiguous() for key, tensor in model.get_adapter_state_dict(name).items()}
        write_tensors(directory / name / ADAPTER_WEIGHTS_NAME, tensors)


def save_pretrained(
    model: nn.Module,
    save_directory: str | Path,
    *,
    selected_adapters: list[str] | None = None,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    root_adapter: str = "default",
    **unused_options: Any,
) -> None:
    """Save `root_adapter` in `save_directory` and each other adapter in a subdirectory of its name, as PEFT does."""
    directory, configs = Path(save_directory).expanduser(), get_adapter_configs(model)
    names = list(configs if selected_adapters is None else selected_adapters)
    if not names or set(names) - set(configs):
        raise UserError(f"Cannot save the adapters {names}: this model's Kuramoto adapters are {list(configs)}.")
    if unused_options.get("push_to_hub"):
        raise UserError("save_pretrained(push_to_hub=True) is not supported. Call push_to_hub(repo_id).")
    if not is_main_process and state_dict == {}:  # The shards were gathered on the main process only.
        return
    checkpoints = {"" if name == root_adapter else name: build_checkpoint(model, name, state_dict) for name in names}
    if not is_main_process:
        return
    if any(FULL_MODEL_FILE.fullmatch(path.name) for name in checkpoints for path in (directory / name).glob("*")):
        raise UserError(f"{directory} contains a full model, whose config.json would be lost. Use another directory.")
    managed_files = [str(Path(subfolder, filename)) for subfolder in checkpoints for filename in ADAPTER_FILES]
    with write_directory_atomically(directory, managed_files) as staging_directory:
        for subfolder, checkpoint in checkpoints.items():
            destination = staging_directory / subfolder
            write_adapter(model, checkpoint, destination)
            write_loader_files(destination, checkpoint.config)
            write_card(destination, render_adapter_card(checkpoint.config, CardDetails()), directory / subfolder)


def raise_on_full_save(model: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise UserError(
        f"This {type(model).__name__} contains Kuramoto blocks, which saving it as a full model would drop. Save the "
        "model that they were injected or loaded into, or call export_model or unload() on that model."
    )


def bind_methods(model: nn.Module, **methods: Callable[..., Any]) -> None:
    """Override `methods` on this instance, and disable saving its submodels, which would drop their blocks."""
    for module in model.modules():
        if module is not model and isinstance(module, PreTrainedModel) and get_adapter_layers(module):
            vars(module).update(dict.fromkeys(("save_pretrained", "push_to_hub"), partial(raise_on_full_save, module)))
    vars(model).update({name: partial(method, model) for name, method in methods.items()})
