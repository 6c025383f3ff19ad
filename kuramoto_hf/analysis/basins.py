"""A basin map of a block: the final state and the convergence time for each initial state on a plane."""

import torch
from torch import Tensor

from kuramoto_hf.analysis.tracing import BlockCall
from kuramoto_hf.ops.reference import normalize_oscillators
from linsys_hf import basin

READOUT_DIRECTION_COUNT = 3


@torch.no_grad()
def compute_block_basin(call: BlockCall, res: int, steps: int) -> basin.Field:
    """Map a plane through the default initial state that extends twice its norm to each side.

    A token's outcome is the signs of its state along the three directions that change the block's update most.
    """
    system, block = call.system, call.block
    origin = system.start.expand_as(system.drive).permute(2, 0, 1).contiguous()
    weights = block.out.weight[:, : block.H * block.N].to(origin)
    directions = torch.linalg.svd(weights, full_matrices=False).Vh[:READOUT_DIRECTION_COUNT]
    bit_values = 2 ** torch.arange(len(directions), device=origin.device)

    def compute_step(state: Tensor) -> Tensor:
        """Step a state of shape `(tokens, H, N)`, after projecting it onto the unit spheres."""
        x = normalize_oscillators(state.permute(1, 2, 0))
        return normalize_oscillators(system.compute_step(x)).permute(2, 0, 1)

    def compute_readout(states: Tensor) -> Tensor:
        return ((states.flatten(2) @ directions.T > 0) * bit_values).sum(-1)

    window = {"res": res, "half_width": 2 * float(origin.norm()), "loops": steps}
    name = f"the block after {call.layer}"
    return basin.settle_map(torch.vmap(compute_step), compute_readout, origin, name=name, **window)  # type: ignore[arg-type]
