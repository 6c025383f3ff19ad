"""`Source`: the common interface of an opened file, directory or dataset split."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from kuramoto_hf.data.records import ANNOTATED_COLUMNS, INTERNAL_KEYS, Record, is_filled, normalize_name
from linsys_hf._shared.errors import UserError

LocatedRecords = Iterator[tuple[str, Record]]
"""Pairs of a location for messages, such as "line 7", and a record."""

MAX_RECORD_LENGTH = 10_000_000
"""In characters."""
HEAD_RECORD_COUNT = 100
MAX_INSPECTED_RECORDS = 100_000
MAX_NESTED_COLUMNS = 1000


def build_length_error(location: str) -> UserError:
    return UserError(f"{location}: the record exceeds {MAX_RECORD_LENGTH:,} characters. Split it into several.")


def is_nested(cell: object) -> bool:
    """Return whether the fields of `cell` are columns too, as in `translation.en`."""
    return isinstance(cell, dict) and not set(cell) <= {"bytes", "path"}


def find_key(record: Record, column: str) -> str | None:
    if column in record:
        return column
    return next((key for key in record if normalize_name(key) == normalize_name(column)), None)


def get_cell(record: Record, column: str) -> Any:
    if (key := find_key(record, column)) is not None:
        return record[key]
    outer, _, inner = column.partition(".")
    return record[outer].get(inner) if isinstance(record.get(outer), dict) else None


@dataclass
class Source:
    name: str
    read_records: Callable[[], LocatedRecords]
    """Iterates over the records as stored. It can be called repeatedly."""
    convert_record: Callable[[Record], Record] = dict
    """Converts a stored record to the columns that tasks read."""
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    """The class names, in order, of each column that is stored as class ids."""
    directory: Path = Path()
    """The base of relative image paths."""
    is_uniform: bool = True
    """Whether all records have the same columns."""
    is_streamed: bool = False
    is_plain_text: bool = False
    notes: dict[str, None] = field(default_factory=dict)
    """An ordered set of messages about content that the reader skipped."""

    def _iter_converted(self, limit: int | None) -> Iterator[Record]:
        return (self.convert_record(record) for _, record in islice(self.read_records(), limit))

    @cached_property
    def _head(self) -> list[Record]:
        return list(self._iter_converted(HEAD_RECORD_COUNT))

    def _iter_sample(self, limit: int | None) -> Iterator[Record]:
        # Each pass over a stream would download it again.
        return iter(self._head) if self.is_streamed else self._iter_converted(limit)

    @cached_property
    def _schema(self) -> dict[str, bool]:
        """Map each column to whether it contains the annotations of a labelling tool."""
        schema: dict[str, bool] = {}
        for record in self._iter_sample(HEAD_RECORD_COUNT if self.is_uniform else None):
            for name, cell in record.items():
                schema.setdefault(name, False)
                if is_nested(cell) and len(schema) < MAX_NESTED_COLUMNS:
                    schema |= {f"{name}.{inner}": False for inner in cell}
            schema |= dict.fromkeys(record.get(ANNOTATED_COLUMNS, ()), True)
        if not schema:
            raise UserError(f"{self.name} has no records.")
        return schema

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self._schema if name not in INTERNAL_KEYS]

    @cached_property
    def annotated_columns(self) -> list[str]:
        return [name for name, is_annotated in self._schema.items() if is_annotated]

    def find_column(self, name: str) -> str | None:
        """Return the column that matches `name`, ignoring case and whitespace."""
        if name in self.columns:
            return name
        matches = [column for column in self.columns if normalize_name(column) == normalize_name(name)]
        if len(matches) > 1 and self.is_uniform:
            raise UserError(f"{self.name}: {name!r} matches several columns: {matches}.")
        return matches[0] if matches else None

    def format_columns(self) -> str:
        return ", ".join(f"{column!r:.60}" for column in self.columns[:40])

    def iter_cells(self, column: str) -> Iterator[Any]:
        """Iterate over the cells of `column` in the first records, except missing ones. An empty list is a value."""
        cells = (get_cell(record, column) for record in self._iter_sample(MAX_INSPECTED_RECORDS))
        return (cell for cell in cells if is_filled(cell) or cell in ([], "[]"))
