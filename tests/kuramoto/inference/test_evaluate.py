import gzip
import json

import pytest
from PIL import Image
from transformers import trainer_pt_utils

from kuramoto_hf import cli
from kuramoto_hf.inference import evaluate
from kuramoto_hf.inference.report import plot_results
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny
from tests.kuramoto.results import read_json, run_evaluate

RENAMED_PAIRS = [{"mr": record["prompt"], "ref": record["completion"]} for record in tiny.make_pair_records()]
FORMAT_FLAGS = {
    "prompt_column": "mr",
    "completion_column": "ref",
    "prompt_template": "Q: {prompt} A:",
    "max_length": 36,
}


def test_step_counts_are_reported_and_existing_files_are_kept(
    finetune, output_directory, tmp_path, pairs_file, capsys, monkeypatch
):
    finetune(steps=3)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    flags = {"settle_steps": [1, 3], "output_file": "metrics.json", "plot_file": "steps.png"}
    capsys.readouterr()
    results = run_evaluate(output_directory, pairs_file, **flags)
    assert sorted(path.name for path in (tmp_path / "empty").iterdir()) == ["metrics.json", "steps.png"]
    assert read_json(tmp_path / "empty" / "metrics.json") == results
    losses = [results["settle_steps"][count]["eval_loss"] for count in "13"]
    assert losses[1] == results["eval_loss"] != losses[0]
    header, loss_row, _ = capsys.readouterr().out.splitlines()[-3:]
    assert header.split() == ["base", "adapter", "1", "steps", "3", "steps"]
    assert loss_row.split()[1:] == [
        f"{loss:.4f}" for loss in (results["base_eval_loss"], results["eval_loss"], *losses)
    ]
    assert list(plot_results(results).axes[-1].lines[0].get_ydata()) == losses
    with pytest.raises(UserError, match="--overwrite"):
        run_evaluate(output_directory, pairs_file, **flags)


