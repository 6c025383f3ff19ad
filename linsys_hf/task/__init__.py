"""The task: full-rank systems A x = b over GF(p)."""

from linsys_hf.task.sampling import Instance, is_held_out, needs_elimination, peel_depths, sample_batch, sample_instance
from linsys_hf.task.systems import answer_code, answer_digits, encode, solve

__all__ = ["Instance", "answer_code", "answer_digits", "encode", "solve"]
__all__ += ["is_held_out", "needs_elimination", "peel_depths", "sample_batch", "sample_instance"]
