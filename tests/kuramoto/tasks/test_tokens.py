import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertConfig, pipeline

from kuramoto_hf import load_kuramoto
from kuramoto_hf.data.files import open_path
from kuramoto_hf.data.records import PreprocessingStats
from kuramoto_hf.data.text_file import ReadArguments
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.tasks.entities import detect_scheme, extract_entities
from kuramoto_hf.tasks.tokens import TokenClassification
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny


def build_task(tags, max_length=None):
    task = TokenClassification(DataArguments(max_length=max_length), {"tags": ["tags"]}, BertConfig(), TOKENIZER)
    task.learn_labels([tags], [])
    return task


TOKENIZER = tiny.build_tokenizer("<s> $A </s>")


def test_tagger_predictions_match_the_pipeline(finetune, predict, records_file, tmp_path):
    file = records_file(records := tiny.make_tagging_records())
    results = finetune("bert", train_file=file, validation_file=file, **tiny.TRAINING_FLAGS)
    assert results["eval_f1"] > results["base_eval_f1"] + 0.2
    actual = predict(records_file([{"text": " ".join(record["tokens"])} for record in records], "new.csv"))
    hits = [
        a == b
        for record, item in zip(records, actual, strict=True)
        for a, b in zip(record["ner_tags"], item.value, strict=True)
    ]
    assert sum(hits) / len(hits) == pytest.approx(results["eval_accuracy"])

    model, text = load_kuramoto(tmp_path / "out"), " ".join(records[-1]["tokens"])
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out", config=model.config)
    tokens = pipeline("token-classification", model.get_base_model(), tokenizer=tokenizer, ignore_labels=[])(text)
    first_tokens = [token for token in tokens if f" {text}"[token["start"]] == " "]
    assert actual[-1].value == [token["entity"] for token in first_tokens]
    assert actual[-1].confidence == pytest.approx(min(token["score"] for token in first_tokens), abs=1e-5)


def test_tagged_file_formats_give_the_same_examples(job, records_file, tmp_path):
    def format_examples(file):
        prepared = job("bert", train_file=file, validation_file=file)
        return [prepared.task.show(example) for example in prepared.splits.train]

    def write_conll(name, line, start="", gap="\n"):
        words = (enumerate(zip(*record.values(), strict=True), 1) for record in records)
        text = gap.join("".join(line.format(*pair, index=index) for index, pair in sentence) for sentence in words)
        (tmp_path / name).write_text(start + text)
        return tmp_path / name

    records = [*tiny.make_tagging_records()[:6], {"tokens": ["#", '"', "red"], "ner_tags": ["O", "O", "B-COLOUR"]}]
    expected = format_examples(records_file(records))
    assert expected[0] == "a [[O]] red [[B-COLOUR]] cat</s> [[B-THING]]"
    spaced = [{"Words": " ".join(record["tokens"]), "tags": " ".join(record["ner_tags"])} for record in records]
    for file in (
        records_file(records, "printed lists.csv"),
        records_file(spaced, "spaced.csv"),
        write_conll("a.conll", "{}\t{}\n", gap="\t\n"),
        write_conll("a.txt", "{} NN I-NP {}\r\n", start="-DOCSTART- -X- -X- O\n\n"),
        write_conll("a.tsv", "{index}\t{}\t{}\n", start="# sent_id = 1\n"),
        write_conll("corpus.testa", "{} {}\n"),
        write_conll("tag first.bio", "{1}\t{0}\n"),
        write_conll("tag first.txt", "{1} {0}\n", start="# exported today\n"),
        write_conll("comments.tsv", "{index}\t{}\t{}\n", start="#\tsource\t0\n", gap="\n#\tsource 1\n"),
        write_conll("nested.tsv", "{index}\t{}\t{}\tO\n"),
        write_conll("annotator.iob2", "{index}\t{}\t{}\t-\tann\n"),
        write_conll("header.tsv", "{}\t{}\n", start="word\ttag\n"),
        write_conll(
            "a.conllu", "{index}\t{}\t_\t{}\t_\t_\t0\t_\t_\t_\n", start="# text = a\n1-2\tdu" + "\t_" * 8 + "\n"
        ),
    ):
        assert format_examples(file) == expected, file.name


def test_missing_tag_is_reported_with_its_line(job, records_file, tmp_path):
    (tmp_path / "a.conll").write_text("a O\n\nb O\nc\n")
    with pytest.raises(UserError, match="line 4: found 1 field"):
        job("bert", train_file=tmp_path / "a.conll")
    with pytest.raises(UserError, match="line 1: found 2 words and 1 tags"):
        job("bert", train_file=records_file([{"tokens": ["a", "b"], "tags": ["O"]}]))


