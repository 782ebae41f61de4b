"""What loggers share of text: its look, and listening in on stdout and stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TextIO

from ..utils.errors import one_line

__all__ = ["Stream", "say", "shown", "tapped", "untapped"]

Stream = Literal["stderr", "stdout"]


def shown(value: float) -> str:
    """To four decimals, unless those would hide it, as they do a small learning rate."""
    return str(value) if isinstance(value, int) else f"{value:.4e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"


def say(stream: Stream, *lines: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not end the run
        print("".join(f"{one_line(line)}\n" for line in lines), end="", file=getattr(sys, stream), flush=True)


@contextlib.contextmanager
def tapped(stream: Stream, listener: Callable[[str], None]) -> Iterator[None]:
    """`listener` gets all that Python writes to the stream, just before. Listeners may leave in any order."""
    current = getattr(sys, stream)
    tap = current if isinstance(current, _Tap) else _Tap(current)
    tap.listeners = [*tap.listeners, listener]
    setattr(sys, stream, tap)
    try:
        yield
    finally:
        tap.listeners = [other for other in tap.listeners if other is not listener]
        if not tap.listeners and getattr(sys, stream) is tap:
            setattr(sys, stream, tap.target)


def untapped(stream: Stream) -> TextIO:
    current = getattr(sys, stream)
    return current.target if isinstance(current, _Tap) else current


class _Tap:
    def __init__(self, target: TextIO) -> None:
        self.target = target
        self.listeners: list[Callable[[str], None]] = []

    def write(self, text: str) -> int:
        for listener in self.listeners if isinstance(text, str) and text else ():
            listener(text)
        return self.target.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)
