"""The base class of the tasks with one class per record."""

__lazy_modules__ = ["sklearn.metrics"]

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, f1_score

from kuramoto_hf.data.conll import ENTITY_TAG
from kuramoto_hf.data.records import Cells, InvalidRecordError, Record, normalize_name, parse_cell, to_text
from kuramoto_hf.tasks import labels
from kuramoto_hf.tasks.base import IGNORE_INDEX, ColumnSpec, Prediction
from linsys_hf._shared.errors import UserError

LABEL_COLUMN = ColumnSpec(
    "label labels category class intent sentiment cats",
    "The class, the classes or the score.",
    multiple=True,
    is_annotation=True,
)
# Small files legitimately have few records per class, so the ratio is checked only above this number of classes.
MAX_UNCHECKED_CLASSES = 20


def find_misread_labels(counts: Counter[str], record_count: int) -> str | None:
    """If the label names in `counts` are probably not classes, return the cause and the remedy."""
    examples = ", ".join(f"{name!r:.40}" for name in list(counts)[:4])
    numbers = [name.replace(",", ".").rstrip("% ") for name in counts]
    is_sparse = len(counts) > MAX_UNCHECKED_CLASSES and record_count < 3 * len(counts)
    if counts and all(map(labels.is_number, numbers)):
        has_gaps = max(map(float, numbers)) - min(map(float, numbers)) >= 1.5 * len(counts)
        if any(map(labels.is_fraction, numbers)) or (is_sparse and has_gaps):
            return f"contains scores such as {examples}. Pass --task regression"
    if "O" in counts and len(counts) > 1 and all(map(ENTITY_TAG.fullmatch, counts)):
        return f"contains word tags such as {examples}. Use one sentence per record, with a list of words and of tags"
    if is_sparse and counts.total() < 2 * len(counts):
        return (
            f"has {len(counts):,} distinct values in {record_count:,} records, such as {examples}, so it probably "
            "contains text or ids. Pass the column of classes to --label_column"
        )
    for name in counts:
        if re.fullmatch(r"[01](\.0)?([ ,;|]+[01](\.0)?){2,}", name):
            return f"contains vectors such as {name!r}. Pass --task multi_label_classification"
        if "#" in name and all(part in counts for part in name.split("#")):  # doccano's CSV export.
            return f"has records with several labels, such as {name!r}. Export the data as JSON Lines"
        parts = labels.split_labels(name)
        is_joined = all(part in counts or f"{name[0]}{part}{name[-1]}" in counts for part in parts)
        if len(parts) > 1 and (is_joined or isinstance(parse_cell(name), list | dict)):
            return f"has records with several labels, such as {name!r}. Pass --task multi_label_classification"
    return None


class Classification(labels.NamedLabelsTask):
    target, problem_type, supported_arguments = "label", "single_label_classification", ("missing_labels",)
    metric_names = "accuracy", "macro_f1"

    def parse_label(self, cells: Cells) -> str | None:
        values = cells.get_all("label")
        cell = values if len(values) > 1 else cells.get_first("label")
        return labels.parse_single_label(cell, self.arguments.missing_labels, self.name)

    def learn_labels(self, references: Iterable[Any], declared_names: list[str]) -> None:
        column, counts = self.columns["label"][0], Counter(references)
        if not declared_names:
            for marker in () if self.arguments.missing_labels else labels.find_missing_markers(counts):
                del counts[marker]
            if self.arguments.task == "auto" and (cause := find_misread_labels(counts, counts.total())):
                raise UserError(f"The column {column!r} {cause}, or pass --task {self.name} to use them as classes.")
        if len(counts) == 1:
            raise UserError(
                f"Every usable record has the label {next(iter(counts))!r}, but training needs at least two classes. "
                "Check --label_column. If the data is sorted, read all of it: no slice and no --streaming."
            )
        self.set_labels(counts, [to_text(name).strip() for name in declared_names], column)

    def get_class_id(self, reference: Any) -> int:
        if self.find_label_id(reference) is None and normalize_name(reference) in labels.AMBIGUOUS_MISSING_VALUES:
            raise InvalidRecordError(f"{reference!r} marks a missing label (to keep it, pass --missing_labels '')")
        return self.get_label_id(reference)

    def encode_label(self, record: Record) -> Any:
        return self.get_class_id(record["reference"]) if self.labelled else IGNORE_INDEX

    def decode(self, examples: list[Record], outputs: list[np.ndarray]) -> Prediction:
        class_id, probability = outputs[0].tolist()
        return Prediction(self.config.id2label[int(class_id)], probability)

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        expected, actual = (list(map(self.get_label_id, names)) for names in (references, predictions))
        return {"accuracy": accuracy_score(expected, actual), "macro_f1": f1_score(expected, actual, average="macro")}
