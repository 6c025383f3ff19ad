"""Directory locks, and atomic replacement of a file or of a set of files."""

import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from linsys_hf._shared.errors import UserError

# These are created and deleted inside users' directories, so the package name keeps them apart from users' files.
_RUN_LOCK, _WRITE_LOCK = ".run-kuramoto-hf.lock", ".write-kuramoto-hf.lock"
_STAGING_DIRECTORY, _COMMITTED_DIRECTORY = ".writing-kuramoto-hf", ".written-kuramoto-hf"
_STALE_FILES_MANIFEST = ".stale.json"


@contextmanager
def _hold_lock(directory: Path, filename: str, *, blocking: bool) -> Iterator[None]:
    """Hold a file lock, which the operating system releases if the process dies."""
    if directory.is_file():
        raise UserError(f"{directory} is a file, but a directory is required.")
    existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / filename, blocking=blocking):
            try:
                yield
            finally:
                with suppress(OSError):  # Windows deletes the file on release instead.
                    (directory / filename).unlink()
    finally:
        if not existed:
            with suppress(OSError):  # Succeeds only if nothing was written.
                directory.rmdir()


@contextmanager
def lock_directory(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Reserve `directory` for one run, or raise if another run has it. In a distributed job, call it on one rank."""
    directory = Path(directory)
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(_hold_lock(directory, _RUN_LOCK, blocking=False))
        except Timeout:
            raise UserError(f"Another run is using {directory}. Wait for it, or use another directory.") from None
        with _hold_lock(directory, _WRITE_LOCK, blocking=True):
            _finish_pending_write(directory)
        yield


def list_directory(directory: Path) -> list[Path]:
    """List the entries of `directory`, if it exists, excluding locks and uncommitted writes."""
    return sorted(path for path in directory.glob("*") if path.name not in (_RUN_LOCK, _WRITE_LOCK, _STAGING_DIRECTORY))


@contextmanager
def write_file_atomically(path: str | os.PathLike[str], *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same file name, and move it to `path` if the block succeeds.

    A replaced file keeps its permissions, and a symbolic link keeps pointing to the file.

    Raises:
        FileExistsError: `overwrite` is false and `path` exists. If it was created while the block ran, both files
            are kept and the message names the new one.
    """
    destination = Path(path).resolve()
    if destination.exists() and not destination.is_file():
        raise UserError(f"{path} is not a regular file. Pass the path of the file to write.")
    if destination.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Use another path, or enable overwriting.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_DIRECTORY, dir=destination.parent) as staging_directory:
        yield (staged_path := Path(staging_directory, Path(path).name))
        try:
            destination.touch(exist_ok=overwrite)  # Exclusive creation, so a concurrent writer is detected.
        except FileExistsError:
            descriptor, fallback = tempfile.mkstemp(staged_path.suffix, f"{destination.stem}-", destination.parent)
            os.close(descriptor)
            os.replace(staged_path, fallback)
            raise FileExistsError(f"{path} was created by another process. The output is in {fallback}.") from None
        _copy_permissions(destination, staged_path)
        staged_path.replace(destination)


@contextmanager
def write_directory_atomically(
    directory: str | os.PathLike[str], managed_patterns: Iterable[str] = ()
) -> Iterator[Path]:
    """Yield an empty staging directory, and move its files into `directory` if the block succeeds.

    A replaced file keeps its permissions. If the process is killed, `directory` contains the old files, the new
    files, or a subset without weights, which the next writer completes.

    Args:
        managed_patterns: Glob patterns. Files in `directory` that match one and were not staged are deleted.
    """
    directory = Path(directory)
    with _hold_lock(directory, _WRITE_LOCK, blocking=True):
        _finish_pending_write(directory)
        staging_directory = directory / _STAGING_DIRECTORY  # On the same file system, so that moves are renames.
        staging_directory.mkdir(mode=0o700)
        try:
            yield staging_directory
            staged_names = _list_relative_files(staging_directory, ["**/*"])
            for name in staged_names:
                _copy_permissions(directory / name, staging_directory / name)
            stale_names = _list_relative_files(directory, managed_patterns) - staged_names
            manifest = [str(name) for name in stale_names if not name.parts[0].startswith(".")]
            (staging_directory / _STALE_FILES_MANIFEST).write_text(json.dumps(manifest))
            staging_directory.rename(directory / _COMMITTED_DIRECTORY)
        finally:
            _finish_pending_write(directory)


def _list_relative_files(directory: Path, patterns: Iterable[str]) -> set[Path]:
    return {path.relative_to(directory) for pattern in patterns for path in directory.glob(pattern) if path.is_file()}


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode and group of `source`, if it exists. The group's access is dropped if the group cannot be set."""
    if not source.is_file():
        return
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    if status.st_gid != destination.stat().st_gid:
        try:
            os.chown(destination, -1, status.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(destination.stat().st_mode):  # File systems with one fixed mode reject chmod.
        destination.chmod(mode)


def _finish_pending_write(directory: Path) -> None:
    """Discard an uncommitted write, and move the files of a committed one into `directory`."""
    shutil.rmtree(directory / _STAGING_DIRECTORY, ignore_errors=True)
    # Also matches `.written`, where a save that was interrupted under release 0.3.0 has its weights.
    for manifest in list(directory.glob(f".written*/{_STALE_FILES_MANIFEST}")):
        committed = manifest.parent
        # Old files are deleted before new ones arrive. Weights go first and arrive last, so no mixture can be loaded.
        new_names = sorted(_list_relative_files(committed, ["**/*"]) - {Path(manifest.name)}, key=_is_weights_file)
        stale_names = map(Path, json.loads(manifest.read_text()))
        for name in sorted([*new_names[1:], *stale_names], key=_is_weights_file, reverse=True):
            if (directory / name).parent.resolve().is_relative_to(directory.resolve()):
                (directory / name).unlink(missing_ok=True)
        for name in new_names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (committed / name).replace(directory / name)
        shutil.rmtree(committed)
    shutil.rmtree(directory / _COMMITTED_DIRECTORY, ignore_errors=True)


def _is_weights_file(name: Path) -> bool:
    return name.suffix == ".safetensors"
