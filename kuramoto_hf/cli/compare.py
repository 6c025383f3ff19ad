"""`kuramoto compare`: train blocks and LoRA on one model and dataset, in the same loop and with the same tuning."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import torch

from kuramoto_hf.comparison.report import format_comparison, plot_comparison
from kuramoto_hf.comparison.sweep import CompareArguments, HyperparameterSweep
from kuramoto_hf.data.writers import to_json_value
from kuramoto_hf.training.arguments import build_arguments, check_unsupported_arguments, create_training_parser
from kuramoto_hf.training.job import open_job
from linsys_hf._shared.atomic_write import lock_directory, write_directory_atomically
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser, build_dataclass

DESCRIPTION = "Train blocks and LoRA on the same data. It takes the flags of `kuramoto finetune`, and saves no weights."
DEFAULT_OUTPUT_DIRECTORY = "kuramoto-comparison"
OUTPUT_FILES = TRIALS_NAME, TABLE_NAME, PLOT_NAME = "comparison.json", "comparison.md", "comparison.png"
# The only values of these flags that a comparison supports.
FIXED_FLAGS = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "load_best_model_at_end": False,
    "push_to_hub": False,
    "resume_from_checkpoint": None,
}


def create_parser() -> FlagParser:
    parser = create_training_parser("kuramoto compare", DESCRIPTION, [CompareArguments])
    parser.set_defaults(output_dir=DEFAULT_OUTPUT_DIRECTORY)
    return parser


def _save_comparison(sweep: HyperparameterSweep, output_directory: Path) -> None:
    training = sweep.job.arguments.training
    is_cuda = training.device.type == "cuda"
    device_name = torch.cuda.get_device_name() if is_cuda else torch.cpu.get_capabilities()["cpu_name"]
    record = {
        "version": 2,
        "flags": sweep.job.arguments.explicit,
        "hardware": f"{training.world_size} x {device_name}, {torch.get_num_threads()} threads",
        "before": sweep.initial_metrics,
        "trials": [asdict(trial) for trial in sweep.trials],
    }
    with write_directory_atomically(output_directory) as staging:
        # JSON has no infinity, so the metrics of a diverged trial become null.
        (staging / TRIALS_NAME).write_text(json.dumps(to_json_value(record), indent=1) + "\n")
        (staging / TABLE_NAME).write_text(format_comparison(sweep.trials, sweep.initial_metrics) + "\n", "utf-8")
        plot_comparison(sweep.trials).savefig(staging / PLOT_NAME, dpi=130)


def main(argv: list[str]) -> None:
    flags = {"output_dir": DEFAULT_OUTPUT_DIRECTORY} | create_parser().parse_explicit_arguments(argv)
    check_unsupported_arguments(flags)
    for name, value in FIXED_FLAGS.items():
        if flags.get(name, value) != value:
            raise UserError(f"--{name} is not supported: a comparison saves no weights, and evaluates at --points.")
    options = build_dataclass(CompareArguments, flags)
    arguments = build_arguments({"save_strategy": "no", "logging_steps": 0.25} | flags)
    directory, should_save = Path(arguments.training.output_dir), arguments.training.should_save
    if any((directory / name).exists() for name in OUTPUT_FILES) and not arguments.run.overwrite_output_dir:
        raise UserError(f"--output_dir {directory} contains a comparison. Use another, or pass --overwrite_output_dir.")

    with lock_directory(directory) if should_save else nullcontext(), open_job(arguments) as job:
        if job.loader.adapter_config:
            raise UserError(f"{job.loader.name} is a trained adapter. Compare on its base, {job.loader.base_name}.")
        sweep = HyperparameterSweep(job, options)
        for method in dict.fromkeys(options.methods or ("kuramoto", "lora")):
            sweep.run_method(method)
            if should_save:  # After each method, so that an interrupted comparison keeps its finished trials.
                _save_comparison(sweep, directory)
        table = format_comparison(sweep.trials, sweep.initial_metrics)
        job.print_on_main_process(f"\n{table}\n\nThe plot of loss against time is in {directory / PLOT_NAME}")
