"""Finds run folders, and reads what they hold. Any file may be missing, or in the middle of being written."""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ruamel.yaml import YAML, YAMLError

from ..storage.credentials import without_secrets
from ..utils.errors import JComposerError
from ..utils.run_files import (
    AT_WORK,
    CONFIG,
    CONFIG_HEADER,
    ENVIRONMENT,
    METRICS,
    MISTAKES,
    PHASES,
    PROGRESS,
    TIME,
    TIMING,
)
from .lines import Note, Series, read_series
from .media import IMAGE_ERRORS, Logged, read_media
from .mistakes import Mistakes, read_mistakes

__all__ = ["Phase", "Record", "read_runs"]

T = TypeVar("T")

_SILENT_AFTER = 900  # seconds


class Phase(NamedTuple):
    """From `step` updates on, `method` is in the phase `value`."""

    step: int
    method: str
    value: str


@dataclass(frozen=True)
class Record:
    """What a run has left in its folder so far. `notes` say what could not be read."""

    name: str
    folder: Path
    status: str
    config: dict[str, Any]
    environment: dict[str, Any]
    metrics: dict[str, Series]
    axes: dict[str, Series]  # those of "samples", "tokens", "training time" and "wall time" that it has
    seconds: dict[str, float]  # by what they were spent on
    phases: list[Phase]
    media: list[Logged]
    notes: list[str]
    mistakes: list[Mistakes] = field(default_factory=list)

    @property
    def last_step(self) -> int:
        return max((int(series.steps[-1]) for series in self.metrics.values()), default=0)

    def at(self, axis: str, steps: np.ndarray) -> np.ndarray:
        """Where `steps` lie on an axis: linear between the logged ones, and NaN where that is not known."""
        if axis == "steps":
            return steps
        if axis not in self.axes:
            return np.full(len(steps), np.nan)
        known, values = self.axes[axis]
        # Times may lack their beginning, if the run moved to another folder. Counts never do.
        if known[0] > 0 and (axis in ("samples", "tokens") or known[0] <= self._first_step):
            known, values = np.append(0, known), np.append(0, values)
        if axis in ("samples", "tokens") and len(known) > 1 and self.last_step > known[-1]:
            rate = (values[-1] - values[-2]) / (known[-1] - known[-2])  # for an evaluation after the last count
            values = np.append(values, values[-1] + rate * (self.last_step - known[-1]))
            known = np.append(known, self.last_step)
        return np.interp(steps, known, values, left=np.nan, right=np.nan)

    @property
    def _first_step(self) -> int:
        return min((int(series.steps[0]) for series in self.metrics.values()), default=0)


def read_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Record]:
    """Each path is a run's folder, or has runs somewhere below it. Runs that share a name go by their folders."""
    folders: dict[Path, Path] = {}
    for path in paths:
        for folder in _find(os.fspath(path)):
            folders.setdefault(folder.resolve(), folder)
    records = [_read(folder) for folder in folders.values()]
    for rename in (lambda folder: folder.resolve().name, str):
        counts = Counter(record.name for record in records)
        records = [replace(each, name=rename(each.folder)) if counts[each.name] > 1 else each for each in records]
    return records


