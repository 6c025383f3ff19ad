"""Exporting a base model and its blocks as one standalone transformers model."""

import re
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from kuramoto_hf.modeling.hooks import get_adapter_layers
from kuramoto_hf.storage import files
from kuramoto_hf.storage.card import write_card
from kuramoto_hf.storage.checkpoint import write_tensors
from kuramoto_hf.storage.config import AdapterConfig
from kuramoto_hf.storage.export_files import EXPORT_FILES, read_export_config, render_export_card
from kuramoto_hf.storage.fingerprint import format_shape, is_float
from kuramoto_hf.storage.processors import copy_base_processor, copy_saved_processor
from kuramoto_hf.storage.saving import FULL_MODEL_FILE, check_finite, serialize_config
from kuramoto_hf.storage.standalone import (
    EXPORT_FORMAT_VERSION,
    EXPORT_MODULE,
    EXPORTED_CHILD_NAME,
    parse_exported_adapters,
    resolve_target_paths,
)
from kuramoto_hf.storage.state import copy_adapter_config, get_adapter_configs, get_state
from kuramoto_hf.storage.steps import pop_step_count
from kuramoto_hf.storage.weights import (
    BLOCKS_PATH,
    get_named_tensors,
    is_block_key,
    materialize_offloaded_tensor,
    select_adapter_tensors,
    select_base_tensors,
    strip_torch_wrappers,
)
from kuramoto_hf.tuner.compat import get_builtin_model_classes, list_auto_classes
from kuramoto_hf.tuner.model import list_active_adapters
from linsys_hf._shared.atomic_write import write_directory_atomically
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.remote_code import bundle_modules

# Merged, offloaded and accelerator tensors are copied one shard at a time, so a shard is a fraction of the model.
DEFAULT_SHARD_COUNT, MIN_SHARD_BYTES, MAX_SHARD_BYTES = 8, 100 * 10**6, 5 * 10**9

_CONFIG_CLASS = """
# ---- The exported classes ----
import types

import transformers

CHILD_NAME = EXPORTED_CHILD_NAME


class Kuramoto{config_class}(transformers.{config_class}):
    # With the base's model_type in config.json, transformers would load the base model and drop the blocks.
    model_type = "{export_type}"
    kuramoto = None
    settle_steps = None

    def __init__(self, **kwargs):
        transformers.{config_class}.__init__(self, **kwargs)
        # Libraries select a family's behavior by the instance's model_type. Saving writes that of the class.
        self.model_type = "{model_type}"
        # `transformers serve` looks up the architecture only among the attributes of the transformers module. That
        # is a lazy module of which a process can have several instances, so the attribute is set on their class.
        for name in self.architectures or ():
            if name.startswith("Kuramoto") and name in globals() and type(transformers) is not types.ModuleType:
                setattr(type(transformers), name, globals()[name])
"""
_MODEL_CLASS = """

class Kuramoto{model_class}(ExportedModelMixin, transformers.{model_class}):
    config_class = Kuramoto{config_class}
    base_config_class = transformers.{config_class}
    backbone_class = {backbone_class}
    has_coupled_blocks = {has_coupled_blocks}
"""


def _get_transformers_class(cls: type) -> Any:
    """Return `cls`, or the class that it extends if it is an exported class."""
    base_class = getattr(transformers, cls.__name__.removeprefix("Kuramoto"), None)
    if not (isinstance(base_class, type) and issubclass(cls, base_class)):
        raise UserError(
            f"export_model requires a model class of transformers, not {cls.__name__}. Use save_pretrained for a base "
            "model with custom code."
        )
    return base_class


def _render_code(model: nn.Module, has_coupled_blocks: bool) -> tuple[str, dict[str, Any]]:
    """Return the remote code, and the fields of config.json that refer to it."""
    model_class, config_class = _get_transformers_class(type(model)), _get_transformers_class(type(model.config))
    model_type = config_class.model_type
    # Every head of the family is exported, so that the model can be the base for another task.
    classes = {auto: names[0] for auto, names in get_builtin_model_classes(model_type).items()}
    classes = {auto: name for auto, name in classes.items() if hasattr(transformers, name)}
    classes |= dict.fromkeys(list_auto_classes(model), model_class.__name__)
    names = {"config_class": config_class.__name__, "model_type": model_type, "export_type": f"kuramoto_{model_type}"}
    code, backbone = (
        bundle_modules("kuramoto_hf.storage.standalone") + _CONFIG_CLASS.format(**names),
        classes.get("AutoModel"),
    )
    for name in dict.fromkeys(filter(None, [backbone, *classes.values()])):
        backbone_class = None if backbone in (None, name) else f"Kuramoto{backbone}"
        code += _MODEL_CLASS.format(
            **names, model_class=name, backbone_class=backbone_class, has_coupled_blocks=has_coupled_blocks
        )
    classes = {"AutoConfig": config_class.__name__} | dict(sorted(classes.items()))
    return code, {
        "model_type": names["export_type"],
        # vLLM and SGLang would replace a known architecture with their own implementation, which has no blocks.
        "architectures": [f"Kuramoto{model_class.__name__}"],
        "auto_map": {auto: f"{EXPORT_MODULE}.Kuramoto{name}" for auto, name in classes.items()},
    }


