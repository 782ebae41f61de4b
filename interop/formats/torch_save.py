"""What `torch.save` writes: a pickle, and the storages that its tensors view. Since PyTorch 1.6 they lie in a zip."""

import itertools
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jcomposer.utils.pickles import Opaque, Rule, parse, resolve

from .spans import CHUNK, Span, damaged, parsing, refusal, spool
from .tensor import DTYPES, Tensor, counts, stored_tensor

__all__ = ["is_torch_save", "read_torch_save", "refuse_modules"]

_ZIP = b"PK\3\4"
_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of the older format
_SAVE_WEIGHTS = "In PyTorch, save its weights alone: torch.save(model.state_dict(), path)."
_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QInt32": "int32",
    **dict.fromkeys(["Untyped", "QUInt8", "QUInt4x2", "QUInt2x4"], "uint8"),
}


def is_torch_save(start: bytes) -> bool:
    return start.startswith((_ZIP, b"L%dL" % _MAGIC)) or _MAGIC.to_bytes(10, "little") in start[:24]


def read_torch_save(file: Span) -> Any:
    """Sparse, quantized and distributed tensors stay `Opaque`."""
    with parsing(file.name):
        storages = _Storages()
        parsed = (_parse_zip if file.read(0, 4) == _ZIP else _parse_legacy)(file, storages)
        return resolve(parsed, _RULES)


def refuse_modules(content: Any, name: str) -> None:
    """A module beside a state dict, such as a metric or a loss, does no harm."""
    values = list(content.values()) if isinstance(content, dict) else [content]
    inner = (item for value in values for item in (value.values() if isinstance(value, dict) else [value]))
    modules = [value for value in values if isinstance(value, Opaque) and _is_module(value)]
    if modules and not any(isinstance(item, Tensor) for item in inner):
        raise refusal(name, f"holds a whole {modules[0].name[:100]}, which only its code can load. {_SAVE_WEIGHTS}")


def _is_module(value: Opaque) -> bool:
    return isinstance(value.state, dict) and {"_parameters", "_modules"} <= value.state.keys()


@dataclass(eq=False)
class _Storage:
    dtype: np.dtype
    size: int  # in bytes
    span: Span = None  # type: ignore[assignment]  # found once the pickle has been read


@dataclass(frozen=True)
class _Reference:
    """Empty storages of different types can share a key, so each mention keeps its own type."""

    storage: _Storage
    dtype: np.dtype


class _Storages(dict[str, _Storage]):
    def note(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":
            return reference[1]
        _, kind, key, _device, count, *view = reference
        if any(view):
            raise ValueError("a view of a storage, as PyTorch wrote before 0.4")
        dtype = DTYPES[_STORAGES[kind.name.rpartition(".")[2].removesuffix("Storage")]]
        storage = self.setdefault(key, _Storage(dtype, counts([count])[0] * dtype.itemsize))
        return _Reference(storage, dtype)


def _parse_zip(file: Span, storages: _Storages) -> Any:
    with zipfile.ZipFile(file.open()) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in members:
            raise refusal(file.name, f"is a TorchScript archive, which is a program. {_SAVE_WEIGHTS}")
        if "data.pkl" not in members:
            raise refusal(file.name, f"is a zip file, but torch.save did not write it. {_SAVE_WEIGHTS}")
        records = _records(file, archive, members)
    if "byteorder" in records and records["byteorder"].read(0, 8) != b"little":
        raise refusal(file.name, "is big-endian. Load and save it again with PyTorch on this machine.")
    parsed = parse(records["data.pkl"].open(), storages.note)
    for key, storage in storages.items():
        storage.span = records[f"data/{key}"]
        if storage.span.size < storage.size:
            raise damaged(file.name)
    return parsed


def _records(file: Span, archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo]) -> dict[str, Span]:
    def stored(info: zipfile.ZipInfo) -> Span:
        magic, *lengths = struct.unpack("<4s22xHH", file.read(info.header_offset, 30))
        if magic != _ZIP:
            raise damaged(file.name)
        # PyTorch can be told to write no checksums, and then writes zeros.
        return file.part(info.header_offset + 30 + sum(lengths), info.file_size, info.CRC or None)

    def inflated() -> Iterator[bytes]:
        for info in members.values():
            with archive.open(info) as stream:
                yield from iter(lambda: stream.read(CHUNK), b"")

    if not any(info.compress_type for info in members.values()):
        return {name: stored(info) for name, info in members.items()}
    whole = spool(inflated(), file.name)  # Someone has zipped it anew.
    starts = itertools.accumulate((info.file_size for info in members.values()), initial=0)
    return {name: whole.part(next(starts), info.file_size) for name, info in members.items()}


def _parse_legacy(file: Span, storages: _Storages) -> Any:
    """Five pickles, and then each storage after its length."""
    stream = file.open()
    if parse(stream) != _MAGIC:
        raise damaged(file.name)
    _version, _system = parse(stream), parse(stream)
    parsed, keys = parse(stream, storages.note), parse(stream)
    if sorted(keys) != sorted(storages):
        raise damaged(file.name)
    position = stream.tell()
    for storage in (storages[key] for key in keys):
        if int.from_bytes(file.read(position, 8), "little") * storage.dtype.itemsize != storage.size:
            raise damaged(file.name)
        storage.span = file.part(position + 8, storage.size)
        position += 8 + storage.size
    return parsed


def _tensor(call: Opaque, data: _Reference, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    dtype, flags = data.dtype, rest[2:]  # after requires_grad and the hooks
    if call.name.endswith("v3"):
        if (name := flags[0].name.removeprefix("torch.")) not in DTYPES:
            return call
        dtype, flags = DTYPES[name], flags[1:]
    tensor = stored_tensor(data.storage.span, dtype, shape, strides, offset)
    for flag, function in (("conj", np.conjugate), ("neg", np.negative)):
        if flags and flags[0] and flags[0].get(flag):  # PyTorch puts these off until the values are used.
            tensor = _mapped(tensor, function)
    return tensor


def _mapped(tensor: Tensor, function: np.ufunc) -> Tensor:
    return replace(tensor, storage_key=(tensor.storage_key, function), _load=lambda: function(np.asarray(tensor)))


def _subclass(call: Opaque, function: Opaque, kind: Opaque, args: tuple[Any, ...], state: Any) -> Any:
    """A tensor with attributes of its own, or of a class that may give its data another meaning."""
    if kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter") and function.name in _TENSORS:
        return _tensor(function, *args)
    return Opaque(kind.name, args, state)


_TENSORS = [f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")]
_PARAMETERS = ["torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"]
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_TENSORS, _tensor),
    **dict.fromkeys([*_PARAMETERS, "torch.nn.parameter.Parameter"], lambda call, data=None, *rest: data or call),
    **dict.fromkeys(["torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"], _subclass),
    # As saved from an XLA device.
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda call, data, dtype, *rest: (
        data if dtype.name == f"torch.{data.dtype}" else call
    ),
}
