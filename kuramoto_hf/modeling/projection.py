"""The linear maps into and out of a block."""

from typing import Any

import torch
from torch import Tensor, nn

from kuramoto_hf.ops.dispatch import apply_linear
from kuramoto_hf.ops.reference import upcast_to_float32

# The initialization range does not depend on the width, so an optimizer step at LoRA's usual learning rate always
# changes the weights by the same fraction.
INIT_RANGE = 0.025
# The weights of a `ScaledProjection` are stored divided by its gain, so that the same learning rate suits them.
PROJECTION_GAIN = 3.0


def compute_unit_gain(width: int, init_range: float) -> float:
    """Return the factor that gives a new projection unit variance on normalized hidden states, whose RMS is 1.25."""
    return 1 / (1.25 * init_range * (width / 3) ** 0.5)


class Projection(nn.Module):
    """A linear map. It is not an `nn.Linear`, so that LoRA, quantizers and `init_weights` skip it."""

    def __init__(self, in_features: int, out_features: int, init_range: float, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_features, in_features, **factory))
        self.bias = nn.Parameter(torch.zeros(out_features, **factory))
        if init_range:
            nn.init.uniform_(self.weight, -init_range, init_range)
            nn.init.uniform_(self.bias, -init_range, init_range)

    def forward(self, x: Tensor, scale: Tensor | None = None, tokens_last: bool = False) -> Tensor:
        """Map `(tokens, in_features)` to `(tokens, out_features)`, or to its transpose if `tokens_last`.

        `scale`, `(tokens, 1)`, multiplies the output of each token.
        """
        weight, bias = upcast_to_float32(self.weight), upcast_to_float32(self.bias)
        if tokens_last:
            return apply_linear(weight, x) + bias[:, None]
        if scale is None:
            return apply_linear(x, weight, bias).to(bias.dtype)
        return torch.addcmul(apply_linear(x * scale, weight), scale, bias)


class ScaledProjection(Projection):
    """A projection whose outputs start with standard deviation `std`, for inputs of unit RMS."""

    def __init__(self, inputs: int, outputs: int, std: float, gain: float = PROJECTION_GAIN, **factory: Any) -> None:
        super().__init__(inputs, outputs, std * (3 / inputs) ** 0.5 / gain, **factory)
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return (super().forward(x.flatten(0, 1)) * self.gain).view(*x.shape[:2], -1)
