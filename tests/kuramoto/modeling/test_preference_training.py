"""At learning rate 0 the policy equals its reference, so TRL must report what it reports for LoRA."""

import math
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from kuramoto_hf import set_step_sampling
from kuramoto_hf.modeling import base
from tests.kuramoto.modeling.coupled import build_coupled_model
from tests.kuramoto.models import build_model, build_tokenizer, perturb

PAIRS = [{"prompt": f"w1{i} w2{i} w1{i}", "chosen": f" w0{i} w3{i}", "rejected": f" w3{i} w1{i}"} for i in range(4, 10)]
FLAGS = {"learning_rate": 0.0, "max_steps": 4, "logging_steps": 1, "bf16": False, "use_cpu": True}
FLAGS |= {"save_strategy": "no", "disable_tqdm": True, "per_device_train_batch_size": 4}


def build_policy(method):
    if method == "lora":
        return perturb(get_peft_model(build_model(), LoraConfig(task_type="CAUSAL_LM")))
    return build_coupled_model(coupling=method).float()


def train_and_get_logs(trainer, *names):
    trainer.train()
    return [[log[name] for log in trainer.state.log_history if name in log] for name in names]


@pytest.mark.parametrize("method", ["lora", "attention", "entity"])
def test_dpo_loss_is_ln_2_at_learning_rate_0(method, tmp_path):
    data, arguments = Dataset.from_list(PAIRS), DPOConfig(str(tmp_path), **FLAGS)
    trainer = DPOTrainer(build_policy(method), args=arguments, train_dataset=data, processing_class=build_tokenizer())
    losses, margins = train_and_get_logs(trainer, "loss", "rewards/margins")
    assert losses == pytest.approx([math.log(2)] * 4, abs=1e-5)
    assert margins == pytest.approx([0] * 4, abs=1e-5)


@pytest.mark.parametrize("method", ["lora", "attention", "entity"])
def test_grpo_has_no_divergence_or_clipping_at_learning_rate_0(method, tmp_path):
    def compute_rewards(completions, **unused):
        return [float(sum(map(ord, text))) for text in completions]

    options = {"beta": 0.04, "num_iterations": 2, "num_generations": 4, "max_completion_length": 4, "epsilon": 1e-3}
    data, arguments = Dataset.from_list(PAIRS).select_columns("prompt"), GRPOConfig(str(tmp_path), **FLAGS, **options)
    trainer = GRPOTrainer(build_policy(method), compute_rewards, arguments, data, processing_class=build_tokenizer())
    divergences, clipped = train_and_get_logs(trainer, "kl", "clip_ratio/region_mean")
    assert divergences == pytest.approx([0] * 4, abs=1e-6)
    assert clipped == [0] * 4


def test_sft_trainer_samples_step_counts_on_request(tmp_path):
    data = Dataset.from_dict({"text": [pair["prompt"] + pair["chosen"] for pair in PAIRS]})
    arguments = SFTConfig(str(tmp_path), **FLAGS)
    trainer = SFTTrainer(build_policy("attention"), arguments, train_dataset=data, processing_class=build_tokenizer())
    set_step_sampling(trainer.model, True)
    with mock.patch.object(base, "sample_training_schedule", wraps=base.sample_training_schedule) as sample:
        [losses] = train_and_get_logs(trainer, "loss")
    assert sample.call_count == 4 * 2  # Steps times blocks.
    assert torch.tensor(losses).isfinite().all()
