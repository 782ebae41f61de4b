"""How a window slides over an image."""

from typing import Any, NamedTuple

__all__ = ["Axis", "Window"]


class Axis(NamedTuple):
    """One spatial axis of a convolution or a pool.

    Attributes:
        taps: The window's size.
        outputs: The number of places that it takes.
        before: The padding before the first input.
        dilation: The distance between taps.
        spread: The distance between inputs. A transposed convolution has zeros between them.
    """

    taps: int
    outputs: int
    before: int
    stride: int = 1
    dilation: int = 1
    spread: int = 1

    def position(self, output: Any, tap: Any) -> Any:
        return output * self.stride + tap * self.dilation - self.before

    def meets_input(self, output: Any, tap: Any) -> Any:
        """Whether this tap falls on an input or on padding, and not between inputs."""
        return self.spread == 1 or self.position(output, tap) % self.spread == 0

    def source(self, output: Any, tap: Any) -> Any:
        return self.position(output, tap) // self.spread

    def transposed(self, inputs: int) -> "Axis":
        """From the outputs back to the inputs, with the taps in reverse."""
        before = (self.taps - 1) * self.dilation - self.before
        return Axis(self.taps, inputs, before, self.spread, self.dilation, self.stride)

    def without_idle_taps(self, inputs: int) -> tuple["Axis", slice]:
        """On a tiny image, the outer taps meet only padding. This leaves them out, and says which remain."""
        used = [
            tap
            for tap in range(self.taps)
            if self.position(self.outputs - 1, tap) >= 0 and self.position(0, tap) <= (inputs - 1) * self.spread
        ] or [0]
        return self._replace(taps=len(used), before=self.before - used[0] * self.dilation), slice(used[0], used[-1] + 1)

    @property
    def is_dense(self) -> bool:
        return self.stride == self.dilation == self.spread == 1


Window = tuple[Axis, ...]  # down, then across
