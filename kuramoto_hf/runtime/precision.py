"""Choosing a precision that suits the hardware and the model."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from linsys_hf._shared.errors import UserError
from linsys_hf._shared.hardware import has_fast_bfloat16

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
HALF_DTYPES = tuple(AUTOCAST_DTYPES.values())
# The largest changes that bfloat16 may cause in the loss, and in the last hidden states relative to their standard
# deviation. distilgpt2, SmolLM2 and MiniLM stay within 0.03 and 0.04; pythia-160m exceeds 0.2 and 0.25.
LOSS_TOLERANCE, HIDDEN_STATE_TOLERANCE = 0.04, 0.1


@dataclass(frozen=True)
class ComputeSettings:
    """Where a model runs, and under which autocast: `mixed_precision` is "no", "bf16" or "fp16"."""

    device: torch.device
    mixed_precision: str = "no"

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = AUTOCAST_DTYPES.get(self.mixed_precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def resolve_base_dtype(self, requested_dtype: str, config: PreTrainedConfig) -> torch.dtype:
        """Return the dtype of the frozen weights. "auto" never casts them to a lower precision."""
        if requested_dtype != "auto":
            return getattr(torch, requested_dtype)
        usable = (torch.bfloat16,) if self.device.type == "cpu" else HALF_DTYPES
        return config.dtype if self.mixed_precision == "bf16" and config.dtype in usable else torch.float32


def is_automatic(flags: dict[str, Any]) -> bool:
    """Return whether neither the user nor `accelerate launch` has chosen a precision."""
    set_by_launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    return flags.get("dtype", "auto") == "auto" and not flags.keys() & {"bf16", "fp16"} and not set_by_launcher


def resolve_autocast_flags(flags: dict[str, Any], use_cpu: bool) -> dict[str, bool]:
    """Return the `bf16` and `fp16` flags, where they follow from the others."""
    dtype = flags.get("dtype", "auto")
    if use_cpu and (dtype == "float16" or flags.get("fp16")):
        raise UserError("float16 requires a GPU. On a CPU, pass --dtype float32 or --dtype bfloat16.")
    if is_automatic(flags):
        # float16 is never chosen automatically, because models trained in bfloat16 overflow in it.
        return {"bf16": has_fast_bfloat16(use_cpu)}
    if dtype == "auto" or flags.keys() & {"bf16", "fp16"}:
        return {}
    return {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}


def _upcast_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


class _Float32Mode(TorchFunctionMode):
    """Runs a half-precision model in float32, upcasting one weight at a time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: _upcast_argument(value) for name, value in (kwargs or {}).items()}
        return function(*map(_upcast_argument, args), **kwargs)


@torch.no_grad()
def is_accurate_in_bfloat16(model: PeftModel, compute_loss: Callable[[], Tensor]) -> bool:
    """Return whether bfloat16 autocast keeps `compute_loss()` and the hidden states within their tolerances."""

    def run_model(precision: AbstractContextManager[Any]) -> tuple[float, list[Tensor]]:
        # The hidden states are compared too, because the loss of a new head hardly depends on them.
        hidden_states: list[Tensor] = []

        def record_output(module: nn.Module, args: Any, output: Any) -> None:
            # A model such as T5 is its own `base_model`, and returns its loss first.
            hidden_states.append((output[0] if output[0].ndim else output[1]).flatten(0, -2))

        with precision, model.get_base_model().base_model.register_forward_hook(record_output):
            return float(compute_loss()), hidden_states

    try:
        expected_loss, expected_states = run_model(_Float32Mode())
        loss, states = run_model(torch.autocast(model.device.type, torch.bfloat16))
    except RuntimeError:  # An operation that does not accept mixed dtypes.
        return False
    return abs(loss - expected_loss) <= max(LOSS_TOLERANCE, expected_loss / 100) and all(
        (actual - expected).norm() <= HIDDEN_STATE_TOLERANCE * (expected - expected.mean(0)).norm()
        for actual, expected in zip(states, expected_states, strict=True)
    )
