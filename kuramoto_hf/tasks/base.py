"""The task interface.

    cells --read--> record --encode--> examples --compute_losses--> training
                                                --predict--> outputs --decode--> prediction --score--> metrics

`read` returns a dict with a "reference" (the target, or `None`) and a "key". Records with equal keys stay in the same
split, and an optional "finer_key" replaces a key that too many records have. The caller adds the record's "index" and
its "location" in the file.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

import datasets
import numpy as np
import pyarrow as pa
import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from kuramoto_hf.data.records import MAX_BATCH_RECORDS, Cells, PreprocessingStats, Record, is_filled
from kuramoto_hf.data.source import Source
from kuramoto_hf.tasks.arguments import TaskArguments

IGNORE_INDEX = -100
INTEGER_LIST = pa.list_(pa.int32())
EXAMPLE_FEATURES = {
    "record_index": pa.int64(),
    "window": pa.int32(),
    "length": pa.int32(),
    "reference": pa.large_string(),
    "group": pa.large_string(),
}

Batch = dict[str, Tensor]
Columns = dict[str, list[str]]
"""Maps each role to the names of its columns."""
WeightGetter = Callable[[nn.Linear], Tensor]


@dataclass(frozen=True)
class ColumnSpec:
    """A role that columns can have. Each role has a flag, --ROLE_column."""

    default_names: str
    """The names that need no flag, space-separated, in order of preference. "a+b" selects two columns."""
    help: str
    multiple: bool = False
    optional: bool = False
    is_annotation: bool = False
    """Whether the annotations in the export of a labelling tool fill this role, whatever their column's name."""

    @property
    def default_columns(self) -> list[list[str]]:
        return [names.split("+") for names in self.default_names.split()]


@dataclass
class TaskDetectionContext:
    """The input of `Task.accepts`."""

    config: PreTrainedConfig
    arguments: TaskArguments
    columns: Columns
    source: Source

    def iter_cells(self, role: str) -> Iterator[Any]:
        return self.source.iter_cells(self.columns[role][0]) if role in self.columns else iter(())

    def get_first(self, role: str) -> Any:
        return next(self.iter_cells(role), None)

    def get_first_filled(self, role: str) -> Any:
        return next(filter(is_filled, self.iter_cells(role)), None)

    @property
    def is_encoder(self) -> bool:
        has_decoder = self.config.is_encoder_decoder or getattr(self.config, "is_decoder", False)
        return type(self.config) in MODEL_FOR_MASKED_LM_MAPPING and not has_decoder

    @property
    def is_causal_lm(self) -> bool:
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in self.config.architectures or ())


@dataclass
class Prediction:
    value: Any
    confidence: float | None = None
    truncated: bool = False
    """Whether the input was truncated, or generation reached `max_new_tokens` before an end token."""
    reference: Any = None