@pytest.mark.parametrize(
    ("reference", "prediction", "expected"),
    [
        ("B-A I-A O B-B B-B", "B-A O O B-B B-B", (2 / 3, 2 / 3, 2 / 3, 4 / 5)),
        ("B-A E-A S-A O", "B-A E-A O O", (2 / 3, 1, 1 / 2, 3 / 4)),
        ("B-A M-A E-A O S-A", "B-A M-A E-A O O", (2 / 3, 1, 1 / 2, 4 / 5)),
        ("A-B A-I A-B O", "A-B A-I A-I O", (0, 0, 0, 3 / 4)),
        ("B I O B", "B I O O", (2 / 3, 1, 1 / 2, 3 / 4)),
        ("X X O Y O O", "X X Y Y O O", (1 / 2, 1 / 2, 1 / 2, 5 / 6)),
        ("0 B-A 0 0 B-A", "0 0 0 0 0", (0, 0, 0, 3 / 5)),
    ],
    ids=["IOB2", "IOBES", "BMES", "suffixes", "untyped", "IO", "0 for outside"],
)
def test_entity_metrics_count_whole_entities_in_any_scheme(reference, prediction, expected):
    scores = build_task(reference.split()).score([prediction.split()], [reference.split()])
    assert [scores[name] for name in ("f1", "precision", "recall", "accuracy")] == pytest.approx(expected)


@pytest.mark.parametrize("tags", ["0 0 0 0 0 0 0 0 1 2", "N N N N N N N N O B"])
def test_tags_without_entities_get_word_metrics(tags):
    task, majority = build_task(tags.split()), [tags[0]] * 10
    assert task.metric_names == ("macro_f1", "accuracy")
    assert task.score([majority], [tags.split()]) == pytest.approx({"macro_f1": 16 / 18 / 3, "accuracy": 0.8})


def test_entity_may_start_with_an_inside_tag():
    tags = ["I-A", "I-B", "L-B", "I-B", "U-A"]
    assert extract_entities(tags, detect_scheme(tags, "I-B")) == [(0, 1, "A"), (1, 3, "B"), (3, 4, "B"), (4, 5, "A")]


@settings(max_examples=40)
@given(words=st.lists(st.text("abé", min_size=1, max_size=12), min_size=2, max_size=25), max_length=st.integers(3, 30))
def test_each_word_of_a_long_record_is_labelled_once_at_its_first_token(words, max_length):
    tags = [str(index) for index in range(len(words))]
    record = {"words": words, "offsets": [], "reference": tags, "index": 0, "location": ""}
    examples = list(build_task(tags, max_length).encode([record], PreprocessingStats()))
    pairs = [pair for item in examples for pair in zip(item["labels"], item["input_ids"], strict=True) if pair[0] >= 0]
    assert pairs == [(index, TOKENIZER(word).input_ids[1]) for index, word in enumerate(words)]
    assert all(
        item["length"] <= max_length and item["input_ids"][0] == 0 and item["input_ids"][-1] == 1 for item in examples
    )


def read_conll(tmp_path, text, name="a.conll"):
    (tmp_path / name).write_text(text)
    (source,) = open_path(str(tmp_path / name), ReadArguments())
    return [(record["tokens"], record["tags"]) for _, record in source.read_records()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\tUni\tB-ORG\tO\n2\tBonn\tI-ORG\tB-LOC\n3\tis\tO\tO\n", (["Uni", "Bonn", "is"], ["B-ORG", "I-ORG", "O"])),
        ("Ann NNP B-NP B-PER\nran VBD B-VP O\n", (["Ann", "ran"], ["B-PER", "O"])),
        ("Ann NNP B-NP\nran VBD B-VP\n", (["Ann", "ran"], ["B-NP", "B-VP"])),
        ("# newdoc\nAnn\tNOUN\n", (["Ann"], ["NOUN"])),
        ("N a\nN b\nN c\n", (["a", "b", "c"], ["N", "N", "N"])),
        ("#nlp\tO\nAnn\tB-PER\n\tO\nran\tO\n", (["#nlp", "Ann", "", "ran"], ["O", "B-PER", "O", "O"])),
    ],
    ids=["nested", "chunks and entities", "chunks", "comment", "plain tag first", "hashtag and blank word"],
)
def test_conll_columns_are_inferred_from_their_contents(tmp_path, text, expected):
    assert read_conll(tmp_path, text) == [expected]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("w{index}\tlemma{index}\n", r"60 distinct tags for 60 distinct words.*--tags_column"),
        ("w{index}\tB-T{parity}\n\n", "60 of 60 sentences have one word"),
        ("w{index}\tO\n", r"1 distinct label.*\['O'\].*--tags_column"),
    ],
)
def test_implausible_tags_are_rejected(job, tmp_path, line, message):
    (tmp_path / "a.conll").write_text("".join(line.format(index=index, parity=index % 2) for index in range(60)))
    with pytest.raises(UserError, match=message):
        job("bert", train_file=tmp_path / "a.conll")


def test_text_file_with_unprefixed_entity_tags_is_read_as_conll(tmp_path):
    expected = [(["#ann", "met", "a", "man", "Bob"], ["person", "O", "O", "O", "person"])] * 2
    assert read_conll(tmp_path, "#ann person\nmet O\na O\nman O\nBob person\n\n" * 2, "a.txt") == expected
