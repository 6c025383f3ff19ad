"""CoNLL files: one word per line with its tags, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from kuramoto_hf.data.records import normalize_name
from kuramoto_hf.data.source import MAX_RECORD_LENGTH, LocatedRecords, build_length_error
from kuramoto_hf.data.text_file import TextFile, get_format_suffix
from linsys_hf._shared.errors import UserError

SUFFIXES = ".conll", ".conllu", ".iob", ".iob2", ".bio"
ENTITY_TAG = re.compile(r"O|[BIESLUM]-\S+")
COMMENT = re.compile(r"# ?[\w. ]+ = |# new(doc|par)\b|# \S+ \S+ .*[a-z]")
CONLLU_COLUMNS = ["id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
SAMPLE_CHARACTERS = 200_000
# The fraction of sampled lines that must fit a layout. The others are reported by line when the file is read.
MIN_FRACTION = 0.9


def _split_fields(line: str) -> list[str]:
    """Split at tabs, or else at spaces. Other whitespace can be a word."""
    line = line.strip("\n\ufeff").strip(" \t")
    return [field.strip(" ") for field in re.split("\t+" if "\t" in line else " +", line)]


def _iter_sentences(lines: Iterable[str], name: str) -> Iterator[list[tuple[int, str]]]:
    sentence: list[tuple[int, str]] = []
    size = 0
    for line_number, line in enumerate(chain(lines, [""]), 1):
        if line.strip() and not line.startswith("-DOCSTART-"):
            sentence.append((line_number, line))
            if (size := size + len(line)) > MAX_RECORD_LENGTH:
                raise build_length_error(f"{name}, line {sentence[0][0]}")
        elif sentence:
            yield sentence
            sentence, size = [], 0


def _is_header(fields: list[str]) -> bool:
    names = {normalize_name(field).removesuffix("s") for field in fields}
    return bool(names & {"token", "word"} and names & {"tag", "label", "ner", "ner_tag", "pos"})


def _is_entity_column(column: tuple[str, ...]) -> bool:
    match_count = sum(bool(ENTITY_TAG.fullmatch(field)) for field in column)
    return match_count >= MIN_FRACTION * len(column) or column.count("O") > len(column) / 2


@dataclass
class Layout:
    """The columns of a file, inferred from its first lines."""

    names: list[str]
    is_numbered: bool
    entity_index: int | None
    entity_tags: set[str]
    is_consistent: bool
    """Whether the sample has several multi-line sentences, with the same number of fields on nearly every line."""

    def is_comment(self, line: str) -> bool:
        """A line that starts with "#" is a word, such as a hashtag, only if it has the fields of one."""
        fields = _split_fields(line)
        if not fields[0].startswith("#"):
            return False
        if self.is_numbered or len(fields) != len(self.names) or COMMENT.match(line):
            return True
        tag = "O" if self.entity_index is None else fields[self.entity_index]
        return not ENTITY_TAG.fullmatch(tag) and tag not in self.entity_tags


def _find_entity_column(columns: list[tuple[str, ...]]) -> int | None:
    """Return the last column of entity tags, or the outer layer if that one is nested. Chunk tags come second."""
    indices = [index for index, column in enumerate(columns) if _is_entity_column(column)]
    indices = [index for index in indices if not {"B-NP", "I-NP"} & set(columns[index])] or [
        index for index in indices if index == len(columns) - 1
    ]

    def contains(outer: int, inner: int) -> bool:
        covered = [tag != "O" for tag, nested in zip(columns[outer], columns[inner], strict=True) if nested != "O"]
        is_larger = columns[outer].count("O") < columns[inner].count("O")
        return is_larger and sum(covered) >= MIN_FRACTION * len(covered)

    return next((index for index in indices if index == indices[-1] or contains(index, indices[-1])), None)


def infer_layout(file: TextFile) -> Layout | None:
    lines = file.read_head(SAMPLE_CHARACTERS)
    sentences = [
        rows
        for sentence in _iter_sentences(lines, str(file.path))
        if (rows := [_split_fields(line) for _, line in sentence if not line.startswith("#")])
    ]
    if sentences and _is_header(sentences[0][0]):
        del sentences[0][0]
    if not (rows := list(chain.from_iterable(sentences))):
        return None
    [(width, count)] = Counter(map(len, rows)).most_common(1)
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    ids = [[row[0] for row in sentence if row[0].isdigit()] for sentence in sentences]
    is_numbered = width > 2 and sum(map(len, ids)) > len(rows) / 2
    is_numbered &= any(len(numbers) > 1 and numbers[1:2] == [str(int(numbers[0]) + 1)] for numbers in ids)
    is_consistent = count >= MIN_FRACTION * len(rows) and len(rows) > len(sentences) and not all(map(str.strip, lines))
    if width == len(CONLLU_COLUMNS) and (is_numbered or get_format_suffix(file.path) == ".conllu"):
        return Layout(file.arguments.column_names or CONLLU_COLUMNS, True, None, set(), is_consistent)

    entity_index = _find_entity_column(columns) if width > 1 else None
    tag_index = width - 1 if entity_index is None else entity_index
    if entity_index is None and width == 2 and len(set(columns[1])) > 2 * len(set(columns[0])):
        tag_index = 0  # A text has more distinct words than tags.
    word_index = next((index for index in range(is_numbered, width) if index != tag_index), 0)
    names = [f"column {index + 1}" for index in range(width)]
    names[tag_index], names[word_index] = "tags", "tokens"
    if file.arguments.column_names and len(file.arguments.column_names) != width:
        entity_index = None
    return Layout(
        file.arguments.column_names or names, is_numbered, entity_index, set(columns[tag_index]), is_consistent
    )


def _parse_line(file: TextFile, line_number: int, line: str, width: int) -> list[str]:
    # The second form keeps the empty field of a word that is itself whitespace.
    for fields in _split_fields(line), line.rstrip("\n").split("\t"), line.rstrip("\n").rsplit(" ", width - 1):
        if len(fields) == width and (fields == _split_fields(line) or not all(map(str.strip, fields[:-1]))):
            return fields
    raise UserError(
        f"{file.path}, line {line_number}: found {len(_split_fields(line))} field(s) in {line.strip()!r:.60}, but the "
        f"CoNLL file has {width} columns. Each line needs a word and its tag, tab-separated if the word has spaces."
    )


def read_conll(file: TextFile, layout: Layout | None) -> LocatedRecords:
    if layout is None:
        return
    is_first = True
    for sentence in _iter_sentences(file.iter_lines(), str(file.path)):
        start = next((index for index, (_, line) in enumerate(sentence) if not layout.is_comment(line)), len(sentence))
        if start:
            file.notes["comment lines are not used"] = None
        if is_first and start < len(sentence):
            is_first = False
            if _is_header(_split_fields(sentence[start][1])):
                file.notes[f"line {sentence[start][0]} is read as a header"] = None
                start += 1
        rows = [_parse_line(file, *line, len(layout.names)) for line in sentence[start:]]
        if layout.names == CONLLU_COLUMNS:  # Multiword tokens (1-2) and empty nodes (1.1) are not words.
            rows = [row for row in rows if row[0].isdigit()]
        if rows:
            columns = map(list, zip(*rows, strict=True))
            yield f"line {sentence[start][0]}", dict(zip(layout.names, columns, strict=True))