def _collect_tensors(model: nn.Module, adapter_name: str | None) -> dict[str, Tensor]:
    """Return the export's state dict, before other adapters are merged. It shares its tensors with `model`."""
    state_dict = {strip_torch_wrappers(key): tensor for key, tensor in model.state_dict(keep_vars=True).items()}
    tensors = select_base_tensors(state_dict)
    if adapter_name is None:
        return tensors
    # The hook of a new adapter runs before that of an exported base, whose blocks therefore move up one index.
    exported_key = re.compile(rf"(?<=\.{EXPORTED_CHILD_NAME}\.blocks\.)\d+")
    tensors = {exported_key.sub(lambda index: str(int(index[0]) + 1), key): t for key, t in tensors.items()}
    for key, tensor in select_adapter_tensors(state_dict, adapter_name).items():
        if is_block_key(key):
            check_finite({key: tensor})
        tensors[key.replace(f".{BLOCKS_PATH}.", f".{EXPORTED_CHILD_NAME}.blocks.0.")] = tensor
    return tensors


def _find_merged_tensors(model: nn.Module, keys: list[str]) -> dict[str, Callable[[], Tensor]]:
    """Return a function for each tensor that an adapter of another PEFT method, such as LoRA, changes."""

    @lru_cache(maxsize=1)
    def merge_layer(layer: Any) -> dict[str, Tensor]:
        if any(parameter.is_meta for parameter in layer.parameters()):
            raise UserError("export_model cannot merge LoRA into offloaded layers. Load the model without device_map.")
        layer = deepcopy(layer)
        layer.merge(safe_merge=True)
        return layer.get_base_layer().state_dict()

    def get_merged_tensor(layer: nn.Module, name: str) -> Tensor:
        return merge_layer(layer)[name]

    return {
        key: partial(get_merged_tensor, layer, key.removeprefix(prefix))
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, BaseTunerLayer) and hasattr(layer, "base_layer") and not layer.disable_adapters
        for prefix in [strip_torch_wrappers(f"{path}.")]
        for key in keys
        if key.startswith(prefix)
    }


