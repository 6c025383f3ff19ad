"""Short forward passes that detect which fast paths leave a causal model's loss unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from kuramoto_hf.tasks.head_loss import LogitTransform

PROBE_LENGTH = 6
# Bounds on `_compute_relative_error`.
EXACT_TOLERANCE, FLOAT32_TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-4, 2e-3, 0.5


def _sample_tokens(model: PeftModel, seed: int) -> Tensor:
    vocab_size = min(model.get_input_embeddings().weight.shape[0], 1000)
    ids = torch.randint(vocab_size // 4, vocab_size, (1, PROBE_LENGTH), generator=torch.Generator().manual_seed(seed))
    return ids.to(model.device)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the maximum difference between logits, divided by their standard deviation over the vocabulary."""
    return float((actual - expected).float().abs().max() / expected.float().std(-1).mean())


def _get_tolerance(model: PeftModel) -> float:
    is_float32 = model.dtype == torch.float32 and not torch.is_autocast_enabled(model.device.type)
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return FLOAT32_TOLERANCE if is_float32 and not uses_tf32 else HALF_PRECISION_TOLERANCE


@contextmanager
def _randomize_zero_weights(model: PeftModel) -> Iterator[None]:
    """A zero-initialized block is the identity function, and would pass every probe."""
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight.ndim and not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in weights:
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.3 / weight.shape[-1] ** 0.5)
        yield
    finally:
        for weight in weights:
            weight.zero_()


@contextmanager
def capture_head_inputs(head: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the inputs of `head`, and run it on the first position only."""
    inputs: list[Tensor] = []

    def capture_input(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        inputs.append(args[0])
        # For a non-contiguous input, torch would copy the head's whole weight.
        return (args[0][:1, :1].clone(memory_format=torch.contiguous_format),)

    with head.register_forward_pre_hook(capture_input):
        yield inputs


@torch.no_grad()
def has_bidirectional_attention(model: PeftModel) -> bool:
    """Return whether logits depend on later tokens, in which case the model could copy its targets."""
    ids = _sample_tokens(model, 0)
    modified_ids = torch.cat([ids[:, :2], _sample_tokens(model, 1)[:, 2:]], dim=1)
    with _randomize_zero_weights(model):
        before, after = (model(input_ids=inputs, use_cache=False).logits[:, :2] for inputs in (ids, modified_ids))
    # Later tokens change the batching of experts and the quantization of activations, and thus the rounding errors.
    if getattr(model, "is_quantized", False):
        return _compute_relative_error(before, after) > HALF_PRECISION_TOLERANCE
    has_experts = any("expert" in name for name, _ in model.named_modules())
    return _compute_relative_error(before, after) > (_get_tolerance(model) if has_experts else EXACT_TOLERANCE)


@torch.no_grad()
def supports_packing(model: PeftModel) -> bool:
    """Return whether concatenated sequences with restarting `position_ids` have the same logits as separate ones."""
    prefix, other_prefix, ids = (_sample_tokens(model, seed) for seed in range(3))
    positions = torch.arange(PROBE_LENGTH, device=model.device).repeat(2, 2)

    def compute_packed_logits(first: Tensor) -> Tensor:
        rows = torch.cat([torch.cat([first, ids], dim=1), torch.cat([ids, first], dim=1)])
        return model(input_ids=rows, position_ids=positions, use_cache=False).logits[:1, PROBE_LENGTH:]

    with _randomize_zero_weights(model):
        separate = model(input_ids=ids, use_cache=False)
        if getattr(separate, "aux_loss", None) is not None:  # It would include the padding, which is not masked.
            return False
        try:
            packed, other_packed = compute_packed_logits(prefix), compute_packed_logits(other_prefix)
        except (TypeError, ValueError, RuntimeError, IndexError):
            return False
    # Both packed passes have the same rounding errors, so comparing them detects a small leak in half precision too.
    is_isolated = _compute_relative_error(packed, other_packed) < EXACT_TOLERANCE
    return is_isolated and _compute_relative_error(packed, separate.logits) < _get_tolerance(model)


@torch.no_grad()
def find_logit_transform(model: PeftModel) -> LogitTransform | None:
    """Return the map from a frozen linear head's output to the logits, or `None` if there is no known one."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or any(weight.requires_grad or weight.is_meta for weight in head.parameters()):
        return None
    ids = _sample_tokens(model, 0)
    # A much wider range than real logits, so that a cap has an effect even if the model's logits are small.
    probe = torch.linspace(-200, 200, head.out_features, device=ids.device).view(1, 1, -1)

    def replace_output(*_: Any) -> Tensor:
        return probe.clone()

    try:
        with capture_head_inputs(head) as inputs, head.register_forward_hook(replace_output):
            logits = model(input_ids=ids, use_cache=False).logits
    except (RuntimeError, IndexError):
        return None
    if len(inputs) != 1 or inputs[0].shape[:-1] != ids.shape or logits.shape != probe.shape:
        return None
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    for transform in LogitTransform(), LogitTransform(scale, getattr(config, "final_logit_softcapping", None)):
        if torch.allclose(transform.apply_(probe.clone()), logits.float(), atol=1e-4):
            return transform
    return None
