"""`evaluate` applies the stored specification, and so repeats the validation of training."""

import csv
import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from kuramoto_hf.inference.arguments import DATA_FLAGS
from kuramoto_hf.preprocessing.arguments import DataArguments
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny
from tests.kuramoto.results import predict_file, read_json, run_evaluate

PAIRS = [
    {"question": record["prompt"], "context": f"Café {record['prompt'][:5]}", "answer": record["completion"]}
    for record in tiny.make_pair_records()
]
CLASSES = [
    {"sentence": record["text"], "question": "Which wörd?", "label": "?" if index % 5 == 1 else record["label"]}
    for index, record in enumerate(tiny.make_classification_records())
]
CHATS = [
    {"system": "Be brief.", "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]}
    for prompt, reply in (record.values() for record in tiny.make_pair_records())
]
PAIR_OPTIONS = {
    "prompt_column": [["question", "context"], ["context", "question"], ["question"]],
    "completion_column": ["answer"],
    "prompt_template": ["Q: {prompt} A:"],
}
# The model, the records, the required flags, and the values of the optional flags.
CASES = {
    "pairs": ("llama", PAIRS, {"completion_column": "answer"}, PAIR_OPTIONS | {"max_length": [50]}),
    "ignored context": ("llama", PAIRS, {"ignore_columns": "context"}, {"chat": [True], "dtype": ["bfloat16"]}),
    "chat pairs": ("llama", PAIRS, {"chat": True, "completion_column": "answer"}, PAIR_OPTIONS),
    "chats": ("llama", CHATS, {}, {"ignore_columns": ["system"], "chat_template": ["plain"]}),
    "text": ("gpt2", PAIRS, {"text_column": "answer"}, {"text_column": [["answer", "context"]], "max_length": [32]}),
    "seq2seq": ("t5", PAIRS, {"completion_column": "answer"}, PAIR_OPTIONS | {"num_beams": [2]}),
    "classes": (
        "bert",
        CLASSES,
        {"missing_labels": "?"},
        {"text_column": [["sentence", "question"], ["sentence"]], "max_length": [12], "ignore_columns": ["question"]},
    ),
    "tags": ("bert", tiny.make_tagging_records(), {}, {"max_length": [14]}),
    "questions": ("llama", tiny.make_question_records(), {}, {"max_length": [30]}),
    "scores": (
        "bert",
        [record | {"score": 100 + record["score"]} for record in tiny.make_regression_records()],
        {},
        {"missing_labels": ["100.0"]},
    ),
    "multiple labels": ("bert", tiny.make_multi_label_records(), {}, {"max_length": [4]}),
}
COMMON_OPTIONS = {"seed": [7], "data_seed": [3], "max_eval_samples": [5], "per_device_eval_batch_size": [3]}


def write_file(path, records, encoding="utf-8", has_header=True):
    if path.suffix != ".csv":
        return tiny.write_records(path, records)
    with path.open("w", encoding=encoding, newline="") as file:
        rows = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values()] for record in records]
        csv.writer(file).writerows([list(records[0])] * has_header + rows)
    return path


