"""Everything that preprocessing drops, truncates or ignores is reported."""

import re

import pytest

from kuramoto_hf.data.source import MAX_RECORD_LENGTH, Source
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.preprocessing.columns import match_columns
from kuramoto_hf.preprocessing.pipeline import prepare_evaluation
from kuramoto_hf.preprocessing.sources import open_data
from kuramoto_hf.tasks.causal import Pairs
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny


def build_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def format_examples(job, tmp_path):
    """Format the training examples of several files, each passed as a list of records."""

    def build(*files, model="llama", suffix="jsonl", **flags):
        paths = [tiny.write_records(tmp_path / f"{index}.{suffix}", records) for index, records in enumerate(files)]
        prepared = job(model, train_file=paths, validation_file=paths, **flags)
        return [prepared.task.show(example) for example in prepared.splits.train]

    return build


def test_unused_columns_are_reported_with_their_counts(format_examples, capsys):
    records = [{"pair": {"en": f"a{index}", "de": "b", "fr": "c"}, "id": index, "blank": ""} for index in range(150)]
    records[140]["comment"] = "late"
    format_examples(records, prompt_column="pair.en", completion_column="pair.de")
    actual = re.findall(
        r"Note: (\d+) record\(s\): the column '(.*)' is not used \(.*?(line \d+)", capsys.readouterr().out
    )
    assert actual == [("150", "pair.fr", "line 1"), ("150", "id", "line 1"), ("1", "comment", "line 141")]


def test_input_column_is_used_when_only_later_records_have_it(format_examples):
    without_input = [{"instruction": f"Say {index}", "output": str(index)} for index in range(120)]
    with_input = [{"instruction": "Translate", "input": "chat", "output": "cat"}]
    expected = "<s>Translate\n\nchat\n[[cat</s>]]"
    assert (
        format_examples(without_input + with_input)[-1]
        == format_examples(without_input, with_input, suffix="csv")[-1]
        == expected
    )


def test_system_and_history_columns_select_the_chat_task(format_examples):
    record = {
        "system": "Be curt.",
        "history": [["I am Pip.", "Noted."]],
        "instruction": "Me?",
        "input": "",
        "output": "Pip",
    }
    expected = (
        "<s>System:\nBe curt.\nUser:\nI am Pip.\nAssistant:\n[[Noted.</s>]]\nUser:\nMe?\nAssistant:\n[[Pip</s>]]\n"
    )
    assert format_examples([record]) == format_examples([record], suffix="csv") == [expected]
    assert format_examples([{"instruction": "a", "output": "b"}], [record])[1] == expected
    assert format_examples(
        [{"system": "Be curt.", "conversations": build_messages("I am Pip.", "Noted.", "Me?", "Pip")}]
    ) == [expected]
    with pytest.raises(UserError, match=r"line 1: the column 'system' would not be used.*--prompt_column"):
        format_examples([record], model="t5")


def test_summary_column_is_an_error_unless_ignored_or_selected(format_examples):
    records = [{"text": "long", "summary": "short"}]
    with pytest.raises(UserError, match=r"'summary' would not be used.*--completion_column.*--ignore_columns summary"):
        format_examples(records)
    assert (
        format_examples(records, ignore_columns="summary")
        == format_examples(records, text_column="text")
        == ["<s>[[long</s>]]"]
    )
    assert format_examples(records, prompt_column="text") == ["<s>long\n[[short</s>]]"]


def test_record_with_different_keys_is_an_error(format_examples):
    with pytest.raises(UserError, match="line 2: this record has 'question' but no 'prompt'"):
        format_examples([{"prompt": "a", "completion": "b"}, {"question": "a", "answer": "b"}])


@pytest.mark.parametrize(
    ("record", "flag"),
    [
        ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, "completion_column"),
        (
            {"messages": build_messages("Q"), "chosen": {"from": "gpt", "value": "good"}, "rejected": "bad"},
            "completion_column",
        ),
        (
            {"prompt": "Q", "chosen": build_messages("Q", "good"), "rejected": build_messages("Q", "bad")},
            "completion_column",
        ),
        ({"chosen": build_messages("Q", "good"), "rejected": build_messages("Q", "bad")}, "messages_column"),
    ],
)
def test_preference_data_requires_an_explicit_target(format_examples, record, flag):
    with pytest.raises(UserError, match=r"preference data.*recipes/dpo\.py"):
        format_examples([record])
    (example,) = format_examples([record], **{flag: "chosen"})
    assert (re.findall(r"\[\[(.*)\]\]", example), example.count("Q")) == (["good</s>"], 1)


