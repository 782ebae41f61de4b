import hashlib
import http.server
import threading

import pytest

from jcomposer.data.io import download
from jcomposer.data.vision import cifar, mnist
from jcomposer.data.vision.cifar import read_cifar10
from jcomposer.data.vision.mnist import read_mnist
from jcomposer.storage import retries, store
from jcomposer.utils.errors import JComposerError


def md5(content):
    return hashlib.md5(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        if name not in self.server.files:
            self.send_error(404)
            return
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", len(content) + (name in ("cut", "stalled")))
        self.end_headers()
        self.wfile.write(content)
        if name == "stalled":
            self.rfile.read()

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Serves `server.files` on loopback, in place of the real hosts."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.url = {}, [], f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(mnist, "_URL", server.url)
        monkeypatch.setattr(cifar, "_URL", server.url)
        monkeypatch.setattr(retries, "DELAYS", ())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_mnist_passes_the_published_checksums_and_is_fetched_once(server, shared_data, tmp_path):
    server.files = {path.name: path.read_bytes() for path in (shared_data / "mnist").iterdir()}
    assert len(read_mnist(tmp_path / "new", train=False, download=True)[0]) == 10_000
    server.requests.clear()
    assert len(read_mnist(tmp_path / "new", train=False, download=True)[0]) == 10_000 and not server.requests
    assert {path.name for path in tmp_path.rglob("*")} == {"new", "MNIST", "raw", *server.files}


def test_cifar10(server, shared_data, tmp_path, monkeypatch, capsys):
    name = "cifar-10-python.tar.gz"
    server.files[name] = (shared_data / "cifar10" / "cifar-10-python-tiny.tar.gz").read_bytes()
    monkeypatch.setitem(cifar._MD5S, name, md5(server.files[name]))
    assert len(read_cifar10(tmp_path, train=True, download=True)[0]) == 100
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    assert capsys.readouterr() == ("", f"Downloading {server.url}{name}\n")


@pytest.mark.parametrize("read", [read_mnist, read_cifar10])
def test_nothing_is_fetched_unasked(server, tmp_path, read):
    with pytest.raises(JComposerError, match="set download to true"):
        read(tmp_path, train=True)
    assert not server.requests


def test_local_files_are_not_completed_from_another_source(server, tmp_path):
    (tmp_path / "train-images-idx3-ubyte").touch()
    with pytest.raises(JComposerError, match="lacks train-labels"):
        read_mnist(tmp_path, train=True, download=True)
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "problem"),
    [("absent", "not found"), ("altered", "MD5"), ("cut", "1 bytes short"), ("stalled", "timed out")],
)
def test_a_broken_download_leaves_nothing(server, tmp_path, monkeypatch, name, problem):
    if name == "stalled":
        monkeypatch.setattr(store, "TIMEOUT", 0.5)
    server.files = {"good": b"data", "altered": b"date", "cut": b"dat", "stalled": b"dat"}
    with pytest.raises(JComposerError, match=f"{name}.*{problem}"):
        download.download_files(server.url, dict.fromkeys(["good", name], md5(b"data")), tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(JComposerError, match="Cannot download into"):
        read_cifar10(tmp_path / "file" / "data", train=True, download=True)


def test_a_terminal_gets_a_bar(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    server.files["good"] = b"data"
    download.download_files(server.url, {"good": md5(b"data")}, tmp_path)
    assert "4/4 bytes" in capsys.readouterr().err
