"""A fine-tuning run: evaluate, train, evaluate again, and save the adapter if it has improved."""

import json
import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import IntervalStrategy, TrainerCallback, TrainerState, TrainingArguments

from kuramoto_hf import hub
from kuramoto_hf.storage.card import add_card
from kuramoto_hf.storage.files import ADAPTER_CONFIG_NAME
from kuramoto_hf.training import reporting
from kuramoto_hf.training.arguments import DEFAULTS, FinetuneArguments, build_arguments, check_unsupported_arguments
from kuramoto_hf.training.callbacks import BestWeightsCallback, Metrics, Ranking
from kuramoto_hf.training.checkpointing import (
    OUTPUT_FILES,
    RECORD_NAME,
    RunRecord,
    SupersededCheckpoints,
    list_run_outputs,
)
from kuramoto_hf.training.job import Job, open_job
from kuramoto_hf.training.trainer import DivergenceError, TrainingInterrupted
from linsys_hf._shared.atomic_write import write_directory_atomically
from linsys_hf._shared.checkpoints import find_checkpoint, get_checkpoint_step, is_resume_requested, list_checkpoints
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.processes import ProcessGroup

MAX_EVALUATION_COUNT = 4


class NoImprovementError(UserError):
    """Training finished, but no evaluation was better than the initial one. No adapter was saved."""


def finetune(flags: dict[str, Any]) -> Metrics:
    """Run with the explicit `flags`, and return the contents of all_results.json."""
    check_unsupported_arguments(flags)
    resume, output_directory = (
        flags.get("resume_from_checkpoint"),
        Path(flags.get("output_dir", DEFAULTS["output_dir"])),
    )
    checkpoint = find_checkpoint(resume, output_directory.expanduser(), RECORD_NAME)
    if is_resume_requested(resume) and not checkpoint:
        raise UserError(f"{output_directory} contains no checkpoint to resume.")
    record = RunRecord.load(checkpoint) if checkpoint else None
    if checkpoint and record:
        flags = {"output_dir": str(checkpoint.parent)} | record.flags | flags
    arguments = build_arguments(flags, record.defaults if record else None)
    if arguments.data.dry_run:
        with open_job(arguments, checkpoint):
            return {}

    output_directory = Path(arguments.training.output_dir)
    with ExitStack() as stack:
        stack.enter_context(ProcessGroup.from_launcher(arguments.training.device).lock_directory(output_directory))
        superseded = _find_superseded_checkpoints(arguments, checkpoint)
        job = stack.enter_context(open_job(arguments, checkpoint))
        if record:
            record.check_invariants(job.get_resume_invariants())
        repo_id = _prepare_repo(arguments)
        run = TrainingRun(job, job.load_model(), record)
        run.trainer.superseded = superseded
        results = run.train()
        run.check_improvement(results)
        run.save_adapter(results)
        run.print_summary(results)
        if repo_id:
            hub.push_folder(output_directory, repo_id, **_get_hub_options(arguments), **job.loader.trust_options)
            job.print_on_main_process(f"Uploaded to {repo_id}.")
        return results


def _find_superseded_checkpoints(arguments: FinetuneArguments, checkpoint: Path | None) -> SupersededCheckpoints:
    directory = Path(arguments.training.output_dir)
    existing_paths, checkpoints = list_run_outputs(directory), list_checkpoints(directory)
    if checkpoint and checkpoint.parent.resolve() == directory.resolve():
        step = get_checkpoint_step(checkpoint)
        return SupersededCheckpoints(directory, [path for path in checkpoints if get_checkpoint_step(path) > step])
    if existing_paths and not arguments.run.overwrite_output_dir:
        raise UserError(
            f"--output_dir {directory} already contains {existing_paths[-1].name}. Use another directory, or pass "
            "--resume_from_checkpoint to resume or --overwrite_output_dir to overwrite it."
        )
    return SupersededCheckpoints(directory, checkpoints, overwrites=bool(existing_paths))


def _get_hub_options(arguments: FinetuneArguments) -> dict[str, Any]:
    training = arguments.training
    return {"private": training.hub_private_repo, "revision": training.hub_revision, "token": arguments.hub_token}