def test_replies_marked_as_bad_are_dropped(format_examples, capsys):
    records = [{"messages": build_messages("Q", reply), "label": reply == "kind"} for reply in ("kind", "rude")]
    with pytest.raises(UserError, match="'label' marks replies as good or bad"):
        format_examples(records)
    assert format_examples(records, messages_column="messages") == ["<s>User:\nQ\nAssistant:\n[[kind</s>]]\n"]
    assert re.search(
        r"1 record\(s\): dropped because 'label' marks its reply as bad \(.*line 2\)", capsys.readouterr().out
    )


def test_dropped_records_are_reported_with_reason_and_line(format_examples, capsys):
    format_examples(
        [
            {"messages": build_messages("Q", "A")},
            {"messages": build_messages("Q")},
            {"messages": []},
            {"messages": build_messages("Q", "A", "", "B", "So?")},
        ]
    )
    actual = re.findall(r"Note: 1 record\(s\): (.*) \(.*line (\d)\)", capsys.readouterr().out)
    assert actual == [
        ("dropped because it has no assistant reply", "2"),
        ("dropped because 'messages' is empty", "3"),
        ("the messages after the last reply are not used", "4"),
        ("a user message is empty", "4"),
    ]


def test_unknown_tokens_in_targets_are_counted(format_examples, models, tmp_path, capsys):
    tokenizer = tiny.build_tokenizer("$A </s>")
    tokenizer.unk_token = "{"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    for model in "t5", "llama":
        records = [{"prompt": "{", "completion": text} for text in ("fine", "{a}", "{{")]
        format_examples(records, model=model, tokenizer_name=tmp_path / "tokenizer")
        assert "2 record(s): the target has characters that the tokenizer encodes as {" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "json"])
def test_record_over_the_length_limit_is_rejected(job, tmp_path, suffix):
    file = tiny.write_records(tmp_path / f"a.{suffix}", [{"text": "a" * (MAX_RECORD_LENGTH + 100_000)}])
    with pytest.raises(UserError, match=r"(line|item) [12]: the record exceeds 10,000,000 characters"):
        job(train_file=file)


def test_long_records_are_clipped_before_tokenization(format_examples, monkeypatch):
    tokenizer, sizes = type(tiny.build_tokenizer()), []
    call = tokenizer.__call__

    def record_call(self, text=None, *args, **kwargs):
        sizes.append(len(str(text or kwargs.get("text_target"))))
        return call(self, text, *args, **kwargs)

    monkeypatch.setattr(tokenizer, "__call__", record_call)
    records = [{"prompt": f"{index:02}", "completion": "word " * 24_000} for index in range(20)]
    assert format_examples(records, max_length=10)[0] == "<s>00\n[[word w]]"
    format_examples(records, model="t5", max_length=10)
    format_examples(records, chat=True, max_length=30)
    assert max(sizes) < 30_000


def test_dry_run_prints_examples_without_loading_weights(finetune, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    finetune(dry_run=True, validation_file=tmp_path / "pairs.csv")
    output = capsys.readouterr().out
    lengths = [len(record["prompt"] + record["completion"]) + 3 for record in tiny.make_pair_records()]
    assert f"Training tokens: {sum(lengths):,}; shortest {min(lengths)}, median" in output
    assert "The last:\n    <s>white mountain?\n    [[The mountain is white.</s>]]" in output
    assert not (tmp_path / "out").exists()


def test_evaluation_examples_carry_the_group_of_their_record(job, tmp_path):
    records = [record | {"hops": index % 3 or None} for index, record in enumerate(tiny.make_pair_records())]
    prepared = job(train_file=tiny.write_records(tmp_path / "a.jsonl", records))
    task, arguments = prepared.task, prepared.arguments.data
    sources, _ = open_data(arguments, 0, None)
    examples = prepare_evaluation(task, sources, arguments, tmp_path, seed=0, group_by="hops").validation
    assert {example["record_index"]: example["group"] for example in examples} == {
        index: ["", "1", "2"][index % 3] for index in range(40)
    }
    with pytest.raises(UserError, match=r"no column 'depth' \(--group_by\)"):
        prepare_evaluation(task, sources, arguments, tmp_path, seed=0, group_by="depth")


@pytest.mark.parametrize(
    ("saved", "fixed_roles", "expected"),
    [
        (["question", "context"], (), ["question", "context"]),
        (["question"], ["prompt"], ["question"]),
        (["question"], (), ["context", "question"]),
        (["body"], ["prompt"], ["context", "question"]),
        (["question", "title"], ["prompt"], None),
    ],
)
def test_saved_columns_keep_their_order_and_explicit_ones_are_not_extended(saved, fixed_roles, expected):
    source = Source("source", lambda: iter([("line 1", {"context": "a", "question": "b", "answer": "c"})]))
    columns = match_columns(Pairs, DataArguments(), source, saved_columns={"prompt": saved}, fixed_roles=fixed_roles)
    assert columns.get("prompt") == expected
