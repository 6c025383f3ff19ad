"""Parsing a linear system from JSON or from rows of numbers."""

import ast
import json
import re
import unicodedata
from decimal import Decimal
from typing import Any

from linsys_hf._shared.errors import UserError

MAX_CHARACTERS = 1_000_000

_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d{1,3})?")
_ROW_BREAK = re.compile(r"\]\s*,?\s*\[")
_SEPARATOR = re.compile(r"\s*[,;|=]\s*|\s+")


def parse_system(text: str) -> tuple[Any, Any]:
    """Parse `A` and `b` as nested lists, from `{"A": ..., "b": ...}` or from rows that end in their right-hand side.

    Rows end at a line break or, on a single line, at a semicolon. Spaces, commas, semicolons, `|` and `=` separate
    the numbers. Brackets, quotes, comments, code fences and header lines are ignored.
    """
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"The system is longer than the limit of {MAX_CHARACTERS:,} characters.")
    text = unicodedata.normalize("NFKC", text).translate({0x2212: "-", 0x2013: "-", 0xFEFF: None})
    text = re.sub(r"(?m)^\s*(```|//).*", "", text).strip()
    if text.startswith("{"):
        return _parse_object(text)
    if re.match(r"\[\s*\[\s*\[", text):
        pair = _parse_literal(text)
        if len(pair) != 2:
            raise UserError('Pass one system: as [A, b], or as {"A": [[...], ...], "b": [...]}.')
        return pair[0], pair[1]
    rows = _parse_rows(text)
    return [row[:-1] for row in rows], [row[-1] for row in rows]


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_build_unique_dict)
    except UserError:
        raise
    except (ValueError, RecursionError) as error:
        try:  # A Python literal with single quotes, or JSON with a trailing comma.
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(f"The system is not valid JSON: {error}.") from None


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len({key.strip().lower() for key, _ in pairs}) < len(pairs):
        raise UserError("The system's JSON contains the same key twice.")
    return dict(pairs)


def _parse_object(text: str) -> tuple[Any, Any]:
    loaded = _parse_literal(text)
    fields = {str(key).strip().lower(): value for key, value in loaded.items()} if isinstance(loaded, dict) else {}
    if not {"a", "b"} <= fields.keys():
        raise UserError('A system in JSON needs the keys "A" and "b", such as {"A": [[1, 0], [1, 2]], "b": [1, 0]}.')
    return _unquote(fields["a"], depth=3), _unquote(fields["b"], depth=3)


def _unquote(value: Any, depth: int) -> Any:
    """Convert integers that were serialized as JSON strings, as large ones often are."""
    if isinstance(value, list) and depth:
        return [_unquote(item, depth - 1) for item in value]
    return int(Decimal(value)) if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d+\s*", value) else value


def _parse_rows(text: str) -> list[list[int]]:
    text = "\n".join(line.partition("#")[0] for line in text.splitlines())
    if _ROW_BREAK.search(text):
        text = _ROW_BREAK.sub("\n", " ".join(text.split()))
    # Parentheses are dropped only around a whole row: around one number, they may mean a negative.
    lines = [re.sub(r"^\(([^()]*)\),?$", r"\1", re.sub(r"[\[\]\"']", " ", line).strip()) for line in text.splitlines()]
    lines = [line for line in lines if re.search(r"\w", line)]
    while len(lines) > 1 and _is_header(lines[0]):
        names = re.findall(r"\w+", lines.pop(0).lower())
        if len(names) == len(lines) + 1 and "a" not in names and {"b", "rhs"} & set(names[:-1]):
            raise UserError("The column names put the right-hand side before the end. Make it the last column.")
    if len(lines) == 1 and not re.fullmatch(r"[^;\s,|=]+\s*;\s*[^;\s,|=]+", lines[0]):
        lines = [line for line in lines[0].split(";") if line.strip()]
    if not lines:
        raise UserError("The system is empty. Write one row for each equation, such as '1 2 | 0; 0 1 | 2'.")
    rows = [_parse_row(line.strip(), number) for number, line in enumerate(lines, 1)]
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows) + 1:
            raise UserError(
                f"The system is not square: with {len(rows)} rows, each needs {len(rows)} coefficients and a "
                f"right-hand side, but row {number} has {len(row)} numbers."
            )
    return rows


def _is_header(line: str) -> bool:
    """Detect a title or column names. Dropping a mistyped row is safe, because the rest is then not square."""
    cells = _SEPARATOR.split(line.strip(" \t,;|"))
    return cells[0][:1].isalpha() and 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) <= len(cells)


def _parse_row(line: str, number: int) -> list[int]:
    line = line.strip("|").strip(" \t,;")
    bars = len(re.findall("[|=]", line))
    cells = _SEPARATOR.split(re.sub(r"[\s,;]*([|=])[\s,;]*", r"\1", line))
    if bars == 1 and len(_SEPARATOR.split(re.split("[|=]", line)[1].strip(" \t,;"))) != 1:
        raise UserError(f"Row {number} must have exactly one number after its bar.")
    for cell in cells:
        if not _NUMBER.fullmatch(cell) or Decimal(cell) != Decimal(cell).to_integral_value():
            raise UserError(f"Row {number} contains {cell[:30]!r} where an integer is expected.")
        if re.fullmatch(r"[+-]?[1-9]\d{0,2}\.000", cell):
            raise UserError(f"Row {number} contains {cell}, which could mean thousands or units. Remove the dot.")
        if re.fullmatch(r"[+-]?0\d+", cell):
            raise UserError(f"Row {number} contains {cell}. Remove the separators for thousands or decimals.")
    return [int(Decimal(cell)) for cell in cells]
