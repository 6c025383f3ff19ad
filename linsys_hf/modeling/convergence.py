"""The convergence criterion: each vector along a state's last axis has moved by no more than rounding error."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

# A state vector has converged if its displacement is at most this multiple of its norm times the dtype's epsilon.
CONVERGENCE_EPS_MULTIPLE = 32
# A reduction over fewer elements of each state is slow, so `may_have_converged` then tests only the first.
MIN_REDUCED_SIZE = 64


def has_converged(first: Tensor, penultimate: Tensor, last: Tensor, tolerance: float) -> Tensor:
    """Compare two consecutive states with `first`, because a cycle cannot return to it on two consecutive loops."""
    thresholds = compute_convergence_thresholds(first, tolerance)
    displacements = torch.maximum(compute_norms(penultimate - first), compute_norms(last - first))
    return ((displacements <= thresholds) & thresholds.isfinite()).all(1)


def is_finite(states: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_view_as_vectors(states), math.inf, dim=(1, 2)) < math.inf


@np.errstate(invalid="ignore", over="ignore")
def may_have_converged(first_states: Tensor, last_states: Tensor, tolerance: float) -> Any:
    """Test a necessary condition on the elements of each state, against an upper bound of all thresholds."""
    relative_threshold, min_threshold = _get_threshold_parameters(first_states.dtype, tolerance)
    first, last = (view_as_array(_upcast_to_float32(_view_as_vectors(state))) for state in (first_states, last_states))
    max_norm = first.max().clip(-first.min()) * first.shape[-1] ** 0.5
    bound = (relative_threshold * max_norm).clip(min_threshold)
    # The comparisons are negated, so that a NaN bound excludes nothing.
    if math.prod(first.shape[1:]) < MIN_REDUCED_SIZE:
        return ~(abs(last[:, 0, 0] - first[:, 0, 0]) > bound)
    return ~(abs(last - first) > bound).any((1, 2))


def _upcast_to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


@functools.cache
def _get_threshold_parameters(dtype: torch.dtype, tolerance: float) -> tuple[float, float]:
    """Return the relative and the minimum convergence threshold. Below the minimum, squared norms underflow."""
    # The epsilon of a half precision is so large that it would accept a state that is still moving.
    limits = torch.finfo(torch.promote_types(dtype, torch.float32))
    return CONVERGENCE_EPS_MULTIPLE * limits.eps, max(tolerance, limits.tiny**0.5)


def compute_convergence_thresholds(states: Tensor, tolerance: float) -> Tensor:
    """Return the largest displacement that counts as convergence, with shape (batch, vectors)."""
    relative_threshold, min_threshold = _get_threshold_parameters(states.dtype, tolerance)
    return (relative_threshold * compute_norms(states)).clamp(min=min_threshold)


def compute_norms(states: Tensor) -> Tensor:
    """Return the norms along the last axis, in at least float32, with shape (batch, vectors)."""
    return torch.linalg.vector_norm(_upcast_to_float32(_view_as_vectors(states)), dim=-1)


def _view_as_vectors(states: Tensor) -> Tensor:
    """Reshape to a real tensor of shape (batch, vectors, size), where a vector lies along the last axis."""
    vectors = states.reshape(states.shape[0], -1, states.shape[-1] if states.ndim > 1 else 1)
    return torch.view_as_real(vectors.resolve_conj()).flatten(2) if states.is_complex() else vectors


def view_as_array(tensor: Tensor) -> Any:
    """On a CPU, NumPy has less overhead per call than torch, and vectorizes comparisons and casts."""
    return tensor.numpy() if tensor.is_cpu else tensor
