"""The checks that decide whether a kernel may run: on its arguments, and once against the reference."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from kuramoto_hf.ops.dispatch import BlockWeights, Gains
from kuramoto_hf.ops.reference import compute_default_block

CHECK_GAINS, CHECK_STEPS = Gains(drive=1.5, coupling=0.8, amplitude=0.4, update=1.2), 2


def list_weight_shapes(width: int, H: int, groups: int) -> tuple[tuple[int, ...], ...]:
    return (4 * H, width), (4 * H,), (H, H), (H, 4, 4), (groups, H), (width, 4 * H + groups), (width,)


def sample_inputs(token_count: int, width: int, H: int, groups: int) -> tuple[Tensor, Tensor, BlockWeights]:
    """Return hidden states with a clipped channel, an output gradient, and weights that give an update of unit scale.

    The model's own weights would not do: with a zero output projection, any kernel is the identity.
    """
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    h, grad_output = sample_normal(token_count, width), sample_normal(token_count, width)
    h[:, 0] *= 10
    shapes = list_weight_shapes(width, H, groups)
    return h, grad_output, BlockWeights(*(sample_normal(*shape) * shape[-1] ** -0.5 for shape in shapes))


def compare_with_reference(
    actual: list[Tensor],
    h: Tensor,
    grad_output: Tensor,
    weights: BlockWeights,
    tolerance: float,
    steps: int = CHECK_STEPS,
) -> None:
    """Raise unless `actual` is the output and, if it has more entries, the gradients of `h` and of the weights."""
    inputs = [tensor.detach().cpu().double().requires_grad_() for tensor in (h, *weights)]
    output = compute_default_block(inputs[0], BlockWeights(*inputs[1:]), CHECK_GAINS, steps)
    expected = [output, *(torch.autograd.grad(output, inputs, grad_output.to(output)) if len(actual) > 1 else ())]
    names = "output", *(f"gradient of {name}" for name in ("h", *BlockWeights._fields))
    for name, value, reference in zip(names[: len(actual)], actual, expected, strict=True):
        error = float((value.detach().cpu() - reference.detach()).norm() / reference.detach().norm())
        if not error <= tolerance:
            raise ArithmeticError(f"the {name} has relative error {error:.2g}, but the tolerance is {tolerance}")


def run_check(description: str, check: Callable[[], None]) -> bool:
    """Return whether `check` passes, and warn if it does not.

    It runs in a new thread, where the caller's autocast, inference mode and checkpointing hooks do not apply.
    """
    with ThreadPoolExecutor(1) as executor:
        error = executor.submit(check).exception()
    if error is not None:
        warnings.warn(f"The {description} is disabled, and the slower reference runs instead: {error}", stacklevel=2)
    return error is None


def are_plain_tensors(h: Tensor, weights: BlockWeights) -> bool:
    """Return whether a kernel may read the tensors by address.

    That requires N = 4, and float32 weights of consistent shapes that are not sharded, offloaded or wrapped.
    """
    # DeepSpeed ZeRO-3 gathers a projection's weights in a hook on its module, which a kernel does not call.
    if h.dtype is torch.float64 or hasattr(weights.input_weight, "ds_id"):
        return False
    if not torch.compiler.is_compiling() and (
        type(h) is not Tensor
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None  # `make_fx` is tracing.
    ):
        return False
    device, groups, H = h.device, weights.M.shape[0], weights.J.shape[0]
    for weight, shape in zip(weights, list_weight_shapes(h.shape[-1], H, groups), strict=True):
        # A sharded parameter passes `isinstance(weight, Parameter)`, but its class is no subclass of it.
        is_plain = type(weight) is Tensor or issubclass(type(weight), torch.nn.Parameter)
        is_dense = is_plain and weight.dtype is torch.float32 and weight.is_contiguous()
        if not is_dense or weight.shape != shape or weight.device != device:
            return False
    return True
