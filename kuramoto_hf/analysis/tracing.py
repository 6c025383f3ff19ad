"""Recording the trajectories of the blocks while a model runs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuramoto_hf.analysis.entity_tracing import TracedEntitySystem
from kuramoto_hf.analysis.released_blocks import ReleasedSystem
from kuramoto_hf.modeling.block import KuramotoBlock
from kuramoto_hf.modeling.config import COUPLING_HEAD_COUNT, check_count
from kuramoto_hf.modeling.hooks import CHILD_NAME
from kuramoto_hf.ops.reference import compute_displacement, compute_order_parameters
from kuramoto_hf.ops.solver import OscillatorSystem, Schedule
from linsys_hf._shared.errors import UserError

MAX_TRACE_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Trace:
    """The trajectory of one call of one block. `...` is the shape of its tokens, such as `(batch, sequence)`.

    Attributes:
        layer: The path of the layer that the block follows.
        adapter: The name of its adapter.
        states: The oscillators after each step, `(steps, ..., H, N)`.
        coupling: The attention weights between tokens, `(batch, heads, tokens, tokens)`, with entity or attention
            coupling.
        order_parameters: The learned r_g after each step, `(steps, ..., groups)`.
        synchrony: The norm of the mean oscillator, from 0 to 1 when all are aligned, `(steps, ...)`.
        energy: −mean_i x_i·(c_i + ½·coupling_i), `(steps, ...)`.
        movement: The maximum displacement of any oscillator in each step, from 0 to 2, `(steps, ...)`.
        change: The norm of the block's update relative to that of the hidden state, `(...)`.
        drive: With entity coupling, the norm of the drive that each token receives, `(...)`. The other fields then
            describe the coupled oscillators, with N = 2, and the heads of `coupling` are match, sentence and readout.
    """

    layer: str
    adapter: str
    states: Tensor
    coupling: Tensor | None
    order_parameters: Tensor
    synchrony: Tensor
    energy: Tensor
    movement: Tensor
    change: Tensor
    drive: Tensor | None = None

    def token_synchrony(self, step: int = -1) -> Tensor:
        """Return the mean cosine between the oscillators of each pair of tokens, `(batch, tokens, tokens)`.

        It is 1 for synchronized tokens. For independent ones it is 0, with a standard deviation of 1 / sqrt(H·N).
        """
        x = self.states[step]
        return torch.einsum("...thn,...shn->...ts", x, x) / x.shape[-2]


class BlockCall(NamedTuple):
    """One call of a block, with all that is needed to iterate its oscillators again."""

    layer: str
    adapter: str
    block: KuramotoBlock
    system: OscillatorSystem | ReleasedSystem
    schedule: Schedule
    h: Tensor
    output: Tensor
    entity_system: TracedEntitySystem | None = None
    """With entity coupling, the coupled oscillators. `system` then has the per-token ones that follow them."""


def _iter_all_blocks(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Like `iter_blocks`, but include the blocks of an exported model, whose child name has a suffix."""
    for path, module in model.named_modules():
        if path.rpartition(".")[2].startswith(CHILD_NAME) and hasattr(module, "blocks"):
            yield from ((module.path, name, block) for name, block in module.blocks.items())


@torch.no_grad()
def record_block_calls(model: nn.Module, inputs: Mapping[str, Any]) -> list[BlockCall]:
    """Run `model(**inputs)` in evaluation mode, and return each call of a block, in order."""
    calls: list[BlockCall] = []

    def record_call(layer: str, adapter: str, block: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        h, cache, entity_system = args[0], kwargs.get("cache"), None
        if cache is not None and cache.get_seq_length() > h.shape[1]:
            raise UserError("trace requires whole sequences for coupled blocks, but inputs contains a filled cache.")
        with torch.autocast(h.device.type, enabled=False):
            if hasattr(block, "build_system"):
                mask, inputs = kwargs.get("attention_mask"), h
                schedule = block.get_schedule() or Schedule(block.steps)
                if hasattr(block, "build_entity_system"):
                    entity_system = TracedEntitySystem(block, kwargs["embeddings"], mask, schedule)
                if "embeddings" in kwargs:
                    inputs = block.add_coupling_update(h, schedule, mask, None, kwargs["embeddings"])
                system = block.build_system(inputs, mask)[0]
            else:
                system, schedule = ReleasedSystem(block, h, kwargs), block.schedule()
        calls.append(BlockCall(layer, adapter, block, system, schedule, h, output, entity_system))

    with ExitStack() as exit_stack:
        for module in model.modules():
            exit_stack.callback(setattr, module, "training", module.training)
        for path, name, block in _iter_all_blocks(model):
            exit_stack.enter_context(block.register_forward_hook(partial(record_call, path, name), with_kwargs=True))
        model.eval()(**inputs)
    if not calls:
        raise UserError("This model has no active Kuramoto blocks to trace.")
    return calls


def _count_trace_elements(call: BlockCall, steps: int) -> int:
    block, token_shape = call.block, call.h.shape[:-1]
    coupling_size = COUPLING_HEAD_COUNT * token_shape[-1] if block.couple_tokens else 0
    return token_shape.numel() * (steps * (block.H * block.N + block.groups + 3) + coupling_size)


def _build_trace(call: BlockCall, steps: int) -> Trace:
    system, token_shape = call.entity_system or call.system, call.h.shape[:-1]
    M = call.block.M if call.entity_system is None else call.entity_system.M
    series: dict[str, list[Tensor]] = {"states": [], "order_parameters": [], "energy": [], "movement": []}
    previous = system.start
    for x in system.iter_states(steps, call.schedule.tolerance):
        order_parameters = compute_order_parameters(M, x).T
        measurements = x.movedim(-1, 0), order_parameters, system.compute_energy(x), compute_displacement(x, previous)
        for values, value in zip(series.values(), measurements, strict=True):
            values.append(value.unflatten(0, token_shape).cpu())
        previous = x
    stacked = {name: torch.stack(values) for name, values in series.items()}
    h = call.h.float()
    return Trace(
        call.layer,
        call.adapter,
        coupling=None if system.interaction is None else system.interaction.compute_weights().cpu(),
        synchrony=stacked["states"].mean(-2).norm(dim=-1),
        change=((call.output.float() - h).norm(dim=-1) / h.norm(dim=-1).clamp_min(1e-30)).cpu(),
        drive=None if call.entity_system is None else call.entity_system.compute_drive_norms().cpu(),
        **stacked,
    )


@torch.no_grad()
def trace(model: nn.Module, inputs: Mapping[str, Any], steps: int | None = None) -> list[Trace]:
    """Run `model(**inputs)` in evaluation mode, and return the trajectory of each call of a block.

    Trajectories begin at the default initial state. `steps` sets their length without changing the model's own pass.
    """
    if steps is not None:
        check_count("steps", steps)
    calls = [(call, steps or call.schedule.steps) for call in record_block_calls(model, inputs)]
    if (count := sum(_count_trace_elements(*each) for each in calls)) > MAX_TRACE_ELEMENTS:
        raise UserError(
            f"This trace would contain {count:,} values; at most {MAX_TRACE_ELEMENTS:,} are supported. Use fewer "
            "tokens or steps."
        )
    return [_build_trace(*each) for each in calls]


@contextmanager
def disable_coupling(model: nn.Module) -> Iterator[None]:
    """Set the coupling between oscillators to zero within the context, both within tokens and between them."""
    weights = [weight for *_, block in _iter_all_blocks(model) for weight in block.get_coupling_weights()]
    originals = [weight.data for weight in weights]
    try:
        for weight in weights:
            weight.data = torch.zeros_like(weight)
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original
