import csv
import datetime
import json
from decimal import Decimal

import datasets
import openpyxl
import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kuramoto_hf.data import files
from kuramoto_hf.data.source import get_cell
from kuramoto_hf.data.text_file import ReadArguments
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.preprocessing.columns import get_known_names, match_columns
from kuramoto_hf.tasks.causal import PackedText
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny

ROWS = [["Hi, there", "NA"], ["null", "007"], ['say "café"', "1.50"], ["two\nlines", "True"]]
CLEAN = 'prompt,completion\n"Hi, there",NA\nnull,007\n"say ""café""",1.50\n"two\nlines",True\n'
OBJECTS = [{"prompt": prompt, "completion": completion} for prompt, completion in ROWS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in OBJECTS)


def open_source(path, **arguments):
    (source,) = files.open_path(str(path), ReadArguments(get_known_names(DataArguments()), **arguments))
    return source


def read_cells(path, names=("prompt", "completion"), **arguments):
    source = open_source(path, **arguments)
    columns = match_columns(PackedText, DataArguments(text_column=list(names)), source)["text"]
    return [
        [get_cell(source.convert_record(record), column) for column in columns] for _, record in source.read_records()
    ]


def read_verbatim(path, **arguments):
    return [list(record.values()) for _, record in open_source(path, verbatim=True, **arguments).read_records()]


def write_text(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


VARIANTS = {
    "clean.csv": CLEAN,
    "byte order mark.csv": "\ufeff" + CLEAN,
    "windows.CSV": CLEAN.replace("\n", "\r\n"),
    "old mac [1].csv": CLEAN.replace("\n", "\r"),
    "blank rows.csv": "\n" + CLEAN.replace("NA\n", "NA\n\n  \n,\n") + ",\n\n",
    "semicolons.csv": 'prompt;completion\nHi, there;NA\nnull;007\n"say ""café""";1.50\n"two\nlines";True',
    "header case.csv": CLEAN.replace("prompt,completion", "Prompt , COMPLETION"),
    "title.csv": "Export of May 3, by the shop\n\n" + CLEAN,
    "padded title.csv": "Prompt,\n,\n" + CLEAN,
    "total.csv": CLEAN + "Total,8.50\n",
    "separator line.csv": "sep=,\n" + CLEAN,
    "joined.csv": CLEAN.replace("null", "prompt,completion\nnull"),
    "index.csv": ',prompt,completion\n0,"Hi, there",NA\n1,null,007\n2,"say ""café""",1.50\n3,"two\nlines",True\n',
    "spreadsheet.tsv": 'prompt\tcompletion\nHi, there\tNA\nnull\t007\n"say ""café"""\t1.50\n"two\nlines"\tTrue\n',
    "clean.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "array.json": "\ufeff\n" + json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": OBJECTS}),
    "indented objects.json": "\n".join(json.dumps(record, indent=2) for record in OBJECTS),
    "key case.jsonl": LINES.replace('"prompt"', '"Prompt"'),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variant_reads_like_the_clean_file(tmp_path, name):
    assert read_cells(write_text(tmp_path, name, VARIANTS[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CLEAN + "one, two, three\n", r"line 7: found 3 cell\(s\).*must be in quotes"),
        ("a.csv", CLEAN + "Total\n", r"line 7: found 1 cell"),
        ("a.csv", CLEAN + '"never closed,x\na,b\n', "line 7: unexpected end of data"),
        ("a.csv", "prompt,completion,prompt\na,b,c\n", "two columns named 'prompt'"),
        ("a.csv", "prompt,completion\n", "has no records"),
        ("a.csv", "", "has no records"),
        ("a.csv", "Shop export\nq;a\n1;2\n3;4\n", "no column 'prompt'.*'q', 'a'"),
        ("a.jsonl", LINES + "{broken\n", "line 5: not valid JSON"),
        ("a.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), r"several lists of records: \['train', 'test'\]"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .*duplicate key 'prompt'"),
        ("a.csv.gz", CLEAN, r"Cannot read .*a\.csv\.gz"),
        ("a.xlsx", CLEAN, "not an Excel workbook"),
        ("a.json", json.dumps(OBJECTS)[:-1] + ",]", r"after 4 item\(s\)"),
        ("a.json", "[1, 2]", "item 1: expected an object"),
        ("a.parquet", CLEAN, "a.parquet: .*[Pp]arquet"),
        ("a.docx", CLEAN, r"cannot read \.docx files.*\.csv"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read_cells(write_text(tmp_path, name, text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CLEAN), ("a.jsonl", LINES), ("a.txt", "café")])
def test_other_encoding_requires_the_encoding_argument(tmp_path, name, text, encoding):
    with pytest.raises(UserError, match=r"not UTF-8.*--encoding"):
        read_cells(write_text(tmp_path, name, text, encoding))
    names = ["text"] if name == "a.txt" else ["prompt", "completion"]
    assert read_cells(tmp_path / name, names, encoding=encoding) == read_cells(write_text(tmp_path, name, text), names)


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("zst", "zstd")])
@pytest.mark.parametrize("name", ["clean.csv", "clean.jsonl", "array.json"])
def test_compressed_file_is_read_and_truncated_archive_is_rejected(tmp_path, name, suffix, codec):
    path = tmp_path / f"{name}.{suffix}"
    path.write_bytes(pa.compress(VARIANTS[name].encode(), codec, asbytes=True))
    assert read_cells(path) == ROWS
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UserError, match="Cannot read"):
        read_cells(path)


