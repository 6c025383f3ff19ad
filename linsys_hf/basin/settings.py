"""The parameters that determine a basin map: its window, loop limit and dtype, and the identity of the system."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.fixed_point import check_loop_count, check_seed

MAX_RESOLUTION = 4096
DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "bfloat16", "float16")}
# The minimum distance between adjacent pixels, in rounding errors. Closer pixels would show only the arithmetic.
_MIN_PIXEL_SPACING_EPS = 256


@dataclasses.dataclass(kw_only=True)
class Settings:
    """Pixel (i, j) of the `res` × `res` window is at (coordinates[0][i], coordinates[1][j]). The fields are stored."""

    A: list[list[int]] | None = None  # A, b and modulus are set only for a `LinearSystemField`
    b: list[int] | None = None
    modulus: int | None = None
    res: int = 128
    half_width: float = 2.0
    center: Sequence[float] = (0.0, 0.0)
    loops: int = 320
    seed: int | None = 29  # of the plane; None if the axes were passed explicitly
    dtype: str = "float64"
    early_exit: bool = True
    model: str  # a short description of the system
    weights: str | None = None  # a hash of the weights
    setup: str | None = None  # a hash of the model's config, or of the origin and axes
    tolerance: float = 0.0
    origin_length: float = 1.0  # the norm of the origin divided by the norm of an axis

    def __post_init__(self) -> None:
        if not isinstance(self.res, int | np.integer) or not 2 <= self.res <= MAX_RESOLUTION:
            raise UserError(f"res must be an integer from 2 to the limit of {MAX_RESOLUTION}, got {self.res!r}.")
        if not 0 < self.half_width < math.inf:
            raise UserError(f"half_width must be positive and finite, got {self.half_width}.")
        if len(self.center) != 2 or not np.isfinite(self.center).all():
            raise UserError(f"center must be two finite numbers, got {self.center}.")
        if not self.is_resolvable(torch.float64):
            raise UserError(f"With half_width={self.half_width:g}, even float64 cannot resolve adjacent pixels.")
        if not 0 <= self.tolerance < math.inf:
            raise UserError(f"tolerance must be finite and non-negative, got {self.tolerance}.")
        check_loop_count(self.loops)
        check_seed(self.seed or 0)
        # NumPy scalars are not JSON serializable.
        self.res, self.loops, self.seed = int(self.res), int(self.loops), None if self.seed is None else int(self.seed)
        self.half_width, self.center = float(self.half_width), [float(value) for value in self.center]
        self.early_exit, self.tolerance = bool(self.early_exit), float(self.tolerance)

    @property
    def coordinates(self) -> np.ndarray:
        return np.add.outer(self.center, np.linspace(-self.half_width, self.half_width, self.res))

    def is_resolvable(self, dtype: torch.dtype, zoom: float = 1.0) -> bool:
        spacing = 2 * self.half_width / (self.res - 1) / zoom
        magnitude = math.hypot(self.origin_length, *self.center)
        return spacing >= _MIN_PIXEL_SPACING_EPS * torch.finfo(dtype).eps * magnitude

    def resolve_dtype(self, requested_dtype: torch.dtype | str | None, system_dtype: torch.dtype) -> "Settings":
        """Return a copy with `dtype` set. The default is `system_dtype`, or float64 if float32 is too coarse."""
        needs_float64 = not self.is_resolvable(torch.float32)
        name = str(requested_dtype or (torch.float64 if needs_float64 else system_dtype)).removeprefix("torch.")
        if name not in DTYPES:
            raise UserError(f"dtype must be one of {', '.join(DTYPES)}, got {name}.")
        if needs_float64 and name != "float64":
            raise UserError(f"With half_width={self.half_width:g}, {name} cannot resolve adjacent pixels. Use float64.")
        return dataclasses.replace(self, dtype=name)

    def list_differences(self, stored: "Settings") -> list[str]:
        """List the fields that differ from `stored`, except `model`, which can change with the model's path."""
        ignored = ("model",) if stored.setup else ("model", "setup")  # Format 1 has no setup.
        return [name for name, value in vars(self).items() if name not in ignored and getattr(stored, name) != value]

    def compute_digest(self) -> str:
        """Hash the fields that every format has. The digest names the directory of a partial map."""
        names = ("A", "b", "modulus", "res", "half_width", "center", "loops", "seed", "dtype", "early_exit", "weights")
        text = json.dumps({name: vars(self)[name] for name in names})
        return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def hash_tensors(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
