"""CSV, TSV and Excel files. Every cell is read as text."""

__lazy_modules__ = ["openpyxl", "openpyxl.utils.escape"]

import csv
import datetime
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise, tee
from typing import Any, NamedTuple

import openpyxl
from openpyxl.utils.escape import unescape

from kuramoto_hf.data.records import Record, normalize_name
from kuramoto_hf.data.source import MAX_RECORD_LENGTH, LocatedRecords, build_length_error
from kuramoto_hf.data.text_file import TextFile, get_format_suffix
from kuramoto_hf.data.writers import is_formula
from linsys_hf._shared.errors import UserError

MAX_TITLE_ROWS = 20
MAX_NOTES = 10
TOTAL_LABEL = re.compile(r"(grand )?totals?:?")


class Row(NamedTuple):
    number: int
    """The line on which the row starts, or 0 for the header that --column_names provides."""
    cells: list[str]


HeaderScore = tuple[int, bool, int]


def strip_cells(record: Record) -> Record:
    """Normalize line endings, and strip single-line cells. In a multi-line cell, leading spaces may be indentation."""
    cells = {name: cell.replace("\r\n", "\n").replace("\r", "\n") for name, cell in record.items()}
    # Writers escape a formula with a leading apostrophe, which a spreadsheet does not display either.
    cells = {name: cell[1:] if cell[:1] == "'" and is_formula(cell[1:]) else cell for name, cell in cells.items()}
    return {name: cell if "\n" in cell else cell.strip() for name, cell in cells.items()}


def _skip_blank_rows(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row.cells)))


def _find_header(head: list[Row], file: TextFile) -> tuple[HeaderScore, Row]:
    """Return the row with the most known column names, or else the first row of the most common width."""
    widths = Counter(len(row.cells) for row in head)
    if column_names := file.arguments.column_names:
        return (widths[len(column_names)], False, 0), Row(0, column_names)
    candidates = [((-1, False, 0), Row(0, []))]
    for index, (number, cells) in enumerate(head[: MAX_TITLE_ROWS + 1]):
        names = [cell.strip().strip('"') for cell in cells]
        match_count = len({normalize_name(name) for name in names} & set(file.arguments.known_names))
        # One known name in a data row must not make it the header, which would discard the rows above it.
        if match_count == 1 and any(len(row.cells) >= len(cells) and all(row.cells) for row in head[:index]):
            match_count = 0
        has_common_width = widths[len(cells)] == max(widths.values()) and sum(map(bool, names)) > 1
        candidates.append(((match_count, has_common_width, -number), Row(number, names)))
    return max(candidates, key=lambda candidate: candidate[0])


def _skip_non_records(rows: Iterable[Row], header: Row, file: TextFile, unit: str) -> Iterator[Row]:
    """Skip blank rows, repetitions of the header (from concatenated files) and a final total."""
    names = [normalize_name(name) for name in header.cells]
    for row, following in pairwise(chain(_skip_blank_rows(rows), [Row(0, [])])):
        cells = (normalize_name(cell.lstrip("\ufeff")) for cell in row.cells)
        if len(names) > 1 and len(row.cells) > 1 and all(map(str.__eq__, cells, names)):
            file.notes["rows that repeat the header are not used"] = None
            continue
        if not following.cells:
            first, *others = (normalize_name(cell) for cell in row.cells if cell.strip())
            if TOTAL_LABEL.fullmatch(first) and others and all(re.fullmatch(r"[-+\d., ]+", cell) for cell in others):
                file.notes[f"{unit} {row.number} is read as a total, and is not used"] = None
                continue
        yield row


def _skip_trailing_empty_rows(rows: Iterable[Row]) -> Iterator[Row]:
    first_empty = None
    for row in rows:
        if not row.cells:
            first_empty = first_empty or row.number
            continue
        yield from (Row(number, []) for number in range(first_empty or row.number, row.number))
        first_empty = None
        yield row


def _build_records(file: TextFile, rows: Iterator[Row], header: Row, unit: str, advice: str) -> LocatedRecords:
    if duplicates := [name for name, count in Counter(filter(None, header.cells)).items() if count > 1]:
        raise UserError(f"{file.path}, {unit} {header.number}: the header has two columns named {duplicates[0]!r}.")
    width = max((index + 1 for index, name in enumerate(header.cells) if name), default=0)
    columns = [name or f"column {index + 1}" for index, name in enumerate(header.cells[:width])]
    for row in rows if header.number else ():
        if row.number == header.number:
            break
        if any(map(str.strip, row.cells)):
            file.notes[f"the rows above the header on {unit} {header.number} are not used"] = None
    if not file.arguments.verbatim:
        rows = _skip_non_records(rows, header, file, unit)
    elif unit == "line" and width > 1:  # An empty line is a record only in a table of one column.
        rows = (row for row in rows if len(row.cells) > 1 or any(map(str.strip, row.cells)))
    else:
        rows = _skip_trailing_empty_rows(rows)
    for number, cells in rows:
        is_short = unit == "line" and len(cells) < width and any(map(str.strip, cells))
        if is_short or any(map(str.strip, cells[width:])):
            origin = f"the header on {unit} {header.number}" if header.number else "--column_names"
            raise UserError(
                f"{file.path}, {unit} {number}: found {len(cells)} cell(s), but {origin} has {width}: "
                f"{columns}. {advice}"
            )
        yield f"{unit} {number}", dict(zip(columns, cells + [""] * width, strict=False))


