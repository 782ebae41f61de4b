"""Neptune."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ..utils.errors import require
from .logger import Masks, Outcome, RunInfo
from .media import as_records
from .pictures import as_png, pictures
from .tracker import Tracker, files_in, overhear

__all__ = ["NeptuneLogger"]

# These would replace the process's streams and its handler of exceptions, print warnings, and upload code unasked.
_DEFAULTS = {
    **{f"capture_{what}": False for what in ("stdout", "stderr", "traceback", "hardware_metrics")},
    "source_files": [],
    "git_ref": False,
}


class NeptuneLogger(Tracker):
    """Writes `metrics`, `hyperparameters`, `tables`, `images`, `files` and `checkpoints` under `base_namespace`.

    Args:
        project: By default `NEPTUNE_PROJECT`.
        api_token: By default `NEPTUNE_API_TOKEN`.
        **neptune_kwargs: More arguments of `neptune.Run`.
    """

    module = extra = "neptune"
    flush_seconds = 5.0
    renamed: ClassVar[dict[str, str]] = {"upload_artifacts": "upload_checkpoints"}

    def __init__(
        self,
        project: str | None = None,
        api_token: str | None = None,
        mode: Literal["async", "sync", "offline", "read-only", "debug"] | None = None,
        base_namespace: str = "training",
        upload_checkpoints: bool = False,
        rank_zero_only: bool = True,
        timeout: float = 30.0,
        **neptune_kwargs: Any,
    ) -> None:
        super().__init__(rank_zero_only, timeout)
        require(base_namespace.strip("/"), "base_namespace", "must not be empty.")
        self._arguments = {"project": project, "api_token": api_token, "mode": mode, **neptune_kwargs}
        self._namespace, self._upload_checkpoints = base_namespace, upload_checkpoints

    def begin(self, run: RunInfo) -> None:
        import neptune
        from neptune.types import File

        def hear(fault: str) -> None:
            if "must be strictly increasing" not in fault:  # the service drops the steps that a resumed run logs again
                run.complain(fault)

        overhear("neptune", hear)
        found_by = {} if "with_id" in self._arguments else {"custom_run_id": run.id}
        self._run = neptune.Run(**_DEFAULTS | {"name": run.name} | found_by | self._arguments)
        self._root = f"{self._namespace}/rank{run.rank}" if self.every_process else self._namespace
        self._base = self._run[self._root]
        self._base["run_id"] = run.id
        self._file, self._complain = File, run.complain
        self._steps: dict[str, int] = {}
        self._series: dict[str, list[tuple[Any, int, float]]] = {}

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        if self._run.exists(earlier := f"{self._root}/hyperparameters"):
            del self._run[earlier]  # a field keeps its first type, and would hold 0.5 as 0
        for key, value in hyperparameters.items():
            is_plain = isinstance(value, str | bool | float) or (isinstance(value, int) and abs(value) < 2**31)
            self._base[f"hyperparameters/{key}"] = value if is_plain else json.dumps(value)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for key, value in metrics.items():
            if math.isfinite(value):  # it takes no others
                self._append(f"metrics/{key}", float(value), step)

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        table = json.dumps(as_records(columns, rows))
        self._base[f"tables/{name}/{step}"].upload(self._file.from_content(table, extension="json"))

    def log_images(self, name: str, images: np.ndarray, step: int, masks: Masks | None = None) -> None:
        for index, mask, picture in pictures(images, masks):
            field = f"images/{name}/{index}{f'-{mask}' if mask else ''}"
            self._append(field, self._file.from_content(as_png(picture), extension="png"), step)

    def log_file(self, path: Path, name: str, step: int) -> None:
        self._upload(f"files/{name}", path)

    def log_checkpoint(self, folder: Path, step: int) -> None:
        for name, path in files_in(folder).items():
            self._upload(f"checkpoints/{step}/{name}", path)

    def flush(self) -> None:
        """A field at a time, since the client's work is for each call."""
        while self._series:
            field, points = self._series.popitem()
            values, steps, times = map(list, zip(*points, strict=True))
            try:
                self._base[field].extend(values, steps=steps, timestamps=times)
            except Exception as error:  # such as a key that is also the start of another; the rest still go
                self._complain(f"It cannot hold {field}: {error}")

    def end(self, outcome: Outcome) -> None:
        self._run["sys/failed"] = outcome == "failed"
        self._run.stop(seconds=0.8 * self.timeout)  # its hook at exit would wait without a limit

    def _append(self, field: str, value: Any, step: int) -> None:
        if step > self._steps.get(field, -1):
            self._steps[field] = step
            self._series.setdefault(field, []).append((value, step, self.stamp.time))

    def _upload(self, field: str, path: Path) -> None:
        with path.open("rb") as file:  # given a path, the client would read it later
            self._base[field].upload(self._file.from_stream(file, extension=path.suffix.lstrip(".")))
