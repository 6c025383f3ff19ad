"""Word boundaries in any script, and the conversion of character spans to word tags."""

from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

import regex

from kuramoto_hf.data.records import InvalidRecordError, to_text
from linsys_hf._shared.errors import UserError

# These scripts are written without spaces between words, so each character counts as a word.
_UNSEGMENTED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSEGMENTED_CHARACTER = regex.compile(rf"[{_UNSEGMENTED}]\p{{M}}*")
# Korean has spaces, but attaches particles to the names that annotators select.
_WORD = regex.compile(rf"[^\W_{_UNSEGMENTED}\p{{Hangul}}]+|(?=\S)\X")
_START_KEYS, _END_KEYS = ("start", "start_offset", "start_char"), ("end", "end_offset", "end_char")
_LABEL_KEYS = "label", "labels", "entity", "type", "tag"


class Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str | None = None
    """The covered text, if the file repeats it."""


def segment_text(text: str) -> str:
    """Insert spaces around each character of a script that has none, for metrics that count words."""
    return _UNSEGMENTED_CHARACTER.sub(r" \g<0> ", text)


def find_words(text: str) -> list[tuple[int, int]]:
    """Return the offsets of each word and punctuation mark. They depend only on `text`, never on its annotations."""
    return [match.span() for match in _WORD.finditer(text)]


def _parse_span(item: Any) -> Span | None:
    text = None
    if isinstance(item, dict):
        text = item.get("text")
        item = [
            next((item[key] for key in keys if key in item), None) for keys in (_START_KEYS, _END_KEYS, _LABEL_KEYS)
        ]
    if not isinstance(item, list | tuple) or len(item) != 3:
        return None
    start, end, label = item
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if isinstance(start, int) and isinstance(end, int) and isinstance(label, str | int):
        return Span(start, end, to_text(label).strip(), text if isinstance(text, str) else None)
    return None


def is_span_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _parse_span(value[0]) is not None


def convert_spans(text: str, words: list[tuple[int, int]], items: list[Any], notes: list[str]) -> list[str]:
    """Return an IOB2 tag for each of `words`. Of two overlapping spans, the longer is kept."""
    spans = []
    for item in items:
        if (span := _parse_span(item)) is None:
            raise UserError(f"expected a span with a start offset, an end offset and one label, found {item!r:.80}.")
        spans.append(span)
    starts, ends, tags = [start for start, _ in words], [end for _, end in words], ["O"] * len(words)
    for span in sorted(dict.fromkeys(spans), key=lambda span: (span.start - span.end, span.start)):
        first, stop = bisect_right(ends, span.start), bisect_left(starts, span.end)
        is_aligned = first < stop and 0 <= span.start <= starts[first] and ends[stop - 1] <= span.end <= len(text)
        if not is_aligned or (span.text is not None and span.text.split() != text[span.start : span.end].split()):
            raise InvalidRecordError("the character offsets of a span do not match whole words of its text", "tags")
        if any(tag != "O" for tag in tags[first:stop]):
            notes.append("a span that overlaps a longer one is not used")
        else:
            tags[first:stop] = [f"B-{span.label}"] + [f"I-{span.label}"] * (stop - first - 1)
    return tags
