"""Loading an adapter through the Auto classes. This module and its imports are the remote code of every adapter."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import nn
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig

from kuramoto_hf.modeling.hooks import attach_blocks, build_blocks
from kuramoto_hf.storage.checkpoint import Checkpoint, read_checkpoint
from kuramoto_hf.storage.files import MODEL_TYPE, raise_on_remote_push, select_hub_options
from kuramoto_hf.storage.loading import (
    check_base_model,
    decode_model_config,
    load_adapter_weights,
    load_base_model,
    select_base_options,
)
from kuramoto_hf.storage.saving import bind_methods, save_pretrained
from kuramoto_hf.storage.state import attach_state
from kuramoto_hf.storage.steps import enable_step_arguments, patch_pipelines, pop_step_count
from linsys_hf._shared.errors import UserError

# These would make a loader or a server treat the adapter as a checkpoint of the base model.
_BASE_ONLY_ATTRIBUTES = {"architectures", "auto_map", "custom_pipelines", "model_type", "quantization_config"}


class KuramotoRepoConfig(PreTrainedConfig):
    """The config of an adapter repo, with the base model's attributes. adapter_config.json has the block settings."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Options such as `attn_implementation` are for the base model, so none is consumed here."""
        config: Any = cls(**config_dict)
        vars(config).update({k: v for k, v in config.get_base_attributes().items() if k not in config_dict})
        return (config, kwargs) if kwargs.pop("return_unused_kwargs", False) else config

    def get_base_attributes(self) -> dict[str, Any]:
        values = decode_model_config(getattr(self, "base_config", {}))
        if values.get("model_type") in CONFIG_MAPPING:
            base = CONFIG_MAPPING[values["model_type"]].from_dict(values)
            values = vars(base) | {"attribute_map": base.attribute_map}
        return {k: v for k, v in values.items() if k not in _BASE_ONLY_ATTRIBUTES and not k.startswith("_")}

    def get_changed_attributes(self) -> dict[str, Any]:
        """Return the base model's attributes that have been edited on this config."""
        attributes = self.get_base_attributes().items()
        ignored = ("format_version", "transformers_version")
        return {k: vars(self)[k] for k, v in attributes if k not in ignored and vars(self).get(k, v) != v}


class KuramotoLoader:
    """Takes the place of a model class. `from_pretrained` returns the base model, of its own class, with blocks."""

    config_class = KuramotoRepoConfig
    requested_class: ClassVar[Any] = None
    """The Auto class or model class that the user called, if it is known."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """transformers calls this so that a remote class saves its code, which `save_pretrained` always does."""

    @classmethod
    def from_pretrained(cls, source: str, *, check_base: bool = True, **options: Any) -> nn.Module:
        steps = pop_step_count(options)
        checkpoint = read_checkpoint(source, **select_hub_options(options))
        base, loader = checkpoint.config.base, cls.requested_class
        if loader is not None and loader.__name__ in (base.model_class, *base.auto_classes):
            loader = None
        if loader not in (None, AutoModel) and loader.__name__.startswith("Auto"):
            raise UserError(f"{source} is an adapter for a {base.model_class}. Load it with {base.auto_classes[0]}.")
        if getattr(options.get("config"), "model_type", None) == MODEL_TYPE:
            options = options.pop("config").get_changed_attributes() | options
        model = load_base_model(checkpoint.config, loader, **select_base_options(options))
        cls.load_adapter(model, checkpoint, check_base, steps)
        return model.eval()

    @classmethod
    def load_adapter(cls, model: nn.Module, checkpoint: Checkpoint, compare_weights: bool, steps: int | None) -> None:
        """Without PEFT, a model has one adapter, and `modules_to_save` overwrite their originals."""
        if checkpoint.config.other_adapters:
            raise UserError(
                f"This adapter needs PEFT for {checkpoint.config.other_adapters}. Load it with "
                "kuramoto_hf.load_kuramoto, or convert it to a standalone model with `kuramoto export`."
            )
        if cls.requested_class is AutoModel and type(model).__name__ != checkpoint.config.base.model_class:
            checkpoint = checkpoint.drop_head(model)
        config = replace(checkpoint.config, steps=steps or checkpoint.config.steps)
        check_base_model(model, checkpoint, compare_weights)
        attach_blocks(model, "default", config.targets, build_blocks(model, config.targets, **config.settings))
        state = attach_state(model)
        state.base, state.remote_configs, state.active_adapter = config.base, {"default": config}, "default"
        load_adapter_weights(model, "default", checkpoint)
        bind_methods(model.requires_grad_(False), save_pretrained=save_pretrained, push_to_hub=raise_on_remote_push)
        enable_step_arguments(model)
        patch_pipelines()


class KuramotoBackboneLoader(KuramotoLoader):
    """The loader for `AutoModel`, which returns the model without its head."""

    requested_class = AutoModel
