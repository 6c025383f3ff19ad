"""Regression on a text or a pair of texts."""

__lazy_modules__ = ["scipy.stats"]

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from scipy.stats import pearsonr, spearmanr
from torch import Tensor
from transformers import PreTrainedModel

from kuramoto_hf.data.records import Cells, Record, normalize_name
from kuramoto_hf.tasks import labels
from kuramoto_hf.tasks.base import Batch, Prediction, TaskDetectionContext, find_output_layer, register
from kuramoto_hf.tasks.classes import LABEL_COLUMN
from kuramoto_hf.tasks.sequences import TEXT_COLUMN, TEXT_FEATURES, SequenceTask
from linsys_hf._shared.errors import UserError

SCORE_NAMES = "score similarity similarity_score relatedness_score rating"
MISSING_SCORES = labels.MISSING_VALUES | {
    name for name in labels.AMBIGUOUS_MISSING_VALUES if not labels.is_number(name)
}


def _normalize_number(text: str) -> str:
    return normalize_name(text).replace("−", "-")


@register
class Regression(SequenceTask):
    name, priority, target = "regression", 20, "label"
    roles: ClassVar = {
        "text": TEXT_COLUMN,
        "label": replace(LABEL_COLUMN, default_names=f"label labels {SCORE_NAMES} target"),
    }
    problem_type, supported_arguments = "regression", ("missing_labels",)
    example_features: ClassVar = TEXT_FEATURES | {"labels": pa.float32()}
    metric_names, lower_is_better = ("pearson", "spearman", "rmse", "mae"), ("rmse", "mae")

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        """Accept numbers in a column that is named as a score, or mostly numbers of which some are fractional."""
        if normalize_name(context.columns["label"][0]) in SCORE_NAMES.split():
            return any(re.search(r"\d", str(cell)) for cell in islice(context.iter_cells("label"), 100))
        number_count = word_count = fraction_count = 0
        for cell in context.iter_cells("label"):
            text = _normalize_number(str(cell))
            is_number = labels.is_number(text) and not re.match(r"0\d", text)  # 007 is an identifier.
            number_count += is_number
            word_count += not is_number and text not in MISSING_SCORES
            fraction_count += labels.is_fraction(text)
            if number_count + word_count > 1000 and (fraction_count or word_count):
                break
        return bool(fraction_count) and number_count >= 4 * word_count

    def parse_label(self, cells: Cells) -> float | None:
        if len(cells.get_all("label")) > 1:
            raise UserError("regression predicts one number. Pass one column to --label_column.")
        missing_labels = self.arguments.missing_labels
        text = _normalize_number(labels.parse_single_label(cells.get_first("label"), missing_labels, self.name) or "")
        if not text or text in MISSING_SCORES or text in map(_normalize_number, missing_labels or ()):
            return None
        if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            raise UserError(f"the comma in {text!r} could be a thousands or a decimal separator. Use no comma.")
        if not labels.is_number(number := text.replace(",", ".")) or abs(float(number)) > 1e15:
            raise UserError(
                f"expected a number, found {text!r:.60}. Use no units or thousands separators. "
                "If it marks a missing score, pass --missing_labels."
            )
        return float(number)

    def learn_labels(self, references: Iterable[Any], declared_names: list[str]) -> None:
        scores = np.fromiter(references, float)
        if scores.min() == scores.max():
            raise UserError(f"Every record has the score {scores[0]:g}. Check --label_column.")
        has_head = self.config.num_labels == 1
        self.state |= {"mean": float(scores.mean()), "std": float(scores.std()), "has_pretrained_head": has_head}
        self.label_summary = f"from {scores.min():g} to {scores.max():g}, with a mean of {scores.mean():.4g}"
        name = self.config.id2label[0] if has_head else self.columns["label"][0]
        self.config.id2label, self.config.label2id, self.config.problem_type = {0: name}, {name: 0}, self.problem_type

    @property
    def output_scale(self) -> float:
        return self.state.get("std", 1.0)

    def prepare_model(self, model: PreTrainedModel, *, is_new: bool) -> None:
        """Initialize a new head to the mean and scale of the scores, so that training does not depend on their unit."""
        if is_new and not self.state.get("has_pretrained_head", True):
            layer = find_output_layer(model)
            with torch.no_grad():
                layer.weight *= self.output_scale
                if layer.bias is not None:
                    layer.bias.fill_(self.state["mean"])

    def encode_label(self, record: Record) -> float:
        return record["reference"] if self.labelled else 0.0

    def format_label(self, label: Any) -> str:
        return f"{label:g}"

    def loss(self, logits: Tensor, batch: Batch, smoothing: float) -> Tensor:
        return torch.square(logits[:, 0] - batch["labels"])

    def outputs(self, logits: Tensor, batch: Batch) -> Tensor:
        return logits

    def decode(self, examples: list[Record], outputs: list[np.ndarray]) -> Prediction:
        return Prediction(float(outputs[0][0]))

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        errors = np.subtract(predictions, references)
        has_variance = np.ptp(predictions) > 0 and np.ptp(references) > 0
        return {
            "pearson": pearsonr(predictions, references).statistic if has_variance else 0.0,
            "spearman": spearmanr(predictions, references).statistic if has_variance else 0.0,
            "rmse": math.sqrt(np.mean(errors**2)),
            "mae": np.abs(errors).mean(),
        }
