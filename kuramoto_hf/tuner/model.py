"""The PEFT tuner: adding adapters to a base model, switching between them, and removing them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from peft.functional import delete_adapter, set_adapter
from peft.utils import ModulesToSaveWrapper
from torch import nn

from kuramoto_hf.hub import push_to_hub
from kuramoto_hf.modeling.hooks import (
    CHILD_NAME,
    attach_blocks,
    build_blocks,
    get_adapter_layers,
    iter_blocks,
    mark_supervised_hook,
    pass_embeddings_hook,
    run_blocks_hook,
)
from kuramoto_hf.storage.config import BaseInfo
from kuramoto_hf.storage.saving import bind_methods, save_pretrained
from kuramoto_hf.storage.state import (
    activate_task_settings,
    attach_state,
    get_adapter_configs,
    get_state,
    get_task_settings,
    reset_state,
    set_task_settings,
)
from kuramoto_hf.storage.steps import StepArgumentHooks, enable_step_arguments, restore_generation_methods
from kuramoto_hf.storage.weights import get_named_tensors, select_base_tensors
from kuramoto_hf.tuner import compat
from kuramoto_hf.tuner.base_model_info import describe_base
from kuramoto_hf.tuner.config import KURAMOTO, KuramotoConfig
from kuramoto_hf.tuner.defaults import add_embedding_sizes, resolve_settings
from kuramoto_hf.tuner.layer import KuramotoLayer, expand_adapter_names, raise_on_merge
from kuramoto_hf.tuner.modules_to_save import check_backbone_is_pretrained, resolve_modules_to_save
from kuramoto_hf.tuner.runtime_checks import add_runtime_checks, remove_runtime_checks
from kuramoto_hf.tuner.safeguards import keep_full_precision, set_base_safeguards
from kuramoto_hf.tuner.target_layers import find_targets
from linsys_hf._shared.errors import UserError

LORA_HINT = 'To combine LoRA with blocks, call base.add_adapter(lora_config, "lora") and then inject into base.'
NO_ADAPTER = "__base__"
_BOUND_METHODS = ("save_pretrained", "push_to_hub", "set_adapter", "delete_adapter")


class _PeftConfigs(dict[str, Any]):
    """A model's `peft_config`. It rejects another method after the blocks, since adding one deactivates them."""

    def __setitem__(self, name: str, config: Any) -> None:
        if config.peft_type != KURAMOTO and any(other.peft_type == KURAMOTO for other in self.values()):
            raise UserError(f"This model already has Kuramoto blocks. {LORA_HINT}")
        super().__setitem__(name, config)

    def update(self, configs: Mapping[str, Any]) -> None:  # type: ignore[override]
        for name, config in configs.items():
            self[name] = config


def list_active_adapters(model: nn.Module) -> list[str]:
    names = (name for layer in get_adapter_layers(model) for name in getattr(layer, "active_adapters", layer.blocks))
    configs = get_adapter_configs(model)
    return [name for name in dict.fromkeys(names) if name in configs]


def _sync_task_settings(model: nn.Module) -> None:
    """Give the model's configs the labels and special tokens of the active adapter."""
    if active_adapters := list_active_adapters(model):
        activate_task_settings(model, active_adapters[0])


def _save_active_adapter(model: Any, save_directory: Any, **options: Any) -> None:
    """Like transformers, save only the active adapter, at the root, whatever its name."""
    if len(names := list_active_adapters(model)) != 1:
        raise UserError(f"Select the adapter to save with set_adapter. The active adapters are {names}.")
    options.setdefault("selected_adapters", names)
    save_pretrained(model, save_directory, root_adapter=names[0], **options)


def _set_transformers_adapter(model: Any, *args: Any, **kwargs: Any) -> None:
    type(model).set_adapter(model, *args, **kwargs)
    _sync_task_settings(model)


def _delete_transformers_adapter(model: Any, adapter_names: list[str] | str) -> None:
    remove_adapters(
        model, [adapter_names] if isinstance(adapter_names, str) else adapter_names, type(model).delete_adapter
    )


def _is_model_hook(hook: Any) -> bool:
    """Return whether injection registered `hook` on the base model or on a model within it."""
    return hook in (mark_supervised_hook, pass_embeddings_hook) or isinstance(
        getattr(hook, "__self__", None), StepArgumentHooks
    )


def _delete_peft_adapter(model: nn.Module, name: str) -> None:
    vars(model).get("peft_config", {}).pop(name, None)
    delete_adapter(model, name, KuramotoTuner.prefix)


