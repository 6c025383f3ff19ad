"""The classes of a standalone export. This module and its imports are the export's remote code.

An export's `config.json` is the base model's, with two more fields: `kuramoto`, which describes the blocks, and
`settle_steps`, which overrides their step count.
"""

import re
from dataclasses import replace
from typing import Any, ClassVar

from torch import nn

from kuramoto_hf.modeling.hooks import CHILD_NAME, attach_blocks, build_blocks
from kuramoto_hf.storage.backbone import find_missing_backbone_keys
from kuramoto_hf.storage.config import AdapterConfig, parse_config
from kuramoto_hf.storage.files import MODEL_CONFIG_NAME, raise_on_remote_push
from kuramoto_hf.storage.steps import enable_step_arguments, patch_pipelines, pop_step_count
from kuramoto_hf.storage.weights import format_summary
from linsys_hf._shared.errors import UserError

EXPORT_FORMAT_VERSION = 1
EXPORT_MODULE = "modeling_kuramoto"
# Exported blocks are part of the model. Their own child name keeps them apart from adapters that are added later.
EXPORTED_CHILD_NAME = "kuramoto_exported"
# The attention implementations of transformers, including Hub kernels. A server registers its own, such as "vllm".
_TRANSFORMERS_ATTENTION = re.compile(r"(paged\|)?(eager|sdpa|flash_attention_\d|flex_attention|.+/.+)")


def parse_exported_adapters(description: Any, steps: int | None = None) -> list[AdapterConfig]:
    """Return the configs in the `kuramoto` field of an export's config, in the order in which their blocks run."""
    version = description.get("format_version") if isinstance(description, dict) else None
    if version != EXPORT_FORMAT_VERSION:
        raise UserError(f"The export has kuramoto.format_version {version!r}. Upgrade kuramoto-hf to read it.")
    configs = [parse_config(entry, MODEL_CONFIG_NAME) for entry in description["adapters"]]
    return configs if steps is None else [replace(config, steps=steps) for config in configs]


def resolve_target_paths(model: Any, config: AdapterConfig) -> AdapterConfig:
    """Return `config` with targets that are relative to `model`, whose head may differ from the exported one."""
    modules = {path for path, _ in model.named_modules(remove_duplicate=False)}
    for prefix in ("", f"{model.base_model_prefix}."):
        for has_head in (False, True):
            targets = {prefix + (p.partition(".")[2] if has_head else p): t for p, t in config.targets.items()}
            if modules.issuperset(targets):
                return replace(config, targets=targets)
    raise UserError(f"The blocks follow {format_summary(list(config.targets))}, which {type(model).__name__} lacks.")


def _is_server_backend(config: Any) -> bool:
    implementation = config.get_text_config()._attn_implementation
    return implementation is not None and not _TRANSFORMERS_ATTENTION.fullmatch(implementation)


class ExportedModelMixin:
    """Adds the blocks to a model class of transformers. It precedes that class among the bases."""

    base_config_class: ClassVar[Any]
    backbone_class: ClassVar[Any] = None
    """The exported class for `AutoModel`, if this class has a head."""
    has_coupled_blocks: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # transformers answers these by reading the source file of the class, which must be the base class's.
        for name in ("_can_set_attn_implementation", "_can_set_experts_implementation"):
            if hasattr(cls.__bases__[-1], name):
                setattr(cls, name, getattr(cls.__bases__[-1], name))

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        adapters = parse_exported_adapters(config.kuramoto, config.settle_steps)
        if _is_server_backend(config) and any(adapter.couple_tokens for adapter in adapters):
            raise UserError(
                "This model has couple_tokens=True, which needs each sequence's attention mask and cache. An inference "
                "server's attention backend, such as vLLM's or SGLang's, provides neither. Run it with transformers."
            )
        # Some classes build their backbone with `AutoModel.from_config`, which must not add the blocks too.
        config_class = type(config)
        object.__setattr__(config, "__class__", self.base_config_class)
        try:
            super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        finally:
            object.__setattr__(config, "__class__", config_class)
        backbone_class = self.backbone_class
        if _is_server_backend(config) and backbone_class and type(self.base_model) is backbone_class.__bases__[-1]:
            # vLLM finds the head's logit scaling by building this class with a stub in place of `backbone_class`.
            setattr(self, self.base_model_prefix, backbone_class(config))
            self.tie_weights()
            return
        for index, adapter in enumerate(adapters):
            targets = resolve_target_paths(self, adapter).targets
            attach_blocks(self, str(index), targets, build_blocks(self, targets, **adapter.settings))
        enable_step_arguments(self)

    @classmethod
    def is_backend_compatible(cls) -> bool:
        return not cls.has_coupled_blocks and super().is_backend_compatible()  # type: ignore[misc]

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **options: Any) -> Any:
        """As in transformers, with `steps=`. Missing weights are an error, except in a head."""
        steps = pop_step_count(options)
        model, report = super().from_pretrained(*args, output_loading_info=True, **options)  # type: ignore[misc]
        if steps is not None:
            model.config.settle_steps = steps
            for block in list_exported_blocks(model):
                block.steps = steps
        patch_pipelines()
        if output_loading_info:
            return model, report
        new_keys = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        missing = {key for key in new_keys if CHILD_NAME in key} | {*find_missing_backbone_keys(model, new_keys, ())}
        if missing:
            raise UserError(f"{model.name_or_path} lacks weights of {cls.__name__}: {format_summary(sorted(missing))}.")
        return model

    def save_pretrained(self, *args: Any, push_to_hub: bool = False, **options: Any) -> None:
        if push_to_hub:
            raise_on_remote_push()
        # transformers converts the keys of older checkpoints only for its own classes.
        super().save_pretrained(*args, **{"save_original_format": False} | options)  # type: ignore[misc]

    push_to_hub = raise_on_remote_push


def list_exported_blocks(model: nn.Module) -> list[Any]:
    containers = [module for path, module in model.named_modules() if path.endswith(f"{EXPORTED_CHILD_NAME}.blocks")]
    return [block for container in containers for block in container.children()]
