import gzip
import struct
from pathlib import Path

import pytest

from jcomposer.data.io import text
from jcomposer.data.io.finding import find_files, find_remote_files
from jcomposer.data.io.text import TextFile, decode_text
from jcomposer.storage import locate
from jcomposer.utils.errors import JComposerError

TEXT = "Café au lait, 日本 🙂\n\n\tsecond paragraph \n"


def read_text(entries):
    return "".join(
        text.read_text([TextFile(path, str(path)) for entry in entries for path in find_files(entry)])
    ).encode()


@pytest.fixture
def books(tmp_path):
    folder = tmp_path / "mes livres [é]"
    (folder / "more").mkdir(parents=True)
    for name, content in {"b.txt": "b\n", "a.txt": "a", "[a].md": "literal", "more/c.txt": "c"}.items():
        (folder / name).write_text(content)
    for name in ".DS_Store", "._a.txt", "Thumbs.db", "a.txt~":
        (folder / name).write_bytes(b"\0\5\26\7")
    return folder


def test_real_files(shared_data):
    shakespeare = read_text([shared_data / "text" / "tinyshakespeare"])
    assert (len(shakespeare), shakespeare.count(b"\n"), len(set(shakespeare))) == (1_115_394, 40_000, 65)
    wikitext = shared_data / "text" / "wikitext-2" / "wiki.valid.tokens"
    assert read_text([wikitext]) == wikitext.read_bytes()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", f"utf-{x}") for x in ("8", "16-le", "16-be"))]
)
def test_every_way_of_saving_gives_the_same_text(pack, newline, mark, encoding):
    assert decode_text(pack((mark + TEXT.replace("\n", newline)).encode(encoding)), "book") == TEXT


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["b.txt", "a.txt"], b"b\na"),
        (["a.txt", "b.txt"], b"a\nb\n"),
        (["**/*"], b"literal\na\nb\nc"),
        (["*"], b"literal\na\nb\n"),
        (["[ab].txt", "more"], b"a\nb\nc"),
        (["**/*.txt"], b"a\nb\nc"),
        (["[a].md"], b"literal"),
    ],
)
def test_files_folders_and_globs(books, names, expected, monkeypatch):
    assert read_text([books / name for name in names]) == expected
    monkeypatch.chdir(books)
    assert read_text([Path(name) for name in names]) == expected


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", " is empty"),
        (b"\xef\xbb\xbf", " is empty"),
        ("one\r\ncafé\r\n".encode("cp1252"), ", line 2: byte 0xe9 is not valid UTF-8"),
        ("one\ntwo\nthree".encode("utf-16")[:-1], ", line 3: .* not valid UTF-16"),
        ("one".encode("utf-32"), ", line 1: found binary data"),
        ("one".encode("utf-16-le"), ", line 1: found binary data"),
        (b"one\ntwo\0\0", ", line 2: found binary data"),
        (struct.pack("<4H", 1, 2, 3, 4), ", line 1: found binary data"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], " is damaged"),
    ],
)
def test_bad_content_is_named(tmp_path, content, problem):
    (tmp_path / "book").write_bytes(content)
    with pytest.raises(JComposerError, match=f"book{problem}"):
        read_text([tmp_path / "book"])


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["gone"], "gone does not exist"),
        (["*.csv"], "No file matches"),
        (["."], "no files"),
    ],
)
def test_nothing_to_read(tmp_path, names, problem):
    with pytest.raises(JComposerError, match=problem):
        read_text([tmp_path / name for name in names])


def test_a_glob_takes_a_suffix_in_any_case_and_no_marker_of_spark(books):
    (books / "C.TXT").write_text("C")
    (books / "_SUCCESS").touch()
    assert read_text([books / "*.txt"]) == b"C\na\nb\n"
    assert read_text([books / "*"]) == b"C\nliteral\na\nb\n"


def test_a_folder_s_subfolders_are_neither_read_nor_left_out_unasked(books):
    with pytest.raises(JComposerError, match=r"subfolder more. Name .*/\*\*/\* to read"):
        read_text([books])
    (books / "more/c.txt").rename(books / "more/.hidden")
    assert read_text([books]) == b"literal\na\nb\n"


@pytest.mark.parametrize(
    "pattern", ["**/train.txt", "**/train*.txt", "*/*.txt", "*.txt", "**/*", "a/**", "?/train.txt"]
)
def test_a_glob_finds_the_same_files_in_a_store_as_on_a_disk(pattern, tmp_path):
    url = f"memory://{tmp_path.name}"
    for name in "train.txt", "pretrain.txt", "a/train.TXT", "a/b/train.txt", "train/val.txt", "a/.hidden.txt":
        for root in tmp_path, url:
            (locate(root, "") / name).write(name.encode())
    on_disk = {file.read_bytes() for file in find_files(tmp_path / pattern)}
    assert {file.read() for file in find_remote_files(f"{url}/{pattern}")} == on_disk
    with pytest.raises(JComposerError, match="must stand alone"):
        find_remote_files(f"{url}/**.txt")
