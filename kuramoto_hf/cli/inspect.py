"""`kuramoto inspect`: where the blocks are, how much they change, how they converge, and what more steps do."""

# ruff: noqa: RUF009 (`declare_flag` returns a dataclass field)
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tabulate import tabulate

from kuramoto_hf.analysis.basins import compute_block_basin
from kuramoto_hf.analysis.plots import draw_inspection
from kuramoto_hf.analysis.tracing import Trace, disable_coupling, record_block_calls, trace
from kuramoto_hf.inference.arguments import create_inference_parser
from kuramoto_hf.inference.inspection import InspectionInputs, load_text_inputs, load_validation_inputs
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.inference.report import check_image_suffix
from kuramoto_hf.modeling.schedule import settle_steps
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.preprocessing.scratch import create_scratch_directory
from kuramoto_hf.runtime.arguments import DEFAULT_OUTPUT_DIRECTORY
from kuramoto_hf.training.checkpointing import RECORD_NAME, RunRecord
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser, build_dataclass, declare_flag
from linsys_hf.basin.plots import plot_field

DESCRIPTION = "Show what an adapter's blocks do, by default on the validation data of the run that trained it."
DEFAULT_FIGURE = Path("kuramoto-inspection.png")
DEFAULT_STEP_COUNTS = 1, 2, 4, 8, 16, 64
MIN_TRACED_STEPS, DEFAULT_BASIN_STEPS = 12, 64
DATA_FLAGS = {item.name for item in fields(DataArguments)} - {"dry_run"}


@dataclass
class InspectArguments:
    _argument_group_name = "inspection"

    text: str | None = declare_flag(None, "Inspect this text instead of validation data.")
    settle_steps: list[int] | None = declare_flag(None, "The step counts for the loss, or the basin map's maximum.")
    figure: str | None = declare_flag(None, f"The image file to write; by default {DEFAULT_FIGURE}, unless it exists.")
    basin: bool = declare_flag(False, "Draw a basin map of the first block instead.")
    res: int = declare_flag(64, "The resolution of the basin map, in pixels along each side.")

    def __post_init__(self) -> None:
        if (step_count := min(self.settle_steps or [1])) < 1:
            raise UserError(f"--settle_steps must be at least 1, not {step_count}.")
        if self.figure is None and DEFAULT_FIGURE.exists():
            raise UserError(
                f"{DEFAULT_FIGURE} exists. Pass --figure with another path, or with that one to replace it."
            )
        check_image_suffix("--figure", self.figure_path)
        if not self.figure_path.parent.is_dir():
            raise UserError(f"--figure {self.figure} is not in an existing directory.")

    @property
    def figure_path(self) -> Path:
        return Path(self.figure or DEFAULT_FIGURE).expanduser()


def create_parser() -> FlagParser:
    return create_inference_parser("inspect", DESCRIPTION, InspectArguments, DATA_FLAGS)


def _get_data_flags(flags: dict[str, Any]) -> dict[str, Any] | None:
    """Return the data flags of the run that trained the adapter, under the explicit ones; None to use a text."""
    explicit = {name: value for name, value in flags.items() if name in DATA_FLAGS}
    if "text" in flags and explicit:
        raise UserError(f"--{min(explicit)} is not supported with --text.")
    directory = Path(flags.get("model_name_or_path", DEFAULT_OUTPUT_DIRECTORY)).expanduser()
    if "text" in flags or explicit.keys() & {"train_file", "dataset_name"} or not (directory / RECORD_NAME).is_file():
        return explicit or None
    # The saved tokenizer already has the chat template.
    names = DATA_FLAGS - {"chat_template", "chat_template_kwargs"}
    return {name: value for name, value in RunRecord.load(directory).flags.items() if name in names} | explicit


def _format_traces(traces: list[Trace], step_count: int) -> str:
    last = step_count - 1
    rows = [
        (each.layer, float(each.change.mean()), float(each.synchrony[last].mean()), float(each.movement[last].max()))
        for each in traces
    ]
    return tabulate(
        rows, ["layer", "change", "synchrony", "last movement"], "plain", floatfmt=["", ".1%", ".3f", ".1e"]
    )


def _print_losses(inputs: InspectionInputs, default_steps: int, step_counts: list[int] | None) -> dict[int, float]:
    losses: dict[int, float] = {}
    if inputs.compute_loss is None:
        return losses
    print(f"\nLoss on {inputs.loss_description}\nsteps  loss")
    for step_count in sorted({default_steps, *(step_counts or (*DEFAULT_STEP_COUNTS, default_steps + 1))}):
        with settle_steps(inputs.model, step_count):
            losses[step_count] = inputs.compute_loss()
        print(f"{step_count:5}  {losses[step_count]:.5f}{'  (default)' * (step_count == default_steps)}", flush=True)
    with disable_coupling(inputs.model):
        print(f"With the coupling disabled: {inputs.compute_loss():.5f}")
    return losses


def _inspect_blocks(inputs: InspectionInputs, arguments: InspectArguments) -> None:
    config = inputs.model.active_peft_config
    step_count = config.settings["steps"]
    traces = trace(inputs.model, inputs.inputs, steps=max(MIN_TRACED_STEPS, step_count))
    settings = ", ".join(f"{name}={value}" for name, value in config.settings.items() if value is not None)
    print(f"\nBlocks in {config.base_model_name_or_path}: {settings}\n\n{_format_traces(traces, step_count)}")
    losses = _print_losses(inputs, step_count, arguments.settle_steps)
    draw_inspection(traces, inputs.tokens, losses, step_count, arguments.figure_path)


def _inspect_basin(inputs: InspectionInputs, arguments: InspectArguments) -> None:
    first_call = record_block_calls(inputs.model, inputs.inputs)[0]
    field = compute_block_basin(first_call, arguments.res, max(arguments.settle_steps or [DEFAULT_BASIN_STEPS]))
    plot_field(field).savefig(arguments.figure_path)
    print(field)


def main(argv: list[str]) -> None:
    flags = create_parser().parse_explicit_arguments(argv)
    arguments, data_flags = build_dataclass(InspectArguments, flags), _get_data_flags(flags)
    if "res" in flags and not arguments.basin:
        raise UserError("--res requires --basin.")
    adapter = SavedAdapter({"dtype": "float32"} | flags | (data_flags or {}), use_trained_precision=False)
    with create_scratch_directory() as directory, adapter.compute.autocast():
        uses_text = data_flags is None
        inputs = load_text_inputs(adapter, arguments.text) if uses_text else load_validation_inputs(adapter, directory)
        (_inspect_basin if arguments.basin else _inspect_blocks)(inputs, arguments)
    print(f"\nWrote {arguments.figure_path}")
