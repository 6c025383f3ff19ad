"""Basin maps of any iterated function of tensors."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from linsys_hf._shared.errors import UserError
from linsys_hf.basin.field import Field
from linsys_hf.basin.maps import MapProblem, get_float64_device, orthonormalize_pair
from linsys_hf.basin.settings import DTYPES, Settings, hash_tensors
from linsys_hf.modeling.fixed_point import check_seed

TensorFunction = Callable[[Tensor], Tensor]


def settle_map(
    step: TensorFunction,
    readout: TensorFunction,
    origin: Tensor,
    axes: Tensor | Sequence[Any] | None = None,
    *,
    res: int = Settings.res,
    half_width: float = Settings.half_width,
    center: tuple[float, float] = (0.0, 0.0),
    loops: int = Settings.loops,
    seed: int | None = Settings.seed,
    dtype: torch.dtype | str | None = None,
    early_exit: bool = True,
    tolerance: float = 0.0,
    name: str = "an unnamed system",
    resume: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    compile: bool = False,
    distributed: bool = True,
    progress: bool = True,
) -> Field:
    """Iterate `step` from `res` × `res` initial states on a plane, and record each final readout and settle time.

    Args:
        step: Maps states, shape (batch, ...), to the next states. It must be deterministic and treat each separately.
        readout: Maps states to integers of shape (batch, k) or (batch,). It may receive states that have diverged.
        origin: One real or complex state. It determines the device and the default dtype.
        axes: Shape (2, ...). The initial state of point (s, t) is origin + s · axes[0] + t · axes[1]. The default is a
            random orthonormal pair from `seed`.
        res, half_width, center: The window of points (s, t). `res` is at most 4096.
        loops: The loop limit.
        dtype: The default is the dtype of `origin`, or float64 if float32 cannot resolve the pixels. A half precision
            other than that of `origin` uses autocast.
        early_exit: Stop a trajectory when its state repeats exactly, or has converged to a stable fixed point.
        tolerance: A state has converged when each vector along its last axis moves by no more than rounding error or
            `tolerance`. Set it for a system that converges slowly, or to zero.
        name: A short description for plots.
        resume: A directory for finished pixels, from which the same call resumes after an interruption.
        batch_size: The number of concurrent trajectories. The default depends on the device and the state's size.
        compile: Compile `step` and `readout` if there is a compiler, and on CUDA replay them as a graph.
        distributed: Split the pixels across the launcher's processes, which must all make this call.
        progress: Show a progress bar after two seconds.
    """
    window: dict[str, Any] = {"res": res, "half_width": half_width, "center": center, "loops": loops, "seed": seed}
    problem = _build_problem(
        step, readout, origin, axes, dtype, **window, early_exit=early_exit, tolerance=tolerance, model=name
    )
    return problem.compute_field(resume, batch_size, compile, distributed, progress, use_cuda_graph=compile)


def lyapunov_map(
    step: TensorFunction, origin: Tensor, axes: Any = None, *, loops: int = 16, progress: bool = True, **window: Any
) -> np.ndarray:
    """Compute finite-time Lyapunov exponents on the window that `res`, `half_width`, `center` and `seed` select.

    Each is the largest growth rate per loop of a direction within the plane. It is positive where nearby trajectories
    separate, and NaN where they diverge. `step` receives three float64 states for each pixel.
    """

    def read_constant(states: Tensor) -> Tensor:
        return states.new_zeros(len(states), dtype=torch.int8)

    problem = _build_problem(step, read_constant, origin, axes, torch.float64, loops=loops, model="", **window)
    return problem.compute_lyapunov_exponents(progress)


def _build_problem(
    step: TensorFunction,
    readout: TensorFunction,
    origin: Any,
    axes: Any,
    dtype: torch.dtype | str | None,
    seed: int | None = Settings.seed,
    **setting_fields: Any,
) -> MapProblem:
    origin = torch.as_tensor(origin).detach()
    is_inexact = origin.is_floating_point() or origin.is_complex()
    device, system_dtype = origin.device, origin.dtype.to_real() if is_inexact else torch.get_default_dtype()
    seed = seed if axes is None else None
    origin, axes = _resolve_plane(origin, axes, seed)
    origin_length = (origin.norm() / min(axis.norm() for axis in axes)).item()
    settings = Settings(seed=seed, setup=hash_tensors([origin, axes]), origin_length=origin_length, **setting_fields)
    settings = settings.resolve_dtype(dtype, system_dtype)
    compute_dtype = DTYPES[settings.dtype]
    real_dtype = system_dtype if compute_dtype == system_dtype else torch.promote_types(compute_dtype, torch.float32)
    state_dtype = real_dtype.to_complex() if axes.is_complex() else real_dtype

    def step_and_read(states: Tensor) -> tuple[Tensor, Tensor]:
        if (states := step(states)).dtype != state_dtype:  # Under autocast, a step may return half precision.
            states = states.to(state_dtype)
        answers = readout(states)
        return states, answers if answers.ndim == 2 else answers.reshape(len(states), -1)

    device = get_float64_device(device) if compute_dtype == torch.float64 else device
    problem = MapProblem(step_and_read, origin, axes, settings, device, state_dtype)
    try:
        _check_system(step, readout, problem.get_probe_states())
    except RuntimeError as error:
        if real_dtype == system_dtype:
            raise
        raise UserError(
            f"This map requires states in {real_dtype}, on which the system fails: {error}. Convert its weights too."
        ) from error
    return problem


def _resolve_plane(origin: Tensor, axes: Any, seed: int | None) -> tuple[Tensor, Tensor]:
    """Return the origin and axes in double precision on the CPU, so that the plane is the same on every device."""
    origin = origin.cpu().to(torch.promote_types(origin.dtype, torch.float64))
    if axes is None:
        generator = torch.Generator().manual_seed(check_seed(seed))
        pair = orthonormalize_pair(*torch.randn(2, *origin.shape, generator=generator, dtype=origin.dtype))
    else:
        axes = [axis.detach().cpu() if isinstance(axis, Tensor) else torch.tensor(np.asarray(axis)) for axis in axes]
        if (shapes := [tuple(axis.shape) for axis in axes]) != [origin.shape] * 2:
            raise UserError(f"axes must be two directions of the origin's shape {tuple(origin.shape)}, got {shapes}.")
        pair = torch.stack([axis.to(torch.promote_types(axis.dtype, origin.dtype)) for axis in axes])
    if not origin.isfinite().all():
        raise UserError("origin must be finite.")
    orthogonal_component = (orthonormalize_pair(*pair)[1].conj() * pair[1]).sum().real
    if not orthogonal_component > 1e-6 * pair[1].norm() or origin.numel() * (1 + pair.is_complex()) < 2:
        raise UserError("The axes span no plane. They must be finite and not parallel, in at least 2 dimensions.")
    return origin.to(pair.dtype), pair


@torch.no_grad()
def _check_system(step: TensorFunction, readout: TensorFunction, states: Tensor) -> None:
    """Run one loop, and raise if `step` or `readout` violates its contract."""
    outputs = step(states.clone())
    if not isinstance(outputs, Tensor) or (outputs.shape, outputs.dtype) != (states.shape, states.dtype):
        actual = f"{outputs.dtype} {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
        raise UserError(f"step must preserve the dtype and shape, {states.dtype} {tuple(states.shape)}; got {actual}.")
    answers = readout(outputs)
    if not isinstance(answers, Tensor) or answers.is_floating_point() or answers.is_complex():
        raise UserError("readout must return a tensor of integers, such as an argmax.")
    if answers.shape[:1] != states.shape[:1] or not answers.numel():
        raise UserError(f"readout must return (batch, k), but returned {tuple(answers.shape)} for batch={len(states)}.")
    expected = outputs[:2].clone()
    if (step(states[:2]) - expected).norm() > max(1e-2, 8 * torch.finfo(states.dtype).eps) * expected.norm():
        raise UserError(
            "step returned different results for the same state, so it is random or mixes the states of a batch. "
            "Put a model in eval mode, and sample any noise beforehand."
        )
