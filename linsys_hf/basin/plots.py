"""Plots of basin maps. Each function draws on `ax` if it is passed, and otherwise creates a figure."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Colormap, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator, NullLocator

from linsys_hf._shared.errors import UserError
from linsys_hf.basin import fractal
from linsys_hf.basin.field import Field

_CAPPED_COLOR, _DIVERGED_COLOR = "#e4262c", "#9a9a9a"  # Neither is in viridis or magma.
_CORRECT_COLOR, _OTHER_COLOR = "#dfe7ee", "#444444"
# The colorblind-safe palette of Okabe and Ito.
_ANSWER_COLORS = ("#e69f00", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_PANEL_INCHES = 3.6
_SERIES_COLUMNS = 4


class _TrueTypeFigure(Figure):
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Embed TrueType fonts, because journals reject matplotlib's default of Type 3."""
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)


def plot_field(
    field: Field, lyapunov: np.ndarray | None = None, *, ax: Any = None, cmap: str | Colormap = "viridis"
) -> Figure:
    """Plot the settle times in `cmap`, the final answers and any Lyapunov exponents. One `ax` gets only the first."""
    count = 2 if lyapunov is None else 3
    panels = _resolve_panels(
        ax, {count, 1} if lyapunov is None else {count}, count, _PANEL_INCHES + 1, _PANEL_INCHES + 2.2
    )
    plot_settle(field, ax=panels[0], cmap=cmap)
    if len(panels) > 1:
        plot_answers(field, ax=panels[1])
    if lyapunov is not None:
        plot_lyapunov(field, lyapunov, ax=panels[2])
    return _add_caption(panels, ax, field)


def plot_settle(field: Field, *, ax: Axes | None = None, cmap: str | Colormap = "viridis") -> Figure:
    """Plot the settle times on a logarithmic scale, with the uncertainty exponent of their median split."""
    (panel,) = panels = _resolve_panels(ax, {1}, 1, _PANEL_INCHES + 1.4, _PANEL_INCHES + 2)
    _draw_settle_times([field], ["Settle time"], panels, cmap)
    if handles := _make_mask_legend([field]):
        _add_legend(panel, handles)
    return _add_caption(panels, ax, field)


def plot_answers(field: Field, *, ax: Axes | None = None, cmap: str | Colormap | None = None) -> Figure:
    """Plot the most common final answers, with the metrics of the boundaries between all answers."""
    (panel,) = panels = _resolve_panels(ax, {1}, 1, _PANEL_INCHES + 1.4, _PANEL_INCHES + 2.2)
    solution, correct = getattr(field, "solution", None), getattr(field, "correct", np.zeros_like(field.diverged))
    has_solution = solution is not None
    labels, counts = np.unique(field.answers[~correct & ~field.diverged], return_counts=True)
    most_common = np.sort(labels[np.argsort(-counts, kind="stable")][: len(_ANSWER_COLORS)])
    palette: Any = _ANSWER_COLORS
    if cmap is not None:
        scale = colormaps.get_cmap(cmap)
        palette = scale(np.arange(len(most_common)) if scale.N <= 20 else np.linspace(0.1, 0.9, len(most_common)))
    categories, colors, names = (
        np.ones(correct.shape, int),
        [_CORRECT_COLOR, _OTHER_COLOR, _DIVERGED_COLOR],
        ["correct", "other", "diverged"],
    )
    categories[correct], categories[field.diverged] = 0, 2
    if has_solution:
        names[0] = f"{_format_digits(solution)} correct"
    for label, color in zip(most_common, palette, strict=False):
        mask = field.answers == label
        categories[mask] = len(names)
        names.append(
            _format_digits(field.readouts[np.unravel_index(mask.argmax(), mask.shape)]) + " wrong" * has_solution
        )
        colors.append(color)
    _draw_image(panel, field, categories, cmap=ListedColormap(colors), norm=Normalize(-0.5, len(colors) - 0.5))
    fractions = np.bincount(categories.ravel()) / categories.size
    handles = [
        Patch(color=colors[k], label=f"{names[k]} ({_format_percent(fractions[k])})") for k in np.flatnonzero(fractions)
    ]
    _add_legend(panel, handles)
    alpha, entropy = fractal.uncertainty_exponent(field.answers), fractal.boundary_entropy(field.answers)
    heading = f"Final answer, {_format_percent(field.converged.mean())} converged"
    _set_title(panel, heading, f"α {alpha}", f"boundary entropy {entropy}")
    return _add_caption(panels, ax, field)


