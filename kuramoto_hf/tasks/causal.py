"""Causal language modelling, on packed text and on prompt-completion pairs."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

import datasets
import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from kuramoto_hf.data.prompts import get_bos_tokens, prepend_bos_tokens
from kuramoto_hf.data.records import MAX_BATCH_RECORDS, Cells, PreprocessingStats, Record, iter_batches
from kuramoto_hf.tasks import packing, probes
from kuramoto_hf.tasks.base import (
    IGNORE_INDEX,
    INTEGER_LIST,
    Batch,
    ColumnSpec,
    TaskDetectionContext,
    WeightGetter,
    build_example,
    compute_cross_entropy,
    pad_sequences,
    register,
)
from kuramoto_hf.tasks.generation import (
    CHAT_COLUMNS,
    GENERATION_CONFLICTS,
    PAIR_ROLES,
    GenerationTask,
    GreedyLossRecorder,
    read_pair,
)
from kuramoto_hf.tasks.head_loss import compute_head_loss
from kuramoto_hf.tasks.text import build_text_key
from linsys_hf._shared.errors import UserError

DEFAULT_MAX_NEW_TOKENS = 256
# The generation limit, relative to the longest training target.
TARGET_LENGTH_MARGIN = 1.25
# Above this width, masked attention over a packed row costs more than padding does.
MAX_PACKED_LENGTH = 2048


def _filter_mask_warning(record: logging.LogRecord) -> bool:
    """Packed rows must have no attention mask, and transformers mistakes their end tokens for padding."""
    return "recommend passing in an `attention_mask`" not in record.getMessage()


class CausalTask(GenerationTask):
    name = "causal_lm"
    auto_class = AutoModelForCausalLM
    pipeline_tag = "text-generation"
    example_features: ClassVar = {"input_ids": INTEGER_LIST, "labels": INTEGER_LIST}
    metric_names = lower_is_better = ("perplexity",)

    @classmethod
    def get_auto_class(cls, config: PreTrainedConfig) -> Any:
        """Some vision-language models have no class for causal language modelling, but accept text alone."""
        is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
        if is_multimodal and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForImageTextToText
        return AutoModelForCausalLM

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        return not context.config.is_encoder_decoder

    def configure(self) -> None:
        super().configure()
        self.bos_tokens = get_bos_tokens(self.processor)
        self.eos_tokens = [] if self.processor.eos_token_id is None else [self.processor.eos_token_id]
        self.use_packing = False
        self.head_loss: partial[Tensor] | None = None

    def append_eos_token(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == self.eos_tokens else ids + self.eos_tokens

    def build_examples(
        self, record: Record, sequences: list[tuple[list[int], list[int]]], stats: PreprocessingStats
    ) -> Iterator[Record]:
        """Truncate each `(input_ids, labels)` pair, and yield those that still have a target."""
        # No position predicts the first token.
        kept = [(ids[: self.max_length], [IGNORE_INDEX, *labels[1 : self.max_length]]) for ids, labels in sequences]
        if not (kept := [(ids, labels) for ids, labels in kept if max(labels) != IGNORE_INDEX]):
            event = f"dropped because the prompt fills --max_length {self.max_length:,}"
            stats.add_note(event, record["location"], "dropped_without_target")
            return
        if any(len(ids) > self.max_length for ids, _ in sequences):
            self.count_truncation(record, stats)
        self.count_unknown_tokens(record, [label for _, labels in kept for label in labels], stats)
        for window, (ids, labels) in enumerate(kept):
            yield build_example(record, window, with_reference=False, input_ids=ids, labels=labels)

    def learn_lengths(self, examples: datasets.Dataset) -> None:
        """Set `max_new_tokens` from the longest run of consecutive labels. Plain text has no target length."""
        longest = 0
        for table in examples.with_format("arrow").iter(MAX_BATCH_RECORDS) if self.target else ():
            # Each example starts with IGNORE_INDEX, so no run continues into the next one.
            labels = table["labels"].combine_chunks().flatten().to_numpy()
            run_lengths = np.diff(np.flatnonzero(labels == IGNORE_INDEX), append=len(labels)) - 1
            longest = max(longest, int(run_lengths.max()))
        self.state["max_new_tokens"] = max(DEFAULT_MAX_NEW_TOKENS, math.ceil(TARGET_LENGTH_MARGIN * longest))

    def _get_generation_limit(self, prompt_length: int) -> int:
        return min(self.max_new_tokens or DEFAULT_MAX_NEW_TOKENS, self.context_length - prompt_length)

    def build_prompt_example(self, record: Record, text: str, stats: PreprocessingStats) -> Record:
        """Build the example for prediction. A prompt that leaves too little of the context loses its beginning."""
        limit = self.context_length - self._get_generation_limit(math.ceil(self.context_length / 2))
        (ids,) = self.tokenize([self.clip_text(text, limit, "left")])
        # A chat template renders the special tokens itself.
        ids = ids if self.prompt_kind == "chat" else prepend_bos_tokens(self.bos_tokens, ids)
        if len(ids) > limit:
            stats.add_note(f"truncated to the last {limit:,} tokens of the prompt", record["location"], "truncated")
            ids = self.bos_tokens + ids[len(self.bos_tokens) - limit :]
        return build_example(record, with_reference=False, input_ids=ids, labels=[IGNORE_INDEX] * len(ids))

    def show(self, example: Record) -> str:
        pairs = zip(example["input_ids"], example["labels"], strict=True)
        runs = groupby(pairs, key=lambda pair: pair[1] != IGNORE_INDEX)
        texts = ((is_target, self.decode_tokens([token for token, _ in run])) for is_target, run in runs)
        return "".join(f"[[{text}]]" if is_target else text for is_target, text in texts)

    def check_model(self, model: PeftModel) -> None:
        if probes.has_bidirectional_attention(model):
            raise UserError(
                f"Task causal_lm requires causal attention, but model_type={self.config.model_type!r} attends to later "
                "tokens. Use a causal language model, or pass --label_column for classification."
            )

    def enable_fast_paths(
        self, model: PeftModel, *, split_batches: bool = False, get_weight: WeightGetter | None = None
    ) -> list[str]:
        logging.getLogger("transformers.modeling_utils").addFilter(_filter_mask_warning)
        enabled = super().enable_fast_paths(model, split_batches=split_batches)
        self.use_packing = probes.supports_packing(model)
        enabled = ["sequence packing"] if self.use_packing else enabled
        if transform := probes.find_logit_transform(model):
            head = model.get_output_embeddings()
            self.head_loss = partial(compute_head_loss, head=head, transform=transform, get_weight=get_weight)
            enabled.append("logits at labelled positions only")
        return enabled

    def compute_losses(self, model: PeftModel, batch: Batch, smoothing: float = 0.0) -> Tensor:
        # Shift each label to the position that predicts it. The first label is IGNORE_INDEX, and wraps around.
        targets = batch["labels"].roll(-1, dims=1)
        if self.has_router_loss(model):
            return self.compute_losses_with_router(model, batch, targets, smoothing)
        batch = batch | {"labels": targets}
        if self.use_packing and targets.shape[1] <= MAX_PACKED_LENGTH and not batch["attention_mask"].all():
            packed, sequence_ids = self._pack_batch(batch)
            losses = self._compute_token_losses(model, packed, smoothing)
            return losses.new_zeros(len(targets)).index_add(0, sequence_ids.flatten(), losses.flatten())
        parts, order = self.split_batch(batch)
        return torch.cat([self._compute_token_losses(model, part, smoothing).sum(1) for part in parts])[order]

    def _pack_batch(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Concatenate sequences into rows. Also return the index of the sequence at each position."""
        lengths, device = batch["attention_mask"].sum(1).tolist(), batch["labels"].device
        hidden_size = getattr(self.config.get_text_config(), "hidden_size", 1024)
        rows = packing.pack_sequences(lengths, min(self.max_length, MAX_PACKED_LENGTH), hidden_size)
        sequence_ids = pad_sequences([[index for index in row for _ in range(lengths[index])] for row in rows], -1)
        sequence_ids = sequence_ids.to(device)
        # The padding of a row is one more sequence, with its own positions.
        sizes = [[lengths[index] for index in row] for row in rows]
        sizes = [[*row, sequence_ids.shape[1] - sum(row)] for row in sizes]
        positions = torch.tensor([[index for size in row for index in range(size)] for row in sizes], device=device)
        source = sequence_ids.clamp(min=0), positions.masked_fill(sequence_ids < 0, 0)
        labels = batch["labels"][source].masked_fill(sequence_ids < 0, IGNORE_INDEX)
        return {"input_ids": batch["input_ids"][source], "position_ids": positions, "labels": labels}, source[0]

    def _compute_token_losses(self, model: PeftModel, batch: Batch, smoothing: float) -> Tensor:
        inputs: dict[str, Any] = batch | {"use_cache": False}
        labels = inputs.pop("labels")[:, : batch["input_ids"].shape[1]]
        is_target = labels != IGNORE_INDEX
        if self.head_loss and not smoothing:
            with probes.capture_head_inputs(self.head_loss.keywords["head"]) as hidden_states:
                model(**inputs)
            losses = self.head_loss(hidden_states[0][is_target], labels[is_target])
        else:
            losses = compute_cross_entropy(model(**inputs).logits[is_target], labels[is_target], smoothing)
        return losses.new_zeros(labels.shape).masked_scatter(is_target, losses)

    def _generate_completions(self, model: PeftModel, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Return the completions, padded with `IGNORE_INDEX`, and the loss of each.

        Prompts near the context length have lower limits, and run separately so that batching has no effect.
        """
        limits = [self._get_generation_limit(len(prompt)) for prompt in prompts]
        completions: list[list[int]] = [[] for _ in prompts]
        losses = torch.zeros(len(prompts), device=model.device)
        for limit in set(limits):
            indices = [index for index in range(len(prompts)) if limits[index] == limit]
            # Reversing twice pads on the left.
            ids = pad_sequences([prompts[index][::-1] for index in indices], self.processor.pad_token_id).flip(1)
            mask = pad_sequences([[1] * len(prompts[index]) for index in indices], 0).flip(1)
            recorder = GreedyLossRecorder()
            generated = self.generate(
                model, ids.to(model.device), mask.to(model.device), limit, logits_processor=[recorder]
            )
            losses[indices] = recorder.sum_losses(generated)
            for index, tokens in zip(indices, generated.tolist(), strict=True):
                completions[index] = [token for token in tokens if token != IGNORE_INDEX]
        return pad_sequences(completions, IGNORE_INDEX).to(model.device), losses

    def predict(self, model: PeftModel, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.labelled:
            losses = self.compute_losses(model, batch)
            return losses, losses.new_zeros((len(losses), 1))
        lengths = batch["attention_mask"].sum(1).tolist()
        prompts = [ids[:length] for ids, length in zip(batch["input_ids"].tolist(), lengths, strict=True)]
        completions, losses = self._generate_completions(model, prompts)
        return losses, self.build_outputs(model, completions, losses)

    def compute_metrics(self, loss: float, outputs: Any, examples: datasets.Dataset) -> dict[str, float]:
        return {"perplexity": math.exp(min(loss, 700))}

    def extract_prompt(self, example: Record) -> list[int]:
        length = next(index for index, label in enumerate(example["labels"]) if label != IGNORE_INDEX)
        return example["input_ids"][:length]

    def generate_sample(self, model: PeftModel, examples: datasets.Dataset) -> tuple[str, str]:
        prompt = self.extract_prompt(examples[len(examples) // 2])
        return self.decode_tokens(prompt), self.decode_tokens(self.generate_preview(model, prompt))


@register
class PackedText(CausalTask):
    """Documents are terminated by the end token, concatenated, and split into examples of `max_length` tokens."""

    prompt_kind, priority, target = "text", 0, None
    roles: ClassVar = {
        "text": ColumnSpec("text sentence sentence1+sentence2 premise+hypothesis content", "Plain text.", multiple=True)
    }
    conflicts: ClassVar = GENERATION_CONFLICTS | {
        f"{PAIR_ROLES['completion'].default_names} prompt instruction question {CHAT_COLUMNS}": (
            "To generate one column from the other, pass --prompt_column and --completion_column"
        )
    }

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        return super().accepts(context) and not context.is_encoder

    def read(self, cells: Cells) -> Record:
        text = cells.require_text("text")
        return {"text": text, "continues": cells.continues, "reference": None, "key": build_text_key(text)}

    def estimate_example_count(self, record: Record) -> float:
        # Tokenizers average fewer than six characters per token.
        return len(record["text"]) / (6 * self.max_length)

    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        if not self.labelled:
            yield from (self.build_prompt_example(record, record["text"], stats) for record in records)
            return
        size = max(1, self.max_length - len(self.bos_tokens))
        buffer: list[int] = []
        last: Record = {}
        for batch in iter_batches(records):
            for record, ids in zip(batch, self.tokenize([record["text"] for record in batch]), strict=True):
                if record.get("group") is not None:
                    raise UserError("--group_by is not supported with plain text, because examples mix records.")
                self.count_unknown_tokens(record, ids, stats)
                buffer += ids if record["continues"] else self.append_eos_token(ids)
                end, last = len(buffer) - len(buffer) % size, record
                yield from (self._build_block(record, buffer[start : start + size]) for start in range(0, end, size))
                del buffer[:end]
        if len(self.bos_tokens + buffer) > 1:
            yield self._build_block(last, buffer)

    def _build_block(self, record: Record, tokens: list[int]) -> Record:
        ids = self.bos_tokens + tokens
        return build_example(record, input_ids=ids, labels=[IGNORE_INDEX, *ids[1:]])

    def extract_prompt(self, example: Record) -> list[int]:
        return example["input_ids"][: min(24, (example["length"] + 1) // 2)]


@register
class Pairs(CausalTask):
    """The loss is on the completion and its end token."""

    prompt_kind, priority, target = "pair", 40, "completion"
    roles: ClassVar = PAIR_ROLES
    conflicts: ClassVar = GENERATION_CONFLICTS | {CHAT_COLUMNS: "Pass --chat to use it"}
    supported_arguments = ("prompt_template",)

    def read(self, cells: Cells) -> Record:
        return read_pair(cells)

    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        for batch in iter_batches(records):
            texts = [self.prompt_format.format_prompt(record["prompt"]) for record in batch]
            if not self.labelled:
                yield from (self.build_prompt_example(*pair, stats) for pair in zip(batch, texts, strict=True))
                continue
            # Tokenized separately, so that the prompt has the same tokens as at inference.
            prompts = self.tokenize([self.clip_text(text, side="right") for text in texts])
            completions = self.tokenize([self.clip_text(record["reference"], side="right") for record in batch])
            for record, prompt, completion in zip(batch, prompts, completions, strict=True):
                prompt, completion = prepend_bos_tokens(self.bos_tokens, prompt), self.append_eos_token(completion)
                labels = [IGNORE_INDEX] * len(prompt) + completion
                yield from self.build_examples(record, [(prompt + completion, labels)], stats)
