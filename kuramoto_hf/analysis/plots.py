"""The figure that `kuramoto inspect` draws."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from kuramoto_hf.analysis.entity_plots import draw_entity_graph
from kuramoto_hf.analysis.tracing import Trace

MAX_TOKENS, MAX_LABELED_LAYERS, SNAPSHOT_COUNT = 64, 8, 4


def _label_tokens(axis: Any, tokens: list[str] | None, count: int, **style: Any) -> None:
    if tokens and len(tokens) == count:
        # Without parse_math, a token with two dollar signs would be typeset as a formula.
        labels = [repr(token)[1:-1] for token in tokens[:MAX_TOKENS]]
        axis.set_ticks(range(len(labels)), labels, parse_math=False, **style)


def _add_colorbar(figure: SubFigure, image: Any, axes: Any, chance: list[float]) -> None:
    bar = figure.colorbar(image, ax=axes, pad=0.01, label="red: chance")
    for level in chance:
        bar.ax.axhline(level, color="red")


def _draw_convergence(figure: SubFigure, traces: list[Trace], losses: dict[int, float], default_steps: int) -> None:
    axes: list[Axes] = list(figure.subplots(1, 3 if losses else 2))
    for each, color in zip(traces, colormaps["viridis"](np.linspace(0, 0.9, len(traces))), strict=True):
        steps = range(1, len(each.movement) + 1)
        movement, energy = (values.flatten(1).mean(1).numpy() for values in (each.movement, each.energy))
        axes[0].semilogy(steps, movement.clip(1e-8), ".-", color=color, label=each.layer)
        axes[1].plot(steps, energy, ".-", color=color)
    axes[0].set(title="Convergence", xlabel="step", ylabel="maximum displacement, mean over tokens")
    axes[0].legend(handles=axes[0].lines[:: max(1, len(traces) - 1)], fontsize="small")
    axes[1].set(title="Energy", xlabel="step")
    for panel in axes[:2]:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    if losses:
        axes[2].semilogx(list(losses), list(losses.values()), marker="o", color="black")
        axes[2].set(title="Loss", xlabel="steps (dotted: default)")
        axes[2].set_xticks(list(losses), map(str, losses))
        axes[2].minorticks_off()
        axes[2].ticklabel_format(axis="y", useOffset=False)
    for panel in axes:
        panel.axvline(default_steps, color="grey", linestyle=":")


def _draw_synchrony_within_tokens(figure: SubFigure, traces: list[Trace], tokens: list[str] | None, step: int) -> None:
    axes = figure.add_subplot(title="Synchrony within each token")
    rows = [each.synchrony[min(step, len(each.synchrony)) - 1].flatten()[:MAX_TOKENS] for each in traces]
    grid = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.nan)
    image = axes.imshow(grid.numpy(), aspect="auto", vmin=0, vmax=1)
    labeled = range(0, len(traces), -(-len(traces) // MAX_LABELED_LAYERS))
    axes.set_yticks(labeled, [traces[index].layer for index in labeled])
    if len({each.change.numel() for each in traces}) == 1:
        _label_tokens(axes.xaxis, tokens, traces[0].change.numel(), rotation=90, fontsize="small")
    # The root mean square norm of the mean of H independent unit vectors.
    _add_colorbar(figure, image, axes, [traces[0].states.shape[-2] ** -0.5])


def _draw_synchrony_between_tokens(figure: SubFigure, trace: Trace, tokens: list[str] | None) -> None:
    steps = np.unique(np.geomspace(1, len(trace.states), SNAPSHOT_COUNT).round().astype(int))
    panels = figure.subplots(1, len(steps), sharey=True, squeeze=False)[0]
    for axes, step in zip(panels, steps, strict=True):
        pairs = trace.token_synchrony(step - 1)[0].numpy()
        image = axes.imshow(pairs[:MAX_TOKENS, :MAX_TOKENS], cmap="PuOr_r", vmin=-1, vmax=1)
        axes.set_title(f"after step {step}", fontsize="medium")
        size = min(8, 170 / min(len(pairs), MAX_TOKENS))
        _label_tokens(axes.xaxis, tokens, len(pairs), rotation=90, fontsize=size)
        _label_tokens(axes.yaxis, tokens, len(pairs), fontsize=size)
    figure.suptitle(f"Synchrony between tokens, after {trace.layer}")
    # Two standard deviations of the mean cosine between independent states.
    spread = 2 * trace.states.shape[-2:].numel() ** -0.5
    _add_colorbar(figure, image, panels, [-spread, spread])


def draw_inspection(
    traces: list[Trace], tokens: list[str] | None, losses: dict[int, float], default_steps: int, path: Path
) -> None:
    """Plot the convergence, the loss by step count and the synchrony of one example."""
    entity_traces = [each for each in traces if each.drive is not None]
    figure = Figure(figsize=(12, 10.5 if entity_traces else 7), layout="constrained")
    grid = figure.add_gridspec(3 if entity_traces else 2, 1)
    if entity_traces:
        draw_entity_graph(figure.add_subfigure(grid[2]).add_subplot(), entity_traces[0], tokens)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_convergence(top, traces, losses, default_steps)
    if coupled := [each for each in traces if each.coupling is not None]:
        _draw_synchrony_between_tokens(bottom, coupled[0], tokens)
    else:
        _draw_synchrony_within_tokens(bottom, traces, tokens, default_steps)
    figure.savefig(path, dpi=110)
