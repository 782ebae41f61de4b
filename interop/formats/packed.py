"""Composer's packed checkpoints: a `torch.save` file that is compressed whole, or is the one member of a tar."""

import contextlib
import io
import re
import shutil
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from jcomposer.storage import tars
from jcomposer.storage.compression import Damaged, Stream, decompressed, is_compressed, is_tar, writer_for
from jcomposer.storage.disk import replacing
from jcomposer.utils.errors import JComposerError

from .spans import CHUNK, Span, damaged, refusal, spool

__all__ = [
    "is_composer_name",
    "is_deepspeed",
    "is_foreign_tar",
    "is_packed",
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
    compress = writer_for(suffix, target)
    try:
        with raw.open("rb") as source, replacing(target) as file, compress(file) as stream:
            if match["tar"]:
                tars.write_member(stream, _STATES, raw.stat().st_size, source)
                stream.write(tars.END)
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
    return is_tar(start) or is_compressed(start)


def is_foreign_tar(start: bytes) -> bool:
    """Whether the tar that begins so is Composer's, DeepSpeed's or PyTorch's, going by its first file."""
    with contextlib.suppress(Damaged):
        for path, _ in _members(io.BytesIO(start)):
            return path.name in (_STATES, *_OLDEST_FORMAT) or any(map(is_deepspeed, path.parts))
    return False


def unpack(file: Span, check: Callable[[bytes], None]) -> Span:
    """The file inside, in a temporary file that goes when the last tensor does.

    Unless it is a tar, `check` gets its first bytes, and may refuse it before all is unpacked.
    """
    try:
        with file.open_whole_file() as source:
            with decompressed(source, file.name) as stream:
                start = stream.read(tarfile.BLOCKSIZE)
            with decompressed(source, file.name) as stream:
                if is_tar(start):
                    return _states(stream, file.name)
                check(start)
                return spool(iter(lambda: stream.read(CHUNK), b""), file.name)
    except Damaged as error:
        raise damaged(file.name) from error


def _members(stream: Stream) -> Iterator[tuple[PurePosixPath, tarfile.TarInfo]]:
    """The plain files, without those that macOS adds."""
    for member in filter(tars.is_plain, tars.members(stream)):
        if not (path := PurePosixPath(member.name)).name.startswith(("._", ".DS_Store")):
            yield path, member


def _states(stream: Stream, name: str) -> Span:
    states = None
    for path, member in _members(stream):
        if any(map(is_deepspeed, path.parts)):
            raise refuse_deepspeed(name)
        if str(path) in _OLDEST_FORMAT:
            raise refusal(name, "has the tar format of PyTorch 0.1. Load it with PyTorch, and save it again.")
        if path.name == _STATES:
            if states:
                raise refusal(name, f"holds more than one {_STATES}. Unpack it, and name one.")
            states = spool(tars.content(stream, member), name)
    if not states:
        raise refusal(name, f"holds no {_STATES}, as Composer's tars do. Unpack it, and name the weights in it.")
    return states
