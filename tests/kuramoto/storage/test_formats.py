import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftConfig, get_peft_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
)

from kuramoto_hf import KuramotoConfig, load_kuramoto, settle_steps
from kuramoto_hf.tuner.export import export_model
from tests.kuramoto.models import IDS, build_model, build_trained_model, compute_logits, perturb

SAMPLES = Path(__file__).parent / "samples"


def read_expected_logits(sample):
    return torch.tensor(json.loads((sample / "logits.json").read_text()))


def test_format_1_classifier_loads_with_its_outputs_and_labels():
    base = AutoModelForSequenceClassification.from_pretrained(SAMPLES / "base", num_labels=3)
    model = load_kuramoto(SAMPLES / "format-1", base)
    torch.testing.assert_close(compute_logits(model), read_expected_logits(SAMPLES / "format-1"))
    assert model.config.id2label == {0: "no", 1: "maybe", 2: "yes"}


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("format-*-*")), ids=lambda path: path.name)
def test_every_released_format_reproduces_its_outputs_and_saves_again(sample, hub, tmp_path):
    hub.publish("tester/causal", SAMPLES / "causal")
    model = load_kuramoto(sample)
    torch.testing.assert_close(compute_logits(model)[:, -2:], read_expected_logits(sample), atol=2e-5, rtol=0)
    assert PeftConfig.from_pretrained(str(sample)).settings == model.peft_config["default"].settings
    torch.testing.assert_close(
        AutoModel.from_pretrained(copy_with_loader_config(sample, tmp_path))(IDS)[0], model.model.model(IDS)[0]
    )
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(compute_logits(load_kuramoto(tmp_path / "again")), compute_logits(model))
    with pytest.raises(ValueError, match="differs"):
        load_kuramoto(sample, perturb(AutoModelForCausalLM.from_pretrained("tester/causal")))


@pytest.mark.parametrize("attention", ["causal", "bidirectional"])
@torch.no_grad()
def test_format_3_entity_coupling_reproduces_its_outputs(attention, hub):
    hub.publish("tester/causal", SAMPLES / "causal")
    model, stored = load_kuramoto(SAMPLES / "entity-3"), json.loads((SAMPLES / "entity-3" / "logits.json").read_text())
    logits = model(torch.tensor(stored["input_ids"]), is_causal=attention == "causal").logits
    torch.testing.assert_close(logits[:, -4:, :8], torch.tensor(stored[attention]), atol=5e-5, rtol=0)


@torch.no_grad()
def test_format_3_match_coupling_reproduces_its_outputs_also_as_remote_code(hub, private_modules_cache, tmp_path):
    hub.publish("tester/encoder", SAMPLES / "encoder")
    model, stored = load_kuramoto(SAMPLES / "match-3"), json.loads((SAMPLES / "match-3" / "logits.json").read_text())
    export_model(model, tmp_path)
    for each in model, AutoModelForQuestionAnswering.from_pretrained(tmp_path, trust_remote_code=True):
        logits = each(torch.tensor(stored["input_ids"])).start_logits
        torch.testing.assert_close(logits, torch.tensor(stored["start_logits"]), atol=5e-5, rtol=0)


def copy_with_loader_config(sample, tmp_path):
    """The samples leave out the remote code, and the config.json that names it."""
    directory = shutil.copytree(sample, tmp_path / "copy")
    (directory / "config.json").write_text('{"model_type": "kuramoto"}')
    return directory


def test_missing_settings_take_their_defaults(tmp_path):
    model = build_trained_model()
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "adapter_config.json").read_text())
    del stored["couple_tokens"], stored["dt"], stored["base"]["generation_config"]
    (tmp_path / "adapter_config.json").write_text(json.dumps(stored))
    assert torch.equal(compute_logits(load_kuramoto(tmp_path, build_model())), compute_logits(model))


def test_saving_changes_no_config(tmp_path):
    model = build_trained_model()
    model.get_base_model().model.norm.weight.data += 1
    before = copy.deepcopy((model.peft_config, model.kuramoto_state))
    model.save_pretrained(tmp_path)
    assert (model.peft_config, model.kuramoto_state) == before


@pytest.mark.parametrize("layers", [range(2), slice(2), np.arange(2), {0, 1}, (range(-4, -3), "1"), iter([0, 1])])
def test_config_serializes_every_form_of_layers(layers, tmp_path):
    KuramotoConfig(layers=layers, H=np.int64(4)).save_pretrained(tmp_path)
    model = get_peft_model(build_model(), PeftConfig.from_pretrained(str(tmp_path)))
    assert model.peft_config["default"].layers == ["model.layers.0", "model.layers.1"]


@pytest.mark.parametrize("name", ["default", "coupled", "classifier"])
@pytest.mark.parametrize("loader", ["load_kuramoto", "auto_class"])
def test_adapters_of_release_0_3_0_reproduce_their_outputs(name, loader, hub):
    sample = SAMPLES / f"release-0.3.0-{name}"
    hub.publish("tester/causal", SAMPLES / "causal", json.loads((sample / "config.json").read_text())["revision"])
    auto_class = AutoModelForSequenceClassification if name == "classifier" else AutoModelForCausalLM
    model = load_kuramoto(sample) if loader == "load_kuramoto" else auto_class.from_pretrained(sample)
    expected = json.loads((sample / "logits.json").read_text())
    torch.testing.assert_close(compute_logits(model), torch.tensor(expected["default"]), atol=2e-5, rtol=0)
    with settle_steps(model, 5):
        torch.testing.assert_close(compute_logits(model), torch.tensor(expected["5_steps"]), atol=2e-5, rtol=0)
    if name == "classifier":
        assert model.config.id2label == {0: "no", 1: "maybe", 2: "yes"}


def test_export_of_format_1_runs_its_own_code_and_exports_again(tmp_path, private_modules_cache):
    directory = shutil.copytree(SAMPLES / "export-1", tmp_path / "first")
    (directory / "modeling_kuramoto.txt").rename(directory / "modeling_kuramoto.py")
    expected = json.loads((SAMPLES / "release-0.3.0-default/logits.json").read_text())
    first = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    export_model(first, tmp_path / "second")
    for model in (first, AutoModelForCausalLM.from_pretrained(tmp_path / "second", trust_remote_code=True)):
        torch.testing.assert_close(compute_logits(model), torch.tensor(expected["default"]), atol=2e-5, rtol=0)
        with settle_steps(model, 5):
            torch.testing.assert_close(compute_logits(model), torch.tensor(expected["5_steps"]), atol=2e-5, rtol=0)
