"""`jcomposer report`: one HTML page about some runs."""

import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..utils.errors import JComposerError, one_line, warn

if TYPE_CHECKING:
    from ..report import Record

__all__ = ["report"]

_SECONDS = 3  # between two looks at a watched run
_IDLE_SHARE = 10  # times as long as a look took, so that a large report does not slow the run


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="A run's folder, or a folder of runs.")],
    out: Annotated[str, typer.Option("-o", "--out", metavar="OUT.html", help="The page to write.")] = "report.html",
    watch: Annotated[bool, typer.Option("--watch", help="Keep the page up to date while the runs train.")] = False,
) -> None:
    """Write one HTML page about finished or running runs."""
    if not out.lower().endswith((".html", ".htm")):  # so that a slip cannot overwrite a file of the run's
        raise JComposerError(f"The report's file name must end in .html, and {out!r} does not.")
    from ..report import read_runs

    records = read_runs(runs)
    for record in records:
        for note in record.notes:
            warn(one_line(f"{record.folder}: {note}"))
    if watch:
        records = _watch(runs, records, out)
    _write(records, out)
    subject = f"the run {records[0].name}" if len(records) == 1 else f"{len(records)} runs"
    print(one_line(f"Wrote {out}, which shows {subject}. Open it in a browser."))


def _watch(runs: list[str], records: list["Record"], out: str) -> list["Record"]:
    """Until the runs have finished. A folder of runs may yet get another, so only Ctrl-C ends that."""
    from ..report import read_runs

    def is_over() -> bool:
        named = {_path(run).resolve() for run in runs}
        return all(each.status == "finished" and each.folder.resolve() in named for each in records)

    shown, began = None, time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        while not is_over():
            if (state := [_progress(each) for each in records]) != shown:
                _write(records, out, refresh=_SECONDS)
                if not shown:
                    print(one_line(f"Open {out} in a browser. It updates itself, until you press Ctrl-C."), flush=True)
                shown = state
            time.sleep(max(_SECONDS, _IDLE_SHARE * (time.monotonic() - began)))
            began = time.monotonic()
            with contextlib.suppress(JComposerError):  # a run that is restarted has no files for a moment
                records = read_runs(runs)
    return records


def _progress(record: "Record") -> list[object]:
    counts = {key: len(series.steps) for key, series in record.metrics.items()}
    return [record.folder, record.status, counts, [x.step for x in record.media], [x.step for x in record.mistakes]]


def _write(records: list["Record"], out: str, refresh: float = 0) -> None:
    from ..report import sections, write_page

    title = records[0].name if len(records) == 1 else f"{len(records)} runs"
    write_page(_path(out), title, sections(records), refresh)


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib's may raise)
