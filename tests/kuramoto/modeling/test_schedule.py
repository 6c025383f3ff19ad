import asyncio
import contextvars
import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Trainer, TrainingArguments

from kuramoto_hf import set_step_sampling, settle_steps
from kuramoto_hf.modeling.schedule import sample_training_schedule
from kuramoto_hf.ops.solver import compute_random_features
from tests.kuramoto.modeling.coupled import build_coupled_block, build_coupled_model, sample_token_ids
from tests.kuramoto.modeling.test_coupling import build_system
from tests.kuramoto.models import IDS, build_trained_model

H = torch.randn(1, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_each_thread_has_its_own_step_count():
    block, all_inside = build_coupled_block(), Barrier(3, timeout=30)

    def run_block(steps):
        with settle_steps(block, steps):
            all_inside.wait()
            result = block(H)
            all_inside.wait()
        return result

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(run_block, (1, 7))
        all_inside.wait()
        outside = block(H)
        all_inside.wait()
    torch.testing.assert_close([*results, outside, block(H)], [block(H, steps) for steps in (1, 7, 3, 3)])


def test_each_task_has_its_own_step_count():
    block = build_coupled_block()

    async def run_block(steps):
        with settle_steps(block, steps):
            await asyncio.sleep(0)
            return block(H)

    async def run_both():
        return await asyncio.gather(run_block(1), run_block(7))

    torch.testing.assert_close(asyncio.run(run_both()), [block(H, 1), block(H, 7)])


def test_deep_copy_inherits_only_the_open_context():
    block = build_coupled_block()
    with settle_steps(block, 7):
        copied = copy.deepcopy(block)
        within = copied(H)
    with settle_steps(block, 1):
        later = copied(H)
    torch.testing.assert_close((within, later, copied(H)), [block(H, steps) for steps in (7, 3, 3)])


def test_contexts_nest_and_do_not_affect_other_models():
    block, other = build_coupled_block(), build_coupled_block()
    copied = copy.deepcopy(block)
    with settle_steps(block, 7):
        with settle_steps(block, 1):
            inner = block(H)
        actual = inner, block(H), other(H), copied(H)
    torch.testing.assert_close(actual, [block(H, steps) for steps in (1, 7, 3, 3)])


@given(steps=st.integers(1, 40), grad_steps=st.integers(0, 12))
def test_training_samples_short_and_long_rollouts(steps, grad_steps):
    torch.manual_seed(0)
    counts, short = (
        [sample_training_schedule(steps, grad_steps).steps for _ in range(200)],
        min(grad_steps or steps, steps),
    )
    assert 1 <= min(counts) <= short
    assert 2 * steps <= max(counts) <= 3 * steps
    assert 70 < sum(count <= short for count in counts) < 130


def test_coupled_block_samples_only_in_training_mode_without_override():
    def sample_outputs(block):
        torch.manual_seed(0)
        return [block(H).sum().item() for _ in range(8)]

    block = build_coupled_block().train()
    assert len(set(sample_outputs(block))) > 2
    assert sample_outputs(block) == sample_outputs(block)
    with settle_steps(block, 5):
        assert len(set(sample_outputs(block))) == 1
    assert len(set(sample_outputs(block.eval()))) == 1


def test_drive_noise_does_not_depend_on_batching():
    block, h = build_coupled_block(H=16), torch.randn(8, 30, 6, dtype=torch.float64)

    def run_training_pass(part):
        torch.manual_seed(0)
        return block.train()(part)

    torch.testing.assert_close(run_training_pass(h), torch.cat([run_training_pass(part) for part in h.split(3)]))
    torch.manual_seed(0)
    assert not torch.allclose(
        block(h, sample_training_schedule(block.steps, block.grad_steps).steps), run_training_pass(h)
    )
    field = compute_random_features(build_system(block, h).drive, torch.randn(64, 64))
    assert (float(field.mean()), float(field.std())) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layers", [(0, 1), "model.layers.1.self_attn"])
def test_sampled_steps_give_equal_gradients_under_checkpointing(reentrant, layers):
    def compute_gradients(checkpointing):
        model, ids = build_coupled_model(layers=layers, width=16).train(), sample_token_ids(2, 6)
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        sum(model(input_ids=ids, labels=ids).loss for _ in range(3)).backward()
        return [weight.grad for weight in model.parameters() if weight.requires_grad]

    torch.testing.assert_close(compute_gradients(True), compute_gradients(False))


def test_stock_trainer_resumes_with_the_same_samples(tmp_path):
    def train_weights(directory, **resuming):
        arguments = TrainingArguments(directory, max_steps=5, save_steps=2, use_cpu=True, learning_rate=2e-4)
        examples = [{"input_ids": ids, "labels": ids} for ids in sample_token_ids(24, 6)]
        trainer = Trainer(build_coupled_model("gpt2").float(), arguments, train_dataset=examples)
        trainer.train(**resuming)
        return [weight for weight in trainer.model.parameters() if weight.requires_grad]

    whole = train_weights(tmp_path / "whole")
    resumed = train_weights(tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"))
    torch.testing.assert_close(resumed, whole, atol=1e-6, rtol=0)


def test_settle_steps_raises_where_checkpointing_repeats_the_block():
    model = build_trained_model(layers=["model.layers.1.self_attn"], width=16).train()
    with settle_steps(model, 7):
        model(input_ids=IDS)
        model.activation_checkpointing_enable()
        with pytest.raises(ValueError, match="Gradient checkpointing repeats"):
            model(input_ids=IDS)
        model.eval()(input_ids=IDS)


def test_task_that_outlives_its_context_ignores_the_contexts_of_others():
    block = build_coupled_block()
    with settle_steps(block, 7):
        task_context = contextvars.copy_context()
    with settle_steps(block, 1):
        actual = task_context.run(block, H)
    torch.testing.assert_close(actual, block(H))


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize(
    ("setting", "has_labels", "is_sampled"),
    [(None, True, True), (None, False, False), (True, False, True), (False, True, False)],
)
def test_model_samples_only_with_labels_unless_configured(family, setting, has_labels, is_sampled):
    model, ids = build_coupled_model(family), sample_token_ids(1, 5)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "t5" else {})
    expected = model(**inputs).logits
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout) or hasattr(module, "is_causal"):
            module.eval()
    set_step_sampling(model, setting)
    actual = model(**inputs, **({"labels": ids} if has_labels else {})).logits
    assert torch.equal(actual, expected) != is_sampled
