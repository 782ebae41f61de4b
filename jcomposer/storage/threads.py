"""Deadlines and overlap for blocking calls. Unlike an executor's, these threads cannot hold up the exit."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

__all__ = ["in_order", "start", "within"]

S = TypeVar("S")
T = TypeVar("T")


def within(seconds: float, action: Callable[[], T]) -> T:
    """The result of `action`, or a `TimeoutError`. A thread cannot be stopped, so a late one is left behind."""
    future = start(action)
    if not wait([future], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} seconds")
    return future.result()


def in_order(action: Callable[[S], T], items: Iterable[S], width: int = 4) -> Iterator[T]:
    """Like `map`, with up to `width` calls at work. None is still at work when a failure is raised."""
    window: deque[Future[T]] = deque()
    try:
        for item in items:
            window.append(start(partial(action, item)))
            if len(window) == width:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()
    except Exception:
        wait(window)
        raise


def start(action: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="jcomposer-storage", daemon=True).start()
    return future
