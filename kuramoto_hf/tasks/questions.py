"""Extractive question answering, as in SQuAD: the answer is a span of the context."""

__lazy_modules__ = ["torchmetrics.functional.text"]

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import datasets
import numpy as np
import pyarrow as pa
import regex
import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.text import squad
from transformers import AutoModelForQuestionAnswering

from kuramoto_hf.data.records import (
    Cells,
    InvalidRecordError,
    PreprocessingStats,
    Record,
    is_filled,
    parse_cell,
    to_text,
)
from kuramoto_hf.data.words import segment_text
from kuramoto_hf.tasks.base import (
    IGNORE_INDEX,
    INTEGER_LIST,
    Batch,
    ColumnSpec,
    Prediction,
    TaskDetectionContext,
    build_example,
    compute_cross_entropy,
    register,
)
from kuramoto_hf.tasks.labels import is_number
from kuramoto_hf.tasks.text import TextHeadTask, Window, build_text_key
from linsys_hf._shared.errors import UserError

DEFAULT_MAX_ANSWER_LENGTH = 64
"""In tokens. It is raised to the length of the longest training answer."""


def _parse_answers(cell: Any) -> list[tuple[str, Any]] | None:
    """Return `(text, start offset or None)` for each answer, or `None` if the record is unlabelled."""
    value = parse_cell(cell)
    if isinstance(value, dict):
        if value and "text" not in value:
            raise UserError(f"expected answers with the keys 'text' and 'answer_start', found {value!r:.60}.")
        texts, starts = (
            item if isinstance(item, list) else [item] for item in (value.get("text", []), value.get("answer_start"))
        )
        return [(to_text(text), starts[index] if index < len(starts) else None) for index, text in enumerate(texts)]
    if isinstance(value, list):
        items = (item if isinstance(item, dict) else {"text": item} for item in value)
        return [answer for item in items for answer in _parse_answers(item) or ()]
    return [(to_text(value), None)] if is_filled(value) else None


def _locate_answer(answer: str, start: Any, context: str) -> tuple[int, int]:
    """Return the occurrence of `answer` nearest to `start`, or else the first one, preferring whole words."""
    pattern = r"\s+".join(map(re.escape, answer.split()))
    for flags in re.NOFLAG, re.IGNORECASE:
        if spans := [match.span(1) for match in re.finditer(f"(?=({pattern}))", context, flags)]:
            if is_number(str(start)):
                return min(spans, key=lambda span: abs(span[0] - float(start)))
            match = re.search(rf"(?<!\w){pattern}(?!\w)", context, flags)
            return match.span() if match else spans[0]
    raise InvalidRecordError("its answer does not occur in its context", "answers")


def _normalize_answer(text: str) -> str:
    """Extend SQuAD's normalization, which removes only ASCII punctuation and splits only at spaces, to any script."""
    return segment_text(regex.sub(r"\p{P}", "", text))


