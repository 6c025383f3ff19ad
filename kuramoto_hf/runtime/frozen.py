"""Fast paths for the frozen base model. They change neither its weights nor its outputs."""

from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from kuramoto_hf.tasks.base import Task
from linsys_hf._shared import matmul


def disable_dropout(model: nn.Module) -> None:
    """Set all dropout rates to zero. Eval mode would also disable checkpointing, and the gradients of some models."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and any(part in name for part in ("dropout", "drop_p", "layerdrop")):
                setattr(module, name, 0.0)


def get_weight(layer: nn.Linear | Conv1D) -> Tensor:
    """Return the `(outputs, inputs)` weight; under CPU autocast, the copy that `use_faster_kernels` has cast."""
    weight = getattr(layer, "autocast_weight", layer.weight) if torch.is_autocast_enabled("cpu") else layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def _apply_linear(layer: nn.Linear | Conv1D, x: Tensor) -> Tensor:
    return matmul.linear(x, get_weight(layer), layer.bias)


def use_faster_kernels(model: nn.Module) -> None:
    """Call this under the autocast in which `model` will run."""
    autocast = torch.is_autocast_enabled("cpu")
    for module in list(model.modules()):
        for name, child in module.named_children():
            # The same formula, in one pass over the tensor instead of eight.
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU(approximate="tanh"))
        if type(module) not in (nn.Linear, Conv1D) or "forward" in vars(module):
            continue
        layer: Any = module
        # Autocast caches only the casts of trainable weights, and would cast frozen ones again at every step.
        if autocast and layer.weight.is_cpu and not layer.weight.requires_grad:
            layer.autocast_weight = layer.weight.detach().to(torch.get_autocast_dtype("cpu"))
        if autocast or matmul.USE_ONEDNN:
            layer.forward = partial(_apply_linear, layer)


def enable_fast_paths(model: PeftModel, task: Task, world_size: int = 1) -> list[str]:
    """Enable the fast paths that `model` supports, and return their descriptions. Call this under autocast."""
    use_faster_kernels(model)
    # On a GPU small passes cost more than they save, and distributed processes must run equally many.
    split_batches = model.device.type == "cpu" and world_size == 1
    return task.enable_fast_paths(model, split_batches=split_batches, get_weight=get_weight)
