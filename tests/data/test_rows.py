import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import lz4.frame
import pyarrow as pa
import pyarrow.parquet
import pytest
import zstandard

from jcomposer import JComposerError
from jcomposer.data import ICL
from jcomposer.data.io import rows
from jcomposer.storage import locate

ROWS = [{"id": "1", "text": 'Café, "日本"; 🙂\nsecond\u2028line'}, {"id": "2", "text": "a\tb"}]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstandard.compress,
    ".lz4": lz4.frame.compress,
}


def read_rows(*arguments):
    """With each row's number in place of its file and line."""
    return ((int(place.rpartition(" ")[2]), row) for place, row in rows.read_rows(*arguments))


def as_csv(delimiter=","):
    writer = csv.DictWriter(out := io.StringIO(), list(ROWS[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return out.getvalue()


def as_parquet():
    pa.parquet.write_table(pa.Table.from_pylist(ROWS), out := io.BytesIO())
    return out.getvalue()


JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS)
TEXTS = {
    "a.jsonl": (JSON_LINES, [1, 3]),
    "no suffix": (JSON_LINES.strip(), [1, 3]),
    "list.json": (json.dumps(ROWS, indent=1), [2, 6]),
    "A.CSV": (as_csv(), [2, 4]),
    "excel.csv": (f"sep=;\n{as_csv(';')};\n", [3, 5]),
    "semicolons.csv": (f"\n{as_csv(';')}", [3, 5]),
    "spaced.csv": (as_csv().replace("id,", "id, ").replace("1,", "1, ").replace("2,", "2, "), [2, 4]),
    "a.tsv": (as_csv("\t"), [2, 4]),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_each_row_comes_with_its_line(name, encoding, newline, monkeypatch):
    monkeypatch.setattr("jcomposer.utils.text.PIECE", 7)  # so that characters and newlines are cut in two
    content, lines = TEXTS[name]
    Path(name).write_bytes(content.replace("\n", newline).encode(encoding))
    assert list(read_rows(name)) == list(zip(lines, ROWS, strict=True))


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_compressed_and_remote_files_read_the_same_unless_cut_short(name, suffix, tmp_path):
    packed = PACKERS[suffix](as_parquet() if "parquet" in name else JSON_LINES.encode())
    url = f"memory://{tmp_path.name}/{name}{suffix}"
    locate(url, "").write(packed)
    assert [row for _, row in read_rows(url)] == ROWS
    locate(url, "").write(packed[:-4])
    with pytest.raises(JComposerError, match=f"{name}{suffix}.*(cut short|not valid JSON)"):
        list(read_rows(url))


def test_a_quote_is_text_in_a_tsv_file_that_does_not_quote():
    Path("a.tsv").write_text('text\tn\n"Yes," he said\t1\n"and so\t2\n')
    assert [row["text"] for _, row in read_rows("a.tsv")] == ['"Yes," he said', '"and so']


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jsonl", b'{}\n\n{"a": 1,}\n', "line 3: this is not valid JSON"),
        ("a.jsonl", b'{}\n"words"\n', "line 2: expected an object"),
        ("a.json", b'\n[\n{},\n{"a"}]', "line 4: this is not valid JSON"),
        ("a.jsonl", b'{}\n{"a": "caf\xe9"}\n', "line 2: byte 0xe9"),
        ("a.csv", b"text\none\ntwo, three\n", "line 3: there are 2 cells, but the header on line 1 has 1"),
        ("a.csv", b'a,b\n1,"two\n3,4\n', "line 2: the quotes do not pair up"),
        ("a.csv", b"a,a\n1,2\n", "line 1: two columns are called 'a'"),
        ("a.csv", b"PK\3\4", "is a zip archive"),
        ("a.parquet", b"text\n", "is not a valid Parquet file"),
        ("gone.jsonl", None, "No such file"),
    ],
)
def test_bad_content_is_named(name, content, problem):
    if content:
        Path(name).write_bytes(content)
    with pytest.raises(JComposerError, match=f"{name}.*{problem}"):
        list(read_rows(name))


def texts_of(name, content):
    Path(name).write_text(content)
    return [(line, row["text"]) for line, row in read_rows(name, lambda names: "text" in names)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Report,\n,\nid,text\n1,one\n"),
        ("a.csv", "# Exported today\n# by me\nid;text\n1;one\n"),
        ("a.csv", 'Report\n""\ntext\none\n'),
        ("a.tsv", "Report\n\nid\ttext\n1\tone"),
    ],
)
def test_a_title_above_the_header_is_skipped_with_a_warning(name, content):
    with pytest.warns(UserWarning, match=f"{name} has its header on line 3"):
        assert texts_of(name, content) == [(4, "one")]


def test_a_row_that_holds_a_column_s_name_is_no_header():
    Path("a.csv").write_text("id,kind\n1,text\n")
    assert list(read_rows("a.csv", lambda names: "text" in names)) == [(2, {"id": "1", "kind": "text"})]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("commas.tsv", 'id,text\n1,"a, b"\n', [(2, "a, b")]),
        ("joined.csv", "id,text\n1,a\n\ufeffid,text\n2,b\n", [(2, "a"), (4, "b")]),
        ("open.csv", "id,text,\n1,a\n", [(2, "a")]),
        ("speech.tsv", 'id\ttext\n1\t"So\n2\tit ends"\n', [(2, '"So'), (3, 'it ends"')]),
    ],
)
def test_no_row_is_lost_or_added(name, content, expected):
    assert texts_of(name, content) == expected


def test_questions_in_a_spreadsheet():
    Path("a.csv").write_text('Quiz;;\nQuery;Choices;Gold\n1+1;"[""2"", ""3""]";0\n')
    with pytest.warns(UserWarning, match="skipped as a title"):
        (question,) = ICL("a.csv", tokenizer="bytes").source(0, training=False).data
    assert question.options == (("1+1", "2"), ("1+1", "3"))
