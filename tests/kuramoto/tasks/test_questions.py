import json
import re

import pytest
import torch
from transformers import AutoTokenizer, BertConfig

from kuramoto_hf import load_kuramoto
from kuramoto_hf.tasks.arguments import TaskArguments
from kuramoto_hf.tasks.questions import QuestionAnswering
from tests.kuramoto import tiny


def get_targets(prepared):
    return [re.search(r"\[\[(.*)\]\]", prepared.task.show(example))[1] for example in prepared.splits.train]


def test_predicted_answers_match_the_model_without_the_task(finetune, predict, records_file, tmp_path):
    file = records_file(records := tiny.make_question_records())
    results = finetune("bert", train_file=file, validation_file=file, **tiny.TRAINING_FLAGS)
    assert results["eval_f1"] > results["base_eval_f1"] + 0.2
    actual = predict(
        records_file([{name: record[name] for name in ("context", "question")} for record in records], "new.csv")
    )
    correct = [
        item.value.strip(" ,.") == record["answers"]["text"][0] for item, record in zip(actual, records, strict=True)
    ]
    assert sum(correct) / len(correct) == pytest.approx(results["eval_exact_match"])

    model, record = load_kuramoto(tmp_path / "out"), records[correct.index(True)]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out", config=model.config)
    inputs = tokenizer(record["question"], record["context"], return_tensors="pt")
    with torch.no_grad():
        outputs = model(**inputs)
    span = inputs.input_ids[0, outputs.start_logits.argmax() : outputs.end_logits.argmax() + 1]
    assert tokenizer.decode(span).strip() == actual[correct.index(True)].value


@pytest.mark.parametrize(
    ("model", "overrides", "expected"),
    [
        ("bert", {}, "match"),
        ("bert", {"couple_tokens": False}, None),
        ("bert", {"couple_tokens": True}, "entity"),
        ("bert", {"layers": ["1"], "H": 4}, "match"),
        ("t5", {}, None),
        ("gpt2", {}, None),
    ],
    ids=str,
)
def test_encoders_match_the_question_by_default(job, records_file, model, overrides, expected):
    prepared = job(model, train_file=records_file(tiny.make_question_records()), **overrides)
    assert prepared.task.name == "question_answering"
    assert prepared.load_model().active_peft_config.coupling == expected


def test_nested_flat_and_tabular_files_give_the_same_examples(job, records_file, tmp_path):
    records = tiny.make_question_records()[::8]
    listed = [[{key: values[0] for key, values in record["answers"].items()}] for record in records]
    paragraphs = [
        {"context": record["context"], "qas": [{"id": "1", "question": record["question"], "answers": answers}]}
        for record, answers in zip(records, listed, strict=True)
    ]
    (tmp_path / "a.json").write_text(json.dumps({"version": "1.1", "data": [{"title": "t", "paragraphs": paragraphs}]}))
    table = [
        {"context": record["context"], "question": record["question"], "answer": record["answers"]["text"][0]}
        for record in records
    ]
    for file in (
        records_file(records),
        tmp_path / "a.json",
        records_file(table, "a.csv"),
        records_file(records, "b.csv"),
    ):
        assert get_targets(job("bert", train_file=file, validation_file=file)) == tiny.COLOURS


def test_long_context_is_split_into_windows(job, records_file, capsys):
    context = "x " * 40 + "red " + "y " * 40
    file = records_file([{"question": "Q?", "context": context, "answers": {"text": ["red"], "answer_start": [80]}}])
    prepared = job("bert", train_file=file, validation_file=file, max_length=32)
    assert set(get_targets(prepared)) == {"red", "no answer in this window"}
    assert max(prepared.splits.train["length"]) == 32
    assert "1 record(s): split into overlapping windows" in capsys.readouterr().out
    # The highest logits win, though a window without the answer may assign a higher probability to its own best span.
    batch = prepared.task.collate(list(windows := prepared.splits.validation))
    logits = torch.full((*batch["input_ids"].shape, 2), -30.0)
    for index, (start, end) in enumerate(batch["labels"].tolist()):
        logits[index, 5] = 4 if start else 0
        logits[index, start, 0] = logits[index, end, 1] = 5 if start else -30
    assert prepared.task.compute_metrics(0, prepared.task.outputs(logits, batch).numpy(), windows) == {
        "exact_match": 1,
        "f1": 1,
    }


def test_wrong_offset_is_corrected_and_missing_answer_is_reported(job, records_file, capsys):
    records = [
        {"question": "Q?", "context": "red, cafe\u0301, red", "answers": {"text": [text], "answer_start": [12]}}
        for text in ("Red", "blue")
    ]
    prepared = job("bert", train_file=(file := records_file(records)), validation_file=file)
    assert [prepared.task.show(item).partition(" ")[2] for item in prepared.splits.train] == ["red, café, [[red]]"]
    assert re.search(r"its answer does not occur in its context \(.*line 2\)", capsys.readouterr().out)


def test_unanswerable_questions_are_learned(finetune, predict, records_file):
    unanswerable = [
        record | {"context": "7" * (index + 3), "answers": []}
        for index, record in enumerate(tiny.make_question_records()[:30])
    ]
    file = records_file(tiny.make_question_records() + unanswerable)
    finetune("bert", train_file=file, **tiny.TRAINING_FLAGS)
    assert {item.value for item in predict(file)[-30:]} == {""}


def test_generative_model_is_trained_to_generate_plain_answers(job, records_file):
    records = [{"context": f"it is {index}", "question": "Q?", "answer": str(index)} for index in range(9)]
    assert job("t5", train_file=records_file(records)).task.name == "seq2seq"


def test_answer_longer_than_the_default_limit_can_be_predicted(job, records_file):
    answer = "long answer " * 9 + "end"
    file = records_file([{"question": "Q?", "context": f"It is a {answer}.", "answer": answer}])
    prepared = job("bert", train_file=file, validation_file=file)
    task, examples = prepared.task, list(prepared.splits.validation)
    batch = task.collate(examples)
    logits = torch.nn.functional.one_hot(batch["labels"], batch["input_ids"].shape[1]).transpose(1, 2) * 9.0
    assert task.decode(examples, task.outputs(logits, batch).numpy()).value == answer


@pytest.mark.parametrize(
    ("prediction", "reference", "exact_match", "f1"),
    [
        ("The red car.", "red car", 1, 1),
        ("red", "red car", 0, 2 / 3),
        ("北京。", "北京", 1, 1),
        ("北京大学", "北京", 0, 2 / 3),
        ("«дом»", "дом", 1, 1),
    ],
)
def test_answer_metrics_hold_in_any_script(prediction, reference, exact_match, f1):
    task = QuestionAnswering(TaskArguments(), {}, BertConfig(), tiny.build_tokenizer())
    assert task.score([prediction], [[reference]]) == pytest.approx({"exact_match": exact_match, "f1": f1})


def test_extractive_question_answering_trains_on_t5(finetune, records_file):
    file = records_file(tiny.make_question_records())
    results = finetune("t5", train_file=file, validation_file=file, max_steps=10)
    assert results["eval_loss"] < results["base_eval_loss"]
    assert "eval_f1" in results
