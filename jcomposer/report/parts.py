"""What a page is made of. Every string is plain text, apart from those inside a `Figure`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..utils.errors import one_line

__all__ = ["Curves", "Figure", "Gallery", "Part", "Section", "Table", "colour", "plotly_text"]

_COLOURS = ("#2a6fdb", "#e8710a", "#12996b", "#c93a8c", "#7a52cc", "#0e9fb8", "#a07a00", "#d23b3b", "#66758a")


@dataclass(frozen=True)
class Table:
    """The first cell of a row is its heading. `colours` puts a dot before each of those."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    colours: Sequence[str] = ()
    prose: bool = False  # cells wrap, and are aligned left


@dataclass(frozen=True)
class Figure:
    """Plotly's traces and layout, as JSON data. Users' text in them must go through `plotly_text`."""

    data: Sequence[dict[str, Any]]
    layout: dict[str, Any]


@dataclass(frozen=True)
class Gallery:
    images: dict[str, bytes]  # WebP, by caption


@dataclass(frozen=True)
class Curves:
    """Charts that `page.js` draws along the axis that the reader picks. A page has one of these at most."""

    axes: Sequence[str]
    runs: Sequence[dict[str, Any]]
    charts: Sequence[dict[str, Any]]
    groups: Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Section:
    """A string among the parts is a paragraph. A section inside another can be folded."""

    title: str
    parts: Sequence["Part"]
    folded: bool = False


Part = str | Table | Figure | Gallery | Curves | Section


def colour(run: int) -> str:
    return _COLOURS[run] if run < len(_COLOURS) else f"hsl({run * 137.5 % 360:.0f}, 55%, 48%)"


def plotly_text(text: object) -> str:
    """Plotly reads tags, entities, `%{templates}` and `$TeX$` in what it shows."""
    return re.sub(r"[&<>%$]", lambda match: f"&#{ord(match[0])};", one_line(text))
