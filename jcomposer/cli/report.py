"""`jcomposer report`: one HTML page about some runs."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ..utils.errors import JComposerError, one_line, warn

__all__ = ["report"]


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="A run's folder, or a folder of runs.")],
    out: Annotated[str, typer.Option("-o", "--out", metavar="OUT.html", help="The page to write.")] = "report.html",
) -> None:
    """Write one HTML page about finished or running runs."""
    if not out.lower().endswith((".html", ".htm")):  # so that a slip cannot overwrite a file of the run's
        raise JComposerError(f"The report's file name must end in .html, and {out!r} does not.")
    from ..report import read_runs, sections, write_page

    records = read_runs(runs)
    for record in records:
        for note in record.notes:
            warn(one_line(f"{record.folder}: {note}"))
    title = records[0].name if len(records) == 1 else f"{len(records)} runs"
    write_page(Path(os.path.expanduser(out)), title, sections(records))  # noqa: PTH111  (pathlib's may raise)
    subject = f"the run {title}" if len(records) == 1 else title
    print(one_line(f"Wrote {out}, which shows {subject}. Open it in a browser."))