def plot_lyapunov(
    field: Field, exponents: np.ndarray, *, ax: Axes | None = None, cmap: str | Colormap | None = None
) -> Figure:
    """Plot the result of `lyapunov_map` or `lyapunov_field`, on the window of `field`."""
    (panel,) = panels = _resolve_panels(ax, {1}, 1, _PANEL_INCHES + 1.4, _PANEL_INCHES + 1.2)
    mixed_signs = (exponents < 0).any() and (exponents > 0).any()
    colors = {"cmap": cmap or ("RdBu_r" if mixed_signs else "magma"), "norm": CenteredNorm() if mixed_signs else None}
    image = _draw_image(panel, field, np.ma.masked_invalid(exponents), **colors)
    panel.figure.colorbar(image, ax=panel, shrink=0.8, label="per loop")
    _set_title(panel, "Finite-time Lyapunov exponent")
    return _add_caption(panels, ax, field)


def plot_series(
    fields: Sequence[Field],
    titles: Sequence[str],
    model: str | None = None,
    *,
    ax: Any = None,
    cmap: str | Colormap = "viridis",
) -> Figure:
    """Plot the settle times of several fields on one scale. If the next field is a zoom, a frame marks its window."""
    if not 0 < len(fields) == len(titles):
        raise UserError(f"Pass at least one field and one title per field; got {len(fields)} and {len(titles)}.")
    panels = _resolve_panels(ax, {len(fields)}, len(fields), _PANEL_INCHES + 0.3, _PANEL_INCHES + 1.4)
    _draw_settle_times(fields, titles, panels, cmap)
    for panel, field, next_field in zip(panels, fields, fields[1:], strict=False):
        if (half_width := next_field.settings.half_width) < field.settings.half_width:
            s, t = np.subtract(next_field.settings.center, _get_axis_offsets(field)) - half_width
            panel.add_patch(
                Rectangle((s, t), 2 * half_width, 2 * half_width, fill=False, edgecolor="white", linewidth=1.2)
            )
    if handles := _make_mask_legend(fields):
        _add_legend(panels[-1], handles)
    return _add_caption(panels, ax, fields[0], model)


