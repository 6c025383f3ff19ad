"""Tensor checksums that still match after either tensor has been cast to another floating-point dtype."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

_HALF_DTYPES = ("bfloat16", "float16")
_FLOAT_DTYPES = ("float32", *_HALF_DTYPES)
# Elements per chunk, chosen to fit in a CPU cache.
_CHECKSUM_CHUNK_SIZE = 1 << 20
_BFLOAT16_EPS, _FLOAT16_MIN_SUBNORMAL = 2**-7, 1e-7


def is_readable(tensor: Tensor) -> bool:
    """Return whether `tensor` contains its own values: it is not offloaded, sharded or quantized."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and type(tensor.data) is Tensor
    return is_plain and not tensor.is_meta and tensor.layout == torch.strided and tensor.numel() > 0


def is_float(tensor: Tensor) -> bool:
    return get_dtype_name(tensor) in _FLOAT_DTYPES


def get_dtype_name(tensor: Tensor) -> str:
    """float64 is compared as float32."""
    return "float32" if tensor.dtype == torch.float64 else str(tensor.dtype).removeprefix("torch.")


def format_shape(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape)) or "1"


def _iter_chunks(tensor: Tensor) -> Iterator[Tensor]:
    return (chunk.contiguous() for chunk in tensor.detach().reshape(-1).split(_CHECKSUM_CHUNK_SIZE))


def compute_digest(tensor: Tensor, dtype: str) -> str:
    """Return the CRC-32 of all elements in row-major order, cast to `dtype`."""
    checksum = 0
    for chunk in _iter_chunks(tensor):
        checksum = zlib.crc32(chunk.to(getattr(torch, dtype)).cpu().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _compute_signs_and_norm(half_tensor: Tensor) -> tuple[str, float]:
    checksum, squared_norm = 0, 0.0
    for chunk in _iter_chunks(half_tensor):
        checksum = zlib.crc32(np.packbits(chunk.cpu().view(torch.int16).numpy() < 0).data, checksum)
        squared_norm += float((values := chunk.float()) @ values)
    return f"{checksum:08x}", math.sqrt(squared_norm) if math.isfinite(squared_norm) else 0.0


@dataclass
class Fingerprint:
    """Identifies one tensor. `digests` has a checksum for its own dtype and for each narrower one."""

    shape: str
    dtype: str | None = None
    digests: dict[str, str] = field(default_factory=dict)
    # Neither bfloat16 nor float16 can represent the other's values. Only the signs and the norm survive both casts.
    signs: str | None = None
    norm: float | None = None
    samples: list[float] | None = None
    """Evenly spaced elements, which is all that format 1 stored."""

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Fingerprint | None":
        if not is_readable(tensor):
            return None
        dtype = get_dtype_name(tensor)
        digests = {name: compute_digest(tensor, name) for name in (_FLOAT_DTYPES if dtype == "float32" else [dtype])}
        signs, norm = _compute_signs_and_norm(tensor) if dtype in _HALF_DTYPES else (None, None)
        return cls(format_shape(tensor), dtype, digests, signs, norm)

    def matches(self, tensor: Tensor) -> bool:
        """Return False only if the tensors are known to differ. A quantized tensor cannot be compared."""
        dtype = get_dtype_name(tensor)
        is_comparable = dtype == self.dtype or (is_float(tensor) and self.dtype in (*_FLOAT_DTYPES, None))
        if not (is_readable(tensor) and is_comparable):
            return True
        if format_shape(tensor) != self.shape:
            return False
        if self.dtype is None:
            expected, elements = self.samples or [], tensor.detach().reshape(-1)
            actual = [float(elements[index * (len(elements) - 1) // 3]) for index in range(len(expected))]
            return not any(abs(a - b) > _BFLOAT16_EPS * abs(a) + 1e-6 for a, b in zip(expected, actual, strict=True))
        if dtype in self.digests or dtype == "float32":
            narrower_dtype = dtype if dtype in self.digests else self.dtype
            return compute_digest(tensor, narrower_dtype) == self.digests[narrower_dtype]
        signs, norm = _compute_signs_and_norm(tensor)
        underflow = _FLOAT16_MIN_SUBNORMAL * math.sqrt(tensor.numel())
        return signs == self.signs and math.isclose(norm, self.norm or 0.0, rel_tol=_BFLOAT16_EPS, abs_tol=underflow)
