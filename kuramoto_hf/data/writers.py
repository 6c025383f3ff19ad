"""Writing records as CSV, TSV, JSON Lines or Parquet, atomically and in constant memory."""

import base64
import csv
import json
import math
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kuramoto_hf.data.records import Record, iter_batches
from linsys_hf._shared.atomic_write import write_file_atomically
from linsys_hf._shared.errors import UserError

BatchReader = Callable[[], Iterator[list[Record]]]
# After +, - or @, a cell can have an effect only through a function call, `name(`, or a DDE link, `server|topic!item`.
_FORMULA_START = re.compile(r"\s*([=+\-@])")
_FUNCTION_CALL = re.compile(r"[^\W\d][\d.]{0,8}\s*\(")
_CONVERSION_ERRORS = pa.ArrowException, OverflowError, UnicodeError


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet would execute `text`, unlike `+44 20`, `- item` or `@name`."""
    if not (start := _FORMULA_START.match(text)):
        return False
    return start[1] == "=" or bool(_FUNCTION_CALL.search(text)) or "!" in text.partition("|")[2]


def to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | None) else str(value)


def _to_string(value: Any) -> str | None:
    converted = str(value) if isinstance(value, Decimal) else to_json_value(value)
    text = converted if isinstance(converted, str | None) else json.dumps(converted, ensure_ascii=False)
    return text and text.encode(errors="backslashreplace").decode()  # JSON input can contain lone surrogates.


def _to_csv_cell(value: Any) -> str:
    text = _to_string(value) or ""
    return f"'{text}" if is_formula(text) else text


def _write_csv(delimiter: str, path: Path, read_batches: BatchReader, columns: list[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_to_csv_cell, columns))
        for batch in read_batches():
            writer.writerows([_to_csv_cell(record.get(name)) for name in columns] for record in batch)


def _write_json_lines(path: Path, read_batches: BatchReader, columns: list[str]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for batch in read_batches():
            file.writelines(json.dumps(to_json_value(record), ensure_ascii=False) + "\n" for record in batch)


def _to_arrow_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_arrow_value(item) for name, item in value.items()} or None
    if isinstance(value, list):
        return [_to_arrow_value(item) for item in value]
    return float(value) if isinstance(value, Decimal) else value


def _write_parquet(path: Path, read_batches: BatchReader, columns: list[str]) -> None:
    """A column whose cells have no common type is written as strings."""
    types = dict.fromkeys(columns, pa.null())
    mixed: set[str] = set()
    # The second pass finds the cells that a promoted type cannot represent, such as 2**60 + 1 in a float column.
    for batch in chain(read_batches(), read_batches()):
        for name in types.keys() - mixed:
            values = [_to_arrow_value(record.get(name)) for record in batch]
            try:
                schemas = [pa.schema({name: data_type}) for data_type in (types[name], pa.array(values).type)]
                types[name] = pa.array(values, pa.unify_schemas(schemas, promote_options="permissive").types[0]).type
            except _CONVERSION_ERRORS:
                types[name] = pa.string()
                mixed.add(name)
    converters = {name: _to_string if name in mixed else _to_arrow_value for name in columns}
    with pq.ParquetWriter(path, schema := pa.schema(types)) as writer:
        for batch in read_batches():
            cells = [[convert(record.get(name)) for record in batch] for name, convert in converters.items()]
            writer.write_table(pa.table(cells, schema))


WRITERS: dict[str, Callable[[Path, BatchReader, list[str]], None]] = {
    ".csv": partial(_write_csv, ","),
    ".tsv": partial(_write_csv, "\t"),
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
}


def check_output_file(flag: str, path: Path, input_files: Iterable[str], *, overwrite: bool) -> None:
    """Raise if `path`, the value of `flag`, cannot be written. Call this before computing its contents."""
    if path.exists():
        if not path.is_file():
            raise UserError(f"{flag} {path} is not a regular file.")
        if any(Path(name).expanduser().exists() and path.samefile(Path(name).expanduser()) for name in input_files):
            raise UserError(f"{flag} {path} is an input file. Use another path.")
        if not overwrite:
            raise UserError(f"{flag} {path} already exists. Use another path, or pass --overwrite to replace it.")
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise UserError(f"{flag} {path} cannot be written: {directory} is not a writable directory.")


def write_records(records: Iterable[Record], path: Path, last_columns: list[str], *, overwrite: bool) -> None:
    """Write `records` in the format of `path`'s suffix. Those `last_columns` that occur follow the other columns."""
    names: dict[str, None] = {}
    with (
        write_file_atomically(path, overwrite=overwrite) as temporary_path,
        # The header and the types depend on every record, so the records are first spooled to an anonymous file.
        tempfile.TemporaryFile(dir=temporary_path.parent) as spool,
    ):
        batch_count = 0
        for batch in iter_batches(records):
            names |= dict.fromkeys(chain.from_iterable(batch))
            pickle.dump(batch, spool)
            batch_count += 1

        def read_batches() -> Iterator[list[Record]]:
            spool.seek(0)
            for _ in range(batch_count):
                yield pickle.load(spool)

        columns = sorted(names, key=lambda name: last_columns.index(name) if name in last_columns else -1)
        WRITERS[path.suffix.lower()](temporary_path, read_batches, columns)
