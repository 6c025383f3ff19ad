"""The program of each of two processes. It runs several jobs, because launching takes longer than any of them."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from kuramoto_hf.training.arguments import parse_finetune_arguments
from kuramoto_hf.training.job import open_job
from kuramoto_hf.training.run import TrainingRun
from kuramoto_hf.training.trainer import TaskTrainer
from tests.kuramoto.results import run_finetune


def stop_one_process(argv):
    compute = TaskTrainer.compute_loss

    def send_signal_then_call(trainer, *args, **kwargs):
        if trainer.state.global_step == 1 and distributed.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return compute(trainer, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):  # noqa: PT012
        patch.setattr(TaskTrainer, "compute_loss", send_signal_then_call)
        run_finetune(argv)


def train_sharded(argv):
    """accelerate shards only on GPUs, so this takes the update itself and leaves the saving to the trainer."""
    with open_job(parse_finetune_arguments(argv)) as job:
        model = job.load_model()
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module, mesh=mesh)
        trainer = job.create_trainer(model)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        assert distributed.get_world_size() == 2
        assert all(isinstance(weight, DTensor) for weight in trained)
        job.task.compute_losses(model.eval(), job.task.collate(list(job.splits.validation))).mean().backward()
        torch.optim.SGD(trained, 0.01).step()
        trainer.save_model()


if __name__ == "__main__":
    TrainingRun.check_improvement = lambda *_: None  # These runs compare updates, and are too short to learn.
    for name, argv in json.loads(Path(sys.argv[1]).read_text()):
        {"run": run_finetune, "stop": stop_one_process, "shard": train_sharded}[name](argv)
        distributed.barrier()
    distributed.destroy_process_group()