def _write_weights(model: Any, tensors: dict[str, Tensor], directory: Path, max_shard_size: int | str | None) -> bool:
    """Write the shards and their index. Return whether all tied weights are still tied."""
    merged = _find_merged_tensors(model, list(tensors))
    ties = {a: b for a, b in model.all_tied_weights_keys.items() if a in tensors and tensors[a] is tensors.get(b)}
    is_tied = merged.keys().isdisjoint([*ties, *ties.values()])
    tensors = {key: tensor for key, tensor in tensors.items() if not (is_tied and key in ties)}
    total_bytes = sum(tensor.nbytes for tensor in tensors.values())
    max_shard_size = max_shard_size or min(max(total_bytes // DEFAULT_SHARD_COUNT, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=max_shard_size)
    for filename, keys in split.filename_to_tensors.items():
        shard = {k: merged[k]() if k in merged else materialize_offloaded_tensor(model, k, tensors[k]) for k in keys}
        shard = {key: tensor.detach().contiguous() for key, tensor in shard.items()}
        # safetensors rejects tensors that share memory.
        counts = Counter(tensor.data_ptr() for tensor in shard.values())
        write_tensors(directory / filename, {k: t.clone() if counts[t.data_ptr()] > 1 else t for k, t in shard.items()})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files.write_json(directory / SAFE_WEIGHTS_INDEX_NAME, index)
    return is_tied


def _write_processor(model: nn.Module, adapter_name: str | None, directory: Path, **options: Any) -> None:
    """Copy the processor that the adapter was loaded with, or else that of the base model."""
    state = get_state(model)
    if adapter_name is None:
        copy_saved_processor(state.location, directory, **options)
    elif not copy_saved_processor(state.adapter_locations.get(adapter_name), directory, **options) and state.base:
        tensors, fingerprints = select_base_tensors(get_named_tensors(model)), state.base.fingerprints
        is_resized = any(
            (f := fingerprints.get(key)) and f.shape != format_shape(t) and is_float(t) for key, t in tensors.items()
        )
        base = replace(state.base, new_tokens=state.base.new_tokens or is_resized)
        copy_base_processor(replace(get_adapter_configs(model)[adapter_name], base=base), directory, **options)


def _select_adapter(model: Any, adapter_name: str | None) -> str | None:
    """Return the adapter to export, or None for a loaded export without adapters."""
    names = list(get_adapter_configs(model))
    if not names and adapter_name is None and not get_adapter_layers(model) and getattr(model.config, "kuramoto", None):
        return None
    if not names:
        raise UserError("This model has no Kuramoto adapter. Pass the model from inject_kuramoto or load_kuramoto.")
    candidates = list_active_adapters(model) if adapter_name is None else [adapter_name]
    if len(candidates) != 1 or candidates[0] not in names:
        raise UserError(f"An export contains one adapter: pass adapter_name=, one of {names}.")
    return candidates[0]


def _check_weights_are_exportable(model: Any) -> None:
    if any(hasattr(p, "device_mesh") or hasattr(p, "ds_id") for p in model.parameters()):
        raise UserError("export_model does not support sharded models. Save the adapter, and run `kuramoto export`.")
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer and not (quantizer.is_serializable() and quantizer.get_state_dict_and_metadata(model)[0] is None):
        raise UserError(f"export_model does not support {type(quantizer).__name__}. Load the base model unquantized.")


def check_output_directory(directory: Path) -> None:
    """Raise if an export would overwrite an adapter, or a model that is not an export."""
    names = [path.name for path in directory.glob("*")]
    model_files = [
        n for n in names if FULL_MODEL_FILE.fullmatch(n) or n in (files.MODEL_CONFIG_NAME, files.ADAPTER_CONFIG_NAME)
    ]
    if files.ADAPTER_CONFIG_NAME in names or (model_files and read_export_config(directory) is None):
        raise UserError(
            f"{directory} already contains an adapter or a model ({min(model_files)}). Use another directory."
        )


def _serialize_adapter(config: AdapterConfig) -> dict[str, Any]:
    values = config.to_dict()
    return {name: values[name] for name in ("format_version", *config.settings, "targets")}


def export_model(
    model: nn.Module,
    output_directory: str | Path,
    steps: int | None = None,
    *,
    adapter_name: str | None = None,
    processing_class: Any = None,
    max_shard_size: int | str | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Write the base model and its blocks as one transformers model, which loads with `trust_remote_code=True`.

    This is the counterpart of `merge_and_unload` and `save_pretrained`. Trained heads replace the base model's, and
    LoRA is merged. `model` is not modified. An earlier export in `output_directory` is replaced.

    Args:
        steps: The default step count of the export. Defaults to the adapter's.
        adapter_name: Defaults to the active adapter.
        processing_class: The tokenizer or processor. Defaults to the adapter's, or else the base model's.
        max_shard_size: In bytes, or a string such as "2GB". Defaults to an eighth of the model, from 100 MB to 5 GB.
        trust_remote_code: Whether to load a default processor that has custom code.
    """
    base: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    directory, steps = Path(output_directory).expanduser(), pop_step_count({"steps": steps})
    _get_transformers_class(type(base))
    adapter_name = _select_adapter(base, adapter_name)
    _check_weights_are_exportable(base)
    check_output_directory(directory)
    if max_shard_size is not None and not re.fullmatch(r"[1-9]\d*|\d+(\.\d+)?[KMGT]B", str(max_shard_size).upper()):
        raise UserError(f"max_shard_size must be a number of bytes or a size such as '2GB', not {max_shard_size!r}.")
    max_shard_size = int(max_shard_size) if max_shard_size and str(max_shard_size).isdecimal() else max_shard_size

    adapters = [] if adapter_name is None else [get_adapter_configs(base)[adapter_name]]
    if description := getattr(base.config, "kuramoto", None):
        adapters += [
            resolve_target_paths(base, c) for c in parse_exported_adapters(description, base.config.settle_steps)
        ]
    code, config = _render_code(base, any(adapter.couple_tokens for adapter in adapters))
    tensors = _collect_tensors(base, adapter_name)
    config = serialize_config(copy_adapter_config(base, adapter_name, "config")) | config
    dtypes = (t.dtype for key, t in tensors.items() if t.is_floating_point() and EXPORTED_CHILD_NAME not in key)
    config["dtype"] = str(next(dtypes)).removeprefix("torch.")
    config["settle_steps"] = steps
    config["kuramoto"] = {
        "format_version": EXPORT_FORMAT_VERSION,
        "base_model": (description or {}).get("base_model") if adapter_name is None else adapters[0].hub_name,
        "auto_classes": list_auto_classes(base),
        "adapters": [_serialize_adapter(adapter) for adapter in adapters],
    }

    with write_directory_atomically(directory, EXPORT_FILES) as staging_directory:
        if processing_class is None:
            _write_processor(base, adapter_name, staging_directory, trust_remote_code=trust_remote_code)
        else:
            processing_class.save_pretrained(staging_directory)
        # In T5, this flag also selects the scaling of the logits. transformers does not tie weights that differ.
        if not _write_weights(base, tensors, staging_directory, max_shard_size) and not base.config.is_encoder_decoder:
            config["tie_word_embeddings"] = False
        files.write_json(staging_directory / files.MODEL_CONFIG_NAME, config)
        if generation_config := serialize_config(copy_adapter_config(base, adapter_name, "generation_config")):
            files.write_json(staging_directory / files.GENERATION_CONFIG_NAME, generation_config)
        (staging_directory / f"{EXPORT_MODULE}.py").write_text(code, "utf-8")
        write_card(staging_directory, render_export_card(config), directory)
