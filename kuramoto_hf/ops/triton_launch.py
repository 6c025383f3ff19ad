"""Buffers, grids and tile sizes for the kernels of `triton_kernels.py`. Importing this module imports Triton."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kuramoto_hf.ops import triton_kernels

# Up to this many tokens, too few token tiles exist to occupy a GPU, so the readout is also split along the width.
MAX_DECODE_TOKENS = 64
# The gradients of the projections are split along the tokens until there are about this many programs.
PROJECTION_PROGRAM_COUNT = 264

# By kernel, and by whether the projections run in bfloat16. All fit the 99 KiB of shared memory of sm_86.
LAUNCH_OPTIONS: dict[tuple[str, bool], dict[str, int]] = {
    ("decode", True): {"TOKEN_TILE": 16, "WIDTH_TILE": 64, "num_warps": 8, "num_stages": 2},
    ("forward", True): {"TOKEN_TILE": 64, "WIDTH_TILE": 64, "num_warps": 8, "num_stages": 2},
    ("features", True): {"TOKEN_TILE": 64, "WIDTH_TILE": 64, "num_warps": 8, "num_stages": 2},
    ("dynamics", True): {"TOKEN_TILE": 16, "num_warps": 4, "num_stages": 1},
    ("projections", True): {"TOKEN_TILE": 32, "WIDTH_TILE": 64, "num_warps": 8, "num_stages": 2},
    ("decode", False): {"TOKEN_TILE": 16, "WIDTH_TILE": 32, "num_warps": 4, "num_stages": 2},
    ("forward", False): {"TOKEN_TILE": 16, "WIDTH_TILE": 32, "num_warps": 4, "num_stages": 2},
    ("features", False): {"TOKEN_TILE": 64, "WIDTH_TILE": 32, "num_warps": 8, "num_stages": 2},
    ("dynamics", False): {"TOKEN_TILE": 16, "num_warps": 4, "num_stages": 1},
    ("projections", False): {"TOKEN_TILE": 16, "WIDTH_TILE": 32, "num_warps": 4, "num_stages": 2},
}


def get_constants(name: str, width: int, H: int, groups: int, precision: str) -> dict[str, Any]:
    """Return the compile-time arguments and the compiler options of the kernel `name`."""
    sizes = {"H": H, "GROUPS": groups, "H_TILE": 16 if H <= 16 else 32} | (
        {} if name == "dynamics" else {"WIDTH": width}
    )
    return {**sizes, "PRECISION": precision, **LAUNCH_OPTIONS[name, precision == "bf16"]}


def _count_tiles(size: int, tile_size: int) -> int:
    return -(-size // tile_size)


def launch_forward(
    h: Tensor, saved: Tensor | None, weights: Sequence[Tensor], gains: Sequence[float], steps: int, precision: str
) -> Tensor:
    """Return the block's output, and fill `saved`, `(tokens, 8·H + 4)`, if it is given. All inputs are contiguous."""
    width, (groups, H) = h.shape[-1], weights[4].shape
    token_count, output = h.numel() // width, torch.empty_like(h)
    is_decode = saved is None and token_count <= MAX_DECODE_TOKENS
    constants = get_constants("decode" if is_decode else "forward", width, H, groups, precision)
    width_tiles = _count_tiles(width, constants["WIDTH_TILE"]) if is_decode else 1
    triton_kernels.compute_output[_count_tiles(token_count, constants["TOKEN_TILE"]), width_tiles](
        h, output, saved, *weights, token_count, steps, *gains, SAVE=saved is not None, **constants
    )
    return output


def launch_backward(
    grad_output: Tensor,
    h: Tensor,
    saved: Tensor,
    weights: Sequence[Tensor],
    gains: Sequence[float],
    steps: int,
    precision: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient of `h`, and the flat gradients of the dynamics and of the projections."""
    input_weight, _, J, Om, M, output_weight, output_bias = weights
    width, (groups, H), token_count = h.shape[-1], M.shape, saved.shape[0]
    feature_count = 4 * H + triton_kernels.GROUP_TILE.value

    constants = get_constants("features", width, H, groups, precision)
    workspace = saved.new_empty(token_count, feature_count + 4)
    triton_kernels.compute_feature_gradients[_count_tiles(token_count, constants["TOKEN_TILE"]),](
        grad_output, workspace, output_weight, output_bias, token_count, **constants
    )

    constants = get_constants("dynamics", width, H, groups, precision)
    factor_dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    factors = saved.new_empty(token_count, 4 * H + feature_count, dtype=factor_dtype)
    dynamics_sums = saved.new_empty(_count_tiles(token_count, constants["TOKEN_TILE"]), H * (4 + H + 16 + groups))
    triton_kernels.compute_dynamics_gradients[len(dynamics_sums),](
        saved, workspace, factors, dynamics_sums, J, Om, M, token_count, steps, *gains, **constants
    )

    constants = get_constants("projections", width, H, groups, precision)
    width_tiles = _count_tiles(width, constants["WIDTH_TILE"])
    token_tiles = _count_tiles(token_count, constants["TOKEN_TILE"])
    split_count = max(1, min(token_tiles // 2, PROJECTION_PROGRAM_COUNT // width_tiles))
    grad_h, projection_sums = torch.empty_like(h), saved.new_empty(split_count, width * (8 * H + groups + 1))
    triton_kernels.compute_projection_gradients[width_tiles, split_count](
        h, grad_output, grad_h, saved, workspace, factors, projection_sums, input_weight, token_count, **constants
    )
    return grad_h, dynamics_sums.sum(0), projection_sums.sum(0)
