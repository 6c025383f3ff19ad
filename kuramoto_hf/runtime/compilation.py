"""Compiling each layer of a model together with its blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from linsys_hf._shared.hardware import has_compiler

# In operations rather than measured time, so that a command always takes the same path. On a CPU, compilation takes
# half a minute and gains a few percent, so the threshold is about an hour of training; on a GPU, a few minutes.
MIN_FLOP_TO_COMPILE = {"cpu": 5e14, "cuda": 2e16}
# Fused operations round less often, which is visible in half precision.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.02, 0.25
# Each combination of layer type, input gradient, attention mask and single-example batch has its own graph. Beyond
# Dynamo's default limit of 8, layers would run eagerly.
MAX_GRAPH_COUNT = 32


class CompilationError(Exception):
    pass


def should_compile(flop: float, device: torch.device) -> bool:
    return flop >= MIN_FLOP_TO_COMPILE.get(device.type, float("inf")) and has_compiler(device)


def _call_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run `layer.forward` and its hooks, which include the blocks, in one traceable function."""
    return layer._call_impl(*args, **kwargs)


def _dispatch_call(layer: nn.Module, compiled: Callable[..., Any], strict: bool, /, *args: Any, **kwargs: Any) -> Any:
    # Evaluation and generation are short, and each would need its own compilation.
    if not layer.training:
        return _call_layer(layer, *args, **kwargs)
    with torch._dynamo.config.patch(suppress_errors=not strict, recompile_limit=MAX_GRAPH_COUNT):
        return compiled(layer, *args, **kwargs)


def compile_layers(model: nn.Module, compute_loss: Callable[[], Tensor], *, strict: bool) -> None:
    """Compile the layers for training. Equal layers share one graph, so the time does not grow with the depth.

    Args:
        compute_loss: runs `model` on a few examples, to compare the compiled loss and gradient with the eager ones.
        strict: whether a later failure, on another batch shape, raises instead of falling back to the eager layer.

    Raises:
        CompilationError: if compilation fails or changes the loss or the gradient. `model` is then unchanged.
    """
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise CompilationError("the model has no GradientCheckpointingLayer.")
    eager_loss, eager_gradient = _compute_loss_and_gradient(model, compute_loss)
    compiled = torch.compile(_call_layer, dynamic=True)

    def install_calls(strict: bool) -> None:
        for layer in layers:  # The attribute that `nn.Module.compile` sets.
            layer._compiled_call_impl = partial(_dispatch_call, layer, compiled, strict)

    try:
        install_calls(strict=True)
        # With the eager random number generator, so that dropout has the same masks as above.
        with torch._inductor.config.patch(fallback_random=True):
            loss, gradient = _compute_loss_and_gradient(model, compute_loss)
        is_loss_close = torch.isclose(loss, eager_loss, rtol=LOSS_TOLERANCE, atol=LOSS_TOLERANCE)
        if not (is_loss_close and (gradient - eager_gradient).norm() <= GRADIENT_TOLERANCE * eager_gradient.norm()):
            raise RuntimeError("the compiled loss or gradient differs from the eager one.")
    except RuntimeError as error:
        for layer in layers:
            layer._compiled_call_impl = None
        raise CompilationError(str(error).partition("\n\n")[0]) from error
    install_calls(strict)


def _compute_loss_and_gradient(model: nn.Module, compute_loss: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    with torch.random.fork_rng(devices=[parameters[0].device] if parameters[0].is_cuda else []):
        loss = compute_loss()
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])
