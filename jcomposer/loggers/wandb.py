"""Weights & Biases."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..utils.errors import JComposerError
from .logger import Masks, Outcome, RunInfo
from .media import safe_name
from .pictures import as_pillow
from .tracker import Tracker, git_remote_has_login

__all__ = ["WandBLogger"]

_MOST_IDS = 20
_SETTINGS = {
    "silent": True,
    "console": "off",
    "x_disable_meta": True,  # it holds the command line, and so any secret in an override
    "finish_timeout_raises": True,
}


class WandBLogger(Tracker):
    """Its key comes from `WANDB_API_KEY` or `wandb login`.

    Args:
        name: By default the run's.
        log_artifacts: Whether to upload checkpoints and files.
        init_kwargs: More arguments of `wandb.init`, such as `mode: offline`.
    """

    module = extra = "wandb"
    variables: ClassVar[Mapping[str, str]] = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        name: str | None = None,
        entity: str | None = None,
        tags: list[str] | None = None,
        log_artifacts: bool = False,
        init_kwargs: dict[str, Any] | None = None,
        rank_zero_only: bool = True,
        timeout: float = 30.0,
    ) -> None:
        super().__init__(rank_zero_only, timeout)
        named = {"project": project, "group": group, "name": name, "entity": entity, "tags": tags}
        self._arguments = (init_kwargs or {}) | {key: value for key, value in named.items() if value is not None}
        self._upload_checkpoints = log_artifacts

    def takes(self, method: str) -> bool:
        return super().takes(method) and (self._upload_checkpoints or method != "log_file")

    def begin(self, run: RunInfo) -> int | None:
        import wandb

        self._wandb, self._info = wandb, run
        (run.folder / "logs").mkdir(parents=True, exist_ok=True)
        defaults = {"id": self.run_id(run), "dir": run.folder / "logs", "name": run.name, "resume": "allow"}
        variables = {"id": "WANDB_RUN_ID", "dir": "WANDB_DIR", "name": "WANDB_NAME", "resume": "WANDB_RESUME"}
        arguments = {key: os.environ.get(variables[key], value) for key, value in defaults.items()} | self._arguments
        arguments["name"] = self.ranked(str(arguments["name"]), run)
        if self.every_process:
            arguments.setdefault("group", run.name)
        if isinstance(settings := arguments.get("settings") or {}, Mapping):
            # Within our own limit, or the client's hook would wait for the rest at exit.
            limits = {"init_timeout": 0.8 * self.timeout, "finish_timeout": 0.8 * self.timeout}
            git = {"disable_git": True} if git_remote_has_login() else {}
            arguments["settings"] = {**_SETTINGS, **limits, **git, **settings}
        self._is_borrowed = wandb.run is not None and "reinit" not in arguments  # a script's own, as in a sweep
        self._run = (
            wandb.run if self._is_borrowed else self._open(arguments, is_our_id=arguments["id"] == defaults["id"])
        )
        if self._is_borrowed:
            run.note("Weights & Biases has a run open already, so this logs to it, and leaves it open.")
        self._is_online = not self._run.offline and not self._run.disabled
        self._held = self._run.step - 1 if self._is_online else -1
        if self._is_online:
            run.note(f"Weights & Biases: {self._run.url}")
        if self._held > run.step:
            run.note(f"Weights & Biases cannot replace values, so it keeps its own up to step {self._held}.")
        return self._held if self._is_online else None

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        self._run.config.update(dict(hyperparameters), allow_val_change=True)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        if step == self._held:  # a step cannot be reopened, but an evaluation after it can still be the latest
            self._run.summary.update(dict(metrics))
        self._log(metrics, step)

    def log_table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], step: int) -> None:
        table = self._wandb.Table(list(columns), [list(row) for row in rows], allow_mixed_types=True)
        self._log({_media_key(name): table}, step)

    def log_images(self, name: str, images: np.ndarray, step: int, masks: Masks | None = None) -> None:
        def picture(index: int, image: np.ndarray) -> Any:
            own = {safe_name(key): {"mask_data": _as_bytes(mask[index])} for key, mask in (masks or {}).items()}
            return self._wandb.Image(as_pillow(image), masks=own)

        self._log({_media_key(name): [picture(*pair) for pair in enumerate(images)]}, step)

    def log_file(self, path: Path, name: str, step: int) -> None:
        artifact = self._artifact(name, "file")
        artifact.add_file(str(path))
        self._upload(artifact)

    def log_checkpoint(self, folder: Path, step: int) -> None:
        artifact = self._artifact("checkpoint", "model")
        artifact.add_dir(str(folder))
        self._upload(artifact)

    def end(self, outcome: Outcome) -> None:
        if self._is_borrowed:
            return
        try:
            self._run.finish(exit_code=int(outcome == "failed"))
        except TimeoutError:
            self._info.note(f"To send the rest to Weights & Biases, run: wandb sync {self._run.settings.sync_dir}")
            raise

    def _open(self, arguments: dict[str, Any], *, is_our_id: bool) -> Any:
        """The id of a run that was deleted on the site is blocked, so every start derives the same ones from it."""
        for suffix in ["", *(f"-{count}" for count in range(2, _MOST_IDS))]:
            try:
                return self._wandb.init(**arguments | {"id": f"{arguments['id']}{suffix}"})
            except self._wandb.errors.CommError as error:
                if not (is_our_id and "previously created and deleted" in str(error)):
                    raise
        raise JComposerError(f"This run was deleted on the site {_MOST_IDS - 1} times. Set WANDB_RUN_ID to a new id.")

    def _log(self, values: Mapping[str, Any], step: int) -> None:
        if step > self._held:
            self._run.log(dict(values), step=step)

    def _artifact(self, name: str, kind: str) -> Any:
        name = re.sub(r"[^\w.-]", "_", f"{name[-90:]}-{self._run.id}", flags=re.ASCII)
        return self._wandb.Artifact(name, kind, metadata=self.stamp.clock._asdict())

    def _upload(self, artifact: Any) -> None:
        clock = self.stamp.clock
        self._run.log_artifact(artifact, aliases=["latest", f"ep{clock.epoch}-ba{clock.batch}"])
        if self._is_online:
            artifact.wait()  # or its staged copies would pile up


def _media_key(name: str) -> str:
    """The client makes a path of it."""
    return "/".join(map(safe_name, name.split("/")))


def _as_bytes(classes: np.ndarray) -> np.ndarray:
    """All that the client takes. An ignored pixel's -1 becomes 255."""
    return (classes % 256).astype(np.uint8)
