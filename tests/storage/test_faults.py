import errno
import gzip
import itertools
import json
import os
import threading
import traceback
import urllib.request
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from werkzeug import Request, Response

from jcomposer.storage import StorageError, filesystems, locate, retries, store
from jcomposer.storage.retries import retrying
from tests.stores import SECRET, Server, s3_server, use_environment


def failing(*errors):
    """An action that raises each of `errors`, and then works."""
    left = list(errors)

    def action(*args):
        if left:
            raise left.pop(0)
        return "done"

    return action


def first(count, error, when=""):
    seen = itertools.count()
    return lambda request: error if when in request and next(seen) < count else None


@pytest.mark.parametrize(
    "error",
    [
        *(OSError(number, os.strerror(number)) for number in (errno.ENOSPC, errno.EIO, errno.ESTALE)),
        ValueError("RESOURCE_EXHAUSTED: Error writing\nlocal file"),
        ValueError("UNKNOWN: [OS error 28: No space left on device]"),
        ConnectionResetError("reset"),
        TimeoutError(),
    ],
    ids=repr,
)
def test_a_passing_fault_is_retried_with_longer_and_longer_delays(error, monkeypatch):
    monkeypatch.setattr(retries, "DELAYS", (1, 2, 4))
    monkeypatch.setattr(retries, "sleep", (slept := []).append)
    assert retrying(failing(*[error] * 3), "save") == "done"
    assert list(map(int, slept)) == [1, 2, 4]
    with pytest.raises(StorageError, match=r"^Could not save in 4 attempts: .+\. .+\.$"):
        retrying(failing(*[error] * 4), "save")


@pytest.mark.parametrize("error", [PermissionError("no"), OSError(errno.EROFS, "no"), ValueError("no")], ids=repr)
def test_a_lasting_fault_is_not_retried(error):
    with pytest.raises(StorageError, match=r"Could not save: .*no\."):
        retrying(failing(error), "save")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    (file := locate(tmp_path, "key") / "file").write(b"old")
    monkeypatch.setattr(os, "fsync", failing(*[OSError(errno.ENOSPC, "No space left on device")] * 4))
    with pytest.raises(StorageError, match=r"No space left on device\. Free some space"):
        file.write(b"new")
    assert (file.read(), file.parent.names()) == (b"old", ["file"])


def test_a_local_write_syncs_new_folders_then_the_file_then_its_name(tmp_path, monkeypatch):
    synced, file = [], tmp_path / "new" / "file"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, file.exists())))
    locate(file, "key").write(b"data")
    assert synced == [(tmp_path.stat().st_ino, False), (file.stat().st_ino, False), (file.parent.stat().st_ino, True)]


