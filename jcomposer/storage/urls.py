"""Turns what a user wrote into a `Location`."""

import os
import re
import urllib.parse

from ..core.validation import expand_path
from .disk import Disk
from .location import Location

__all__ = ["is_url", "locate"]

_URL = re.compile(r"[a-z][a-z0-9+._-]*://|(runs|mlflow-artifacts|dbfs):/", re.IGNORECASE)


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def locate(location: str | os.PathLike[str] | Location, key: str, **placeholders: str) -> Location:
    if isinstance(location, Location):
        return location
    text = os.fspath(location)
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    path = expand_path(text, key, **placeholders)
    return Location(Disk(), "") / path.as_posix()
