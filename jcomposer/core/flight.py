"""Bounds how far the host runs ahead of the devices."""

from collections import deque
from typing import Generic, TypeVar

import jax

__all__ = ["InFlight"]

T = TypeVar("T")


class InFlight(Generic[T]):
    """Enough queued work to keep devices busy. More holds memory, and deadlocks XLA's CPU collectives."""

    def __init__(self, limit: int = 2) -> None:
        self._limit = limit
        self._results: deque[T] = deque()

    def add(self, result: T) -> list[T]:
        """Notes a result that was just dispatched, and waits for those beyond the limit."""
        self._results.append(result)
        return [jax.block_until_ready(self._results.popleft())] if len(self._results) > self._limit else []

    def drain(self) -> list[T]:
        results, self._results = list(self._results), deque()
        return jax.block_until_ready(results)