def remove_adapters(model: nn.Module, names: list[str], delete: Any = _delete_peft_adapter) -> None:
    """Remove adapters by calling `delete(model, name)`. Removing the last one restores the base model."""
    block_classes = {type(block).__name__ for *_, block in iter_blocks(model)}
    state = get_state(model)
    for name in names:
        delete(model, name)
        remove_runtime_checks(model, name)
        if state.active_adapter == name:
            activate_task_settings(model, None)
        state.inactive_task_settings.pop(name, None)
        state.adapter_locations.pop(name, None)
    for layer in get_adapter_layers(model):
        if not layer.blocks:
            compat.remove_hooks(target := model.get_submodule(layer.path), lambda hook: hook is run_blocks_hook)
            delattr(target, CHILD_NAME)
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, ModulesToSaveWrapper) and not module.modules_to_save:
            model.set_submodule(path, module.original_module)
    if get_adapter_layers(model):
        _sync_task_settings(model)
        return
    for module in model.modules():
        for name in _BOUND_METHODS:
            vars(module).pop(name, None)
        compat.remove_hooks(module, _is_model_hook)
    set_base_safeguards(model, False)
    restore_generation_methods(model)
    compat.update_no_split_modules(model, add=set(), remove=block_classes)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad or key in state.trainable_keys)
    reset_state(model)
    if not vars(model).get("peft_config"):
        vars(model).pop("peft_config", None)
        compat.set_transformers_adapters(model, False)


@contextmanager
def rollback_on_error(model: nn.Module) -> Iterator[None]:
    """If the body raises, remove the adapters that it added."""

    def get_adapter_names() -> set[str]:
        return {*vars(model).get("peft_config", ()), *(name for _, name, _ in iter_blocks(model))}

    previous_names = get_adapter_names()
    try:
        yield
    except BaseException:
        if added := sorted(get_adapter_names() - previous_names):
            remove_adapters(model, added)
        elif not get_adapter_layers(model):
            reset_state(model)
        raise


def _check_can_inject(model: nn.Module, name: str, is_peft_model: bool) -> None:
    configs = vars(model).get("peft_config", {})
    if hasattr(model, "get_base_model") or (get_adapter_layers(model) and (is_peft_model or not configs)):
        raise UserError(
            "This model already has adapters. Add another to the model from inject_kuramoto or load_kuramoto with "
            f"model.add_adapter(name, KuramotoConfig(...)), or start again from model.unload(). {LORA_HINT}"
        )
    if name in configs:
        raise UserError(f"This model already has an adapter named {name!r}. {LORA_HINT}")
    other_configs = [config for config in configs.values() if config.peft_type != KURAMOTO]
    if other_configs and not compat.has_transformers_adapters(model):
        raise UserError(f"This model is the base of another PeftModel. {LORA_HINT}")
    if any(getattr(config, "modules_to_save", None) for config in other_configs):
        raise UserError(
            "An adapter that is combined with blocks cannot have modules_to_save. Pass them to inject_kuramoto."
        )


def _resolve_config(model: nn.Module, config: KuramotoConfig) -> tuple[KuramotoConfig, BaseInfo]:
    """Return a copy of `config` with explicit targets and settings for `model`, and the model's `BaseInfo`."""
    targets = find_targets(model, config.layers, config.stack, config.width, config.channels_first, config)
    widths = {path: target.width for path, target in targets.items()}
    if (info := get_state(model).base) is None:
        base_name, commit, info = describe_base(model)
    else:
        existing = next(iter(get_adapter_configs(model).values()), config)
        base_name, commit = existing.base_model_name_or_path, existing.revision
    names = config.modules_to_save or []
    check_backbone_is_pretrained(
        model, info.new_weights, [*names, *config.base.own_weights, *_list_saved_modules(model)]
    )
    paths = [*targets, *(layer.path for layer in get_adapter_layers(model))]
    modules = resolve_modules_to_save(model, names, info.new_weights, paths, bool(config.task_type or config.targets))
    auto_mapping = {"base_model_class": info.model_class, "parent_library": type(model).__module__}
    settings = config.resolve_defaults() if config.targets else resolve_settings(model, widths, config)
    changes = {
        **settings,
        "layers": list(targets),
        "stack": None,
        "targets": add_embedding_sizes(model, targets, settings["coupling"]),
        "modules_to_save": modules or None,
        "base_model_name_or_path": base_name,
        "revision": commit or (None if config.targets else config.revision),
        "auto_mapping": None if config.task_type else auto_mapping,
    }
    return replace(config, **changes, base=BaseInfo(), other_adapters=[], weights_digest=None), info


def _list_saved_modules(model: nn.Module) -> list[str]:
    return [path for config in get_adapter_configs(model).values() for path in config.modules_to_save or ()]