def test_workbook_cells_are_read_as_typed(tmp_path):
    book = openpyxl.Workbook()
    for record in [["Export"], [], ["Prompt", "Completion"], *ROWS, [0.1 + 0.2, datetime.date(2024, 3, 1)], [7, None]]:
        book.active.append(record)
    book.create_sheet("Empty")
    book.create_sheet("Read me", 0).append(["Made by the shop"])
    book.active = 1
    book.save(path := tmp_path / "a.xlsx")
    assert read_cells(path) == [*ROWS, ["0.3", "2024-03-01"], ["7", ""]]
    book["Empty"].append(["prompt", "completion"])
    book["Empty"].append(["a", "b"])
    book.save(path)
    with pytest.raises(UserError, match=r"sheets \['Read me', 'Sheet', 'Empty'\]. Select one with --sheet_name"):
        read_cells(path)
    assert read_cells(path, sheet_name="Empty") == [["a", "b"]]


def test_headerless_table_requires_column_names(job, tmp_path):
    path = write_text(tmp_path, "a.tsv", "".join(f"review, number {index}\t{index % 2}\n" for index in range(12)))
    with pytest.raises(UserError, match="no header, pass --column_names"):
        job("bert", train_file=path)
    data = job("bert", train_file=path, column_names=["text", "label"]).splits
    assert len(data.train) + len(data.validation) == 12


def test_unpaired_quotes_in_tsv_do_not_merge_rows(tmp_path):
    records = [["a", "1"], ['"Never again, he said', "2"], ["b", "3"], ['The screen is 15"', "4"], ["c", "5"]]
    assert (
        read_cells(write_text(tmp_path, "a.tsv", "\n".join(map("\t".join, [["prompt", "completion"], *records]))))
        == records
    )


def test_missing_file_error_lists_sibling_files(tmp_path, pairs_file):
    with pytest.raises(UserError, match=r"No such file.*contains: pairs\.csv"):
        read_cells(tmp_path / "pears.csv")


def test_literal_quotes_in_tsv_are_text(tmp_path):
    path = write_text(tmp_path, "a.tsv", 'prompt\tcompletion\n"Stop," he said\tx\n"open\ty\n')
    assert read_cells(path) == [['"Stop," he said', "x"], ['"open', "y"]]


def test_default_column_name_in_a_data_row_is_not_a_header(tmp_path):
    assert read_cells(write_text(tmp_path, "a.csv", "en,de\nhouse,Haus\ntext,Text\ndog,Hund\n"), ["en"]) == [
        ["house"],
        ["text"],
        ["dog"],
    ]


def test_json_numbers_keep_their_digits_and_nested_fields_are_columns(tmp_path):
    path = write_text(tmp_path, "a.jsonl", '{"pair": {"en": "price", "de": 1.50}}')
    ((prompt, completion),) = read_cells(path, ["pair.en", "pair.de"])
    assert (prompt, str(completion), type(completion)) == ("price", "1.50", Decimal)


