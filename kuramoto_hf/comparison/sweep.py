"""Training each method in the same loop, with the same hyperparameter search."""

# ruff: noqa: RUF009 (`declare_flag` returns a dataclass field)
import copy
import gc
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from peft import PeftModel
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from kuramoto_hf.comparison import baselines
from kuramoto_hf.comparison.report import METHODS, OPTIMIZERS, Trial, select_best_trials
from kuramoto_hf.training.job import Job
from kuramoto_hf.training.trainer import DivergenceError
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import declare_flag

LEARNING_RATE_FACTOR = 2.5


@dataclass
class CompareArguments:
    _argument_group_name = "comparison"

    methods: list[str] | None = declare_flag(None, f"Any of {', '.join(METHODS)}; by default kuramoto and lora.")
    optimizers: list[str] | None = declare_flag(
        None, "muon, adamw or both, for each method; by default as in finetune."
    )
    trials: int = declare_flag(3, "The number of learning rates to try for each method and optimizer.")
    seeds: int = declare_flag(1, "The number of runs of each method at its best learning rate.")
    points: int = declare_flag(4, "The number of evaluations in each run, for the plot.")
    lora_learning_rate: float = declare_flag(3e-3, "LoRA's first learning rate. The others start at --learning_rate.")
    lora_rank: int | None = declare_flag(None, "By default, ranks that give LoRA as many parameters as the blocks.")

    def __post_init__(self) -> None:
        for name, choices in ("methods", METHODS), ("optimizers", OPTIMIZERS):
            if unknown := [value for value in getattr(self, name) or () if value not in choices]:
                raise UserError(f"--{name} has {unknown[0]!r}; choose from {', '.join(choices)}.")
        for name in "trials", "seeds", "points", "lora_learning_rate", "lora_rank":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UserError(f"--{name} must be positive, not {value}.")


def search_learning_rate(initial_rate: float, trial_count: int, compute_loss: Callable[[float], float]) -> float:
    """Return the best of `trial_count` rates. Each extends the range by one factor, on the side nearer to the best."""
    losses = {0: compute_loss(initial_rate)}
    while True:
        best = min(sorted(losses), key=losses.__getitem__)
        if len(losses) == trial_count:
            return initial_rate * LEARNING_RATE_FACTOR**best
        low, high = min(losses), max(losses)
        extends_upward = math.isfinite(losses[best]) and (best == high or best - low > high - best)
        exponent = high + 1 if extends_upward else low - 1
        losses[exponent] = compute_loss(initial_rate * LEARNING_RATE_FACTOR**exponent)


class _CurveRecorder(TrainerCallback):
    """Requests `point_count` evaluations, and records each in `trial` with the training time so far."""

    def __init__(self, trial: Trial, point_count: int) -> None:
        self.trial, self.point_count, self.seconds, self.start_time = trial, point_count, 0.0, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start_time = time.perf_counter()

    def on_step_end(self, _: TrainingArguments, state: TrainerState, control: TrainerControl, **__: Any) -> None:
        # The trainer has just read the loss, so the device is synchronized.
        self.seconds += time.perf_counter() - self.start_time
        self.start_time = time.perf_counter()
        steps = {math.ceil(state.max_steps * point / self.point_count) for point in range(1, self.point_count + 1)}
        control.should_evaluate = state.global_step in steps

    def on_evaluate(self, *_: Any, metrics: dict[str, float], **__: Any) -> None:
        self.trial.curve.append((self.seconds, metrics["eval_loss"]))
        self.trial.metrics = {name: metrics[f"eval_{name}"] for name in self.trial.metrics}
        self.start_time = time.perf_counter()


