"""Resolving the `layers` argument to module paths and output widths."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from torch import nn

from kuramoto_hf.modeling.config import BlockSettings
from kuramoto_hf.modeling.hooks import CHILD_NAME, Target
from kuramoto_hf.tuner.defaults import select_default_layers
from kuramoto_hf.tuner.layer_discovery import Stack, infer_target, list_stacks
from linsys_hf._shared.errors import UserError

logger = logging.getLogger(__name__)

Layer = int | str | range | slice
Layers = Layer | Iterable[Layer] | None

_INDEX = re.compile(r"[-+]?\d{1,9}", re.ASCII)
_SLICE = re.compile(r"(-?\d{1,9})?:(-?\d{1,9})?(?::(\d{1,9}))?", re.ASCII)


def _parse_entry(entry: object) -> Layer:
    if isinstance(entry, str):
        entry = entry.strip()
        if _INDEX.fullmatch(entry):
            return int(entry)
        if match := _SLICE.fullmatch(entry):
            return slice(*(None if part is None else int(part) for part in match.groups()))
        return slice(None) if entry == "all" else entry
    if isinstance(entry, Integral) and not isinstance(entry, bool):
        return int(entry)
    if isinstance(entry, (range, slice)):
        return entry
    raise UserError(f"layers takes indices, ranges, 'all' and module paths, not {entry!r}.")


def _parse_layers(layers: Layers) -> list[Layer]:
    is_single = isinstance(layers, (str, range)) or not isinstance(layers, Iterable)
    entries: list[object] = [layers] if is_single else list(layers)  # type: ignore[arg-type]
    parts = [part for entry in entries for part in (entry.split(",") if isinstance(entry, str) else [entry])]
    return [_parse_entry(part) for part in parts if not isinstance(part, str) or part.strip()]


def _format_stacks(stacks: list[Stack]) -> str:
    return "; ".join(map(str, stacks)) or "none"


def _select_stack(stacks: list[Stack], name: str | None) -> Stack:
    if not stacks:
        raise UserError("This model has no stack of layers. Pass module paths as layers=.")
    if name is None:
        return next(stack for stack in stacks if stack.default)
    matches = [s for s in stacks if s.name == name] or [s for s in stacks if f".{name}." in f".{s.name}."]
    if len(matches) != 1:
        raise UserError(f"stack={name!r} must match exactly one of: {_format_stacks(stacks)}.")
    return matches[0]


def _format_valid_indices(stack: Stack) -> str:
    return f"{stack.name} has layers 0 to {len(stack.layers) - 1}, or {-len(stack.layers)} to -1"


def _resolve_indices(entry: int | range | slice, stack: Stack) -> list[str]:
    depth = len(stack.layers)
    if isinstance(entry, slice):
        is_in_range = entry.step != 0 and all(end is None or abs(end) <= depth for end in (entry.start, entry.stop))
        indices = range(depth)[entry] if is_in_range else range(0)
    else:
        indices = range(entry, entry + 1) if isinstance(entry, int) else entry
    if not indices or not all(-depth <= index < depth for index in (indices[0], indices[-1])):
        raise UserError(f"layers contains {entry!r}, which is out of range or empty: {_format_valid_indices(stack)}.")
    return [stack.layers[index] for index in indices]


def _check_path(path: str, modules: dict[str, nn.Module], stacks: list[Stack]) -> str:
    if path not in modules or CHILD_NAME in path.split(".") or type(modules[path]).forward is nn.Module.forward:
        raise UserError(
            f"layers contains {path!r}, which is not a callable module. Pass an index, a range such as '2:5', 'all', "
            f"or the path of one layer of: {_format_stacks(stacks)}."
        )
    return path


def _build_target(model: nn.Module, path: str, overrides: dict[str, Any]) -> Target:
    values = {name: value.get(path) if isinstance(value, Mapping) else value for name, value in overrides.items()}
    explicit = {name: value for name, value in values.items() if value is not None}
    inferred = infer_target(model, path)
    if inferred is None and "width" not in explicit:
        raise UserError(f"The width of {path} cannot be inferred from its weights. Pass width=.")
    return (inferred or Target(0, False))._replace(**explicit)


def find_targets(
    model: nn.Module,
    layers: Layers = None,
    stack: str | None = None,
    width: int | Mapping[str, int] | None = None,
    channels_first: bool | Mapping[str, bool] | None = None,
    settings: BlockSettings | None = None,
) -> dict[str, Target]:
    """Return the `Target` of each selected layer path, in the model's order. The model is not modified."""
    stacks, modules = list_stacks(model), dict(model.named_modules(remove_duplicate=False))
    entries = None if layers is None else _parse_layers(layers)
    if entries == []:
        raise UserError(f"layers is empty. Omit it for the default, or choose from: {_format_stacks(stacks)}.")
    has_only_paths = stack is None and entries is not None and all(isinstance(entry, str) for entry in entries)
    selected_stack = None if has_only_paths else _select_stack(stacks, stack)

    paths: list[str] = []
    if selected_stack and entries is None:
        other_stacks = [other.layers for other in stacks if other is not selected_stack and stack is None]
        paths = select_default_layers(model, selected_stack.layers, other_stacks, settings or BlockSettings())
    for entry in entries or ():
        if isinstance(entry, str):
            paths.append(_check_path(entry, modules, stacks))
        elif selected_stack:
            paths += _resolve_indices(entry, selected_stack)
    used_stacks = [entry.name for entry in stacks if not set(paths).isdisjoint(entry.layers)]
    if selected_stack and stack is None and len(used_stacks) < len(stacks):
        logger.warning(
            "Blocks are added to %s. Pass stack= to choose among: %s.",
            " and ".join(used_stacks),
            _format_stacks(stacks),
        )
    counts = Counter(modules[path] for path in paths)
    if repeated := [path for path in paths if counts[modules[path]] > 1]:
        valid = _format_valid_indices(selected_stack) if selected_stack else f"the stacks are {_format_stacks(stacks)}"
        raise UserError(f"layers selects {repeated[0]} more than once: {valid}.")
    overrides = {"width": width, "channels_first": channels_first}
    for name, value in overrides.items():
        if isinstance(value, Mapping) and (unknown := sorted(set(value) - set(paths))):
            raise UserError(f"{name} has the keys {unknown}, but the target layers are {paths}.")
    return {path: _build_target(model, path, overrides) for path in sorted(paths, key=list(modules).index)}
