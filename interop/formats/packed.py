"""Composer's packed checkpoints: a `torch.save` file that is compressed whole, or is the one member of a tar."""

import contextlib
import re
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from jcomposer.checkpoint import compression, tars
from jcomposer.storage.disk import replacing
from jcomposer.utils.errors import JComposerError

from .spans import CHUNK, Span, damaged, refusal, spool

__all__ = [
    "is_composer_name",
    "is_deepspeed",
    "is_packed",
    "peek",
    "refuse_deepspeed",
    "unpack",
    "write_compressed",
]

_STATES = "composer_states.pt"

_NAME = re.compile(r"\.(?:pt\.(?:bz2|gz|lz4|lzma|lzo|xz|zst)|(?P<tar>tar|tgz|tar\.(?:gz|bz2|lzma)))\Z")
_DEEPSPEED = re.compile(r"deepspeed|zero_to_fp32\.py|global_step\d+|(\w+_)?(mp|zero_pp)_rank_\d+\w*_states\.pt")
_OLDEST_FORMAT = ("sys_info", "pickle", "tensors", "storages")  # the members of PyTorch 0.1's tars


def is_composer_name(name: str) -> bool:
    """Whether Composer would compress or tar a checkpoint of this name. A plain `.pt` is neither."""
    return _NAME.search(name) is not None


def write_compressed(raw: Path, target: Path) -> None:
    """Packs the `torch.save` file `raw` as Composer would under the name `target`, whole or not at all."""
    if not (match := _NAME.search(target.name)):
        raise JComposerError(f"Composer packs no checkpoint under the name {target.name}. End it in .pt.gz or .tar.")
    suffix = ".xz" if match["tar"] == "tar.lzma" else f".{target.name.rpartition('.')[2]}"
    codec = compression.choose_codec(compression.BY_SUFFIX[suffix], target)
    try:
        with raw.open("rb") as source, replacing(target) as file, codec.writer(file) as stream:
            if match["tar"]:
                tars.write_member(stream, _STATES, raw.stat().st_size, source)
                stream.write(bytes(tarfile.RECORDSIZE))
            else:
                shutil.copyfileobj(source, stream, CHUNK)
    except OSError as error:
        raise JComposerError(f"Cannot write {target}: {error.strerror or error}.") from error


def is_deepspeed(name: str) -> bool:
    """Whether DeepSpeed gives this name to a file or a folder of its checkpoints."""
    return _DEEPSPEED.fullmatch(name) is not None


def refuse_deepspeed(name: object) -> JComposerError:
    fix = "Merge it with the zero_to_fp32.py that DeepSpeed saves beside it, and load the result."
    return refusal(name, f"is a DeepSpeed checkpoint, whose weights are split in DeepSpeed's own way. {fix}")


def is_packed(start: bytes) -> bool:
    return compression.form_of(start) is not None


def peek(file: Span) -> bytes | bool:
    """The first bytes of a compressed file. For a tar, whether it is Composer's or PyTorch's. `file` may end early."""
    start, is_foreign = b"", False
    with contextlib.suppress(compression.Damaged), _decompressed(file) as stream:
        start = compression.read_stream(stream, tarfile.BLOCKSIZE, exactly=False)
    if not compression.is_tar(start):
        return start
    with contextlib.suppress(compression.Damaged, tars.Refused), _decompressed(file) as stream:
        path = next(member.path for member in _members(stream))
        is_foreign = path.name in (_STATES, *_OLDEST_FORMAT) or any(map(is_deepspeed, path.parts))
    return is_foreign


def unpack(file: Span) -> Span:
    """The file inside, in a temporary file that goes when the last tensor does."""
    try:
        holds_tar = isinstance(peek(file), bool)
        with _decompressed(file) as stream:
            if holds_tar:
                return _states(stream, file.name)
            return spool(iter(lambda: compression.read_stream(stream, CHUNK, exactly=False), b""), file.name)
    except tars.Refused as error:
        raise refusal(file.name, f"cannot be unpacked: {error}.") from None
    except compression.Damaged as error:
        raise damaged(file.name) from error


@contextlib.contextmanager
def _decompressed(file: Span) -> Iterator[Any]:
    codec = compression.choose_codec(compression.form_of(file.read(0, tarfile.BLOCKSIZE)) or compression.TAR, file.name)
    with file.open_whole_file() as source, codec.reader(source) as stream:
        yield stream


def _members(stream: Any) -> Iterator[tars.Member]:
    """Without what macOS adds, and ending on a nameless one."""
    for member in tars.read_members(stream):
        if member.path.name.startswith("._") or member.path.name == ".DS_Store":
            _skip(stream, member.size)
        else:
            yield member
    yield tars.Member(PurePosixPath(), 0)


def _skip(stream: Any, size: int) -> None:
    for _ in tars.read_content(stream, size):
        pass


def _states(stream: Any, name: str) -> Span:
    states = None
    for path, size in _members(stream):
        if any(map(is_deepspeed, path.parts)):
            raise refuse_deepspeed(name)
        if str(path) in _OLDEST_FORMAT:
            raise refusal(name, "has the tar format of PyTorch 0.1. Load it with PyTorch, and save it again.")
        if path.name != _STATES:
            _skip(stream, size)
        elif states:
            raise refusal(name, f"holds more than one {_STATES}. Unpack it, and name one.")
        else:
            states = spool(tars.read_content(stream, size), name)
    if not states:
        raise refusal(name, f"holds no {_STATES}, as Composer's tars do. Unpack it, and name the weights in it.")
    return states
