"""The PEFT config of a Kuramoto adapter."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from peft import PeftConfig

from kuramoto_hf.storage.config import PEFT_TYPE, AdapterConfig, migrate_config
from kuramoto_hf.tuner.compat import register_peft_type
from linsys_hf._shared.errors import UserError

KURAMOTO = register_peft_type(PEFT_TYPE)


def _migrate_on_init(cls: Any) -> Any:
    """PEFT passes the content of adapter_config.json directly to the constructor."""
    original_init = cls.__init__

    @wraps(original_init)
    def init_config(self: Any, *args: Any, **values: Any) -> None:
        original_init(self, *args, **(migrate_config(values) if "format_version" in values else values))

    cls.__init__ = init_config
    return cls


@_migrate_on_init
@dataclass
class KuramotoConfig(AdapterConfig, PeftConfig):
    """The config of Kuramoto blocks as a PEFT method. It has every field of `BlockSettings`, and the following.

    Args:
        layers: The layers that are followed by a block: indices (also negative), ranges, "all", module paths, or
            strings such as "2" and "2:5". Defaults to every layer, or to one layer with `couple_tokens`.
        stack: The stack that the indices refer to, as a name from `list_stacks` or a part of one.
        width: The layers' output size, as one integer or by layer path. Inferred by default.
        channels_first: Whether the features are on axis 1 instead of the last axis, as one value or by layer path.
        modules_to_save: Additional modules to train and save. A newly initialized head is added automatically.
    """

    def __post_init__(self) -> None:
        PeftConfig.__post_init__(self)
        AdapterConfig.__post_init__(self)
        self.peft_type = KURAMOTO
        if not isinstance(self.channels_first, (bool, dict, type(None))):
            raise UserError(f"channels_first must be True, False or None, not {self.channels_first!r}.")
        if isinstance(self.layers, Iterable) and not isinstance(self.layers, (str, range)):
            self.layers = list(self.layers)
        if (modules := self.modules_to_save) is not None:
            self.modules_to_save = [modules] if isinstance(modules, str) else list(modules)
