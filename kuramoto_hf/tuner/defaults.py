"""The default target layers and block settings for a model."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from torch import nn
from transformers import GenerationMixin
from transformers.pytorch_utils import Conv1D

from kuramoto_hf.modeling.config import DEFAULTS_BY_DYNAMICS, TEXT_COUPLINGS, BlockSettings
from kuramoto_hf.modeling.hooks import Target, find_embedding_owner, find_embedding_table
from kuramoto_hf.modeling.masking import LayerAttention
from kuramoto_hf.modeling.match_block import count_match_parameters
from linsys_hf._shared.errors import UserError

LORA_RANK = 8
MAX_DEFAULT_OSCILLATORS = 32
# The sum of the gains of all blocks. With it, LoRA's usual learning rates suit the blocks.
TOTAL_GAIN, TOTAL_COUPLED_GAIN = 4500.0, 1500.0
# A signal that a frozen language-model head reads needs a larger margin than one that a new head learns to read.
GENERATION_DRIVE_NOISE = 0.9
# Caps the gain per block at TOTAL_GAIN / 9 = 500. With more, the update dominates the hidden state in a few steps.
MIN_GAIN_DIVISOR = 9


def select_default_layers(
    model: Any, stack: tuple[str, ...], other_stacks: list[tuple[str, ...]], settings: BlockSettings
) -> list[str]:
    """Return the default target paths, from the selected `stack` and, for an encoder-decoder, from `other_stacks`."""
    encoder_stack: tuple[str, ...] = ()
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        # Blocks in the decoder alone cannot change what the encoder extracts from the input.
        encoder_modules = set(model.get_encoder().modules())
        encoder_stacks = [paths for paths in other_stacks if model.get_submodule(paths[0]) in encoder_modules]
        encoder_stack = max(encoder_stacks, key=len, default=())
    if not settings.couple_tokens or settings.coupling == "match":
        return [*encoder_stack, *stack]
    if settings.coupling != "attention":
        # After the last layer, the head reads the update directly, and no gradient passes through the base.
        path = _select_coupled_layer(model, (encoder_stack or stack)[::-1])
        if settings.coupling == "entity" or find_embedding_owner(model, path) is not None:
            return [path]
    # After the first layer, hidden states still identify their tokens.
    return [_select_coupled_layer(model, stack)]


def _select_coupled_layer(model: nn.Module, paths: tuple[str, ...]) -> str:
    """Return the first of `paths` with full attention, or else with a sliding window."""
    windows = {}
    for path in paths:
        with suppress(ValueError):
            windows[path] = LayerAttention.from_layer(model.get_submodule(path), path).window
    return next((path for path, window in windows.items() if window is None), next(iter(windows), paths[0]))


def _count_lora_parameters(layer: nn.Module) -> int:
    linear_shapes = [(m.in_features, m.out_features) for m in layer.modules() if isinstance(m, nn.Linear)]
    conv1d_shapes = [(m.nx, m.nf) for m in layer.modules() if isinstance(m, Conv1D)]
    return LORA_RANK * sum(map(sum, linear_shapes + conv1d_shapes))


def _select_oscillator_count(
    model: nn.Module, widths: Mapping[str, int], N: int, groups: int, reserved_count: int
) -> int:
    """Return the largest H with which the blocks have no more parameters than LoRA on these layers' linear modules.

    The blocks have `reserved_count` parameters besides those of their oscillators.
    """
    budget = sum(_count_lora_parameters(model.get_submodule(path)) for path in widths) - reserved_count

    def count_parameters(H: int) -> int:
        return sum((2 * H * N + groups + 1) * width + H * (H + N + N * N + groups) for width in widths.values())

    candidates = [H for H in range(1, MAX_DEFAULT_OSCILLATORS + 1) if count_parameters(H) <= budget]
    return max(candidates, default=DEFAULTS_BY_DYNAMICS["free"]["H"])


def _list_bidirectional_layers(model: nn.Module, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not LayerAttention.from_layer(model.get_submodule(path), path).is_causal]


def add_embedding_sizes(model: nn.Module, targets: dict[str, Target], coupling: str | None) -> dict[str, Target]:
    """Mark the `targets` that read embeddings: the last for entity coupling, and those of an encoder for matching."""
    if coupling not in TEXT_COUPLINGS:
        return targets
    paths = list(targets)[-1:] if coupling == "entity" else _list_bidirectional_layers(model, targets)
    if not paths:
        raise UserError('coupling="match" requires a layer with bidirectional attention, but all layers are causal.')
    marked = dict(targets)
    for path in paths:
        if (table := find_embedding_table(find_embedding_owner(model, path))) is None:
            raise UserError(
                f'coupling="{coupling}" requires a layer of a transformers model that embeds input_ids, but {path} is '
                'not one. Choose other layers, or set coupling="attention".'
            )
        marked[path] = targets[path]._replace(embedding_size=table.embedding_dim)
    return marked


def resolve_settings(model: nn.Module, widths: Mapping[str, int], settings: BlockSettings) -> dict[str, Any]:
    """Return all block settings, with defaults for those that are None. `widths` maps each target path to its width."""
    explicit = {f.name: value for f in fields(BlockSettings) if (value := getattr(settings, f.name)) is not None}
    if settings.couple_tokens:
        has_embeddings = find_embedding_owner(model, list(widths)[-1]) is not None
        explicit.setdefault("coupling", "entity" if has_embeddings else "attention")
    defaults: dict[str, Any]
    if explicit.get("dynamics", "free") != "free":
        defaults = {"H": 32, "groups": 4}
    elif explicit.get("coupling") == "attention":
        noise = GENERATION_DRIVE_NOISE if isinstance(model, GenerationMixin) else None
        defaults = {"gain": TOTAL_COUPLED_GAIN / len(widths), "drive_noise": noise}
    else:
        groups = settings.groups or DEFAULTS_BY_DYNAMICS["free"]["groups"]
        is_matching = explicit.get("coupling") == "match"
        match_paths = _list_bidirectional_layers(model, widths) if is_matching else []
        reserved_count = sum(count_match_parameters(widths[path]) for path in match_paths)
        H = _select_oscillator_count(model, widths, settings.N, groups, reserved_count)
        total_gain = TOTAL_COUPLED_GAIN if is_matching else TOTAL_GAIN
        defaults = {"dynamics": "free", "H": H, "gain": total_gain / max(len(widths), MIN_GAIN_DIVISOR)}
    return BlockSettings(**defaults | explicit).resolve_defaults()
