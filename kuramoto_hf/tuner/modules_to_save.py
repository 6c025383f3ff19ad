"""Resolving `modules_to_save`: the modules that the user lists, new heads, and the modules tied to them."""

from collections.abc import Collection, Iterable

from torch import nn
from transformers import PreTrainedModel

from kuramoto_hf.modeling.hooks import CHILD_NAME
from kuramoto_hf.storage.backbone import find_missing_backbone_keys
from kuramoto_hf.storage.weights import format_summary, get_named_tensors, is_inside, select_base_tensors
from linsys_hf._shared.errors import UserError

# PEFT adds these for a task type, whether or not the model has them.
_TASK_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs")


def check_backbone_is_pretrained(model: nn.Module, new_keys: list[str], allowed_names: Collection[str]) -> None:
    """Raise if any of the randomly initialized `new_keys` is in the backbone and outside `allowed_names`."""
    unexpected = [key for key in new_keys if not any(f".{name}." in f".{key}." for name in allowed_names)]
    if isinstance(model, PreTrainedModel) and (missing := find_missing_backbone_keys(model, unexpected, ())):
        raise UserError(
            f"The checkpoint of this {type(model).__name__} lacks backbone weights, which were randomly initialized: "
            f"{format_summary(missing)}. If it stores them under another prefix, load it with "
            f"from_pretrained(..., key_mapping={{'^model.': '{model.base_model_prefix}.'}}). To train new modules "
            "from scratch, list them in modules_to_save."
        )


def resolve_modules_to_save(
    model: nn.Module, names: Iterable[str], new_keys: list[str], target_paths: Iterable[str], has_task_type: bool
) -> list[str]:
    """Return the full paths of the modules of which an adapter trains its own copy."""
    modules = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if not {"modules_to_save", "original_module", CHILD_NAME} & set(path.split("."))
    }
    tensors = select_base_tensors(get_named_tensors(model))
    parameters = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    selected: set[str] = set()
    for name in names:
        matches = {path for path in modules if f".{path}".endswith(f".{name}")}
        if not matches and not (has_task_type and name in _TASK_HEADS):
            children = ", ".join(child for child, _ in model.named_children())
            raise UserError(f"modules_to_save contains {name!r}, which matches no module. The model has {children}.")
        selected |= matches

    # A module trains if all of its parameters are new. A new parameter in a loaded module stays frozen, and is saved.
    new_key_set = set(new_keys)
    for owner in {key.rpartition(".")[0] for key in new_keys} - {""}:
        is_callable = type(modules[owner]).forward is not nn.Module.forward
        if is_callable and all(key in new_key_set for key in parameters if is_inside(key, [owner])):
            selected.add(owner)

    tied_ids = {id(tensor) for key, tensor in parameters.items() if is_inside(key, selected)}
    selected |= {key.rpartition(".")[0] for key, tensor in parameters.items() if id(tensor) in tied_ids} - {""}
    outermost = sorted(path for path in selected if not is_inside(path, selected - {path}))

    is_meta_model = all(tensor.is_meta for tensor in parameters.values())
    for path in outermost:
        if targets := [target for target in target_paths if is_inside(target, [path])]:
            raise UserError(
                f"modules_to_save selects {path}, which contains the block after {targets[0]}. List its submodules."
            )
        if type(modules[path]).forward is nn.Module.forward:
            raise UserError(f"modules_to_save selects {path}, which is only a container. List its submodules.")
        if not is_meta_model and any(parameter.is_meta for parameter in modules[path].parameters()):
            raise UserError(f"{path} must be trained, but it is offloaded. Assign it a device in device_map.")
    return outermost
