"""The output of `linsys basin`: one basin map or a series, each with its metrics and its plot."""

import contextlib
import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from transformers import PreTrainedModel

from linsys_hf._shared.atomic_write import write_directory_atomically
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.processes import ProcessGroup
from linsys_hf.basin import plots
from linsys_hf.basin.field import Field
from linsys_hf.basin.linear_systems import build_problem, compute_field, lyapunov_field
from linsys_hf.basin.maps import zoom_window
from linsys_hf.basin.settings import Settings
from linsys_hf.modeling.fixed_point import check_loop_count

MAX_ZOOMS = 24
_DERIVED_SUFFIXES = (".json", ".png", ".pdf", "-lyapunov.npy")


def write_series(
    models: Mapping[str | None, PreTrainedModel],
    A: ArrayLike,
    b: ArrayLike,
    output_directory: Path,
    *,
    zoom: int = 0,
    zoom_factor: float = 4.0,
    lyapunov: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write a map and `zoom` magnifications for each of `models`, keyed by checkpoint. Existing maps are reused."""
    if not 0 <= zoom <= MAX_ZOOMS or not zoom_factor > 1:
        raise UserError(
            f"--zoom must be from 0 to {MAX_ZOOMS} and --zoom_factor above 1; got {zoom} and {zoom_factor}."
        )
    check_loop_count(lyapunov or 1, "--lyapunov")
    processes, fields, titles = ProcessGroup.from_launcher(next(iter(models.values())).device), [], []
    call_on_main = processes.call_on_main_process
    with processes.lock_directory(output_directory):
        for index, (checkpoint, model) in enumerate(models.items()):
            label = Path(checkpoint or "").name.removesuffix(".pt") if len(models) > 1 else ""
            stem, window = f"{index:03d}-{re.sub(r'[^A-Za-z0-9_-]', '_', label)}" if label else "field", options
            for depth in range(zoom + 1):
                path = output_directory / f"{stem}{f'-zoom{depth}' if depth else ''}.npz"
                settings = build_problem(model, A, b, **window).settings
                if overwrite or not (field := call_on_main(partial(_load_existing_field, path, settings))):
                    partial_directory = output_directory / f".{path.stem}-{settings.compute_digest()}"
                    field = compute_field(model, A, b, resume=partial_directory, **window)
                    call_on_main(partial(_replace_field, field, path, partial_directory))
                call_on_main(partial(_write_report, model, field, path, lyapunov))
                fields.append(field)
                titles.append(" ".join(filter(None, [label, f"×{zoom_factor**depth:g}" if zoom else ""])))
                if depth < zoom and (next_window := zoom_window(field, zoom_factor)):
                    window = options | next_window
                elif depth < zoom:
                    call_on_main(partial(print, "Stopping the zoom: the map is uniform, or too fine for float64."))
                    break
        if len(fields) > 1 and processes.rank == 0:
            name = f"checkpoints up to {fields[-1].settings.model}" if len(models) > 1 else None
            with write_directory_atomically(output_directory) as staging_directory:
                _save_figure(plots.plot_series(fields, titles, name), staging_directory / "series")
            print(f"Saved the series to {output_directory / 'series.png'}")


def _load_existing_field(path: Path, settings: Settings) -> Field | None:
    """Return the field at `path`, if any. Raise if it has other settings, or if another file would be overwritten."""
    try:
        if path.exists():
            if differences := settings.list_differences((field := Field.load(path)).settings):
                raise UserError(f"{path} contains a map that differs in {', '.join(differences)}.")
            return field
        for suffix in _DERIVED_SUFFIXES:
            if (derived_path := path.with_name(path.stem + suffix)).exists():
                raise UserError(f"{derived_path} already exists.")
    except UserError as error:
        raise UserError(f"{error} Use another --output_dir, or pass --overwrite.") from None
    return None


def _replace_field(field: Field, path: Path, partial_directory: Path) -> None:
    """Save `field`, and delete the files that were derived from an earlier field at `path`."""
    patterns = [path.stem + suffix for suffix in _DERIVED_SUFFIXES]
    if path.exists():
        zoom_stems = (f"{path.stem}-zoom[0-9]", f"{path.stem}-zoom[0-9][0-9]")
        patterns += [stem + suffix for stem in zoom_stems for suffix in (".npz", *_DERIVED_SUFFIXES)]
        patterns += ["series.png", "series.pdf"]
    with write_directory_atomically(path.parent, patterns) as staging_directory:
        field.save(staging_directory / path.name)
    with contextlib.suppress(OSError):  # It may be gone, or another process may not have emptied it yet.
        partial_directory.rmdir()


def _write_report(model: PreTrainedModel, field: Field, path: Path, lyapunov_loops: int) -> None:
    settings, exponents = vars(field.settings), None
    report = {"settings": settings, "audit_failed": field.audit_failed, **field.measures()}
    with write_directory_atomically(path.parent) as staging_directory:
        if lyapunov_loops:
            arguments = {name: settings[name] for name in ("A", "b", "res", "half_width", "center", "seed")}
            exponents = lyapunov_field(model, loops=lyapunov_loops, **arguments)
            np.save(staging_directory / f"{path.stem}-lyapunov.npy", exponents)
            summary = {"median": np.median(exponents), "max": exponents.max(), "positive": np.mean(exponents > 0)}
            report["lyapunov"] = {name: float(value) if np.isfinite(value) else None for name, value in summary.items()}
        (staging_directory / f"{path.stem}.json").write_text(json.dumps(report, indent=1) + "\n")
        _save_figure(plots.plot_field(field, exponents), staging_directory / path.stem)
    print(f"{path.with_suffix('.png')}: {field}")


def _save_figure(figure: Figure, stem: Path) -> None:
    for suffix in (".png", ".pdf"):
        figure.savefig(f"{stem}{suffix}", dpi=200)
