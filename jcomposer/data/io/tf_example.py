"""As much of `tf.train.Example` as an image and its label need, straight from protobuf's wire format."""

from collections.abc import Iterator, Mapping
from typing import Any

__all__ = ["decode_example", "encode_example"]

_BYTES_LIST, _INT64_LIST = 1, 3
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def encode_example(features: Mapping[str, bytes | int]) -> bytes:
    def feature(value: bytes | int) -> bytes:
        if isinstance(value, bytes):
            return _field(_BYTES_LIST, _field(1, value))
        return _field(_INT64_LIST, _field(1, _varint(value % 2**64)))

    entries = (_field(1, _field(1, name.encode()) + _field(2, feature(value))) for name, value in features.items())
    return _field(1, b"".join(entries))


def decode_example(record: bytes) -> dict[str, memoryview | int]:
    """The features that hold one string or one integer. Any other kind of record is a `ValueError`."""
    found = {}
    try:
        for entry in (entry for features in _values(memoryview(record), 1) for entry in _values(features, 1)):
            (name,), (feature,) = _values(entry, 1), _values(entry, 2)
            values = [value for strings in _values(feature, _BYTES_LIST) for value in _values(strings, 1)]
            values += [value for integers in _values(feature, _INT64_LIST) for value in _integers(integers)]
            if len(values) == 1:
                found[str(name, "utf-8")] = values[0]
    except (IndexError, KeyError, TypeError) as error:
        raise ValueError("not a tf.train.Example") from error
    return found


def _integers(message: memoryview) -> Iterator[int]:
    for value in _values(message, 1):
        packed, position = _varint(value) if isinstance(value, int) else value, 0
        while position < len(packed):
            number, position = _read_varint(packed, position)
            yield number - 2**64 * (number >= 2**63)


def _values(message: memoryview, field: int) -> Iterator[Any]:
    position = 0
    while position < len(message):
        tag, position = _read_varint(message, position)
        value: Any
        if tag & 7 == _VARINT:
            value, position = _read_varint(message, position)
        else:
            size, start = (
                _read_varint(message, position) if tag & 7 == _DELIMITED else (_FIXED_SIZES[tag & 7], position)
            )
            value, position = message[start : start + size], start + size
        if position > len(message):
            raise IndexError(position)
        if tag >> 3 == field:
            yield value


def _read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= (data[position + count] & 127) << 7 * count
        if data[position + count] < 128:
            return number, position + count + 1
    raise IndexError(position)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(content)) + content
