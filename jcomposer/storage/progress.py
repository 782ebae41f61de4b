"""A bar for bytes or rows on their way, or one line where there is no terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..utils.errors import printable

__all__ = ["showing_progress"]


@contextlib.contextmanager
def showing_progress(what: str, total: int, *, in_bytes: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts bytes, or else items, towards `total`."""
    with _progress_bar(what, in_bytes) as progress:
        task = progress.add_task(printable(what if len(what) <= 40 else f"{what[:8]}...{what[-29:]}"), total=total)
        yield lambda count: progress.advance(task, count)


def _progress_bar(what: str, in_bytes: bool) -> Progress:
    console = Console(stderr=True)
    if not console.is_interactive:
        print(printable(what), file=sys.stderr)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn() if in_bytes else MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console if console.is_interactive else Console(quiet=True),  # Older rich prints a blank line.
        disable=not console.is_interactive,
    )
