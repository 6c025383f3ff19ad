"""The base class of the tasks that generate text, and their generation settings."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedModel

from kuramoto_hf.data.prompts import PromptFormat
from kuramoto_hf.data.records import Cells, PreprocessingStats, Record
from kuramoto_hf.tasks.base import IGNORE_INDEX, Batch, ColumnSpec, Prediction, compute_cross_entropy
from kuramoto_hf.tasks.text import TextTask, build_text_key

MAX_SAMPLE_TOKENS = 40
# A base model sets these for its own targets. With other values, it may be unable to generate the trained ones.
NEUTRAL_GENERATION_SETTINGS = {
    "min_length": 0,
    "min_new_tokens": None,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "forced_eos_token_id": None,  # It would also hide that an output was truncated.
}

PAIR_ROLES = {
    "prompt": ColumnSpec(
        "prompt instruction+input instruction+context instruction context+question question input source document "
        "article dialogue",
        "The prompt or source text. Several columns are joined by blank lines.",
        multiple=True,
    ),
    "completion": ColumnSpec("completion response output answer target summary highlights", "The text to generate."),
}
PREFERENCE_ADVICE = (
    "This is preference data: train on it with TRL's DPOTrainer, as in scripts/recipes/dpo.py, "
    "or select the target column, as in --completion_column chosen"
)
GENERATION_CONFLICTS = {
    "chosen rejected chosen_response rejected_response kto_tag": PREFERENCE_ADVICE,
    "image images video videos audio audios": "This command trains language models on text only",
    "input context choices options passage": "To include it, pass all columns of the prompt to --prompt_column",
}
CHAT_COLUMNS = "system system_prompt history tools functions reasoning reasoning_content thinking"


def read_pair(cells: Cells) -> Record:
    prompt = cells.require_text("prompt")
    return {"prompt": prompt, "reference": cells.get_text("completion") or None, "key": build_text_key(prompt)}


def configure_generation(model: Any, tokenizer: Any, stop_token_ids: Iterable[int] = ()) -> None:
    """Update `model.generation_config`, so that generation starts and stops like the training examples."""
    config = model.generation_config
    for name, value in NEUTRAL_GENERATION_SETTINGS.items():
        if getattr(config, name, None) is not None:
            setattr(config, name, value)
    inherited = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.eos_token_id = sorted({*inherited, tokenizer.eos_token_id, *stop_token_ids} - {None}) or None
    config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if getattr(tokenizer, "tgt_lang", None):
        # A target starts with its language code, except in mBART, which appends the code and starts decoding from it.
        target = tokenizer(text_target="")["input_ids"]
        if target[0] == tokenizer.eos_token_id:
            config.decoder_start_token_id = target[-1]
        else:
            config.forced_bos_token_id = target[0]


def _is_stop_token(model: PeftModel, ids: Tensor) -> Tensor:
    return torch.isin(ids, ids.new_tensor(model.generation_config.eos_token_id or []))


class GreedyLossRecorder(LogitsProcessor):
    """Records the loss of each token of greedy decoding, which saves a second pass over the prompts."""

    def __init__(self) -> None:
        self.losses_by_position: dict[int, Tensor] = {}

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        # Assisted decoding scores a position again after it rejects a candidate before it.
        self.losses_by_position[input_ids.shape[1]] = -scores.log_softmax(-1).amax(-1)
        return scores

    def sum_losses(self, generated: Tensor) -> Tensor:
        """Return the loss of each row of `generated`, which is padded with `IGNORE_INDEX`."""
        losses = torch.stack([loss for _, loss in sorted(self.losses_by_position.items())], dim=1)
        return losses[:, : generated.shape[1]].where(generated != IGNORE_INDEX, 0).sum(1)


class GenerationTask(TextTask):
    prompt_kind: ClassVar[str]
    """See `PromptFormat.kind`."""

    def configure(self) -> None:
        super().configure()
        self.prompt_format = PromptFormat(self.prompt_kind, self.arguments.prompt_template)
        self.prompt_format.save_to(self.processor)
        self.stop_token_ids: set[int] = set()
        """The tokens that end a target, besides the tokenizer's end token."""

    def prepare_model(self, model: PreTrainedModel, *, is_new: bool) -> None:
        configure_generation(model, self.processor, self.stop_token_ids)

    def count_unknown_tokens(self, record: Record, target: list[int], stats: PreprocessingStats) -> None:
        unknown_id, tokenizer = self.processor.unk_token_id, self.processor
        if unknown_id in target and unknown_id not in (tokenizer.eos_token_id, tokenizer.bos_token_id):
            event = f"the target has characters that the tokenizer encodes as {tokenizer.unk_token}"
            stats.add_note(event, record["location"], "with_unknown_tokens")

    def has_router_loss(self, model: PeftModel) -> bool:
        return model.training and bool(getattr(self.config.get_text_config(), "output_router_logits", False))

    def compute_losses_with_router(self, model: PeftModel, batch: Batch, targets: Tensor, smoothing: float) -> Tensor:
        """Include the load-balancing loss of a mixture of experts, which depends on the whole batch.

        `targets` has each label at the position that predicts it.
        """
        outputs, counts = model(**batch, use_cache=False), self.count_targets(batch)
        losses = compute_cross_entropy(outputs.logits, targets, 0.0)
        router_loss = outputs.loss - losses.sum() / counts.sum()
        return (
            compute_cross_entropy(outputs.logits, targets, smoothing) if smoothing else losses
        ) + router_loss * counts

    def generate(
        self, model: PeftModel, ids: Tensor, mask: Tensor, max_new_tokens: int, num_beams: int = 1, **options: Any
    ) -> Tensor:
        """Return the generated tokens of each prompt, including the stop token, padded with `IGNORE_INDEX`."""
        settings = {"do_sample": False, "num_beams": num_beams, "max_length": None, "max_new_tokens": max_new_tokens}
        generated = model.generate(input_ids=ids, attention_mask=mask, **settings, **options)
        generated = generated[:, 1 if self.config.is_encoder_decoder else ids.shape[1] :]
        stops = _is_stop_token(model, generated).long()
        return generated.masked_fill(stops.cumsum(1) > stops, IGNORE_INDEX)

    def generate_preview(self, model: PeftModel, prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt], device=model.device)
        remaining_length = self.max_length - (0 if self.config.is_encoder_decoder else len(prompt))
        return self.generate(model, ids, torch.ones_like(ids), max(1, min(MAX_SAMPLE_TOKENS, remaining_length)))[
            0
        ].tolist()

    def build_outputs(self, model: PeftModel, generated: Tensor, losses: Tensor) -> Tensor:
        """Return, for each example, the geometric mean of the token probabilities, a stop flag and the tokens."""
        confidence = (-losses.float() / (generated != IGNORE_INDEX).sum(1)).exp()
        has_stopped = _is_stop_token(model, generated).any(1)
        return torch.cat([confidence[:, None], has_stopped[:, None].float(), generated.float()], dim=1)

    def decode(self, examples: list[Record], outputs: list[np.ndarray]) -> Prediction:
        confidence, has_stopped, *generated = outputs[0].tolist()
        text = self.processor.decode([int(token) for token in generated if token >= 0], skip_special_tokens=True)
        return Prediction(text.strip(), confidence, truncated=not has_stopped)
