"""Opening local files and directories. Files are read incrementally, so memory use does not depend on their size."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from kuramoto_hf.data import conll, tables
from kuramoto_hf.data.annotations import FASTTEXT_LABEL, convert_annotations, convert_fasttext
from kuramoto_hf.data.arrow import open_parquet
from kuramoto_hf.data.json_files import read_json
from kuramoto_hf.data.records import CONTINUES, Record
from kuramoto_hf.data.source import LocatedRecords, Source
from kuramoto_hf.data.text_file import COMPRESSIONS, ReadArguments, TextFile, get_format_suffix
from linsys_hf._shared.errors import UserError

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
BINARY_SUFFIXES = (".parquet", ".xlsx")
DATA_SUFFIXES = (*TEXT_SUFFIXES, *TABLE_SUFFIXES, *JSON_SUFFIXES, *conll.SUFFIXES, *BINARY_SUFFIXES)
IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".jfif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
VALIDATION_NAMES = ("validation", "valid", "val", "dev")
PASSAGE_LENGTH = 1000


def split_passages(lines: Iterable[str], size: int) -> LocatedRecords:
    """Split running text into passages of about `size` characters, at paragraph breaks where possible."""
    passage, start, follows_blank = "", 1, False
    for line_number, line in enumerate(lines, 1):
        has_text = bool(line.strip())
        if has_text and len(passage) >= (size if follows_blank else 4 * size) and passage.strip():
            yield f"line {start}", {"text": passage, CONTINUES: True}
            passage, start = "", line_number
        passage += line
        follows_blank = not has_text
    if passage.strip():
        yield f"line {start}", {"text": passage.rstrip()}


def _read_passages(file: TextFile) -> LocatedRecords:
    with file.open() as text:
        # A short file gets shorter passages, so that some can be used for validation.
        size = max(20, min(PASSAGE_LENGTH, len(bytes(text.buffer.read(40 * PASSAGE_LENGTH))) // 4000 * 100))
    with file.open() as text:
        lines = iter(partial(text.readline, 4 * PASSAGE_LENGTH), "")
        yield from split_passages((line.rstrip() + "\n" if line.endswith("\n") else line for line in lines), size)


def _read_lines(file: TextFile) -> LocatedRecords:
    for line_number, line in enumerate(file.iter_lines(), 1):
        if file.arguments.verbatim or line.strip():
            yield f"line {line_number}", {"text": line.removesuffix("\n")}


def _strip_line_end(record: Record) -> Record:
    return {"text": record["text"].rstrip()}


def _open_annotated_text(file: TextFile, suffix: str) -> Source | None:
    """Open a fastText or CoNLL file. Neither format has a fixed suffix, so both are identified by content."""
    arguments, name = file.arguments, str(file.path)
    lines = [line for line in file.read_head(conll.SAMPLE_CHARACTERS) if line.strip()]
    if sum(bool(FASTTEXT_LABEL.search(line)) for line in lines) > len(lines) / 2 and suffix != ".tsv":
        return Source(name, partial(_read_lines, file), convert_fasttext)
    layout = conll.infer_layout(file)
    is_conll = suffix in conll.SUFFIXES or (arguments.expects_tags and not arguments.verbatim and suffix != ".tsv")
    if layout and layout.is_consistent:
        is_conll |= layout.entity_index is not None or (arguments.expects_tags and suffix != ".tsv")
    return Source(name, partial(conll.read_conll, file, layout), notes=file.notes) if is_conll else None


def _open_file(path: Path, arguments: ReadArguments) -> Source:
    suffix, file = get_format_suffix(path), TextFile(path, arguments)
    build_source = partial(Source, str(path), directory=path.parent, notes=file.notes)
    if suffix not in DATA_SUFFIXES or (suffix in BINARY_SUFFIXES and path.suffix.lower() != suffix):
        with suppress(UserError):  # A binary file.
            if source := _open_annotated_text(file, suffix):
                return source
        raise UserError(
            f"{path}: cannot read {''.join(path.suffixes[-2:]) or 'such'} files, unless they are CoNLL or fastText. "
            f"Use one of {', '.join(DATA_SUFFIXES)}. Text may be compressed as {', '.join(COMPRESSIONS)}."
        )
    if suffix == ".parquet":
        return open_parquet(path)
    if suffix == ".xlsx":
        return build_source(partial(tables.read_workbook, file), tables.strip_cells)
    if suffix in JSON_SUFFIXES:
        return build_source(partial(read_json, file), convert_annotations, is_uniform=False)
    if suffix in (".txt", ".tsv", *conll.SUFFIXES) and (source := _open_annotated_text(file, suffix)):
        return source
    if suffix in TABLE_SUFFIXES or arguments.column_names:
        return build_source(tables.DelimitedFile(file).read_records, tables.strip_cells)
    if arguments.verbatim:
        return build_source(partial(_read_lines, file), _strip_line_end, is_plain_text=True)
    return build_source(partial(_read_passages, file), is_plain_text=True)


def _list_visible(directory: Path, pattern: str) -> list[Path]:
    """Glob `directory`, excluding hidden files and the metadata of macOS archives."""
    return sorted(
        path
        for path in directory.glob(pattern)
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(directory).parts)
    )


def _note_unused_files(sources: list[Source], paths: set[Path]) -> list[Source]:
    if names := sorted(path.name for path in paths if path.is_file()):
        sources[0].notes[f"{len(names):,} other file(s) in the directory are not used: {', '.join(names[:5])}"] = None
    return sources


def _open_directory(directory: Path, arguments: ReadArguments) -> list[Source]:
    # Each child is searched separately, because a recursive glob does not follow symbolic links.
    children = _list_visible(directory, "*")
    paths = [path for child in children for path in (_list_visible(child, "**/*") if child.is_dir() else [child])]
    data_paths = [path for path in paths if get_format_suffix(path) in DATA_SUFFIXES and path.stem.lower() != "readme"]
    if not (images := [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]):
        if not data_paths:
            raise UserError(f"{directory} contains no images and no files ending in {', '.join(DATA_SUFFIXES)}.")
        eval_paths = [path for path in data_paths if path.name.lower().split(".")[0] in ("test", *VALIDATION_NAMES)]
        if eval_paths and len(data_paths) > 1:
            raise UserError(f"{directory} contains {eval_paths[0].name} and other data. Pass the files to read.")
        return _note_unused_files([_open_file(path, arguments) for path in data_paths], {*paths} - {*data_paths})
    if metadata := [path for path in data_paths if path.stem.lower() == "metadata" and path.parent == directory]:
        return [_open_file(metadata[0], arguments)]
    if not arguments.verbatim and (unlabelled := [image for image in images if image.parent == directory]):
        raise UserError(f"{unlabelled[0]} has no label. Put each image in a subdirectory named after its class.")

    def read_records() -> LocatedRecords:
        for image in images:
            path = image.relative_to(directory)
            yield str(path), {"image": str(path)} | ({"label": path.parts[0]} if len(path.parts) > 1 else {})

    return _note_unused_files([Source(str(directory), read_records, directory=directory)], {*paths} - {*images})


def find_split_directories(name: str) -> tuple[str, str | None]:
    """Return the training and validation subdirectories of `name`, or `(name, None)` if it has no such layout."""
    children = _list_visible(Path(name).expanduser(), "*")
    splits = {child.name.lower(): str(child) for child in children if child.is_dir()}
    if "train" not in splits or splits.keys() - {"train", "test", *VALIDATION_NAMES}:
        return name, None
    return splits["train"], next((splits[split] for split in VALIDATION_NAMES if split in splits), None)


def open_path(name: str, arguments: ReadArguments) -> list[Source]:
    """Return a source for the file `name`, or sources for the contents of the directory `name`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _open_directory(path, arguments)
    if not path.exists():
        siblings = _list_visible(path.parent, "*")
        names = [
            sibling.name for sibling in siblings if get_format_suffix(sibling) in DATA_SUFFIXES or sibling.is_dir()
        ]
        hint = f" Its directory contains: {', '.join(names[:20])}." if names else ""
        raise UserError(f"No such file or directory: {name}.{hint}")
    return [_open_file(path, arguments)]
