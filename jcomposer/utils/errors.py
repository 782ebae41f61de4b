"""Errors that a user can cause, and the helpers that word them."""

import difflib
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

__all__ = [
    "ConfigError",
    "DivergenceError",
    "JComposerError",
    "JComposerWarning",
    "KeyPath",
    "PeerError",
    "RunError",
    "at",
    "first_line",
    "format_bytes",
    "one_line",
    "printable",
    "require",
    "require_choice",
    "suggest",
    "warn",
]

KeyPath = tuple[str | int, ...]


class JComposerError(Exception):
    """Base of every error a user can cause. The message names the cause and the fix."""


class ConfigError(JComposerError, ValueError):
    """A bad setting. `path` is its key, and `origin` the file and line it came from, where known."""

    def __init__(self, problem: str, path: KeyPath = (), origin: str | None = None) -> None:
        super().__init__(problem, path, origin)
        self.problem, self.path, self.origin = problem, path, origin

    def __str__(self) -> str:
        key = ".".join(map(str, self.path))
        return ": ".join(part for part in (self.origin, key, self.problem) if part)


class RunError(JComposerError):
    """A run that was set up well has failed on its way."""


class DivergenceError(RunError):
    """A loss or gradient was not finite."""


class PeerError(RunError):
    """Another process of the run failed, or fell silent."""


class JComposerWarning(UserWarning):
    """Something that is allowed, but probably not what was meant."""


@contextmanager
def at(*path: str | int) -> Iterator[None]:
    """Places any `ConfigError` raised inside under the key `path`."""
    try:
        yield
    except ConfigError as error:
        error.path = (*path, *error.path)
        raise


def require(condition: object, key: str, problem: str) -> None:
    """Refuses the setting `key` unless `condition` holds."""
    if not condition:
        raise ConfigError(problem, (key,))


def require_choice(value: object, key: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigError(f"{value!r} is unknown. {suggest(value, choices)}", (key,))


def warn(message: str) -> None:
    warnings.warn(message, JComposerWarning, stacklevel=3)


def suggest(word: object, choices: Iterable[str]) -> str:
    """The nearest valid spelling of `word`, or else the choices, as a sentence."""
    names = sorted(choices)
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1) or difflib.get_close_matches(
        str(word), names, n=1
    ):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There is nothing to choose from."


def format_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count:.0f} B"


def printable(text: object) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def one_line(text: object) -> str:
    return printable(text).replace("\n", r"\n")


def first_line(error: object) -> str:
    """The start of another library's error, to quote inside a sentence."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".")
