"""Where an exam's generations go: to the run's tables, and to a file if the user names one."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..storage import locate
from ..utils.errors import require

__all__ = ["LogTable", "check_samples_path", "keep_samples"]

LogTable = Callable[[str, Sequence[str], Sequence[Sequence[Any]]], None]

_COLUMNS = ("task_id", "completion", "passed")  # as HumanEval's own tools have them


def check_samples_path(path: str | os.PathLike[str] | None) -> None:
    """Only earlier samples are replaced: the name may be a slip, or come from someone else's checkpoint."""
    if path is None or not Path(path).exists():
        return
    try:
        with Path(path).open("rb") as file:
            is_ours = tuple(json.loads(file.readline())) == _COLUMNS
    except (OSError, ValueError, TypeError):
        is_ours = False
    require(is_ours, "samples_path", f"{path} holds something other than samples. Choose another name.")


def keep_samples(
    rows: Sequence[Sequence[Any]], label: str, path: str | os.PathLike[str] | None, log_table: LogTable | None
) -> None:
    if log_table:
        log_table(f"{label}_samples", _COLUMNS, rows)
    if path:
        lines = (json.dumps(dict(zip(_COLUMNS, row, strict=True))) + "\n" for row in rows)
        locate(Path(path), "samples_path").write("".join(lines).encode())