def _prepare_repo(arguments: FinetuneArguments) -> str | None:
    """Create the repository before training, so that a missing token or a wrong name fails early."""
    training = arguments.training
    if not (arguments.explicit.get("push_to_hub") and training.process_index == 0):
        return None
    name = training.hub_model_id or Path(training.output_dir).resolve().name
    return hub.prepare_adapter_repo(name, **_get_hub_options(arguments)).repo_id


def _create_ranking(job: Job) -> Ranking:
    """A task with a head is ranked by its first metric, because its loss can rise while that metric improves."""
    training, task = job.arguments.training, job.task
    if name := training.metric_for_best_model:
        return Ranking(f"eval_{name.removeprefix('eval_')}", training.greater_is_better)
    if task.problem_type == "single_label_classification" and training.greater_is_better is None:
        return Ranking.from_class_labels(job.splits.validation["labels"][:])
    name = task.metric_names[0] if task.has_head else "loss"
    default = name not in ("loss", *task.lower_is_better)
    return Ranking(f"eval_{name}", default if training.greater_is_better is None else training.greater_is_better)


class TrainingRun(TrainerCallback):
    """Trains `model`, which may have any PEFT method. `record` is that of the checkpoint from which `job` resumes."""

    def __init__(self, job: Job, model: PeftModel, record: RunRecord | None = None) -> None:
        arguments = job.arguments
        self.job, self.ranking = job, _create_ranking(job)
        self.trainer = trainer = job.create_trainer(model)
        # A float32 run resumes in float32. A bfloat16 run may resume in float32 where bfloat16 is slow.
        defaults = arguments.defaults | ({"bf16": False} if arguments.training.mixed_precision == "no" else {})
        flags, invariants = arguments.explicit, job.get_resume_invariants()
        self.record = replace(record or RunRecord({}, {}, {}), flags=flags, defaults=defaults, invariants=invariants)
        trainer.totals = self.record.totals
        trainer.checkpoint_writers.append(self.record.save)
        trainer.add_callback(self)
        self.current_metrics: Metrics = {}
        """Those of the weights after the latest step, if they have been evaluated."""
        self.best_weights: BestWeightsCallback | None = None
        if arguments.run.keep_best and not trainer.is_sharded:
            self._track_best_weights()
        elif arguments.explicit.get("keep_best"):
            raise UserError("--keep_best is not supported with a sharded model. Pass --load_best_model_at_end instead.")
        else:
            self.record.best_metrics.clear()

    def _track_best_weights(self) -> None:
        job, training = self.job, self.job.arguments.training
        self.best_weights = BestWeightsCallback(self.trainer.model, self.ranking, self.record.best_metrics)
        if job.checkpoint:
            self.best_weights.load_weights(job.checkpoint)
        self.trainer.add_callback(self.best_weights)
        self.trainer.checkpoint_writers.append(self.best_weights.save_weights)
        if not job.arguments.explicit.keys() & {"eval_strategy", "eval_steps"}:
            # Evaluations process at most half as many examples as training, unless both are very few.
            count = min(MAX_EVALUATION_COUNT, max(job.total_example_count, 256) // (2 * len(job.splits.validation)))
            if count > 1:
                training.eval_strategy, training.eval_steps = IntervalStrategy.STEPS, 1 / count

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        # A model that is to be sharded cannot run before this point.
        if not self.job.checkpoint:
            self.record.initial_metrics, self.record.sample = self._evaluate(), self._generate_sample()
        elif self.best_weights and (
            (args.eval_strategy == "steps" and state.global_step % state.eval_steps == 0)
            or (args.eval_strategy == "epoch" and state.epoch % 1 == 0)
        ):
            self._evaluate()  # The interrupt may have preceded this step's evaluation.

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.current_metrics = {}

    def on_evaluate(self, *_: Any, metrics: Metrics, **__: Any) -> None:
        self.current_metrics = metrics

    def _evaluate(self) -> Metrics:
        metrics = self.current_metrics or self.trainer.evaluate()
        if not math.isfinite(metrics["eval_loss"]):
            raise DivergenceError(
                f"The validation loss is {metrics['eval_loss']} at step {self.trainer.state.global_step}, so no "
                "adapter was saved. Try --dtype float32, or a lower --learning_rate."
            )
        return metrics

    def _generate_sample(self) -> list[str] | None:
        """Return a validation prompt and the text that the model generates for it."""
        if self.trainer.is_sharded:  # Its weights are gathered in `forward`, which `generate` bypasses.
            return None
        with torch.no_grad(), self.trainer.accelerator.autocast():
            sample = self.job.task.generate_sample(self.trainer.model.eval(), self.job.splits.validation)
        return None if sample is None else list(sample)

    def train(self) -> Metrics:
        """Train, load the best weights into the model, and return the contents of all_results.json."""
        job, trainer = self.job, self.trainer
        try:
            with trainer.checkpoint_on_signal():
                train_metrics = trainer.train(resume_from_checkpoint=job.checkpoint and str(job.checkpoint)).metrics
                if trainer.args.load_best_model_at_end:
                    self.current_metrics = {}
                metrics = self._evaluate()
        except TrainingInterrupted as interrupt:
            if step := trainer.state.global_step:
                command = reporting.format_resume_command(job.arguments)
                job.print_on_main_process(f"\nStopped after step {step}. To resume:\n    {command}")
            raise SystemExit(128 + interrupt.signal_number) from None
        if self.best_weights:
            self.best_weights.restore_weights()
            metrics = {"best_step" if key == "step" else key: value for key, value in self.record.best_metrics.items()}
        initial_metrics, counts = self.record.initial_metrics, job.splits.counts
        results = {f"base_eval_{name}": initial_metrics[f"eval_{name}"] for name in ("loss", *job.task.metric_names)}
        results |= {name: value for name, value in (metrics | train_metrics).items() if name != "total_flos"}
        results |= {"train_samples": len(job.splits.train), "steps": trainer.state.global_step}
        results |= {f"{split}_{name}": count for split in counts for name, count in counts[split].items()}
        return results | {"world_size": trainer.args.world_size}

    def check_improvement(self, results: Metrics) -> None:
        """Raise unless `results` are better than the initial metrics. An overwritten run is then restored."""
        initial_metrics, directory = self.record.initial_metrics, Path(self.trainer.args.output_dir)
        if self.ranking.is_better(results, initial_metrics):
            return
        self.job.print_on_main_process(reporting.format_metrics(self.job.task, initial_metrics, self.current_metrics))
        if self.trainer.args.should_save and self.trainer.superseded.restore():
            outcome = f"{directory} is unchanged"
        elif checkpoints := list_checkpoints(directory):
            outcome = f"No adapter was saved or uploaded; the trained weights are in {checkpoints[-1]}"
        else:
            outcome = "No adapter was saved or uploaded"
        raise NoImprovementError(
            f"Training did not improve the validation {self.ranking.metric.removeprefix('eval_')}. {outcome}. "
            "Use more records or steps, or a lower --learning_rate."
        )

    def save_adapter(self, results: Metrics) -> None:
        trainer, directory = self.trainer, Path(self.trainer.args.output_dir)
        # A signal is deferred, because this takes no longer than the checkpoint that it would trigger.
        with trainer.stop_request.defer_signals():
            if not trainer.args.should_save:
                trainer.save_model()  # Writes nothing on this process, but takes part in gathering the shards.
                return
            # Stale files, such as an earlier adapter's chat template, would be loaded with the new tokenizer.
            with write_directory_atomically(
                directory, OUTPUT_FILES if (directory / ADAPTER_CONFIG_NAME).exists() else ()
            ) as staging:
                trainer.save_model(str(staging))
                details = reporting.create_card_details(self.job.task, self.job.arguments.data.dataset_name, results)
                add_card(staging, details, replaces=directory)
                trainer.state.save_to_json(str(staging / "trainer_state.json"))
                self.record.save(staging)
                (staging / "all_results.json").write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
            trainer.superseded.delete()

    def print_summary(self, results: Metrics) -> None:
        lines, sample = [], self._generate_sample()
        if sample and self.record.sample:
            lines.append(reporting.format_samples(sample[0], self.record.sample[1], sample[1]))
        lines.append(reporting.format_metrics(self.job.task, self.record.initial_metrics, results))
        if (best_step := results.get("best_step", results["steps"])) != results["steps"]:
            lines.append(f"The adapter is from step {best_step}, which was better than the last, {results['steps']}.")
        lines.append(reporting.format_usage(self.job.arguments, can_generate=sample is not None))
        self.job.print_on_main_process("\n".join(lines))
