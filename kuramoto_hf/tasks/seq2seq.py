"""Sequence-to-sequence models: the encoder reads the prompt, and the decoder generates the completion."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import datasets
import numpy as np
import sacrebleu
import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, PreTrainedModel

from kuramoto_hf.data.records import Cells, PreprocessingStats, Record, iter_batches, to_text
from kuramoto_hf.data.words import segment_text
from kuramoto_hf.tasks.base import (
    IGNORE_INDEX,
    INTEGER_LIST,
    Batch,
    TaskDetectionContext,
    build_example,
    compute_cross_entropy,
    register,
)
from kuramoto_hf.tasks.generation import CHAT_COLUMNS, GENERATION_CONFLICTS, PAIR_ROLES, GenerationTask, read_pair
from linsys_hf._shared.errors import UserError


@register
class Seq2Seq(GenerationTask):
    name, prompt_kind, priority, target = "seq2seq", "source", 40, "completion"
    roles: ClassVar = PAIR_ROLES
    conflicts: ClassVar = GENERATION_CONFLICTS | {
        CHAT_COLUMNS: "To include it, pass all columns of the prompt to --prompt_column"
    }
    supported_arguments = "prompt_template", "num_beams", "source_lang", "target_lang"
    auto_class = AutoModelForSeq2SeqLM
    pipeline_tag = "text-generation"  # The Hub has no pipeline tag for general text-to-text models.
    example_features: ClassVar = {"input_ids": INTEGER_LIST, "labels": INTEGER_LIST}
    metric_names = "bleu", "chrf", "exact_match"

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        return context.config.is_encoder_decoder

    def configure(self) -> None:
        super().configure()
        if hasattr(self.processor, "src_lang"):
            self._set_languages()
        elif self.arguments.source_lang or self.arguments.target_lang:
            raise UserError("This tokenizer takes no language codes. Name the languages in --prompt_template.")
        if hasattr(self.processor, "src_lang") or self.config.model_type == "marian":
            self.pipeline_tag = "translation"

    def _set_languages(self) -> None:
        """A multilingual tokenizer marks both sides as English by default."""
        tokenizer = self.processor
        codes = list(getattr(tokenizer, "lang_code_to_id", None) or map(str, tokenizer.extra_special_tokens))
        # The tokenizer of a saved adapter already has both languages.
        saved = (tokenizer.src_lang, tokenizer.tgt_lang) if tokenizer.tgt_lang else (None, None)
        source, target = self.arguments.source_lang or saved[0], self.arguments.target_lang or saved[1]
        if source not in codes or target not in codes:
            raise UserError(f"This model needs --source_lang and --target_lang, each one of: {', '.join(codes)}.")
        tokenizer.src_lang, tokenizer.tgt_lang = source, target
        tokenizer.init_kwargs |= {"src_lang": source, "tgt_lang": target}

    def read(self, cells: Cells) -> Record:
        return read_pair(cells)

    def _tokenize_targets(self, texts: Iterable[str]) -> list[list[int]]:
        clipped = [self.clip_text(text, side="right") for text in texts]
        return self.processor(text_target=clipped, verbose=False)["input_ids"]

    def learn_labels(self, references: Iterable[Any], declared_names: list[str]) -> None:
        """Limit generation to the longest target, because an untrained model may never stop."""
        batches = iter_batches({"text": text} for text in references)
        longest = max(len(ids) for batch in batches for ids in self._tokenize_targets(item["text"] for item in batch))
        self.state["max_new_tokens"] = min(self.max_length, longest + 1)

    @property
    def generation_limit(self) -> int:
        return min(self.max_new_tokens or self.max_length, self.context_length - 1)

    def prepare_model(self, model: PreTrainedModel, *, is_new: bool) -> None:
        super().prepare_model(model, is_new=is_new)
        # Saved with the adapter, so that `generate` without arguments can produce the longest target.
        model.generation_config.max_length = max(model.generation_config.max_length or 0, self.generation_limit + 1)

    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        for batch in iter_batches(records):
            prompts = [self.prompt_format.format_prompt(record["prompt"]) for record in batch]
            encoding, truncated = self.tokenize_truncated(prompts)
            targets = self._tokenize_targets(record["reference"] if self.labelled else "" for record in batch)
            for record, ids, is_truncated, target in zip(batch, encoding["input_ids"], truncated, targets, strict=True):
                if is_truncated or len(target) > self.max_length:
                    self.count_truncation(record, stats)
                self.count_unknown_tokens(record, target, stats)
                # A truncated target loses its end token, so that the model does not learn to stop mid-sentence.
                yield build_example(record, input_ids=ids, labels=target[: self.max_length] or [IGNORE_INDEX])

    def show(self, example: Record) -> str:
        return f"{self.decode_tokens(example['input_ids'])} -> [[{self.decode_tokens(example['labels'])}]]"

    def compute_losses(self, model: PeftModel, batch: Batch, smoothing: float = 0.0) -> Tensor:
        if self.has_router_loss(model):
            return self.compute_losses_with_router(model, batch, batch["labels"], smoothing)
        parts, order = self.split_batch(batch)
        losses = []
        for part in parts:
            labels = part["labels"][:, : int(self.count_targets(part).max())].contiguous()
            # Each architecture derives the decoder inputs from the labels in its own way.
            logits = model(**part | {"labels": labels}, use_cache=False).logits
            losses.append(compute_cross_entropy(logits, labels, smoothing))
        return torch.cat(losses)[order]

    def predict(self, model: PeftModel, batch: Batch) -> tuple[Tensor, Tensor]:
        ids, mask = batch["input_ids"], batch["attention_mask"]
        generated = self.generate(model, ids, mask, self.generation_limit, self.arguments.num_beams)
        # When labelled, the loss is that of the references, and the confidence is not used.
        losses = self.compute_losses(model, batch if self.labelled else batch | {"labels": generated})
        return losses, self.build_outputs(model, generated, losses)

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        predictions, references = ([to_text(text).strip() for text in texts] for texts in (predictions, references))
        hypotheses, targets = (list(map(segment_text, texts)) for texts in (predictions, references))
        return {
            # Without the effective order, correct outputs of fewer than four words would score 0.
            "bleu": sacrebleu.corpus_bleu(hypotheses, [targets], force=True, use_effective_order=True).score,
            "chrf": sacrebleu.corpus_chrf(predictions, [references]).score,
            "exact_match": float(np.mean(list(map(str.__eq__, predictions, references)))),
        }

    def generate_sample(self, model: PeftModel, examples: datasets.Dataset) -> tuple[str, str]:
        prompt = examples[len(examples) // 2]["input_ids"]
        generated = self.generate_preview(model, prompt)
        return self.decode_tokens(prompt), self.processor.decode(generated, skip_special_tokens=True)
