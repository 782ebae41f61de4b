"""Arrays that are written once, a piece at a time, and are then mapped into memory."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..io.cache import Cache

__all__ = ["Append", "cached_arrays"]

Append = Callable[[str, Any], None]

_FORMAT = 4  # goes up whenever the same key would give other arrays


def cached_arrays(
    cache: Cache, key: list[Any], dtypes: Mapping[str, str], write: Callable[[Append], dict[str, Any]]
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays that `write` appends to, and the notes that it returns, with a `digest` of the arrays."""

    def build(folder: Path) -> None:
        def append(name: str, values: Any) -> None:
            files[name].write(raw := np.asarray(values, dtypes[name]).tobytes())
            digests[name].update(raw)

        with contextlib.ExitStack() as stack:
            files = {name: stack.enter_context((folder / name).open("wb")) for name in dtypes}
            digests = {name: hashlib.sha256() for name in dtypes}
            notes = write(append)
        digest = hashlib.sha256(b"".join(each.digest() for each in digests.values())).hexdigest()
        (folder / "notes.json").write_text(json.dumps(notes | {"digest": digest}))

    def mapped(file: Path, dtype: str) -> np.ndarray:
        return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.empty(0, dtype)

    folder = cache.entry([_FORMAT, dtypes, *key], build)
    arrays = {name: mapped(folder / name, dtype) for name, dtype in dtypes.items()}
    return arrays, json.loads((folder / "notes.json").read_text())