def test_parquet_class_ids_become_names(tmp_path):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "ja"])})
    records = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    records.to_parquet(tmp_path / "a.parquet")
    assert read_cells(tmp_path / "a.parquet", ["text", "label"]) == [["a", "ja"], ["b", "no"], ["c", None]]


def test_image_directory_uses_subdirectories_as_labels_and_skips_hidden_files(tmp_path):
    directory = tiny.write_images(tmp_path / "images", count=1)
    (directory / "red" / "._0.png").write_bytes(b"resource fork")
    (directory / "green").rename(directory / "train")
    assert files.find_split_directories(str(directory)) == (str(directory), None)
    assert [label for (label,) in read_cells(directory, ["label"])] == ["blue", "red", "train"]


def test_directory_with_a_test_file_is_rejected(tmp_path):
    for name in "train.csv", "test.csv":
        write_text(tmp_path, name, CLEAN)
    with pytest.raises(UserError, match=r"test\.csv and other data"):
        read_cells(tmp_path)


cells = st.text('ab0é,;|\t"\n ', min_size=1, max_size=6).filter(lambda text: text == text.strip())


@given(
    records=st.lists(st.lists(cells, min_size=2, max_size=2), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, records, separator):
    # In a TSV file, a quoted cell whose lines are all complete table lines is deliberately read as unquoted.
    lines = [[line for line in "\t".join(record).split("\n") if line.strip()] for record in records]
    assume(
        separator != "\t"
        or not any(len(record) > 1 and {line.count("\t") for line in record} == {1} for record in lines)
    )
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["prompt", "completion"], *records])
    assert read_cells(path) == records


@given(text=st.text("ab \n", max_size=200), size=st.integers(1, 30))
def test_passages_concatenate_to_the_text(text, size):
    passages = [record for _, record in files.split_passages(text.splitlines(keepends=True), size)]
    assert "".join(passage["text"] for passage in passages) == text.rstrip()
    assert [files.CONTINUES in passage for passage in passages[::-1]] == [index > 0 for index in range(len(passages))]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'text\na\n""\n\nb\n\n', [["a"], [""], [""], ["b"]]),
        ("a.csv", "text,id\na,1\n,\n\ntext,id\ntotal,3\n", [["a", "1"], ["", ""], ["text", "id"], ["total", "3"]]),
        ("a.csv", 'Export\n\ntext,id\r\n a ,"b\r\nc"\r\nd, "e,f"\r\n', [[" a ", "b\r\nc"], ["d", "e,f"]]),
        ("a.txt", "first line\r\n\r\n third line", [["first line"], [""], [" third line"]]),
        ("a.txt", "__label__a one\n__label__b two\n", [["__label__a one"], ["__label__b two"]]),
        ("a.jsonl", '{"text": "a", "answer": "reject"}\n{}\n', [["a", "reject"], []]),
    ],
)
def test_verbatim_mode_yields_every_record_unchanged(tmp_path, name, text, expected):
    assert read_verbatim(write_text(tmp_path, name, text)) == expected


def test_verbatim_mode_reads_sentences_by_line_for_a_tagger(tmp_path):
    path = write_text(tmp_path, "a.txt", "Ann met Bob\nIt rained\n")
    assert read_verbatim(path, expects_tags=True) == [["Ann met Bob"], ["It rained"]]


def test_verbatim_mode_keeps_empty_workbook_rows(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["text", "id"], [" a", 1], [], ["Total", 1], []]:
        workbook.active.append(row)
    workbook.save(path := tmp_path / "a.xlsx")
    assert read_verbatim(path) == [[" a", "1"], ["", ""], ["Total", "1"]]


@given(rows=st.lists(st.lists(st.text('a1,"\r\n ', max_size=5), min_size=2, max_size=2), max_size=5))
def test_verbatim_mode_round_trips_any_csv_cell(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "verbatim.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], *rows])
    assert read_verbatim(path) == rows


def test_apostrophe_is_removed_only_before_a_formula(tmp_path):
    path = write_text(tmp_path, "a.csv", "prompt,completion\n'=SUM(A1),'tis\n")
    assert read_cells(path) == [["=SUM(A1)", "'tis"]]


def test_trailing_spaces_of_a_text_line_are_not_part_of_the_input(tmp_path):
    assert read_cells(write_text(tmp_path, "a.txt", "a b \t\n"), ["text"], verbatim=True) == [["a b"]]
