"""TensorBoard's event files."""

import html
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.errors import require
from ..utils.validation import expand_path
from .logger import Masks, Outcome, RunInfo
from .media import safe_name
from .pictures import as_png, pictures
from .tracker import Tracker, as_parameters

__all__ = ["TensorboardLogger"]


class TensorboardLogger(Tracker):
    """Writes scalars, images, hyperparameters, and tables as text, to `<log_dir>/<run name>/<run id>`.

    Args:
        flush_interval: The most batches between two writes. It also writes every second.
    """

    module = extra = "tensorboard"
    also_imports = (
        "tensorboard.summary.writer.record_writer",
        "tensorboard.plugins.hparams.summary_v2",
        "tensorboard.plugins.text.summary_v2",
    )

    def __init__(
        self,
        log_dir: str | Path = "tensorboard_logs",
        flush_interval: int = 100,
        rank_zero_only: bool = True,
        timeout: float = 30.0,
    ) -> None:
        super().__init__(rank_zero_only, timeout)
        require(flush_interval >= 1, "flush_interval", "must be 1 or more.")
        self._log_dir, self.flush_batches = expand_path(log_dir, "log_dir"), flush_interval

    def begin(self, run: RunInfo) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter  # without the thread of its EventFileWriter

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        folder = self._log_dir / self.ranked(safe_name(run.name), run) / run.id
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("xb"))
        self._write(0, file_version="brain.Event:2")
        # TensorBoard forgets what earlier files hold from this step on.
        self._write(run.step + 1 if run.step or run.metrics else 0, session_log={"status": event_pb2.SessionLog.START})

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self._write(self.stamp.clock.batch, summary=hparams_pb(as_parameters(hyperparameters)))

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        summary = self._summary()
        for key, value in metrics.items():
            summary.value.add(tag=key, simple_value=value)
        self._write(step, summary=summary)

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        cells = [[_as_markdown(cell) for cell in row] for row in (columns, *rows)]
        self._write(step, summary=text_pb(name, np.array(cells, object)))

    def log_images(self, name: str, images: np.ndarray, step: int, masks: Masks | None = None) -> None:
        summary = self._summary()
        for index, mask, picture in pictures(images, masks):
            height, width, channels = picture.shape
            image = {"height": height, "width": width, "colorspace": channels, "encoded_image_string": as_png(picture)}
            summary.value.add(tag="/".join([name, *filter(None, [mask]), str(index)]), image=image)
        self._write(step, summary=summary)

    def flush(self) -> None:
        self._writer.flush()

    def end(self, outcome: Outcome) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write(self._event(wall_time=self.stamp.time, step=step, **content).SerializeToString())


def _as_markdown(cell: Any) -> str:
    """Within `pre`, neither Markdown nor HTML is read as such."""
    return f"<pre>{html.escape(str(cell))}</pre>"
