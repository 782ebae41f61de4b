"""The global generators of NumPy, `random` and PyTorch: seeded while the user's code runs, and put back afterwards."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

__all__ = ["keeping_generators", "mixed", "seed_generators", "seeded"]

T = TypeVar("T")


def mixed(*place: object) -> int:
    """A seed for this place in a run."""
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8]) >> 1


def seed_generators(*place: object) -> None:
    seed = mixed(*place)
    for generator in _of_torch():
        generator.manual_seed(seed)
    np.random.seed(seed >> 31)  # not the bits that torch takes, or the two would draw alike
    random.seed(seed)


@contextlib.contextmanager
def keeping_generators(own: Sequence[Any] = ()) -> Iterator[None]:
    """The global ones, and the user's `own` of PyTorch."""
    restore = _saved(own)
    try:
        yield
    finally:
        restore()


def seeded(start: Callable[[], Iterable[T]], own: Sequence[Any] = ()) -> Iterator[T]:
    """What `start` gives once it has seeded the generators. What others draw between two items changes nothing."""
    with keeping_generators(own):
        items, restore = iter(start()), _saved(own)
    while True:
        with keeping_generators(own):
            restore()
            try:
                item, restore = next(items), _saved(own)
            except StopIteration:
                return
        yield item


def _saved(own: Sequence[Any]) -> Callable[[], None]:
    states = [(each.set_state, each.get_state()) for each in (np.random, *_of_torch(), *own)]
    states.append((random.setstate, random.getstate()))

    def restore() -> None:
        for put, state in states:
            put(state)

    return restore


def _of_torch() -> list[Any]:
    return [torch.default_generator] if (torch := sys.modules.get("torch")) else []
