"""Bounds how far the host runs ahead of the devices."""

import weakref
from collections import deque
from typing import Any, ClassVar, Generic, TypeVar

import jax

__all__ = ["InFlight"]

T = TypeVar("T")


class InFlight(Generic[T]):
    """Enough queued work to keep devices busy. More holds memory, and deadlocks XLA's CPU collectives."""

    _all: ClassVar[set["weakref.ref[InFlight[Any]]"]] = set()

    def __init__(self, limit: int = 2) -> None:
        self._limit = limit
        self._results: deque[T] = deque()
        self._all.add(weakref.ref(self, self._all.discard))

    def add(self, result: T) -> list[T]:
        """Notes a result that was just dispatched, and waits for those beyond the limit."""
        self._results.append(result)
        return [self._take()] if len(self._results) > self._limit else []

    def drain(self) -> list[T]:
        return [self._take() for _ in range(len(self._results))]

    @classmethod
    def oldest_running(cls) -> jax.Array | None:
        """A result that the devices are working on. Any thread may ask."""
        flights = filter(None, (each() for each in cls._all.copy()))
        arrays = (x for flight in flights for x in jax.tree.leaves(list(flight._results.copy())))
        return next((x for x in arrays if not x.is_deleted() and not x.is_ready()), None)

    def _take(self) -> T:
        try:
            return jax.block_until_ready(self._results[0])
        finally:
            self._results.popleft()
