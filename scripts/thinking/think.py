"""Train a coupled block and LoRA on shallow problems, and plot their accuracy on deeper ones.

Other flags go to `kuramoto finetune`, for both methods.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from baseline import run_lora
from curves import Counts, count_correct_answers, format_counts, plot_accuracy
from examples import EXAMPLES, Splits, get_data_file, list_tests

from kuramoto_hf import settle_steps
from kuramoto_hf.cli import finetune
from kuramoto_hf.comparison.baselines import count_block_parameters
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.preprocessing.sources import open_data

# LoRA trains for longer than the block, and gets more generated examples, so that it does not just memorize them.
MAX_GENERATED_EXAMPLES = 100_000


def write_splits(splits: Splits, directory: Path) -> None:
    for name, records in splits.items():
        Path(get_data_file(directory, name)).write_text("".join(json.dumps(record) + "\n" for record in records))


def run_blocks(flags: list[str], splits: Splits, directory: Path, step_counts: list[int]) -> dict[str, Any]:
    metrics = finetune.main([*flags, "--output_dir", str(directory), "--overwrite_output_dir"])
    adapter = SavedAdapter({"model_name_or_path": str(directory)}, use_trained_precision=False)
    arguments = {name: replace(adapter.data_arguments, train_file=[get_data_file(directory, name)]) for name in splits}
    task = adapter.create_task(open_data(arguments["validation"], 0, None)[0][0], labelled=False)
    model = adapter.load_model(task)
    tests: dict[str, dict[int, Counts]] = {name: {} for name in list_tests(splits)}
    for index, (name, by_steps) in enumerate(tests.items()):
        for steps in step_counts[-2:] if index else step_counts:
            with settle_steps(model, steps):
                by_steps[steps] = count_correct_answers(task, model, arguments[name], splits[name])
            print(f"{name}, {steps:3} steps: {format_counts(by_steps[steps])}", flush=True)
    return {"parameters": count_block_parameters(model), "seconds": metrics["train_runtime"], "tests": tests}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("example", nargs="?", choices=EXAMPLES, default="chains")
    parser.add_argument("--output_dir", type=Path, default=Path("kuramoto-thinking"))
    parser.add_argument("--data_dir", type=Path, help="The directory with StepGame's files.")
    parser.add_argument("--model_name_or_path")
    parser.add_argument("--max_steps", type=int)
    parser.add_argument(
        "--step_counts", type=int, nargs="*", default=[4, 8, 16, 64, 256], help="Empty skips the block."
    )
    parser.add_argument("--lora_rates", type=float, nargs="*", default=[], help="The learning rates to try LoRA at.")
    parser.add_argument("--lora_max_steps", type=int, help="The updates of LoRA, if it needs more than the block.")
    parser.add_argument("--lora_batch_size", type=int)
    parser.add_argument("--lora_max_shift", type=int, default=0, help="Shift LoRA's positions by up to this many.")
    args, other_flags = parser.parse_known_args()
    example, directory, start_time = EXAMPLES[args.example], args.output_dir / args.example, time.perf_counter()
    model_name, max_steps = args.model_name_or_path or example.model, args.max_steps or example.max_steps

    args.output_dir.mkdir(parents=True, exist_ok=True)
    flags = ["--couple_tokens", "--model_name_or_path", model_name, "--max_steps", str(max_steps)]
    flags += ["--train_file", get_data_file(directory, "train"), *example.column_flags.split()]
    flags += ["--validation_file", get_data_file(directory, "validation")]
    flags += ["--per_device_train_batch_size", str(example.batch_size), "--train_sampling_strategy", "group_by_length"]
    flags += other_flags

    results: dict[str, Any] = {"model": model_name, "lora": []}
    if args.step_counts:
        write_splits(splits := example.build_splits(max_steps * example.batch_size, args.data_dir), directory)
        results["blocks"] = {"steps": max_steps} | run_blocks(flags, splits, directory, args.step_counts)
    if args.lora_rates:
        steps, batch_size = args.lora_max_steps or max_steps, args.lora_batch_size or example.batch_size
        count = max(max_steps * example.batch_size, min(steps * batch_size, MAX_GENERATED_EXAMPLES))
        write_splits(splits := example.build_splits(count, args.data_dir), directory)
        flags += ["--max_steps", str(steps), "--per_device_train_batch_size", str(batch_size)]
        results["lora"] = [run_lora(flags, splits, directory, rate, args.lora_max_shift) for rate in args.lora_rates]
    directory.with_suffix(".json").write_text(json.dumps(results) + "\n")
    if args.step_counts:
        plot_accuracy(example, results, directory.with_suffix(".png"))
    print(f"Wrote the results to {args.output_dir}, after {(time.perf_counter() - start_time) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
