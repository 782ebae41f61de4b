"""Downloads data sets. Files appear only once all of them are whole and match their checksums."""

import hashlib
import http.client
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...storage.progress import progress_bar
from ...utils.errors import JComposerError

__all__ = ["download_cifar10", "download_files", "download_mnist"]

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_MD5S = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR10_MD5S = {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
TIMEOUT_SECONDS = 30.0  # Of silence from the server; a slow download may take as long as it needs.

_RETRY = "Try again, or fetch the file yourself and point datadir at its folder."


def download_mnist(folder: Path) -> None:
    """Puts MNIST's four gzipped IDX files in `folder`."""
    download_files(MNIST_URL, MNIST_MD5S, folder)


def download_cifar10(folder: Path) -> None:
    """Puts CIFAR-10's archive in `folder`."""
    download_files(CIFAR10_URL, CIFAR10_MD5S, folder)


def download_files(base_url: str, md5s: Mapping[str, str], folder: Path) -> None:
    """Fetches each file named in `md5s` that `folder` lacks. A failure leaves nothing behind."""
    try:
        # A rename is atomic only within one file system, so the files wait as near `folder` as they can.
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=".download-", dir=nearest) as staging:
            missing = [name for name in md5s if not (folder / name).exists()]
            for name in missing:
                _fetch(base_url + name, md5s[name], Path(staging, name))
            folder.mkdir(parents=True, exist_ok=True)
            for name in missing:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise JComposerError(
            f"Cannot download into {folder}: {error.strerror}. Point datadir at a writable folder with room."
        ) from error


def _fetch(url: str, md5: str, path: Path) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("wb") as file, progress_bar(f"Downloading {url}") as progress:
        task = progress.add_task(f"Downloading {path.name}", total=None)
        for chunk, total in _chunks(url):
            file.write(chunk)
            digest.update(chunk)
            progress.update(task, advance=len(chunk), total=total)
    if digest.hexdigest() != md5:
        raise JComposerError(
            f"{url} arrived cut short or altered: its MD5 is {digest.hexdigest()}, not {md5}. {_RETRY}"
        )


def _chunks(url: str) -> Iterator[tuple[bytes, int | None]]:
    """The body in pieces, each with the size of the whole if the server gave it."""
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            total = response.length
            while chunk := response.read(1 << 16):
                yield chunk, total
    except (OSError, http.client.HTTPException) as error:
        raise JComposerError(f"Cannot download {url}: {getattr(error, 'reason', error)}. {_RETRY}") from error
