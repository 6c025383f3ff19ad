"""Parsing label cells, and mapping label names to the classes of a head."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from decimal import Decimal
from functools import cached_property
from statistics import median
from typing import Any

from kuramoto_hf.data.annotations import Choices
from kuramoto_hf.data.records import normalize_name, parse_cell, to_text
from kuramoto_hf.tasks.base import HeadTask
from linsys_hf._shared.errors import UserError

NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
SEPARATOR = re.compile(r"\s*[,;|]\s*")
MAX_CLASSES = 100_000
# The missing values of spreadsheets, pandas and databases.
MISSING_VALUES = {
    *("#n/a", "#na", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!", "<na>", "\\n", "nan", "(null)")
}
# These can also be classes, such as NA for North America.
AMBIGUOUS_MISSING_VALUES = {"n/a", "na", "n.a.", "null", "none", "?", "-", "--", "–", "—", ".", "-1", "-1.0", "-100"}
# With this many short labels that differ only in case, as in letter recognition, case is significant.
MIN_CASE_PAIRS = 10


def is_number(name: str) -> bool:
    return bool(NUMBER.fullmatch(name))


def is_fraction(name: str) -> bool:
    return is_number(name) and Decimal(name) != Decimal(name).to_integral_value()


def parse_boolean(cell: Any) -> bool | None:
    """Return `None` unless `cell` is 0, 1, true, false, yes or no."""
    name = normalize_name(str(cell))
    if is_number(name):
        return {0.0: False, 1.0: True}.get(float(name))
    return {"true": True, "yes": True, "false": False, "no": False}.get(name)


def is_missing(name: str, missing_labels: list[str] | None) -> bool:
    return not name or (name in missing_labels if missing_labels else normalize_name(name) in MISSING_VALUES)


def parse_label_cell(cell: Any) -> Any:
    """Return a list if `cell` is a collection of labels in any notation, or else `cell` itself."""
    value = parse_cell(cell)
    if isinstance(value, dict):
        if isinstance(value.get("choices"), list):  # Label Studio's CSV and JSON-MIN.
            return Choices(value["choices"])
        return _parse_categories(value)
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "()", "{}"):
        return value
    items = text[1:-1].replace(",", " ").split()
    if len(items) > 1 and all(is_number(item) or parse_boolean(item) is not None for item in items):
        return items  # A vector, as NumPy prints it or as a tuple.
    is_literal = not items or text[1] in "'\""
    return parsed if is_literal and isinstance(parsed := parse_cell(f"[{text[1:-1]}]"), list) else value


def _parse_categories(categories: dict[str, Any]) -> list[str]:
    """Parse spaCy's `cats`, which maps each label to 0 or 1."""
    flags = {name: parse_boolean(value) for name, value in categories.items()}
    if invalid := [name for name, flag in flags.items() if flag is None]:
        raise UserError(
            f"expected 0 or 1 for each label, found {invalid[0]!r}: {categories[invalid[0]]!s:.40}. "
            f"To use this field as the label, pass --label_column COLUMN.{invalid[0]}."
        )
    if len(flags) == 1:
        return Choices(name if flag else f"not {name}" for name, flag in flags.items())
    names = [name for name, flag in flags.items() if flag]
    return Choices(names) if names else []


def split_labels(text: str) -> list[str]:
    """Split names that are separated by commas, semicolons or bars, and optionally enclosed in brackets."""
    is_enclosed = text[:1] + text[-1:] in ("[]", "()", "{}")
    return SEPARATOR.split(text[1:-1].strip() if is_enclosed else text)


def parse_single_label(cell: Any, missing_labels: list[str] | None, task_name: str) -> str | None:
    # A string such as "[1]" or "(0, 1)" can be the name of a class.
    if isinstance(value := cell if isinstance(cell, str) else parse_label_cell(cell), list):
        if len(value) > 1:
            raise UserError(
                f"found the labels {value!r:.60}, but {task_name} takes one per record. "
                "For text with several labels, pass --task multi_label_classification."
            )
        value = value[0] if value else None
    name = to_text(value).strip()
    return None if is_missing(name, missing_labels) else name


def sort_labels(names: Collection[str]) -> list[str]:
    """Sort numbers by value, so that the labels 0 to 11 get the ids 0 to 11, and then the others by spelling."""
    return sorted(names, key=lambda name: (0, Decimal(name), name) if is_number(name) else (1, 0, name))


