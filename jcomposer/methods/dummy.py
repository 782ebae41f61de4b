"""The smallest possible method."""

from dataclasses import dataclass

from ..core.step.method import Method

__all__ = ["Dummy"]


@dataclass(frozen=True)
class Dummy(Method):
    """Does nothing. Old Composer configs name it."""

    dummy_argument: str = "default"
