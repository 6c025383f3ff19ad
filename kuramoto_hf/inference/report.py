"""The tables and the plot of `evaluate_adapter`'s results."""

__lazy_modules__ = ["matplotlib", "matplotlib.backend_bases", "matplotlib.figure"]

import math
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from tabulate import tabulate

from kuramoto_hf.inference.evaluate import parse_numbers
from kuramoto_hf.preprocessing.summary import escape_control_characters
from linsys_hf._shared.errors import UserError

MAX_LABEL_LENGTH, MAX_TICK_COUNT = 40, 30

Results = dict[str, Any]


def _list_metric_names(results: Results) -> list[str]:
    """Counts are integers, and metrics are floats."""
    return [key.removeprefix("eval_") for key in results if key.startswith("eval_") and type(results[key]) is float]


def _get_series(results: Results, metric: str) -> dict[str, float]:
    """Return `metric` for the base model if it was evaluated, for the adapter, and for each step count."""
    series = {"base": results.get(f"base_eval_{metric}", math.nan)} if "base_eval_loss" in results else {}
    series["adapter"] = results.get(f"eval_{metric}", math.nan)
    for step_count, metrics in results.get("settle_steps", {}).items():
        series[f"{step_count} steps"] = metrics.get(f"eval_{metric}", math.nan)
    return series


def _format_label(value: str) -> str:
    return escape_control_characters(" ".join(value.split()))[:MAX_LABEL_LENGTH] or "(empty)"


def format_table(rows: list[list[Any]], headers: list[str]) -> str:
    """The first column is text, even where it looks like a number."""
    return tabulate(rows, headers, "plain", floatfmt=".4f", numalign="right", disable_numparse=[0])


def format_results(results: Results) -> str:
    """Return a table of each metric by group, if there are groups, and then the table of all examples."""
    metrics, names, tables = _list_metric_names(results), list(_get_series(results, "loss")), []
    for metric in metrics if "groups" in results else ():
        rows = [
            [_format_label(value), group["eval_samples"], *_get_series(group, metric).values()]
            for value, group in results["groups"].items()
        ]
        column = _format_label(results["group_by"])
        tables.append(f"{metric} by {column}\n{format_table(rows, [column, 'examples', *names])}")
    tables.append(format_table([[metric, *_get_series(results, metric).values()] for metric in metrics], ["", *names]))
    return "\n\n".join(tables)


def check_image_suffix(flag: str, path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"{flag} {path} must end in an image suffix such as .png, .pdf or .svg.")


def _plot_by_group(axes: Any, results: Results, metric: str) -> None:
    groups = results["groups"]
    numbers = parse_numbers(groups)
    positions, step_counts = numbers or range(len(groups)), sorted(results.get("settle_steps", ()), key=int)
    styles: dict[str, dict[str, Any]] = {"base": {"color": "0.6"}, "adapter": {"color": "tab:red"}}
    for index, step_count in enumerate(step_counts, 1):
        styles[f"{step_count} steps"] = {"color": colormaps["viridis_r"](index / len(step_counts))}
    for name in _get_series(results, metric):
        values = [_get_series(group, metric)[name] for group in groups.values()]
        line_style = "" if numbers is None else "--" if name in ("base", "adapter") else "-"
        axes.plot(positions, values, marker="o", markersize=4, linestyle=line_style, label=name, **styles[name])
    if len(groups) <= MAX_TICK_COUNT or not numbers:
        axes.set_xticks(positions, map(_format_label, groups), rotation=0 if numbers else 90, parse_math=False)
    axes.set_xlabel(_format_label(results["group_by"]), parse_math=False)


def _plot_by_step_count(axes: Any, results: Results, metric: str) -> None:
    series, step_counts = _get_series(results, metric), sorted(map(int, results["settle_steps"]))
    axes.plot(step_counts, [series[f"{count} steps"] for count in step_counts], marker="o", label="adapter")
    if "base" in series:
        axes.axhline(series["base"], color="0.6", linestyle="--", label="base")
    axes.set(xscale="log", xlabel="steps", xticks=step_counts, xticklabels=step_counts)
    axes.minorticks_off()


def plot_results(results: Results) -> Figure:
    """Plot a panel for each metric: against the group with a line for each step count, or against the step count."""
    loss, *metrics = _list_metric_names(results)
    figure = Figure(figsize=(4 * len(metrics) + 5.2, 3.6), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics) + 1, squeeze=False)[0], [*metrics, loss], strict=True):
        (_plot_by_group if "groups" in results else _plot_by_step_count)(axes, results, metric)
        axes.set_ylabel(metric)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
