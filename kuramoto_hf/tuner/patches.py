"""Registering the PEFT method, and extending the PEFT and transformers calls that have no extension point.

Their loaders only warn about missing weights, do not verify the base model, and look for an adapter only at the root
of a repo. For other PEFT methods each original function runs unchanged, with no additional Hub request.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import fields
from functools import partial, wraps
from pathlib import PurePosixPath
from typing import Any

from peft import PeftConfig, PeftModel, set_peft_model_state_dict
from peft.utils import register_peft_method
from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.pipelines.base import SUPPORTED_PEFT_TASKS
from transformers.utils.loading_report import LoadStateDictInfo

from kuramoto_hf.hub import push_to_hub
from kuramoto_hf.modeling.hooks import get_adapter_layers
from kuramoto_hf.storage.checkpoint import Checkpoint, read_checkpoint
from kuramoto_hf.storage.files import (
    ADAPTER_CONFIG_NAME,
    HUB_SUBFOLDER,
    MODEL_TYPE,
    locate_adapter,
    read_json,
    select_hub_options,
)
from kuramoto_hf.storage.remote import KuramotoLoader, KuramotoRepoConfig
from kuramoto_hf.storage.saving import raise_on_full_save, save_pretrained
from kuramoto_hf.storage.standalone import list_exported_blocks
from kuramoto_hf.storage.steps import patch_pipelines, pop_step_count
from kuramoto_hf.tuner import loading
from kuramoto_hf.tuner.base_model_info import record_location
from kuramoto_hf.tuner.compat import AUTO_CLASSES
from kuramoto_hf.tuner.config import KURAMOTO, KuramotoConfig
from kuramoto_hf.tuner.model import KuramotoTuner, rollback_on_error
from linsys_hf._shared.errors import UserError

Function = Callable[..., Any]

_should_intercept_config = ContextVar("should_intercept_config", default=False)


class _PeftLoader(KuramotoLoader):
    """The Auto classes use this once the package is imported, so that no remote code has to be trusted."""

    @classmethod
    def load_adapter(cls, model: nn.Module, checkpoint: Checkpoint, compare_weights: bool, steps: int | None) -> None:
        loading.load_into_base(model, checkpoint, check_base=compare_weights, steps=steps)


def _create_loader_class(requested_class: type) -> Any:
    return type("KuramotoLoader", (_PeftLoader,), {"requested_class": requested_class})


def _is_kuramoto_adapter(source: Any, options: dict[str, Any]) -> bool:
    try:
        directory = locate_adapter(source, **select_hub_options(options)).directory
        return read_json(directory / ADAPTER_CONFIG_NAME).get("peft_type") == KURAMOTO
    except (OSError, ValueError, TypeError):
        return False


def _bind_arguments(function: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    return arguments.pop("kwargs", {}) | arguments


def _call_on_base(function: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    return function(model.base_model.model, *args, **kwargs)


def _init_peft_model(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Override saving and loading on instances with blocks only."""
    original(self, *args, **kwargs)
    if self.peft_type == KURAMOTO:
        self.save_pretrained = partial(_call_on_base, save_pretrained, self)
        self.push_to_hub = partial(_call_on_base, push_to_hub, self)
        self.load_adapter = partial(loading.load_into_peft_model, self)


def _read_peft_config(
    original: Function, cls: type, pretrained_model_name_or_path: Any, subfolder: str | None = None, **kwargs: Any
) -> Any:
    source = pretrained_model_name_or_path
    try:
        config = original(cls, source, subfolder, **kwargs)
    except ValueError as error:
        subfolder = str(PurePosixPath(subfolder or "", HUB_SUBFOLDER))
        if error.__cause__ is None or not _is_kuramoto_adapter(source, kwargs | {"subfolder": subfolder}):
            raise
        config = original(cls, source, subfolder, **kwargs)
    if isinstance(config, KuramotoConfig) and _should_intercept_config.get():
        raise ValueError(f"{source} is a Kuramoto adapter.")  # Caught by `_load_adapter`.
    return config


def _load_peft_model(original: Function, *args: Any, **kwargs: Any) -> Any:
    arguments = _bind_arguments(original, *args, **kwargs)
    if (config := arguments.get("config")) is None:
        # The original would make these two reads, and skips them when it is passed a config.
        config = PeftConfig.from_pretrained(arguments["model_id"], **select_hub_options(arguments))
        if not isinstance(config, KuramotoConfig):
            arguments["config"] = type(config).from_pretrained(arguments["model_id"], **select_hub_options(arguments))
    load = loading.load_peft_model if isinstance(config, KuramotoConfig) else original
    return load(**arguments)