def _find(name: str) -> list[Path]:
    if "://" in name:
        raise JComposerError(f"A report reads local folders only. Copy {name} here first.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib's raises for an unknown user)
    try:
        path.stat()
        found = list(_below(path.parent if path.name in (METRICS, CONFIG) else path))
    except OSError as error:
        raise JComposerError(f"Cannot read {name!r}: {error.strerror}. Give a run's folder.") from None
    if not found:
        raise JComposerError(f"{name!r} holds no run. Give a folder with a metrics.jsonl, or a folder of those.")
    return found


def _below(top: Path) -> Iterator[Path]:
    seen = set()
    for place, folders, files in os.walk(top, followlinks=True):
        folder = Path(place)
        is_new = folder.resolve() not in seen
        seen.add(folder.resolve())
        is_checkpoint = folder.name == "state" and folder.parent.name.isdigit()  # it has a copy of the metrics
        is_run = METRICS in files or (CONFIG in files and _is_ours(folder / CONFIG))
        if is_new and is_run and not is_checkpoint:
            yield folder
        folders[:] = sorted(name for name in folders if is_new and not is_run and not _is_hidden(folder / name))


def _is_hidden(folder: Path) -> bool:
    """A run's name may start with a dot."""
    return folder.name.startswith(".") and not ((folder / CONFIG).is_file() and _is_ours(folder / CONFIG))


def _is_ours(config: Path) -> bool:
    with config.open("rb") as file:
        return CONFIG_HEADER.strip().encode() in file.read(100)


def _read(folder: Path) -> Record:
    notes: list[str] = []

    def optional(name: str, parse: Callable[[bytes], T], default: T) -> T:
        try:
            return parse((folder / name).read_bytes())
        except FileNotFoundError:
            pass
        except OSError as error:
            notes.append(f"cannot read {name}: {error.strerror}.")
        except (
            ValueError,
            TypeError,
            KeyError,
            AttributeError,
            OverflowError,
            RecursionError,
            YAMLError,
            *IMAGE_ERRORS,
        ):
            notes.append(f"left out {name}, which is damaged.")
        return default

    config: dict[str, Any] = optional(CONFIG, _config, {})
    metrics = read_series(folder / METRICS, notes.append)
    return Record(
        name=str(config.get("run_name") or folder.resolve().name),
        folder=folder,
        status=_status(folder, optional(PROGRESS, lambda text: bool(json.loads(text)["ended"]), None)),
        config=without_secrets(config),
        environment=without_secrets(optional(ENVIRONMENT, lambda text: {**json.loads(text)}, {})),
        metrics=metrics,
        axes=_axes(folder, metrics, notes.append),
        seconds=optional(TIME, _seconds, {}),
        phases=optional(PHASES, _phases, []),
        media=read_media(folder, notes.append),
        notes=notes,
        mistakes=optional(MISTAKES, read_mistakes, []),
    )


def _config(text: bytes) -> dict[str, Any]:
    return {**json.loads(json.dumps(YAML(typ="safe", pure=True).load(text), default=str))}


def _seconds(text: bytes) -> dict[str, float]:
    seconds = {kind: float(value) for kind, value in json.loads(text).items() if value is not None}
    if not all(0 <= value < math.inf for value in seconds.values()):
        raise ValueError
    return seconds


def _phases(text: bytes) -> list[Phase]:
    phases = (Phase(int(each["step"]), str(each["method"]), str(each["value"])) for each in json.loads(text))
    return sorted(phases, key=lambda phase: phase.step)


def _axes(folder: Path, metrics: dict[str, Series], note: Note) -> dict[str, Series]:
    timing = read_series(folder / TIMING, note)
    found = {"samples": metrics.get("time/sample"), "tokens": metrics.get("time/token")}
    found |= {"training time": timing.get("seconds"), "wall time": timing.get("time")}
    axes = {
        axis: Series(series.steps[finite], series.values[finite])
        for axis, series in found.items()
        if series and (finite := np.isfinite(series.values)).any()
    }
    if wall := axes.get("wall time"):
        trained = np.interp(wall.steps, *axes["training time"]) if "training time" in axes else 0
        axes["wall time"] = Series(wall.steps, wall.values - np.min(wall.values - trained))  # since training began
    return axes


def _status(folder: Path, has_ended: bool | None) -> str:
    """A killed run looks like a running one, but for the age of its files."""
    try:
        written = (folder / AT_WORK).stat().st_mtime
    except OSError:
        return {True: "finished", False: "interrupted", None: "not running"}[has_ended]
    for file in filter(os.path.exists, (folder / METRICS, folder / TIME)):
        written = max(written, file.stat().st_mtime)
    return "running" if time.time() - written < _SILENT_AFTER else "silent"
