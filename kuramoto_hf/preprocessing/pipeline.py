"""Reading, checking, splitting and encoding the data. Each stage is an Arrow file, so memory use stays constant."""

import math
import pickle
import uuid
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from kuramoto_hf.data import splits
from kuramoto_hf.data.records import InvalidRecordError, PreprocessingStats, Record, iter_batches
from kuramoto_hf.data.source import Source
from kuramoto_hf.data.splits import Integers
from kuramoto_hf.preprocessing.arguments import MAX_VALIDATION_SIZE, DataArguments
from kuramoto_hf.preprocessing.columns import get_explicit_columns
from kuramoto_hf.preprocessing.reading import RecordReader
from kuramoto_hf.tasks.base import EXAMPLE_FEATURES, Task
from linsys_hf._shared.errors import UserError

DEFAULT_VALIDATION_PERCENTAGE = 5
CHECKSUM_BATCH_SIZE = 256
# With fewer distinct validation inputs, a note says that the metrics are noisy.
MIN_VALIDATION_GROUPS = 20
# A majority of invalid records is evidence of a wrong column only above this count.
MAX_UNCHECKED_INVALID_RECORDS = 10


@dataclass
class DatasetSplits:
    train: datasets.Dataset
    validation: datasets.Dataset
    stats: dict[str, PreprocessingStats]
    """Under the keys "train" and "eval"."""
    notes: list[str]
    locations: set[str] | None = None
    """The locations of the records that `prepare_evaluation` selected."""

    @property
    def counts(self) -> dict[str, Counter[str]]:
        return {split: stats.counts for split, stats in self.stats.items()}


def compute_checksum(examples: datasets.Dataset) -> int:
    """Return the CRC-32 of the tokens and labels. Checkpoints store it, so its definition must not change."""
    checksum = 0
    for table in examples.with_format("arrow").iter(CHECKSUM_BATCH_SIZE):
        for name in sorted({"input_ids", "labels"} & set(table.column_names)):
            values = table[name].combine_chunks()
            checksum = zlib.crc32((values.flatten() if pa.types.is_list(values.type) else values).to_numpy(), checksum)
    return checksum