@pytest.mark.parametrize(
    ("model", "records", "overrides"),
    [
        ("bert", tiny.make_classification_records(), {}),
        ("bert", tiny.make_question_records(), {"max_length": 30}),
        ("llama", tiny.make_pair_records(), {}),
    ],
    ids=["classes", "windows", "pairs"],
)
def test_each_group_has_the_metrics_of_its_own_file(
    finetune, skip_improvement_check, output_directory, tmp_path, monkeypatch, capsys, model, records, overrides
):
    finetune(model, train_file=tiny.write_records(tmp_path / "train.jsonl", records), **overrides)
    # A prompt takes a column named `input` by default, but the group column is never a model input.
    grouped = [record | {"input": (10, 2, 1)[index % 3]} for index, record in enumerate(records)]
    (tmp_path / "test.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, grouped)).encode()))
    passes, run_examples = [], evaluate.run_examples
    monkeypatch.setattr(evaluate, "run_examples", lambda *args: passes.append(1) or run_examples(*args))
    capsys.readouterr()
    files = {"output_file": tmp_path / "metrics.json", "plot_file": tmp_path / "groups.png"}
    results = run_evaluate(output_directory, tmp_path / "test.jsonl.gz", group_by="input", settle_steps=[1, 4], **files)
    rows = [line.split() for line in capsys.readouterr().out.partition("loss by input\n")[2].splitlines()[1:4]]
    assert len(passes) == 4
    assert read_json(files["output_file"]) == results
    assert list(results["groups"]) == ["1", "2", "10"]
    assert [(row[0], row[3]) for row in rows] == [
        (key, f"{group['eval_loss']:.4f}") for key, group in results["groups"].items()
    ]
    assert len(Image.open(files["plot_file"]).getcolors(1 << 20)) > 50
    last_line = plot_results(results).axes[-1].lines[-1]
    assert (last_line.get_label(), list(last_line.get_xdata())) == ("4 steps", [1, 2, 10])
    assert list(last_line.get_ydata()) == [
        group["settle_steps"]["4"]["eval_loss"] for group in results["groups"].values()
    ]

    group = results["groups"]["2"]
    expected = run_evaluate(output_directory, tiny.write_records(tmp_path / "2.jsonl", records[1::3]), settle_steps=1)
    assert group.pop("settle_steps")["1"] == pytest.approx(expected["settle_steps"]["1"], rel=1e-4)
    assert group == pytest.approx({key: expected[key] for key in group}, rel=1e-4)


def test_group_values_stay_text_in_tables_and_plots(finetune, output_directory, tmp_path, capsys):
    finetune()
    values = [r"$\broken{$", "\x1b[2J", "", "007"]
    records = [record | {"topic": value} for record, value in zip(tiny.make_pair_records(), values, strict=False)]
    file = tiny.write_records(tmp_path / "test.jsonl", records)
    results = run_evaluate(output_directory, file, group_by="topic", plot_file=tmp_path / "groups.svg")
    assert set(results["groups"]) == set(values)
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert all(f"\n{label} " in output for label in ("007", "(empty)", values[0]))
    with pytest.raises(UserError, match="subject"):
        run_evaluate(output_directory, file, group_by="subject")


def test_generated_text_is_scored_overall_by_group_and_on_a_sample(finetune, output_directory, tmp_path):
    file = tiny.write_records(tmp_path / "sums.csv", [{"prompt": letter, "completion": "7"} for letter in "abcdefgh"])
    finetune(train_file=file, validation_file=file, max_steps=40, learning_rate=0.01, modules_to_save="lm_head")
    answers = {"a": "7", "b": "3 + 4 #### 7.0", "c": "8", "d": "seven"}
    tiny.write_records(file, [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()])
    results = run_evaluate(output_directory, file, generate=True, group_by="prompt")
    assert (results["eval_exact_match"], results["eval_final_number"]) == (1 / 4, 2 / 3)
    assert results["base_eval_exact_match"] == 0
    assert [group.get("eval_final_number") for group in results["groups"].values()] == [1, 1, 0, None]
    assert run_evaluate(output_directory, file, generate=True, max_eval_samples=1)["eval_exact_match"] in (0, 1)


def test_outputs_are_not_concatenated_batch_by_batch(finetune, output_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_pt_utils, "torch_pad_and_concatenate", lambda *_, **__: pytest.fail("quadratic"))
    file = tiny.write_records(tmp_path / "tags.jsonl", tiny.make_tagging_records())
    expected = finetune("bert", train_file=file, validation_file=file, **tiny.TRAINING_FLAGS | {"max_steps": 20})
    assert run_evaluate(output_directory, file)["eval_f1"] == expected["eval_f1"] > 0


def test_adapter_from_the_hub_is_evaluated_on_a_dataset(hub, models, finetune, tmp_path):
    hub.publish("someone/llama", models / "llama")
    (tmp_path / "dataset").mkdir()
    train = tiny.write_records(tmp_path / "dataset" / "train.csv", RENAMED_PAIRS)
    test = tiny.write_records(tmp_path / "dataset" / "test.csv", RENAMED_PAIRS[::7])
    hub_flags = {"model_name_or_path": "someone/llama", "push_to_hub": True, "hub_model_id": "someone/blocks"}
    expected = finetune(train_file=train, validation_file=test, **hub_flags, **FORMAT_FLAGS)
    results = run_evaluate("someone/blocks", dataset_name=tmp_path / "dataset")
    assert results == pytest.approx({key: expected[key] for key in results}, rel=1e-5)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "--test_file or --dataset_name"),
        ("--test_file pairs.csv --learning_rate 1", "Unknown argument '--learning_rate'"),
        ("--test_file pairs.csv --settle_steps 0", "at least 1"),
        ("--test_file pairs.csv --output_file pairs.csv --overwrite", "is an input file"),
        ("--test_file pairs.csv --plot_file a.png", "requires --group_by or --settle_steps"),
        ("--test_file pairs.csv --plot_file a.txt --group_by prompt", ".png"),
        ("--test_file pairs.csv", "is not an adapter"),
    ],
)
def test_user_error_prints_one_line(models, pairs_file, monkeypatch, capsys, argv, message):
    monkeypatch.chdir(pairs_file.parent)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["evaluate", str(models / "llama"), *argv.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
