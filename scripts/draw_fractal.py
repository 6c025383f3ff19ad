"""Draws docs/fractal.png: the basins of Newton's method for z³ = 1, and two zooms into their boundary."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from linsys_hf import basin, plots

ROOTS = torch.exp(2j * torch.pi * torch.arange(3) / 3)


def apply_newton_step(z: torch.Tensor) -> torch.Tensor:
    return z - (z**3 - 1) / (3 * z**2)


def find_nearest_root(z: torch.Tensor) -> torch.Tensor:
    return (z[:, None] - ROOTS).abs().argmin(-1)


def main() -> None:
    window: Any = {"half_width": 1.5}
    fields, system = [], (apply_newton_step, find_nearest_root, torch.tensor(0j), (1, 1j))
    for _ in range(3):
        fields.append(basin.settle_map(*system, res=512, loops=150, **window))
        window = basin.zoom_window(fields[-1], 8)
    figure = Figure(figsize=(16, 5), layout="constrained")
    first, *others = figure.subplots(1, 4)
    plots.plot_answers(fields[0], ax=first)
    plots.plot_series(fields, ["Settle time", "×8", "×64"], ax=others, cmap="magma")
    figure.savefig(Path(__file__).parents[1] / "docs" / "fractal.png", dpi=100)


if __name__ == "__main__":
    main()
