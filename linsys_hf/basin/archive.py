"""The file format of complete and partial basin maps: an .npz archive with a versioned JSON header."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from linsys_hf._shared.errors import UserError

FORMAT_VERSION = 2


def write_archive(path: Path, kind: str, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    with open(path, "wb") as file:  # Given a path, NumPy would append ".npz".
        np.savez_compressed(file, header=json.dumps({"kind": kind, "version": FORMAT_VERSION, **header}), **arrays)


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with open(path, "rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        header = json.loads(str(arrays.pop("header")))
        stored_kind, version = header.pop("kind"), header.pop("version")
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is corrupt, or is not a {kind}.") from error
    if stored_kind != kind:
        raise UserError(f"{path} is a {stored_kind}, not a {kind}.")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}; this version reads up to {FORMAT_VERSION}. Upgrade kuramoto-hf.")
    if version == 1 and "converged" in arrays:
        arrays["diverged"] = np.zeros_like(arrays["converged"])
    return header, arrays
