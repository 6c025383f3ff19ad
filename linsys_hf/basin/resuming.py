"""Saving the finished pixels of a basin map, so that an interrupted run can resume."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from linsys_hf._shared.atomic_write import write_directory_atomically
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.processes import ProcessGroup
from linsys_hf.basin.archive import read_archive, write_archive
from linsys_hf.basin.settings import Settings
from linsys_hf.modeling.fixed_point import TrajectoryResults

SAVE_INTERVAL_SECONDS = 30.0
_ARCHIVE_KIND, _FILE_PATTERN = "partial settle field", "partial-field-*.npz"


@dataclass
class PartialMapStore:
    """Keeps one file per process in `directory`, unless that is `None`. Any number of processes can resume."""

    directory: str | os.PathLike[str] | None
    processes: ProcessGroup
    settings: Settings
    probe: dict[str, np.ndarray]
    results: TrajectoryResults
    last_save_time: float = 0.0

    @contextlib.contextmanager
    def resume_and_save(self) -> Iterator[None]:
        """Load the saved pixels. Save all finished ones if the block raises, and delete the files if it succeeds."""
        if self.directory is None:
            yield
            return
        with self.processes.lock_directory(self.directory):
            for path in sorted(Path(self.directory).glob(_FILE_PATTERN)):
                self._load(path)
            self.merge_ranks()  # Machines without a shared file system load different pixels.
            self.last_save_time = time.monotonic()
            try:
                yield
            except BaseException:
                self._save()
                raise
            for path in Path(self.directory).glob(_FILE_PATTERN):
                path.unlink(missing_ok=True)

    def merge_ranks(self) -> None:
        for results in self.processes.all_gather(self.results) if self.processes.world_size > 1 else ():
            self.results.merge(results)

    def save_if_due(self) -> None:
        if time.monotonic() - self.last_save_time >= SAVE_INTERVAL_SECONDS:
            self._save()

    def _save(self) -> None:
        if self.directory is not None and self.results.loops_run.any():
            with write_directory_atomically(self.directory) as staging_directory:
                path = staging_directory / _FILE_PATTERN.replace("*", str(self.processes.rank))
                write_archive(path, _ARCHIVE_KIND, vars(self.settings), vars(self.results) | self.probe)
            self.last_save_time = time.monotonic()

    def _load(self, path: Path) -> None:
        header, arrays = read_archive(path, _ARCHIVE_KIND)
        differences = self.settings.list_differences(Settings(**header))
        for name in self.probe.keys() & arrays.keys():  # Format 1 has only the state of the first pixel.
            current, saved = self.probe[name][: len(arrays[name])], arrays.pop(name)
            if current.shape != saved.shape or not np.allclose(current, saved, 1e-4, 1e-5, equal_nan=True):
                differences = differences or ["the outputs of the step function"]
        if differences:
            raise UserError(
                f"{self.directory} contains a partial map that differs in {', '.join(differences)}. "
                f"Use that map's settings, delete {_FILE_PATTERN}, or use another directory."
            )
        results = TrajectoryResults(**arrays)
        if results.escaped.any():  # Release 0.3.0 exited at saddle points, so its early exits are then recomputed.
            results.loops_run[(results.loops_run < self.settings.loops) & ~results.diverged] = 0
        self.results.merge(results)
