"""The exports of labelling tools give the same examples as the equivalent plain files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kuramoto_hf.data.words import convert_spans, find_words
from kuramoto_hf.tasks.entities import detect_scheme, extract_entities
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny

CLASSES = [("so cold", ["COLD"]), ("so warm", ["WARM"])]
LABEL_SETS = [*CLASSES, ("both", ["COLD", "WARM"])]
SPANS = [("Ann Lee's cat, in Rome.", [(0, 7, "PER"), (18, 22, "LOC")]), ("No one", []), ("我在北京", [(2, 4, "LOC")])]
TAGGED = [
    {"tokens": "Ann Lee ' s cat , in Rome .", "tags": "B-PER I-PER O O O O O B-LOC O"},
    {"tokens": "No one", "tags": "O O"},
    {"tokens": "我 在 北 京", "tags": "O O B-LOC I-LOC"},
]


def build_label_studio_task(text, *annotations):
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": results} for results in annotations]}


def build_choices(names):
    return [{"from_name": "weather", "to_name": "text", "type": "choices", "value": {"choices": names}}]


def build_span_values(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [label]} for start, end, label in spans]


CLASSIFICATION_EXPORTS = {
    "prodigy.jsonl": lambda text, names: {
        "text": text,
        "options": [{"id": "COLD"}, {"id": "WARM"}],
        "accept": names,
        "answer": "accept",
    },
    "doccano.jsonl": lambda text, names: {"id": 1, "text": text, "label": names, "Comments": []},
    "label_studio.json": lambda text, names: build_label_studio_task(text, build_choices(names)),
    "spacy.jsonl": lambda text, names: {
        "text": text,
        "cats": {name: float(name in names) for name in ("COLD", "WARM")},
    },
    "spacy_pairs.json": lambda text, names: [text, {"cats": {name: name in names for name in ("COLD", "WARM")}}],
    "fasttext.txt": lambda text, names: " ".join([*(f"__label__{name}" for name in names), text]),
    "fasttext.train": lambda text, names: "\t".join([text, *(f"__label__{name}" for name in names)]),
}
SPAN_EXPORTS = {
    "prodigy.jsonl": lambda text, spans: (
        {"text": text, "tokens": [{"text": text, "id": 0}], "answer": "accept"}
        | ({"spans": [{"start": start, "end": end, "label": label} for start, end, label in spans]} if spans else {})
    ),
    "doccano.jsonl": lambda text, spans: {"id": 1, "text": text, "label": spans, "Comments": []},
    "doccano_relations.jsonl": lambda text, spans: {
        "text": text,
        "entities": [{"start_offset": start, "end_offset": end, "label": label} for start, end, label in spans],
        "relations": [],
    },
    "label_studio.json": lambda text, spans: build_label_studio_task(
        text, [{"from_name": "names", "type": "labels", "value": value} for value in build_span_values(text, spans)]
    ),
    "label_studio.csv": lambda text, spans: {"text": text, "label": json.dumps(build_span_values(text, spans))},
    "spacy_pairs.jsonl": lambda text, spans: [text, {"entities": spans}],
}


@pytest.fixture
def read_examples(job, tmp_path):
    """Return the task name and the formatted examples of a file of `records`."""

    def read(name, records, **flags):
        path = tmp_path / name
        if path.suffix in (".txt", ".train", ".json"):
            path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(records) + "\n")
        else:
            tiny.write_records(path, records)
        prepared = job("bert", train_file=path, validation_file=path, **flags)
        return prepared.task.name, [prepared.task.show(example) for example in prepared.splits.train]

    return read


@pytest.mark.parametrize("name", CLASSIFICATION_EXPORTS)
@pytest.mark.parametrize(
    ("records", "task"), [(CLASSES, "sequence_classification"), (LABEL_SETS, "multi_label_classification")]
)
def test_classification_export_is_read(read_examples, name, records, task):
    expected = [f"<s>{text}</s> -> [[{', '.join(names)}]]" for text, names in records]
    assert read_examples(name, [CLASSIFICATION_EXPORTS[name](*record) for record in records]) == (task, expected)


@pytest.mark.parametrize("name", SPAN_EXPORTS)
def test_span_export_is_read(read_examples, name):
    expected = read_examples("tagged.jsonl", TAGGED)
    assert expected[0] == "token_classification"
    assert read_examples(name, [SPAN_EXPORTS[name](*record) for record in SPANS]) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_rejected_and_ignored_annotations_are_dropped_and_counted(read_examples, name, capsys):
    answers = ["accept", "reject", "reject", "ignore"]
    records = [{"text": answer, "label": label, "answer": answer} for label in "AB" for answer in answers]
    assert read_examples(name, records)[1] == ["<s>accept</s> -> [[A]]", "<s>accept</s> -> [[B]]"]
    assert "4 record(s): dropped because its annotation is marked 'reject'" in capsys.readouterr().out
    assert len(read_examples(name, records, label_column="answer")[1]) == 8


def test_label_studio_tasks_without_one_valid_annotation_are_dropped(read_examples):
    cold, warm = build_choices(["COLD"]), build_choices(["WARM"])
    annotations = {
        "agree": [cold, cold],
        "disagree": [cold, warm],
        "none": [],
        "skipped": [cold],
        "truth": [cold, warm],
    }
    records = [build_label_studio_task(text, *results) for text, results in annotations.items()]
    records[3]["annotations"][0]["was_cancelled"] = records[4]["annotations"][1]["ground_truth"] = True
    records[0]["data"]["label"] = "an imported column"
    assert read_examples("a.json", records)[1] == ["<s>agree</s> -> [[COLD]]", "<s>truth</s> -> [[WARM]]"]


def test_single_spacy_category_is_binary(read_examples):
    records = [{"text": text, "cats": {"SPAM": value}} for text, value in (("a", 1.0), ("b", 0.0))]
    assert read_examples("a.jsonl", records)[1] == ["<s>a</s> -> [[SPAM]]", "<s>b</s> -> [[not SPAM]]"]


def test_spans_with_inclusive_ends_are_rejected(read_examples):
    records = [{"text": f"Rome {index}", "label": [[0, 3, "LOC"]]} for index in range(20)]
    with pytest.raises(UserError, match=r"offsets of a span do not match whole words.*a\.jsonl, line 1"):
        read_examples("a.jsonl", records)


def test_spans_over_token_lists_are_rejected(read_examples):
    with pytest.raises(UserError, match="line 1: spans need character offsets"):
        read_examples("a.jsonl", [{"tokens": ["a", "b"], "entities": [{"start": 0, "end": 1, "type": "X"}]}])


def test_longer_of_two_overlapping_spans_is_kept():
    text, notes = "Bank of Italy", []
    assert convert_spans(text, find_words(text), [[8, 13, "LOC"], [0, 13, "ORG"]], notes) == ["B-ORG", "I-ORG", "I-ORG"]
    assert len(notes) == 1


@given(text=st.text("aé1 ,北한😀\u0301\n", max_size=20), data=st.data())
def test_spans_round_trip_through_tags(text, data):
    words = find_words(text)
    bounds = sorted(data.draw(st.sets(st.integers(0, len(words)))))
    entities = [(start, stop, "X") for start, stop in zip(bounds[::2], bounds[1::2], strict=False)]
    tags = convert_spans(text, words, [[words[start][0], words[stop - 1][1], "X"] for start, stop, _ in entities], [])
    assert extract_entities(tags, detect_scheme(["O", "B-X", "I-X"], "O")) == entities
    assert "".join("".join(text[start:end] for start, end in words).split()) == "".join(text.split())


def test_tagger_trained_on_spans_predicts_spans(finetune, predict, records_file):
    records = [
        {"text": f"{prefix}, Zed!", "label": [[len(prefix) + 2, len(prefix) + 5, "PER"]]} for prefix in tiny.THINGS
    ]
    file = records_file(records)
    assert finetune("bert", train_file=file, validation_file=file, max_steps=30, learning_rate=2e-3)["eval_f1"] == 1
    assert predict(records_file([{"text": " cat, Zed!"}], "new.csv"))[0].value == [
        {"start": 6, "end": 9, "label": "PER"}
    ]


def test_binary_prodigy_span_annotations_are_rejected(read_examples):
    with pytest.raises(UserError, match="binary annotation of one span"):
        read_examples("a.jsonl", [SPAN_EXPORTS["prodigy.jsonl"](*SPANS[0]) | {"_view_id": "ner"}])
