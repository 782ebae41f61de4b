"""Downloads data sets. Files appear only once all of them are whole and match their checksums."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ...storage import Location, locate
from ...storage.progress import showing_progress
from ...utils.errors import JComposerError

__all__ = ["download_files"]

_FIX = "Try again, or fetch the file yourself and point datadir at its folder."


def download_files(base_url: str, md5s: Mapping[str, str], folder: Path) -> None:
    """Fetches each file named in `md5s` that `folder` lacks. A failure leaves nothing behind."""
    try:
        # A rename is atomic only within one file system, so the files wait as near `folder` as they can.
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=".download-", dir=nearest) as staging:
            missing = [name for name in md5s if not (folder / name).exists()]
            for name in missing:
                _fetch(locate(base_url, "download") / name, md5s[name], Path(staging, name))
            folder.mkdir(parents=True, exist_ok=True)
            for name in missing:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        fix = "Point datadir at a writable folder with room."
        raise JComposerError(f"Cannot download into {folder}: {error.strerror}. {fix}") from error


def _fetch(url: Location, md5: str, path: Path) -> None:
    try:
        with showing_progress(f"Downloading {url}", url.size()) as advance:
            url.download(path, advance)
    except FileNotFoundError:
        raise JComposerError(f"{url} was not found on its server. {_FIX}") from None
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != md5:
        raise JComposerError(f"{url} arrived cut short or altered: its MD5 is {found}, not {md5}. {_FIX}")
