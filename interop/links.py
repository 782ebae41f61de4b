"""How one PyTorch tensor is made of Flax variables, and the way back. NumPy only."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

__all__ = ["Link", "Move", "Shape", "substituted"]

Shape = tuple[int, ...]


def substituted(name: str, rules: Iterable[tuple[str, Any]]) -> str:
    """After each regular expression and its replacement, in turn."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class Move:
    """A variable, seen as `view`, mirrored along `flipped`, with its axes in `order`, and then given `shape`.

    It only moves values, so it can be undone bit for bit, and it serves a weight's moments as well.

    Attributes:
        adapter: LoRA's two variables and their scale. On the way there, their product is added first.
    """

    variable: str
    original: Shape
    view: Shape
    order: tuple[int, ...]
    shape: Shape
    flipped: tuple[int, ...] = ()
    adapter: tuple[str, str, float] | None = None

    @classmethod
    def of(
        cls,
        variable: str,
        original: Shape,
        order: Sequence[int] | None = None,
        *,
        view: Shape | None = None,
        shape: Shape | None = None,
        flipped: Sequence[int] = (),
    ) -> "Move":
        view = original if view is None else view
        axes = tuple(axis % len(view) for axis in (range(len(view)) if order is None else order))
        return cls(variable, original, view, axes, shape or tuple(view[axis] for axis in axes), tuple(flipped))

    def value(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        x = np.asarray(read(self.variable))
        if self.adapter is None:
            return x
        down, up, scale = self.adapter
        return x + (scale * np.asarray(read(down)) @ np.asarray(read(up))).reshape(x.shape)

    def there(self, x: np.ndarray) -> np.ndarray:
        return np.flip(x.reshape(self.view), self.flipped).transpose(self.order).reshape(self.shape)

    def back(self, x: np.ndarray) -> np.ndarray:
        x = x.reshape([self.view[axis] for axis in self.order]).transpose(np.argsort(self.order))
        return np.flip(x, self.flipped).reshape(self.original)


@dataclass(frozen=True, eq=False)
class Link:
    """An entry of a state dict: its `moves`, joined along `axis`, or else a `constant`.

    Attributes:
        layer: The path of the Flax layer that it belongs to.
        standardized: Whether it is stored as a standardised convolution uses it.
        scale: A factor of the model's that is folded into it.
        is_binding: Whether a state dict fits only if it has this very `constant`.
    """

    layer: str
    moves: tuple[Move, ...] = ()
    constant: np.ndarray | None = None
    standardized: bool = False
    scale: float = 1.0
    axis: int = 0
    is_binding: bool = False

    @property
    def shape(self) -> Shape:
        if self.constant is not None:
            return self.constant.shape
        shapes = [move.shape for move in self.moves]
        return tuple(
            sum(sizes) if axis == self.axis else sizes[0] for axis, sizes in enumerate(zip(*shapes, strict=True))
        )

    def to_torch(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """A new array in C order."""
        parts = [move.there(move.value(read)) for move in self.moves] or [np.asarray(self.constant)]
        x = np.concatenate(parts, self.axis) if parts[1:] else parts[0]
        if self.standardized:
            wide = x.astype(np.float64).reshape(len(x), math.prod(x.shape[1:]))
            wide = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-10)
            x = wide.reshape(x.shape).astype(x.dtype)
        return np.array(x if self.scale == 1 else x * self.scale, x.dtype, order="C")

    def to_flax(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Nothing is unfolded, so this is for links that were made without folding."""
        parts = (
            np.split(x, np.cumsum([move.shape[self.axis] for move in self.moves[:-1]]), self.axis)
            if self.moves[1:]
            else [x]
        )
        return {move.variable: move.back(part) for move, part in zip(self.moves, parts, strict=False)}
