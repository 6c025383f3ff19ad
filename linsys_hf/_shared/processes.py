"""Communication between the processes of a job started by `accelerate launch` or `torchrun`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from linsys_hf._shared.atomic_write import lock_directory


class ProcessGroup(NamedTuple):
    """The default is a single process.

    `accelerate.PartialState` is a process-wide singleton that fixes the device of every later Trainer, so it is
    constructed only under a launcher. `accelerate.utils.gather_object` would construct it in any process.
    """

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_launcher(cls, device: torch.device) -> "ProcessGroup":
        """Connect to the launcher's other processes, if there are any."""
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.distributed.is_initialized():
            from accelerate import PartialState

            PartialState(cpu=device.type == "cpu")  # Also selects the GPU of this process.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return cls(torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_distributed else cls()

    def all_gather(self, value: Any) -> list[Any]:
        """Return the `value` of every process, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def call_on_main_process(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0, and return its result or raise its `ValueError` or `OSError` on every rank."""
        try:
            result = function() if self.rank == 0 else None
        except (ValueError, OSError) as error:
            self.all_gather(error)
            raise
        if isinstance(result := self.all_gather(result)[0], Exception):
            raise result
        return result

    @contextlib.contextmanager
    def lock_directory(self, directory: str | os.PathLike[str]) -> Iterator[None]:
        """Lock `directory` on rank 0, and raise on every rank if another run has it."""
        with contextlib.ExitStack() as exit_stack:
            self.call_on_main_process(lambda: exit_stack.enter_context(lock_directory(directory)))
            yield
