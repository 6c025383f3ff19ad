"""Opening the data that the arguments select: local files, a Hub dataset, or the demonstration text."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import datasets

from kuramoto_hf.data import arrow, files
from kuramoto_hf.data.source import LocatedRecords, Source
from kuramoto_hf.data.text_file import ReadArguments
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.preprocessing.columns import get_known_names
from linsys_hf._shared.errors import UserError

Sources = list[Source]


def open_data(
    arguments: DataArguments, seed: int, token: str | None, *, verbatim: bool = False
) -> tuple[Sources, Sources]:
    """Return the training sources and the validation sources, if any. For `verbatim`, see `ReadArguments`."""
    read_arguments = ReadArguments(
        get_known_names(arguments),
        arguments.encoding,
        arguments.column_names,
        arguments.sheet_name,
        expects_tags=arguments.task == "token_classification",
        verbatim=verbatim,
    )

    def open_paths(names: list[str]) -> Sources:
        return [source for name in names for source in files.open_path(name, read_arguments)]

    if arguments.dataset_name:
        train, validation = _open_dataset(arguments.dataset_name, arguments, seed, token)
    elif arguments.train_file:
        splits = [files.find_split_directories(name) for name in arguments.train_file]
        train, validation = open_paths([name for name, _ in splits]), open_paths([name for _, name in splits if name])
    else:
        train, validation = [Source("Python's reference manual (pydoc_data.topics)", _read_python_manual)], []
    return train, open_paths(arguments.validation_file) if arguments.validation_file else validation


def _read_python_manual() -> LocatedRecords:
    # Long topics contain short ones, so paragraphs are deduplicated to keep them out of both splits at once.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    return files.split_passages("\n\n".join(paragraphs).splitlines(keepends=True), files.PASSAGE_LENGTH)


def _open_dataset(name: str, arguments: DataArguments, seed: int, token: str | None) -> tuple[Sources, Sources]:
    if Path(name).is_file():
        raise UserError(f"--dataset_name {name} is a file. Pass it to --train_file.")

    def load_split(split: str | None) -> datasets.Dataset | datasets.DatasetDict:
        try:
            return datasets.load_dataset(
                name, arguments.dataset_config_name, split=split, streaming=arguments.streaming, token=token
            )
        except (datasets.exceptions.DatasetsError, RuntimeError, ValueError) as error:
            raise UserError(f"Cannot load the dataset {name}: {error.__cause__ or error}") from error

    is_saved = any((Path(name) / file).is_file() for file in ("dataset_dict.json", "state.json"))
    splits = datasets.load_from_disk(name) if is_saved else load_split(None)
    if isinstance(splits, datasets.Dataset):
        splits = {"train": splits}

    def open_split(split: str) -> Source:
        if split not in splits and (is_saved or arguments.streaming or not re.search(r"[\[+]", split)):
            raise UserError(f"{name} has no split {split!r}. Its splits are: {', '.join(map(str, splits))}.")
        return arrow.open_split(
            f"{name} ({split})", splits[split] if split in splits else load_split(split), Path(name), seed
        )

    default_validation = next((split for split in files.VALIDATION_NAMES if split in splits), None)
    validation = arguments.dataset_validation_split or default_validation
    return [open_split(arguments.dataset_train_split)], [open_split(validation)] if validation else []
