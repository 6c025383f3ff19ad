"""Only a head may be newly initialized. Missing backbone weights are an error in every loader."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForQuestionAnswering

from kuramoto_hf import inject_kuramoto, load_kuramoto
from linsys_hf._shared.errors import UserError
from tests.kuramoto.models import IDS, build_model, build_trained_model


@pytest.fixture
def base_path(tmp_path):
    build_model().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def delete_weight(directory, key):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    del tensors[key]
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def test_injection_rejects_a_backbone_that_a_prefix_mismatch_left_random(base_path):
    with pytest.raises(UserError, match=r"randomly initialized.*key_mapping"):
        inject_kuramoto(AutoModelForQuestionAnswering.from_pretrained(base_path))


def test_question_answering_adapter_reloads_with_the_pretrained_backbone(base_path, tmp_path):
    base = AutoModelForQuestionAnswering.from_pretrained(base_path, key_mapping={"^model.": "transformer."})
    model = build_trained_model(base)
    model.save_pretrained(tmp_path / "adapter")
    stored = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert all("kuramoto" in key or "qa_outputs" in key for key in stored)
    for load in (load_kuramoto, AutoModelForQuestionAnswering.from_pretrained):
        assert torch.equal(load(tmp_path / "adapter")(IDS).start_logits, model(IDS).start_logits)
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "adapter")(IDS)[0], base.transformer(IDS)[0])


@pytest.mark.parametrize("load", [load_kuramoto, AutoModelForCausalLM.from_pretrained])
@pytest.mark.parametrize("key", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_loading_rejects_an_incomplete_base_even_without_check_base(base_path, tmp_path, load, key):
    build_trained_model(AutoModelForCausalLM.from_pretrained(base_path)).save_pretrained(tmp_path / "adapter")
    delete_weight(base_path, key)
    with pytest.raises(UserError, match=key):
        load(tmp_path / "adapter", check_base=False)


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForCausalLM])
def test_new_backbone_module_must_be_listed_in_modules_to_save(base_path, tmp_path, auto_class):
    delete_weight(base_path, "model.norm.weight")
    with pytest.raises(UserError, match=r"norm\.weight"):
        inject_kuramoto(auto_class.from_pretrained(base_path))
    model = build_trained_model(auto_class.from_pretrained(base_path), modules_to_save=["norm"])
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(load_kuramoto(tmp_path / "adapter")(IDS)[0], model(IDS)[0])
