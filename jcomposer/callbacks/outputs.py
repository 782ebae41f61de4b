"""The files that a run's callbacks have written, which it may replace, and which a restart sets aside."""

from ..storage import Location
from ..storage.ownership import Ledger
from ..storage.urls import local
from ..utils.run_files import OUTPUTS
from .run import Run

__all__ = ["is_output", "note_outputs"]


def note_outputs(run: Run, *files: Location) -> None:
    if run.world.rank == 0:
        Ledger(local(run.folder), OUTPUTS).add({_name(run, file): "" for file in files})


def is_output(run: Run, file: Location) -> bool:
    return _name(run, file) in Ledger(local(run.folder), OUTPUTS).read()


def _name(run: Run, file: Location) -> str:
    return str(file).removeprefix(f"{run.folder}/")
