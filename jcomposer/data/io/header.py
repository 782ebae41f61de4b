"""Finds the line of a CSV or TSV file that names its columns, and what separates them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...utils.errors import printable, warn

__all__ = ["Header", "IsHeader", "find_header"]

IsHeader = Callable[[Sequence[str]], bool]  # whether these are the names that a reader looks for

_SEARCHED_LINES = 20


class Header(NamedTuple):
    line: int
    separator: str


def find_header(lines: Iterable[str], name: str, usual: str, is_header: IsHeader) -> Header | None:
    """The first line that `is_header` takes, if only a title is above it. Failing that, the first that is not blank.

    `usual` is the separator that the file's `name` suggests.
    """
    filled = ((number, line.rstrip("\n")) for number, line in enumerate(lines, 1) if line.strip(' ,;"\t\n'))
    top, stated = list(itertools.islice(filled, _SEARCHED_LINES)), None
    if top and (hint := re.fullmatch(r'"?sep=([,;:|\t])"?', top[0][1])):  # Excel's
        top, stated = top[1:], hint[1]
    for index, (number, line) in enumerate(top):
        for separator in [stated] if stated else [_likeliest(line, usual), usual]:
            if not is_header(names := _names(line, separator)):
                continue
            if not index:
                return Header(number, separator)
            # Else this may be a row that happens to hold such a word, below the true header.
            is_set_apart = top[index - 1][0] < number - 1 and len(names) == 1
            if all(len(_names(above, separator)) < len(names) + is_set_apart for _, above in top[:index]):
                warn(printable(f"{name} has its header on line {number}. The lines above it are skipped as a title."))
                return Header(number, separator)
    return Header(top[0][0], stated or _likeliest(top[0][1], usual)) if top else None


def _likeliest(line: str, usual: str) -> str:
    return "\t" if usual == "\t" and "\t" in line else max(f"{usual},;\t|", key=re.sub(r'".*?"', "", line).count)


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells if cell.strip()]
