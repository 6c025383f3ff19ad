import csv
import json
from itertools import count, islice

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import pipeline

from kuramoto_hf import cli
from kuramoto_hf.cli import predict
from kuramoto_hf.data.records import PreprocessingStats
from kuramoto_hf.data.source import Source
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.inference.predict import (
    BUFFER_BATCHES,
    MAX_PADDING,
    MIN_TOKEN_BUDGET,
    iter_token_batches,
    predict_sources,
)
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny
from tests.kuramoto.results import predict_file

pytestmark = pytest.mark.usefixtures("skip_improvement_check")

# The model, the records, and the target column, which the input of `predict` lacks.
TASKS = {
    "pairs": ("llama", tiny.make_pair_records(), "completion"),
    "seq2seq": ("t5", tiny.make_pair_records(), "completion"),
    "classes": ("bert", tiny.make_classification_records(), "label"),
    "tags": ("bert", tiny.make_tagging_records(), "ner_tags"),
    "questions": ("bert", tiny.make_question_records(), "answers"),
    "scores": ("bert", tiny.make_regression_records(), "score"),
    "multiple labels": ("bert", tiny.make_multi_label_records(), "labels"),
}


@pytest.fixture
def run_predict(output_directory, tmp_path):
    """Run the command, and return the records of its output file."""

    def run_and_read(input_file, name, *flags):
        argv = [output_directory, "--input_file", input_file, "--output_file", tmp_path / name, *flags]
        predict.main([str(item) for item in argv])
        if name.endswith(".parquet"):
            return pq.read_table(tmp_path / name).to_pylist()
        with (tmp_path / name).open(encoding="utf-8", newline="") as lines:
            return list(csv.DictReader(lines) if name.endswith(".csv") else map(json.loads, lines))

    return run_and_read


@pytest.fixture
def classifier(finetune, skip_improvement_check, tmp_path):
    file = tiny.write_records(tmp_path / "train.csv", tiny.make_classification_records())
    finetune("bert", train_file=file, max_length=32)


@pytest.mark.parametrize("name", TASKS)
def test_each_record_gets_one_prediction_in_order_at_any_batch_size(finetune, run_predict, tmp_path, name):
    model, records, target = TASKS[name]
    finetune(model, train_file=tiny.write_records(tmp_path / "train.jsonl", records), max_steps=2)
    records = [{key: record[key] for key in record if key != target} for record in records[::-5]]
    records.insert(2, dict.fromkeys(records[0]))
    records = [{"id": index} | record for index, record in enumerate(records)]
    file = tiny.write_records(tmp_path / "new.jsonl", records)
    batched, unbatched = run_predict(file, "a.parquet"), run_predict(file, "b.jsonl", "--batch_size", 1)
    for record, output, expected in zip(records, batched, unbatched, strict=True):
        assert output.items() >= record.items()
        assert (output["prediction"] is None) == (record["id"] == 2)
        assert {key: cell for key, cell in output.items() if key in expected or cell is not None} == {
            key: pytest.approx(cell, abs=1e-4) if type(cell) is float else cell for key, cell in expected.items()
        }
        assert name == "scores" or record["id"] == 2 or 0 < output["confidence"] <= 1


def test_classifier_matches_pipeline_and_marks_long_and_empty_records(
    classifier, run_predict, output_directory, tmp_path, capsys
):
    texts = ["no no a", "=yes()", "", "maybe" * 20]
    file = tiny.write_records(tmp_path / "new.csv", [{"id": index, "text": text} for index, text in enumerate(texts)])
    outputs = run_predict(file, "out.csv")
    for output, expected in zip(
        outputs, pipeline("text-classification", str(output_directory))(texts[:2]), strict=False
    ):
        assert output["prediction"] == expected["label"]
        assert float(output["confidence"]) == pytest.approx(expected["score"], abs=1e-5)
    assert [output["text"] for output in outputs] == ["no no a", "'=yes()", "", texts[3]]
    assert [bool(output["prediction"]) for output in outputs] == [True, True, False, True]
    assert [output["truncated"] for output in outputs] == ["", "", "", "true"]
    assert "1 record(s): truncated" in capsys.readouterr().out

    for name, message in ("out.csv", "--overwrite"), ("out.xlsx", r"\.parquet"):
        with pytest.raises(UserError, match=message):
            run_predict(file, name)
    with pytest.raises(UserError, match="--output_prefix"):
        run_predict(tmp_path / "out.csv", "again.jsonl")
    again = run_predict(tmp_path / "out.csv", "again.jsonl", "--output_prefix", "new_")
    assert [output["text"] for output in again] == [output["text"] for output in outputs]
    assert again[1]["new_confidence"] == float(again[1]["confidence"])


