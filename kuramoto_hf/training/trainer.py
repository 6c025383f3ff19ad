"""`transformers.Trainer` with a task's loss, exact evaluation, and atomic checkpoints.

Every override of a private Trainer method is in this file.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Sampler, SequentialSampler
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import rotate_checkpoints

from kuramoto_hf.modeling.schedule import set_step_sampling
from kuramoto_hf.preprocessing.pipeline import DatasetSplits
from kuramoto_hf.tasks.base import Batch, Task
from kuramoto_hf.training.arguments import FinetuneArguments
from kuramoto_hf.training.callbacks import StopRequest, install_progress_callbacks
from kuramoto_hf.training.checkpointing import STAGING_DIRECTORY, RunRecord, SupersededCheckpoints, delete_checkpoints
from kuramoto_hf.training.curriculum import CurriculumSampler
from kuramoto_hf.training.optimizer import create_parameter_groups
from linsys_hf._shared.console import convert_to_user_error
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.muon import MuonWithAdamW


class DivergenceError(UserError):
    """The loss or the weights are not finite."""


class TrainingInterrupted(Exception):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name, value)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class TaskTrainer(Trainer):
    def __init__(self, model: PeftModel, arguments: FinetuneArguments, task: Task, splits: DatasetSplits) -> None:
        self.task, self.run_arguments = task, arguments.run
        self.curriculum: CurriculumSampler | None = None
        self.totals = RunRecord({}, {}, {}).totals
        """Sums over the steps of the whole run, including those before a resume."""
        self.checkpoint_writers: list[Callable[[Path], None]] = []
        """Each adds its files to a checkpoint."""
        self.superseded = SupersededCheckpoints(Path(arguments.training.output_dir))
        self.stop_request = StopRequest()
        self.sampler_generator = torch.Generator()
        """Seeded from `data_seed` and the epoch, so that a resumed epoch has the same order."""
        self._step_loss: Tensor | float = 0.0
        self._step_start_time = 0.0
        self._staging_directory: Path | None = None
        # Trainer would disable the cache in the config, which is saved with the adapter.
        with _override_attribute(model.config, "use_cache", getattr(model.config, "use_cache", True)):
            super().__init__(
                model,
                arguments.training,
                data_collator=task.collate,
                train_dataset=splits.train,
                eval_dataset=splits.validation,
                processing_class=task.processor,
                compute_metrics=self._compute_task_metrics,
                # Never called. It tells Trainer that the loss is already normalized over the accumulated batch.
                compute_loss_func=task.compute_losses,
                callbacks=[_TrainerHooks(self)],
            )
        install_progress_callbacks(self)
        set_step_sampling(model, True)  # By default, blocks sample only when the model computes its own loss.

    @property
    def is_sharded(self) -> bool:
        has_dtensors = any(isinstance(parameter, DTensor) for parameter in self.model.parameters())
        return self.is_fsdp_enabled or self.is_deepspeed_enabled or has_dtensors

    @property
    def uses_muon(self) -> bool:
        """Muon needs whole matrices."""
        return self.run_arguments.muon and not self.is_sharded

    def _get_train_sampler(self, *args: Any) -> Sampler:
        sampler = super()._get_train_sampler(*args)
        lengths = self.train_dataset.data["length"].to_numpy()
        if isinstance(sampler, LengthGroupedSampler):
            # The sampler would read the dataset's lazy column row by row, which takes minutes for a million examples.
            sampler.lengths, sampler.generator = lengths.tolist(), self.sampler_generator
        if not self.run_arguments.curriculum:
            return sampler
        args, batch_size = self.args, self.get_total_train_batch_size(self.args)
        total = args.max_steps * batch_size if args.max_steps > 0 else len(lengths) * args.num_train_epochs
        self.curriculum = CurriculumSampler(sampler, lengths, total, self.sampler_generator)
        return self.curriculum

    def get_batch_samples(self, batches: Iterator[Batch], count: int, device: torch.device) -> tuple[list, Tensor]:
        self._step_start_time = time.perf_counter()
        # A finished run that resumes from its last checkpoint would otherwise take one more step.
        samples = list(islice(batches, count if self.state.global_step < self.state.max_steps else 0))
        counts = (self.task.count_targets(batch).sum().to(device) for batch in samples)
        target_count = sum(counts, torch.tensor(0, device=device))
        if self.args.average_tokens_across_devices:
            target_count = self.accelerator.reduce(target_count, "sum") / self.args.world_size
        return samples, target_count

    def compute_loss(
        self, model: PeftModel, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        with self.accelerator.autocast(), model.register_forward_pre_hook(self._seed_blocks):
            loss = self.task.compute_losses(model, inputs, self.args.label_smoothing_factor).sum() / num_items_in_batch
        self._step_loss = self._step_loss + loss.detach()
        return loss

    def _seed_blocks(self, *_: Any) -> None:
        """Make sampled step counts depend only on the global step, not on how the batch is split."""
        # Dropout would get the same mask in every pass.
        if not self.run_arguments.base_dropout and self.args.neftune_noise_alpha is None:
            torch.default_generator.manual_seed(self.args.seed * 1_000_003 + self.state.global_step)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        args, head_learning_rate = self.args, self.run_arguments.head_learning_rate
        peft_model = self.model if model is None else model
        with convert_to_user_error(f"--optim {args.optim.value}", ImportError):
            if self.uses_muon or (head_learning_rate and peft_model.active_peft_config.modules_to_save):
                groups = create_parameter_groups(
                    peft_model,
                    self.get_decay_parameter_names(peft_model),
                    args.weight_decay,
                    head_learning_rate or args.learning_rate,
                    self.uses_muon,
                    self.task.output_scale,
                )
                adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
                optimizer_class, options = (
                    (MuonWithAdamW, adam) if self.uses_muon else self.get_optimizer_cls_and_kwargs(args, peft_model)
                )
                self.optimizer_cls_and_kwargs = optimizer_class, {"params": groups} | options
            return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        # A warmup fraction that amounts to one step would only waste that step at a learning rate of zero.
        is_single_step = 0 < self.args.warmup_steps < 1 and self.args.get_warmup_steps(num_training_steps) == 1
        with (
            _override_attribute(self.args, "warmup_steps", 0 if is_single_step else self.args.warmup_steps),
            convert_to_user_error(f"--lr_scheduler_type {self.args.lr_scheduler_type.value}", TypeError),
        ):
            scheduler = super().create_scheduler(num_training_steps, optimizer)
        if ramp_steps := self.run_arguments.ramp_steps:
            if not isinstance(scheduler, LambdaLR):
                raise UserError("--ramp_steps is not supported with this --lr_scheduler_type. Pass --ramp_steps 0.")
            # Adam's first updates move every weight by the full learning rate, and a short run cannot recover.
            factor = scheduler.lr_lambdas[0]
            self.lr_scheduler = LambdaLR(scheduler.optimizer, lambda step: min(factor(step), (step + 1) / ramp_steps))
        return self.lr_scheduler

    def log(self, logs: dict[str, float], *args: Any) -> None:
        # Trainer's final metrics cover only the steps since the last resume.
        if "train_loss" in logs:
            for name in "loss", "runtime", "steps_per_second", "samples_per_second":
                logs.pop(f"train_{name}", None)
            if steps := self.totals["steps"]:
                rate, batch_size = steps / self.totals["seconds"], self.get_total_train_batch_size(self.args)
                logs |= {"train_loss": self.totals["loss"] / steps, "train_runtime": self.totals["seconds"]}
                logs |= {"train_steps_per_second": rate, "train_samples_per_second": batch_size * rate}
        super().log(logs, *args)

    def floating_point_ops(self, inputs: Batch) -> int:
        """Trainer's estimate assumes that every parameter is trained, and iterates over the model at each step."""
        return 0

    def finish_step(self) -> None:
        """Update `totals`, and raise if the step diverged or a signal was received."""
        weights = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        with torch.no_grad():
            shards = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights]
            max_magnitude = get_total_norm([shard for shard in shards if shard.numel()], torch.inf).to(self.args.device)
        local_loss = torch.where(max_magnitude.isfinite(), self._step_loss, torch.nan)
        loss, self._step_loss = float(self.accelerator.reduce(local_loss, "mean")), 0.0
        if not np.isfinite(loss):
            raise DivergenceError(
                f"The loss or the weights are not finite at step {self.state.global_step}, so nothing more was saved. "
                f"Try a --learning_rate below {self.args.learning_rate:g}, or --dtype float32."
            )
        for name, amount in ("steps", 1), ("loss", loss), ("seconds", time.perf_counter() - self._step_start_time):
            self.totals[name] += amount
        self.raise_if_interrupted()

    def raise_if_interrupted(self) -> None:
        """All processes decide together, because one that continued alone would hang."""
        local_signal = torch.tensor([self.stop_request.signal_number], device=self.args.device)
        if signal_number := int(self.accelerator.gather(local_signal).max()):
            raise TrainingInterrupted(signal_number)

    @contextmanager
    def checkpoint_on_signal(self) -> Iterator[None]:
        """On SIGINT or SIGTERM, finish the step or evaluation batch, save, and raise TrainingInterrupted."""
        with self.stop_request.defer_signals():
            try:
                yield
            except TrainingInterrupted:
                if self.state.global_step:
                    self._save_checkpoint(self.model_wrapped, None)
                raise

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with (
            # A data loader draws a seed, and evaluation must not change the training that follows.
            torch.random.fork_rng(devices=[]),
            # accelerate prepares a model only once. Prepared for evaluation, it would later train without data
            # parallelism, and without an error.
            _override_attribute(self.accelerator, "prepare_model", lambda model, **_: model),
            # Concatenating after each batch takes quadratic time, and pads every output to the longest.
            _override_attribute(self.args, "eval_do_concat_batches", False),
        ):
            return super().evaluate(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        with _override_attribute(self.args, "dataloader_drop_last", False):
            return super().get_eval_dataloader(eval_dataset)

    def _get_eval_sampler(self, eval_dataset: Any) -> Sampler:
        return SequentialSampler(eval_dataset)

    @torch.no_grad()
    def prediction_step(self, model: PeftModel, inputs: Batch, *_: Any, **__: Any) -> tuple[None, Tensor, Tensor]:
        """Return sums per example, not a batch mean, so that examples repeated to fill a last batch can be dropped."""
        inputs = self._prepare_inputs(inputs)
        with self.accelerator.autocast():
            losses, outputs = self.task.predict(model, inputs)
        return None, outputs, torch.stack([losses.float(), self.task.count_targets(inputs).float()], dim=1)

    def _compute_task_metrics(self, batches: EvalPrediction) -> dict[str, float]:
        total_loss, target_count = np.concatenate(batches.label_ids).sum(0, dtype=np.float64)
        loss, outputs = float(total_loss / target_count), list(chain.from_iterable(batches.predictions))
        return {"loss": loss, **self.task.compute_metrics(loss, outputs, self.eval_dataset), "samples": len(outputs)}

    def _gather_state_dict(self) -> dict[str, Tensor] | None:
        if self.is_deepspeed_enabled and self.deepspeed.config.get("zero_optimization", {}).get("stage") == 3:
            # As Trainer does for LoRA. accelerate would gather the frozen weights too, and only if the DeepSpeed
            # config enables that.
            return self.deepspeed._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
        return self.accelerator.get_state_dict(self.model_wrapped)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the adapter and the processor. Every process must call this, because shards are gathered."""
        directory, should_save = output_dir or self.args.output_dir, self.args.should_save
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            model.save_pretrained(directory, is_main_process=should_save)
        elif (state_dict := self._gather_state_dict()) and should_save:
            model.save_pretrained(directory, state_dict=state_dict)
        if should_save:
            self.task.processor.save_pretrained(directory)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging_directory or self.args.output_dir)

    def _save_checkpoint(self, model: PeftModel, trial: Any) -> None:
        """Write into a hidden directory, and rename the checkpoint only after every process has finished."""
        output_directory, name = Path(self.args.output_dir), f"checkpoint-{self.state.global_step}"
        staging = output_directory / STAGING_DIRECTORY
        if self.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        try:
            with _override_attribute(self, "_staging_directory", staging):
                super()._save_checkpoint(model, trial)
            if self.state.best_global_step == self.state.global_step:
                self.state.best_model_checkpoint = str(output_directory / name)
            if self.args.should_save:
                self.state.save_to_json(str(staging / name / "trainer_state.json"))
                for write_files in self.checkpoint_writers:
                    write_files(staging / name)
        except Exception:
            shutil.rmtree(staging, ignore_errors=True)  # The cause may be a full disk.
            raise
        # The first node renames first. The others still find the staging directory only on their own disks.
        for is_active in (self.accelerator.is_main_process, self.accelerator.is_local_main_process):
            self.accelerator.wait_for_everyone()
            if is_active and (staging / name).exists():
                self.superseded.remove()
                delete_checkpoints(output_directory / name)
                (staging / name).rename(output_directory / name)
                staging.rmdir()
                rotate_checkpoints(str(output_directory), self.args.save_total_limit, self.state.best_model_checkpoint)
        self.superseded.paths = []
        self.accelerator.wait_for_everyone()


class _TrainerHooks(TrainerCallback):
    def __init__(self, trainer: TaskTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: TrainingArguments, *_: Any, model: PeftModel, **__: Any) -> None:
        # Checkpointing makes the embeddings require a gradient, which only its reentrant variant needs. That would
        # extend the backward pass through the frozen layers below the first block.
        if args.activation_checkpointing and not (args.activation_checkpointing_kwargs or {}).get("use_reentrant"):
            model.disable_input_require_grads()

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self.trainer.sampler_generator.manual_seed(args.data_seed + int(state.epoch or 0))
        if self.trainer.curriculum is not None:
            self.trainer.curriculum.is_first_epoch = (state.epoch or 0) < 1

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.trainer.finish_step()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        # A scheduler that sends SIGTERM does not wait for a long evaluation.
        self.trainer.raise_if_interrupted()
