"""`kuramoto predict`: write each record of a file again, with a saved adapter's prediction."""

# ruff: noqa: RUF009 (`declare_flag` returns a dataclass field)
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm.auto import tqdm

from kuramoto_hf.data.records import PreprocessingStats, Record
from kuramoto_hf.data.writers import WRITERS, check_output_file, write_records
from kuramoto_hf.inference.arguments import DATA_FLAGS, BatchArguments, create_inference_parser
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.inference.predict import predict_sources
from kuramoto_hf.preprocessing.summary import format_notes, format_source_notes
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser, build_dataclass, declare_flag

DESCRIPTION = "Run a saved adapter over a file, and write each record, in order, with a prediction and a confidence."
NEW_COLUMNS = "prediction", "confidence", "truncated"


@dataclass
class PredictArguments(BatchArguments):
    input_file: list[str] | None = declare_flag(None, "Records in any format that training reads. They need no labels.")
    output_file: str | None = declare_flag(None, f"Its suffix selects the format: {', '.join(WRITERS)}.")
    output_prefix: str = declare_flag("", "A prefix for the new columns, if the input already has their names.")
    settle_steps: int | None = declare_flag(None, "Override the step count of the blocks.")


def create_parser() -> FlagParser:
    return create_inference_parser("predict", DESCRIPTION, PredictArguments, DATA_FLAGS)


def main(argv: list[str]) -> None:
    flags = create_parser().parse_explicit_arguments(argv)
    arguments = build_dataclass(PredictArguments, flags)
    output_file = Path(arguments.output_file or "").expanduser()
    if output_file.suffix.lower() not in WRITERS:
        raise UserError(f"Pass an --output_file that ends in one of {', '.join(WRITERS)}.")
    check_output_file("--output_file", output_file, arguments.input_file or (), overwrite=arguments.overwrite)
    adapter = SavedAdapter(flags, use_trained_precision=False)
    sources, stats = adapter.open_sources("input_file", verbatim=True), PreprocessingStats()
    new_columns = [arguments.output_prefix + name for name in NEW_COLUMNS]

    def check_columns(columns: Collection[str]) -> None:
        if existing := [name for name in new_columns if name in columns]:
            raise UserError(f"The input already has a column {existing[0]!r}. Pass --output_prefix, as in new_.")

    for source in sources:
        check_columns(source.columns)

    def iter_output_records() -> Iterator[Record]:
        predictions = predict_sources(adapter, sources, stats)
        for record, prediction in tqdm(predictions, unit=" records", leave=False, disable=not adapter.show_progress):
            check_columns(record)  # A source does not list the keys that a format converter replaces.
            confidence = None if prediction.confidence is None else round(prediction.confidence, 6)
            optional_cells = zip(new_columns[1:], (confidence, prediction.truncated or None), strict=True)
            yield record | {new_columns[0]: prediction.value} | {k: v for k, v in optional_cells if v is not None}

    write_records(iter_output_records(), output_file, new_columns, overwrite=arguments.overwrite)
    summary = f"Wrote {stats.counts['rows']:,} records to {output_file}."
    print(*format_source_notes(sources), *format_notes(stats), summary, sep="\n")
