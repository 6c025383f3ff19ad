"""Labels, the problem type and special tokens belong to their adapter."""

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from kuramoto_hf import load_kuramoto
from tests.kuramoto.models import IDS, build_trained_model

SETTINGS = {
    "first": {"id2label": {0: "cold", 1: "warm"}, "problem_type": "multi_label_classification"},
    "second": {"id2label": {0: "idle", 1: "busy"}, "problem_type": "single_label_classification"},
    "unnamed": {"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "problem_type": None},
}


@pytest.fixture
def classifiers(base_directory, tmp_path):
    for name, settings in SETTINGS.items():
        base = AutoModelForSequenceClassification.from_pretrained(base_directory, **settings)
        build_trained_model(base).save_pretrained(tmp_path / name)
    return tmp_path


def get_settings(model):
    assert model.config.label2id == {label: index for index, label in model.config.id2label.items()}
    return {"id2label": model.config.id2label, "problem_type": model.config.problem_type}


@pytest.mark.parametrize("load", [load_kuramoto, AutoModelForSequenceClassification.from_pretrained])
@pytest.mark.parametrize("other", ["second", "unnamed"])
def test_labels_follow_the_active_adapter(classifiers, load, other):
    model = load(classifiers / "first")
    model.load_adapter(str(classifiers / other), adapter_name="other")
    for adapter_name, expected in [("default", "first"), ("other", other)] * 2:
        model.set_adapter(adapter_name)
        assert get_settings(model) == SETTINGS[expected]
    model.delete_adapter("other")
    model.set_adapter("default")
    assert get_settings(model) == SETTINGS["first"]


def test_each_adapter_is_saved_with_its_own_labels_and_their_edits(classifiers, tmp_path):
    model = load_kuramoto(classifiers / "first")
    model.load_adapter(classifiers / "second", "other")
    assert get_settings(model) == SETTINGS["first"]
    model.config.id2label[0] = "freezing"
    model.set_adapter("other")
    model.save_pretrained(tmp_path / "both")
    assert load_kuramoto(tmp_path / "both").config.id2label == {0: "freezing", 1: "warm"}
    assert get_settings(load_kuramoto(tmp_path / "both/other")) == SETTINGS["second"]


def test_unload_restores_the_labels_of_the_base(classifiers, base_directory):
    base = AutoModelForSequenceClassification.from_pretrained(base_directory)
    assert get_settings(load_kuramoto(classifiers / "first", base).unload()) == SETTINGS["unnamed"]


def test_eos_tokens_follow_the_active_adapter_and_are_merged_in_a_mixed_batch(base_directory, tmp_path):
    model = build_trained_model(AutoModelForCausalLM.from_pretrained(base_directory), task_type="CAUSAL_LM")
    first_token = model.generate(input_ids=IDS[:1], max_new_tokens=1)[0, -1].item()
    model.save_pretrained(tmp_path / "first")
    model.generation_config.eos_token_id = first_token
    model.save_pretrained(tmp_path / "second")
    model = load_kuramoto(tmp_path / "first")
    model.load_adapter(tmp_path / "second", "other")

    def count_new_tokens(**options):
        return model.generate(input_ids=IDS[:1], max_new_tokens=2, **options).shape[1] - IDS.shape[1]

    assert [count_new_tokens(), count_new_tokens(adapter_names=["other"]), count_new_tokens()] == [2, 1, 2]
    model.set_adapter("other")
    assert count_new_tokens() == 1
