"""Separating a model's tensors into the base model's and an adapter's, under the keys that files use."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from kuramoto_hf.modeling.hooks import CHILD_NAME
from linsys_hf._shared.errors import UserError

PEFT_PREFIX = "base_model.model."
BLOCKS_PATH = f"{CHILD_NAME}.blocks"
# The attributes in which PEFT's wrappers keep the wrapped module.
WRAPPED_MODULE_NAMES = ("base_layer", "original_module")
_TORCH_WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def strip_torch_wrappers(key: str) -> str:
    """Remove the path components that compilation, sharding and activation checkpointing add."""
    return _TORCH_WRAPPER_NAMES.sub("", key)


def is_block_key(key: str) -> bool:
    return f".{BLOCKS_PATH}." in key


def is_inside(key: str, module_paths: Iterable[str] | None) -> bool:
    return any(f"{key}.".startswith(f"{path}.") for path in module_paths or ())


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return all parameters and buffers. Unlike `state_dict`, this does not communicate under FSDP."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {strip_torch_wrappers(key): tensor for key, tensor in named if not key.endswith("_flat_param")}


def select_base_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the base model's tensors, under the keys that they have without adapters."""
    paths = {key: key.split(".") for key in tensors if not is_block_key(key)}
    wrappers = {tuple(p[:i]) for p in paths.values() for i, part in enumerate(p) if part in WRAPPED_MODULE_NAMES}
    return {
        ".".join(part for part in parts if part not in WRAPPED_MODULE_NAMES): tensors[key]
        for key, parts in paths.items()
        if all(part in WRAPPED_MODULE_NAMES for i, part in enumerate(parts) if tuple(parts[:i]) in wrappers)
    }


def select_adapter_tensors(tensors: Mapping[str, Tensor], adapter_name: str) -> dict[str, Tensor]:
    """Return an adapter's blocks, and its `modules_to_save` under the original keys, without the adapter's name."""
    pattern = re.compile(
        rf"(?:(?<=\.{re.escape(BLOCKS_PATH)}\.)|(?<![^.])modules_to_save\.){re.escape(adapter_name)}\."
    )
    return {pattern.sub("", key, count=1): tensor for key, tensor in tensors.items() if pattern.search(key)}


def materialize_offloaded_tensor(model: nn.Module, key: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, the base model's tensor `key`, loading its values if it is offloaded."""
    if not tensor.is_meta:
        return tensor
    try:
        from accelerate.utils import align_module_device
    except ImportError:  # Only accelerate offloads weights, and remote code may run without it.
        return tensor
    *path, name = key.split(".")
    for part in path:
        model = getattr(model, part)
        while wrapped := [child for child_name, child in model.named_children() if child_name in WRAPPED_MODULE_NAMES]:
            model = wrapped[0]
    with align_module_device(model):
        return getattr(model, name).detach()


def check_tensors(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor], source: object) -> None:
    """Raise unless `actual` has exactly the expected keys and shapes. A tied tensor needs only one of its keys."""
    present = {id(tensor) for key, tensor in expected.items() if key in actual}
    problems = [
        *(f"{key} is missing" for key, tensor in expected.items() if id(tensor) not in present),
        *(f"{key} is unexpected" for key in actual if key not in expected),
        *(
            f"{key} has shape {tuple(actual[key].shape)} instead of {tuple(tensor.shape)}"
            for key, tensor in expected.items()
            if key in actual and actual[key].shape != tensor.shape
        ),
    ]
    if problems:
        raise UserError(f"The weights in {source} do not match this model: {format_summary(problems)}.")


def format_summary(items: list[str]) -> str:
    return "; ".join(items[:3]) + (f"; and {len(items) - 3} more" if len(items) > 3 else "")
