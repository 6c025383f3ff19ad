"""The PEFT layer that contains the blocks after one target layer."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from kuramoto_hf.modeling.hooks import AdapterLayer
from kuramoto_hf.tuner.compat import LayerBase
from linsys_hf._shared.errors import UserError


def raise_on_merge(*args: Any, **kwargs: Any) -> NoReturn:
    raise UserError(
        "Kuramoto blocks cannot be merged into the base model's weights, because they are not linear. Call "
        "kuramoto_hf.export_model(model, output_directory) to write a standalone model, or unload() to remove them."
    )


class KuramotoLayer(LayerBase, AdapterLayer):
    adapter_layer_names = ("blocks",)
    merge = raise_on_merge

    def __init__(self, path: str) -> None:
        AdapterLayer.__init__(self, path)
        self.merged_adapters: list[str] = []
        self.batch_adapter_names: list[str] | None = None
        """In a mixed batch, the adapter of each input."""

    def get_active_adapters(self) -> list[str]:
        names: Any = self.batch_adapter_names or self.active_adapters
        return [] if self.disable_adapters else [name for name in dict.fromkeys(names) if name in self.blocks]

    def select(self, name: str, hidden_states: Tensor, block_output: Tensor) -> Tensor:
        """In a mixed batch every block runs on all sequences, so that masks and caches need no slicing."""
        if self.batch_adapter_names is None:
            return block_output
        names = expand_adapter_names(self.batch_adapter_names, len(hidden_states))
        mask = torch.tensor([entry == name for entry in names], device=hidden_states.device)
        return torch.where(mask.view(-1, *[1] * (hidden_states.ndim - 1)), block_output, hidden_states)


def expand_adapter_names(names: list[str], batch_size: int) -> list[str]:
    """Repeat each input's adapter name for its beams or samples, which are adjacent in the batch."""
    if not names or batch_size % len(names):
        raise UserError(f"Length of `adapter_names` should be the number of inputs: {len(names)} for {batch_size}.")
    return [name for name in names for _ in range(batch_size // len(names))]
