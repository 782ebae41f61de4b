"""Text from the bytes of a user's file."""

import re
from collections.abc import Callable, Iterator

import webencodings

from .errors import JComposerError

__all__ = ["PIECE", "decode"]

PIECE = 1 << 18


def decode(read: Callable[[int], bytes], name: str) -> Iterator[str]:
    """UTF-8, or what a byte-order mark says, in pieces and with plain newlines. Errors call the file `name`."""
    line, held = 1, ""
    try:
        pieces, _ = webencodings.iter_decode(iter(lambda: read(PIECE), b""), "utf-8", errors="strict")
        for piece in pieces:
            sure = (held + piece).rstrip("\r")  # the next piece may begin with its line feed
            text, held = _plain_newlines(sure), (held + piece)[len(sure) :]
            if (position := text.find("\0")) >= 0:
                line += text.count("\n", 0, position)
                raise JComposerError(f"{name}, line {line}: found binary data. Save the file as UTF-8 text.")
            line += text.count("\n")
            if text:
                yield text
    except UnicodeDecodeError as error:
        line += _plain_newlines(held + error.object[: error.start].decode(error.encoding)).count("\n")
        problem = f"byte {error.object[error.start]:#04x} is not valid {error.encoding.upper()}"
        raise JComposerError(f"{name}, line {line}: {problem}. Save the file as UTF-8 text.") from None
    if held:
        yield _plain_newlines(held)


def _plain_newlines(text: str) -> str:
    """A CRLF that was converted twice, as Python's `csv` does on Windows, is still one newline."""
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text
