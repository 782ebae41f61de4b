"""Bounds on a model's sizes, far above real use. Past them, even its shapes would take too long to work out."""

from collections.abc import Sequence

from ..utils.errors import require

__all__ = ["MOST_LAYERS", "MOST_UNITS", "MOST_WIDTH", "check_size", "check_widths"]

MOST_LAYERS = 1280
MOST_UNITS = 2**24  # along any axis
MOST_WIDTH = 2**16  # of a transformer, of one of its heads, or of an image in channels


def check_size(size: int, name: str, most: int = MOST_UNITS) -> None:
    require(size >= 1, name, "must be 1 or more.")
    require(size <= most, name, f"is {size:,}, and must be at most {most:,}.")


def check_widths(widths: Sequence[int], name: str, *, fewest: int) -> None:
    require(fewest <= len(widths) <= MOST_LAYERS, name, f"must hold {fewest} to {MOST_LAYERS:,} widths.")
    require(all(1 <= width <= MOST_UNITS for width in widths), name, f"must hold widths of 1 to {MOST_UNITS:,}.")