def find_missing_markers(counts: Counter[str]) -> set[str]:
    """Return the `AMBIGUOUS_MISSING_VALUES` in `counts` that, given the other labels, mark a missing label."""
    ambiguous = {name for name in counts if normalize_name(name) in AMBIGUOUS_MISSING_VALUES}
    if len(others := counts.keys() - ambiguous) < 2:
        return set()
    numbers = {Decimal(name) for name in others} if all(map(is_number, others)) else set()
    are_codes = all(len(name) <= 5 and name.isupper() for name in others)
    rare_count = median(counts[name] for name in others) / 2

    def is_marker(name: str) -> bool:
        if is_number(name):  # -1 is a class alongside 0 and 1, and a marker alongside 0, 1, 2, ...
            return len(numbers) > (2 if float(name) == -1 else 1) and numbers == set(range(len(numbers)))
        if (numbers and len(ambiguous) < len(others)) or normalize_name(name) == "n/a":
            return True
        return counts[name] < rare_count and name != "none" and not (are_codes and name == "NA")

    return set(filter(is_marker, ambiguous))


def normalize_label(name: str) -> str:
    """Return a key that is equal for spellings such as "Very_Good" and "very good.", or "1" and "1.0"."""
    key = re.sub(r"^(-?\d+)\.0+$|(?<=\w)\.$", r"\1", normalize_name(name))
    return re.sub(r"(?<=\w)[-_ ]+(?=[^\W\d])", " ", key)


def merge_spellings(counts: Counter[str], column: str, *, is_case_sensitive: bool = False) -> Counter[str]:
    """Count the spellings of each label under the most frequent one.

    Labels of one or two letters, such as the genotypes AA and Aa, may differ on purpose, so they are never merged.
    """
    spellings = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings[normalize_label(name)].append(name)
    ambiguous = [key for key, names in spellings.items() if len(names) > 1 and len(key) < 3 and key.isalpha()]
    if not is_case_sensitive and len(ambiguous) < MIN_CASE_PAIRS:
        for key in ambiguous:
            if key not in ("y", "n", "no", "ok"):
                first, second, *_ = spellings[key]
                raise UserError(
                    f"The labels {first!r} and {second!r} in the column {column!r} differ only in case. Use one "
                    "spelling if they are the same class, or distinct names if they are not."
                )
        ambiguous = []
    groups = [[name] for key in ambiguous for name in spellings.pop(key)] + list(spellings.values())
    return Counter({names[0]: sum(counts[name] for name in names) for names in groups})


class NamedLabelsTask(HeadTask):
    """A task whose head has one output for each label name."""

    def set_labels(self, counts: Counter[str], declared_names: list[str], column: str) -> None:
        """Set the config's labels to `declared_names`, or else to the keys of `counts`."""
        is_case_sensitive = "image" in self.roles  # Handwritten a and A are different classes.
        names = declared_names or sort_labels(merge_spellings(counts, column, is_case_sensitive=is_case_sensitive))
        # A pretrained head that already has these labels keeps its order.
        existing = [self.config.id2label[index] for index in sorted(self.config.id2label)]
        spellings = {normalize_name(name): name for name in names}
        if set(names) <= set(existing) and len(set(existing)) == len(existing):
            names = existing
        elif len(spellings) == len(names) == len(existing) and spellings.keys() == set(map(normalize_name, existing)):
            names = [spellings[normalize_name(name)] for name in existing]
        if not 2 <= len(names) <= MAX_CLASSES:
            raise UserError(
                f"The column {column!r} has {len(names):,} distinct label(s) in the usable records, {names[:3]}, but "
                f"training needs 2 to {MAX_CLASSES:,}. Check --{self.target}_column."
            )
        self.config.id2label = dict(enumerate(names))
        self.config.label2id = {name: index for index, name in enumerate(names)}
        self.config.problem_type = self.problem_type
        vars(self).pop("_ids_by_spelling", None)
        self.label_counts = Counter(dict.fromkeys(names, 0))
        for name, count in counts.items():
            self.label_counts[names[self.get_label_id(name)]] += count

    @cached_property
    def _ids_by_spelling(self) -> dict[str, int | None]:
        ids: dict[str, int | None] = {}
        for index, name in self.config.id2label.items():
            key = normalize_label(name)
            ids[key] = None if key in ids else index
        return ids

    def find_label_id(self, name: str) -> int | None:
        index = self.config.label2id.get(name)
        return self._ids_by_spelling.get(normalize_label(name)) if index is None else index

    def get_label_id(self, name: str) -> int:
        if (index := self.find_label_id(name)) is None:
            raise UserError(f"the label {name!r} is not among the training labels, {list(self.config.label2id)[:30]}.")
        return index
