"""What every store promises."""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from jcomposer.storage import StorageError, locate


def test_a_missing_file_is_missing(root, tmp_path):
    file = root / "nothing"
    assert (file.exists(), file.names(), file.files(), root.parent.exists()) == (False, [], {}, False)
    assert (root.parent.names(), root.names()) == ([], [])
    for action in (file.size, file.read, lambda: file.download(tmp_path / "out" / "file")):
        with pytest.raises(FileNotFoundError, match="nothing"):
            action()
    file.delete()
    assert not list((tmp_path / "out").iterdir())


def test_a_version_changes_with_the_file_alone(root, kind):
    if kind in ("mlflow", "volume", "oci"):
        pytest.skip("The store, or its stand-in, tells none.")
    (file := root / "data").write(b"old")
    before = file.version()
    assert before == file.version()
    if file.local:  # a disk's clock may tick more slowly than this test runs
        os.utime(file.local, (0, 0))
        before = file.version()
    file.write(b"new")
    assert file.version() != before


def test_files_and_folders(root):
    for name, data in {"run/a": b"old", "run/ab/c/d": b"", "run/ab/e": b"ee", "runner": b"beside"}.items():
        (root.parent / name).write(data)
    (root / "a").write(b"newer")
    assert ((root / "a").read(), (root / "a").size(), (root / "ab/c/d").read()) == (b"newer", 5, b"")
    assert (root.parent.names(), root.names(), (root / "a").names()) == (["run", "runner"], ["a", "ab"], [])
    assert (root.files(), (root / "a").files()) == ({"a": 5, "ab/c/d": 0, "ab/e": 2}, {})
    assert (root / "a").exists() and not (root / "ab").exists() and not (root / "a/below").exists()
    with pytest.raises(FileNotFoundError):
        (root / "ab").read()
    (root / "ab").delete()
    (root / "a").delete()
    assert (root.names(), root.files()) == (["ab"], {"ab/c/d": 0, "ab/e": 2})
    assert locate(str(root), "root") == root


def test_names_are_literal(root, kind):
    names = ["a1", "a[1]", "a*", "a b+c", "é=&/f"]
    risky = ["a?b", "a#b", "a%20b"]
    if kind == "mlflow":
        for name in risky:
            with pytest.raises(StorageError, match="MLflow cannot hold"):
                (root / name).write(b"")
    else:
        names += risky
    for name in names:
        (root / name).write(name.encode())
    assert {name: (root / name).read().decode() for name in root.files()} == {name: name for name in names}
    (root / "a*").delete()
    (root / "a[1]").delete()
    assert root.files().keys() == set(names) - {"a*", "a[1]"}


def test_an_exclusive_write_replaces_nothing(root):
    (root / "lock").write(b"first", exclusive=True)
    for data in (b"first", b"second"):
        with pytest.raises(FileExistsError):
            (root / "lock").write(data, exclusive=True)
    assert ((root / "lock").read(), root.names()) == (b"first", ["lock"])


def test_one_of_many_exclusive_writers_wins(root, kind):
    if kind in ("memory", "mlflow", "gcs", "s3_bucket"):
        pytest.skip("the store, or its emulator, looks first and then writes")

    def wins(index):
        try:
            (root / "lock").write(b"writer %d" % index, exclusive=True)
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(wins, range(8)))
    assert (sum(won), (root / "lock").read()) == (1, b"writer %d" % won.index(True))


@pytest.mark.parametrize("size", [0, 11 * 2**20], ids=["empty", "in parts"])
def test_transfers(root, size, tmp_path):
    data, counts = random.Random(0).randbytes(size), []
    (tmp_path / "source").write_bytes(data)
    with ThreadPoolExecutor(1) as pool:
        pool.submit((root / "deep/file").upload, tmp_path / "source").result()
    (root / "deep/file").download(tmp_path / "new" / "copy", counts.append)
    assert (tmp_path / "new" / "copy").read_bytes() == data
    assert (sum(counts), root.files()) == (size, {"deep/file": size})
    with pytest.raises(FileNotFoundError, match="absent"):
        (root / "other").upload(tmp_path / "absent")


def test_a_missing_bucket_is_not_an_empty_one(root, kind, tmp_path):
    if kind in ("local", "memory"):
        pytest.skip("has no buckets")
    file = locate(re.sub(r"[^/@]+(@\w+)?/run$", r"absent\1/file", str(root)), "root")
    writes = [] if kind == "seaweedfs" else [lambda: file.write(b"x")]  # which would create the bucket
    for action in (file.exists, file.names, file.files, file.read, file.delete, *writes):
        with pytest.raises(StorageError, match="absent"):
            action()
