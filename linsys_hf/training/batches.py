"""The systems, targets and loop count of each training step."""

import math
from typing import Any

import numpy as np
import torch

from linsys_hf import task
from linsys_hf.task import systems
from linsys_hf.training.recipe import Recipe

IGNORE_INDEX = -100
# At the start of a curriculum: the fraction of systems that are simplified, and of their coefficients that become 1.
_SIMPLIFIED_SYSTEM_FRACTION = 0.8
_SIMPLIFIED_COEFFICIENT_FRACTION = 0.8


class BatchDataset(torch.utils.data.Dataset):
    """Item k is the whole batch of step k, and depends only on the seed and k.

    A resumed run therefore needs no sampler state, and any number of processes or loader workers make the same updates.
    """

    def __init__(self, recipe: Recipe, seed: int, steps: int) -> None:
        self.recipe, self.seed, self.steps = recipe, seed, steps

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> dict[str, Any]:
        recipe, p = self.recipe, self.recipe.modulus
        rng = np.random.default_rng([self.seed, step])
        loops = sample_loop_count(rng, recipe.mean_loops or recipe.num_loops, recipe.loop_sigma)
        A, b, x = self.sample_systems(rng, step)
        input_ids = task.encode(A, b, p)
        labels = np.full_like(input_ids, IGNORE_INDEX)
        labels[:, -recipe.num_unknowns :] = x
        tensors = {"input_ids": input_ids, "labels": labels}
        if recipe.hint_weight:
            tensors["hints"] = compute_cramer_hints(A, x, p)
        scalars = {"loops": loops, "noise_seed": int(rng.integers(2**62))}
        return scalars | {name: torch.from_numpy(array) for name, array in tensors.items()}

    def sample_systems(self, rng: np.random.Generator, step: int) -> task.Instance:
        recipe = self.recipe
        size, n, p = recipe.batch_size, recipe.num_unknowns, recipe.modulus
        strength = 1 - step / recipe.curriculum_steps if step < recipe.curriculum_steps else 0
        if not strength and recipe.elimination_weight == 1:
            return task.sample_batch(rng, size, "train", n, p)
        parts: list[tuple[np.ndarray, ...]] = []
        while sum(len(part[0]) for part in parts) < size:
            A, _, x = task.sample_batch(rng, math.ceil(size * recipe.elimination_weight), "train", n, p)
            # With unbiased signs, a product of coefficients gives no gradient signal until every factor is learned.
            is_simplified = rng.random((len(A), 1, 1)) < _SIMPLIFIED_SYSTEM_FRACTION * strength
            A = np.where(is_simplified & (rng.random(A.shape) < _SIMPLIFIED_COEFFICIENT_FRACTION), np.minimum(A, 1), A)
            b = systems.multiply_modulo(A, x, p)
            is_accepted = task.needs_elimination(A, p) | (rng.random(len(A)) * recipe.elimination_weight < 1)
            keep = is_accepted & systems.is_invertible(A, p) & ~task.is_held_out(A, b, p)
            parts.append((A[keep], b[keep], x[keep]))
        return task.Instance(*(np.concatenate(arrays)[:size] for arrays in zip(*parts, strict=True)))


def sample_loop_count(rng: np.random.Generator, mean: float, sigma: float) -> int:
    """Sample a Poisson count, at least 1, whose rate is log-normal with the given mean."""
    return max(1, int(rng.poisson(rng.lognormal(math.log(mean) - sigma**2 / 2, sigma))))


def compute_cramer_hints(A: np.ndarray, x: np.ndarray, p: int) -> np.ndarray:
    """Return labels: the cofactor on each coefficient, det A · x[i] at the end of row i, and det A on `=`."""
    batch, n = x.shape
    identity = np.broadcast_to(np.eye(n, dtype=A.dtype), A.shape)
    determinant, inverse = systems.eliminate(np.concatenate([A, identity], -1), p)
    rows = np.full((batch, n, n + 3), IGNORE_INDEX)
    rows[..., :n] = inverse.mT * determinant[:, None, None] % p
    rows[..., -1] = x * determinant[:, None] % p
    return np.concatenate([rows.reshape(batch, -1), determinant[:, None], np.full((batch, n), IGNORE_INDEX)], axis=1)
