"""Text from the bytes of a user's file."""

import codecs
import re
from collections.abc import Callable, Iterator

from .errors import JComposerError

__all__ = ["PIECE", "decode"]

PIECE = 1 << 18
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


def decode(read: Callable[[int], bytes], name: str) -> Iterator[str]:
    """In pieces, with plain newlines and no byte-order mark. Errors call the file `name`."""
    raw = read(PIECE)
    encoding = _detect_encoding(raw)
    decoder, line, held, begun = codecs.getincrementaldecoder(encoding)(), 1, "", False
    while True:
        try:
            text = held + decoder.decode(raw, final=not raw)
        except UnicodeDecodeError as error:
            line += _tidy(held + error.object[: error.start].decode(encoding)).count("\n")
            problem = f"byte {error.object[error.start]:#04x} is not valid {encoding}"
            raise JComposerError(f"{name}, line {line}: {problem}. Save the file as UTF-8 text.") from None
        text = text if begun else text.lstrip("\ufeff")
        sure = text.rstrip("\r") if raw else text  # the next piece may begin with its line feed
        text, held = _tidy(sure), text[len(sure) :]
        if (position := text.find("\0")) >= 0:
            line += text.count("\n", 0, position)
            raise JComposerError(f"{name}, line {line}: found binary data. Save the file as UTF-8 text.")
        if text:
            line, begun = line + text.count("\n"), True
            yield text
        if not raw:
            return
        raw = read(PIECE)


def _detect_encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as mostly ASCII text with a zero beside each character.
    even, odd = raw[0:4096:2], raw[1:4096:2]
    for encoding, low, high in ("UTF-16-LE", even, odd), ("UTF-16-BE", odd, even):
        plain = bytes(byte for byte, upper in zip(low, high, strict=False) if not upper)
        if 2 * len(plain) > len(low) and not re.search(rb"[\x00-\x08\x0e-\x1f]", plain):
            return encoding
    return "UTF-8"


def _tidy(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text
