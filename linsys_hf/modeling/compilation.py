"""Compiling one loop with `torch.compile`, with verification and a fallback to eager execution."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from linsys_hf._shared.cuda_graphs import do_outputs_match
from linsys_hf._shared.hardware import has_compiler

# The job size, in state elements times loops, from which compilation saves more time on a GPU than it takes.
MIN_COMPILED_WORK = 1e11
# Loose enough for bfloat16 and for ties in an argmax. The check is for a wrong kernel, not for rounding.
_TOLERANCE = 0.03


def should_compile(device: torch.device, element_count: int, loop_count: float) -> bool:
    """On a CPU, matrix products and attention dominate, and Inductor changes the speed by only a few percent."""
    return device.type == "cuda" and element_count * loop_count >= MIN_COMPILED_WORK and has_compiler(device)


class CompiledFunction:
    """`function`, compiled for static shapes. It runs eagerly if compilation fails or its first result is wrong."""

    def __init__(self, function: Callable[..., Any], **compile_options: Any) -> None:
        self.function = function
        self.compiled: Callable[..., Any] | None = torch.compile(function, dynamic=False, **compile_options)
        self.is_verified = False

    def __call__(self, *args: Any) -> Any:
        if self.compiled is None:
            return self.function(*args)
        # The arguments are cloned because the function may work in place.
        expected = None if self.is_verified else self.function(*tree_map_only(Tensor, Tensor.clone, args))
        try:
            # By default, code compiled before a hook was registered is reused without the hook.
            with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
                outputs = self.compiled(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            self._disable(f"torch.compile failed ({str(error).strip().splitlines()[0]})")
            return self.function(*args)
        if expected is not None and not do_outputs_match(tree_leaves(outputs), tree_leaves(expected), _TOLERANCE):
            self._disable("The compiled loop differs from the eager loop")
            return expected
        self.is_verified = True
        return outputs

    def _disable(self, reason: str) -> None:
        warnings.warn(f"{reason}, so the loop runs uncompiled.", stacklevel=3)
        self.compiled = None
