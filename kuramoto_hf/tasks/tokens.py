"""Token classification: one tag per word, for named entities or parts of speech."""

__lazy_modules__ = ["sklearn.metrics"]

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Any, ClassVar

import numpy as np
from sklearn.metrics import f1_score
from transformers import AutoModelForTokenClassification

from kuramoto_hf.data.records import (
    Cells,
    InvalidRecordError,
    PreprocessingStats,
    Record,
    is_filled,
    parse_cell,
    to_text,
)
from kuramoto_hf.data.words import convert_spans, find_words, is_span_list
from kuramoto_hf.tasks import labels
from kuramoto_hf.tasks.base import (
    IGNORE_INDEX,
    INTEGER_LIST,
    ColumnSpec,
    Prediction,
    TaskDetectionContext,
    build_example,
    register,
)
from kuramoto_hf.tasks.classes import LABEL_COLUMN, MAX_UNCHECKED_CLASSES
from kuramoto_hf.tasks.entities import detect_scheme, extract_entities
from kuramoto_hf.tasks.text import TextHeadTask, build_text_key
from linsys_hf._shared.errors import UserError

ENTITY_METRICS = "f1", "precision", "recall", "accuracy"
WORD_METRICS = "macro_f1", "accuracy"
SPAN_COLUMNS = "spans", "entities"
MAX_CHECKED_RECORDS = 10_000


def _split_items(cell: Any) -> list[Any]:
    """Like `_parse_items`, but accepts any cell, for task detection."""
    value = parse_cell(cell)
    return value if isinstance(value, list) else [value] if isinstance(value, dict) else str(value).split()


def _parse_items(cell: Any) -> list[str]:
    """Parse a list, or a string of space-separated items."""
    value = parse_cell(cell)
    return [to_text(item) for item in value] if isinstance(value, list) else to_text(value).split()


def _is_tag(tag: str) -> bool:
    """Data that was preprocessed for transformers has -100 for the words that are excluded from the loss."""
    return tag != str(IGNORE_INDEX) and tag.lower() not in labels.MISSING_VALUES