def _count_embedded_rows(cells: list[str], separator: str, width: int) -> int:
    """Return how many complete rows `cells` would be if its quotes were ordinary characters."""
    lines = [line for line in separator.join(cells).split("\n") if line.strip()]
    is_suspect = width > 1 and (len(lines) > 1 or len(cells) != width)
    return len(lines) if is_suspect and all(line.count(separator) == width - 1 for line in lines) else 0


@dataclass
class DelimitedFile:
    file: TextFile

    def _iter_rows(self, separator: str, is_quoted: bool, *, verbatim: bool = False) -> Iterator[Row]:
        csv.field_size_limit(MAX_RECORD_LENGTH)
        dialect: Any = {"delimiter": separator, "quoting": csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE}
        lines, same_lines = tee(self.file.iter_lines(newline="" if verbatim else None))
        reader = csv.reader(lines, **dialect, skipinitialspace=True, strict=True)
        line_number = 1
        try:
            for cells in reader:
                row_lines = list(islice(same_lines, reader.line_num + 1 - line_number))
                if verbatim:  # Restore the leading spaces, except before a quote: `a, "b"` has the cell `b`.
                    unstripped = next(csv.reader(row_lines, **dialect))
                    cells = unstripped if [*map(str.strip, unstripped)] == [*map(str.strip, cells)] else cells
                yield Row(line_number, cells)
                line_number = reader.line_num + 1
        except csv.Error as error:
            location = f"{self.file.path}, line {line_number}"
            if "field limit" in str(error):
                raise csv.Error(f"{build_length_error(location)} Check for an unclosed quote.") from error
            raise csv.Error(f"{location}: {error}. Quote the whole cell, and double each quote inside it.") from error

    def _has_quoted_tabs(self, width: int) -> bool:
        """Spreadsheets quote the cells of a tab-separated file. Most other programs write quotes as plain text."""
        with suppress(csv.Error):
            for number, cells in _skip_blank_rows(self._iter_rows("\t", True)):
                if _count_embedded_rows(cells, "\t", width):
                    self.file.notes[f"quotes are read as text, because the one on line {number} would merge rows"] = (
                        None
                    )
                    return False
            return True
        return False

    @cached_property
    def _layout(self) -> tuple[str, bool, Row]:
        """The separator, whether cells are quoted, and the header."""
        candidates = []
        for separator in "\t,;|" if get_format_suffix(self.file.path) == ".tsv" else ",;\t|":
            head: list[Row] = []
            with suppress(csv.Error):  # With the wrong separator, valid quoting is a syntax error.
                head.extend(islice(_skip_blank_rows(self._iter_rows(separator, separator != "\t")), 2 * MAX_TITLE_ROWS))
            candidates.append((*_find_header(head, self.file), separator))
        _, header, separator = max(candidates, key=lambda candidate: candidate[0])
        return separator, separator != "\t" or self._has_quoted_tabs(len(header.cells)), header

    def read_records(self) -> LocatedRecords:
        separator, is_quoted, header = self._layout
        rows = self._iter_rows(separator, is_quoted, verbatim=self.file.arguments.verbatim)
        advice = f"A cell that contains {separator!r} or a line break must be in quotes."
        try:
            for location, record in _build_records(self.file, rows, header, "line", advice):
                if len(self.file.notes) < MAX_NOTES and any("\n" in cell for cell in record.values()):
                    row_count = _count_embedded_rows(list(record.values()), separator, len(header.cells))
                    if row_count > 2:
                        self.file.notes[f"{location}: a quoted cell contains {row_count} lines that look like rows"] = (
                            None
                        )
                yield location, record
        except csv.Error as error:
            raise UserError(str(error)) from error


def _format_workbook_cell(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, float):  # Excel keeps 15 significant digits.
        return f"{value:.15g}"
    return "" if value is None else unescape(str(value))


def _iter_sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs store wrong dimensions.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [_format_workbook_cell(value) for value in values]
        while cells and not cells[-1].strip():
            cells.pop()
        yield Row(number, cells)


def read_workbook(file: TextFile) -> LocatedRecords:
    try:
        workbook = openpyxl.load_workbook(file.path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise UserError(f"{file.path} is not an Excel workbook: {error}") from error
    with closing(workbook):
        headers = {
            sheet.title: _find_header(head, file)
            for sheet in workbook.worksheets
            if (head := list(islice(_skip_blank_rows(_iter_sheet_rows(sheet)), 2 * MAX_TITLE_ROWS)))
        }
        if not headers:
            return
        candidates = [name for name, (score, _) in headers.items() if score[0] > 0] or list(headers)
        name = file.arguments.sheet_name or (candidates[0] if len(candidates) == 1 else "")
        if name not in headers:
            raise UserError(f"{file.path} has the sheets {list(headers)}. Select one with --sheet_name.")
        if other_names := [other for other in headers if other != name]:
            file.notes[f"the sheet {name!r} is read, and {other_names} are not used"] = None
        rows = _iter_sheet_rows(workbook[name])
        yield from _build_records(file, rows, headers[name][1], "row", "Every column needs a name.")
