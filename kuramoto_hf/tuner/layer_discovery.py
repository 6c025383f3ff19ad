"""Finding a model's stacks of layers, and each layer's output width, from the module structure alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from kuramoto_hf.modeling.hooks import CHILD_NAME, Target
from kuramoto_hf.storage.weights import WRAPPED_MODULE_NAMES
from kuramoto_hf.tuner.compat import get_declared_layer_classes

_COMPOSITE, _NAMED, _DECLARED = 1, 2, 3
_LAYER_NAME = re.compile(r"(Layer|Block|Stage)$")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CHANNEL_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm)


@dataclass(frozen=True)
class Stack:
    """Layers that run in sequence. A `*` in the name is the index of the stage, if they span several stages."""

    name: str
    layers: tuple[str, ...]
    widths: tuple[int | None, ...]
    default: bool

    def __str__(self) -> str:
        widths = "/".join(str(width or "?") for width in dict.fromkeys(self.widths))
        return f"{self.name} ({len(self.layers)} layers of width {widths})"


def _iter_base_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, without the modules of adapters and exported blocks."""
    yield path, module
    wrapped = [name for name in WRAPPED_MODULE_NAMES if name in module._modules]
    for name, child in module.named_children():
        if not name.startswith(CHILD_NAME) and (not wrapped or name in wrapped):
            yield from _iter_base_modules(child, f"{path}.{name}" if path else name)


def _score_layer(module: nn.Module, declared_classes: set[str]) -> int:
    """Return the confidence that `module` is a layer, or 0 if it is not one."""
    if type(module).forward is nn.Module.forward or next(module.parameters(), None) is None:
        return 0
    names = [cls.__name__ for cls in type(module).__mro__]
    if isinstance(module, GradientCheckpointingLayer) or declared_classes.intersection(names):
        # A stage contains layers and often changes the width after them, so its layers take precedence.
        return _NAMED if names[0].endswith("Stage") else _DECLARED
    if not module._modules or {*WRAPPED_MODULE_NAMES, "parametrizations"} & module._modules.keys():
        return 0
    return _NAMED if _LAYER_NAME.search(names[0]) else _COMPOSITE


def _find_layer_lists(model: nn.Module) -> dict[str, tuple[int, list[str]]]:
    """Map the outermost lists of declared layers, and elsewhere the innermost best-scoring lists, to (score, paths)."""
    declared_classes, candidates = get_declared_layer_classes(model), {}
    for path, container in _iter_base_modules(model):
        if isinstance(container, (nn.ModuleList, nn.Sequential, nn.ModuleDict)):
            children = [(name, child) for name, child in container.named_children() if not name.startswith(CHILD_NAME)]
            scores = {name: _score_layer(child, declared_classes) for name, child in children}
            if best := max(scores.values(), default=0):
                prefix = f"{path}." if path else ""
                candidates[path] = best, [prefix + name for name, score in scores.items() if score >= min(best, _NAMED)]

    def list_ancestors(path: str) -> list[str]:
        parts = path.split(".")
        return [
            outer for outer in (".".join(parts[:depth]) for depth in range(len(parts))) if outer in candidates and path
        ]

    def has_precedence(outer: str, path: str) -> bool:
        score, layers = candidates[outer]
        is_stage = type(model.get_submodule(layers[0])).__name__.endswith("Stage")
        is_inside_of_layer = score == _NAMED and not is_stage and isinstance(model.get_submodule(path), nn.Sequential)
        return score == _DECLARED or score > candidates[path][0] or is_inside_of_layer

    remaining = [path for path in candidates if not any(has_precedence(outer, path) for outer in list_ancestors(path))]
    containers = {outer for path in remaining for outer in list_ancestors(path)}
    lists = {path: candidates[path] for path in remaining if path not in containers}
    if lists:
        return lists
    # A looped model has a single layer, which is not in a list.
    return {
        path: (_DECLARED, [path]) for path, m in _iter_base_modules(model) if isinstance(m, GradientCheckpointingLayer)
    }


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and getattr(getattr(module, "weight", None), "ndim", 0) == 1


