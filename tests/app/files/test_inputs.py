"""Files as people really have them."""

import gzip
import importlib.util
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.files.errors import Refused
from app.files.inputs import jsonl
from app.files.inputs.numbers import with_point
from tests.app.files.support import table_of

CLEAN = [{"id": "007", "text": "a b"}, {"id": "010", "text": "é"}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", **reading):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        table = table_of(path, **reading)
        rows = list(table.rows())
        assert table.count == len(rows) and list(table.rows(1)) == rows[1:]
        return [row.error or row.value for row in rows]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "id,text\n007,a b\n010,é",
        "\ufeffid;text\r\n007;a b\r\n010;é\r\n",
        '\ufeff"id","text"\r"007","a b"\r"010","é"\r',
        "id\ttext\n007\ta b\n010\té\n",
        "id | text\n007|a b\n010|é\n",
        "sep=;\nid;text\n007;a b\n010;é\n",
        "\n\nid,text\n\n007,a b\n,\n , \n010,é\n\n",
        "Export\nid,text\n007,a b\n010,é\n",
        "export;\nid;text\n007;a b\n010;é\n",
        "Sales, by region\nid;text\n007;a b\n010;é\n",
        '"Sales, by region",\n,\nid,text\n007,a b\n010,é\n',
        "\ufeffsep=;\r\nReport 2024;;\r\nMade on Monday;;\r\n;;\r\nid;text;\r\n007;a b;\r\n;;\r\n010;é;\r\n",
        ";Report;\n;id;text\n;007;a b\n;010;é\n",
        "id,text\n007,a b,\n010,é,,\n",
    ],
)
def test_a_csv_from_a_spreadsheet_reads_like_a_clean_one(read, text):
    assert read(text) == CLEAN


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Text\nHello, world\nBye, all\n", [{"Text": "Hello, world"}, {"Text": "Bye, all"}]),
        ("text\na,b\nc,d\n", [{"text": "a,b"}, {"text": "c,d"}]),
        ("Price\n1,5\n2,5\n", [{"Price": "1,5"}, {"Price": "2,5"}]),
        ('text\n"a ""b""\r\nc"\n\nd; e\n', [{"text": 'a "b"\r\nc'}, {"text": "d; e"}]),
        ("My texts\n\ntext\na\n", [{"text": "a"}]),
        (",text\n0,a\n", [{"column_1": "0", "text": "a"}]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", [{"a": "1,5", "b": "2,5"}, {"a": "3,5", "b": "4,5"}]),
        ("a,b\nx,\ny,\n,\nz,w\n", [{"a": "x", "b": ""}, {"a": "y", "b": ""}, {"a": "z", "b": "w"}]),
        ("a,b\nx,y\n,\nz,w\n", [{"a": "x", "b": "y"}, {"a": "z", "b": "w"}]),
        ("Report;2024;\n;;\na;b;c\n1;2;3\n", [{"a": "1", "b": "2", "c": "3"}]),
        ("Sales;;\nid;2023;2024\na;1;2\n", [{"id": "a", "2023": "1", "2024": "2"}]),
        ("a,b\n", []),
        pytest.param(f"a\n{'x' * 200_000}\n", [{"a": "x" * 200_000}], id="a huge cell"),
    ],
)
def test_no_row_is_taken_for_a_header_or_cut(read, text, rows):
    assert read(text) == rows


def test_a_ragged_row_fails_alone(read):
    short, long, quoted, *rest = read('a,b\n1\n1,2,3\n"x"y,2\n3,4\n5,6\n')
    assert short == "Line 2 has 1 cells, and the header has 2"
    assert "Line 3 has 3 cells" in long and "Line 4 has a stray quote" in quoted
    assert rest == [{"a": "3", "b": "4"}, {"a": "5", "b": "6"}]


