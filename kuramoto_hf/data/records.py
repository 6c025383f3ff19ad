"""Records and their cells: the output of the file readers and the input of the tasks."""

import ast
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from linsys_hf._shared.errors import UserError

Record = dict[str, Any]

# Keys that readers add to a record. They are not columns.
CONTINUES = "(continues)"
"""Present in a passage of running text if the next record belongs to the same document."""
ANNOTATED_COLUMNS = "(annotated columns)"
"""Present in a record that was annotated in a labelling tool: the names of the columns that contain annotations."""
DROP_REASON = "(drop reason)"
"""Present if the annotations of a record cannot be used."""
INTERNAL_KEYS = frozenset({CONTINUES, ANNOTATED_COLUMNS, DROP_REASON})

MAX_BATCH_RECORDS, MAX_BATCH_BYTES = 256, 200_000
MAX_REPORTED_LOCATIONS = 3


class InvalidRecordError(Exception):
    """The record is dropped and counted, and preprocessing continues.

    `role` is set if the cause could be a wrong choice of column for that role. Training stops if such records are
    the majority.
    """

    def __init__(self, reason: str, role: str | None = None) -> None:
        super().__init__(reason)
        self.role = role


def normalize_name(name: str) -> str:
    """Normalize the case, Unicode form and whitespace of `name` for comparison."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_filled(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.strip() not in ("", "[]")
    return bool(cell) if isinstance(cell, list | dict) else cell is not None and cell == cell


def to_text(cell: object) -> str:
    """Convert a scalar cell to NFC text. `None` and NaN become the empty string."""
    if isinstance(cell, list | dict | bytes):
        raise UserError(f"expected text, found {cell!r:.60}.")
    if cell is None or cell != cell:
        return ""
    text = unicodedata.normalize("NFC", str(cell))
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can contain half of an emoji, which tokenizers reject.
        raise UserError(f"the text has an unpaired surrogate, {text[error.start]!a}.") from error
    return text


def parse_cell(cell: Any) -> Any:
    """Parse a list or dict that a table stores as JSON or as a Python literal. Return any other cell unchanged."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    literal = cell.strip()
    if "', " not in literal:  # NumPy prints ['a' 'b'], which Python would evaluate to ['ab'].
        literal = literal.replace("' '", "', '").replace("'\n '", "', '")
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    return value if isinstance(value, list | dict) else cell


@dataclass
class Cells:
    """The cells of one record, as `{role: {column: cell}}`."""

    by_role: dict[str, dict[str, Any]]
    directory: Path = Path()
    """The base of relative paths."""
    continues: bool = False
    stored: Record = field(default_factory=dict)
    """The record as it is in the file, before its cells were stripped or converted."""

    def get_all(self, role: str) -> list[Any]:
        return list(self.by_role.get(role, {}).values())

    def get_first(self, role: str) -> Any:
        return next(iter(self.get_all(role)), None)

    def get_stored(self, role: str) -> Any:
        """Like `get_first`, but not stripped, for character offsets."""
        return self.stored.get(next(iter(self.by_role[role])), self.get_first(role))

    def get_text(self, role: str) -> str:
        """Join the non-empty cells of `role` with blank lines."""
        return "\n\n".join(text for cell in self.get_all(role) if (text := to_text(cell)).strip())

    def require_text(self, role: str) -> str:
        if not (text := self.get_text(role)):
            raise InvalidRecordError(self.describe_missing(role), role)
        return text

    def describe_missing(self, role: str) -> str:
        cells = self.by_role[role]
        column = next((column for column, cell in cells.items() if not is_filled(cell)), next(iter(cells)))
        if is_filled(cells[column]):
            return f"{column!r} contains {cells[column]!r:.20}, which marks a missing {role}"
        return f"{column!r} is empty"


@dataclass
class PreprocessingStats:
    """What was dropped, truncated or ignored while records were converted to examples."""

    counts: Counter[str] = field(
        default_factory=lambda: Counter(rows=0, truncated=0, dropped_without_target=0, dropped_empty=0)
    )
    """Reported in all_results.json, under these keys."""
    events: Counter[str] = field(default_factory=Counter)
    """The number of records that each note applies to."""
    locations: dict[str, list[str]] = field(default_factory=dict)
    """The first locations of each note."""
    dropped_by_role: Counter[str] = field(default_factory=Counter)
    """See `InvalidRecordError.role`."""

    def add_note(self, event: str, location: str, counter: str | None = None) -> None:
        self.events[event] += 1
        if self.events[event] <= MAX_REPORTED_LOCATIONS:
            self.locations.setdefault(event, []).append(location)
        if counter:
            self.counts[counter] += 1

    def add_dropped(self, error: InvalidRecordError, location: str) -> None:
        self.add_note(f"dropped because {error}", location, "dropped_empty")
        if error.role:
            self.dropped_by_role[error.role] += 1

    def describe_dropped(self) -> str:
        events = [event for event, _ in self.events.most_common() if event.startswith("dropped")]
        return "; ".join(f"{self.events[event]:,} {event} ({self.locations[event][0]})" for event in events[:3])


def iter_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Batch `records`, limiting both the count and the size so that memory use is constant."""
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += sum(len(value) for value in record.values() if isinstance(value, str | bytes | list))
        if len(batch) == MAX_BATCH_RECORDS or size >= MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