def _pass_adapter_names(names: list[str], wrapper: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    names = [n if n in wrapper.modules_to_save else NO_ADAPTER for n in expand_adapter_names(names, len(args[0]))]
    return args, kwargs | {"adapter_names": names}


class KuramotoTuner(compat.TunerBase):
    tuner_layer_cls = KuramotoLayer
    target_module_mapping: ClassVar[dict[str, list[str]]] = {}
    merge_adapter = merge_and_unload = raise_on_merge

    def __init__(self, model: nn.Module, peft_config: Any, adapter_name: str, **options: Any) -> None:
        # A PeftModel passes a dict of configs, and transformers' `add_adapter` passes one config.
        self.is_peft_model = isinstance(peft_config, dict)
        _check_can_inject(model, adapter_name, self.is_peft_model)
        nn.Module.__init__(self)
        self.model, self.active_adapter = model, adapter_name
        self.targeted_module_names: list[str] = []
        self.targeted_parameter_names: list[str] = []
        configs = vars(model).get("peft_config", {})
        self.peft_config = configs if isinstance(configs, _PeftConfigs) else _PeftConfigs(configs)
        config = peft_config[adapter_name] if self.is_peft_model else peft_config
        self._inject(adapter_name, config)
        set_adapter(model, adapter_name, config.inference_mode, KuramotoLayer)
        _sync_task_settings(model)

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **options: Any) -> None:
        self._inject(adapter_name, self.peft_config.pop(adapter_name))

    def _prepare_base_model(self) -> None:
        """Freeze the base model and override its methods, before its first adapter is added."""
        model = self.model
        get_state(model).trainable_keys = {key for key, p in model.named_parameters() if p.requires_grad}
        for tensor in select_base_tensors(get_named_tensors(model)).values():
            tensor.requires_grad_(False)
        enable_step_arguments(model)

    def _inject(self, name: str, config: KuramotoConfig) -> None:
        model: Any = self.model
        if not name or "." in name or "/" in name or name == NO_ADAPTER or hasattr(nn.ModuleDict(), name):
            raise UserError(f"{name!r} is not a valid adapter name.")
        config, info = _resolve_config(model, config)
        blocks = build_blocks(model, config.targets, **config.settings)
        existing_layers = get_adapter_layers(model)
        is_disabled = any(layer.disable_adapters for layer in existing_layers)
        is_active, is_frozen = name in self.active_adapters, config.inference_mode
        with rollback_on_error(model):
            self.peft_config[name] = config
            model.peft_config, attach_state(model).base = self.peft_config, info
            if not existing_layers:
                self._prepare_base_model()
            set_task_settings(model, name, get_task_settings(model, name))
            attach_blocks(model, name, config.targets, blocks, KuramotoLayer)
            compat.add_modules_to_save(model, name, config.modules_to_save, is_frozen=is_frozen, is_active=is_active)
            for layer in model.modules():
                if isinstance(layer, KuramotoLayer):
                    layer.set_adapter_state(self.active_adapters, is_disabled)
            for block in blocks.values():
                keep_full_precision(model, block.requires_grad_(is_active and not is_frozen))
            add_runtime_checks(model, name)
            set_base_safeguards(model, True)
            compat.update_no_split_modules(model, add={type(b).__name__ for b in blocks.values()}, remove=set())
            bind_methods(
                model,
                save_pretrained=save_pretrained if self.is_peft_model else _save_active_adapter,
                push_to_hub=push_to_hub,
                set_adapter=_set_transformers_adapter,
                delete_adapter=_delete_transformers_adapter,
            )
        self.targeted_module_names += [path for path in config.targets if path not in self.targeted_module_names]

    def set_adapter(self, *args: Any, **kwargs: Any) -> None:
        super().set_adapter(*args, **kwargs)
        _sync_task_settings(self.model)

    @contextmanager
    def use_mixed_batch(self, names: list[str]) -> Iterator[None]:
        """Within the context, input `i` of a batch uses the adapter `names[i]`, or none if that is "__base__"."""
        configs = get_adapter_configs(self.model)
        if self.training:
            raise UserError("Cannot pass `adapter_names` when the model is in training mode.")
        if unknown := sorted(set(names) - {NO_ADAPTER, *configs}):
            raise UserError(f"Trying to infer with non-existing adapter(s): {', '.join(unknown)}")
        if len(configs) < len(self.peft_config):
            raise UserError("`adapter_names` is not supported when blocks are combined with another PEFT method.")
        with ExitStack() as cleanup:
            for module in self.model.modules():
                if isinstance(module, KuramotoLayer):
                    cleanup.callback(setattr, module, "batch_adapter_names", module.batch_adapter_names)
                    module.batch_adapter_names = list(names)
                elif isinstance(module, ModulesToSaveWrapper):
                    hook = partial(_pass_adapter_names, names)
                    cleanup.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if eos_token_ids := self._merge_eos_token_ids(set(names) - {NO_ADAPTER}):
                generation_config: Any = self.model.generation_config
                cleanup.callback(setattr, generation_config, "eos_token_id", generation_config.eos_token_id)
                generation_config.eos_token_id = eos_token_ids
            yield

    def _merge_eos_token_ids(self, names: set[str]) -> list[int]:
        """`generate` takes one set of end tokens for the whole batch."""
        settings = [get_task_settings(self.model, name).get("generation_config", {}) for name in names]
        values = [value for entry in settings if (value := entry.get("eos_token_id")) is not None]
        return sorted({token for value in values for token in (value if isinstance(value, list) else [value])})

    def delete_adapter(self, adapter_name: str) -> None:
        delete = super().delete_adapter
        remove_adapters(self.model, [adapter_name], lambda _, name: delete(name))

    def unload(self) -> nn.Module:
        """Remove all Kuramoto adapters, and return the base model as it was before injection."""
        remove_adapters(self.model, list(get_adapter_configs(self.model)))
        return self.model
