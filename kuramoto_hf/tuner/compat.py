"""Every use of a private API of PEFT, transformers or torch. tests/kuramoto/tuner/test_compat.py pins them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftType
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, _set_trainable
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from kuramoto_hf.storage.checkpoint import build_meta_block_tensors
from kuramoto_hf.storage.weights import BLOCKS_PATH, PEFT_PREFIX, check_tensors, get_named_tensors, is_block_key

AUTO_CLASSES = {name: cls for name, cls in vars(modeling_auto).items() if name.startswith("AutoModel")}


def register_peft_type(name: str) -> Any:
    """Add a member to `PeftType`. PEFT registers methods only for members, and has no API to add one."""
    if name not in PeftType.__members__:
        member = str.__new__(PeftType, name)
        member._name_ = member._value_ = name
        PeftType._member_map_[name] = PeftType._value2member_map_[name] = member
        PeftType._member_names_.append(name)
        type.__setattr__(PeftType, name, member)
    return PeftType[name]


class LayerBase(BaseTunerLayer):
    """A PEFT layer that wraps no module."""

    weight = bias = property()

    def set_adapter_state(self, active_adapters: list[str], is_disabled: bool) -> None:
        """Set the active adapters without changing `requires_grad`, which `set_adapter` would."""
        self._active_adapter, self._disable_adapters = active_adapters, is_disabled

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: object = None) -> None:
        """Blocks are created on their layer's device, and keep their own dtype."""


class TunerBase(BaseTuner):
    """A PEFT method that replaces no module, and whose keys contain the adapter name before nested parameters."""

    prefix = BLOCKS_PATH

    def _create_and_replace(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Kuramoto blocks run after layers, and do not replace them.")

    @contextmanager
    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        if (names := kwargs.get("adapter_names")) is None:
            yield
        else:
            with self.use_mixed_batch(names):
                yield

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        return key.replace(f".{BLOCKS_PATH}.{adapter_name}.", f".{BLOCKS_PATH}.")

    @classmethod
    def _get_adapter_state_dict(
        cls, model: nn.Module, config: Any, adapter_name: str, state_dict: dict[str, Tensor], **unused: Any
    ) -> dict[str, Tensor]:
        return {key: value for key, value in state_dict.items() if f".{BLOCKS_PATH}.{adapter_name}." in key}

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: Any, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Also validate the state dict, since `set_peft_model_state_dict` skips missing and unexpected keys."""
        state_dict = {key.removeprefix(PEFT_PREFIX) if is_block_key(key) else key: t for key, t in state_dict.items()}
        block_tensors = {key: tensor for key, tensor in state_dict.items() if is_block_key(key)}
        check_tensors(build_meta_block_tensors(config), block_tensors, "the state dict")
        model_keys = cls._get_adapter_state_dict(model, config, adapter_name, get_named_tensors(model))
        keys = {cls._remove_adapter_name_from_key(k, adapter_name).removeprefix(PEFT_PREFIX): k for k in model_keys}
        return {keys.get(key, key): tensor for key, tensor in state_dict.items()}


def add_modules_to_save(
    model: nn.Module, adapter_name: str, paths: list[str] | None, *, is_frozen: bool, is_active: bool
) -> None:
    """Give an adapter its own copies of the modules `paths`, tied as their originals are."""
    _set_trainable(model, adapter_name, paths, is_frozen, activate_adapter=is_active)
    copies: dict[int, nn.Parameter] = {}
    for wrapper in model.modules():
        if isinstance(wrapper, ModulesToSaveWrapper) and adapter_name in wrapper.modules_to_save:
            copy = wrapper.modules_to_save[adapter_name]
            for key, original in wrapper.original_module.named_parameters(remove_duplicate=False):
                owner, _, name = key.rpartition(".")
                # Under `low_cpu_mem_usage`, setattr would move the parameter to the meta device and untie it.
                copy.get_submodule(owner)._parameters[name] = copies.setdefault(id(original), copy.get_parameter(key))


def has_transformers_adapters(model: nn.Module) -> bool:
    """Return whether the adapter methods of transformers, such as `set_adapter`, are enabled for `model`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def set_transformers_adapters(model: nn.Module, is_enabled: bool) -> None:
    vars(model).pop("_hf_peft_config_loaded", None)
    if is_enabled:
        vars(model)["_hf_peft_config_loaded"] = True


def update_no_split_modules(model: nn.Module, add: set[str], remove: set[str]) -> None:
    """FSDP shards each listed class as its own unit, which may then have another dtype than its layer."""
    if names := vars(model).get("_no_split_modules"):
        vars(model)["_no_split_modules"] = type(names)({*names, *add} - remove)


def remove_hooks(module: nn.Module, predicate: Callable[[Any], bool]) -> None:
    """Remove the forward hooks and pre-hooks that satisfy `predicate`. Unlike a handle, this works on a copy too."""
    flags = (
        module._forward_hooks_with_kwargs,
        module._forward_hooks_always_called,
        module._forward_pre_hooks_with_kwargs,
    )
    for hooks in (module._forward_hooks, module._forward_pre_hooks):
        for key in [key for key, hook in list(hooks.items()) if predicate(hook)]:
            for entries in (hooks, *flags):
                entries.pop(key, None)


def get_declared_layer_classes(model: nn.Module) -> set[str]:
    """Return the names of the classes that the model declares as its layers."""
    names: set[str] = set()
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            names.update(module._no_split_modules or ())
            recorders = (module._can_record_outputs or {}).get("hidden_states", [])
            for recorder in recorders if isinstance(recorders, list) else [recorders]:
                target: Any = getattr(recorder, "target_class", None) or getattr(recorder, "class_name", recorder)
                names.add(getattr(target, "__name__", target))
    return names


def was_loaded(tensor: Tensor) -> bool:
    """transformers flags each tensor that it loads. Copying or offloading a model drops the flags."""
    return getattr(tensor, "_is_hf_initialized", False)


def get_builtin_model_classes(model_type: str | None) -> dict[str, tuple[str, ...]]:
    """Return the names of the model classes that each Auto class of transformers has for `model_type`."""
    entries = {
        name: auto_class._model_mapping._model_mapping.get(model_type) for name, auto_class in AUTO_CLASSES.items()
    }
    return {name: (entry,) if isinstance(entry, str) else tuple(entry) for name, entry in entries.items() if entry}


def list_auto_classes(model: nn.Module) -> list[str]:
    """Return the names of the Auto classes that build the class of `model`, the most specific first."""
    class_name, config = type(model).__name__, getattr(model, "config", None)
    builtin = get_builtin_model_classes(getattr(config, "model_type", None))
    remote = getattr(config, "auto_map", None) or {}

    def is_match(name: str) -> bool:
        registered = getattr(AUTO_CLASSES[name]._model_mapping._extra_content.get(type(config)), "__name__", None)
        return class_name in (*builtin.get(name, ()), registered, remote.get(name, "").rpartition(".")[2])

    return sorted(filter(is_match, AUTO_CLASSES), key=lambda name: name.endswith("PreTraining")) or ["AutoModel"]
