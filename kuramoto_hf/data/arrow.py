"""Parquet files and `datasets` splits, whose columns are typed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet

from kuramoto_hf.data.annotations import convert_annotations
from kuramoto_hf.data.records import MAX_BATCH_BYTES, MAX_BATCH_RECORDS, Record
from kuramoto_hf.data.source import LocatedRecords, Source
from linsys_hf._shared.errors import UserError


def _decode_cell(cell: Any, feature: Any) -> Any:
    """Replace class ids by names, and remove the null fields with which Arrow pads structs."""
    if cell is None:
        return None
    if isinstance(feature, datasets.ClassLabel):
        return feature.names[cell] if 0 <= cell < len(feature.names) else None
    if isinstance(feature, datasets.Json):
        return cell
    if isinstance(cell, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {name: _decode_cell(item, fields.get(name)) for name, item in cell.items() if item is not None}
    if isinstance(cell, list):
        return [_decode_cell(item, getattr(feature, "feature", None)) for item in cell]
    return cell


def _parse_json_cells(cell: Any, feature: Any) -> Any:
    """Parse the `datasets.Json` values in `cell`, which Parquet stores as text."""
    if isinstance(feature, datasets.Json) and cell is not None:
        return json.loads(cell)
    if isinstance(cell, dict) and isinstance(feature, dict):
        return {name: _parse_json_cells(item, feature.get(name)) for name, item in cell.items()}
    if isinstance(cell, list):
        return [_parse_json_cells(item, getattr(feature, "feature", None)) for item in cell]
    return cell


def _number_records(records: Iterable[Record]) -> LocatedRecords:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _build_source(name: str, read_records: Any, features: Any, directory: Path, is_streamed: bool = False) -> Source:
    def convert_record(record: Record) -> Record:
        return convert_annotations({key: _decode_cell(cell, features.get(key)) for key, cell in record.items()})

    item_features = {key: getattr(feature, "feature", feature) for key, feature in features.items()}
    class_names = {key: item.names for key, item in item_features.items() if isinstance(item, datasets.ClassLabel)}
    return Source(name, read_records, convert_record, class_names, directory, is_streamed=is_streamed)


def open_split(name: str, split: datasets.Dataset | datasets.IterableDataset, directory: Path, seed: int) -> Source:
    features = split.features or {}
    for column, feature in features.items():
        if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
            split = split.cast_column(column, type(feature)(decode=False))
    if is_streamed := isinstance(split, datasets.IterableDataset):
        split = split.shuffle(seed=seed, buffer_size=1000)
    return _build_source(name, lambda: _number_records(split), features, directory, is_streamed)


def open_parquet(path: Path) -> Source:
    try:
        features = datasets.Features.from_arrow_schema(pyarrow.parquet.read_schema(path))
    except pyarrow.ArrowInvalid as error:
        raise UserError(f"{path}: {error}") from error

    def read_records() -> LocatedRecords:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            batch_size = max(1, min(MAX_BATCH_RECORDS, MAX_BATCH_BYTES // (row_bytes + 1)))
            batches = file.iter_batches(batch_size, use_threads=False)
            yield from _number_records(
                _parse_json_cells(record, features) for batch in batches for record in batch.to_pylist()
            )

    return _build_source(str(path), read_records, features, path.parent)
