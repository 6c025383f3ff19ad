"""Hooks that verify, in the first training steps, that every new block runs and receives a gradient.

Each hook removes itself once its checks have passed.
"""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kuramoto_hf.modeling.entity_block import EntityBlock
from kuramoto_hf.modeling.hooks import AdapterLayer, get_adapter_layers
from kuramoto_hf.tuner.compat import remove_hooks
from linsys_hf._shared.errors import UserError

_REMEDY = "Choose other layers; list_stacks(model) shows them."
_UNCALIBRATED_MESSAGE = (
    "Entity coupling is training without calibration, so it must learn which tokens are names and sentence boundaries. "
    "Pass calibration_data= to inject_kuramoto, or call calibrate_kuramoto before training."
)


@dataclass(eq=False)
class _BlockProbe:
    """A forward hook that records how its block was called."""

    has_run: bool = False
    has_run_with_grad: bool = False
    has_gradient: bool = False
    is_compiled: bool = False
    gradient_log: list[bool] | None = None
    """Created by a forward pass in training, and appended to when the gradient of that pass arrives."""

    def __call__(self, block: nn.Module, args: Any, output: Tensor) -> None:
        self.has_run = True
        if torch.is_grad_enabled():
            self.has_run_with_grad = True
        if torch.compiler.is_compiling():  # A compiled graph cannot report individual gradients.
            self.is_compiled = True
        elif block.training and output.requires_grad:
            if not self.has_gradient and isinstance(block, EntityBlock) and not block.graph.lexicon.is_calibrated:
                warnings.warn(_UNCALIBRATED_MESSAGE, stacklevel=1)
            self.gradient_log = []
            output.register_hook(partial(self._record_gradient, self.gradient_log))

    def _record_gradient(self, gradient_log: list[bool], gradient: Tensor) -> None:
        self.has_gradient = True
        gradient_log.append(True)


def _is_trainable(block: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in block.parameters())


class _UnusedBlockCheck:
    """A forward hook on the model that evaluates the probes of one adapter's blocks."""

    def __init__(self, adapter_name: str, probes: dict[AdapterLayer, _BlockProbe], has_layer_drop: bool) -> None:
        self.adapter_name, self.has_layer_drop = adapter_name, has_layer_drop
        self.entries = [(layer, layer.blocks[adapter_name], probe) for layer, probe in probes.items()]
        self.previous_logs: list[list[bool] | None] = [None] * len(probes)

    def __call__(self, model: nn.Module, args: Any, output: Any) -> None:
        if not (model.training and self.has_layer_drop):
            self._check_blocks_ran(model)
        if torch.compiler.is_compiling():
            return
        if model.training:
            self._check_previous_gradients()
        if all(self._has_passed(block, probe) for _, block, probe in self.entries):
            remove_hooks(model, lambda hook: hook is self)
            for _, block, probe in self.entries:
                if not probe.is_compiled:  # Removing a hook that is part of a graph would recompile it.
                    remove_hooks(block, lambda hook: isinstance(hook, _BlockProbe))

    def _has_passed(self, block: nn.Module, probe: _BlockProbe) -> bool:
        has_trained = probe.has_gradient or (probe.is_compiled and probe.has_run_with_grad)
        return has_trained or (probe.has_run and not _is_trainable(block))

    def _check_blocks_ran(self, model: nn.Module) -> None:
        active = [entry for entry in self.entries if self.adapter_name in entry[0].get_active_adapters()]
        if paths := [layer.path for layer, _, probe in active if not probe.has_run]:
            raise UserError(
                f"The blocks after {', '.join(paths)} did not run in the first forward pass, so they would never "
                "train. Either these inputs do not reach those layers, or the model calls their `forward` directly. "
                "Choose other layers (list_stacks(model) shows them, and any module path is valid), or other inputs."
            )
        # Reentrant checkpointing also runs layers without gradients, but runs them again in the backward pass.
        if not (model.training and torch.is_grad_enabled()) or getattr(model, "is_activation_checkpointing", False):
            return
        if paths := [layer.path for layer, block, p in active if not p.has_run_with_grad and _is_trainable(block)]:
            raise UserError(
                f"The model runs {', '.join(paths)} without gradients, as reversible layers and frozen towers do, so "
                f"blocks there would never train. {_REMEDY}"
            )

    def _check_previous_gradients(self) -> None:
        """Of the blocks that ran in the previous forward pass, either none or all must have received a gradient."""
        logs, self.previous_logs = self.previous_logs, [probe.gradient_log for *_, probe in self.entries]
        paths = []
        for log, (layer, block, probe) in zip(logs, self.entries, strict=True):
            probe.gradient_log = None
            if log is not None and not probe.has_gradient and _is_trainable(block):
                paths.append(layer.path)
        if paths and any(logs):
            raise UserError(
                f"The loss does not depend on the output of {', '.join(paths)}, so blocks there would never train. "
                f"{_REMEDY}"
            )


def _has_layer_drop(model: nn.Module) -> bool:
    """Return whether the model skips layers at random in training."""
    configs = [vars(config) for module in model.modules() if hasattr(config := vars(module).get("config"), "to_dict")]
    return any("layerdrop" in key and value for config in configs for key, value in config.items())


def add_runtime_checks(model: nn.Module, adapter_name: str) -> None:
    probes = {layer: _BlockProbe() for layer in get_adapter_layers(model) if adapter_name in layer.blocks}
    for layer, probe in probes.items():
        layer.blocks[adapter_name].register_forward_hook(probe)
    model.register_forward_hook(_UnusedBlockCheck(adapter_name, probes, _has_layer_drop(model)))


def remove_runtime_checks(model: nn.Module, adapter_name: str) -> None:
    remove_hooks(model, lambda hook: isinstance(hook, _UnusedBlockCheck) and hook.adapter_name == adapter_name)
    for layer in get_adapter_layers(model):
        if adapter_name in layer.blocks:
            remove_hooks(layer.blocks[adapter_name], lambda hook: isinstance(hook, _BlockProbe))
