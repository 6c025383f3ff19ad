"""An arc diagram of the graph that entity coupling has found in a text."""

from typing import cast

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from torch import Tensor

from kuramoto_hf.analysis.tracing import Trace

MAX_TOKENS = 128
MIN_EDGE_WEIGHT = 0.05
MATCH_COLOR, SENTENCE_COLOR, DRIVE_COLOR = "tab:blue", "tab:orange", "tab:red"


def find_entity_edges(coupling: Tensor) -> tuple[Tensor, Tensor]:
    """Return the symmetric match and sentence weights between mentions, from the `coupling` of one sequence.

    A mention is a token that the sentence head reads or that its readout selects. The others carry no state.
    """
    matches, sentences, readout = coupling
    is_mention = torch.maximum(sentences.amax(0), readout.amax(0)) > MIN_EDGE_WEIGHT
    is_edge = is_mention & is_mention[:, None] & ~torch.eye(len(is_mention), dtype=torch.bool)
    return torch.maximum(matches, matches.T) * is_edge, torch.maximum(sentences, sentences.T) * is_edge


def _draw_arcs(axes: Axes, weights: Tensor, height: float, color: str) -> None:
    angles = np.linspace(0, np.pi, 32)
    for left, right in (weights.triu() > MIN_EDGE_WEIGHT).nonzero().tolist():
        radius, opacity = (right - left) / 2, min(1.0, 0.2 + 2 * float(weights[left, right]))
        x, y = left + radius * (1 - np.cos(angles)), height * np.sqrt(2 * radius / len(weights)) * np.sin(angles)
        axes.plot(x, y, color=color, alpha=opacity, linewidth=1.2)


def draw_entity_graph(axes: Axes, trace: Trace, tokens: list[str] | None) -> None:
    """Draw the matches above the first sequence's tokens, the sentence edges below, and the drives as dots."""
    coupling, drives = cast(Tensor, trace.coupling), cast(Tensor, trace.drive)
    matches, sentences = (weights[:MAX_TOKENS, :MAX_TOKENS] for weights in find_entity_edges(coupling[0]))
    _draw_arcs(axes, matches, 1.0, MATCH_COLOR)
    _draw_arcs(axes, sentences, -1.0, SENTENCE_COLOR)
    drive = drives[0, :MAX_TOKENS] * (matches.amax(1) + sentences.amax(1) > 0)
    axes.scatter(
        range(len(drive)), torch.zeros_like(drive), 80 * drive / drive.max().clamp_min(1e-9), DRIVE_COLOR, zorder=3
    )
    if tokens and len(tokens) == drives.shape[1]:
        labels = [repr(token)[1:-1] for token in tokens[:MAX_TOKENS]]
        axes.set_xticks(range(len(labels)), labels, parse_math=False, rotation=90, fontsize=min(9, 700 / len(labels)))
    axes.set(title=f"Entity graph, after {trace.layer}", yticks=[], xlim=(-1, len(drive)))
    handles = [
        Line2D([], [], color=MATCH_COLOR, label="same entity"),
        Line2D([], [], color=SENTENCE_COLOR, label="same sentence"),
        Line2D([], [], color=DRIVE_COLOR, marker="o", linestyle="", label="drive"),
    ]
    axes.legend(handles=handles, fontsize="small", loc="upper right")
