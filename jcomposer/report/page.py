"""Writes sections as one HTML file, which holds all that it needs."""

import base64
import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from .. import __version__
from ..storage.disk import replacing
from ..storage.ownership import check_replaceable
from ..storage.urls import local
from ..utils.errors import JComposerError, printable
from .parts import Section

__all__ = ["check_page", "write_page"]

_HERE = Path(__file__).parent
_MARK = "<small>jcomposer "  # in the page's header


def write_page(path: str | os.PathLike[str], title: str, sections: Sequence[Section], refresh: float = 0) -> None:
    """Replaces the file at once, so that a browser never loads half a page.

    Args:
        refresh: The seconds after which the page loads itself again, if any.
    """
    check_page(path := Path(path))
    try:
        with replacing(path) as file:
            file.write(_render(title, sections, refresh).encode())
    except OSError as error:
        raise JComposerError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another place.") from None


def check_page(path: Path) -> None:
    check_replaceable(local(path), _MARK)


def _render(title: str, sections: Sequence[Section], refresh: float) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters |= {"kind": lambda part: type(part).__name__, "base64": _base64, "breakable": _breakable}
    return templates.get_template("page.html").render(
        title=title,
        sections=sections,
        refresh=refresh,
        origin=f"jcomposer {__version__}, {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        plotly=Markup(get_plotlyjs()),
        style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        script=Markup((_HERE / "page.js").read_text(encoding="utf-8")),
    )


def _base64(content: bytes) -> Markup:
    return Markup(base64.b64encode(content).decode())


def _breakable(text: Any) -> Markup:
    """A long key may wrap after a slash or a dot, and a run's label after = or +."""
    return Markup("<wbr>").join(re.split(r"(?<=[/.=+])(?=[^\W\d])", printable(text)))
