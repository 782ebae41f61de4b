"""A page on what held the memory when it ran out."""

from pathlib import Path
from typing import ClassVar

import jax

from ..utils.errors import at, require
from .callback import Callback
from .memory_page import compiled_step, memory_page
from .outlet import Outlet
from .run import Run

__all__ = ["OOMObserver"]


class OOMObserver(Callback):
    """When a device runs out of memory in training, writes a page of the live arrays and the step's temporaries.

    Args:
        max_entries: The most rows in a table.
        remote_file_name: A URL to upload the page to, or a name for the trackers that keep files.
        overwrite: Whether the page replaces an earlier one, or gets a number.
    """

    steers = False
    renamed: ClassVar[dict[str, str]] = {"remote_filename": "remote_file_name"}

    def __init__(
        self,
        max_entries: int = 50,
        folder: str | Path = "{run_dir}/traces",
        filename: str = "rank{rank}_oom",
        remote_file_name: str | None = None,
        overwrite: bool = False,
    ) -> None:
        require(max_entries >= 1, "max_entries", "must be 1 or more.")
        self._most_rows, self._outlet = max_entries, Outlet(folder, filename, remote_file_name, overwrite)

    def init(self, run: Run) -> None:
        with at("callbacks", "oom_observer"):
            self._outlet.check(run)

    def out_of_memory(self, run: Run) -> None:
        # The error may show only after the clock has counted the step, and an evaluator's batch is not the step's.
        done = max(min(run.step, (run.last_step or run.step + 1) - 1), 0)
        try:
            compiled = compiled_step(run, run.sample(done), done)
        except (jax.errors.JaxRuntimeError, ValueError):  # a GPU's compiler needs memory too
            compiled = None
        where = f"the evaluator '{run.evaluator}' at" if run.evaluator else "training near"
        page = memory_page(run, f"Out of memory in {where} step {run.step}", compiled, self._most_rows, str(run.error))
        if path := self._outlet.write(run, ".html", page):
            run.note(f"{path} shows what held the memory.")
