"""The inputs of `kuramoto inspect`: a saved adapter with a text, or with validation data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from peft import PeftModel

from kuramoto_hf.inference.evaluate import evaluate_examples
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.modeling.config import TEXT_COUPLINGS
from kuramoto_hf.preprocessing.pipeline import prepare_splits
from kuramoto_hf.preprocessing.sources import open_data
from kuramoto_hf.preprocessing.summary import set_progress_bars
from linsys_hf._shared.errors import UserError

DEFAULT_TEXT = "Two pendulum clocks that hang from one beam will, after a while, swing in step with each other."
DEFAULT_MAX_EVAL_SAMPLES = 64


@dataclass
class InspectionInputs:
    model: PeftModel
    inputs: dict[str, Any]
    """One example, as keyword arguments of `model`."""
    tokens: list[str] | None
    compute_loss: Callable[[], float] | None
    loss_description: str


def _decode_each_token(tokenizer: Any, ids: torch.Tensor) -> list[str]:
    return [tokenizer.decode([token]) for token in ids.flatten().tolist()]


def load_text_inputs(adapter: SavedAdapter, text: str | None) -> InspectionInputs:
    model = adapter.load_model()
    if model.main_input_name != "input_ids":
        raise UserError(f"{adapter.loader.name} does not take text. Pass --train_file or --dataset_name.")
    tokenizer = adapter.loader.load_processor()
    ids = tokenizer(DEFAULT_TEXT if text is None else text, truncation=True, return_tensors="pt").input_ids
    if ids.numel() < 2:
        raise UserError("--text must have at least two tokens.")
    inputs = send_to_device({"input_ids": ids} | ({"labels": ids} if model.can_generate() else {}), model.device)
    compute_loss = torch.no_grad()(lambda: model(**inputs).loss.item()) if model.can_generate() else None
    description = "the text" if text else "a sample sentence"
    return InspectionInputs(model, inputs, _decode_each_token(tokenizer, ids), compute_loss, description)


def load_validation_inputs(adapter: SavedAdapter, scratch_directory: Path) -> InspectionInputs:
    """Split the data that the adapter's flags name as training does, and use the validation examples."""
    arguments, seed = adapter.data_arguments, adapter.specification.data_seed
    arguments = replace(arguments, max_eval_samples=arguments.max_eval_samples or DEFAULT_MAX_EVAL_SAMPLES)
    with set_progress_bars(adapter.show_progress):
        train, validation = open_data(arguments, seed, adapter.flags.get("hub_token"))
        task = adapter.create_task(train[0], labelled=True)
        # The training examples are not used, so a stream is read only as far as --streaming_megabytes.
        splits = prepare_splits(task, train, validation, arguments, scratch_directory, seed=seed, example_budget=1)
    adapter.loader.check_labels(task)
    model, examples = adapter.load_model(task), splits.validation
    inputs = send_to_device(task.collate([examples[0]]), model.device)
    is_decoder_input = task.name == "seq2seq" and model.active_peft_config.coupling not in TEXT_COUPLINGS
    ids = inputs.get("labels" if is_decoder_input else "input_ids")
    return InspectionInputs(
        model,
        inputs,
        None if ids is None else _decode_each_token(task.processor, ids.clamp_min(0)),
        lambda: evaluate_examples(task, model, examples, adapter.specification.eval_batch_size)[None]["loss"],
        f"{len(examples)} validation examples",
    )
