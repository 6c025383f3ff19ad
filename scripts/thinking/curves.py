"""Measuring and plotting accuracy by the number of hops."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from examples import Example, Records
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kuramoto_hf.data.records import PreprocessingStats
from kuramoto_hf.inference.predict import DEFAULT_BATCH_SIZE, predict_records
from kuramoto_hf.preprocessing.reading import RecordReader
from kuramoto_hf.preprocessing.sources import open_data
from kuramoto_hf.tasks.base import Task

MIN_PLOTTED_ANSWERS = 15

Counts = dict[str, list[int]]
"""The numbers of correct answers and of all answers, for each number of hops."""


def count_correct_answers(task: Task, model: Any, data_arguments: Any, records: Records) -> Counts:
    """Predict the file of `data_arguments`, which contains `records`."""
    stats, (sources, _) = PreprocessingStats(), open_data(data_arguments, 0, None)
    reader = RecordReader(task, data_arguments, sources[0], stats)
    counts: dict[int, list[int]] = defaultdict(lambda: [0, 0])
    predictions = predict_records(task, model.eval(), reader, DEFAULT_BATCH_SIZE, stats)
    for record, (*_, prediction) in zip(records, predictions, strict=True):
        if "tags" in record:
            answers = [
                each for each in zip(record["hops"], record["tags"], prediction.value, strict=True) if each[0] >= 0
            ]
        else:
            answers = [(record["hops"], record.get("label") or record["completion"], prediction.value.strip())]
        for hops, expected, actual in answers:
            counts[hops][0] += actual == expected
            counts[hops][1] += 1
    return {str(hops): counts[hops] for hops in sorted(counts)}


def compute_accuracy(counts: Counts) -> float:
    return sum(correct for correct, _ in counts.values()) / sum(total for _, total in counts.values())


def format_counts(counts: Counts) -> str:
    by_hops = " ".join(f"{hops}:{correct / total:.0%}" for hops, (correct, total) in counts.items())
    return f"{compute_accuracy(counts):6.1%}   by hops {by_hops}"


def plot_accuracy(example: Example, results: dict[str, Any], path: Path) -> None:
    """Plot the first test for each step count, and for the LoRA run with the best validation accuracy."""
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="hops to the answer", ylabel="accuracy, %", ylim=(0, 103))
    axes.set_title(f"{example.title}, with a frozen {Path(results['model']).name}", fontsize="medium")
    axes.axvspan(0.5, example.max_training_hops + 0.5, color="0.93")
    axes.text((example.max_training_hops + 1) / 2, 3, "depths in training", ha="center", color="0.4")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    def plot_curve(counts: Counts, **style: Any) -> None:
        points = [
            (int(hops), 100 * correct / total)
            for hops, (correct, total) in counts.items()
            if total >= MIN_PLOTTED_ANSWERS and int(hops) > 0
        ]
        axes.plot(*zip(*points, strict=True), marker=".", **style)

    test, by_steps = next(iter(results["blocks"]["tests"].items()))
    if results["lora"]:
        best = max(results["lora"], key=lambda run: compute_accuracy(run["validation"]))
        plot_curve(best["tests"][test], color="tab:red", linestyle="--", label="LoRA")
    for index, (steps, counts) in enumerate(by_steps.items()):
        plot_curve(counts, color=colormaps["viridis_r"]((index + 1) / len(by_steps)), label=f"{steps} steps")
    figure.legend(loc="outside right center", frameon=False, reverse=True)
    figure.savefig(path, dpi=130)