def test_no_input_record_is_dropped_or_changed(classifier, run_predict, tmp_path):
    lines = [f"yes number {index}" for index in range(200)]
    cases = {
        "empty_cell.csv": ('text\nyes a\n""\nno b\n', ["yes a", "", "no b"]),
        "empty_row.csv": ("text,note\nyes a,\n,\nno b,\n", ["yes a", "", "no b"]),
        "total.csv": ("text,id\nyes a,1\ntext,id\ntotal,3\n", ["yes a", "text", "total"]),
        "cells.csv": ('text,id\n+44 20,1\n@me,2\n- item,3\n" a ",4\n', ["+44 20", "@me", "- item", " a "]),
        "lines.txt": ("\n".join(lines) + "\n", lines),
    }
    for name, (content, expected) in cases.items():
        (tmp_path / name).write_text(content)
        assert [output["text"] for output in run_predict(tmp_path / name, f"{name}.out.csv")] == expected, name


def test_input_is_read_one_buffer_at_a_time(classifier, output_directory):
    indices = count()
    source = Source("endless", lambda: ((f"line {index}", {"text": f"yes {index}"}) for index in indices))
    adapter = SavedAdapter({"model_name_or_path": str(output_directory), "batch_size": 2}, use_trained_precision=False)
    predictions = predict_sources(adapter, [source], PreprocessingStats())
    next(predictions)
    start = next(indices)
    assert len(list(islice(predictions, 2 * BUFFER_BATCHES))) == 2 * BUFFER_BATCHES
    assert next(indices) - start <= 2 * BUFFER_BATCHES + 1
    predictions.close()


@given(st.lists(st.integers(1, 300) | st.integers(1, 20_000)), st.integers(1, 32))
def test_batches_keep_the_order_within_the_token_budget(lengths, batch_size):
    lengths.sort(reverse=True)
    batches = [
        [each["length"] for each in batch] for batch in iter_token_batches(({"length": n} for n in lengths), batch_size)
    ]
    assert [length for batch in batches for length in batch] == lengths
    for batch in batches:
        assert 1 <= len(batch) <= batch_size
        assert len(batch) == 1 or len(batch) * batch[0] <= MIN_TOKEN_BUDGET
        assert batch[0] - batch[-1] <= MAX_PADDING
    if max(lengths, default=0) <= 256:
        assert all(len(batch) == batch_size for batch in batches[:-1])


def test_images_are_predicted_from_a_directory(finetune, run_predict, tmp_path):
    directory = tiny.write_images(tmp_path / "images", count=4)
    results = finetune("vit", train_file=directory, validation_file=directory)
    outputs = run_predict(directory, "out.jsonl")
    accuracy = sum(output["prediction"] == output["label"] for output in outputs) / 12
    assert accuracy == pytest.approx(results["eval_accuracy"])


def test_predict_matches_generate_and_marks_truncated_output(finetune, run_predict, output_directory, tmp_path, capsys):
    finetune(chat=True)
    file = tiny.write_records(tmp_path / "new.jsonl", [{"system": "Be brief.", "prompt": "red cat?"}])
    (output,) = run_predict(file, "out.jsonl", "--max_new_tokens", 6)
    assert output["truncated"] is True
    assert "1 record(s): generation reached the token limit" in capsys.readouterr().out

    def generate_text(*flags):
        greedy_flags = ["--temperature", "0", "--max_new_tokens", "6"]
        cli.main(["generate", str(output_directory), "--prompt", "red cat?", *greedy_flags, *flags])
        return capsys.readouterr().out.strip()

    assert generate_text("--system", "Be brief.") == output["prediction"] != generate_text()
    with pytest.raises(SystemExit):
        generate_text("--system", "Be brief.", "--raw")


def test_settle_steps_overrides_the_step_count(finetune, output_directory, tmp_path):
    file = tiny.write_records(tmp_path / "classes.jsonl", tiny.make_classification_records())
    finetune("bert", train_file=file, steps=3)
    default, same, fewer = (
        [prediction.confidence for prediction in predict_file(output_directory, file, *argv)]
        for argv in ([], ["--settle_steps", 3], ["--settle_steps", 1])
    )
    assert default == same != fewer
    with pytest.raises(UserError, match="steps must be an integer from 1"):
        predict_file(output_directory, file, "--settle_steps", 0)
