"""Basin maps of the looped transformer on one linear system, over the authors' plane of initial states."""

import copy
import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from linsys_hf import task
from linsys_hf._shared.cuda_graphs import has_hooks
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.processes import ProcessGroup
from linsys_hf.basin.field import Field
from linsys_hf.basin.maps import MapProblem, get_float64_device, orthonormalize_pair
from linsys_hf.basin.settings import DTYPES, Settings, hash_tensors
from linsys_hf.modeling.checkpoints import PUBLISHED_REPO
from linsys_hf.modeling.compilation import should_compile
from linsys_hf.modeling.pretrained import LoopedTransformer
from linsys_hf.modeling.solving import make_step_function, pad_slot_states, parse_and_validate_system, use_eval_mode


class LinearSystemField(Field):
    """The basin map of A x = b. `answers` contains answer codes, and `correct` compares them with `solution`."""

    mask_names = ("correct", *Field.mask_names)

    @classmethod
    def matches_settings(cls, settings: Settings) -> bool:
        return settings.A is not None

    @classmethod
    def from_arrays(cls, settings: Any, arrays: dict[str, np.ndarray], audit_failed: bool) -> Field:
        if "readouts" not in arrays:  # Format 1 stores only the answer codes.
            arrays = arrays | {"readouts": task.answer_digits(arrays["answers"], len(settings.b), settings.modulus)}
        return super().from_arrays(settings, arrays, audit_failed)

    def _label_readouts(self) -> np.ndarray:
        return task.answer_code(self.readouts, self.settings.modulus)  # type: ignore[arg-type]

    @property
    def solution(self) -> np.ndarray:
        return task.solve(self.settings.A, self.settings.b, self.settings.modulus)  # type: ignore[arg-type]

    @property
    def correct(self) -> np.ndarray:
        return (self.readouts == self.solution).all(-1) & ~self.diverged


def load(path: str | os.PathLike[str] | None = None, device: str | torch.device = "cpu", **options: Any) -> Any:
    """Call `LoopedTransformer.from_pretrained`, by default for the published model, and move the model to `device`."""
    devices = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if str(device) not in (*devices, "cpu:0"):
        raise UserError(f"Device {str(device)!r} is not available. Use one of {', '.join(devices)}.")
    if torch.device(device).type == "cuda":
        ProcessGroup.from_launcher(torch.device(device))
    return LoopedTransformer.from_pretrained(PUBLISHED_REPO if path is None else path, **options).to(device)


def settle_field(
    model: PreTrainedModel,
    A: ArrayLike | str,
    b: ArrayLike | None = None,
    res: int = 128,
    half_width: float = 2.0,
    loops: int = 320,
    seed: int = 29,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the final answer codes and the settle times, both of shape (res, res). See `compute_field`."""
    field = compute_field(model, A, b, res=res, half_width=half_width, loops=loops, seed=seed, **options)
    return field.answers, field.settle


def compute_field(model: PreTrainedModel, A: ArrayLike | str, b: ArrayLike | None = None, **options: Any) -> Any:
    """Return the `Field` of a `LoopedTransformer`, with its adapters and hooks, for one system that `solve` accepts.

    The options are those of `settle_map`, except `origin` and `axes`: the plane is the authors' for `seed`, in units
    of the expected norm of an initial state. On CUDA, the loop of a large map is compiled by default.
    """
    names = options.keys() & {"resume", "batch_size", "distributed", "progress"}
    run_options, compile = {name: options.pop(name) for name in names}, options.pop("compile", None)
    with use_eval_mode(model):
        problem = build_problem(model, A, b, **options)
        if compile is None:
            element_count = problem.origin.numel() * problem.settings.res**2
            compile = should_compile(problem.device, element_count, problem.settings.loops)
        return problem.compute_field(compile=compile, use_cuda_graph=not has_hooks(model), **run_options)


def lyapunov_field(
    model: PreTrainedModel,
    A: ArrayLike | str,
    b: ArrayLike | None = None,
    *,
    loops: int = 16,
    progress: bool = True,
    **window: Any,
) -> np.ndarray:
    """Compute `lyapunov_map` on the pixels of `compute_field` that `res`, `half_width`, `center` and `seed` select."""
    with use_eval_mode(model):
        problem = build_problem(model, A, b, loops=loops, dtype=torch.float64, **window)
        return problem.compute_lyapunov_exponents(progress)


def build_problem(
    model: PreTrainedModel,
    A: ArrayLike | str,
    b: ArrayLike | None,
    dtype: torch.dtype | str | None = None,
    **window: Any,
) -> MapProblem:
    """Validate the arguments without running a loop. If `dtype` requires a cast, the model is copied."""
    config, p = model.config, model.config.modulus
    matrix, rhs, exact = parse_and_validate_system(config, A, b)
    if rhs.ndim != 1:
        raise UserError(f"A basin map takes one system, but A has shape {matrix.shape}.")
    if not config.init_std:
        raise UserError("The plane is scaled by config.init_std, which is 0, so all initial states would be equal.")
    task.answer_code(exact, p)  # Raises now, not after the run, if the codes overflow.
    system = {"A": matrix.tolist(), "b": rhs.tolist(), "modulus": p, "model": describe_model(model)}
    setup = hash_tensors([torch.tensor([config.num_attention_heads, config.step_size, config.init_std])])
    settings = Settings(**system, **window, weights=hash_tensors(model.state_dict().values()), setup=setup)
    settings = settings.resolve_dtype(dtype, model.dtype)

    compute_dtype = DTYPES[settings.dtype]
    if model.dtype not in (compute_dtype, state_dtype := torch.promote_types(compute_dtype, torch.float32)):
        device = get_float64_device(model.device) if compute_dtype == torch.float64 else model.device
        model = copy.deepcopy(model).to(device).to(state_dtype)
    input_ids = torch.from_numpy(task.encode(matrix, rhs, p)).to(model.device)
    origin, axes = (pad_slot_states(slots, len(input_ids)) for slots in sample_plane(config, settings.seed or 0))
    step = functools.partial(make_step_function(model), input_ids=input_ids)
    return MapProblem(step, origin, axes, settings, model.device, model.dtype)


def sample_plane(config: PreTrainedConfig, seed: int) -> tuple[Tensor, Tensor]:
    """Return the origin and axes on the answer slots, sampled and rounded as the authors' code does on a CPU."""
    shape = (config.num_unknowns, config.hidden_size)
    radius = config.init_std * math.sqrt(math.prod(shape))
    generator = torch.Generator().manual_seed(seed)
    base, *pair = (torch.randn(shape, generator=generator, dtype=torch.float64) for _ in range(3))
    origin, axes = (radius * base / base.norm()).float(), orthonormalize_pair(*pair).float()
    return origin.to(torch.float64), radius * axes.to(torch.float64)


def describe_model(model: PreTrainedModel) -> str:
    """Return a short description for plots, which never contains a full local path."""
    name = model.config.provenance or Path(model.config.name_or_path).name or "an unnamed model"
    return f"{name}, with adapters" if getattr(model, "peft_config", None) else name