def _get_output_size(module: Any) -> int | None:
    if isinstance(module, _CONVOLUTIONS):
        return module.out_channels
    if _is_norm(module):
        return module.weight.shape[0]
    return getattr(module, "out_features", None) or getattr(module, "nf", None)


def _get_config_width(model: nn.Module, path: str) -> int | None:
    """Return the `hidden_size` of the nearest config that encloses the layer."""
    parts = path.split(".")
    for depth in range(len(parts), -1, -1):
        config = getattr(model.get_submodule(".".join(parts[:depth])), "config", None)
        if isinstance(width := getattr(config, "hidden_size", None), int):
            return width
    return None


def _is_channels_first(parts: list[tuple[str, nn.Module]]) -> bool:
    """Return whether a layer consists of convolutions, or starts with one that is not part of a token mixer."""
    modules = [module for _, module in parts]
    if not any(isinstance(module, _CONVOLUTIONS) for module in modules):
        return False
    if all(isinstance(module, _CONVOLUTIONS) or _is_norm(module) for module in modules):
        return True
    name, first = parts[0]
    has_token_norm = any(_is_norm(module) and not isinstance(module, _CHANNEL_NORMS) for module in modules)
    return isinstance(first, _CONVOLUTIONS + _CHANNEL_NORMS) and ("." not in name or not has_token_norm)


def infer_target(model: nn.Module, path: str) -> Target | None:
    """Infer a layer's output width and channel axis. The forward pass verifies both."""
    sized_modules = [
        (name, m, size) for name, m in _iter_base_modules(model.get_submodule(path)) if (size := _get_output_size(m))
    ]
    config_width = _get_config_width(model, path)
    if not sized_modules:
        return Target(config_width, False) if config_width else None
    if _is_channels_first([(name, module) for name, module, _ in sized_modules]):
        main_path_sizes = [size for name, _, size in sized_modules if not re.search("shortcut|downsample", name)]
        return Target((main_path_sizes or [sized_modules[-1][2]])[-1], True)
    norms = [(name.count("."), size) for name, module, size in sized_modules if _is_norm(module)]
    outermost_norm_sizes = [size for depth, size in norms if depth == min(norms)[0]]
    likely_widths = [
        *(outermost_norm_sizes[::-1] or [sized_modules[-1][2]]),
        sized_modules[-1][2],
        max((size for _, size in norms), default=0),
    ]
    return Target(config_width if config_width in likely_widths else likely_widths[0], False)


def _select_default_stack(model: Any, stacks: dict[str, tuple[int, list[str]]]) -> str:
    """Among the best-scoring stacks, prefer the decoder or language model, then the outermost, then the largest."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    decoder_modules = set(decoder.modules()) if isinstance(decoder, nn.Module) else set()

    def score_stack(name: str) -> tuple[bool, bool, int, int, int]:
        score, paths = stacks[name]
        layers = [model.get_submodule(path) for path in paths]
        parameter_count = sum(
            p.numel() for layer in layers for key, p in layer.named_parameters() if CHILD_NAME not in key
        )
        return (
            score > _COMPOSITE,
            layers[0] in decoder_modules,
            score,
            -name.replace(".*", "").count("."),
            parameter_count,
        )

    return max(stacks, key=score_stack)


def list_stacks(model: nn.Module) -> list[Stack]:
    """Return the stacks of layers that blocks can follow, with their widths. One is marked as the default."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    merged: dict[str, tuple[int, list[str]]] = {}
    seen: set[nn.Module] = set()
    for path, (score, layers) in _find_layer_lists(model).items():
        name = re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
        for layer in layers:
            if (module := model.get_submodule(layer)) not in seen:
                seen.add(module)
                merged.setdefault(name, (score, []))[1].append(layer)
    default_name = _select_default_stack(model, merged) if merged else None
    return [
        Stack(name, tuple(paths), tuple((s := infer_target(model, p)) and s.width for p in paths), name == default_name)
        for name, (_, paths) in merged.items()
    ]
