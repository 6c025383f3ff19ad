"""The step count as an argument of the loaders, the forward call, `generate` and pipelines."""

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from kuramoto_hf.modeling.config import check_count
from kuramoto_hf.modeling.schedule import settle_steps
from linsys_hf._shared.errors import UserError


def pop_step_count(options: dict[str, Any]) -> int | None:
    """Remove and validate `steps` and `settle_steps`, which a loader or a pipeline accepts as synonyms."""
    values = [value for name in ("steps", "settle_steps") if (value := options.pop(name, None)) is not None]
    for value in values:
        check_count("steps", value)
    if len(set(values)) > 1:
        raise UserError(f"steps={values[0]} conflicts with settle_steps={values[1]}. Pass only one of them.")
    return int(values[0]) if values else None


class StepArgumentHooks:
    """A forward pre-hook and a forward hook that run a call with `settle_steps=` inside that context manager.

    Hooks are used because a replaced `forward` would stay bound to the original module in `nn.DataParallel` replicas.
    """

    def __init__(self, model: nn.Module) -> None:
        self.has_steps_parameter = "steps" in inspect.signature(model.forward).parameters
        self.contexts_by_thread: dict[int, ExitStack] = {}

    def enter_call(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        self.exit_call()  # A KeyboardInterrupt skips the forward hook of the previous call.
        if "steps" in kwargs and not self.has_steps_parameter:
            raise UserError(f"The forward call has no steps argument. Pass settle_steps={kwargs['steps']!r}.")
        if "settle_steps" not in kwargs:
            return None
        kwargs = dict(kwargs)
        if (steps := kwargs.pop("settle_steps")) is not None:
            self._open_context(model, steps)
        return args, kwargs

    def exit_call(self, *hook_arguments: Any) -> None:
        if self.contexts_by_thread:  # Otherwise compiled code does not leave its graph.
            self._close_context()

    @torch.compiler.disable
    def _open_context(self, model: nn.Module, steps: int) -> None:
        context = ExitStack()
        context.enter_context(settle_steps(model, steps))
        self.contexts_by_thread[threading.get_ident()] = context

    @torch.compiler.disable
    def _close_context(self) -> None:
        self.contexts_by_thread.pop(threading.get_ident(), ExitStack()).close()


def _pop_generation_step_count(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """Read `settle_steps` from the keyword arguments, a generation config among the arguments, or the model's own."""
    configs = (*args, kwargs.get("generation_config"), model.generation_config)
    values = [kwargs.pop("settle_steps", None), *(getattr(config, "settle_steps", None) for config in configs)]
    return next((value for value in values if value is not None), None)


def _call_generation_method(
    model: Any, name: str, shadowed: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    method = shadowed or partial(getattr(type(model), name), model)
    if (steps := _pop_generation_step_count(model, args, kwargs)) is None:
        return method(*args, **kwargs)
    if name != "generate" or kwargs.get("cache_implementation") == "paged":
        raise UserError(
            f"settle_steps={steps} is not supported with continuous batching, whose requests share forward passes. "
            f"Load the model with steps={steps}."
        )
    with settle_steps(model, steps):
        return method(*args, **kwargs)


def enable_step_arguments(model: nn.Module) -> None:
    """Make the forward call and `generate` of this instance accept `settle_steps=`."""
    hooks = StepArgumentHooks(model)
    model.register_forward_pre_hook(hooks.enter_call, with_kwargs=True, prepend=True)
    model.register_forward_hook(hooks.exit_call, always_call=True)
    for name in ("generate", "generate_batch", "init_continuous_batching"):
        if hasattr(type(model), name) and hasattr(model, "generation_config"):
            vars(model)[name] = partial(_call_generation_method, model, name, vars(model).get(name))


def restore_generation_methods(model: nn.Module) -> None:
    for name, method in list(vars(model).items()):
        if isinstance(method, partial) and method.func is _call_generation_method:
            del vars(model)[name]
            if (shadowed := method.args[2]) is not None:
                vars(model)[name] = shadowed


def _run_pipeline_forward(pipeline: Any, steps: int, /, *args: Any, **kwargs: Any) -> Any:
    with settle_steps(pipeline.model, steps):
        return type(pipeline).forward(pipeline, *args, **kwargs)


def _pop_pipeline_step_count(model: Any, kwargs: dict[str, Any]) -> int | None:
    if kwargs.keys().isdisjoint(("steps", "settle_steps")) or not isinstance(model, nn.Module):
        return None
    has_blocks = any(name.rpartition(".")[2].startswith("kuramoto") for name, _ in model.named_modules())
    return pop_step_count(kwargs) if has_blocks else None


def patch_pipelines() -> None:
    """Make pipelines accept the step count for models with blocks. Most would pass it to the tokenizer, unused."""
    from transformers import Pipeline

    if hasattr(Pipeline, "accepts_settle_steps"):
        return
    original_init, original_call = Pipeline.__init__, Pipeline.__call__

    @wraps(original_init)
    def init_pipeline(self: Any, *args: Any, **kwargs: Any) -> None:
        steps = _pop_pipeline_step_count(args[0] if args else kwargs.get("model"), kwargs)
        original_init(self, *args, **kwargs)
        if steps is not None:
            self.forward = partial(_run_pipeline_forward, self, steps)

    @wraps(original_call)
    def call_pipeline(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (steps := _pop_pipeline_step_count(self.model, kwargs)) is not None:
            self = copy(self)  # For a dataset or a generator, the forward passes run after this call has returned.
            self.forward = partial(_run_pipeline_forward, self, steps)
        return original_call(self, *args, **kwargs)

    Pipeline.__init__, Pipeline.__call__, Pipeline.accepts_settle_steps = init_pipeline, call_pipeline, True
