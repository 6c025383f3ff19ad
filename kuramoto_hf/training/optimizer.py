"""Optimizer groups: Muon for the adapter's projections, AdamW for its other parameters, and a rate for the head."""

from collections import defaultdict
from typing import Any, NamedTuple

from peft import PeftModel
from torch import nn

from kuramoto_hf.storage.backbone import list_head_names
from kuramoto_hf.tasks.base import find_output_layer

# The free dynamics are scaled for LoRA's typical rates. The others have weights of another magnitude.
LEARNING_RATES = {"free": 4e-4, "stable": 6e-3, "original": 6e-3}
HEAD_LEARNING_RATE = 6e-3
# With this update norm, the best learning rate of Muon equals that of AdamW, for blocks and for LoRA.
MUON_OPTIONS = {"muon": True, "momentum": 0.8, "rms": 0.5}


class _GroupKey(NamedTuple):
    """Groups are sorted by this key, and a saved optimizer state depends on their order."""

    is_head: bool
    uses_muon: bool
    skips_weight_decay: bool
    scale: float


def _get_head_parameters(model: PeftModel) -> set[nn.Parameter]:
    """A language model's head is pretrained, and does not count."""
    base = model.get_base_model()
    names = [] if base.can_generate() else list_head_names(base)
    return {parameter for name in names for parameter in base.get_submodule(name).parameters()}


def create_parameter_groups(
    model: PeftModel,
    decayed_names: list[str],
    weight_decay: float,
    head_learning_rate: float,
    use_muon: bool,
    output_scale: float = 1.0,
) -> list[dict[str, Any]]:
    """Group the trainable parameters by their update rule.

    Args:
        decayed_names: the parameters to which `weight_decay` applies.
        output_scale: multiplies the learning rate of the head's last layer, which is like standardizing its targets.
    """
    output_parameters = set(find_output_layer(model).parameters()) if output_scale != 1 else set()
    head_parameters, decayed = _get_head_parameters(model), set(decayed_names)
    groups: dict[_GroupKey, list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_projection = name.endswith(".weight") and parameter.ndim == 2 and ".modules_to_save." not in name
            scale = output_scale if parameter in output_parameters else 1
            key = _GroupKey(parameter in head_parameters, use_muon and is_projection, name not in decayed, scale)
            groups[key].append(parameter)
    return [
        {
            "params": groups[key],
            "weight_decay": 0.0 if key.skips_weight_decay else weight_decay / key.scale,
            **({"lr": head_learning_rate * key.scale} if key.is_head else MUON_OPTIONS if key.uses_muon else {}),
        }
        for key in sorted(groups)
    ]
