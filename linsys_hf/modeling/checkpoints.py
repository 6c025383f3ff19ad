"""Finding and reading the authors' checkpoints, which are plain state dicts with one of two key layouts."""

import json
import os
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import CONFIG_NAME, cached_file

from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.looped import LoopedTransformerConfig

PUBLISHED_REPO = "GilpinLab/linsys-gf3"
PUBLISHED_FILENAME = "model.pt"
PUBLISHED_SHAPES = {"vocab_size": 32, "hidden_size": 256, "intermediate_size": 256}
PUBLISHED_SIZES = {"num_attention_heads": 8, "num_unknowns": 8}  # No tensor's shape determines these.
BUNDLED_NAME = "bundled"
BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"

_KEY_RENAMES = (
    (r"^(module\.|_orig_mod\.)*(transformer\.)?", ""),
    (r"^block\.block\.", "block."),
    (r"^block\.mlp\.c_fc\.", "block.mlp.0."),
    (r"^block\.mlp\.c_proj\.", "block.mlp.2."),
)
_UNUSED_MASK_KEY = "block.attn.bias"


def find_file(source: str, filename: str, hub_options: dict[str, Any]) -> str | None:
    """Return the local path of a file of a directory or Hub repo, or `None` if the file does not exist."""
    if os.path.isdir(source):
        path = os.path.join(source, hub_options.get("subfolder") or "", filename)
        return path if os.path.isfile(path) else None
    is_local_path = source.startswith((".", "/", "~")) or source.endswith((".pt", ".safetensors"))
    if is_local_path or source.count("/") > 1:
        raise FileNotFoundError(f"There is no file or directory {source}.")
    try:
        return cached_file(source, filename, **hub_options)
    except HFValidationError as error:
        raise UserError(f"{source!r} is not a file, a directory or a valid repo ID.") from error
    except OSError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            raise ConnectionError(
                f"The Hub is unreachable or offline mode is on, and {source} is not in the cache. The package "
                f"includes a smaller model, which is not the authors'. Pass '{BUNDLED_NAME}' to use it."
            ) from error
        if error.__cause__ is None or isinstance(error.__cause__, EntryNotFoundError):
            return None
        raise


def check_not_training_state(path: str) -> None:
    """The published repo contains one such file. Rejecting it by name avoids the download."""
    if Path(path).name.startswith("train_state"):
        raise UserError(
            f"{Path(path).name} contains the optimizer and loop-schedule state of a training run, not a model. "
            "Use one of the model_<step>.pt files."
        )


def read_checkpoint(path: str) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint under the current key names, without executing code from the file."""
    name = Path(path).name
    check_not_training_state(name)
    try:
        stored = load_file(path) if name.endswith(".safetensors") else torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, SafetensorError) as error:
        raise UserError(f"{name} is corrupt, or contains objects other than plain tensors.") from error
    if not isinstance(stored, dict) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise UserError(f"{name} is not a state dict that maps names to tensors. It may be a training state.")
    weights: dict[str, Tensor] = {}
    for key, tensor in stored.items():
        for pattern, replacement in _KEY_RENAMES:
            key = re.sub(pattern, replacement, str(key))
        if key in weights:
            raise UserError(f"{name} contains {key} twice, under both key layouts.")
        weights[key] = tensor
    weights.pop(_UNUSED_MASK_KEY, None)
    for key in ("wte.weight", "block.mlp.0.weight"):
        if key not in weights or weights[key].ndim != 2:
            raise UserError(f"{name} is not a looped transformer: the matrix {key} is missing.")
    return weights


def infer_config(path: Path, weights: dict[str, Tensor], overrides: dict[str, Any]) -> LoopedTransformerConfig:
    """Take each field from `overrides`, the tensors' shapes, or a config.json in the same directory, in that order."""
    vocab_size, width = weights["wte.weight"].shape
    shapes = {"vocab_size": vocab_size, "hidden_size": width, "intermediate_size": len(weights["block.mlp.0.weight"])}
    saved_fields = read_config_fields(path.parent / CONFIG_NAME)
    fields = (saved_fields if shapes.items() <= saved_fields.items() else {}) | shapes | overrides
    if missing := [name for name in PUBLISHED_SIZES if name not in fields]:
        problem = f"{path.name} does not record {' or '.join(missing)}, and has no matching {CONFIG_NAME}."
        if shapes != PUBLISHED_SHAPES:
            flags = " and ".join(f"--{name}" for name in missing)
            raise UserError(f"{problem} Pass the values used in training (on the command line, {flags}).")
        warnings.warn(f"{problem} Assuming 8, because the shapes are those of the published model.", stacklevel=3)
    return LoopedTransformerConfig(**{"provenance": path.name} | fields)


def read_config_fields(path: str | Path | None) -> dict[str, Any]:
    """Read a config.json. Return `{}` if it is absent or, like the authors', has another `model_type`."""
    if not (path and os.path.isfile(path)):
        return {}
    try:
        fields = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    return fields if isinstance(fields, dict) and fields.get("model_type") == LoopedTransformerConfig.model_type else {}
