"""Computing a basin map: iterating a step function from every pixel of a window on a plane of initial states."""

import contextlib
import dataclasses
import os
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from linsys_hf._shared.errors import UserError
from linsys_hf._shared.hardware import has_compiler
from linsys_hf._shared.processes import ProcessGroup
from linsys_hf.basin.attractors import AttractorCache
from linsys_hf.basin.field import Field
from linsys_hf.basin.fractal import find_roughest_window
from linsys_hf.basin.lyapunov import compute_finite_time_exponent
from linsys_hf.basin.resuming import PartialMapStore
from linsys_hf.basin.settings import DTYPES, Settings
from linsys_hf.modeling.compilation import CompiledFunction
from linsys_hf.modeling.fixed_point import BatchedFixedPointSolver, StepFunction, TrajectoryResults, resolve_batch_size


def get_float64_device(device: torch.device) -> torch.device:
    """MPS has no float64, so float64 work moves to the CPU."""
    return torch.device("cpu") if device.type == "mps" else device


def orthonormalize_pair(first: Tensor, second: Tensor) -> Tensor:
    first = first / first.norm()
    second = second - (second * first.conj()).sum().real * first
    return torch.stack([first, second / second.norm()])


@dataclasses.dataclass
class MapProblem:
    """A system and a window. The initial state of point (s, t) is origin + s · axes[0] + t · axes[1]."""

    step: StepFunction
    origin: Tensor  # in float64, like the axes, so that each initial state is rounded only once
    axes: Tensor
    settings: Settings
    device: torch.device
    dtype: torch.dtype  # of the states. If `settings.dtype` is a half precision instead, autocast applies it.

    def __post_init__(self) -> None:
        self.origin, self.axes = (tensor.to(get_float64_device(self.device)) for tensor in (self.origin, self.axes))
        self._coordinates = torch.from_numpy(self.settings.coordinates).to(self.origin.device)

    def get_initial_states(self, pixels: np.ndarray) -> tuple[Tensor]:
        """`pixels` are indices in row-major order."""
        shape, indices = (-1, *[1] * self.origin.ndim), torch.from_numpy(pixels).to(self.origin.device)
        rows = indices // self.settings.res
        s = self._coordinates[0].index_select(0, rows).view(shape)
        t = self._coordinates[1].index_select(0, indices - rows * self.settings.res).view(shape)
        return ((self.origin + s * self.axes[0] + t * self.axes[1]).to(self.dtype).to(self.device),)

    def get_probe_states(self) -> Tensor:
        return self.get_initial_states(np.linspace(0, self.settings.res**2 - 1, 4, dtype=int))[0]

    @torch.no_grad()
    def _run_probe(self) -> dict[str, np.ndarray]:
        """Run four pixels for two loops. The result detects changes that the settings do not, such as a new hook."""
        states, answers = self.step(self.step(self.get_probe_states())[0])
        return {"probe": states.cpu().to(self.origin.dtype).numpy(), "probe_answers": answers.numpy(force=True)}

    def _build_solver(self, batch_size: int, compile: bool, use_cuda_graph: bool) -> BatchedFixedPointSolver:
        if compile and not has_compiler(self.device):
            warnings.warn(f"There is no compiler for {self.device}, so the loop runs uncompiled.", stacklevel=4)
            compile = False
        settings = self.settings
        # A stability test costs as much as five pixels, so a large map spends under 8% of a full run on them.
        capacity = int(np.clip(settings.res**2 // 64, 4, 64))
        attractors = AttractorCache(self.step, settings.loops, settings.tolerance, capacity, batch_size, use_cuda_graph)
        return BatchedFixedPointSolver(
            self.step,
            self.get_initial_states,
            [settings.loops],
            batch_size,
            settings.tolerance,
            settings.early_exit,
            attractors.can_exit,
            CompiledFunction(self.step) if compile else None,
            use_cuda_graph,
        )

    def compute_field(
        self,
        resume: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        compile: bool = False,
        distributed: bool = True,
        progress: bool = True,
        use_cuda_graph: bool = False,
    ) -> Field:
        settings, res, compute_dtype = self.settings, self.settings.res, DTYPES[self.settings.dtype]
        batch_size = resolve_batch_size(batch_size, self.origin.shape, self.device)
        solver = self._build_solver(batch_size, compile, use_cuda_graph)
        processes = ProcessGroup.from_launcher(self.device) if distributed else ProcessGroup()
        probe = self._run_probe()
        results = TrajectoryResults.allocate(res**2, 1, probe["probe_answers"].shape[1], probe["probe_answers"].dtype)
        store = PartialMapStore(resume, processes, settings, probe, results)
        with contextlib.ExitStack() as exit_stack:
            exit_stack.enter_context(store.resume_and_save())
            if compute_dtype != self.dtype.to_real():
                exit_stack.enter_context(torch.autocast(self.device.type, compute_dtype))
            pixels = np.arange(processes.rank, res**2, processes.world_size)
            queue = pixels[results.loops_run[pixels] == 0]
            options = {"unit": "pixel", "delay": 2, "leave": False, "disable": not progress or processes.rank > 0}
            with tqdm(total=len(pixels), initial=len(pixels) - len(queue), **options) as progress_bar:

                def on_finish(count: int) -> None:
                    progress_bar.update(count)
                    store.save_if_due()

                solver.run(results, queue, on_finish)
            store.merge_ranks()
        results.answers[results.diverged] = 0
        arrays = {name: array.reshape(res, res, *array.shape[1:]) for name, array in vars(results).items()}
        arrays |= {"readouts": arrays["answers"][:, :, 0], "settle_by_unknown": arrays["settle_times"]}
        return Field.from_arrays(settings, arrays, audit_failed=settings.early_exit and bool(results.escaped.any()))

    @torch.no_grad()
    def compute_lyapunov_exponents(self, progress: bool = True) -> np.ndarray:
        directions, res = orthonormalize_pair(*self.axes), self.settings.res
        batches = torch.arange(res**2).split(max(1, resolve_batch_size(None, self.origin.shape, self.device) // 3))
        exponents = [
            compute_finite_time_exponent(
                lambda states: self.step(states)[0],
                self.get_initial_states(pixels.numpy())[0],
                directions,
                self.settings.loops,
            )
            for pixels in tqdm(batches, unit="batch", delay=2, leave=False, disable=not progress)
        ]
        return torch.cat(exponents).view(res, res).numpy(force=True)


def zoom_window(field: Field, factor: float = 4.0) -> dict[str, Any] | None:
    """Return the `center` and `half_width` of the roughest part of `field`, magnified by `factor`.

    Returns `None` if the field is uniform, or if float64 could not resolve the new pixels.
    """
    if not factor > 1:
        raise UserError(f"factor must be greater than 1, got {factor}.")
    settings = field.settings
    pixel = find_roughest_window(field.settle, 1 / factor) or find_roughest_window(field.answers, 1 / factor)
    if pixel is None or not settings.is_resolvable(torch.float64, factor):
        return None
    axes = zip(pixel, settings.coordinates, strict=True)
    center = tuple(float(np.interp(index, range(settings.res), coordinates)) for index, coordinates in axes)
    return {"center": center, "half_width": settings.half_width / factor}
