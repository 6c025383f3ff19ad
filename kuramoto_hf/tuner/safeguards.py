"""Keeping other libraries from changing the frozen base model or the precision of the blocks during training."""

from typing import Any

import torch
from torch import Tensor, nn

from kuramoto_hf.tuner.compat import remove_hooks


def _use_running_statistics(norm: nn.Module, args: Any) -> None:
    """In training mode, a BatchNorm updates its running statistics even if its parameters are frozen."""
    norm.training = False


def set_base_safeguards(model: nn.Module, is_enabled: bool) -> None:
    for path, module in model.named_modules():
        remove_hooks(module, lambda hook: hook is _use_running_statistics)
        if is_enabled and vars(module).get("track_running_stats") and "modules_to_save" not in path.split("."):
            module.register_forward_pre_hook(_use_running_statistics)
        # On some CPUs, the first evaluation makes bitsandbytes repack 4-bit weights for a kernel without a backward.
        if is_enabled and hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


class _FullPrecisionParameter(nn.Parameter):
    """A parameter that ignores `parameter.data = parameter.data.to(narrower_dtype)`."""

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        is_narrower = value.dtype.itemsize < self.dtype.itemsize and not value.is_meta
        if not (is_narrower and value.device == self.device and torch.equal(value, self.data.to(value.dtype))):
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def _restore_parameter_class(block: nn.Module, args: Any) -> None:
    """Optimizers select their fast implementations by the exact parameter class."""
    if block.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        for parameter in block.parameters():
            if type(parameter) is _FullPrecisionParameter:
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]
        remove_hooks(block, lambda hook: hook is _restore_parameter_class)


def keep_full_precision(model: nn.Module, block: nn.Module) -> None:
    """On a quantized base model, keep a trainable block in float32 until its first training step.

    TRL's trainers cast all trainable parameters to bfloat16 there. The block's parameters are much larger than
    LoRA's, so an update at the same learning rate would be below their bfloat16 resolution.
    """
    parameters = [p for p in block.parameters() if p.requires_grad and type(p) is nn.Parameter]
    if parameters and getattr(model, "is_quantized", False):
        for parameter in parameters:
            parameter.__class__ = _FullPrecisionParameter
        block.register_forward_pre_hook(_restore_parameter_class)
