import re
from collections import Counter

import numpy as np
import pytest

from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny


@pytest.mark.parametrize(
    ("counts", "overrides", "classes"),
    [
        ({"pos": 9, "neg": 9, "#N/A": 9, "nan": 1, "N/A": 9}, {}, ["neg", "pos"]),
        ({"pos": 9, "neg": 9, "NULL": 2, "?": 1}, {}, ["neg", "pos"]),
        ({"0": 9, "1": 9, "NA": 9}, {}, ["0", "1"]),
        ({"0": 9, "1": 9, "2": 9, "-1": 9}, {}, ["0", "1", "2"]),
        ({"0": 9, "1": 9, "-1": 2}, {}, ["-1", "0", "1"]),
        ({"EU": 9, "APAC": 9, "NA": 2}, {}, ["APAC", "EU", "NA"]),
        ({"mild": 9, "severe": 9, "none": 2}, {}, ["mild", "none", "severe"]),
        ({"pos": 9, "neg": 9, "N/A": 9, "todo": 9}, {"missing_labels": "todo"}, ["N/A", "neg", "pos"]),
        ({"0.5": 9, "1": 9}, {"task": "sequence_classification"}, ["0.5", "1"]),
    ],
)
def test_missing_label_markers_are_dropped_and_classes_are_printed(
    job, records_file, capsys, counts, overrides, classes
):
    records = [{"text": f"{name} {index}", "label": name} for name, count in counts.items() for index in range(count)]
    prepared = job("bert", train_file=records_file(records, "rows.csv"), **overrides)
    output = capsys.readouterr().out
    assert list(prepared.task.config.id2label.values()) == classes
    assert ", ".join(f"{name!r} {counts[name]}" for name in classes) + "\n" in output
    assert len(prepared.splits.train) + len(prepared.splits.validation) == sum(counts[name] for name in classes)
    for name in counts.keys() - classes:
        assert re.search(rf"{counts[name]} record\(s\): dropped because .*{re.escape(repr(name))}.*line \d", output)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"Y": 9, "y": 2, "N": 9, "n": 3}, {"N": 12, "Y": 11}),
        ({"yes": 9, "Yes": 2, "NO": 9, "no": 1}, {"NO": 10, "yes": 11}),
        ({"0": 9, "1": 9, "1.0": 2}, {"0": 9, "1": 11}),
        ({"very good": 9, "Very_Good": 1, "bad": 9, "bad.": 1}, {"bad": 10, "very good": 10}),
        ({"A": 9, "A-": 9, "A+": 9}, {"A": 9, "A+": 9, "A-": 9}),
        (dict.fromkeys("ABCDEFGHIJabcdefghij", 3), dict.fromkeys("ABCDEFGHIJabcdefghij", 3)),
    ],
)
def test_spellings_of_one_label_are_merged(job, records_file, counts, expected):
    records = [{"text": f"{name} {index}", "label": name} for name, count in counts.items() for index in range(count)]
    file = records_file(records)
    prepared = job("bert", train_file=file, validation_file=file)
    names = prepared.task.config.id2label
    assert Counter(names[label] for label in prepared.splits.train["labels"][:]) == expected


def test_metrics_accept_any_spelling_of_a_reference(job, records_file):
    task = job("bert", train_file=records_file(tiny.make_classification_records())).task
    assert task.score(["yes", "no", "no"], ["YES", "no", "Maybe"])["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    "format_vector",
    [
        lambda vector: str(np.array(vector)),
        lambda vector: str(np.array(vector, float)),
        lambda vector: str(np.array(vector, bool)),
        lambda vector: str(tuple(vector)),
        lambda vector: "{" + ",".join(map(str, vector)) + "}",
        lambda vector: str(tuple(name for name, value in zip("abc", vector, strict=True) if value)),
        lambda vector: str(dict(zip("abc", vector, strict=True))),
    ],
    ids=["numpy", "numpy float", "numpy bool", "tuple", "postgres", "tuple of names", "dict"],
)
def test_label_vectors_are_read_by_position(job, records_file, format_vector):
    vectors = [[1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1]]
    file = records_file([{"text": f"of {vector}", "labels": format_vector(vector)} for vector in vectors], "a.csv")
    assert job("bert", train_file=file, validation_file=file).splits.train["labels"][:] == vectors


@pytest.mark.parametrize("task", ["auto", "multi_label_classification"])
@pytest.mark.parametrize(
    "vectors",
    [[[0.25, 0.75], [0.5, 0.1]], [[0, 2, 0], [1, 0, 0]], [[0, 1, 0], [1, 0, 0, 0]], [{"a": 0.3, "b": 0.7}] * 2],
    ids=["soft", "counts", "ragged", "soft dict"],
)
def test_vectors_that_are_not_binary_are_rejected(job, records_file, task, vectors):
    file = records_file([{"text": f"of {vector}", "labels": vector} for vector in vectors])
    with pytest.raises(UserError, match=r"rows\.jsonl.*(only the values 0 and 1|expected 0 or 1)"):
        job("bert", train_file=file, validation_file=file, task=task)


def test_lists_of_class_ids_are_not_vectors(job, records_file):
    file = records_file([{"text": f"of {ids}", "labels": ids} for ids in ([0, 1], [2], [0, 2])])
    assert job("bert", train_file=file, validation_file=file).splits.train["labels"][:] == [
        [1, 1, 0],
        [0, 0, 1],
        [1, 0, 1],
    ]