def assert_same_metrics(results, expected):
    names = {key.removeprefix("base_") for key in expected if key.startswith("base_")}
    assert results.keys() >= names | {f"base_{name}" for name in names} | {"eval_samples"}
    assert results["eval_loss"] != results["base_eval_loss"]
    assert results == pytest.approx({key: expected[key] for key in results}, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=3, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_evaluate_reproduces_validation_metrics(finetune, skip_improvement_check, tmp_path_factory, name, data):
    model, records, flags, options = CASES[name]
    strategies = {flag: st.sampled_from(values) for flag, values in (options | COMMON_OPTIONS).items()}
    flags = flags | data.draw(st.fixed_dictionaries({}, optional=strategies))
    suffix, encoding, has_header = data.draw(
        st.just((".jsonl", None, True)) | st.tuples(st.just(".csv"), st.sampled_from([None, "utf-16"]), st.booleans())
    )
    flags |= {"encoding": encoding, "column_names": None if has_header else list(records[0])}
    directory = tmp_path_factory.mktemp("run")
    train = write_file(directory / f"train{suffix}", records, encoding or "utf-8", has_header)
    validation = write_file(directory / f"validation{suffix}", records[1::4], encoding or "utf-8", has_header)
    expected = finetune(
        model, train_file=train, validation_file=validation, output_dir=directory / "out", max_steps=1, **flags
    )
    (directory / "out" / "kuramoto_run.json").unlink()  # As on the hub.
    results = run_evaluate(directory / "out", validation, max_eval_samples=flags.get("max_eval_samples"))
    assert_same_metrics(results, expected)


def test_image_adapter_stores_its_specification(finetune, skip_improvement_check, output_directory, tmp_path):
    images = sorted(tiny.write_images(tmp_path / "images", count=4).glob("*/*.png"))
    file = tiny.write_records(tmp_path / "a.csv", [{"photo": path, "color": path.parent.name} for path in images])
    expected = finetune(
        "vit", train_file=file, validation_file=file, image_column="photo", label_column="color", seed=1
    )
    (output_directory / "kuramoto_run.json").unlink()
    assert_same_metrics(run_evaluate(output_directory, file), expected)


def test_resumed_run_keeps_the_initial_head_of_its_specification(finetune, skip_improvement_check, tmp_path):
    file = tiny.write_records(tmp_path / "scores.csv", CASES["scores"][1])
    finetune("bert", train_file=file, validation_file=file, save_steps=2, output_dir=tmp_path / "first")
    expected = finetune("bert", train_file=file, resume_from_checkpoint=tmp_path / "first" / "checkpoint-2")
    assert_same_metrics(run_evaluate(tmp_path / "out", file), expected)


def test_flags_override_the_specification_and_file_options_apply_only_where_needed(
    finetune, output_directory, tmp_path
):
    train = write_file(tmp_path / "train.csv", PAIRS, "cp1252", has_header=False)
    flags = {"encoding": "cp1252", "column_names": list(PAIRS[0]), "prompt_column": ["question", "context"]}
    expected = finetune(train_file=train, validation_file=train, **flags)
    for encoding, has_header in ("utf-8", True), ("utf-8", False), ("cp1252", True):
        file = write_file(tmp_path / "test.csv", PAIRS, encoding, has_header)
        assert_same_metrics(run_evaluate(output_directory, file), expected)
    for override in {"prompt_column": ["context", "question"]}, {"prompt_template": "Q: {prompt}"}, {"max_length": 40}:
        assert run_evaluate(output_directory, train, **override)["eval_loss"] != pytest.approx(expected["eval_loss"])


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("overrides", [{"prompt_column": ["question", "context"]}, {"ignore_columns": "context"}])
def test_version_1_keeps_the_columns_of_training(finetune, output_directory, tmp_path, overrides, has_record):
    file = tiny.write_records(tmp_path / "pairs.csv", PAIRS[::4])
    expected = finetune(train_file=file, validation_file=file, **overrides)
    config = read_json(path := output_directory / "tokenizer_config.json")
    stored = {"version": 1, "columns": config["kuramoto_task"]["columns"], "max_length": 256, "max_new_tokens": None}
    path.write_text(json.dumps(config | {"kuramoto_task": stored}))
    if not has_record:
        (output_directory / "kuramoto_run.json").unlink()
    assert_same_metrics(run_evaluate(output_directory, file), expected)


def test_every_data_argument_is_stored_or_only_selects_training_records():
    selection_arguments = {
        *("dry_run", "train_file", "validation_file", "dataset_train_split", "dataset_validation_split", "streaming"),
        *("streaming_megabytes", "validation_split_percentage", "max_train_samples", "max_eval_samples"),
    }
    assert {item.name for item in fields(DataArguments)} - DATA_FLAGS == selection_arguments


@pytest.fixture
def samples(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "training" / "stored", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(("run", "loss"), [("run", 5.3656), ("run-2", 5.3912), ("run-3", 5.3956)])
def test_sample_of_each_format_evaluates_and_predicts(samples, run, loss, has_record):
    adapter = Path(run, "checkpoint-2")
    if not has_record:
        (adapter / "kuramoto_run.json").unlink()
    assert run_evaluate(adapter, "pairs.jsonl")["eval_loss"] == pytest.approx(loss, abs=1e-3)
    assert len(predict_file(adapter, "pairs.jsonl", "--max_new_tokens", 2)) == 12


@pytest.mark.parametrize(("change", "message"), [({"version": 3}, "version 3"), ({"stride": 2}, "stride")])
def test_newer_or_unknown_specification_is_rejected(samples, change, message):
    config = read_json(path := Path("run-3/checkpoint-2/tokenizer_config.json"))
    path.write_text(json.dumps(config | {"kuramoto_task": config["kuramoto_task"] | change}))
    with pytest.raises(UserError, match=message):
        run_evaluate(path.parent, "pairs.jsonl")
