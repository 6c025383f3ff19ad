"""Classification with any number of labels per text."""

__lazy_modules__ = ["sklearn.metrics", "sklearn.preprocessing"]

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from kuramoto_hf.data.annotations import Choices
from kuramoto_hf.data.records import Cells, Record, to_text
from kuramoto_hf.tasks import labels
from kuramoto_hf.tasks.base import Batch, Prediction, TaskDetectionContext, find_output_layer, register
from kuramoto_hf.tasks.classes import LABEL_COLUMN, find_misread_labels
from kuramoto_hf.tasks.sequences import TEXT_COLUMN, TEXT_FEATURES, SequenceTask
from linsys_hf._shared.errors import UserError


def _is_binary_vector(values: Sequence[str]) -> bool:
    return len(values) > 1 and all(labels.parse_boolean(value) is not None for value in values)


@register
class MultiLabelClassification(labels.NamedLabelsTask, SequenceTask):
    """The labels are a list of names, a binary vector, a dict of binary values, or one binary column per label."""

    name, priority, target = "multi_label_classification", 30, "label"
    roles: ClassVar = {
        "text": TEXT_COLUMN,
        "label": replace(LABEL_COLUMN, default_names=f"{LABEL_COLUMN.default_names} tags categories topics"),
    }
    problem_type, supported_arguments = "multi_label_classification", ("missing_labels",)
    example_features: ClassVar = TEXT_FEATURES | {"labels": pa.list_(pa.float32())}
    metric_names = "micro_f1", "macro_f1", "accuracy"

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        """Labelling tools export single choices as lists too, so those count only if a record has several."""
        if len(context.columns["label"]) > 1:
            return True
        for cell in context.iter_cells("label"):
            try:
                value = labels.parse_label_cell(cell)
            except UserError:
                return True  # `read` raises it again, with the location.
            if not isinstance(value, Choices) or len(value) > 1:
                return isinstance(value, list)
        return False

    def parse_label(self, cells: Cells) -> list[str] | None:
        """An empty list means that no label applies. An empty cell means that the record is unlabelled."""
        missing_labels = self.arguments.missing_labels
        if len(columns := cells.by_role.get("label", {})) > 1:
            values = [to_text(cell).strip() for cell in columns.values()]
            if any(labels.is_missing(value, missing_labels) or value == "-1" for value in values):
                return None
            if not _is_binary_vector(values):
                raise UserError(f"each of several label columns must contain 0 or 1, but found {values!r:.80}.")
            return [name for name, value in zip(columns, values, strict=True) if labels.parse_boolean(value)]
        if not isinstance(items := labels.parse_label_cell(cells.get_first("label")), list):
            text = to_text(items).strip()
            if labels.is_missing(text, missing_labels) or (not missing_labels and text.lower() == "n/a"):
                return None
            items = text.split() if _is_binary_vector(text.split()) else labels.split_labels(text)
        return [name for item in items if (name := to_text(item).strip())]

    def learn_labels(self, references: Iterable[Any], declared_names: list[str]) -> None:
        column, label_sets = self.columns["label"][0], Counter(map(tuple, references))
        lengths = set(map(len, label_sets))
        if len(self.columns["label"]) > 1:
            declared_names = self.columns["label"]
        elif not declared_names and len(lengths) == 1 and all(map(_is_binary_vector, label_sets)):
            declared_names = [f"LABEL_{index}" for index in range(min(lengths))]
            label_sets = Counter(self._select_names(vector, declared_names) for vector in label_sets.elements())
        counts: Counter[str] = Counter()
        for names, count in label_sets.items():
            counts.update(dict.fromkeys(names, count))
        if not declared_names:
            self._check_names(column, counts, label_sets)
        self.set_labels(counts, declared_names, column)
        self.state["label_frequency"] = counts.total() / (label_sets.total() * self.config.num_labels)

    @staticmethod
    def _select_names(vector: Sequence[str], names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name, value in zip(names, vector, strict=True) if labels.parse_boolean(value))

    def _check_names(self, column: str, counts: Counter[str], label_sets: Counter[tuple[str, ...]]) -> None:
        """Reject numbers that are values by position, such as probabilities or counts, rather than class ids."""
        if all(map(labels.is_number, counts)):
            vectors = [names for names in label_sets if len(set(names)) < len(names)]
            is_fixed_length = len(set(map(len, label_sets))) == 1
            soft_vectors = (names for names in label_sets if any(map(labels.is_fraction, names)))
            if is_fixed_length or 2 * len(vectors) > len(label_sets):
                for names in chain(soft_vectors, vectors):
                    raise UserError(
                        f"The column {column!r} contains vectors such as [{', '.join(names[:8])}]. Vectors must have "
                        "equal lengths and only the values 0 and 1. Threshold soft labels, or list the label names."
                    )
        elif self.arguments.task == "auto" and (cause := find_misread_labels(counts, label_sets.total())):
            raise UserError(f"The column {column!r} {cause}, or pass --task {self.name} to use them as labels.")

    def _get_label_ids(self, names: Sequence[str]) -> set[int]:
        if "LABEL_0" in self.config.label2id and len(names) == self.config.num_labels and _is_binary_vector(names):
            names = self._select_names(names, (f"LABEL_{index}" for index in range(len(names))))
        return set(map(self.get_label_id, names))

    def get_class_id(self, reference: Any) -> int:
        """Return the rarest of the record's labels."""
        ids = self._get_label_ids(reference)
        return min(ids, key=lambda index: (self.label_counts[self.config.id2label[index]], index), default=-1)

    def prepare_model(self, model: PreTrainedModel, *, is_new: bool) -> None:
        """Initialize the bias of a new head to the log-odds of a label, which the first steps would otherwise learn."""
        bias, frequency = find_output_layer(model).bias, self.state.get("label_frequency", 0)
        if is_new and bias is not None and not bias.any() and 0 < frequency < 1:
            nn.init.constant_(bias, math.log(frequency / (1 - frequency)))

    def encode_label(self, record: Record) -> list[float]:
        ids = self._get_label_ids(record["reference"]) if self.labelled else ()
        return [float(index in ids) for index in range(self.config.num_labels)]

    def _get_names(self, vector: Any) -> list[str]:
        return [self.config.id2label[index] for index in np.flatnonzero(vector).tolist()]

    def format_label(self, label: Any) -> str:
        return ", ".join(self._get_names(label))

    def loss(self, logits: Tensor, batch: Batch, smoothing: float) -> Tensor:
        targets = batch["labels"] * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)

    def outputs(self, logits: Tensor, batch: Batch) -> Tensor:
        return logits.sigmoid()

    def decode(self, examples: list[Record], outputs: list[np.ndarray]) -> Prediction:
        """The confidence is that of the least certain label."""
        return Prediction(self._get_names(outputs[0] > 0.5), float(np.maximum(outputs[0], 1 - outputs[0]).min()))

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        binarizer = MultiLabelBinarizer(classes=range(self.config.num_labels), sparse_output=True)
        expected, actual = (
            binarizer.fit_transform(map(self._get_label_ids, sets)) for sets in (references, predictions)
        )
        # A label that is in neither the references nor the predictions has no F1.
        present = np.union1d(expected.indices, actual.indices).tolist() or None
        scores = {
            f"{average}_f1": f1_score(expected, actual, labels=present, average=average, zero_division=0)
            for average in ("micro", "macro")
        }
        return scores | {"accuracy": accuracy_score(expected, actual)}