def _write_arrow(records: Iterable[Record], features: dict[str, pa.DataType], directory: Path, unit: str) -> str:
    path, schema = str(directory / f"{uuid.uuid4().hex}.arrow"), pa.schema(features)
    with pa.ipc.new_stream(path, schema) as writer:
        for batch in iter_batches(datasets.utils.tqdm(records, unit=f" {unit}", leave=False)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
    return path


@dataclass
class RecordStore:
    """The usable records of `sources` in the task's form, stored in `directory`.

    They are pickled, because conversations have no fixed schema. Only this process reads the file.
    """

    task: Task
    sources: list[Source]
    arguments: DataArguments
    directory: Path
    seed: int
    min_example_count: float = math.inf
    """Reading stops once the records yield this many examples and fill --streaming_megabytes."""
    group_by: str | None = None

    def __post_init__(self) -> None:
        self.name, self.stats = self.sources[0].name, PreprocessingStats()
        self.example_count, self.is_complete = 0.0, True
        features = {"record": pa.large_binary(), "group": pa.int64(), "subgroup": pa.int64()}
        self.path = _write_arrow(self._serialize_records(), features, self.directory, "records")
        ids = [np.stack([batch["group"], batch["subgroup"]]) for batch in self._iter_batches()]
        self._require_records(len(ids))
        self.groups, self.subgroups = np.concatenate(ids, axis=1)

    def _serialize_records(self) -> Iterator[Record]:
        readers = [
            RecordReader(self.task, self.arguments, source, self.stats, self.group_by) for source in self.sources
        ]
        byte_count = 0
        for index, record in enumerate(record for reader in readers for _, record in reader if record is not None):
            group = splits.compute_group_id(record.pop("key"), self.seed)
            subgroup = splits.compute_group_id(record.pop("finer_key"), self.seed) if "finer_key" in record else group
            serialized = pickle.dumps(record | {"index": index})
            yield {"record": serialized, "group": group, "subgroup": subgroup}
            self.example_count += self.task.estimate_example_count(record)
            byte_count += len(serialized)
            if self.example_count >= self.min_example_count and byte_count >= self.arguments.streaming_megabytes * 1e6:
                self.is_complete = False
                return

    def _iter_batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(self.path) as file:
            yield from pa.ipc.open_stream(file)

    def _require_records(self, count: int) -> None:
        if not count:
            raise UserError(f"No record of {self.name} can be used: {self.stats.describe_dropped()}.")

    def iter_records(self, indices: Integers | None = None) -> Iterator[Record]:
        serialized: Iterable[bytes] = chain.from_iterable(batch["record"].to_pylist() for batch in self._iter_batches())
        if indices is not None:
            serialized = compress(serialized, np.isin(np.arange(len(self.groups)), indices))
        return map(pickle.loads, serialized)

    def check_dropped_records(self) -> None:
        """Raise if most records lack a valid input, unless a flag selected its column. Plain text may be sparse."""
        for role, count in self.stats.dropped_by_role.items() if self.task.target else ():
            is_majority = count > max(len(self.groups), MAX_UNCHECKED_INVALID_RECORDS)
            if is_majority and role not in self.task.state["explicit_roles"]:
                raise UserError(
                    f"Only {len(self.groups):,} records of {self.name} can be used: {self.stats.describe_dropped()}. "
                    f"Pass the correct column to --{role}_column, or pass --{role}_column "
                    f"{' '.join(self.task.columns[role])} to train on the usable records."
                )

    def assign_classes(self) -> tuple[Integers, Integers]:
        """Return the indices of the records that have a known label, and the class id of every record."""
        classes, is_usable = np.zeros(len(self.groups), np.int64), np.ones(len(self.groups), bool)
        for record in self.iter_records() if self.task.has_head else ():
            try:
                classes[record["index"]] = self.task.get_class_id(record["reference"])
            except InvalidRecordError as error:
                is_usable[record["index"]] = False
                self.stats.add_dropped(error, record["location"])
            except UserError as error:
                raise UserError(f"{record['location']}: {error}") from error
        self._require_records(int(is_usable.sum()))
        if not self.is_complete and splits.is_sorted(classes[is_usable]):
            raise UserError(
                f"{self.name} is sorted by label, so the streamed part is a biased sample. "
                "Remove --streaming, or increase --streaming_megabytes to cover the whole split."
            )
        return np.flatnonzero(is_usable), classes

    def encode_records(self, indices: Integers, stats: PreprocessingStats, split: str) -> datasets.Dataset:
        task = self.task
        stats.counts["rows"] = len(indices)
        features = task.example_features | EXAMPLE_FEATURES
        path = _write_arrow(task.encode(self.iter_records(indices), stats), features, self.directory, "examples")
        if not len(examples := datasets.Dataset.from_file(path)):
            raise UserError(f"No {split} record has a target within --max_length {task.max_length}. Increase it.")
        if split == "training":
            return examples
        # Sorting by length minimizes padding during evaluation.
        return examples.select(np.argsort(-examples.data["length"].to_numpy(), kind="stable"), keep_in_memory=True)


def _read_validation(
    task: Task, sources: list[Source], arguments: DataArguments, directory: Path, seed: int, group_by: str | None = None
) -> tuple[RecordStore, Integers]:
    limit = arguments.max_eval_samples or (MAX_VALIDATION_SIZE if sources[0].is_streamed else None)
    min_example_count = limit if limit and sources[0].is_streamed else math.inf
    store = RecordStore(task, sources, arguments, directory, seed, min_example_count, group_by)
    return store, splits.sample_indices(*store.assign_classes(), limit, seed, every_label=False)


def _split_validation(
    store: RecordStore, usable: Integers, classes: Integers, notes: list[str]
) -> tuple[Integers, Integers]:
    arguments = store.arguments
    size = math.ceil((arguments.validation_split_percentage or DEFAULT_VALIDATION_PERCENTAGE) / 100 * len(usable))
    size = size if arguments.validation_split_percentage else min(size, MAX_VALIDATION_SIZE)
    groups = splits.refine_groups(store.groups, store.subgroups, size)
    train, validation = (usable[part] for part in splits.split_validation(groups[usable], classes[usable], size))
    if not len(validation):
        raise UserError(
            f"{store.name} has too few distinct inputs ({len(np.unique(groups[usable]))}) for a validation split. "
            "Add records, or pass --validation_file."
        )
    if (group_count := len(np.unique(groups[validation]))) < MIN_VALIDATION_GROUPS:
        notes.append(
            f"The validation split has only {group_count} distinct input(s), so its metrics are noisy. "
            "Pass --validation_split_percentage or --validation_file for more."
        )
    limit = arguments.max_eval_samples or 2 * max(size, MAX_VALIDATION_SIZE)
    return train, splits.sample_indices(validation, classes, limit, store.seed, every_label=False)


def prepare_evaluation(
    task: Task,
    sources: list[Source],
    arguments: DataArguments,
    directory: Path,
    *,
    seed: int,
    group_by: str | None = None,
) -> DatasetSplits:
    """Encode `sources` for a trained task, which learns and checks nothing. Both splits are the same examples."""
    store, indices = _read_validation(task, sources, arguments, directory, seed, group_by)
    examples = store.encode_records(indices, store.stats, "validation")
    locations = {record["location"] for record in store.iter_records(indices)}
    return DatasetSplits(examples, examples, {"eval": store.stats}, [], locations)


def prepare_splits(
    task: Task,
    train_sources: list[Source],
    validation_sources: list[Source],
    arguments: DataArguments,
    directory: Path,
    *,
    seed: int,
    example_budget: int | None = None,
) -> DatasetSplits:
    """Fit `task` to the training data, and encode both splits.

    Args:
        directory: Receives the Arrow files. It must outlive the returned datasets.
        example_budget: The number of examples that training will consume, for --streaming.
    """
    required_count = (arguments.max_train_samples or example_budget or 0) if arguments.streaming else math.inf
    if required_count <= 0:
        raise UserError("--streaming requires --max_steps or --max_train_samples, to determine how much to download.")
    percentage = 0 if validation_sources else arguments.validation_split_percentage or DEFAULT_VALIDATION_PERCENTAGE
    task.state["explicit_roles"] = sorted(get_explicit_columns(arguments))
    store = RecordStore(task, train_sources, arguments, directory, seed, required_count / (1 - percentage / 100) + 1)
    store.check_dropped_records()
    declared_names = train_sources[0].class_names.get(task.columns[task.target][0], []) if task.target else []
    try:
        task.check_records(store.iter_records())
        task.learn_labels((record["reference"] for record in store.iter_records()), declared_names)
    except UserError as error:
        dropped = store.stats.describe_dropped()
        raise UserError(f"{store.name}: {error}" + (f" Records not used: {dropped}." if dropped else "")) from error
    indices, classes = store.assign_classes()

    notes = []
    if validation_sources:
        eval_store, eval_indices = _read_validation(task, validation_sources, arguments, directory, seed)
        eval_stats = eval_store.stats
        if overlap := int(np.isin(eval_store.groups[eval_indices], store.groups).sum()):
            notes.append(f"{overlap:,} of the {len(eval_indices):,} validation inputs are also in the training data.")
    else:
        eval_store, eval_stats = store, PreprocessingStats()
        indices, eval_indices = _split_validation(store, indices, classes, notes)

    limit = arguments.max_train_samples
    if arguments.streaming and arguments.streaming_megabytes and not limit:
        limit = max(math.ceil(required_count * len(classes) / store.example_count), len(np.unique(classes)))
    if not store.is_complete:
        notes.append(
            f"The sample is drawn from the first {len(classes):,} records of the stream, in random file order."
        )
    every_label = task.problem_type == "single_label_classification"
    indices = splits.sample_indices(indices, classes, limit, seed, every_label=every_label)
    train = store.encode_records(indices, store.stats, "training")
    task.learn_lengths(train)
    validation = eval_store.encode_records(eval_indices, eval_stats, "validation")
    return DatasetSplits(train, validation, {"train": store.stats, "eval": eval_stats}, notes)
