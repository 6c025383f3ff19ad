"""`kuramoto evaluate`: compute a saved adapter's metrics on labeled records."""

# ruff: noqa: RUF009 (`declare_flag` returns a dataclass field)
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kuramoto_hf.data.writers import check_output_file, to_json_value
from kuramoto_hf.inference.arguments import DATA_FLAGS, BatchArguments, create_inference_parser
from kuramoto_hf.inference.evaluate import evaluate_adapter
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.inference.report import check_image_suffix, format_results, plot_results
from kuramoto_hf.preprocessing.scratch import create_scratch_directory
from linsys_hf._shared.atomic_write import write_file_atomically
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser, build_dataclass, declare_flag

DESCRIPTION = "Evaluate a saved adapter and its base model, with the task and the preprocessing of training."


@dataclass
class EvaluateArguments(BatchArguments):
    test_file: list[str] | None = declare_flag(None, "Labeled records, in any format that training reads.")
    output_file: str | None = declare_flag(None, "A JSON file for the metrics.")
    plot_file: str | None = declare_flag(None, "An image file for a plot of the metrics by group or by step count.")
    settle_steps: list[int] | None = declare_flag(None, "Step counts to evaluate as well, as in 4 16 64.")
    group_by: str | None = declare_flag(None, "Also report the metrics for each value of this column.")
    generate: bool = declare_flag(False, "Also generate an answer to each prompt, and compare it with the reference.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (step_count := min(self.settle_steps or [1])) < 1:
            raise UserError(f"--settle_steps must be at least 1, not {step_count}.")
        if self.plot_file and not (self.group_by or self.settle_steps):
            raise UserError("--plot_file requires --group_by or --settle_steps.")
        if self.plot_file:
            check_image_suffix("--plot_file", Path(self.plot_file))
        if self.plot_file and self.output_file and Path(self.plot_file).resolve() == Path(self.output_file).resolve():
            raise UserError("--plot_file and --output_file must be different files.")
        for flag, name in ("--output_file", self.output_file), ("--plot_file", self.plot_file):
            if name:
                check_output_file(flag, Path(name).expanduser(), self.test_file or (), overwrite=self.overwrite)


def create_parser() -> FlagParser:
    return create_inference_parser("evaluate", DESCRIPTION, EvaluateArguments, DATA_FLAGS | {"max_eval_samples"})


def main(argv: list[str]) -> dict[str, Any]:
    flags = create_parser().parse_explicit_arguments(argv)
    arguments = build_dataclass(EvaluateArguments, flags)
    adapter = SavedAdapter(flags, use_trained_precision=True)
    with create_scratch_directory() as directory:
        results = evaluate_adapter(adapter, adapter.open_sources("test_file"), directory)
    print(format_results(results))
    if arguments.output_file:
        with write_file_atomically(Path(arguments.output_file).expanduser(), overwrite=arguments.overwrite) as path:
            path.write_text(json.dumps(to_json_value(results), indent=1) + "\n")
    if arguments.plot_file:
        with write_file_atomically(Path(arguments.plot_file).expanduser(), overwrite=arguments.overwrite) as path:
            plot_results(results).savefig(path, dpi=130)
    return results
