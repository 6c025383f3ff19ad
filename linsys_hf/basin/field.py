"""A computed basin map: its arrays, its settings and its metrics."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from linsys_hf._shared.atomic_write import write_file_atomically
from linsys_hf._shared.errors import UserError
from linsys_hf.basin import fractal
from linsys_hf.basin.archive import read_archive, write_archive
from linsys_hf.basin.settings import Settings

_ARCHIVE_KIND = "settle field"
_ARRAY_FIELDS = ("readouts", "settle_by_unknown", "converged", "loops_run", "diverged")


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """The result of each trajectory. Arrays are (res, res), and pixel (i, j) is i steps along u1 and j along u2."""

    settings: Settings
    readouts: np.ndarray  # (res, res, k): the final readout, or zeros where the state diverged
    settle_by_unknown: np.ndarray  # (res, res, k): the settle time of each entry of the readout
    converged: np.ndarray  # the state converged; false for a cycle, even if its readout is constant
    loops_run: np.ndarray
    diverged: np.ndarray  # the state became infinite or NaN; the settle time counts the loops before that
    audit_failed: bool = False  # some readout changed after its state had converged, as at a saddle point

    mask_names: ClassVar[tuple[str, ...]] = ("converged", "capped", "diverged")

    @classmethod
    def matches_settings(cls, settings: Settings) -> bool:
        """A subclass for one kind of system returns true for that kind, and `from_arrays` then constructs it."""
        return False

    @classmethod
    def from_arrays(cls, settings: Settings, arrays: dict[str, np.ndarray], audit_failed: bool) -> "Field":
        for subclass in cls.__subclasses__():
            if subclass.matches_settings(settings):
                return subclass.from_arrays(settings, arrays, audit_failed)
        return cls(settings, **{name: arrays[name] for name in _ARRAY_FIELDS}, audit_failed=audit_failed)

    @functools.cached_property
    def answers(self) -> np.ndarray:
        """One integer label for each final readout. Diverged trajectories have the lowest label, usually -1."""
        labels = self._label_readouts()
        return np.where(self.diverged, min(0, int(labels.min())) - 1, labels.astype(np.int64))

    def _label_readouts(self) -> np.ndarray:
        """Return the readout itself if it is one integer, and otherwise its lexicographic rank in this field."""
        labels, *columns = np.moveaxis(self.readouts, -1, 0)
        for column in columns:
            labels = _compute_ranks(_compute_ranks(labels) * column.size + _compute_ranks(column))
        return labels

    @property
    def settle(self) -> np.ndarray:
        """The number of loops before the readout took its final value: 0 if it was final after one loop."""
        return functools.reduce(np.maximum, np.moveaxis(self.settle_by_unknown, -1, 0)).astype(np.int64)

    @property
    def capped(self) -> np.ndarray:
        """Whether the readout changed in the last loop."""
        return (self.settle == self.settings.loops - 1) & ~self.diverged

    def __str__(self) -> str:
        settle = self.settle
        fractions = ", ".join(f"{getattr(self, name).mean():.2%} {name}" for name in self.mask_names)
        return f"{fractions}; settle times {settle.min()} to {settle.max()}, median {np.median(settle):g}"

    def median_split_exponent(self) -> fractal.Uncertainty:
        """Apply `fractal.median_split_exponent` to the pixels that are neither capped nor diverged."""
        return fractal.median_split_exponent(self.settle, ~self.capped & ~self.diverged)

    def measures(self) -> dict[str, Any]:
        """Return JSON-serializable metrics. An undefined metric is `None`, and `undefined` gives the reason."""
        settle = self.settle
        return {name: float(getattr(self, name).mean()) for name in self.mask_names} | {
            "settle_min": int(settle.min()),
            "settle_median": float(np.median(settle)),
            "settle_max": int(settle.max()),
            "mean_loops_run": float(self.loops_run.mean()),
            "settle": _summarize_boundary(fractal.uncertainty_exponent(settle), settle),
            "settle_above_median": _summarize_boundary(self.median_split_exponent()),
            "answers": _summarize_boundary(fractal.uncertainty_exponent(self.answers), self.answers),
        }

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one .npz file, which `numpy.load` can also read."""
        arrays = {name: getattr(self, name) for name in (*_ARRAY_FIELDS, "answers", "settle", *self.mask_names)}
        header = {"settings": dataclasses.asdict(self.settings), "audit_failed": self.audit_failed}
        with write_file_atomically(path, overwrite=overwrite) as staged_path:
            write_archive(staged_path, _ARCHIVE_KIND, header, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Field":
        header, arrays = read_archive(Path(path), _ARCHIVE_KIND)
        try:
            return Field.from_arrays(Settings(**header["settings"]), arrays, header["audit_failed"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is an incomplete {_ARCHIVE_KIND}: {error}.") from error


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _summarize_boundary(fit: fractal.Uncertainty, labels: np.ndarray | None = None) -> dict[str, Any]:
    metrics: dict[str, Any] = {"uncertainty_exponent": fit.alpha, "uncertainty_exponent_interval": list(fit.interval)}
    metrics |= {"r_squared": fit.r_squared, "boundary_dimension": fit.dimension}
    reasons = {"uncertainty_exponent": fit.reason}
    if labels is not None:
        entropy = fractal.boundary_entropy(labels)
        metrics["basin_entropy"] = fractal.basin_entropy(labels).basin if len(labels) >= fractal.BOX_SIZE else np.nan
        metrics |= {"boundary_basin_entropy": entropy.value, "boundary_basin_entropy_interval": list(entropy.interval)}
        reasons["boundary_basin_entropy"] = entropy.reason
    metrics = {name: None if np.isnan(value).any() else value for name, value in metrics.items()}
    return metrics | {"undefined": {name: reason for name, reason in reasons.items() if reason}}
