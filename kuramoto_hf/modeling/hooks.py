"""Running blocks after a model's layers.

The blocks are children of their layer and run in a forward hook. The layer keeps its class and its state dict keys, so
caches, recorded hidden states, offloading, sharding and compilation work as they do for the base model.
"""

import dis
import inspect
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kuramoto_hf.modeling.block import KuramotoBlock
from kuramoto_hf.modeling.cache import OscillatorCache
from kuramoto_hf.modeling.config import TEXT_COUPLINGS, get_per_token_settings
from kuramoto_hf.modeling.entity_block import EntityBlock
from kuramoto_hf.modeling.masking import LayerAttention, find_model_cache
from kuramoto_hf.modeling.match_block import MatchBlock
from kuramoto_hf.modeling.text_block import TextBlock
from linsys_hf._shared.errors import UserError

CHILD_NAME = "kuramoto"
# transformers forwards unknown keyword arguments of a model to its layers, also when it recomputes a checkpoint.
SUPERVISED_ARGUMENT = "kuramoto_is_supervised"
EMBEDDINGS_ARGUMENT = "kuramoto_embeddings"
LABEL_ARGUMENTS = "labels", "start_positions"


class Target(NamedTuple):
    """The width of a layer's output, and whether that is axis 1 instead of the last axis."""

    width: int
    channels_first: bool
    embedding_size: int | None = None
    """The width of the input embeddings, for a layer whose block reads them."""


