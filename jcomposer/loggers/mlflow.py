"""MLflow, on a server of one's own or on Databricks."""

import json
import logging
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..checkpoint.manifest import MANIFEST
from ..storage.faults import diagnose
from ..utils.errors import require
from .logger import Masks, Outcome, RunInfo
from .mlflow_runs import RUN_ID, STEP, MLFlowModels, find_or_create_run
from .pictures import pictures
from .sampling import matches_any
from .tracker import Tracker, overhear

__all__ = ["MLFlowLogger"]

_METRICS_IN_A_REQUEST = 900  # of the 1000 entries that it may hold
_STATUS = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}


class MLFlowLogger(MLFlowModels, Tracker):
    """Uses a client of its own, so it leaves MLflow's active run alone.

    Args:
        flush_interval: The seconds for which metrics gather; or `logging_buffer_seconds`, if that is less.
        synchronous: Whether the run waits for the server at each value.
        rename_metrics: New names by old.
        ignore_metrics: Globs, as is `ignore_hyperparameters`.
        log_duplicated_metric_every_n_steps: A value that has not changed is sent only this often.
        resume: Whether to join the newest MLflow run of this name. A resumed run finds its own in any case.
        upload_checkpoints: Whether each becomes the artifact `checkpoints/<step>`.
    """

    module = extra = "mlflow"
    variables: ClassVar[Mapping[str, str]] = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_DISABLE_AGENT_HINT": "true",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # its own seven take four minutes, and the queue tries again anyway
    }

    def __init__(
        self,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: dict[str, Any] | None = None,
        tracking_uri: str | Path | None = None,
        run_group: str | None = None,
        flush_interval: float = 10.0,
        logging_buffer_seconds: float = 10.0,
        synchronous: bool = False,
        log_system_metrics: bool = True,
        rename_metrics: dict[str, str] | None = None,
        ignore_metrics: Sequence[str] = (),
        ignore_hyperparameters: Sequence[str] = (),
        log_duplicated_metric_every_n_steps: int = 100,
        resume: bool = False,
        upload_checkpoints: bool = False,
        model_registry_prefix: str = "",
        model_registry_uri: str | None = None,
        rank_zero_only: bool = True,
        timeout: float = 30.0,
    ) -> None:
        Tracker.__init__(self, rank_zero_only, timeout)
        MLFlowModels.__init__(self, tracking_uri, model_registry_uri, model_registry_prefix)
        require(flush_interval > 0, "flush_interval", "must be above 0.")
        require(logging_buffer_seconds > 0, "logging_buffer_seconds", "must be above 0.")
        self.background, self.flush_seconds = not synchronous, min(flush_interval, logging_buffer_seconds)
        self._experiment, self._name, self._resume = experiment_name, run_name, resume
        self._tags = (tags or {}) | ({"run_group": run_group} if run_group else {})
        self._renamed, self._every = rename_metrics or {}, log_duplicated_metric_every_n_steps
        self._ignored_metrics, self._ignored_parameters = ignore_metrics, ignore_hyperparameters
        self._log_system_metrics, self._upload_checkpoints = log_system_metrics, upload_checkpoints

    def begin(self, run: RunInfo) -> int:
        from mlflow import entities

        overhear("mlflow", run.complain, level=logging.ERROR)
        self._entities, self._client, self._info = entities, self._connect(), run
        tags = self._tags | {"run_name": self.ranked(self._name or run.name, run), RUN_ID: self.run_id(run)}
        found = find_or_create_run(self._client, self._experiment, tags, by_name=self._resume)
        self._mlflow_id, self._parameters = found.info.run_id, found.data.params
        self._held = int(found.data.tags.get(STEP, -1))
        self._histories: dict[str, set[tuple[int, float]]] = {}
        self._latest: dict[str, tuple[int, float]] = {}
        self._buffer: list[Any] = []
        self._monitor = None
        if self._log_system_metrics:
            from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

            self._monitor = SystemMetricsMonitor(
                self._mlflow_id, resume_logging=True, tracking_uri=self._client.tracking_uri
            )
            self._monitor.start()
        self._created.set()
        run.note(f"MLflow: run {self._mlflow_id} of the experiment {found.info.experiment_id}")
        return self._held - 1  # it may hold only a part of that step

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        """A parameter cannot change, so a resumed run's new value becomes a tag."""
        values = {
            _key(key): (value if isinstance(value, str) else json.dumps(value))[:6000]
            for key, value in hyperparameters.items()
            if not matches_any(key, self._ignored_parameters)
        }
        new = [self._entities.Param(key, value) for key, value in values.items() if key not in self._parameters]
        changed = [self._entities.RunTag(key, x) for key, x in values.items() if self._parameters.get(key, x) != x]
        self._client.log_batch(self._mlflow_id, params=new, tags=changed, synchronous=True)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for key, value in metrics.items():
            since, old = self._latest.get(key, (0, None))
            is_news = value != old or step - since >= self._every or step == self._info.last_step
            if is_news and not matches_any(key, self._ignored_metrics):
                self._latest[key] = (step, value)
                name = _key(self._renamed.get(key, key))
                self._buffer.append(self._entities.Metric(name, float(value), int(1000 * self.stamp.time), step))
        if not self.background:
            self.flush()

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        """Each step's rows are added to one table."""
        import pandas

        frame = pandas.DataFrame(rows, columns=columns)
        if "step" not in columns:
            frame.insert(0, "step", step)
        self._client.log_table(self._mlflow_id, frame, f"{_file_key(name)}.json")

    def log_images(self, name: str, images: np.ndarray, step: int, masks: Masks | None = None) -> None:
        for index, mask, picture in pictures(images, masks):
            key = _file_key("_".join([name, str(index), *filter(None, [mask])]))
            self._client.log_image(self._mlflow_id, picture, key=key, step=step, synchronous=True)

    def log_file(self, path: Path, name: str, step: int) -> None:
        self._client.log_artifact(self._mlflow_id, str(path), posixpath.dirname(name) or None)

    def log_checkpoint(self, folder: Path, step: int) -> None:
        """The manifest goes last, since it says that the rest is there."""
        for contents in (path for path in folder.iterdir() if path.is_dir()):
            self._client.log_artifacts(self._mlflow_id, str(contents), f"checkpoints/{step}/{contents.name}")
        self._client.log_artifact(self._mlflow_id, str(folder / MANIFEST), f"checkpoints/{step}")

    def flush(self) -> None:
        while batch := self._buffer[:_METRICS_IN_A_REQUEST]:
            try:
                new = [metric for metric in batch if not self._holds(metric)]
                mark = self._entities.RunTag(STEP, str(max(self._held, batch[-1].step)))
                self._client.log_batch(self._mlflow_id, new, tags=[mark], synchronous=True)
            except Exception as error:
                if not diagnose(error).transient:
                    self._buffer.clear()
                raise
            del self._buffer[: len(batch)]
            if self._monitor and (thread := getattr(self._monitor, "_process", None)) and not thread.is_alive():
                self._monitor.start()  # it ends at its first failed request

    def end(self, outcome: Outcome) -> None:
        try:
            self._client.set_terminated(self._mlflow_id, _STATUS[outcome])
        finally:
            if self._monitor:
                self._monitor.finish()

    def _holds(self, metric: Any) -> bool:
        """Whether an earlier process sent this very value."""
        if metric.step > self._held:
            return False
        if metric.key not in self._histories:
            history = self._client.get_metric_history(self._mlflow_id, metric.key)
            since = min(self._held, self._info.step)
            self._histories[metric.key] = {(old.step, old.value) for old in history if old.step >= since}
        return (metric.step, metric.value) in self._histories[metric.key]


def _key(key: str) -> str:
    """One that MLflow takes: a single other would fail its whole request."""
    parts = re.sub(r"[^\w.\-/: ]", "_", key).replace("..", "__")[:250].split("/")
    return "/".join("_" if part in ("", ".") else part for part in parts)[:250].rstrip("/")


def _file_key(name: str) -> str:
    return re.sub(r"[^\w.\-/ ]", "_", _key(name[:120]), flags=re.ASCII)
