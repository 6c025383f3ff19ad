"""Every way of setting the step count equals the `settle_steps` context manager."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig, pipeline

from kuramoto_hf import load_kuramoto, settle_steps
from linsys_hf._shared.errors import UserError
from tests.kuramoto.models import IDS, build_model, build_tokenizer, build_trained_model, compute_logits

STEPS = 7
GENERATION_OPTIONS = {"input_ids": IDS, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}


def compute_expected_logits(model):
    with settle_steps(model, STEPS):
        expected = compute_logits(model)
    assert not torch.allclose(expected, compute_logits(model))
    return expected


def load_with_transformers(directory, **options):
    (model := build_model()).load_adapter(str(directory), **options)
    return model


def load_as_second_adapter(directory, **options):
    (model := build_trained_model(layers=[0])).load_adapter(directory, "other", **options)
    model.set_adapter("other")
    return model


LOADERS = {
    "load_kuramoto": load_kuramoto,
    "auto_class": AutoModelForCausalLM.from_pretrained,
    "peft_model": lambda directory, **options: PeftModel.from_pretrained(build_model(), directory, **options),
    "peft_load_adapter": load_as_second_adapter,
    "transformers_load_adapter": load_with_transformers,
}


@pytest.mark.parametrize("loader", LOADERS)
def test_loaders_accept_and_validate_the_step_count(loader, base_directory, tmp_path):
    model = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory))
    model.save_pretrained(tmp_path / "adapter")
    for keyword in ("steps", "settle_steps"):
        loaded = LOADERS[loader](tmp_path / "adapter", **{keyword: STEPS})
        assert torch.equal(compute_logits(loaded), compute_expected_logits(model))
    for invalid in ({"steps": 0}, {"steps": "7"}, {"steps": 3, "settle_steps": 4}):
        with pytest.raises(UserError, match="steps"):
            LOADERS[loader](tmp_path / "adapter", **invalid)


@torch.no_grad()
@pytest.mark.parametrize("settings", [{}, {"couple_tokens": True, "task_type": "CAUSAL_LM"}])
def test_forward_argument_applies_to_one_call(settings):
    model = build_trained_model(**settings)
    default, expected = compute_logits(model), compute_expected_logits(model)
    for entry in (model, model.get_base_model(), pickle.loads(pickle.dumps(model))):
        assert torch.equal(entry(IDS, settle_steps=STEPS).logits, expected)
        assert torch.equal(entry(IDS, settle_steps=None).logits, default)
    with pytest.raises(IndexError):
        model(IDS + 100, settle_steps=STEPS)
    assert torch.equal(compute_logits(model), default)
    with pytest.raises(UserError, match="settle_steps=7"):
        model(IDS, steps=STEPS)


def test_forward_argument_does_not_leak_between_threads():
    model, step_counts = build_trained_model(), [1, None, 5, 9] * 4

    def compute(steps):
        return model(IDS, settle_steps=steps).logits.tolist()

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(compute, step_counts)) == list(map(compute, step_counts))


@pytest.mark.parametrize("settings", [{}, {"couple_tokens": True, "task_type": "CAUSAL_LM"}])
def test_generate_accepts_the_step_count_as_argument_and_in_a_generation_config(settings):
    model = build_trained_model(**settings)

    def generate_logits(**options):
        return torch.stack(model.generate(**GENERATION_OPTIONS, **options).logits)

    with settle_steps(model, STEPS):
        expected = generate_logits()
    assert not torch.allclose(generate_logits(), expected)
    assert torch.equal(generate_logits(settle_steps=STEPS), expected)
    assert torch.equal(generate_logits(generation_config=GenerationConfig(settle_steps=STEPS)), expected)


def test_continuous_batching_rejects_a_step_count_per_call():
    model = build_trained_model()
    with pytest.raises(UserError, match="continuous batching"):
        model.generate_batch(IDS.tolist(), GenerationConfig(settle_steps=STEPS))
    with pytest.raises(UserError, match="continuous batching"):
        model.generate(input_ids=IDS, cache_implementation="paged", settle_steps=STEPS)


def test_pipelines_accept_the_step_count_on_creation_and_per_call(base_directory, tmp_path):
    model = build_trained_model(AutoModelForSequenceClassification.from_pretrained(base_directory))
    for part in (model, build_tokenizer()):
        part.save_pretrained(directory := str(tmp_path / "adapter"))
    text, build_pipeline = "w03 w09 w04", partial(pipeline, "text-classification", directory, function_to_apply="none")
    classify = build_pipeline()
    with settle_steps(classify.model, STEPS):
        expected = classify(text)
    assert classify(text, settle_steps=STEPS) == expected != classify(text)
    assert list(classify((text for _ in range(2)), settle_steps=STEPS)) == expected * 2
    for options in ({"settle_steps": STEPS}, {"steps": STEPS}, {"model_kwargs": {"steps": STEPS}}):
        assert build_pipeline(**options)(text) == expected
    assert build_pipeline(settle_steps=1)(text, settle_steps=STEPS) == expected
