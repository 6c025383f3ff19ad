import re

import pytest
from huggingface_hub import ModelCard

from tests.kuramoto import tiny

TWO_TEXTS = [
    {"premise": record["text"], "hypothesis": "a", "label": record["label"]}
    for record in tiny.make_classification_records()
]
TASKS = {
    "pairs": ("llama", tiny.make_pair_records(), {"prompt_template": "Q: {prompt} ```'\""}, "text-generation"),
    "chat": ("llama", tiny.make_pair_records(), {"chat": True}, "text-generation"),
    "seq2seq": ("t5", tiny.make_pair_records(), {}, "text-generation"),
    "two texts": ("bert", TWO_TEXTS, {}, "text-classification"),
    "several labels": ("bert", tiny.make_multi_label_records(), {}, "text-classification"),
    "tokens": ("bert", tiny.make_tagging_records(), {}, "token-classification"),
    "questions": ("bert", tiny.make_question_records(), {}, "question-answering"),
    "images": ("vit", None, {}, "image-classification"),
}


@pytest.mark.parametrize("name", TASKS)
def test_pushed_card_has_the_task_the_metrics_and_a_working_snippet(
    hub, models, finetune, skip_improvement_check, tmp_path, monkeypatch, capsys, name
):
    model, records, overrides, tag = TASKS[name]
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    hub.publish("someone/base", models / model)
    file = (
        tiny.write_records(tmp_path / "records.jsonl", records)
        if records
        else tiny.write_images(tmp_path / "images", count=4)
    )
    hub_flags = {"model_name_or_path": "someone/base", "push_to_hub": True, "hub_model_id": "someone/blocks"}
    results = finetune(train_file=file, max_steps=1, **hub_flags, **overrides)

    card = ModelCard(hub.repos["someone/blocks"].files["README.md"].decode())
    assert card.data.pipeline_tag == tag
    assert len(card.data.eval_results) > 1
    assert all(each.metric_value == results[f"eval_{each.metric_type}"] for each in card.data.eval_results)
    assert ("maybe" in card.text) == (name == "two texts")
    assert str(tmp_path) not in card.content
    capsys.readouterr()
    exec(re.search(r"(?ms)^(`{3,})python\n(REPO = .*?)^\1$", card.text)[2], {})
    assert capsys.readouterr().out