def test_options_overrule_what_is_found(read):
    assert read("x,y\nid;text\n007;a b\n010;é\n".encode("cp1252"), encoding="cp1252", header_line=2) == CLEAN
    assert read("id:text\n007:a b\n010:é\n".encode("utf-16"), encoding="utf-16", delimiter=":") == CLEAN
    assert read(gzip.compress("id,text\n007,a b\n010,é".encode()), "in.csv.gz") == CLEAN
    assert read('"é"\n'.encode("utf-16"), "in.txt", format="jsonl", encoding="utf-16") == ["é"]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("a,b\n1,é\n".encode("cp1252"), "in.csv", "--encoding cp1252"),
        ("a,b\n".encode("utf-16"), "in.csv", "--encoding utf-16"),
        ("a,b\n".encode("utf-16-le"), "in.csv", "--encoding utf-16"),
        ('{"a": 1}\n'.encode("utf-16"), "in.jsonl", "--encoding utf-16"),
        ("a,b,a\n1,2,3\n", "in.csv", "'a' more than once"),
        ('a,b\n1,"2\n3,4\n', "in.csv", "quote on line 2"),
        ("Report,2024\na,b,c\n1,2,3\n", "in.csv", "--header-line"),
        ("1,2\n3,4\n", "in.csv", "no header"),
        ("\n\n", "in.csv", "no header"),
        ('[\n {"a": 1}\n]\n', "in.jsonl", "several lines"),
        ("[1]", "in.json", "--format jsonl"),
        ("PK", "in.xlsx", "Save the sheet as CSV"),
        ("a,b\n", "in.parquet", "cannot be read as Parquet"),
        (gzip.compress(b"1\n" * 99, mtime=0)[:-9], "in.jsonl.gz", "not a whole gzip file"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, content, name, cause):
    with pytest.raises(Refused, match=cause):
        read(content, name)


def test_parquet_names_its_extra(read, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Refused, match=r"pip install 'relight\[parquet\]'"):
        read("", "in.parquet")


def test_a_bad_line_of_jsonl_fails_alone(read, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_ROW_BYTES", 20)
    rows = read(b'\xef\xbb\xbf"a"\r\n\n{"a":\n"\xff"\n"%b"\n[1]' % (b"x" * 70), "in.jsonl")
    assert (rows[0], rows[4:]) == ("a", [[1]])
    assert [row[:19] for row in rows[1:4]] == [
        "Line 3 is not JSON:",
        "Line 4 is not UTF-8",
        "Line 5 is larger th",
    ]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,5", "1.250", "-1.234,56"], [1.5, 1250, -1234.56]),
        (["1.5", "1.250", "3"], [1.5, 1.25, 3]),
        (["1.250", "3"], None),
        (["1,250", "3"], None),
    ],
)
def test_a_decimal_mark_is_never_guessed(tmp_path, cells, numbers):
    (path := tmp_path / "in.csv").write_text("id;x\n" + "".join(f"a;{cell}\n" for cell in cells))
    if numbers is None:
        with pytest.raises(Refused, match="--decimal"):
            table_of(path).decimal_mark(["x"])
    else:
        mark = table_of(path).decimal_mark(["x"])
        assert [float(with_point(cell, mark)) for cell in cells] == numbers


def test_a_parquet_value_that_python_cannot_hold_fails_alone(tmp_path):
    days = pa.array([0, 2**30, 1], pa.date32())
    pq.write_table(pa.table({"day": days}), path := tmp_path / "in.parquet", row_group_size=2)
    assert [bool(row.error) for row in table_of(path).rows()] == [False, True, False]
    assert [str(row.value["day"]) for row in table_of(path).rows(2)] == ["1970-01-02"]


def test_a_folder_gives_its_files_in_order(tmp_path):
    for name in "b.txt", "a/z.txt", ".hidden", ".git/x", "Thumbs.db":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "a/again").symlink_to(tmp_path)
    (tmp_path / "c").symlink_to("nowhere")
    os.mkfifo(tmp_path / "d")
    rows = list(table_of(tmp_path).rows())
    assert [row.value["file"] for row in rows] == ["a/z.txt", "b.txt", "c", "d"]
    assert [bool(row.error) for row in rows] == [False, False, True, True]
