"""JSON Lines, and JSON files of any size. Non-integers are read as `Decimal`, so that 1.50 keeps its digits."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import ijson

from kuramoto_hf.data.records import Record, normalize_name
from kuramoto_hf.data.source import MAX_RECORD_LENGTH, LocatedRecords, build_length_error
from kuramoto_hf.data.text_file import TextFile, get_format_suffix
from linsys_hf._shared.errors import UserError

# Keys that identify a top-level object as a record, rather than as a wrapper around the records.
RECORD_KEYS = "paragraphs", "qas", "tool_calls"


class _BoundedStream:
    """Encodes a text stream for ijson, and raises when one value exceeds `MAX_RECORD_LENGTH`."""

    def __init__(self, file: io.TextIOWrapper, location: str) -> None:
        self.file, self.location, self.value_length = file, location, 0

    def read(self, size: int) -> bytes:
        text = self.file.read(size)
        if self.value_length > MAX_RECORD_LENGTH + size:
            raise build_length_error(self.location)
        self.value_length += len(text)
        return text.encode()


def _build_object(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"duplicate key {key!r}")
    return record


_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda _: None, object_pairs_hook=_build_object)


def _parse_lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    for line_number, line in enumerate(file.iter_lines(), 1):
        try:
            if line := line.strip().removeprefix("\ufeff"):
                yield f"line {line_number}", _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(
                f"{file.path}, line {line_number}: not valid JSON ({cause}). "
                "The file must contain one object per line, or one array of objects."
            ) from error


def _parse_items(file: TextFile, prefix: str) -> Iterator[tuple[str, Any]]:
    count = 0
    with file.open() as text:
        stream = _BoundedStream(text, f"{file.path}, item 1")
        try:
            for count, value in enumerate(ijson.items(stream, prefix, multiple_values=True), 1):
                stream.location, stream.value_length = f"{file.path}, item {count + 1}", 0
                yield f"item {count}", value
        except ijson.JSONError as error:
            cause = str(error).splitlines()[0] + " JSON has no NaN: use null." * ("NaN" in str(error))
            raise UserError(f"{file.path}: not valid JSON after {count} item(s): {cause}") from error


def _find_record_prefix(file: TextFile) -> str | None:
    """Return the ijson prefix of the records, or `None` for JSON Lines."""
    with file.open() as text:
        head = text.read(4096).lstrip()
    if head.startswith("["):
        # JSON Lines of spaCy's [text, annotations] pairs also start with a bracket.
        return None if head.startswith('["') and head.partition("\n")[0].rstrip().endswith("}]") else "item"
    if get_format_suffix(file.path) != ".json" or not head.startswith("{"):
        return None
    is_indented, known_names = head.partition("\n")[0].strip() == "{", file.arguments.known_names
    keys: list[str] = []
    list_keys: dict[str, None] = {}
    key = ""
    with file.open() as text:
        stream = _BoundedStream(text, str(file.path))
        try:
            for prefix, event, value in ijson.parse(stream, multiple_values=True):
                stream.value_length = 0
                if (prefix, event) == ("", "map_key"):
                    keys.append(key := value)
                elif (prefix, event) == ("", "start_map") and keys:
                    return "" if is_indented else None
                elif (prefix, event) == (f"{key}.item", "start_map") and normalize_name(key) not in known_names:
                    list_keys[key] = None
        except ijson.JSONError:
            if not list_keys and not is_indented:
                return None
    # The file has one object: either a single record, or a wrapper such as SQuAD's {"data": [...]}.
    if not list_keys or any(normalize_name(key) in known_names or key in RECORD_KEYS for key in keys):
        return ""
    if len(list_keys) > 1:
        raise UserError(f"{file.path} contains several lists of records: {list(list_keys)}. Use one file for each.")
    (list_key,) = list_keys
    if other_keys := [key for key in keys if key != list_key]:
        file.notes[f"the records are read from {list_key!r}, and the keys {other_keys!r:.200} are not used"] = None
    return f"{list_key}.item"


def _flatten_squad(location: str, record: Record) -> LocatedRecords:
    """Yield one record per question. SQuAD nests questions in paragraphs, and paragraphs in articles."""
    for key, unit in ("paragraphs", "paragraph"), ("qas", "question"):
        children = record.get(key)
        if isinstance(children, list) and all(
            isinstance(child, dict) and child.keys() & {"qas", "question"} for child in children
        ):
            parent = {name: value for name, value in record.items() if name != key}
            for number, child in enumerate(children, 1):
                yield from _flatten_squad(f"{location}, {unit} {number}", parent | child)
            return
    yield location, record


def read_json(file: TextFile) -> LocatedRecords:
    prefix = _find_record_prefix(file)
    for location, value in _parse_lines(file) if prefix is None else _parse_items(file, prefix):
        match value:
            case dict():
                yield from _flatten_squad(location, value)
            case str():
                yield location, {"text": value}
            case [str(text), dict(annotations)]:  # spaCy's training pairs.
                yield location, {"text": text} | annotations
            case _:
                raise UserError(
                    f'{file.path}, {location}: expected an object such as {{"text": ...}}, found {value!r:.60}.'
                )
