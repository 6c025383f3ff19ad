"""The step count of a call: the block's own, one sampled for training, or an override from `settle_steps`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

from kuramoto_hf.modeling.config import check_count
from kuramoto_hf.ops.solver import Schedule
from linsys_hf._shared.errors import UserError


class _OverrideContext:
    """One `settle_steps` context."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule: Schedule | None = schedule
        """`None` after the context has exited, for asyncio tasks that were created within it and outlive it."""
        # Dynamo specializes on an integer in a global, but treats a size as dynamic once it has changed.
        self.step_marker = torch.empty(schedule.steps + 1, 0, device="cpu")
        self.members: list[ScheduleOverrides] = []


# Contexts are keyed by the lowest unused integer and not by identity, so that the guards of compiled code are the same
# for every block and for consecutive contexts.
_OPEN_CONTEXTS: dict[int, _OverrideContext] = {}
_ACTIVE_CONTEXTS: ContextVar[dict[int, _OverrideContext]] = ContextVar("settle_steps")


class ScheduleOverrides:
    """The `settle_steps` contexts that apply to one block, in any thread or task."""

    def __init__(self) -> None:
        self.contexts: dict[int, list[nn.Module]] = {}
        """For the key of each open context, the enclosing modules whose checkpointing would run the block again."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ScheduleOverrides, ()  # A pickled block is outside every context.

    def __deepcopy__(self, memo: object) -> "ScheduleOverrides":
        """Return a copy that is in the same contexts until they exit."""
        copied = ScheduleOverrides()
        for key, context in _ACTIVE_CONTEXTS.get({}).items():
            if key in self.contexts and context.schedule is not None:
                copied.contexts[key] = self.contexts[key]
                context.members.append(copied)
        return copied

    def get_schedule(self, training: bool) -> Schedule | None:
        """Return the schedule of the innermost context in this thread or task, if there is one."""
        if not self.contexts or (active := _ACTIVE_CONTEXTS.get(None)) is None:
            return None
        for key, enclosing_modules in reversed(list(self.contexts.items())):
            if key not in active or (schedule := active[key].schedule) is None:
                continue
            if training and any(getattr(module, "gradient_checkpointing", True) for module in enclosing_modules):
                raise UserError(
                    "Gradient checkpointing repeats this block in the backward pass, where settle_steps may no longer "
                    "apply. Inject blocks after whole layers, disable checkpointing, or train with steps= instead."
                )
            return Schedule(active[key].step_marker.shape[0] - 1, schedule.tolerance, schedule.starts, schedule.seed)
        return None

    @staticmethod
    @contextmanager
    def apply(schedule: Schedule, members: Mapping["ScheduleOverrides", list[nn.Module]]) -> Iterator[None]:
        """Open a context. It is a method because each copy of the remote code has its own context variable."""
        context = _OverrideContext(schedule)
        key = next(key for key in itertools.count() if _OPEN_CONTEXTS.setdefault(key, context) is context)
        token = _ACTIVE_CONTEXTS.set({**_ACTIVE_CONTEXTS.get({}), key: context})
        for member, enclosing_modules in members.items():
            member.contexts[key] = enclosing_modules
            context.members.append(member)
        try:
            yield
        finally:
            context.schedule = None
            for member in context.members:
                del member.contexts[key]
            del _OPEN_CONTEXTS[key]
            _ACTIVE_CONTEXTS.reset(token)


class _ReleasedRequest(NamedTuple):
    schedule: Schedule
    enclosing: list[nn.Module]


@contextmanager
def _apply_to_released_blocks(schedule: Schedule, members: Mapping[Any, list[nn.Module]]) -> Iterator[None]:
    """Open a context for blocks built by the remote code that release 0.3.0 published."""
    variable = next(iter(members)).current
    requests = {member: _ReleasedRequest(schedule, enclosing) for member, enclosing in members.items()}
    with ExitStack() as exit_stack:
        exit_stack.callback(variable.reset, variable.set({**variable.get({}), **requests}))
        for member in members:
            member.open.append(None)
            exit_stack.callback(member.open.pop)
        yield


def _find_blocks(module: nn.Module, enclosing_modules: list[nn.Module]) -> Iterator[tuple[Any, list[nn.Module]]]:
    # Classes are matched by name: remote code has its own copies, and torch's wrapper is private.
    class_names = {cls.__name__ for cls in type(module).__mro__}
    if class_names & {"OscillatorBlock", "KuramotoBlock"}:
        yield module, enclosing_modules
    for name, child in module.named_children():
        # A layer's own block runs in a hook, which is outside the layer's checkpoint.
        is_layer_part = "GradientCheckpointingLayer" in class_names and not name.startswith("kuramoto")
        is_checkpointed = is_layer_part or "CheckpointWrapper" in class_names
        yield from _find_blocks(child, [*enclosing_modules, module] if is_checkpointed else enclosing_modules)


@contextmanager
def settle_steps(
    model: nn.Module, steps: int, *, tolerance: float = 0.0, starts: int = 1, seed: int = 0
) -> Iterator[None]:
    """Run every block in `model` for `steps` steps within the context, in this thread or task only.

    Args:
        tolerance: Stop a token after the first step in which no oscillator moved more than this distance. A token
            waits for all tokens that it is coupled to, so in an encoder each sequence stops as a whole.
        starts: The number of initial states: the default one and `starts − 1` random ones. The final state with the
            lowest energy is kept.
        seed: The seed of the random initial states.
    """
    check_count("steps", steps)
    check_count("starts", starts)
    if not isinstance(tolerance, (int, float)) or not 0 <= tolerance < math.inf:
        raise UserError(f"tolerance must be a finite number of at least 0, not {tolerance!r}.")
    schedule = Schedule(int(steps), tolerance, int(starts), int(seed))
    members_by_class: dict[type, dict[Any, list[nn.Module]]] = defaultdict(dict)
    for block, enclosing_modules in _find_blocks(model, []):
        members_by_class[type(block.requests)][block.requests] = enclosing_modules
    if not members_by_class:
        raise UserError("This model has no Kuramoto blocks; call inject_kuramoto or load_kuramoto first.")
    with ExitStack() as exit_stack:
        for cls, members in members_by_class.items():
            exit_stack.enter_context(getattr(cls, "apply", _apply_to_released_blocks)(schedule, members))
        yield


def set_step_sampling(model: nn.Module, enabled: bool | None) -> None:
    """Choose when the coupled blocks in `model` sample their step count and drive noise in training mode.

    Args:
        enabled: `True` samples in every forward pass, for a supervised trainer that computes the loss itself, such
            as TRL's `SFTTrainer`. `False` never samples. `None`, the default, samples only if the model computes its
            own loss from `labels`, so that the passes that DPO or GRPO compare all use the same dynamics.
    """
    for block, _ in _find_blocks(model, []):
        block.step_sampling = enabled


def sample_training_schedule(steps: int, grad_steps: int, noise: float = 0.0) -> Schedule:
    """Sample the step count of one forward pass from the global CPU generator, which Trainer seeds and restores.

    Let `k = min(grad_steps or steps, steps)`. With probability 0.5 the count is uniform in `[k - k // 4, k]`, and
    otherwise in `[k + 1, 3 * steps]`. Without the long rollouts, all tokens synchronize at large step counts and the
    state loses its information.
    """
    short = min(grad_steps or steps, steps)
    coin, fraction = torch.rand(2, device="cpu").unbind()
    low, high = torch.where(coin < 0.5, short + 1, short - short // 4), torch.where(coin < 0.5, 3 * steps, short)
    count: Any = low + (fraction * (high - low + 1)).long()
    return Schedule(count if torch.compiler.is_compiling() else int(count), noise=noise)