def _resolve_panels(ax: Any, allowed_counts: set[int], count: int, width: float, height: float) -> list[Axes]:
    if ax is not None:
        if len(panels := list(np.ravel(ax))) not in allowed_counts:
            raise UserError(f"This figure has {count} panels, but ax contains {len(panels)}.")
        return panels
    columns, rows = min(count, _SERIES_COLUMNS), -(-count // _SERIES_COLUMNS)
    figure = _TrueTypeFigure(figsize=(width * columns, height * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _add_caption(panels: list[Axes], ax: Any, field: Field, model: str | None = None) -> Any:
    """Return the figure, with a caption unless it belongs to the caller."""
    settings, figure = field.settings, panels[0].figure
    if ax is None and isinstance(figure, Figure):
        run = f"{settings.res} × {settings.res} pixels, {settings.loops} loops, {settings.dtype}"
        run += "" if settings.seed is None else f", plane {settings.seed}"
        lines = [model or settings.model, run]
        if settings.A and settings.b:
            system = "; ".join(
                f"{_format_digits(row)}|{value}" for row, value in zip(settings.A, settings.b, strict=True)
            )
            lines = [f"Model: {lines[0]}", f"System {system} (mod {settings.modulus}). {run}"]
        wrapped = (textwrap.fill(line, int(14 * figure.get_figwidth()), max_lines=2) for line in lines)
        figure.suptitle("\n".join(wrapped), fontsize=9, parse_math=False)
    return figure


def _get_axis_offsets(field: Field) -> Sequence[float]:
    """A deep zoom is labeled relative to its center, because its coordinates differ only in their last digits."""
    return field.settings.center if field.settings.half_width < 0.01 else (0.0, 0.0)


def _draw_image(panel: Axes, field: Field, values: np.ndarray, **colors: Any) -> Any:
    settings, offsets = field.settings, _get_axis_offsets(field)
    half_width = settings.half_width * settings.res / (settings.res - 1)  # to the outer edges of the outer pixels
    s, t = np.subtract(settings.center, offsets)
    extent = (s - half_width, s + half_width, t - half_width, t + half_width)
    image = panel.imshow(values.T, origin="lower", extent=extent, interpolation="nearest", **colors)
    for axis, name, offset in zip((panel.xaxis, panel.yaxis), ("$u_1$", "$u_2$"), offsets, strict=True):
        axis.set_label_text(f"{name} {'−' if offset > 0 else '+'} {abs(offset):.12g}" if offset else name)
        axis.set_major_locator(MaxNLocator(4))
    panel.tick_params(labelsize=8)
    return image


def _draw_settle_times(fields: Sequence[Field], titles: Sequence[str], panels: list[Axes], cmap: Any) -> None:
    # The scale is over settle time + 1, because a settle time can be 0.
    times = [np.ma.masked_where(field.capped | field.diverged, field.settle + 1) for field in fields]
    visible_times = np.concatenate([masked.compressed() for masked in times])
    low, high = (
        (visible_times.min(), max(visible_times.max(), visible_times.min() + 1)) if visible_times.size else (1, 2)
    )
    colors = {"cmap": colormaps.get_cmap(cmap).with_extremes(bad=_CAPPED_COLOR), "norm": LogNorm(low, high)}
    for panel, field, title, values in zip(panels, fields, titles, times, strict=True):
        image = _draw_image(panel, field, values, **colors)
        if field.diverged.any():
            _draw_image(panel, field, np.ma.masked_equal(field.diverged, 0), cmap=ListedColormap([_DIVERGED_COLOR]))
        _set_title(panel, title, f"median split: α {field.median_split_exponent()}")
    bar = panel.figure.colorbar(image, ax=panels, shrink=0.8, label="settle time (loops)")
    ticks = np.unique(np.geomspace(low, high, 6).round().astype(int))
    bar.set_ticks(ticks.tolist(), labels=[str(tick - 1) for tick in ticks])
    bar.ax.yaxis.set_minor_locator(NullLocator())


def _make_mask_legend(fields: Sequence[Field]) -> list[Patch]:
    categories = {"capped": (_CAPPED_COLOR, "at the loop limit"), "diverged": (_DIVERGED_COLOR, "diverged")}
    fractions = {kind: np.mean([getattr(field, kind).mean() for field in fields]) for kind in categories}
    return [
        Patch(color=c, label=f"{name} ({_format_percent(fractions[k])})")
        for k, (c, name) in categories.items()
        if fractions[k]
    ]


def _set_title(panel: Axes, *lines: str) -> None:
    panel.set_title("\n".join(textwrap.fill(line, 46) for line in lines), fontsize=9, parse_math=False)


def _add_legend(panel: Axes, handles: list[Patch]) -> None:
    panel.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, frameon=False, fontsize=8)


def _format_digits(integers: Any) -> str:
    digits = [str(int(value)) for value in integers]
    text = ("" if all(len(digit) == 1 for digit in digits) else ",").join(digits)
    return text if len(text) <= 16 else f"{text[:15]}…"


def _format_percent(fraction: float) -> str:
    """Never round to 0% or 100%."""
    return "<0.1%" if 0 < fraction < 0.001 else ">99.9%" if 0.999 < fraction < 1 else f"{100 * fraction:.3g}%"
