"""The validation split is an unbiased sample, even if the data is sorted, streamed or repeated."""

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kuramoto_hf.data import splits
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny


@pytest.fixture
def stream(job, tmp_path):
    def build(labels, **flags):
        features = datasets.Features(
            {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
        )
        records = {"text": [f"{index} " + "x" * 200 for index in range(len(labels))], "label": labels}
        datasets.Dataset.from_dict(records, features).to_parquet(tmp_path / "set" / "train.parquet")
        return job("bert", train_file=None, dataset_name=tmp_path / "set", streaming=True, max_length=8, **flags)

    (tmp_path / "set").mkdir()
    return build


def test_sorted_stream_is_sampled_in_proportion(stream):
    data = stream([0] * 2500 + [1] * 2500, max_train_samples=200).splits
    assert (len(data.train), len(data.validation)) == (200, 250)
    assert [np.mean(part["labels"][:]) for part in (data.train, data.validation)] == pytest.approx([0.5] * 2, abs=0.1)


def test_partially_read_stream_is_rejected_only_if_sorted(stream, capsys):
    with pytest.raises(UserError, match="sorted by label, so the streamed part is a biased sample"):
        stream([0] * 1500 + [1] * 4500, streaming_megabytes=1)
    with pytest.raises(UserError, match=r"Every usable record has the label 'no'.*--streaming"):
        stream([0] * 5500 + [1] * 500, streaming_megabytes=1)
    assert len(stream([0, 1] * 3000, streaming_megabytes=1).splits.train) == 16
    assert "drawn from the first 2," in capsys.readouterr().out


def test_conversations_with_the_same_opening_are_split(job, tmp_path):
    texts = [("Hi" if index else "Hello", "Yes?", f"Question {index}", "Answer") for index in range(100)]
    records = [
        {
            "messages": [
                {"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, item, strict=True)
            ]
        }
        for item in texts
    ]
    assert len(job(train_file=tiny.write_records(tmp_path / "a.jsonl", records)).splits.validation) == 5


def test_repeated_records_yield_many_distinct_validation_inputs():
    groups = np.repeat(np.arange(1000), 200)
    train, validation = splits.split_validation(groups, np.zeros_like(groups), 1000)
    assert 45 < len(set(groups[validation])) <= 50
    assert not set(groups[validation]) & set(groups[train])


@pytest.mark.parametrize("seed", range(4))
def test_dominant_prompt_stays_in_training(job, tmp_path, seed):
    records = [{"prompt": "Tell a joke", "completion": str(index)} for index in range(400)]
    file = tiny.write_records(tmp_path / "a.jsonl", [*records, {"prompt": "Tell a story", "completion": "Once"}])
    prepared = job(train_file=file, seed=seed).splits
    assert (len(prepared.train), len(prepared.validation)) == (400, 1)


@given(sizes=st.lists(st.integers(1, 60), min_size=2, max_size=6), label_count=st.integers(1, 3))
def test_validation_split_is_never_the_larger_one(sizes, label_count):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    train, validation = splits.split_validation(groups, groups % label_count, -(-len(groups) // 20))
    assert len(validation) <= len(train)
    assert len(validation) or len(sizes) <= label_count
