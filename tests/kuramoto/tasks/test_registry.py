import pytest

from kuramoto_hf.tasks.registry import TASKS
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny

CHATS = [
    {
        "messages": [
            {"role": "user", "content": record["prompt"]},
            {"role": "assistant", "content": record["completion"]},
        ]
    }
    for record in tiny.make_pair_records()
]
SAMPLES = {
    "PackedText": ("llama", [{"text": record["completion"]} for record in tiny.make_pair_records()]),
    "Pairs": ("llama", tiny.make_pair_records()),
    "Chat": ("llama", CHATS),
    "ChatPairs": ("llama", [record | {"system": "Be brief."} for record in tiny.make_pair_records()]),
    "Seq2Seq": ("t5", tiny.make_pair_records()),
    "SequenceClassification": ("bert", tiny.make_classification_records()),
    "Regression": ("bert", tiny.make_regression_records()),
    "MultiLabelClassification": ("bert", tiny.make_multi_label_records()),
    "TokenClassification": ("bert", tiny.make_tagging_records()),
    "QuestionAnswering": ("bert", tiny.make_question_records()),
}


@pytest.mark.usefixtures("skip_improvement_check")
@pytest.mark.parametrize("class_name", [task.__name__ for task in TASKS if "image" not in task.roles])
def test_each_task_is_inferred_and_predictions_are_independent_of_batch_size(
    finetune, job, predict, records_file, class_name
):
    model, records = SAMPLES[class_name]
    file = records_file(records)
    assert type(job(model, train_file=file).task).__name__ == class_name
    finetune(model, train_file=file, max_steps=2)
    empty = dict.fromkeys(records[0], "")
    file = records_file([*records[::13], empty], "new.jsonl")
    flags = ["--max_new_tokens", 8] if model == "llama" else []
    batched, unbatched = predict(file, *flags), predict(file, *flags, batch_size=1)
    assert [item.value is None for item in batched] == [False] * len(records[::13]) + [True]
    for item, other in zip(batched, unbatched, strict=True):
        assert item.value == (pytest.approx(other.value, abs=1e-5) if class_name == "Regression" else other.value)
        assert item.confidence == pytest.approx(other.confidence, abs=1e-5)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a", "choices": ["b", "c"], "label": 0}, "multiple choice, which is not a task"),
        ({"audio": "a.wav", "transcript": "b"}, "speech or audio"),
        ({"anchor": "a", "positive": "b"}, "sentence embeddings"),
        ({"text": "a"}, "Masked language modelling is not a task"),
    ],
)
def test_data_for_an_unsupported_task_is_identified(job, records_file, record, message):
    with pytest.raises(UserError, match=message):
        job("bert", train_file=records_file([record]))


def test_metadata_columns_do_not_change_the_task_of_a_language_model(job, records_file):
    records = [
        {"text": f"text {index}", "score": index / 3, "tags": ["web"], "entities": [[0, 4, "NOUN"]]}
        for index in range(9)
    ]
    assert job(train_file=records_file(records)).task.columns == {"text": ["text"]}


def test_pipeline_tags_are_valid_on_the_hub():
    valid = {
        "text-generation",
        "text-classification",
        "token-classification",
        "question-answering",
        "image-classification",
    }
    assert {task.pipeline_tag for task in TASKS} <= valid


@pytest.mark.usefixtures("skip_improvement_check")
@pytest.mark.parametrize("class_name", ["Pairs", "Chat", "Regression", "TokenClassification"])
def test_text_file_gives_one_prediction_per_line(finetune, predict, records_file, tmp_path, class_name):
    model, records = SAMPLES[class_name]
    finetune(model, train_file=records_file(records), max_steps=1)
    (tmp_path / "a.txt").write_text("red cat\n\na blue sea\n")
    flags = ["--max_new_tokens", 2] if model == "llama" else []
    assert [prediction.value is None for prediction in predict(tmp_path / "a.txt", *flags)] == [False, True, False]
    if class_name == "Regression":
        assert predict(records_file([{"text": "a", "score": "to do"}], "new.csv"))[0].value is not None
