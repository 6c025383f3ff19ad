"""Base classes of the tasks that use a tokenizer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn import functional as F

from kuramoto_hf.data.records import PreprocessingStats, Record, normalize_name
from kuramoto_hf.tasks import packing
from kuramoto_hf.tasks.base import IGNORE_INDEX, Batch, HeadTask, Task, WeightGetter, pad_sequences
from linsys_hf._shared.errors import UserError

DEFAULT_MAX_LENGTH = 1024
TOKEN_INPUTS = "input_ids", "attention_mask", "token_type_ids"


def build_text_key(*texts: str) -> bytes:
    """Build a split key that is equal for texts that differ only in case or whitespace."""
    return "\0".join(map(normalize_name, texts)).encode()


class TextTask(Task):
    def configure(self) -> None:
        tokenizer, text_config = self.processor, self.config.get_text_config()
        limit = max(getattr(text_config, "max_position_embeddings", None) or 0, 0) or 2**31
        # RoBERTa-like models reserve two positions. For other models, `model_max_length` is not a hard limit.
        self.context_length = tokenizer.model_max_length if limit == tokenizer.model_max_length + 2 else limit
        default_length = min(DEFAULT_MAX_LENGTH, self.context_length, tokenizer.model_max_length)
        self.max_length = self.arguments.max_length or default_length
        if self.max_length > self.context_length:
            raise UserError(
                f"--max_length {self.max_length} exceeds the model's limit of {self.context_length} tokens."
            )
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise UserError("The tokenizer has no pad_token, eos_token or unk_token, so batches cannot be padded.")
        text_config.pad_token_id = tokenizer.pad_token_id

    def require_offsets(self) -> None:
        if not self.processor.is_fast:
            raise UserError("This data requires token offsets, which need a fast tokenizer (tokenizer.json).")

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.processor(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def clip_text(self, text: str, token_count: int | None = None, side: str | None = None) -> str:
        """Shorten `text` before tokenization, without changing the `token_count` tokens that truncation keeps."""
        token_count, side = token_count or self.max_length, side or self.processor.truncation_side
        size = 16 * token_count + 1000
        while size < len(text):
            part = text[:size] if side == "right" else text[-size:]
            if len(self.tokenize([part])[0]) > 2 * token_count + 100:
                return part
            size *= 2
        return text

    def tokenize_truncated(self, *columns: list[str]) -> tuple[Any, list[bool]]:
        """Tokenize texts or pairs with special tokens and truncation. Also return which were truncated."""
        columns = tuple([self.clip_text(text) for text in column] for column in columns)
        encoding = self.processor(*columns, verbose=False)
        truncated = [len(ids) > self.max_length for ids in encoding["input_ids"]]
        if any(truncated):
            encoding = self.processor(*columns, truncation=True, max_length=self.max_length)
        return encoding, truncated

    def count_truncation(self, record: Record, stats: PreprocessingStats) -> None:
        stats.add_note(f"truncated to --max_length {self.max_length:,}", record["location"], "truncated")

    def decode_tokens(self, ids: list[int]) -> str:
        return self.processor.decode(ids, clean_up_tokenization_spaces=False)

    def collate(self, examples: list[Record]) -> Batch:
        ids, labels = ([example[name] for example in examples] for name in ("input_ids", "labels"))
        batch = {
            "input_ids": pad_sequences(ids, self.processor.pad_token_id),
            # Built from the lengths, because the padding token may also be the end token.
            "attention_mask": pad_sequences([[1] * len(sequence) for sequence in ids], 0),
            "labels": pad_sequences(labels, IGNORE_INDEX) if isinstance(labels[0], list) else torch.tensor(labels),
        }
        if examples[0].get("token_type_ids"):
            batch["token_type_ids"] = pad_sequences([example["token_type_ids"] for example in examples], 0)
        return batch

    def enable_fast_paths(
        self, model: PeftModel, *, split_batches: bool = False, get_weight: WeightGetter | None = None
    ) -> list[str]:
        self.split_batches = split_batches
        return ["batches split by length"] if split_batches else []

    def split_batch(self, batch: Batch) -> tuple[list[Batch], Tensor]:
        """Split `batch` into parts of similar length. Also return the index that restores the examples' order."""
        lengths = batch["attention_mask"].sum(1).tolist()
        groups = packing.group_by_length(lengths) if self.split_batches else [list(range(len(lengths)))]
        parts = []
        for group in groups:
            width = max(lengths[index] for index in group)
            parts.append(
                {name: value[group, :width] if name in TOKEN_INPUTS else value[group] for name, value in batch.items()}
            )
        return parts, torch.tensor([index for group in groups for index in group]).argsort()


class Window(NamedTuple):
    inputs: Record
    offset: int
    """The position in `inputs` of the window's first token."""
    positions: range
    """The positions of the window's tokens in the full encoding."""
    central_positions: range
    """The positions that are nearer to the center of this window than to that of any other."""


class TextHeadTask(HeadTask, TextTask):
    def extract_logits(self, outputs: Any) -> Tensor:
        return outputs.logits

    def compute_logits(self, model: PeftModel, batch: Batch) -> Tensor:
        parts, order = self.split_batch({name: value for name, value in batch.items() if name in TOKEN_INPUTS})
        logits = [self.extract_logits(model(**part)) for part in parts]
        if logits[0].ndim == 3:
            logits = [F.pad(part, (0, 0, 0, batch["input_ids"].shape[1] - part.shape[1])) for part in logits]
        return torch.cat(logits)[order]

    def iter_windows(self, encoding: Any, sequence_id: int) -> Iterator[Window]:
        """Slide a window over one sequence of `encoding`. Every window includes the tokens outside that sequence."""
        positions = [position for position, owner in enumerate(encoding.sequence_ids()) if owner == sequence_id]
        if not positions:
            return
        first, end = positions[0], positions[-1] + 1
        size = self.max_length - (len(encoding["input_ids"]) - len(positions))
        if size < 1:
            raise UserError(f"--max_length {self.max_length} is too small for any token of the text.")
        margin = size // 6
        features = {name: encoding.get(name, []) for name in ("input_ids", "token_type_ids")}
        for start in range(first, end, size - 2 * margin):
            stop = min(start + size, end)
            inputs = {name: values[:first] + values[start:stop] + values[end:] for name, values in features.items()}
            central_positions = range(start + margin * (start > first), stop - margin * (stop < end))
            yield Window(inputs, first, range(start, stop), central_positions)
            if stop == end:
                return

    def count_windows(self, record: Record, window_count: int, stats: PreprocessingStats) -> None:
        if window_count > 1:
            stats.add_note(
                f"split into overlapping windows of {self.max_length:,} tokens", record["location"], "windowed"
            )
