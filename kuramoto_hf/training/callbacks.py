"""Trainer callbacks and their state: the best weights, stop signals, and progress output."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

BEST_WEIGHTS_NAME = "best_weights.safetensors"
# A launcher forwards the signal that the terminal has already sent to every process. Only a later one is a second
# Ctrl-C.
DUPLICATE_SIGNAL_SECONDS = 2
_NON_METRIC_SUFFIXES = "runtime", "samples", "per_second", "time", "delta"

Metrics = dict[str, float]


@dataclass(frozen=True)
class Ranking:
    """Orders evaluations by `metric`, and equal ones by their loss.

    An evaluation whose loss is below `baseline_loss` counts as having a metric of at least `baseline_metric`.
    """

    metric: str
    greater_is_better: bool
    baseline_loss: float = -math.inf
    baseline_metric: float = -math.inf

    @classmethod
    def from_class_labels(cls, labels: list[int]) -> "Ranking":
        """Rank by accuracy, but by loss among models whose accuracy is within one standard error of the majority rate.

        With imbalanced classes, a model that has learned the rare class can be less accurate than a constant
        prediction. Its loss is lower than that of any constant prediction, which is the entropy of `labels`.
        """
        fractions = np.unique_counts(labels).counts / len(labels)
        majority_rate, entropy = float(fractions.max()), float(-fractions @ np.log(fractions))
        standard_error = math.sqrt(majority_rate * (1 - majority_rate) / len(labels))
        return cls("eval_accuracy", True, entropy, majority_rate + standard_error)

    def _get_sort_key(self, metrics: Metrics) -> tuple[float, float]:
        value, loss = metrics[self.metric], metrics["eval_loss"]
        if math.isnan(value) or not math.isfinite(loss):
            return math.inf, math.inf
        value = max(value, self.baseline_metric) if loss < self.baseline_loss else value
        return -value if self.greater_is_better else value, loss

    def is_better(self, metrics: Metrics, other: Metrics) -> bool:
        return self._get_sort_key(metrics) < self._get_sort_key(other)


class BestWeightsCallback(TrainerCallback):
    """Keeps a copy of the trainable parameters from the best evaluation, and updates `best_metrics` in place."""

    def __init__(self, model: nn.Module, ranking: Ranking, best_metrics: Metrics) -> None:
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.ranking, self.best_metrics = ranking, best_metrics
        self.weights: dict[str, Tensor] = {}

    def on_evaluate(self, _: TrainingArguments, state: TrainerState, *__: Any, metrics: Metrics, **___: Any) -> None:
        if not self.best_metrics or self.ranking.is_better(metrics, self.best_metrics):
            self.best_metrics.update(metrics, step=state.global_step)
            self.weights = {name: value.detach().to("cpu", copy=True) for name, value in self.parameters.items()}

    def save_weights(self, checkpoint: Path) -> None:
        save_file({name: weight.contiguous() for name, weight in self.weights.items()}, checkpoint / BEST_WEIGHTS_NAME)

    def load_weights(self, checkpoint: Path) -> None:
        self.weights = load_file(checkpoint / BEST_WEIGHTS_NAME) if self.best_metrics else {}

    @torch.no_grad()
    def restore_weights(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(self.weights[name])


@dataclass
class StopRequest:
    """Records SIGINT or SIGTERM, so that the trainer can save a checkpoint after the current step."""

    signal_number: int = 0
    received_at: float = 0.0

    def _handle_signal(self, signal_number: int, _: object) -> None:
        if not self.signal_number:
            self.signal_number, self.received_at = signal_number, time.monotonic()
            os.write(2, b"\nSaving a checkpoint after this step. Press Ctrl-C again to stop without one.\n")
        elif signal_number == signal.SIGINT and time.monotonic() - self.received_at > DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


class _ProgressBars(ProgressCallback):
    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        super().on_prediction_step(*args, **kwargs)
        if self.prediction_bar is not None:
            self.prediction_bar.leave = False

    def on_log(self, *_: Any, **__: Any) -> None:
        pass


class _LogLines(PrinterCallback):
    def on_log(self, _: TrainingArguments, state: TrainerState, *__: Any, logs: Metrics, **___: Any) -> None:
        names = [name for name in logs if name.startswith("eval_") and not name.endswith(_NON_METRIC_SUFFIXES)]
        names = names or [name for name in ("loss", "learning_rate") if name in logs]
        if names and state.is_local_process_zero and state.global_step:
            values = "  ".join(f"{name} {logs[name]:.4g}" for name in names)
            tqdm.write(f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}  {values}")


def install_progress_callbacks(trainer: Trainer) -> None:
    """Print progress as bars and plain lines instead of Trainer's dictionaries."""
    trainer.remove_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(_ProgressBars)
    trainer.add_callback(_LogLines)