class HyperparameterSweep:
    """Half of the validation examples select each method's hyperparameters, and the other half are reported."""

    def __init__(self, job: Job, options: CompareArguments) -> None:
        examples = job.splits.validation
        if len(examples) < 2:
            raise UserError("A comparison requires at least two validation examples: one to tune and one to report.")
        permutation = np.random.default_rng(job.arguments.training.data_seed).permutation(len(examples))
        is_for_tuning = permutation < len(examples) // 2
        self.tuning_examples = examples.select(np.flatnonzero(is_for_tuning))
        self.job = replace(job, splits=replace(job.splits, validation=examples.select(np.flatnonzero(~is_for_tuning))))
        self.options = options
        self.trials: list[Trial] = []
        model = self.job.load_model()
        self.parameter_count = baselines.count_block_parameters(model)
        self.modules_to_save = list(model.active_peft_config.modules_to_save or ())
        if "head_only" in (options.methods or ()) and not self.modules_to_save:
            raise UserError(f"--methods head_only is not supported with {job.task.name}, which trains no head.")
        metrics = self.job.create_trainer(model).evaluate()
        self.initial_metrics = {name: metrics[f"eval_{name}"] for name in ("loss", *job.task.metric_names)}

    def _load_model(self, job: Job, method: str) -> PeftModel:
        if method == "lora":
            base = job.load_base()
            return baselines.add_lora(base, self.parameter_count, self.modules_to_save, self.options.lora_rank)
        model = job.load_model(steps=1, grad_steps=0) if method == "one_step" else job.load_model()
        if method in baselines.ABLATIONS:
            baselines.ABLATIONS[method](model)
        return model

    def _create_job(self, method: str, optimizer: str, learning_rate: float, repetition: int) -> Job:
        """Each repetition has other initial weights and another order of examples."""
        arguments = self.job.arguments
        training = copy.copy(arguments.training)
        training.learning_rate = learning_rate
        training.seed += repetition
        training.data_seed += repetition
        run = replace(arguments.run, muon=optimizer == "muon")
        if method == "head_only":
            run.head_learning_rate = learning_rate
        return replace(self.job, arguments=replace(arguments, run=run, training=training))

    def run_trial(self, method: str, optimizer: str, learning_rate: float, repetition: int = 0) -> float:
        """Train once, and return the tuning loss. Repetitions select nothing, and skip that evaluation."""
        gc.collect()  # The previous model is in reference cycles, and two may not fit in memory.
        job = self._create_job(method, optimizer, learning_rate, repetition)
        seed, title = job.arguments.training.seed, f"{METHODS[method]}, {OPTIMIZERS[optimizer]}"
        job.print_on_main_process(f"\n{title}, learning rate {learning_rate:.3g}, seed {seed}")
        trainer = job.create_trainer(self._load_model(job, method))
        diverged_metrics = dict.fromkeys(self.initial_metrics, math.inf)
        trial = Trial(
            method, optimizer, learning_rate, seed, trainer.get_num_trainable_parameters(), [], diverged_metrics
        )
        trainer.add_callback(_CurveRecorder(trial, self.options.points))
        with suppress(DivergenceError):
            trainer.train()
        if trainer.state.global_step < trainer.state.max_steps or not math.isfinite(trial.metrics["loss"]):
            trial.metrics = diverged_metrics
        elif not repetition:
            trainer.remove_callback(_CurveRecorder)
            trainer.eval_dataset = self.tuning_examples
            trial.tuning_loss = trainer.evaluate()["eval_loss"]
        self.trials.append(trial)
        return trial.tuning_loss

    def run_method(self, method: str) -> None:
        """Search the learning rate for each optimizer, and repeat the best trial with further seeds."""
        run, default_rate = self.job.arguments.run, self.job.arguments.training.learning_rate
        initial_rate = {"lora": self.options.lora_learning_rate, "head_only": run.head_learning_rate}.get(method)
        optimizers = self.options.optimizers or ["muon" if run.muon else "adamw"]
        for optimizer in ["adamw"] if method == "head_only" else dict.fromkeys(optimizers):  # A head never uses Muon.
            run_trial = partial(self.run_trial, method, optimizer)
            search_learning_rate(initial_rate or default_rate, self.options.trials, run_trial)
        [best] = select_best_trials(self.trials)[method]
        for repetition in range(1, self.options.seeds):
            self.run_trial(method, best.optimizer, best.learning_rate, repetition)
