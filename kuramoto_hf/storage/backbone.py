"""Loading a pretrained model under a task head, with a guarantee that its backbone comes from the checkpoint."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from linsys_hf._shared.errors import UserError

# Parts of a backbone that only some heads or pretraining objectives use, so that checkpoints often omit them.
_OPTIONAL_BACKBONE_WEIGHTS = re.compile(r"(^|\.)(pooler|mask_token|masked_spec_embed)(\.|$)")


def list_head_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the direct children of `model` that have parameters and are not part of its backbone."""

    def is_backbone(child: nn.Module) -> bool:
        if model.base_model is not model:
            return child is model.base_model
        if not re.search("For[A-Z]|Head|With", type(model).__name__):
            return True
        # Classes such as T5ForQuestionAnswering own the embeddings, the encoder and the decoder directly.
        return any(isinstance(module, (PreTrainedModel, nn.Embedding, nn.ModuleList)) for module in child.modules())

    return [name for name, child in model.named_children() if list(child.parameters()) and not is_backbone(child)]


def load_with_report(loader: Any, name: str, options: dict[str, Any]) -> tuple[PreTrainedModel, set[str], set[str]]:
    """Return the model, the names of its newly initialized parameters, and the unused checkpoint keys."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # The caller checks the load report instead of printing it.
    try:
        model, report = loader.from_pretrained(
            name, **options | {"ignore_mismatched_sizes": True, "output_loading_info": True}
        )
    finally:
        transformers_logging.set_verbosity(verbosity)
    new_keys = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    parameter_names = {key for key, _ in model.named_parameters(remove_duplicate=False)}
    return model, new_keys & parameter_names, set(report["unexpected_keys"])


def find_missing_backbone_keys(
    model: PreTrainedModel, new_keys: Collection[str], allowed: Collection[str]
) -> list[str]:
    """Return the `new_keys` that belong to the backbone and are not inside a parameter or module in `allowed`."""
    prefixes = tuple(f"{name}." for name in (*list_head_names(model), *allowed))
    return sorted(
        key for key in new_keys if not f"{key}.".startswith(prefixes) and not _OPTIONAL_BACKBONE_WEIGHTS.search(key)
    )


def load_pretrained(
    loader: Any, name: str, *, allowed_missing: Collection[str] = (), **options: Any
) -> tuple[PreTrainedModel, list[str]]:
    """Call `loader.from_pretrained(name, **options)`, and raise unless the checkpoint provides the whole backbone.

    Args:
        allowed_missing: parameter or module names that the caller will overwrite.

    Returns:
        The model, and the names of the parameters that were newly initialized.
    """
    model, new_keys, unused_keys = load_with_report(loader, name, options)
    missing = find_missing_backbone_keys(model, new_keys, allowed_missing)
    # A head class can use another prefix than its family's checkpoints: `transformer.` in LlamaForQuestionAnswering.
    prefix = f"{model.base_model_prefix}."
    suffixes = {key.removeprefix(prefix) for key in missing if key.startswith(prefix)}
    if checkpoint_prefixes := {key.partition(".")[0] for key in unused_keys if key.partition(".")[2] in suffixes}:
        del model
        key_mapping = {rf"^{re.escape(min(checkpoint_prefixes))}\.": prefix}
        model, new_keys, _ = load_with_report(loader, name, options | {"key_mapping": key_mapping})
        missing = find_missing_backbone_keys(model, new_keys, allowed_missing)
    if missing:
        raise UserError(
            f"{len(missing):,} backbone parameter(s) of {type(model).__name__} are missing from {name} or have another "
            f"shape there, such as {', '.join(missing[:3])}. They would be randomly initialized; only a head may be "
            "new. Use a checkpoint that contains the whole backbone."
        )
    return model, sorted(new_keys)
