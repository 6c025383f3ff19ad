"""A Trainer that samples its data, varies the loop count, and scores whole answers."""

import contextlib
import json
import operator
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from linsys_hf._shared.atomic_write import write_directory_atomically
from linsys_hf._shared.cards import CARD_FILENAME
from linsys_hf._shared.cuda_graphs import MAX_GRAPH_ELEMENTS, CudaGraphFunction, has_hooks
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.muon import MuonWithAdamW
from linsys_hf.modeling.compilation import CompiledFunction
from linsys_hf.modeling.evaluation import evaluate
from linsys_hf.modeling.fixed_point import resolve_batch_size
from linsys_hf.modeling.pretrained import LoopedTransformer
from linsys_hf.modeling.solving import pad_slot_states
from linsys_hf.training.batches import BatchDataset
from linsys_hf.training.recipe import Recipe
from linsys_hf.training.record import INITIAL_CHECKPOINT, RECORD_FILENAME, build_run_record

# Trainer writes these after the weights. Old ones must not validate a checkpoint whose save was interrupted.
_TRAINER_STATE_FILES = ("trainer_state.json", "optimizer.pt", "scheduler.pt")


class LinsysTrainer(Trainer):
    def __init__(self, model: LoopedTransformer, recipe: Recipe, args: TrainingArguments, **options: Any) -> None:
        self.recipe = recipe
        # If set, it is written as checkpoint-0 with the first save, so that a run that fails earlier leaves no files.
        self.initial_model: LoopedTransformer | None = None
        # Other compilation modes may capture their own graphs, and a graph would bypass DDP's gradient hooks.
        use_graphs = args.torch_compile_mode in (None, "default") and args.world_size == 1
        # The tolerance allows for the nondeterministic backward pass of attention in half precision.
        self.graphed_gradients = CudaGraphFunction(self._compute_flat_gradients, use_graphs, tolerance=1e-2)
        if args.torch_compile:  # The loop count changes at each step, so one loop is compiled instead of the model.
            compile_options = {"backend": args.torch_compile_backend or "inductor", "mode": args.torch_compile_mode}
            model.loop = CompiledFunction(model.loop, **compile_options)  # type: ignore[assignment]
        args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
        args._n_gpu = min(args.n_gpu, 1)  # Disables DataParallel. Several GPUs require a launcher.
        dataset = BatchDataset(recipe, args.seed, args.max_steps)
        # Trainer requires an evaluation dataset, although `evaluate` samples its own.
        super().__init__(model, args, train_dataset=dataset, eval_dataset=range(recipe.eval_systems), **options)

    def get_train_dataloader(self) -> DataLoader:
        worker_count = self.args.dataloader_num_workers
        return DataLoader(self.train_dataset, collate_fn=operator.itemgetter(0), num_workers=worker_count)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.recipe.muon and self.optimizer is None:  # type: ignore[has-type]
            groups: list[dict[str, Any]] = [
                {"params": [weight for weight in self.model.block.parameters() if weight.ndim == 2], "muon": True},
                {"params": [self.model.wte.weight]},
                {"params": [weight for weight in self.model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
            ]
            betas, epsilon = (self.args.adam_beta1, self.args.adam_beta2), self.args.adam_epsilon
            self.optimizer = MuonWithAdamW(groups, self.args.learning_rate, betas, epsilon, self.args.weight_decay)
        return super().create_optimizer(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Accumulate the gradients of this rank's part of the batch, in micro-batches that fit in the CPU's cache."""
        model.train()
        batch, recipe, device = self._prepare_inputs(inputs), self.recipe, self.args.device
        generator = torch.Generator(device).manual_seed(batch["noise_seed"])
        noise = torch.randn(
            recipe.batch_size, recipe.num_unknowns, recipe.hidden_size, generator=generator, device=device
        )
        tensors = [recipe.init_std * noise, *(batch[key] for key in ("input_ids", "labels", "hints") if key in batch)]
        tensors = [tensor[self.args.process_index :: self.args.world_size] for tensor in tensors]
        # A run with fewer loops than the mean is not expected to have converged.
        is_long = batch["loops"] >= (recipe.mean_loops or recipe.num_loops)
        penalize_movement = (
            recipe.convergence_weight > 0 and is_long and self.state.global_step >= recipe.curriculum_steps
        )

        token_count = batch["input_ids"].shape[1]
        micro_batch_size = resolve_batch_size(recipe.micro_batch_size, (token_count, recipe.hidden_size), device)
        micro_batch_count = -(-len(tensors[0]) // micro_batch_size)
        total_loss = torch.zeros((), device=device)
        for index, micro_batch in enumerate(zip(*(t.tensor_split(micro_batch_count) for t in tensors), strict=True)):
            options = {"loops": batch["loops"], "penalize_movement": penalize_movement}
            if self._can_use_cuda_graph(micro_batch[1].numel() * recipe.hidden_size):
                loss, flat_gradients = self.graphed_gradients(*micro_batch, **options)
                self._accumulate_gradients(flat_gradients)
            else:
                with contextlib.nullcontext() if index == micro_batch_count - 1 else self.accelerator.no_sync(model):
                    self.accelerator.backward(loss := self._compute_scaled_loss(model, *micro_batch, **options))
            total_loss += loss.detach()
        return total_loss

    def _compute_scaled_loss(
        self,
        model: nn.Module,
        slot_states: Tensor,
        input_ids: Tensor,
        labels: Tensor,
        hints: Tensor | None = None,
        *,
        loops: int,
        penalize_movement: bool,
    ) -> Tensor:
        """Return the loss of a micro-batch, scaled so that averaging over ranks gives the mean over the batch."""
        output = model(
            input_ids,
            loops=loops,
            initial_state=pad_slot_states(slot_states, input_ids.shape[1]),
            labels=labels,
            output_hidden_states=penalize_movement,
            skip_padding_check=True,
        )
        loss = output.loss
        if hints is not None:
            loss = loss + self.recipe.hint_weight * F.cross_entropy(output.logits.flatten(0, 1), hints.flatten())
        if penalize_movement:
            before, after = output.hidden_states[-2:]
            loss = loss + self.recipe.convergence_weight * ((after - before).norm(dim=-1) / after.norm(dim=-1)).mean()
        return loss * (len(input_ids) * self.args.world_size / self.recipe.batch_size)

    def _can_use_cuda_graph(self, element_count: int) -> bool:
        return (
            self.args.device.type == "cuda"
            and self.graphed_gradients.is_enabled
            and element_count <= MAX_GRAPH_ELEMENTS
            and self.accelerator.scaler is None
            and not (self.model.block.gradient_checkpointing or has_hooks(self.model))
        )

    def _list_trainable_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def _compute_flat_gradients(self, *micro_batch: Tensor, **options: Any) -> Sequence[Tensor]:
        loss = self._compute_scaled_loss(self.model, *micro_batch, **options)
        gradients = torch.autograd.grad(loss, self._list_trainable_parameters())
        return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def _accumulate_gradients(self, flat_gradients: Tensor) -> None:
        parameters = self._list_trainable_parameters()
        gradients = flat_gradients.split([parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            gradient = gradient.view_as(parameter)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def copy_model(self) -> LoopedTransformer:
        """Return the model as it would be loaded from a checkpoint, without autocast or compilation."""
        with torch.random.fork_rng(devices=[]):
            model = LoopedTransformer(self.model.config)
        model.load_state_dict(self.model.state_dict())
        return model.to(self.model.device).eval()

    def evaluate(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> dict[str, float]:
        """Compute whole-answer accuracy on a fixed sample of the test split. Every rank gets the same metrics."""
        evaluation = evaluate(self.copy_model(), self.recipe.eval_systems, self.recipe.num_loops, progress=False)
        names = ("accuracy", "substitution_accuracy", "elimination_accuracy")
        metrics = {f"{metric_key_prefix}_{name}": values[0] for name in names if (values := getattr(evaluation, name))}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        self.save_model_and_reports(Path(output_dir or self.args.output_dir), {})

    def save_model_and_reports(self, directory: Path, reports: dict[str, Any]) -> None:
        """Save the model, the run record and `reports`. Trainer would pickle its arguments, including the Hub token."""
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise UserError(
                f"The weights are not finite at step {self.state.global_step}. Try a lower --learning_rate."
            )
        if not self.args.should_save:
            return
        if self.initial_model is not None:
            self._write_model(self.initial_model, Path(self.args.output_dir, INITIAL_CHECKPOINT), {})
            self.initial_model = None
        self._write_model(self.model, directory, reports)

    def _write_model(self, model: LoopedTransformer, directory: Path, reports: dict[str, Any]) -> None:
        with write_directory_atomically(directory, _TRAINER_STATE_FILES) as staging_directory:
            if (directory / CARD_FILENAME).exists():  # So that `save_pretrained` keeps the user's edits.
                shutil.copy(directory / CARD_FILENAME, staging_directory)
            model.save_pretrained(staging_directory)
            for filename, report in (reports | {RECORD_FILENAME: build_run_record(self.recipe, self.args)}).items():
                (staging_directory / filename).write_text(json.dumps(report, indent=1) + "\n")
