"""Injecting new blocks, or blocks that were trained as standalone modules, into a model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import Tensor, nn

from kuramoto_hf.modeling.config import BlockSettings
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.storage.weights import check_tensors
from kuramoto_hf.tuner.calibration import calibrate_kuramoto
from kuramoto_hf.tuner.config import KuramotoConfig
from kuramoto_hf.tuner.model import rollback_on_error
from kuramoto_hf.tuner.target_layers import Layers, find_targets
from linsys_hf._shared.errors import UserError

StateDict = Mapping[str, Tensor]


def inject_kuramoto(
    model: nn.Module,
    layers: Layers = None,
    *,
    adapter_name: str = "default",
    calibration_data: Any = None,
    tokenizer: Any = None,
    **settings: Any,
) -> Any:
    """Add a block after each of `layers`, in place, and freeze the other parameters. The outputs do not change.

    `settings` are the fields of `KuramotoConfig`. Returns a `PeftModel`. With `couple_tokens=True`, pass tokenized
    training examples as `calibration_data`; `calibrate_kuramoto` describes it and `tokenizer`.
    """
    valid_names = [field.name for field in dataclasses.fields(KuramotoConfig) if field.repr]
    if unknown := sorted(set(settings) - set(valid_names)):
        raise UserError(f"Unknown setting {', '.join(unknown)}. The valid settings are {', '.join(valid_names)}.")
    if tokenizer is not None and calibration_data is None:
        raise UserError("tokenizer requires calibration_data.")
    with rollback_on_error(model):
        peft_model = get_peft_model(model, KuramotoConfig(layers=layers, **settings), adapter_name=adapter_name)
        if calibration_data is not None:
            calibrate_kuramoto(peft_model, calibration_data, tokenizer, adapter_name)
    return peft_model


def _read_state_dict(layer: int | str, source: StateDict | str | Path) -> StateDict:
    if isinstance(source, (str, Path)):
        is_safetensors = Path(source).suffix == ".safetensors"
        source = load_file(source) if is_safetensors else torch.load(source, map_location="cpu", weights_only=True)
    if not isinstance(source, Mapping) or not {"Om", "M"} <= source.keys():
        raise UserError(f"The state dict for layer {layer!r} is not that of a KuramotoBlock: it lacks Om and M.")
    return source


def _infer_settings(state_dict: StateDict, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that `state_dict` records, or else those that its shapes imply, updated by `overrides`."""
    if recorded := getattr(state_dict, "_metadata", {}).get("", {}).get("settings"):
        return BlockSettings(**recorded | overrides).resolve_defaults()
    is_free = "x0" not in state_dict
    required = ("steps", "dt", "gain") if is_free else ("dynamics", "steps", "dt")
    if missing := [name for name in required if name not in overrides]:
        hint = "" if is_free else " The defaults of kuramoto_torch.py are dynamics='original', steps=4, dt=0.5."
        raise UserError(f"The state dict does not record {', '.join(missing)}. Pass the values used in training.{hint}")
    H, N, _ = state_dict["Om"].shape
    inferred: dict[str, Any] = {"H": H, "N": N, "groups": len(state_dict["M"]), "dynamics": "free"}
    inferred["frustrated"] = "Jq" in state_dict
    inferred["couple_tokens"] = any(key.startswith("tokens.") for key in state_dict)
    return BlockSettings(**inferred | overrides).resolve_defaults()


def attach_state_dicts(
    model: nn.Module, blocks: Mapping[int | str, StateDict | str | Path], **settings: Any
) -> PeftModel:
    """Inject blocks that were trained as standalone modules. `blocks` maps each layer to a state dict or its file.

    The state dict of a `KuramotoBlock` records its settings, also through `torch.save`. `settings` override them.
    """
    state_dicts: dict[str, StateDict] = {}
    for layer, source in blocks.items():
        paths = list(find_targets(model, layer, settings.get("stack"), width=1))
        if len(paths) != 1 or paths[0] in state_dicts:
            raise UserError(f"Each key of blocks must select one distinct layer, but {layer!r} selects {paths}.")
        state_dicts[paths[0]] = _read_state_dict(layer, source)
    if not state_dicts:
        raise UserError("blocks is empty. Pass a state dict for each layer.")
    overrides = {f.name: settings[f.name] for f in dataclasses.fields(BlockSettings) if f.name in settings}
    first, *others = (_infer_settings(state_dict, overrides) for state_dict in state_dicts.values())
    if differing := sorted({name for other in others for name in first if other.get(name) != first[name]}):
        raise UserError(f"The blocks of one adapter share their settings, but these differ in {', '.join(differing)}.")
    with rollback_on_error(model):
        peft_model = inject_kuramoto(model, list(state_dicts), **settings | first)
        for path, _, block in iter_blocks(model):
            check_tensors(block.state_dict(), state_dicts[path], f"the state dict for {path}")
            block.load_state_dict(state_dicts[path])
    return peft_model