def test_an_exclusive_write_needs_no_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", failing(*[OSError(errno.ENOTSUP, "no links")] * 2))
    (file := locate(tmp_path, "key") / "lock").write(b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        file.write(b"second", exclusive=True)
    assert (file.read(), file.parent.names()) == (b"first", ["lock"])


def test_local_folders_and_links(tmp_path):
    root = locate(tmp_path, "key")
    (root / "theirs/file").write(b"x")
    (tmp_path / "ours" / "empty").mkdir(parents=True)
    (tmp_path / "ours" / "link").symlink_to(tmp_path / "theirs")
    assert ((root / "ours").names(), (root / "ours").files()) == (["empty", "link"], {})
    for name in ("ours/link", "ours/empty", "ours", "theirs"):
        (root / name).delete()
    assert (root.names(), root.files()) == (["theirs"], {"theirs/file": 1})
    for name in ("theirs", "theirs/file/below"):
        with pytest.raises(StorageError):
            (root / name).write(b"")


@pytest.mark.parametrize(
    "error",
    [(500, "InternalError"), (503, "SlowDown"), (429, "TooManyRequests")],
    ids=str,
)
def test_s3_that_fails_for_a_while(s3_bucket, error):
    file = locate(s3_bucket, "key") / "file"
    for action, result in [(lambda: file.write(b"data"), None), (file.read, b"data"), (file.parent.names, ["file"])]:
        s3_server().fault = first(2, error)
        assert action() == result


def test_s3_is_sent_again_what_arrived_garbled(s3_bucket):
    s3_server().fault = first(2, (400, "XAmzContentSHA256Mismatch"))
    (file := locate(s3_bucket, "key") / "file").write(b"data")
    assert file.read() == b"data"


@pytest.mark.parametrize(("error", "attempts"), [((403, "AccessDenied"), 1), ((500, "InternalError"), 4)], ids=str)
def test_s3_that_keeps_failing_never_looks_empty_nor_shows_a_secret(s3_bucket, error, attempts):
    file, server = locate(s3_bucket, "key") / "file", s3_server()
    server.fault = lambda request: error
    for action in (file.exists, file.names, file.files, file.read, file.delete, lambda: file.write(b"")):
        server.requests.clear()
        with pytest.raises(StorageError, match=str(file)) as caught:
            action()
        assert len(server.requests) == attempts
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_s3_that_is_down_at_composer_s_endpoint(s3_bucket, monkeypatch):
    server = Server(lambda environ, start_response: threading.Event().wait(2))
    monkeypatch.setenv("S3_ENDPOINT_URL", server.url)
    monkeypatch.setattr(store, "TIMEOUT", 0.2)
    monkeypatch.setattr(retries, "DELAYS", (0,))
    with pytest.raises(StorageError, match=r"in 2 attempts: .* Check the address and the network"):
        (locate(s3_bucket, "key") / "file").exists()
    server.stop()


def test_s3_without_credentials(s3_bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match=r"file: Unable to locate credentials"):
        (locate(s3_bucket, "key") / "file").exists()


def test_s3_repeats_only_a_failed_part_and_aborts_when_it_gives_up(s3_bucket, tmp_path):
    root, server = locate(s3_bucket, "key"), s3_server()
    (tmp_path / "file").write_bytes(bytes(filesystems.PART + 1))
    server.fault = first(3, (500, "InternalError"), "partNumber=2")
    (root / "good").upload(tmp_path / "file")
    assert [sum(f"partNumber={n}" in request for request in server.requests) for n in (1, 2)] == [1, 4]
    server.fault = first(4, (500, "InternalError"), "partNumber=2")
    with pytest.raises(StorageError, match="upload file"):
        (root / "bad").upload(tmp_path / "file")
    assert root.files() == {"good": filesystems.PART + 1}
    with urllib.request.urlopen(f"{server.url}/{s3_bucket.removeprefix('s3://')}?uploads") as response:
        assert b"<Upload>" not in response.read()


@pytest.mark.parametrize(("landed", "error"), [(b"ours", (500, "InternalError")), (b"theirs", None)])
def test_s3_tells_a_rival_s_exclusive_write_from_its_own_with_a_lost_answer(s3_bucket, landed, error):
    file, server = locate(s3_bucket, "key") / "lock", s3_server()

    def land_first(request):
        if request.startswith("PUT"):
            server.fault = None
            file.write(landed)
            return error
        return None

    server.fault = land_first
    try:
        file.write(b"ours", exclusive=True)
    except FileExistsError:
        assert landed == b"theirs"
    assert file.read() == landed


@pytest.fixture
def custom():
    """A file system of a user's, and a file in it."""

    class Custom(MemoryFileSystem):
        protocol, store, pseudo_dirs = "custom", {}, [""]

    fsspec.register_implementation("custom", Custom, clobber=True)
    return Custom, locate("custom://bucket/file", "key")


def test_a_store_that_writes_in_place_keeps_no_half_file(custom):
    kind, file = custom

    def write_half(self, path, data):
        MemoryFile(self, path, data[:2]).commit()
        raise ConnectionResetError("cut")

    kind.pipe_file = write_half
    with pytest.raises(StorageError, match="cut"):
        file.write(b"data")
    assert not file.exists()


@pytest.mark.parametrize("part", [4, 100])
def test_a_short_download_is_an_error(custom, part, tmp_path, monkeypatch):
    kind, file = custom
    file.write(b"0123456789")
    monkeypatch.setattr(filesystems, "PART", part)
    kind.cat_file = lambda *args, **options: b"01"
    with pytest.raises(StorageError, match="got 2 of 10 bytes"):
        file.download(tmp_path / "copy")
    assert not list(tmp_path.iterdir())


def test_a_call_that_hangs_is_given_up(custom, monkeypatch):
    (kind, file), release = custom, threading.Event()
    file.exists()
    monkeypatch.setattr(store, "TIMEOUT", 0.005)
    kind.info = lambda *args: release.wait()
    with pytest.raises(StorageError, match="no answer"):
        file.exists()
    release.set()


@pytest.mark.parametrize("is_unpacked_by_the_server", [False, True])
def test_an_object_that_gcs_keeps_gzipped_is_read_whole(is_unpacked_by_the_server, monkeypatch):
    text = b"a line of text\n" * 600
    packed = gzip.compress(text)

    @Request.application
    def service(request):
        if request.args.get("alt") != "media":
            return Response(json.dumps({"name": "a.txt", "size": str(len(packed)), "contentEncoding": "gzip"}))
        return Response(text) if is_unpacked_by_the_server else Response(packed, headers={"Content-Encoding": "gzip"})

    server = Server(service)
    use_environment(monkeypatch, STORAGE_EMULATOR_HOST=server.url, GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
    monkeypatch.setattr(filesystems, "PART", 16)
    pytest.importorskip("gcsfs")
    assert locate("gs://bucket/a.txt", "path").read() == text
    server.stop()


def test_tensorstore_s_errors_are_cut_down_to_the_system_s():
    error = ValueError("RESOURCE_EXHAUSTED: Error writing \"a/0\" in OCDBT database: ... [os_error_code='28']")
    with pytest.raises(StorageError, match=r"^Could not save in 4 attempts: No space left on device. Free some space"):
        retrying(failing(*[error] * 4), "save")
