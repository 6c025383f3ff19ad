"""The equations of the oscillators. Every kernel is tested against them.

A state `x` contains H unit vectors of N components for each token. Its shape is `(H, N, tokens)`: with the long axis
innermost, the coupling is one matrix product and the pointwise operations vectorize fully.

    y_i = c_i + Σ_j J_ij x_j + Σ_j Jq_ij quarter_turn(x_j) + the coupling to other tokens
    z_i = x_i + dt·(A_i x_i + y_i)
    x_i <- z_i / |z_i|

Every `drive` argument is dt·c.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kuramoto_hf.ops.dispatch import BlockWeights, Gains, apply_linear

# These keep the gradients of a norm, of an order parameter and of the input normalization finite at zero.
SQUARED_NORM_EPS, SQUARED_ORDER_EPS, MIN_INPUT_SCALE = 1e-24, 1e-8, 1e-6
# Pretrained hidden states have a few outlier channels, which would dominate the drive without clipping.
INPUT_LIMIT = 4.0


class StepWeights(NamedTuple):
    """The linear maps of one step."""

    coupling: Tensor  # dt·J, (H, H)
    frustration: Tensor | None  # dt·Jq, (H, H)
    rotation: Tensor  # I + dt·A, (H, N, N)


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Cast half precision to float32, and leave float32 and float64 unchanged."""
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def normalize_hidden_states(h: Tensor) -> tuple[Tensor, Tensor]:
    """Return `clip(h / scale, ±INPUT_LIMIT)` and `scale`, the mean absolute value of each token.

    Updates are multiplied by `scale`, so one learning rate suits layers whose states differ by orders of magnitude.
    """
    scale = h.abs().mean(-1, keepdim=True).clamp_min(MIN_INPUT_SCALE)
    return F.hardtanh(h / scale, -INPUT_LIMIT, INPUT_LIMIT), scale


def cast_output(output: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `output` to `dtype`. In float16 it saturates instead of overflowing."""
    if dtype == torch.float16:
        output = output.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return output.to(dtype)


def add_update(h: Tensor, update: Tensor) -> Tensor:
    return cast_output(h + update.view(h.shape), h.dtype)


def compute_inner_products(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def normalize_oscillators(z: Tensor) -> Tensor:
    return z * compute_inner_products(z, z).clamp_min(SQUARED_NORM_EPS).rsqrt()


def rotate_quarter_turn(x: Tensor) -> Tensor:
    """Map each pair of components `(a, b)` to `(−b, a)`."""
    return torch.stack((-x[:, 1::2], x[:, 0::2]), dim=2).view(x.shape)


def compute_displacement(x: Tensor, previous: Tensor) -> Tensor:
    """Return the maximum distance that any oscillator of each token has moved, `(tokens,)`."""
    difference = x.detach() - previous.detach()
    return compute_inner_products(difference, difference)[:, 0].amax(0).sqrt()


def mix_oscillators(matrix: Tensor, x: Tensor) -> Tensor:
    """Return Σ_j matrix_ij x_j."""
    return apply_linear(matrix, x.flatten(1).T).view(matrix.shape[0], x.shape[1], -1)


def compute_order_parameters(M: Tensor, x: Tensor) -> Tensor:
    """Return r_g = |Σ_i M_gi x_i|, `(groups, tokens)`."""
    mixed = mix_oscillators(M, x)
    square = compute_inner_products(mixed, mixed)[:, 0] + SQUARED_ORDER_EPS
    return square * square.rsqrt()  # MKL's sqrt is many times slower.


def compute_features(state: Tensor, M: Tensor, x: Tensor) -> Tensor:
    """Return the input of the output projection: `state` and the order parameters of `x`, `(tokens, H·N + groups)`."""
    return torch.cat((state.flatten(0, 1), compute_order_parameters(M, x))).T


def prepare_step_weights(J: Tensor, Jq: Tensor | None, Om: Tensor, gain: float, cap: float | None) -> StepWeights:
    """Multiply the parameters by `gain`, and scale each oscillator's to Σ_j |J_ij| + Σ_j |Jq_ij| + |A_i| ≤ cap."""
    A = Om - Om.transpose(1, 2)
    scale = J.new_full((1, 1), gain)
    if cap is not None:
        rows = J if Jq is None else torch.cat((J, Jq), dim=1)
        norms = gain * (rows.abs().sum(1) + torch.linalg.vector_norm(A, dim=(1, 2)))
        scale = (scale * cap) / norms.clamp_min(cap)[:, None]
    rotation = torch.addcmul(torch.eye(A.shape[-1], dtype=A.dtype, device=A.device), A, scale[..., None])
    return StepWeights(J * scale, None if Jq is None else Jq * scale, rotation)


def compute_field(weights: StepWeights, x: Tensor, drive: Tensor) -> Tensor:
    """Return dt·y."""
    y = drive + mix_oscillators(weights.coupling, x)
    return y if weights.frustration is None else y + mix_oscillators(weights.frustration, rotate_quarter_turn(x))


def compute_unnormalized_step(weights: StepWeights, x: Tensor, drive: Tensor, is_tangent: bool = False) -> Tensor:
    """Return z, whose direction is the next state.

    `is_tangent` projects y onto the tangent space of x, as the original block does. Both forms have the same fixed
    points. The unprojected form equals the tangent form with step size dt / (1 + dt·x·y), so it cannot overshoot.
    """
    y = compute_field(weights, x, drive)
    if is_tangent:
        y = torch.addcmul(y, compute_inner_products(x, y), x, value=-1)
    return torch.baddbmm(y, weights.rotation, x.expand_as(y))


def compute_energy(weights: StepWeights, x: Tensor, drive: Tensor, token_term: Tensor | float, dt: float) -> Tensor:
    """Return −mean_i x_i·(c_i + ½·coupling_i), `(tokens,)`. `token_term` is dt times the coupling to other tokens."""
    return -compute_inner_products(x, compute_field(weights, x, drive) + drive + token_term).mean((0, 1)) / (2 * dt)


def compute_default_block(h: Tensor, weights: BlockWeights, gains: Gains, steps: int) -> Tensor:
    """Return the output of a block with free dynamics and independent tokens: the specification of the kernels."""
    u, scale = normalize_hidden_states(h.reshape(-1, h.shape[-1]).to(weights.J.dtype))
    z = c = apply_linear(u, weights.input_weight, weights.input_bias).T.reshape(*weights.Om.shape[:2], -1)
    step_weights = prepare_step_weights(weights.J, None, weights.Om, gains.coupling, None)
    for _ in range(steps):
        z = compute_unnormalized_step(step_weights, normalize_oscillators(z), c * gains.drive)
    features = compute_features(z * gains.amplitude, weights.M, normalize_oscillators(z))
    return add_update(h, apply_linear(features, weights.output_weight, weights.output_bias) * (scale * gains.update))
