"""A temporary directory for preprocessed data, which is a copy of the user's records and must not outlive the run."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import datasets
from filelock import FileLock

from linsys_hf._shared.atomic_write import lock_directory

PREFIX = ".kuramoto-run-"


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a directory that is removed on exit. Those that killed runs have left are removed first."""
    # In the cache of `datasets`, because the system's temporary directory may be in memory.
    cache = Path(datasets.config.HF_DATASETS_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with FileLock(cache / "kuramoto.lock"):  # Otherwise a directory could be removed before its run locks it.
            for other in cache.glob(f"{PREFIX}*"):
                with suppress(ValueError, OSError), lock_directory(other):
                    shutil.rmtree(other)
            directory = tempfile.TemporaryDirectory(dir=cache, prefix=PREFIX, ignore_cleanup_errors=True)
            stack.enter_context(directory)
            stack.enter_context(lock_directory(directory.name))
        yield Path(directory.name)
