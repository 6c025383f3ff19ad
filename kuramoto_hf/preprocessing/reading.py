"""`RecordReader`: converts the records of a source to a task's form, and reports everything that is not used."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kuramoto_hf.data.annotations import PRODIGY_ANSWERS
from kuramoto_hf.data.records import (
    ANNOTATED_COLUMNS,
    CONTINUES,
    DROP_REASON,
    INTERNAL_KEYS,
    Cells,
    InvalidRecordError,
    PreprocessingStats,
    Record,
    is_filled,
    normalize_name,
)
from kuramoto_hf.data.source import MAX_RECORD_LENGTH, Source, build_length_error, find_key, get_cell, is_nested
from kuramoto_hf.preprocessing import columns
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.tasks.base import Task
from kuramoto_hf.tasks.generation import GenerationTask
from linsys_hf._shared.errors import UserError

MAX_DISTINCT_NOTES = 100
# A record that has one of these keys in place of a required column has another format than the rest of its file.
PRIMARY_KEYS = "messages", "conversations", "prompt", "instruction", "text"


def _count_characters(cell: Any) -> int:
    if isinstance(cell, list | dict):
        return sum(map(_count_characters, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) else 0


@dataclass
class RecordReader:
    task: Task
    arguments: DataArguments
    source: Source
    stats: PreprocessingStats
    group_by: str | None = None
    """A column whose text is copied to the "group" of each record."""

    def __post_init__(self) -> None:
        task, source = self.task, self.source
        explicit_roles = {*task.state.get("explicit_roles", ()), *columns.get_explicit_columns(self.arguments)}
        # Matched for each source, because one file may have an `input` or `system` column that the others lack.
        self.columns = columns.match_columns(
            type(task),
            self.arguments,
            source,
            labelled=task.labelled,
            saved_columns=task.columns,
            fixed_roles=explicit_roles,
        )
        for role in columns.find_missing_roles(type(task), self.columns, labelled=task.labelled):
            raise columns.build_missing_column_error(source, role, task.columns.get(role, [role]))
        if task.has_head and not task.labelled:  # An invalid label must not prevent a prediction.
            self.columns.pop(task.target or "", None)
        if self.group_by and not source.find_column(self.group_by):
            raise UserError(f"{source.name} has no column {self.group_by!r} (--group_by): {source.format_columns()}.")
        self.used_columns = [name for names in self.columns.values() for name in names]
        self.ignored_columns = {normalize_name(name) for name in self.arguments.ignore_columns or ()}
        # Selecting the target by a flag confirms that the other columns are not needed.
        self.has_explicit_target = bool(explicit_roles & {task.target or "text", "completion"})
        self.conflicts = {name: advice for names, advice in task.conflicts.items() for name in names.split()}
        for role, spec in task.roles.items():
            if spec.optional:
                self.conflicts |= dict.fromkeys(spec.default_names.split(), f"Pass it to --{role}_column")

    def __iter__(self) -> Iterator[tuple[Record, Record | None]]:
        """Yield each record as stored, and in the task's form or `None` if it is dropped."""
        for location, stored in self.source.read_records():
            location = f"{self.source.name}, {location}"
            if _count_characters(stored) > MAX_RECORD_LENGTH:
                raise build_length_error(location)
            record = None
            try:
                record = self._parse_record(stored, location)
            except InvalidRecordError as error:
                self.stats.add_dropped(error, location)
            except UserError as error:
                raise UserError(f"{location}: {error}") from error
            yield stored, record

    def _parse_record(self, stored: Record, location: str) -> Record:
        task, raw = self.task, self.source.convert_record(stored)
        if ANNOTATED_COLUMNS in raw:  # Tools omit a column when the annotator selected nothing.
            raw = {name: [] for name in self.source.annotated_columns} | raw
        if task.labelled and DROP_REASON in raw:
            raise InvalidRecordError(raw[DROP_REASON])
        unused = self._find_unused_cells(raw) if task.labelled else {}
        for name, cell in unused.items():
            self._check_unused_cell(name, cell, raw)
        by_role = {role: {name: get_cell(raw, name) for name in names} for role, names in self.columns.items()}
        cells = Cells(by_role, self.source.directory, CONTINUES in raw, stored)
        record = task.read(cells)
        if task.labelled and task.target and record["reference"] is None:
            raise InvalidRecordError(cells.describe_missing(task.target))
        for name in unused:
            event = f"the column {name!r:.60} is not used"
            is_listed = event in self.stats.events or len(self.stats.events) < MAX_DISTINCT_NOTES
            self.stats.add_note(event if is_listed else "further columns are not used", location)
        for note in dict.fromkeys(record.pop("notes", ())):
            self.stats.add_note(note, location)
        if self.group_by:
            record["group"] = str(cell) if is_filled(cell := get_cell(raw, self.group_by)) else ""
        return record | {"location": location}

    def _find_unused_cells(self, raw: Record) -> Record:
        used = {find_key(raw, name) or name for name in (*self.used_columns, self.group_by) if name} | INTERNAL_KEYS
        unused: Record = {}
        for name, cell in raw.items():
            if name not in used and is_nested(cell) and any(other.startswith(f"{name}.") for other in used):
                unused |= {f"{name}.{inner}": item for inner, item in cell.items() if f"{name}.{inner}" not in used}
            elif name not in used:
                unused[name] = cell
        return {name: cell for name, cell in unused.items() if is_filled(cell)}

    def _check_unused_cell(self, name: str, cell: Any, raw: Record) -> None:
        """Raise if ignoring `cell` would change what the model learns."""
        task, key = self.task, normalize_name(name)
        if key in self.ignored_columns:
            return
        override = f"To ignore it, pass --ignore_columns {name}."
        if key == "answer" and (answer := normalize_name(str(cell))) in PRODIGY_ANSWERS:
            if answer != "accept":
                raise InvalidRecordError(f"its annotation is marked {answer!r} in the column {name!r}")
        elif (
            key in ("label", "kto_tag")
            and (verdict := normalize_name(str(cell))) in ("true", "false")
            and isinstance(task, GenerationTask)
            and task.target
        ):
            if not self.has_explicit_target:
                raise UserError(
                    f"{name!r} marks replies as good or bad. This is preference data: train on it with TRL's "
                    f"KTOTrainer, as scripts/recipes/dpo.py does with DPO, or pass --{task.target}_column "
                    f"{self.columns[task.target][0]} to train on the good ones only. {override}"
                )
            if verdict == "false":
                raise InvalidRecordError(f"{name!r} marks its reply as bad")
        elif key in self.conflicts and not self.has_explicit_target and not self._is_redundant(cell, raw):
            raise UserError(f"the column {name!r} would not be used. {self.conflicts[key]}. {override}")
        elif key in columns.DEFAULT_NAMES and not self.source.is_uniform:
            for role, (column, *_) in self.columns.items():
                spec, is_absent = task.roles[role], find_key(raw, column) is None and get_cell(raw, column) is None
                if (
                    is_absent
                    and not spec.optional
                    and any(key in names for names in (*spec.default_columns, PRIMARY_KEYS))
                ):
                    raise UserError(
                        f"this record has {name!r} but no {column!r}. Use the same keys in all records. {override}"
                    )

    def _is_redundant(self, cell: Any, raw: Record) -> bool:
        """Return whether a used column already contains the text of `cell`."""
        if not isinstance(cell, str) or len(cell) <= 20:
            return False
        used_cells = (get_cell(raw, name) for name in self.used_columns)
        return any(
            cell.strip() in used if isinstance(used, str) else repr(cell.strip())[1:-1] in repr(used)
            for used in used_cells
        )
