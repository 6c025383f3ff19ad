"""Opening text files, which may be compressed."""

import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa

from kuramoto_hf.data.source import MAX_RECORD_LENGTH, build_length_error
from linsys_hf._shared.errors import UserError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}


@dataclass(frozen=True)
class ReadArguments:
    known_names: Collection[str] = ()
    """Normalized column names that identify a header."""
    encoding: str = "utf-8"
    column_names: list[str] | None = None
    sheet_name: str | None = None
    expects_tags: bool = False
    """Whether the task is token classification."""
    verbatim: bool = False
    """Keep every record and cell as stored, including empty rows and totals, and read text files line by line."""


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@dataclass
class TextFile:
    path: Path
    arguments: ReadArguments
    notes: dict[str, None] = field(default_factory=dict)

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        encoding = self.arguments.encoding
        codec = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
        try:
            with self.path.open("rb") as binary:
                stream = pa.input_stream(binary, COMPRESSIONS.get(self.path.suffix.lower()))
                with io.TextIOWrapper(stream, codec, newline=newline) as file:
                    yield file
        except UnicodeError as error:
            raise UserError(
                f"{self.path} is not {encoding.upper()} text ({getattr(error, 'reason', error)}). "
                "Pass its encoding, such as --encoding cp1252 or --encoding utf-16."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error}") from error

    def iter_lines(self, newline: str | None = None) -> Iterator[str]:
        with self.open(newline) as file:
            for line_number, line in enumerate(iter(partial(file.readline, MAX_RECORD_LENGTH + 2), ""), 1):
                if len(line) > MAX_RECORD_LENGTH + 1:
                    raise build_length_error(f"{self.path}, line {line_number}")
                yield line

    def read_head(self, size: int) -> list[str]:
        """Return the complete lines among the first `size` characters, without line endings."""
        with self.open() as file:
            return file.read(size).split("\n")[:-1]