def _load_adapter(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Run the original, and interrupt it when it reads a `KuramotoConfig`, before it changes the model."""
    arguments = _bind_arguments(original, *args, **kwargs)
    model, source, config = arguments["self"], arguments.get("peft_model_id", ""), arguments.get("peft_config")
    download_options = getattr(arguments.get("load_config"), "download_kwargs", None) or {}
    options = download_options | arguments | (arguments.get("adapter_kwargs") or {})
    if not isinstance(config, KuramotoConfig):
        token = _should_intercept_config.set(True)
        try:
            return original(*args, **kwargs)
        except (ValueError, TypeError):  # The original rejects `steps` and `check_base` with a TypeError.
            if config is not None or not _is_kuramoto_adapter(source, options):
                raise
        finally:
            _should_intercept_config.reset(token)
    name, is_trainable = arguments.get("adapter_name") or "default", arguments.get("is_trainable", False)
    steps, hub_options = pop_step_count(options), select_hub_options(options)
    if (state_dict := arguments.get("adapter_state_dict")) is None:
        checkpoint, check_base = read_checkpoint(source, **hub_options), options.get("check_base", True)
        loading.load_into_base(
            model, checkpoint, name, is_trainable=is_trainable, check_base=check_base, config=config, steps=steps
        )
    elif steps is not None:
        raise UserError("steps= is not supported with adapter_state_dict=. Set steps in peft_config.")
    else:
        with rollback_on_error(model):
            model.add_adapter(config or PeftConfig.from_pretrained(source, **hub_options), name)
            set_peft_model_state_dict(model, state_dict, name)
        if not is_trainable:
            model.requires_grad_(False).eval()
    return LoadStateDictInfo(**{field.name: set() for field in fields(LoadStateDictInfo)})


def _load_model(original: Function, cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    """Record which checkpoint was read. If the source has no model weights but a Kuramoto adapter, load that."""
    source = pretrained_model_name_or_path
    try:
        result = original(cls, source, *args, **kwargs)
    except OSError:
        if not _is_kuramoto_adapter(source, kwargs):
            raise
    else:
        model = result[0] if isinstance(result, tuple) else result
        if getattr(model.config, "kuramoto", None) and not list_exported_blocks(model):
            raise UserError(
                f"{cls.__name__} would drop the Kuramoto blocks of {source}. Load it with an Auto class and "
                "trust_remote_code=True."
            )
        if source is not None and str(model.name_or_path) == str(source):
            record_location(model, str(source), kwargs)
        return result
    return _create_loader_class(cls).from_pretrained(source, **kwargs)


def _save_model(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Reject a model with an injected submodel, such as a vision-language model with blocks in its decoder."""
    return (raise_on_full_save if get_adapter_layers(self) else original)(self, *args, **kwargs)


def _patch_method(cls: type, name: str, extension: Function) -> None:
    """Make `cls.name(...)` call `extension(original, ...)`."""
    member = inspect.getattr_static(cls, name)
    original = getattr(member, "__func__", member)

    @wraps(original)
    def call_extension(*args: Any, **kwargs: Any) -> Any:
        return extension(original, *args, **kwargs)

    setattr(cls, name, classmethod(call_extension) if isinstance(member, classmethod) else call_extension)


def install() -> None:
    register_peft_method(
        name=MODEL_TYPE, config_cls=KuramotoConfig, model_cls=KuramotoTuner, prefix=KuramotoTuner.prefix
    )
    AutoConfig.register(MODEL_TYPE, KuramotoRepoConfig, exist_ok=True)
    for auto_class in AUTO_CLASSES.values():
        auto_class.register(KuramotoRepoConfig, _create_loader_class(auto_class), exist_ok=True)
    for names in SUPPORTED_PEFT_TASKS.values():
        names.append(PeftModel.__name__)  # Otherwise `pipeline` logs a model without a task_type as unsupported.
    _patch_method(PeftConfig, "from_pretrained", _read_peft_config)
    _patch_method(PeftModel, "__init__", _init_peft_model)
    _patch_method(PeftModel, "from_pretrained", _load_peft_model)
    _patch_method(PreTrainedModel, "from_pretrained", _load_model)
    _patch_method(PreTrainedModel, "load_adapter", _load_adapter)
    _patch_method(PreTrainedModel, "save_pretrained", _save_model)
    patch_pipelines()