@register
class TokenClassification(labels.NamedLabelsTask, TextHeadTask):
    """The tag of a word is predicted at its first token."""

    name, priority, target = "token_classification", 70, "tags"
    roles: ClassVar = {
        "tokens": ColumnSpec("tokens words text sentence", "The words, as a list or as text."),
        "tags": ColumnSpec(
            f"ner_tags tags labels ner label pos_tags upos {' '.join(SPAN_COLUMNS)}",
            "One tag per word, or character spans.",
            is_annotation=True,
        ),
    }
    auto_class = AutoModelForTokenClassification
    pipeline_tag = "token-classification"
    # `word_positions` has the first token of each word that the example predicts. `word_offsets` has the start and
    # end of each word in the text, flattened, for predictions that are character spans.
    example_features: ClassVar = dict.fromkeys(
        ("input_ids", "token_type_ids", "labels", "word_positions", "word_offsets"), INTEGER_LIST
    )
    metric_names: tuple[str, ...] = ENTITY_METRICS

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        """Accept character spans, lists of words, or text that has as many tags as words in most records."""
        words, tags = parse_cell(context.get_first("tokens")), parse_cell(context.get_first_filled("tags"))
        if is_span_list(tags):
            # A corpus for another task may list its entities as metadata.
            column, source = context.columns["tags"][0], context.source
            has_other_task = context.is_causal_lm or any(map(source.find_column, LABEL_COLUMN.default_names.split()))
            return not (column in SPAN_COLUMNS and has_other_task and column not in source.annotated_columns)
        if isinstance(words, list):
            return isinstance(tags, list) or len(str(tags).split()) == len(words)
        pairs = islice(zip(context.iter_cells("tokens"), context.iter_cells("tags"), strict=False), 50)
        matches = [1 < len(str(text).split()) == len(_split_items(cell)) for text, cell in pairs]
        return sum(matches) > 0.8 * len(matches) > 0 and (
            "O" in _split_items(tags) or context.columns["tokens"][0].lower() in ("tokens", "words")
        )

    def configure(self) -> None:
        super().configure()
        self.require_offsets()
        self._detect_scheme()

    def _detect_scheme(self) -> None:
        names = self.config.id2label.values()
        self.scheme = detect_scheme(names, self.state.get("most_frequent_tag", "O" if "O" in names else ""))
        self.metric_names = ENTITY_METRICS if self.scheme else WORD_METRICS

    def read(self, cells: Cells) -> Record:
        text, annotations = cells.get_first("tokens"), parse_cell(cells.get_first("tags"))
        if not is_filled(text):
            raise InvalidRecordError(cells.describe_missing("tokens"), "tokens")
        is_text, notes = isinstance(parse_cell(text), str), list[str]()
        has_spans = is_span_list(annotations)
        if has_spans and not is_text:
            raise UserError("spans need character offsets into a text, but the words are a list. Use one tag per word.")
        offsets, tags = [], None
        if is_text and (has_spans or annotations == [] or (not self.labelled and self.state.get("has_spans"))):
            offsets = find_words(text := cells.get_stored("tokens"))
            words = [to_text(text[start:end]) for start, end in offsets]
            tags = convert_spans(text, offsets, annotations, notes) if self.labelled else None
        else:
            words = _parse_items(text)
            tags = [tag.strip() for tag in _parse_items(annotations)] if is_filled(annotations) else None
        if tags and (len(tags) != len(words) or not all(tags)):
            raise UserError(f"found {len(words)} words and {sum(map(bool, tags))} tags. Each word needs one tag.")
        record = {"words": words, "offsets": offsets, "has_spans": has_spans, "notes": notes}
        return record | {"reference": tags, "key": build_text_key(*words)}

    def check_records(self, records: Iterable[Record]) -> None:
        words, tags, record_count, single_word_count = set(), set(), 0, 0
        for record in islice(records, MAX_CHECKED_RECORDS):
            words.update(record["words"])
            tags.update(record["reference"])
            record_count, single_word_count = record_count + 1, single_word_count + (len(record["words"]) == 1)
            if record["has_spans"]:
                self.state["has_spans"] = True
        if "tags" in self.state.get("explicit_roles", ()):
            return
        column = self.columns["tags"][0]
        if single_word_count > max(10, 0.9 * record_count):
            raise UserError(
                f"{single_word_count:,} of {record_count:,} sentences have one word. Use one record per sentence; in a "
                f"CoNLL file, put blank lines only between sentences. "
                f"To train on single words, pass --tags_column {column}."
            )
        if len(tags) > max(MAX_UNCHECKED_CLASSES, len(words) / 2):
            raise UserError(
                f"The column {column!r} has {len(tags):,} distinct tags for {len(words):,} distinct words, such as "
                f"{sorted(tags)[:4]!r:.100}, so it probably contains words. Pass the column of tags to --tags_column. "
                "For a CoNLL file, name the columns with --column_names."
            )

    def learn_labels(self, references: Iterable[Any], declared_names: list[str]) -> None:
        counts = Counter(tag for tags in references for tag in tags if _is_tag(tag))
        if "O" in counts and "0" in counts and len(max(counts, key=len)) > 2:
            raise UserError("The tags include both 'O' and '0'. Use one of them for the words outside entities.")
        self.set_labels(counts, declared_names, self.columns["tags"][0])
        self.state["most_frequent_tag"] = self.label_counts.most_common(1)[0][0]
        self._detect_scheme()

    def get_class_id(self, reference: Any) -> int:
        """Return the rarest of the record's tags."""
        names = [self.config.id2label[self.get_label_id(tag)] for tag in dict.fromkeys(reference) if _is_tag(tag)]
        return self.config.label2id[min(names, key=lambda name: (self.label_counts[name], name))] if names else -1

    def _tokenize_words(self, words: list[str]) -> tuple[Any, list[Any]]:
        """Tokenize the words as one text, as `pipeline` does. Also return each word's first token, or `None`."""
        encoding = self.processor(" ".join(words), return_offsets_mapping=True, verbose=False)
        offsets = encoding["offset_mapping"]
        positions = [position for position, sequence_id in enumerate(encoding.sequence_ids()) if sequence_id == 0]
        ends = [offsets[position][1] for position in positions]
        first_tokens = []
        for start, stop in pairwise(accumulate((len(word) + 1 for word in words), initial=0)):
            index = bisect_left(ends, start + 1)
            has_token = index < len(positions) and offsets[positions[index]][0] < stop - 1
            first_tokens.append(positions[index] if has_token else None)
        return encoding, first_tokens

    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        for record in records:
            # A blank word still needs a token to carry its tag.
            words = [word if word.strip() else "_" for word in record["words"]]
            encoding, first_tokens = self._tokenize_words(words)
            if None in first_tokens:
                stats.add_note("a word that has no tokens is replaced by '_'", record["location"])
                words = ["_" if token is None else word for word, token in zip(words, first_tokens, strict=True)]
                encoding, first_tokens = self._tokenize_words(words)
            window_count = 0
            for inputs, offset, positions, central in self.iter_windows(encoding, 0):
                selected = slice(bisect_left(first_tokens, central.start), bisect_left(first_tokens, central.stop))
                if not (word_positions := [offset + token - positions.start for token in first_tokens[selected]]):
                    continue
                targets = [IGNORE_INDEX] * len(inputs["input_ids"])
                for position, tag in zip(word_positions, record["reference"][selected] if self.labelled else ()):  # noqa: B905
                    targets[position] = self.get_label_id(tag) if _is_tag(tag) else IGNORE_INDEX
                word_offsets = [] if self.labelled else [end for span in record["offsets"][selected] for end in span]
                features: Record = {"labels": targets, "word_positions": word_positions, "word_offsets": word_offsets}
                yield build_example(record, window_count, **inputs, **features)
                window_count += 1
            self.count_windows(record, window_count, stats)

    def show(self, example: Record) -> str:
        ids, positions = example["input_ids"], example["word_positions"]
        tags = [self.config.id2label.get(example["labels"][position]) for position in positions]
        words = [self.decode_tokens(ids[start:end]).strip() for start, end in pairwise([*positions, len(ids)])]
        return " ".join(f"{word} [[{tag}]]" if tag else word for word, tag in zip(words, tags, strict=True))

    def decode(self, examples: list[Record], outputs: list[np.ndarray]) -> Prediction:
        """Return tags, or character spans after training on spans. The confidence is that of the least certain word."""
        pairs = zip(examples, outputs, strict=True)
        words = np.concatenate([output[example["word_positions"]] for example, output in pairs])
        value: list[Any] = [self.config.id2label[int(class_id)] for class_id in words[:, 0]]
        if self.scheme and (offsets := [offset for example in examples for offset in example["word_offsets"]]):
            value = [
                {"start": offsets[2 * start], "end": offsets[2 * stop - 1], "label": entity_type}
                for start, stop, entity_type in extract_entities(value, self.scheme)
            ]
        return Prediction(value, float(words[:, 1].min()))

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        expected_words: list[int] = []
        actual_words: list[int] = []
        expected_count = actual_count = correct_count = 0
        for reference, prediction in zip(references, predictions, strict=True):
            expected = [self.config.id2label[self.get_label_id(tag)] for tag in reference if _is_tag(tag)]
            actual = [predicted for tag, predicted in zip(reference, prediction, strict=True) if _is_tag(tag)]
            expected_words += map(self.config.label2id.get, expected)
            actual_words += map(self.config.label2id.get, actual)
            if self.scheme:
                true, predicted = (set(extract_entities(tags, self.scheme)) for tags in (expected, actual))
                expected_count, actual_count = expected_count + len(true), actual_count + len(predicted)
                correct_count += len(true & predicted)
        accuracy = float(np.mean(np.equal(expected_words, actual_words)))
        if not self.scheme:
            return {"macro_f1": f1_score(expected_words, actual_words, average="macro"), "accuracy": accuracy}
        return {
            "f1": 2 * correct_count / max(expected_count + actual_count, 1),
            "precision": correct_count / max(actual_count, 1),
            "recall": correct_count / max(expected_count, 1),
            "accuracy": accuracy,
        }
