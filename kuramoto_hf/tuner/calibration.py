"""Calibrating an adapter with entity coupling on tokenized examples."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from kuramoto_hf.modeling.entity_block import EntityBlock
from kuramoto_hf.modeling.hooks import find_embedding_owner, get_adapter_layers, get_layer_device
from kuramoto_hf.modeling.lexicon import Lexicon, normalize_embeddings
from kuramoto_hf.tuner.lexicon_fitting import fit_lexicon
from kuramoto_hf.tuner.vocabulary import read_spelling
from linsys_hf._shared.errors import UserError

MAX_CALIBRATION_EXAMPLES = 2000


def _read_sequences(examples: Iterable[Any], vocabulary_size: int) -> list[list[int]]:
    """Return evenly spaced examples, or the first ones of a stream, without padding."""
    if isinstance(examples, Mapping):  # The output of a tokenizer for a batch.
        columns = {name: examples[name] for name in ("input_ids", "attention_mask") if name in examples}
        examples = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if hasattr(examples, "__len__") and hasattr(examples, "__getitem__"):
        dataset: Any = examples
        count = min(len(dataset), MAX_CALIBRATION_EXAMPLES)
        examples = (dataset[index * len(dataset) // count] for index in range(count))
    sequences = []
    for example in islice(examples, MAX_CALIBRATION_EXAMPLES):
        if not isinstance(example, Mapping) or "input_ids" not in example:
            raise UserError(f"calibration_data must be tokenized examples with input_ids, not {example!r:.80}.")
        ids = torch.atleast_2d(torch.as_tensor(example["input_ids"], dtype=torch.long, device="cpu"))
        mask = torch.as_tensor(example.get("attention_mask", 1), device="cpu").bool().expand_as(ids)
        sequences += [row[is_token].tolist() for row, is_token in zip(ids, mask, strict=True) if is_token.any()]
    if not sequences:
        raise UserError("calibration_data contains no tokens in input_ids.")
    if not 0 <= min(map(min, sequences)) <= max(map(max, sequences)) < vocabulary_size:
        raise UserError(f"calibration_data has input_ids outside the vocabulary of {vocabulary_size:,} tokens.")
    return sequences


def _calibrate_lexicon(lexicon: Lexicon, embedding: Any, device: torch.device, examples: Any, tokenizer: Any) -> None:
    def embed(ids: Tensor) -> Tensor:
        return normalize_embeddings(embedding(ids.to(device)).float().cpu())

    token_count = min(len(tokenizer), embedding.num_embeddings)
    fit_lexicon(lexicon, embed, _read_sequences(examples, token_count), read_spelling(tokenizer, token_count))


def _load_base_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UserError(f"calibration_data requires a tokenizer, and {name!r} has none. Pass tokenizer=.") from error


@torch.no_grad()
def calibrate_kuramoto(model: nn.Module, examples: Any, tokenizer: Any = None, adapter_name: str = "default") -> None:
    """Tell a new adapter with entity coupling which tokens are likely to be names, and which end sentences.

    Args:
        examples: A dataset or iterable of tokenized examples or batches, each with `input_ids`. At most 2,000 are read.
        tokenizer: The tokenizer that produced them. By default it is loaded from the base model's name.
    """
    base: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    for layer in get_adapter_layers(base):
        if isinstance(block := dict(layer.blocks.items()).get(adapter_name), EntityBlock):
            owner: Any = find_embedding_owner(base, layer.path)
            embedding, was_training = owner.get_input_embeddings(), owner.training
            path = next(path for path, module in base.named_modules() if module is embedding)
            tokenizer = _load_base_tokenizer(base.name_or_path) if tokenizer is None else tokenizer
            try:
                _calibrate_lexicon(
                    block.graph.lexicon, embedding.eval(), get_layer_device(base, path), examples, tokenizer
                )
            finally:
                embedding.train(was_training)
            return
    raise UserError(f'calibration_data requires couple_tokens=True and coupling="entity" in adapter {adapter_name!r}.')
