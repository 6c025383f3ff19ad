import numpy as np
import pytest
from sklearn.metrics import f1_score
from transformers import AutoTokenizer, pipeline

from kuramoto_hf import load_kuramoto
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny


def run_pipeline(directory, records):
    """Return the score of each label for each record."""
    model = load_kuramoto(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory, config=model.config)
    actual = pipeline("text-classification", model.get_base_model(), tokenizer=tokenizer)(
        [record["text"] for record in records], top_k=None
    )
    return [{item["label"]: item["score"] for item in scores} for scores in actual]


def test_fractional_labels_train_a_regression_head(finetune, predict, records_file, tmp_path):
    records = [{"text": record["text"], "label": record["score"]} for record in tiny.make_regression_records()]
    file = records_file(records, "rows.csv")
    results = finetune("llama", train_file=file, validation_file=file, **tiny.TRAINING_FLAGS)
    assert results["eval_pearson"] > 0.8
    assert results["eval_rmse"] ** 2 == pytest.approx(results["eval_loss"], rel=1e-4)
    actual = [item.value for item in predict(file)]
    assert actual == pytest.approx([scores["label"] for scores in run_pipeline(tmp_path / "out", records)], abs=1e-4)
    assert np.abs(np.subtract(actual, [record["label"] for record in records])).mean() == pytest.approx(
        results["eval_mae"], abs=1e-4
    )


def test_scores_with_leading_integers_or_decimal_commas_are_parsed(job, records_file):
    records = [{"text": str(index), "label": index // 300 if index < 600 else 2.5} for index in range(610)]
    assert job("bert", train_file=records_file(records)).task.name == "regression"
    file = records_file([{"text": text, "label": text} for text in ("3,5", "-100", "n/a", "1e-1")])
    prepared = job("bert", train_file=file, validation_file=file, task="regression")
    assert prepared.splits.train["labels"][:] == pytest.approx([3.5, -100, 0.1])
    assert prepared.task.count_targets(prepared.task.collate(list(prepared.splits.train))).tolist() == [1, 1, 1]
    with pytest.raises(UserError, match="line 1: the comma in '1,234' could be"):
        job("bert", train_file=records_file([{"text": "a", "label": "1,234"}]), task="regression")


def test_multi_label_predictions_match_the_pipeline(finetune, predict, records_file, tmp_path):
    file = records_file(records := tiny.make_multi_label_records())
    results = finetune("llama", train_file=file, validation_file=file, **tiny.TRAINING_FLAGS)
    assert results["eval_micro_f1"] > results["base_eval_micro_f1"] + 0.2
    scores = run_pipeline(tmp_path / "out", records)
    assert [item.value for item in predict(file)] == [
        sorted(name for name in item if item[name] > 0.5) for item in scores
    ]
    names = sorted(scores[0])
    true, predicted = (
        [[name in record["labels"] for name in names] for record in records],
        [[item[name] > 0.5 for name in names] for item in scores],
    )
    assert f1_score(true, predicted, average="macro") == pytest.approx(results["eval_macro_f1"])


def test_multi_label_formats_give_the_same_labels(job, records_file):
    def read_labels(records, name, **flags):
        file = records_file(records, name)
        return job("bert", train_file=file, validation_file=file, **flags).splits.train["labels"][:]

    records, names = tiny.make_multi_label_records()[1:7], ["number", "question", "shout"]
    expected = [[int(name in record["labels"]) for name in names] for record in records]
    both = list(zip(records, expected, strict=True))
    assert read_labels(records, "a.jsonl") == read_labels(records, "a.csv") == expected
    assert read_labels([record | {"labels": vector} for record, vector in both], "b.jsonl") == expected
    joined = [record | {"labels": "; ".join(record["labels"])} for record in records]
    assert read_labels(joined, "b.csv", task="multi_label_classification") == expected
    wide = [{"text": record["text"], **dict(zip(names, vector, strict=True))} for record, vector in both]
    assert read_labels(wide, "c.csv", label_column=names) == expected


@pytest.mark.parametrize("unit", [1e-3, 1e5])
def test_regression_is_invariant_to_the_unit(finetune, records_file, unit):
    file = records_file(
        [record | {"score": (record["score"] + 10) * unit} for record in tiny.make_regression_records()]
    )
    results = finetune("bert", train_file=file, validation_file=file, **tiny.TRAINING_FLAGS | {"learning_rate": 5e-4})
    std = np.std([record["score"] for record in tiny.make_regression_records()])
    assert results["eval_rmse"] / unit < 0.6 * std