class Task(ABC):
    """Preprocessing, collation, loss and metrics for one kind of data.

    Args:
        labelled: Whether examples include their targets. Pass `False` for prediction.
        state: The `state` of the task that trained the adapter.
    """

    name: ClassVar[str]
    """The value of --task."""
    priority: ClassVar[int]
    """Among the tasks that find their columns and accept the data, the highest priority is selected."""
    roles: ClassVar[dict[str, ColumnSpec]]
    target: ClassVar[str | None]
    """The role that contains the reference. It is optional for prediction."""
    conflicts: ClassVar[dict[str, str]] = {}
    """Maps space-separated names of columns that must not be silently ignored to advice for the error message."""
    supported_arguments: ClassVar[tuple[str, ...]] = ()
    """The fields of `TaskArguments` that the task reads, besides `max_length`."""
    processor_class: ClassVar[Any] = AutoTokenizer
    problem_type: ClassVar[str | None] = None
    has_head: ClassVar[bool] = False
    example_features: ClassVar[dict[str, pa.DataType]]
    """The Arrow types of the features that `encode` passes to `build_example`."""
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    # An instance may override these for its model or its labels.
    auto_class: Any
    pipeline_tag: str
    metric_names: tuple[str, ...]

    def __init__(
        self,
        arguments: TaskArguments,
        columns: Columns,
        config: PreTrainedConfig,
        processor: Any,
        *,
        labelled: bool = True,
        state: Record | None = None,
    ) -> None:
        self.arguments, self.columns, self.config, self.processor = arguments, columns, config, processor
        self.labelled = labelled
        self.state = dict(state or {})
        """JSON values learned from the training data, other than the label names in `config`."""
        self.auto_class = self.get_auto_class(config)
        self.max_length = 0
        self.split_batches = False
        self.label_counts: Counter[str] = Counter()
        self.label_summary = ""
        """A description of labels that are not classes, for the console."""
        self.configure()

    @abstractmethod
    def read(self, cells: Cells) -> Record:
        """Parse a record. Raise `InvalidRecordError` to drop it, or `UserError` to stop."""

    @abstractmethod
    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        """Yield examples made by `build_example`, and count in `stats` whatever is truncated or dropped."""

    @abstractmethod
    def show(self, example: Record) -> str:
        """Format `example` for the console, with its targets between [[ and ]]."""

    @abstractmethod
    def collate(self, examples: list[Record]) -> Batch: ...

    @abstractmethod
    def compute_losses(self, model: PeftModel, batch: Batch, smoothing: float = 0.0) -> Tensor:
        """Return the loss of each example, summed over its targets."""

    @abstractmethod
    def predict(self, model: PeftModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss of each example, and its outputs for `decode`."""

    @abstractmethod
    def decode(self, examples: list[Record], outputs: list[np.ndarray]) -> Prediction:
        """Return the prediction for one record from its examples. `outputs` may be padded with `IGNORE_INDEX`."""

    def score(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        """Compute the metrics in `metric_names`."""
        return {}

    @property
    def max_new_tokens(self) -> int | None:
        return self.state.get("max_new_tokens")

    @property
    def output_scale(self) -> float:
        """The scale of the targets. The learning rate of the head's output layer is multiplied by it."""
        return 1.0

    @classmethod
    def get_auto_class(cls, config: PreTrainedConfig) -> Any:
        return cls.auto_class

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        """Return whether the model and the cells suit this task."""
        return True

    def configure(self) -> None:  # noqa: B027
        """Validate and complete the processor and the model config."""

    def learn_labels(self, references: Iterable[Any], declared_names: list[str]) -> None:  # noqa: B027
        """Set the config's labels from the training references. `declared_names` are the dataset's class names."""

    def check_records(self, records: Iterable[Record]) -> None:  # noqa: B027
        """Raise `UserError` if the training records, taken together, suggest that the file was misread."""

    def learn_lengths(self, examples: datasets.Dataset) -> None:  # noqa: B027
        """Set the length limits for prediction from the training examples."""

    def get_class_id(self, reference: Any) -> int:
        """Return the class that the training split must contain. Raise like `read` for an unknown label."""
        return 0

    def estimate_example_count(self, record: Record) -> float:
        """Return a lower bound on the number of examples that `record` produces."""
        return 1

    def get_block_defaults(self) -> dict[str, Any]:
        """Return the coupling settings that suit this task. They apply if the model supports them."""
        return {}

    def prepare_model(self, model: PreTrainedModel, *, is_new: bool) -> None:  # noqa: B027
        """Adjust the loaded model. `is_new` means that it has not been trained for this task."""

    def check_model(self, model: PeftModel) -> None:  # noqa: B027
        """Raise `UserError` if the loaded model does not suit the task."""

    def enable_fast_paths(
        self, model: PeftModel, *, split_batches: bool = False, get_weight: WeightGetter | None = None
    ) -> list[str]:
        """Enable the optimizations that leave the loss of `model` unchanged, and return their descriptions.

        Args:
            split_batches: Whether a batch may run as several forward passes, to reduce padding.
            get_weight: Returns the weight of a frozen layer, possibly as a cached copy in the autocast dtype.
        """
        return []

    def generate_sample(self, model: PeftModel, examples: datasets.Dataset) -> tuple[str, str] | None:
        """Return a prompt from `examples` and the text that `model` generates for it."""
        return None

    def count_targets(self, batch: Batch) -> Tensor:
        """Return the number of targets of each example. Floating-point labels count as one target."""
        labels = batch["labels"].view(len(batch["labels"]), -1)
        return torch.ones_like(labels[:, 0], dtype=torch.long) if labels.is_floating_point() else (labels >= 0).sum(1)

    def compute_metrics(
        self, loss: float, outputs: Sequence[np.ndarray] | np.ndarray, examples: datasets.Dataset
    ) -> dict[str, float]:
        """Compute the metrics from the outputs of `predict`, one array for each of `examples`."""
        keys = examples.select_columns(["window", "record_index"]).with_format("numpy")[:]
        order = np.lexsort((keys["window"], keys["record_index"])).tolist()
        rows = iter_examples(examples.select(order, keep_in_memory=True))
        predictions, references = [], []
        for _, group in groupby(zip(rows, order, strict=True), key=lambda pair: pair[0]["record_index"]):
            windows, indices = zip(*group, strict=True)
            predictions.append(self.decode(list(windows), [outputs[index] for index in indices]).value)
            references.append(json.loads(windows[0]["reference"]))
        return {name: float(value) for name, value in self.score(predictions, references).items()}


class HeadTask(Task):
    """A task that trains a new head and predicts in one forward pass."""

    has_head = True

    def compute_logits(self, model: PeftModel, batch: Batch) -> Tensor:
        return model(**{name: value for name, value in batch.items() if name != "labels"}).logits

    def loss(self, logits: Tensor, batch: Batch, smoothing: float) -> Tensor:
        """Compute the loss of each example."""
        return compute_cross_entropy(logits, batch["labels"], smoothing)

    def outputs(self, logits: Tensor, batch: Batch) -> Tensor:
        """Reduce `logits` to the input of `decode`: by default, the most probable class and its probability."""
        probability, class_id = logits.softmax(-1).max(-1)
        return torch.stack([class_id.float(), probability], dim=-1)

    def compute_losses(self, model: PeftModel, batch: Batch, smoothing: float = 0.0) -> Tensor:
        return self.loss(self.compute_logits(model, batch).float(), batch, smoothing)

    def predict(self, model: PeftModel, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = self.compute_logits(model, batch).float()
        return self.loss(logits, batch, 0.0), self.outputs(logits, batch)


REGISTERED_TASKS: list[type[Task]] = []


def register[TaskClass: type[Task]](task_class: TaskClass) -> TaskClass:
    REGISTERED_TASKS.append(task_class)
    return task_class


def build_example(record: Record, window: int = 0, *, with_reference: bool = True, **features: Any) -> Record:
    """Build an example of `record`. A long record has several windows, of which the first carries the reference."""
    return features | {
        "record_index": record["index"],
        "window": window,
        "length": len(features.get("input_ids", [0])),
        "reference": json.dumps(record["reference"] if with_reference and not window else None),
        "group": record.get("group"),
    }


def iter_examples(examples: datasets.Dataset) -> Iterator[Record]:
    """Yield the rows of `examples`. Iterating over a sorted dataset itself would query each row separately."""
    for table in examples.with_format("arrow").iter(MAX_BATCH_RECORDS):
        yield from table.to_pylist()


def find_output_layer(model: nn.Module) -> nn.Linear:
    """Return the last linear layer of the head."""
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


def pad_sequences(sequences: list[list[Any]], value: int) -> Tensor:
    """Pad on the right, whatever the tokenizer's `padding_side`, so that positions do not depend on the batch."""
    width = max(map(len, sequences))
    return torch.tensor([sequence + [value] * (width - len(sequence)) for sequence in sequences])


def compute_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Return the loss of each example, summed over its labels."""
    flat_logits = logits.flatten(0, -2).float()
    losses = F.cross_entropy(flat_logits, labels.flatten(), reduction="none", label_smoothing=smoothing)
    return losses.view(len(labels), -1).sum(1)
