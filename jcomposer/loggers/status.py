"""A run's progress and latest values, for a scheduler to read."""

import base64
import json
import math
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..callbacks import Run
from ..storage import locate
from ..storage.ownership import check_replaceable
from ..utils.errors import at, require
from ..utils.keys import is_evaluated
from .logger import Logger, Outcome, RunInfo
from .media import safe_name
from .metrics_log import finite_or_none
from .sampling import matches_any, position

__all__ = ["StatusLogger"]

_WEB = re.compile(r"https?://", re.IGNORECASE)


class StatusLogger(Logger):
    """Sends one JSON object at the start, after each evaluation, at the end, and at intervals between.

    Args:
        destination: A file that is replaced whole, on a disk or in an object store, or an http(s) URL to POST to.
            It may hold `{run_dir}`, `{run_name}` and environment variables.
        log_interval: In seconds.
        ignore_keys: Globs over the keys to leave out.
        token: Sent to a URL as a bearer token. By default `JCOMPOSER_STATUS_TOKEN`.
    """

    background = True

    def __init__(
        self,
        destination: str | Path = "{run_dir}/logs/status.json",
        log_interval: float = 60.0,
        ignore_keys: Sequence[str] = (),
        token: str | None = None,
        timeout: float = 30.0,
    ) -> None:
        require(log_interval >= 0, "log_interval", "must be 0 or more.")
        require(timeout > 0, "timeout", "must be above 0.")
        locate(destination, "destination", run_dir="run", run_name="run")
        self._destination, self._interval, self._ignored = str(destination), log_interval, ignore_keys
        self._token, self.timeout = token or os.environ.get("JCOMPOSER_STATUS_TOKEN"), timeout
        self._times: dict[str, float | None] = {}

    def init(self, run: Run) -> None:
        url, name = os.path.expandvars(self._destination), safe_name(run.name)
        self._url = url.replace("{run_name}", urllib.parse.quote(name)) if _WEB.match(url) else None
        with at("loggers", "status"):
            self._file = locate(self._destination, "destination", run_dir=str(run.folder), run_name=name)
            if not self._url:
                check_replaceable(self._file, '"training_sub_progress"')

    def after_load(self, run: Run) -> None:
        self._times = {"model_initialized_time": time.time(), "train_started_time": None, "train_finished_time": None}

    def fit_start(self, run: Run) -> None:
        self._times |= {"train_started_time": time.time(), "train_finished_time": None}

    def fit_end(self, run: Run) -> None:
        self._times["train_finished_time"] = time.time()

    def begin(self, run: RunInfo) -> None:
        self._run, self._metrics, self._due = run, dict(run.metrics), -math.inf

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        self._metrics.update(metrics)
        if any(map(is_evaluated, metrics)):
            self._due = -math.inf

    def flush(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._interval  # also after a fault: the next one says it all
            self._send("running")

    def end(self, outcome: Outcome) -> None:
        self._send(outcome)

    def _send(self, state: str) -> None:
        run, clock = self._run, self.stamp.clock
        kept = {key: value for key, value in self._metrics.items() if not matches_any(key, self._ignored)}
        status = {
            "run_name": run.name,
            "run_id": run.id,
            "state": state,
            "step": clock.batch,
            "last_step": run.last_step,
            "training_progress": position(clock.batch, run.last_step),
            "training_sub_progress": f"[epoch={clock.epoch}][batch={clock.batch_in_epoch}]",
            **self._times,
            "updated_time": time.time(),
            "metrics": finite_or_none(kept),
        }
        body = json.dumps(status, indent=1).encode()
        if self._url:
            self._post(self._url, body)
        else:
            self._file.write(body)

    def _post(self, url: str, body: bytes) -> None:
        parts, headers = urllib.parse.urlsplit(url), {"Content-Type": "application/json", "User-Agent": "jcomposer"}
        login, _, host = parts.netloc.rpartition("@")
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        elif login:
            headers["Authorization"] = f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=self.timeout / 3).close()
        except urllib.error.HTTPError as error:
            error.close()
            raise


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, without the status but with the token."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None
