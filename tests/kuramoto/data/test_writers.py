import csv
import json
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from kuramoto_hf.data import records
from kuramoto_hf.data.writers import check_output_file, is_formula, write_records
from linsys_hf._shared.errors import UserError

RECORDS = [
    {"id": 1, "text": 'a, "b"\nc\u2028😀', "mixed": 1, "prediction": None},
    {"id": 2, "text": "=1+1", "mixed": "x", "prediction": ["B-LOC", "O"], "late": Decimal("-0.50")},
]


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_BATCH_RECORDS", 1)

    def write_batches(name, content=RECORDS, overwrite=False):
        write_records(iter(content), tmp_path / name, ["prediction", "absent"], overwrite=overwrite)
        return tmp_path / name

    return write_batches


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_table_has_every_column_and_no_formula(write_file, name, delimiter):
    with write_file(name).open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file, delimiter=delimiter)) == [
            ["id", "text", "mixed", "late", "prediction"],
            ["1", RECORDS[0]["text"], "1", "", ""],
            ["2", "'=1+1", "x", "-0.50", '["B-LOC", "O"]'],
        ]


@pytest.mark.parametrize("text", ["=1", " =A1", "\t=A1", "+SUM(A1)", "-1+LOG10 (2)", "@ABS(1)", "-2+cmd|' /C calc'!A0"])
def test_executable_cell_is_a_formula(text):
    assert is_formula(text)


@pytest.mark.parametrize("text", ["+44 20", "+44 (0)20 7946", "-5", "- item", "@name wow! :(", "f(x)", "a=b", ""])
def test_ordinary_cell_is_not_a_formula(text):
    assert not is_formula(text)


def test_json_lines_are_unchanged(write_file):
    assert [json.loads(line) for line in write_file("out.jsonl").read_bytes().splitlines()] == RECORDS


def test_parquet_types_cover_all_records(write_file):
    assert pq.read_table(write_file("out.parquet")).to_pylist() == [
        RECORDS[0] | {"mixed": "1", "late": None},
        RECORDS[1],
    ]
    table = pq.read_table(write_file("large.parquet", [{"id": 2**60 + 1}, {"id": 0.5}]))
    assert table["id"].to_pylist() == [str(2**60 + 1), "0.5"]


def test_failed_write_keeps_the_existing_file(write_file, tmp_path):
    content = (file := write_file("out.csv")).read_bytes()
    with pytest.raises(ZeroDivisionError):
        write_file("out.csv", ({"a": 1 / number} for number in (1, 0)), overwrite=True)
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], content)


def test_overwriting_keeps_the_mode_and_other_files(write_file, tmp_path):
    (tmp_path / "out.csv").touch(0o600)
    (tmp_path / ".writing").mkdir()
    (tmp_path / ".writing" / "draft.md").write_text("A draft.")
    assert write_file("out.csv", overwrite=True).stat().st_mode & 0o777 == 0o600
    assert (tmp_path / ".writing" / "draft.md").read_text() == "A draft."


def test_file_created_during_the_run_and_the_output_are_both_kept(write_file, tmp_path):
    def iter_records():
        (tmp_path / "out.csv").write_text("other")
        yield {"id": 1}

    with pytest.raises(FileExistsError):
        write_file("out.csv", iter_records())
    assert {path.name == "out.csv": path.read_text() for path in tmp_path.iterdir()} == {
        True: "other",
        False: "id\n1\n",
    }


def test_link_to_an_input_file_is_rejected(write_file, tmp_path):
    (tmp_path / "link.csv").hardlink_to(file := write_file("input.csv"))
    with pytest.raises(UserError, match="is an input file"):
        check_output_file("--output_file", tmp_path / "link.csv", [str(file)], overwrite=True)
