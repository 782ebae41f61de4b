import base64
import contextlib
import http.server
import threading
import time
import traceback
from pathlib import Path

import pytest

from jcomposer.data.io.cache import Cache
from jcomposer.storage import StorageError, locate, store

LOGIN = f"Basic {base64.b64encode(b'user:hunter/2').decode()}"


@contextlib.contextmanager
def website(answer):
    """`answer` gets the request's path, and returns a status, headers and a body. Yields the host and what it saw."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            status, headers, body = answer(self.path)
            with contextlib.suppress(ConnectionError):
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", seen
        server.shutdown()


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_a_child_keeps_the_query_and_the_spelling():
    with website(lambda path: (200, {}, b"data")) as (host, seen):
        file = locate(f"http://{host}/a%2Fb/?sig=x%2By", "key") / "c d#?"
        assert (file.read(), file.size(), file.parent.names(), file.name) == (b"data", 4, [], "c d#?")
        assert seen[0][0] == "/a%2Fb/c%20d%23%3F?sig=x%2By"
        assert "sig" not in f"{file} {file!r}"
        with pytest.raises(StorageError, match="can only be read"):
            file.write(b"")


def test_missing_files_and_index_pages():
    pages = {"/folder": (301, {"Location": "/folder/"}, b""), "/folder/": (200, {}, b"<html>")}
    with website(lambda path: pages.get(path, (404, {}, b""))) as (host, _):
        assert not any(locate(f"http://{host}/{name}", "key").exists() for name in ("folder", "absent"))


def test_a_login_follows_a_redirect_only_on_its_own_server():
    with website(lambda path: (200, {}, b"data")) as (other, seen_there):
        targets = {"/a": "/b", "/b": f"http://{other}/c"}
        with website(lambda path: (302, {"Location": targets[path.partition("?")[0]]}, b"")) as (host, seen):
            assert locate(f"http://user:hunter%2F2@{host}/a?sig=x", "key").read() == b"data"
    assert (seen, seen_there) == ([("/a?sig=x", LOGIN), ("/b", LOGIN)], [("/c", None)])


def test_a_cut_transfer_starts_over_and_progress_adds_up(tmp_path):
    answers = iter([(200, {"Content-Length": 4}, b"da"), (503, {}, b""), (200, {}, b"data")])
    with website(lambda path: next(answers)) as (host, _):
        locate(f"http://{host}/file", "key").download(tmp_path / "copy", (counts := []).append)
    assert ((tmp_path / "copy").read_bytes(), counts) == (b"data", [2, 2])


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (lambda path: (403, {}, b""), StorageError, "403.*Check the credentials"),
        (lambda path: (404, {}, b""), FileNotFoundError, "/file"),
        (lambda path: (200, {"Content-Length": 9}, b"da"), StorageError, "7 bytes short"),
        (lambda path: time.sleep(0.3) or (200, {}, b""), StorageError, "timed out"),
    ],
)
def test_failures_show_no_secret(answer, error, message, monkeypatch):
    monkeypatch.setattr(store, "TIMEOUT", 0.05 if message == "timed out" else 30)
    with website(answer) as (host, _):
        file = locate(f"http://user:hunter2@{host}/file?sig=hunter2", "key")
        with pytest.raises(error, match=message) as caught:
            file.read()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_the_cache_tells_urls_apart_by_their_query_but_not_by_their_signature():
    def copy(query):
        return Cache(Path("cache")).files([locate(f"http://{host}/get?{query}", "key")])[0].read_bytes()

    with website(lambda path: (200, {"ETag": "1"}, path[-3:].encode())) as (host, _):
        assert [copy(f"file={name}") for name in ("one", "two")] == [b"one", b"two"]
        assert [copy(f"file=three&X-Amz-Signature={text}") for text in ("old", "new")] == [b"old", b"old"]
