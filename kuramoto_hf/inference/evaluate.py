"""Evaluating a saved adapter, its base model, and the adapter at other step counts, overall and by group."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
from peft import PeftModel
from tqdm.auto import tqdm

from kuramoto_hf.data.records import PreprocessingStats
from kuramoto_hf.data.source import Source
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.inference.predict import predict_records, run_examples
from kuramoto_hf.inference.text_metrics import compute_text_metrics
from kuramoto_hf.modeling.schedule import settle_steps
from kuramoto_hf.preprocessing.pipeline import DatasetSplits, prepare_evaluation
from kuramoto_hf.preprocessing.reading import RecordReader
from kuramoto_hf.preprocessing.summary import format_data_summary, set_progress_bars
from kuramoto_hf.tasks.base import Task, iter_examples
from linsys_hf._shared.errors import UserError

MAX_GROUP_COUNT = 1000

GroupMetrics = dict[str | None, dict[str, float]]
"""The metrics of all examples under the key None, and those of each group under its value."""


def parse_numbers(values: Iterable[str]) -> list[float] | None:
    """Return `values` as numbers if all of them are finite numbers."""
    try:
        numbers = [float(value) for value in values]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def index_groups(examples: datasets.Dataset) -> dict[str, list[int]]:
    """Return the indices of each group's examples. Numeric groups are sorted by value, and the empty one is last."""
    indices = defaultdict(list)
    for index, group in enumerate(examples["group"][:]):
        if group is not None:
            indices[group].append(index)
    if len(indices) > MAX_GROUP_COUNT:
        raise UserError(f"The --group_by column has {len(indices):,} values, but the limit is {MAX_GROUP_COUNT:,}.")
    groups = sorted(filter(None, indices), key=float if parse_numbers(filter(None, indices)) else str)
    return {group: indices[group] for group in groups + [""] * ("" in indices)}


def evaluate_examples(
    task: Task, model: PeftModel, examples: datasets.Dataset, batch_size: int = 8, *, show_progress: bool = False
) -> GroupMetrics:
    """Compute the loss and the task's metrics in one pass over the `examples` of `prepare_evaluation`."""
    groups = index_groups(examples)
    progress = tqdm(iter_examples(examples), "Evaluating", len(examples), leave=False, disable=not show_progress)
    results = list(run_examples(task, model.eval(), progress, batch_size))

    def compute_metrics(indices: list[int] | None) -> dict[str, float]:
        selected = results if indices is None else [results[index] for index in indices]
        target_count = sum(result.target_count for result in selected)
        loss = math.fsum(result.loss for result in selected) / target_count if target_count else math.nan
        subset = examples if indices is None else examples.select(indices, keep_in_memory=True)
        return {"loss": loss, **task.compute_metrics(loss, [result.output for result in selected], subset)}

    return {None: compute_metrics(None)} | {group: compute_metrics(indices) for group, indices in groups.items()}


def _evaluate_generation(
    adapter: SavedAdapter, task: Task, model: PeftModel, sources: list[Source], splits: DatasetSplits, batch_size: int
) -> GroupMetrics:
    """Generate an answer for each record of `splits`, and compare it with the reference."""
    stats, group_by = PreprocessingStats(), adapter.flags.get("group_by")
    records = (
        (input_record, record)
        for source in sources
        for input_record, record in RecordReader(task, adapter.data_arguments, source, stats, group_by)
        if record
        and record["reference"] is not None
        and (splits.locations is None or record["location"] in splits.locations)
    )
    predictions = predict_records(task, model, records, batch_size, stats)
    total = splits.counts["eval"]["rows"]
    pairs = defaultdict(list)
    for _, record, prediction in tqdm(predictions, "Generating", total, leave=False, disable=not adapter.show_progress):
        for group in {None, record.get("group")}:
            pairs[group].append((prediction.value or "", record["reference"]))
    if count := stats.counts["generation_truncated"]:
        print(f"Note: {count:,} generated answer(s) reached the token limit in this pass; raise --max_new_tokens.")
    return {group: compute_text_metrics(group_pairs) for group, group_pairs in pairs.items()}


def _check_arguments(task: Task, flags: dict[str, Any]) -> None:
    has_completions = not task.has_head and task.target is not None
    if flags.get("generate") and not has_completions:
        raise UserError(f"--generate requires completions or chats, but the task is {task.name} on {task.columns}.")
    if flags.get("max_new_tokens") and not (flags.get("generate") or task.name == "seq2seq"):
        raise UserError("--max_new_tokens requires --generate.")
    if flags.get("group_by") and task.target is None:
        raise UserError("--group_by is not supported with plain text, because an example spans several records.")


def evaluate_adapter(adapter: SavedAdapter, sources: list[Source], scratch_directory: Path) -> dict[str, Any]:
    """Return the keys of all_results.json, and the same for each step count and each group.

    The metrics of a step count are in `results["settle_steps"][count]`. `results["groups"][value]` has the same
    structure as `results`.
    """
    flags, specification = adapter.flags, adapter.specification
    task = adapter.create_task(sources[0], labelled=True)
    _check_arguments(task, flags)
    with set_progress_bars(adapter.show_progress):
        splits = prepare_evaluation(
            task,
            sources,
            adapter.data_arguments,
            scratch_directory,
            seed=specification.data_seed,
            group_by=flags.get("group_by"),
        )
    print(format_data_summary(task, sources, splits), flush=True)
    examples, batch_size = splits.validation, flags.get("batch_size", specification.eval_batch_size)
    groups = index_groups(examples)
    generation_tasks = [adapter.create_task(sources[0], labelled=False)] if flags.get("generate") else []

    def evaluate_model(model: PeftModel) -> GroupMetrics:
        with adapter.compute.autocast():
            metrics = evaluate_examples(task, model, examples, batch_size, show_progress=adapter.show_progress)
            for generation_task in generation_tasks:
                generated = _evaluate_generation(adapter, generation_task, model, sources, splits, batch_size)
                # A seq2seq task has its own exact_match, which is kept.
                metrics = {group: values | generated.get(group, {}) | values for group, values in metrics.items()}
        return metrics

    model = adapter.load_model(task, *generation_tasks)
    trained, by_step_count = evaluate_model(model), {}
    for step_count in dict.fromkeys(flags.get("settle_steps", ())):
        with settle_steps(model, step_count):
            by_step_count[str(step_count)] = evaluate_model(model)
    if task.has_head:
        bits = next((bits for bits in (4, 8) if getattr(model, f"is_loaded_in_{bits}bit", False)), None)
        del model
        gc.collect()  # Two models may not fit in memory.
        untrained_model = adapter.load_untrained_model(task, bits)
        base = {} if untrained_model is None else evaluate_model(untrained_model)
    else:
        with model.disable_adapter():
            base = evaluate_model(model)

    def collect_results(group: str | None, example_count: int) -> dict[str, Any]:
        def add_prefix(metrics: GroupMetrics, prefix: str = "eval_") -> dict[str, float]:
            return {prefix + name: value for name, value in metrics.get(group, {}).items()}

        results = add_prefix(trained) | add_prefix(base, "base_eval_") | {"eval_samples": example_count}
        by_steps = {step_count: add_prefix(metrics) for step_count, metrics in by_step_count.items()}
        return results | ({"settle_steps": by_steps} if by_steps else {})

    results = collect_results(None, len(examples))
    results |= {f"eval_{name}": count for name, count in splits.counts["eval"].items()}
    if flags.get("group_by"):
        results["group_by"] = flags["group_by"]
        results["groups"] = {group: collect_results(group, len(indices)) for group, indices in groups.items()}
    return results
