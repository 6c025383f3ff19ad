"""The table and the plot of a comparison."""

__lazy_modules__ = ["matplotlib.figure"]

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

METHODS = {
    "kuramoto": "Kuramoto",
    "lora": "LoRA",
    "mlp": "MLP adapter",
    "one_step": "Kuramoto, one step",
    "no_coupling": "Kuramoto, no coupling",
    "head_only": "Head only",
}
OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW"}


@dataclass
class Trial:
    """One training run. The field names are stored in comparison.json."""

    method: str
    optimizer: str
    learning_rate: float
    seed: int
    weights: int
    """The number of trainable parameters."""
    curve: list[tuple[float, float]]
    """The training seconds, without evaluations, and the validation loss at each evaluation."""
    metrics: dict[str, float]
    """The final metrics; infinite if the run diverged."""
    tuning_loss: float = math.inf
    """The loss on the tuning half of the validation examples. `curve` and `metrics` use the other half."""


def select_best_trials(trials: list[Trial]) -> dict[str, list[Trial]]:
    """Return each method's trials with the optimizer and the learning rate that had the lowest tuning loss."""
    selected = {}
    for method in dict.fromkeys(trial.method for trial in trials):
        candidates = [trial for trial in trials if trial.method == method]
        best = min(candidates, key=lambda trial: (trial.tuning_loss, trial.learning_rate))
        settings = best.optimizer, best.learning_rate
        selected[method] = [trial for trial in candidates if (trial.optimizer, trial.learning_rate) == settings]
    return selected


def _count_diverged(trials: list[Trial]) -> int:
    return sum(not math.isfinite(trial.metrics["loss"]) for trial in trials)


def _compute_mean_curve(trials: list[Trial]) -> np.ndarray:
    return np.mean([trial.curve for trial in trials], axis=0)


def _format_range(values: list[float]) -> str:
    return f"{fmean(values):.4f}" + (f" ({min(values):.4f} to {max(values):.4f})" if len(values) > 1 else "")


def _format_row(trials: list[Trial], target_loss: float | None) -> list[str]:
    first = trials[0]
    row = [METHODS[first.method], f"{first.weights:,}", OPTIMIZERS[first.optimizer], f"{first.learning_rate:.3g}"]
    if diverged_count := _count_diverged(trials):
        return [*row, f"diverged in {diverged_count} of {len(trials)}"]
    curve = _compute_mean_curve(trials)
    row += [_format_range([trial.metrics[name] for trial in trials]) for name in first.metrics]
    row.append(f"{curve[-1, 0]:.1f}")
    if target_loss is not None:
        row.append(next((f"{seconds:.1f}" for seconds, loss in curve if loss <= target_loss), "not reached"))
    return row


def _format_search_note(trials: list[Trial], best: Trial) -> str:
    rates = sorted(
        {each.learning_rate for each in trials if (each.method, each.optimizer) == (best.method, best.optimizer)}
    )
    note = f"- {METHODS[best.method]} tried {', '.join(f'{rate:.3g}' for rate in rates)}."
    is_at_edge = best.learning_rate in (rates[0], rates[-1])
    return note + " The best rate is at the edge of this range, so more --trials may improve it." * is_at_edge


def format_comparison(trials: list[Trial], initial_metrics: dict[str, float]) -> str:
    """Return a Markdown table, padded so that it is also readable in a terminal."""
    selected = select_best_trials(trials)
    has_target = "lora" in selected and not _count_diverged(selected["lora"])
    target_loss = _compute_mean_curve(selected["lora"])[-1, 1] if has_target else None
    headers = ["method", "parameters", "optimizer", "learning rate", *initial_metrics, "seconds"]
    headers += ["seconds to LoRA's loss"] * has_target
    rows = [["untrained", "", "", "", *(f"{value:.4f}" for value in initial_metrics.values())]]
    rows += [_format_row(best, target_loss) for best in selected.values()]
    table = tabulate([row + [""] * (len(headers) - len(row)) for row in rows], headers, "github", disable_numparse=True)
    return "\n".join([table, "", *(_format_search_note(trials, best[0]) for best in selected.values())])


def plot_comparison(trials: list[Trial]) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds of training", ylabel="validation loss")
    for method, best in select_best_trials(trials).items():
        if not _count_diverged(best):
            seconds, losses = _compute_mean_curve(best)[:, 0], np.array([trial.curve for trial in best])[..., 1]
            (line,) = axes.plot(seconds, losses.mean(0), marker="o", label=METHODS[method])
            axes.fill_between(seconds, losses.min(0), losses.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
            axes.legend()
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    return figure
