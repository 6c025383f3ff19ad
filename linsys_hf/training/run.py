"""A training run, from its arguments to a saved model."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainingArguments, set_seed

from linsys_hf._shared.errors import UserError
from linsys_hf._shared.processes import ProcessGroup
from linsys_hf.modeling.pretrained import LoopedTransformer
from linsys_hf.training.recipe import Recipe
from linsys_hf.training.record import resolve_checkpoint
from linsys_hf.training.trainer import LinsysTrainer


def build_model(recipe: Recipe) -> LoopedTransformer:
    model = LoopedTransformer(recipe.build_model_config())
    if recipe.init == "fan_in":
        # At the published scale, a narrow model's attention remains uniform for thousands of steps.
        for layer in (model.block.attn.c_attn, model.block.mlp[0]):
            torch.nn.init.normal_(layer.weight, std=recipe.hidden_size**-0.5)  # type: ignore[arg-type]
        torch.nn.init.normal_(model.wte.weight, std=0.1)
        torch.nn.init.constant_(model.loop_ln.weight, 0.1)
    return model


class _LossLogCallback(TrainerCallback):
    """Stops a run that diverges, and corrects Trainer's summary, which is wrong after a resume."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.first_step = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Log before every save, so that a checkpoint's log is complete and a diverged model is not saved.
        control.should_log |= control.should_save or control.should_training_stop

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if not math.isfinite(logs.get("loss", 0.0)):
            raise UserError(f"The loss is {logs['loss']} at step {state.global_step}. Try a lower --learning_rate.")
        if "train_loss" in logs:
            losses = {entry["step"]: entry["loss"] for entry in state.log_history if "loss" in entry}
            for name in ("train_loss", "total_flos", "train_samples_per_second"):
                logs.pop(name, None)
            if losses:
                logs["train_loss"] = float(np.average([*losses.values()], weights=np.diff([0, *losses])))
            logs["train_steps_per_second"] = (state.global_step - self.first_step) / max(logs["train_runtime"], 1e-4)


def train(recipe: Recipe, args: TrainingArguments, **trainer_options: Any) -> LoopedTransformer:
    """Train, saving checkpoints in `args.output_dir`. The model and `all_results.json` follow only on success."""
    output_directory = Path(args.output_dir)
    with ProcessGroup.from_launcher(args.device).lock_directory(output_directory):
        checkpoint = resolve_checkpoint(recipe, args)
        set_seed(args.seed)
        trainer = LinsysTrainer(build_model(recipe), recipe, args, **trainer_options)
        trainer.callback_handler.callbacks.insert(1, _LossLogCallback())  # After the flow, before reporters.
        trainer.accelerator.wait_for_everyone()  # Every rank checks the directory before one writes to it.
        if checkpoint is None and args.save_strategy != "no":
            trainer.initial_model = trainer.copy_model()
        metrics = trainer.train(resume_from_checkpoint=checkpoint).metrics | trainer.evaluate()
        metrics |= {"steps": trainer.state.global_step, "world_size": args.world_size}
        trainer.save_model_and_reports(output_directory, {"all_results.json": metrics})
    return trainer.copy_model()
