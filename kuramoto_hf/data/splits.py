"""The validation split and subsampling. The split depends on the seed and the records' contents, not on their order."""

__lazy_modules__ = ["scipy.stats"]

import hashlib

import numpy as np
from numpy.typing import NDArray
from scipy.stats import chi2_contingency

from linsys_hf._shared.errors import UserError

Integers = NDArray[np.int64]

TARGET_GROUP_COUNT = 100


def compute_group_id(key: bytes, seed: int) -> int:
    """Hash `key` with `seed`. Sorting by the result shuffles the groups."""
    return int.from_bytes(hashlib.blake2b(key, digest_size=8, key=str(seed).encode()).digest(), signed=True)


def _select_first_per_label(order: Integers, labels: Integers) -> Integers:
    return order[np.unique(labels[order], return_index=True)[1]]


def refine_groups(groups: Integers, subgroups: Integers, size: int) -> Integers:
    """Replace each group of over a fifth of the records by its subgroups, as when all conversations open with "Hi"."""
    group_ids, counts = np.unique(groups, return_counts=True)
    return np.where(np.isin(groups, group_ids[counts > max(size, len(groups) // 5)]), subgroups, groups)


def _select_validation_groups(groups: Integers, reserved: Integers, size: int) -> tuple[Integers, Integers]:
    """Return the ids and sizes of groups, other than `reserved`, that have about `size` records in total."""
    group_ids, counts = np.unique(groups[~np.isin(groups, reserved)], return_counts=True)
    # A group larger than `size` stays in training, or it would dominate the metrics.
    small = np.flatnonzero(counts <= max(size, int(counts.min(initial=len(groups)))))
    selected = small[np.cumsum(counts[small]) - counts[small] < size]
    # If records are repeated, `size` records may contain only a few distinct inputs.
    if len(selected) < (group_count := min(len(group_ids) // 20, size, TARGET_GROUP_COUNT)) // 2:
        selected = np.flatnonzero(counts <= 2 * np.median(counts))[:group_count]
    return group_ids[selected], counts[selected]


def split_validation(groups: Integers, labels: Integers, size: int) -> tuple[Integers, Integers]:
    """Return the training indices and about `size` validation indices.

    No group is in both splits, and every label is in the training split. The validation split has at most half of
    the records, unless `size` is larger.
    """
    order = np.argsort(groups, kind="stable")[::-1]
    selected, counts = _select_validation_groups(groups, groups[_select_first_per_label(order, labels)], size)
    if counts.sum() > (limit := max(size, len(groups) // 2)):
        _, inverse, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        largest_first = order[np.argsort(-group_sizes[inverse][order], kind="stable")]
        reserved = groups[_select_first_per_label(largest_first, labels)]
        selected, counts = _select_validation_groups(groups, reserved, size)
        selected = selected[np.cumsum(counts) <= limit]
    is_validation = np.isin(groups, selected)
    return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)


def sample_indices(indices: Integers, labels: Integers, size: int | None, seed: int, *, every_label: bool) -> Integers:
    """Return a sorted random sample of at most `size` of `indices`. A prefix would be biased in a sorted file."""
    if size is None or size >= len(indices):
        return indices
    order = np.random.default_rng(seed).permutation(indices)
    required = _select_first_per_label(order, labels) if every_label else order[:0]
    if len(required) > size:
        raise UserError(f"--max_train_samples {size} is less than the number of labels, {len(required)}.")
    return np.sort(np.concatenate([required, order[~np.isin(order, required)]])[:size])


def is_sorted(labels: Integers) -> bool:
    """Return whether the label distributions of the two halves differ significantly and substantially."""
    ids = np.unique(labels, return_inverse=True)[1]
    table = [np.bincount(half, minlength=ids.max() + 1) for half in np.array_split(ids, 2)]
    test = chi2_contingency(table) if len(labels) > 1 else None
    return bool(test and test.pvalue < 1e-6 and test.statistic > 0.1 * len(labels))
