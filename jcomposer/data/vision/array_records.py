"""ArrayRecord files of `tf.train.Example`s with an encoded `image` and a `label`, as TFDS writes them."""

import contextlib
import functools
import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import JComposerError, first_line
from ..io.cache import Cache
from ..io.files import REPLACE_IT, reading
from ..io.limits import MOST_CLASSES
from ..io.tf_example import decode_example, encode_example
from .packs import Pack

__all__ = ["record_pack", "write_records"]

_MOST_OPEN = os.sysconf("SC_OPEN_MAX") // 2 if hasattr(os, "sysconf") else 256
_RECORDS_AT_ONCE = 256


def record_pack(file: Path, where: str, cache: Cache) -> Pack:
    """Messages call the file `where`."""
    with _reading(where):
        version = file.stat().st_ctime_ns
        index = cache.index(file, lambda: list(_index(file, where)))

    def read(position: int) -> bytes:
        with _reading(where):
            reader, lock = _shared_reader(file, version)
            with lock:
                (record,) = reader.read([position])
        return bytes(decode_example(record)["image"])

    marks = np.array([entry[2:] for entry in index])
    return Pack(where, [entry[0] for entry in index], read, [entry[1] for entry in index], lambda: marks)


def write_records(file: Path, examples: Iterable[tuple[bytes, int, str]]) -> None:
    """Writes each image's bytes, label and name."""
    writer = _library().ArrayRecordWriter(str(file), "group_size:1,uncompressed")  # images are compressed already
    for image, label, name in examples:
        writer.write(encode_example({"image": image, "label": label, "file_name": os.fsencode(name)}))
    writer.close()


def _index(file: Path, where: str) -> Iterator[tuple[str, int, int, int]]:
    """The name, label, size and checksum of each image."""
    reader = _open(file)
    for start in range(0, count := reader.num_records(), _RECORDS_AT_ONCE):
        for position, record in enumerate(reader.read(start, min(start + _RECORDS_AT_ONCE, count)), start):
            features = {}
            with contextlib.suppress(ValueError):
                features = decode_example(record)
            image, label, name = map(features.get, ("image", "label", "file_name"))
            if not (isinstance(image, memoryview) and isinstance(label, int) and 0 <= label < MOST_CLASSES):
                raise JComposerError(
                    f"Record {position} of {where} is not a tf.train.Example with an encoded 'image' and a 'label' "
                    f"from 0 to {MOST_CLASSES - 1:,}. Write it so, or pass a Grain dataset that parses it."
                )
            shown = os.fsdecode(bytes(name)) if isinstance(name, memoryview) else f"record {position}"
            yield shown, label, len(image), zlib.crc32(image)


@functools.lru_cache(maxsize=_MOST_OPEN)
def _shared_reader(file: Path, version: int) -> tuple[Any, Any]:
    return _open(file), threading.Lock()


def _open(file: Path) -> Any:
    options = "readahead_buffer_size:0,max_parallelism:0"
    reader = _library().ArrayRecordReader(str(file), options, file_reader_buffer_size=2**15)
    if not reader.ok():
        reader.close()  # which raises the cause
    return reader


def _library() -> Any:
    from array_record.python import array_record_module  # type: ignore[import-untyped]

    return array_record_module


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        with reading(where):
            yield
    except RuntimeError as error:
        cause = first_line(error)
        raise JComposerError(f"{where} cannot be read as an ArrayRecord file ({cause}). {REPLACE_IT}") from error
