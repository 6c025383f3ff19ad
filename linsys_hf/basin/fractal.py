"""Entropy and fractal dimension of the boundaries in a two-dimensional array of labels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from linsys_hf._shared.errors import UserError

BOX_SIZE = 5
# With a shorter boundary, the metrics are undefined.
_MIN_BOUNDARY_PIXELS, _MIN_BOUNDARY_BOXES = 24, 4
# The power law saturates when pairs differ at this fraction of the rate of independent pixels. For two equally frequent
# labels, that is the authors' limit of 35% of pairs.
_SATURATION_RATIO = 0.7
_MIN_DISTANCE_COUNT, _MIN_R_SQUARED = 3, 0.98
_TILES_PER_SIDE = 8  # for the jackknife


class BasinEntropy(NamedTuple):
    """In nats. `boundary` is NaN if the boundary is too short; `boundary_entropy` also gives its interval."""

    basin: float
    boundary: float


class Estimate(NamedTuple):
    """A value with an approximate 95% confidence interval, or NaN and the reason why it is undefined."""

    value: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    reason: str | None = None

    def __str__(self) -> str:
        low, high = self.interval
        return f"undefined: {self.reason}" if self.reason else f"{self.value:.2f} ({low:.2f} to {high:.2f})"


class Uncertainty(NamedTuple):
    """α is 1 for a smooth boundary and falls to 0 as it fills the plane. Where it is undefined, `reason` says why."""

    alpha: float = math.nan
    r_squared: float = math.nan
    dimension: float = math.nan  # of the boundary
    shares: tuple[float, ...] = ()  # the fraction of pairs that differ, at each distance
    interval: tuple[float, float] = (math.nan, math.nan)  # an approximate 95% confidence interval of α
    reason: str | None = None

    def __str__(self) -> str:
        return str(Estimate(self.alpha, self.interval, self.reason))


def _as_labels(labels: ArrayLike) -> np.ndarray:
    field = np.asarray(labels)
    if field.ndim != 2 or not field.size:
        raise UserError(f"labels must be two-dimensional, but has shape {field.shape}.")
    if field.dtype.kind == "f" and np.isnan(field).any():
        raise UserError("labels contains NaN, which is unequal to itself and would count as a boundary.")
    return field


def compute_box_entropies(labels: ArrayLike, box: int = BOX_SIZE) -> np.ndarray:
    """Return the entropy of the labels in each complete `box` × `box` square."""
    field = _as_labels(labels)
    if not 1 <= box <= min(field.shape):
        raise UserError(f"A field of shape {field.shape} contains no box of {box} × {box} pixels.")
    squares = sliding_window_view(field, (box, box))[::box, ::box]
    ordered = np.sort(squares.reshape(-1, box * box), axis=1)
    is_run_start = np.ones(ordered.shape, bool)
    is_run_start[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    first = np.flatnonzero(is_run_start)
    fractions = np.diff(first, append=ordered.size) / box**2
    return np.bincount(first // box**2, fractions * np.log(1 / fractions)).reshape(squares.shape[:2])


def basin_entropy(labels: ArrayLike, box: int = BOX_SIZE) -> BasinEntropy:
    """Daza et al. (2016): the mean entropy of all boxes, and of those that contain more than one label."""
    return BasinEntropy(float(compute_box_entropies(labels, box).mean()), boundary_entropy(labels, box).value)


def boundary_entropy(labels: ArrayLike, box: int = BOX_SIZE) -> Estimate:
    """The mean entropy of the boxes that contain more than one label. Above ln 2, the boundary is fractal."""
    entropies = compute_box_entropies(labels, box) if min(_as_labels(labels).shape) >= box else np.zeros(0)
    mixed = entropies[entropies > 0]
    if len(mixed) < _MIN_BOUNDARY_BOXES:
        return Estimate(reason="too few boundary pixels")
    mean, margin = float(mixed.mean()), float(2 * mixed.std(ddof=1) / len(mixed) ** 0.5)
    return Estimate(mean, (mean - margin, mean + margin))


def uncertainty_exponent(
    labels: ArrayLike,
    distances: Sequence[int] = (1, 2, 3, 4, 5),
    valid: ArrayLike | None = None,
    *,
    diagonals: bool = True,
) -> Uncertainty:
    """Grebogi et al. (1983): the fraction of pairs ε apart that differ grows as ε^α, on a boundary of dimension 2 − α.

    ε takes the given `distances`. Pairs lie along the axes and the `diagonals`, and count if both pixels are `valid`.
    """
    field = _as_labels(labels)
    valid_mask = _as_mask(valid, field)
    if min(distances, default=0) < 1 or len(set(distances)) < len(distances):
        raise UserError(f"distances must be distinct positive integers, got {distances}.")
    # Both are (distances, tiles).
    pairs, differing = np.stack([_count_pairs(field, valid_mask, distance, diagonals) for distance in distances], 1)
    fractions = differing.sum(1) / pairs.sum(1).clip(1)
    undefined = Uncertainty(shares=tuple(fractions.tolist()))
    if _count_pairs(field, valid_mask, 1, False)[1].sum().round() < _MIN_BOUNDARY_PIXELS:
        return undefined._replace(reason="too few boundary pixels")
    random_fraction = 1 - np.square(np.unique(field[valid_mask], return_counts=True)[1] / valid_mask.sum()).sum()
    if (has_enough_pairs := differing.sum(1).round() >= 3).sum() < _MIN_DISTANCE_COUNT:
        return undefined._replace(reason="too few distances to fit")
    # A regular pattern can fall below the limit again at a longer distance without following a power law.
    first_saturated = min(np.array(distances)[fractions >= _SATURATION_RATIO * random_fraction], default=math.inf)
    if (is_fitted := has_enough_pairs & (np.array(distances) < first_saturated)).sum() < _MIN_DISTANCE_COUNT:
        return undefined._replace(reason="saturated")

    x = np.log(np.array(distances)[is_fitted])
    x, y, pairs, differing = x - x.mean(), np.log(fractions[is_fitted]), pairs[is_fitted], differing[is_fitted]
    alpha = float(x @ y / (x @ x))
    residual = np.square(y - y.mean() - alpha * x).sum()
    r_squared = float(1 - residual / (len(y) * y.var())) if y.var() else 0.0
    if r_squared < _MIN_R_SQUARED or alpha <= 0:
        return undefined._replace(reason="no power law fits")
    # The error has three parts: the regression residual, a leave-one-tile-out jackknife, and the pairs lost at the
    # edge of the field, which bias α upward if the boundary is far from the edge.
    leave_one_out = (differing.sum(1)[:, None] - differing).clip(1) / (pairs.sum(1)[:, None] - pairs).clip(1)
    # The triangular tile weights scale the variance by 4/9.
    jackknife = 9 / 4 * (_TILES_PER_SIDE**2 - 1) * np.var(x @ np.log(leave_one_out) / (x @ x))
    margin = 2 * math.sqrt(residual / (len(x) - 2) / (x @ x) + jackknife)
    edge = float(x @ np.log(pairs.sum(1)) / (x @ x))
    interval = (alpha + min(edge, 0) - margin, alpha + margin)
    return Uncertainty(alpha, r_squared, max(1.0, 2 - alpha), undefined.shares, interval)


def median_split_exponent(times: ArrayLike, valid: ArrayLike | None = None) -> Uncertainty:
    """α of the boundary between slow and fast pixels, fitted as in Lai et al.: along the axes, 1 to 32 pixels apart.

    α of the raw settle times is biased, because their level sets accumulate even at a smooth boundary.
    """
    field = _as_labels(times)
    counted = field[valid_mask := _as_mask(valid, field)]
    median = np.median(counted) if counted.size else 0
    slow = field >= median if (counted < median).any() else field > median
    distances = [distance for distance in (1, 2, 4, 8, 16, 32) if distance < min(field.shape) // 2]
    return uncertainty_exponent(slow, distances or [1], valid_mask, diagonals=False)


def _as_mask(valid: ArrayLike | None, field: np.ndarray) -> np.ndarray:
    valid_mask = np.ones(field.shape, bool) if valid is None else np.asarray(valid, dtype=bool)
    if valid_mask.shape != field.shape:
        raise UserError(f"valid must have the labels' shape {field.shape}, but has {valid_mask.shape}.")
    return valid_mask


def _count_pairs(field: np.ndarray, valid_mask: np.ndarray, distance: int, diagonals: bool) -> np.ndarray:
    """Count the valid pairs and the differing pairs in each tile, with shape (2, tiles)."""
    whole, early, late = slice(None), slice(None, -distance), slice(distance, None)
    offsets = [((whole, early), (whole, late)), ((early, whole), (late, whole))]
    offsets += [((early, early), (late, late)), ((early, late), (late, early))] * diagonals
    counts = np.zeros((2, _TILES_PER_SIDE, _TILES_PER_SIDE))
    for first, second in offsets:
        counted = valid_mask[first] & valid_mask[second]
        rows, columns = map(_compute_tile_weights, counted.shape, field.shape)
        counts += [rows @ pairs @ columns.T for pairs in (counted, counted & (field[first] != field[second]))]
    return counts.reshape(2, -1)


def _compute_tile_weights(pairs: int, pixels: int) -> np.ndarray:
    """Return triangular weights of shape (tiles, pairs), by each pair's midpoint. Hard tile edges would add noise."""
    position = (np.arange(pairs) + (pixels - pairs + 1) / 2) / pixels * (_TILES_PER_SIDE - 1)
    return (1 - abs(position - np.arange(_TILES_PER_SIDE)[:, None])).clip(0)


def find_roughest_window(labels: ArrayLike, fraction: float) -> tuple[float, float] | None:
    """Return the (row, column) of the boundary point whose window contains the most boundary.

    The window's side is `fraction` of the field's. The point lies between differing pixels, so a zoom always shows a
    boundary. Returns `None` if the field is uniform.
    """
    field = _as_labels(labels)
    corner, below, right, across = field[:-1, :-1], field[1:, :-1], field[:-1, 1:], field[1:, 1:]
    edges = (corner != below).astype(np.int32) + (corner != right) + (across != below) + (across != right)
    if not edges.any():
        return None
    radius = max(1, int(fraction * min(field.shape) / 2))
    # Summed-area table. The padding penalizes windows that extend past the edge.
    totals = np.pad(edges, (radius + 1, radius)).cumsum(0).cumsum(1)
    side = 2 * radius + 1
    density = totals[side:, side:] - totals[:-side, side:] - totals[side:, :-side] + totals[:-side, :-side]
    row, column = np.unravel_index(np.where(edges > 0, density, -1).argmax(), edges.shape)
    return float(row) + 0.5, float(column) + 0.5
