"""Building a tiny model of any type, and inputs for it."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import CONFIG_MAPPING, MODEL_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

MAX_PARAMETER_COUNT = 120_000_000
_VOCAB_SIZE = 300
_DEPTH = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|\w*coder_layers|depth|layers")
_HEADS = re.compile(r"(num|n)_(attention_|key_value_|kv_|query_)?heads?|\w*coder_attention_heads")
_WIDTH = re.compile(r"\w*(hidden_size|_dim|d_model|n_embd|embedding_size|_width)|dim")
_INTERMEDIATE_SIZE = re.compile(r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|n_inner|mlp_dim|d_inner)\w*")
_EXPERTS = re.compile(r"(num|n|moe_num)_(local_|routed_)?experts")
_ACTIVE_EXPERTS = re.compile(r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts")


def _iter_configs(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _iter_configs(value)


def _get_integer_settings(config: Any) -> dict[str, int]:
    return {key: value for key, value in vars(config).items() if type(value) is int}


def shrink(config: Any, depth: int, narrow: bool) -> None:
    """Reduce depth, vocabulary and experts. Narrowing keeps two heads of the original size."""
    widths: dict[int, int] = {}
    for subconfig in _iter_configs(config) if narrow else ():
        width, heads = (getattr(subconfig, name, None) for name in ("hidden_size", "num_attention_heads"))
        if type(width) is int:
            narrowed = 2 * width // heads if type(heads) is int and heads > 1 else min(width, 128)
            widths.setdefault(width, 128 if narrowed % 8 and vars(subconfig).get("head_dim") else narrowed)
    for subconfig in _iter_configs(config):
        values, counts = vars(subconfig), _get_integer_settings(subconfig)
        depths = {value for key, value in counts.items() if _DEPTH.fullmatch(key) and value > depth}
        for key, value in values.items():
            if isinstance(value, (list, tuple)) and key == "depths":
                values[key] = [min(entry, 2) for entry in value]
            elif isinstance(value, (list, tuple)) and len(value) in depths and re.search("layer|type|pattern", key):
                # Keep a second layer type too: hybrids often have their first attention layer late.
                values[key] = [*value[: depth - 1], next((v for v in value if v != value[0]), value[0])]
        for key, value in counts.items():
            if _DEPTH.fullmatch(key) and key != "num_feat_extract_layers":  # That is the length of `conv_dim`.
                values[key] = min(value, depth)
            elif "vocab_size" in key:
                values[key] = min(value, _VOCAB_SIZE)
            elif re.search("token_(id|index)$", key) and value >= _VOCAB_SIZE:
                values[key] = _VOCAB_SIZE - 1 - value % 50
            elif _EXPERTS.fullmatch(key):
                values[key] = min(value, 4)
            elif _ACTIVE_EXPERTS.fullmatch(key):
                values[key] = min(value, 2)
            elif key in ("n_group", "topk_group"):
                values[key] = 1
            elif narrow and _HEADS.fullmatch(key):
                values[key] = min(value, 2)
            elif narrow and _INTERMEDIATE_SIZE.fullmatch(key):
                values[key] = min(value, 64)
            elif narrow and _WIDTH.fullmatch(key) and "head" not in key:
                values[key] = widths.get(value, value)
        if len(values.get("stage_names") or ()) == counts.get("num_hidden_layers", -2) + 1:
            subconfig.stage_names = subconfig.stage_names[: subconfig.num_hidden_layers + 1]
            subconfig.set_output_features_output_indices(None, None)


def _find_model_class(model_type: str) -> Any:
    others = (mapping for name, mapping in vars(modeling_auto).items() if re.fullmatch("MODEL_FOR_.*_MAPPING", name))
    for mapping in (MODEL_MAPPING, *others):
        if model_type in mapping._model_mapping:
            model_class = mapping[CONFIG_MAPPING[model_type]]
            return model_class[0] if isinstance(model_class, tuple) else model_class
    raise LookupError("no Auto class builds this type; it is a part of another model")


def _get_setting(config: Any, *names: str, default: Any) -> Any:
    values = (getattr(subconfig, name, None) for name in names for subconfig in _iter_configs(config))
    return next((value for value in values if value), default)


def iter_candidate_inputs(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    """Yield candidate inputs for the model's signature: all modalities together, then each alone."""
    config, names = model.config, inspect.signature(model.forward).parameters
    size = _get_setting(config, "image_size", default=64)
    image_shape = (
        _get_setting(config, "num_channels", default=3),
        *(size[-2:] if isinstance(size, (list, tuple)) else [size] * 2),
    )
    bins = _get_setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    frames = 2 * min(_get_setting(config, "max_source_positions", default=32), 1500)
    clip = (1, _get_setting(config, "num_frames", default=2), *image_shape)
    series = (
        1,
        _get_setting(config, "context_length", default=32),
        _get_setting(config, "num_input_channels", default=1),
    )
    shapes: dict[str, list[tuple[int, ...]]] = {
        "pixel_values": [(1, *image_shape), clip],
        "pixel_values_videos": [clip],
        "input_values": [(1, 4000), (1, 1, 4000), (1, _get_setting(config, "max_length", default=64), bins)],
        "input_features": [(1, bins, frames), (1, 64, bins)],
        "past_values": [series],
    }
    tokens = torch.arange(4, 11)[None]
    options = {name: [torch.randn(shape) for shape in choices] for name, choices in shapes.items() if name in names}
    if "input_ids" in names:
        options["input_ids"] = [tokens]
    decoder = {"decoder_input_ids": tokens[:, :5]} if "decoder_input_ids" in names else {}
    for count in sorted({len(options), 2, 1} - {0}, reverse=True):
        for input_names in itertools.combinations(reversed(options), count):
            for values in itertools.product(*(options[name] for name in input_names)):
                yield {**dict(zip(input_names, values, strict=True)), **decoder}


def _build_tiny_model(model_type: str, depth: int, narrow: bool) -> Any:
    model_class, config = _find_model_class(model_type), CONFIG_MAPPING[model_type]()
    shrink(config, depth, narrow)
    for subconfig in _iter_configs(config):
        if hasattr(subconfig, "use_cache"):
            subconfig.use_cache = False
        if 0 < (vars(subconfig).get("initializer_range") or 0) < 1e-4:  # Hidden states would vanish.
            subconfig.initializer_range = 0.02
    with torch.device("meta"):
        parameter_count = model_class._from_config(config).num_parameters()
    if parameter_count > MAX_PARAMETER_COUNT:
        raise MemoryError("too large after shrinking")
    return model_class._from_config(config, dtype=torch.float32).eval()


def build_model_and_inputs(model_type: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return a randomly initialized model and inputs that it runs on. Raises the first failure if there is none."""
    failures: list[Exception] = []
    for depth, narrow in ((2, True), (100, True), (2, False), (100, False)):
        torch.manual_seed(0)
        try:
            model = _build_tiny_model(model_type, depth, narrow)
        except Exception as error:
            failures.append(error)
            continue
        for inputs in iter_candidate_inputs(model):
            try:
                with torch.no_grad():
                    if not any(torch.is_tensor(x) and x.is_floating_point() for x in tree_leaves(model(**inputs))):
                        raise LookupError("it returns no floating-point tensor")
                return model, inputs
            except Exception as error:
                failures.append(error)
        if not failures or "required positional argument" in str(failures[-1]):
            break
    raise failures[0] if failures else LookupError("it takes none of the usual inputs")