@register
class QuestionAnswering(TextHeadTask):
    """In a window that does not contain the answer, the target is the first token."""

    name, priority, target = "question_answering", 80, "answers"
    roles: ClassVar = {
        "question": ColumnSpec("question query", "The question."),
        "context": ColumnSpec("context passage paragraph", "The text that contains the answer."),
        "answers": ColumnSpec("answers answer answer_text", "The answer as text, or in SQuAD's format."),
        "answer_start": ColumnSpec("answer_start", "The character offset of the answer.", optional=True),
    }
    auto_class = AutoModelForQuestionAnswering
    pipeline_tag = "question-answering"
    # `span` is the range of context positions. `starts` and `ends` are the offsets of those tokens in `text`.
    example_features: ClassVar = dict.fromkeys(
        ("input_ids", "token_type_ids", "labels", "span", "starts", "ends"), INTEGER_LIST
    ) | {"text": pa.large_string()}
    metric_names = "exact_match", "f1"

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        """A generative model is trained to generate an answer that is plain text."""
        return context.is_encoder or isinstance(parse_cell(context.get_first("answers")), dict | list)

    def configure(self) -> None:
        super().configure()
        self.require_offsets()
        if self.config.num_labels != 2:
            self.config.num_labels = 2

    def get_block_defaults(self) -> dict[str, Any]:
        """Match an encoder's context with its question, if the same separator token ends both."""
        encoding = self.processor("a", "b")
        ids, sequence_ids = encoding["input_ids"], encoding.sequence_ids()
        has_separators = sequence_ids[-1] is None and ids[-1] in ids[sequence_ids.index(0) : sequence_ids.index(1)]
        is_supported = has_separators and not self.config.is_encoder_decoder
        return {"couple_tokens": True, "coupling": "match"} if is_supported else {}

    def read(self, cells: Cells) -> Record:
        question, context = cells.require_text("question").strip(), cells.require_text("context")
        answers = _parse_answers(cells.get_first("answers"))
        answers = answers and [(text.strip(), start) for text, start in answers if text.strip()]
        record: Record = {
            "question": question,
            "context": context,
            # Questions about one context stay in the same split.
            "key": build_text_key(context),
            "finer_key": build_text_key(context, question),
        }
        if answers:
            text, start = answers[0]
            record["answer"] = _locate_answer(
                text, cells.get_first("answer_start") if start is None else start, context
            )
        return record | {"reference": None if answers is None else [text for text, _ in answers]}

    def learn_labels(self, references: Iterable[Any], declared_names: list[str]) -> None:
        if unanswerable_count := sum(not answers for answers in references):
            self.label_summary = f"{unanswerable_count:,} questions have no answer"
            self.state["has_unanswerable_questions"] = True

    def learn_lengths(self, examples: datasets.Dataset) -> None:
        spans = examples.data["labels"].combine_chunks().flatten().to_numpy().reshape(-1, 2)
        self.state["max_answer_length"] = max(DEFAULT_MAX_ANSWER_LENGTH, int(np.diff(spans).max()) + 1)

    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        for record in records:
            question, location = self.clip_text(record["question"], side="right"), record["location"]
            encoding = self.processor(question, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            if len(encoding["input_ids"]) > (limit := self.max_length // 2):
                question = question[: encoding["offset_mapping"][limit - 1][1]]
                stats.add_note(f"the question is truncated to {limit:,} tokens", location, "truncated")
            encoding = self.processor(question, record["context"], return_offsets_mapping=True, verbose=False)
            windows = enumerate(self.iter_windows(encoding, 1))
            examples = [self._build_window_example(record, encoding, *item) for item in windows]
            if not examples:
                stats.add_note("dropped because the context has no tokens", location, "dropped_without_target")
            self.count_windows(record, len(examples), stats)
            if "answer" in record and not any(example["labels"][0] for example in examples):
                stats.add_note("no window contains the whole answer; increase --max_length", location, "truncated")
                examples = [example | {"labels": [IGNORE_INDEX, IGNORE_INDEX]} for example in examples]
            yield from examples

    def _build_window_example(self, record: Record, encoding: Any, index: int, window: Window) -> Record:
        inputs, offset, positions, _ = window
        starts, ends = map(list, zip(*encoding["offset_mapping"][positions.start : positions.stop], strict=True))
        labels = [0, 0] if self.labelled else [IGNORE_INDEX, IGNORE_INDEX]
        if (answer := record.get("answer")) and starts[0] <= answer[0] and answer[1] <= ends[-1]:
            labels = [offset + bisect_right(ends, answer[0]), offset + bisect_left(starts, answer[1]) - 1]
        return build_example(
            record,
            index,
            **inputs,
            labels=labels,
            span=[offset, offset + len(positions)],
            starts=[start - starts[0] for start in starts],
            ends=[end - starts[0] for end in ends],
            text=record["context"][starts[0] : max(ends)],
        )

    def _get_character_span(self, example: Record, first_token: int, last_token: int) -> tuple[int, int]:
        offset = example["span"][0]
        return example["starts"][first_token - offset], example["ends"][last_token - offset]

    def show(self, example: Record) -> str:
        question, text = self.decode_tokens(example["input_ids"][: example["span"][0]]), example["text"]
        if example["labels"][0] <= 0:
            return f"{question} {text} -> [[no answer in this window]]"
        start, end = self._get_character_span(example, *example["labels"])
        return f"{question} {text[:start]}[[{text[start:end]}]]{text[end:]}"

    def collate(self, examples: list[Record]) -> Batch:
        return super().collate(examples) | {"span": torch.tensor([example["span"] for example in examples])}

    def extract_logits(self, outputs: Any) -> Tensor:
        return torch.stack([outputs.start_logits, outputs.end_logits], dim=-1)

    def _mask_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return `(batch, 2, length)` logits, masked except for the context and the first token."""
        positions = torch.arange(logits.shape[1], device=logits.device)
        allowed = (positions == 0) | (batch["span"][:, :1] <= positions) & (positions < batch["span"][:, 1:])
        return logits.transpose(1, 2).masked_fill(~allowed[:, None], -1e4)

    def loss(self, logits: Tensor, batch: Batch, smoothing: float) -> Tensor:
        if smoothing:
            raise UserError("--label_smoothing_factor is not supported with question_answering.")
        return compute_cross_entropy(self._mask_logits(logits, batch), batch["labels"], 0.0)

    def outputs(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the start, end, score and probability of the best span, and the score and probability of no answer."""
        logits, length = (
            self._mask_logits(logits, batch),
            self.state.get("max_answer_length", DEFAULT_MAX_ANSWER_LENGTH),
        )
        start_logits, end_logits = logits.unbind(1)
        end_logits = F.pad(end_logits, (0, length - 1), value=-torch.inf).unfold(1, length, 1)
        score, best = (start_logits[:, 1:, None] + end_logits[:, 1:]).flatten(1).max(1)
        start, null_score, normalizer = best // length + 1, logits[..., 0].sum(1), logits.logsumexp(2).sum(1)
        span = [start.float(), (start + best % length).float()]
        return torch.stack(
            [*span, score, (score - normalizer).exp(), null_score, (null_score - normalizer).exp()], dim=1
        )

    def decode(self, examples: list[Record], outputs: list[np.ndarray]) -> Prediction:
        # Windows are compared by score: in a window without the answer, the best span can still be very probable.
        best = max(range(len(examples)), key=lambda index: outputs[index][2])
        first_token, last_token, score, probability = outputs[best][:4].tolist()
        null_score, null_probability = min(output[4:].tolist() for output in outputs)
        if self.state.get("has_unanswerable_questions") and null_score > score:
            return Prediction("", null_probability)
        start, end = self._get_character_span(examples[best], int(first_token), int(last_token))
        return Prediction(examples[best]["text"][start:end].strip(), probability)

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        actual = [
            {"id": str(index), "prediction_text": _normalize_answer(text)} for index, text in enumerate(predictions)
        ]
        expected: Any = [
            {"id": str(index), "answers": {"text": list(map(_normalize_answer, texts or [""]))}}
            for index, texts in enumerate(references)
        ]
        return {name: float(percentage) / 100 for name, percentage in squad(actual, expected).items()}
