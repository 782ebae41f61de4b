"""What all stores share that are reached through another library's client."""

import abc
import contextlib
import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, TypeVar

from . import store
from .threads import within

__all__ = ["Remote", "deadline"]

T = TypeVar("T")

_SLOWEST = 2**18  # bytes a second


class Remote(store.Store):
    """A store with a client, every call to which has a deadline.

    Attributes:
        module: The client's import name.
        extra: The extra of this package that installs it.
        variables: The prefixes of the environment variables that it reads.
    """

    module: ClassVar[str] = "fsspec"
    extra: ClassVar[str] = ""
    variables: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def connect(self) -> Any:
        """A new client."""

    @property
    def client(self) -> Any:
        """Shared by all threads, and made anew after a fork or a change of its settings."""
        return _connected(self, os.getpid(), self._settings())

    def _settings(self) -> Hashable:
        return frozenset(item for item in os.environ.copy().items() if item[0].startswith(self.variables))

    def _ask(self, request: Callable[[Any], T], size: int = 0) -> T:
        """`request(client)`, which moves `size` bytes."""
        return within(deadline(size), functools.partial(request, self.client))

    def _refuse_existing(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.size(path)
            raise FileExistsError(path)


def deadline(size: int) -> float:
    """A last resort, since clients' own timeouts have gaps: aiohttp, for one, has none while it sends."""
    return 5 * store.TIMEOUT + size / _SLOWEST


@functools.lru_cache(maxsize=64)
def _connected(remote: Remote, *settings: Hashable) -> Any:
    try:
        return within(deadline(0), remote.connect)
    except FileNotFoundError as error:  # of a key or a certificate, which must not pass for an empty store
        raise PermissionError(f"its client needs a file that is missing ({error})") from None
