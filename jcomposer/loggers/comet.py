"""Comet."""

import hashlib
import io
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .logger import Masks, Outcome, RunInfo
from .media import digest, safe_name
from .pictures import as_png, pictures
from .tracker import Tracker, as_parameters, files_in, git_remote_has_login, overhear

__all__ = ["CometMLLogger"]

_DEFAULTS = {
    "auto_output_logging": False,
    "display_summary_level": 0,
    "log_env_details": False,  # it would ask the clouds' metadata address
    "log_git_patch": False,
    "parse_args": False,  # the command line may hold a secret
}
_OF_START = ("api_key", "experiment_key", "mode", "online")
_LOSSES = "Could not send live data|has been throttled|Failed to log run"  # its other warnings are advice
_LONGEST_KEY = 100


class CometMLLogger(Tracker):
    """Its key comes from `COMET_API_KEY` or `comet login`.

    Args:
        name: By default the run's.
        upload_checkpoints: Whether each becomes the model `checkpoint-<step>`.
        exp_kwargs: `api_key`, `experiment_key`, `mode` and `online`, and the arguments of `ExperimentConfig`.
    """

    module, extra = "comet_ml", "comet"
    variables: ClassVar[Mapping[str, str]] = {
        "COMET_DISABLE_AUTO_LOGGING": "1",  # which patches other libraries as they are imported
        "COMET_ERROR_TRACKING_ENABLE": "false",
    }

    def __init__(
        self,
        workspace: str | None = None,
        project_name: str | None = None,
        name: str | None = None,
        log_code: bool = False,
        log_graph: bool = False,
        upload_checkpoints: bool = False,
        exp_kwargs: dict[str, Any] | None = None,
        rank_zero_only: bool = True,
        timeout: float = 30.0,
    ) -> None:
        super().__init__(rank_zero_only, timeout)
        given = exp_kwargs or {}
        self._start = {"workspace": workspace, "project_name": project_name}
        self._start |= {key: value for key, value in given.items() if key in _OF_START}
        self._config = _DEFAULTS | {"log_code": log_code, "log_graph": log_graph}
        self._config |= {key: value for key, value in given.items() if key not in _OF_START}
        self._name, self._upload_checkpoints = name, upload_checkpoints
        self._experiment: Any = None

    def begin(self, run: RunInfo) -> None:
        import comet_ml

        def hear(fault: str) -> None:
            (run.note if "comet upload" in fault else run.complain)(fault)  # the way to rescue it must not be cut

        overhear("comet_ml", hear, level=logging.ERROR, also=_LOSSES)
        running = comet_ml.get_running_experiment()  # a script's own, as in a sweep, which a second one would end
        self._is_borrowed = running not in (None, self._experiment) and running.alive and not running.ended
        if self._is_borrowed:
            self._experiment = running
            run.note("Comet has an experiment open already, so this logs to it, and leaves it open.")
            return
        key = os.environ.get("COMET_EXPERIMENT_KEY") or hashlib.sha256(self.run_id(run).encode()).hexdigest()[:32]
        folder = os.environ.get("COMET_OFFLINE_DIRECTORY") or str(run.folder / "logs" / "comet")
        git = {"log_git_metadata": False} if git_remote_has_login() else {}
        config = comet_ml.ExperimentConfig(**{"offline_directory": folder} | git | self._config)
        # Its hook at exit acts only on the thread that made the experiment, so it holds nothing up.
        self._experiment = comet_ml.start(**{"experiment_key": key} | self._start, experiment_config=config)
        if not self._experiment.alive and not self._experiment.disabled:
            raise ConnectionError("Comet did not start the experiment")
        self._experiment.set_name(self.ranked(self._name or run.name, run))
        if not isinstance(self._experiment, comet_ml.OfflineExperiment):
            run.note(f"Comet: {self._experiment.url}")

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        self._experiment.log_parameters(_with_short_keys(as_parameters(hyperparameters)))

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        self._experiment.log_metrics(_with_short_keys(metrics), step=step)

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        self._experiment.set_step(step)
        self._experiment.log_table(f"{safe_name(name)}.csv", [list(row) for row in rows], list(columns))

    def log_images(self, name: str, images: np.ndarray, step: int, masks: Masks | None = None) -> None:
        for index, mask, picture in pictures(images, masks):
            label = safe_name("_".join([name, str(index), *filter(None, [mask])]))
            self._experiment.log_image(io.BytesIO(as_png(picture)), label, step=step)

    def log_file(self, path: Path, name: str, step: int) -> None:
        with path.open("rb") as file:  # given a path, the client would read it later
            self._experiment.log_asset(file, name, step=step)
        self._experiment.flush()

    def log_checkpoint(self, folder: Path, step: int) -> None:
        self._experiment.set_step(step)
        for name, path in files_in(folder).items():
            with path.open("rb") as file:
                self._experiment.log_model(f"checkpoint-{step}", file, name)
        self._experiment.flush()

    def end(self, outcome: Outcome) -> None:
        self._experiment.log_other("outcome", outcome)
        if not self._is_borrowed:
            self._experiment.end()


def _with_short_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """The client would cut a long key's end off, and so merge those that differ only there."""
    return {f"{key[:45]}~{digest(key)}~{key[-45:]}" if len(key) > _LONGEST_KEY else key: x for key, x in values.items()}