class AdapterLayer(nn.Module):
    """The blocks after one layer, by adapter name."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.blocks = nn.ModuleDict()
        self.channels_first: dict[str, bool] = {}
        self.attention: LayerAttention | None = None
        """Set once a block couples tokens."""

    def get_active_adapters(self) -> list[str]:
        return list(self.blocks)

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Return `x`, for layers that call each of their children, as `nn.Sequential` does."""
        return x

    def select(self, name: str, h: Tensor, result: Tensor) -> Tensor:
        """Return the hidden states to pass on, after the block of adapter `name` has mapped `h` to `result`."""
        return result

    def _build_coupling_arguments(
        self, name: str, h: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the keyword arguments of a coupled block, from the arguments of its layer."""
        if self.attention is None or h.ndim != 3:
            return {}
        arguments, cache = self.attention.bind_arguments(args, kwargs), None
        if (model_cache := find_model_cache(arguments)) is not None:
            owner = f"{name} after {self.path}"
            cache = OscillatorCache.get_or_create(model_cache, owner, self.attention.layer_count, h.shape[1])
        mask = self.attention.build_mask(h, arguments, cache)
        result = {"attention_mask": mask, "cache": cache, "is_supervised": SUPERVISED_ARGUMENT in kwargs}
        if isinstance(self.blocks[name], TextBlock) and EMBEDDINGS_ARGUMENT in kwargs:
            result["embeddings"] = kwargs[EMBEDDINGS_ARGUMENT]
        return result

    def run_blocks(self, h: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Return the hidden states after the active blocks, given the layer's output `h` and its arguments."""
        for name in self.get_active_adapters():
            block: KuramotoBlock = self.blocks[name]  # type: ignore[assignment]
            axis = 1 if self.channels_first[name] else -1
            if h.ndim <= axis or h.shape[axis] != block.d_model:
                raise UserError(
                    f"{self.path} returns shape {tuple(h.shape)}, but its block expects width {block.d_model} on axis "
                    f"{axis}. Inject again with width= set to the feature size, and channels_first=True if the "
                    "features are on axis 1 or False if they are last."
                )
            inputs = h.movedim(1, -1) if axis == 1 else h
            arguments = self._build_coupling_arguments(name, inputs, args, kwargs) if block.couple_tokens else {}
            result = block(inputs, **arguments)
            result = result.movedim(-1, 1) if axis == 1 else result
            # Other strides would break a later `view`, or select kernels that round differently.
            if not (h.is_contiguous() and result.is_contiguous()):
                result = torch.empty_like(h).copy_(result)
            h = self.select(name, h, result)
        return h


def run_blocks_hook(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Run the layer's blocks on the first floating-point tensor of `output`."""
    adapter_layer = getattr(layer, CHILD_NAME)
    if isinstance(output, Tensor):
        return adapter_layer.run_blocks(output, args, kwargs)
    items: Any = output.items() if isinstance(output, Mapping) else ()
    for key, value in enumerate(output) if isinstance(output, (tuple, list)) else items:
        if isinstance(value, Tensor) and value.is_floating_point():
            updated: Any = list(output) if isinstance(output, tuple) else copy(output)
            updated[key] = adapter_layer.run_blocks(value, args, kwargs)
            return getattr(type(output), "_make", tuple)(updated) if isinstance(output, tuple) else updated
    raise UserError(
        f"{adapter_layer.path} returns no hidden state, only a {type(output).__name__}. Choose other layers."
    )


def mark_supervised_hook(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tell the layers that the model computes its own training loss, so no caller compares this pass with another."""
    # With `fused_lm_head`, TRL passes labels only to select the log-probabilities that it then compares.
    has_labels = any(kwargs.get(name) is not None for name in LABEL_ARGUMENTS)
    if model.training and has_labels and not kwargs.get("fused_lm_head"):
        return args, kwargs | {SUPERVISED_ARGUMENT: True}
    return None


def pass_embeddings_hook(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pass the input embeddings to the layers. Unlike hidden states, they are equal for all mentions of a name."""
    input_ids, embeddings = args[0] if args else kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    if embeddings is None and input_ids is not None:
        embeddings = model.get_input_embeddings()(input_ids)
    return None if embeddings is None else (args, kwargs | {EMBEDDINGS_ARGUMENT: embeddings.detach()})


def _accepts_any_keyword(module: nn.Module) -> bool:
    return any(each.kind == each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values())


def _uses_extra_keywords(model: nn.Module) -> bool:
    """Return whether `forward` reads its `**kwargs`. Some models, such as Falcon, accept and discard them."""
    forward = inspect.unwrap(type(model).forward)
    name = inspect.getfullargspec(forward).varkw
    # One instruction may load several variables.
    operands = (each.argval for each in dis.get_instructions(forward))
    return name is not None and any(name in (each if isinstance(each, tuple) else (each,)) for each in operands)


def find_embedding_table(owner: Any) -> nn.Embedding | None:
    """Return the input embedding of a transformers model, also if an adapter wraps it."""
    try:
        embedding = owner.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    modules = embedding.modules() if isinstance(embedding, nn.Module) else ()
    return next((module for module in modules if isinstance(module, nn.Embedding)), None)


def find_embedding_owner(model: nn.Module, path: str) -> PreTrainedModel | None:
    """Return the innermost model around the layer at `path` that embeds `input_ids` and forwards keyword arguments."""
    parts = path.split(".")
    for length in reversed(range(len(parts))):
        owner = model.get_submodule(".".join(parts[:length]))
        if (
            isinstance(owner, PreTrainedModel)
            and next(iter(inspect.signature(owner.forward).parameters)) == "input_ids"
        ):
            is_forwarding = _uses_extra_keywords(owner) and _accepts_any_keyword(model.get_submodule(path))
            return owner if is_forwarding and find_embedding_table(owner) is not None else None
    return None


def _get_execution_device(module: nn.Module) -> torch.device:
    try:
        from accelerate.utils import align_module_device
    except ImportError:  # Only accelerate offloads weights, and remote code may run without it.
        return torch.device("meta")
    with align_module_device(module):
        return next(module.parameters()).device


def get_layer_device(model: nn.Module, path: str) -> torch.device:
    """Return the device on which a layer computes, also if its weights are offloaded or it has none."""
    for module in (*model.get_submodule(path).modules(), *model.modules()):
        for weight in module.parameters(recurse=False):
            return _get_execution_device(module) if weight.is_meta else weight.device
    return torch.device("cpu")


def create_block(target: Target, settings: dict[str, Any], device: str) -> KuramotoBlock:
    if settings.get("coupling") not in TEXT_COUPLINGS:
        return KuramotoBlock(target.width, **settings, device=device)
    if target.embedding_size is None:
        return KuramotoBlock(target.width, **get_per_token_settings(settings), device=device)
    if settings["coupling"] == "match":
        return MatchBlock(target.width, **settings, device=device)
    return EntityBlock(target.width, target.embedding_size, **settings, device=device)


def build_blocks(model: nn.Module, targets: Mapping[str, Target], **settings: Any) -> dict[str, KuramotoBlock]:
    """Return a new block for each target, on its layer's device."""
    blocks = {}
    for path, target in targets.items():
        # Initialized on the CPU, so that a seed gives the same block on any device.
        device = get_layer_device(model, path)
        block = create_block(target, settings, "meta" if device.type == "meta" else "cpu")
        is_double = any(weight.dtype == torch.float64 for weight in model.get_submodule(path).parameters())
        # Under `low_cpu_mem_usage` the block is on the meta device, and its weights are loaded later.
        blocks[path] = block.to(None if block.J.is_meta else device, torch.float64 if is_double else torch.float32)
    return blocks


def attach_blocks(
    model: nn.Module,
    name: str,
    targets: Mapping[str, Target],
    blocks: Mapping[str, KuramotoBlock],
    layer_class: type = AdapterLayer,
) -> None:
    attentions = {
        path: LayerAttention.from_layer(model.get_submodule(path), path)
        for path in targets
        if blocks[path].couple_tokens
    }
    adapter_layers = get_adapter_layers(model)
    if attentions and _accepts_any_keyword(model) and all(layer.attention is None for layer in adapter_layers):
        model.register_forward_pre_hook(mark_supervised_hook, with_kwargs=True)
    owners: set[Any] = {find_embedding_owner(model, path) for path in targets if isinstance(blocks[path], TextBlock)}
    owners -= {find_embedding_owner(model, path) for path, _, each in iter_blocks(model) if isinstance(each, TextBlock)}
    for owner in owners:
        owner.register_forward_pre_hook(pass_embeddings_hook, with_kwargs=True)
    for path, target in targets.items():
        layer = model.get_submodule(path)
        if CHILD_NAME not in dict(layer.named_children()):
            layer.add_module(CHILD_NAME, layer_class(path).train(layer.training))
            # Prepended, so that the hooks that record hidden states receive the block's output.
            layer.register_forward_hook(run_blocks_hook, prepend=True, with_kwargs=True)
        adapter_layer = getattr(layer, CHILD_NAME)
        adapter_layer.blocks[name] = blocks[path].train(layer.training)
        adapter_layer.channels_first[name] = target.channels_first
        adapter_layer.attention = attentions.get(path, adapter_layer.attention)


def get_adapter_layers(model: nn.Module) -> list[AdapterLayer]:
    # Matched by name and not by class, because remote code has its own copy of this module.
    return [
        module
        for path, module in model.named_modules()
        if path.rpartition(".")[2] == CHILD_NAME and hasattr(module, "blocks")
    ]


def iter_blocks(model: nn.Module) -> Iterator[tuple[str, str, KuramotoBlock]]:
    """Yield `(layer path, adapter name, block)` for every block, active or not."""
    for adapter_layer in get_adapter_layers(model):
        for name, block in adapter_layer.blocks.items():
            yield adapter_layer.path, name, block  # type: ignore[misc]
