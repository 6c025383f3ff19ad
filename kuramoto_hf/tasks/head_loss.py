"""The cross-entropy of a language model, computed from hidden states without materializing the logits.

`F.linear_cross_entropy` has no logit soft cap, and is several times slower for a frozen head on a CPU.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kuramoto_hf.tasks.base import WeightGetter
from linsys_hf._shared.matmul import linear

# The number of logits per tile: small enough for a CPU's cache, or large enough to saturate an accelerator.
CPU_TILE_SIZE, ACCELERATOR_TILE_SIZE = 1 << 20, 1 << 26
MIN_TILE_WIDTH = 1024


@dataclass(frozen=True)
class LogitTransform:
    """Maps the head's output z to the logits `cap * tanh(scale * z / cap)`, or `scale * z` without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, z: Tensor) -> Tensor:
        if self.cap:
            return z.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return z if self.scale == 1 else z.mul_(self.scale)

    def compute_derivative(self, logits: Tensor) -> Tensor | float:
        return self.scale * (1 - (logits / self.cap) ** 2) if self.cap else self.scale


class _HeadLoss(torch.autograd.Function):
    """Computes the loss and its gradient in one pass over the vocabulary, with an online softmax.

    loss = logsumexp(logits) - logits[label]
    d loss / d hidden = sum over tokens of (softmax - one_hot) * derivative * weight[token]
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        labels: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        needs_grad: bool,
    ) -> Tensor:
        hidden, labels = hidden.to(weight.dtype), labels[:, None]
        width = max(MIN_TILE_WIDTH, (CPU_TILE_SIZE if hidden.is_cpu else ACCELERATOR_TILE_SIZE) // len(hidden))
        maximum = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        exp_sum, label_logits = torch.zeros_like(maximum), torch.zeros_like(maximum)
        weighted_sum = torch.zeros_like(hidden, dtype=torch.float32)
        for start in range(0, len(weight), width):
            tile = weight[start : start + width]
            logits = transform.apply_(
                linear(hidden, tile, None if bias is None else bias[start : start + width]).float()
            )
            # The tile of a label is the last one that starts at or before it.
            gathered = logits.gather(1, (labels - start).clamp(0, len(tile) - 1))
            label_logits = torch.where(labels >= start, gathered, label_logits)
            derivative = transform.compute_derivative(logits) if needs_grad else 1.0
            previous_maximum, maximum = maximum, torch.maximum(maximum, logits.amax(1, keepdim=True))
            correction = (previous_maximum - maximum).exp()
            # The clamp avoids denormal numbers, which slow the matmul below on a CPU. `exp` dispatches to MKL, and
            # takes four times as long as `exp2` on AMD processors.
            exponentials = logits.sub_(maximum).clamp_(min=-60).mul_(1 / math.log(2)).exp2_()
            exp_sum = exp_sum * correction + exponentials.sum(1, keepdim=True)
            if needs_grad:
                exponentials = exponentials if transform == LogitTransform() else exponentials.mul_(derivative)
                weighted_sum.mul_(correction).add_(linear(exponentials.to(tile.dtype), tile.T))
        if needs_grad:
            label_term = transform.compute_derivative(label_logits) * weight[labels[:, 0]]
            ctx.save_for_backward(weighted_sum / exp_sum - label_term)
        return (maximum - label_logits + exp_sum.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[:, None] * ctx.saved_tensors[0], None, None, None, None, None


def compute_head_loss(
    hidden: Tensor, labels: Tensor, head: nn.Linear, transform: LogitTransform, get_weight: WeightGetter | None = None
) -> Tensor:
    """Return the loss of each token, for `hidden` of shape `(tokens, hidden_size)` and a frozen `head`."""
    weight = get_weight(head) if get_weight else head.weight
    return _HeadLoss.apply(
        hidden, labels, weight, head.bias, transform, hidden.requires_grad and torch.is_grad_enabled()
    )
