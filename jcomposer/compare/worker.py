"""The process of one trial. It reads its job from stdin, and leaves its outcome in the run's folder."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import threading
import warnings
from pathlib import Path

import jax

from ..config import Config, load
from ..config.resolve import resolve
from ..loggers.metrics_log import finite_or_none
from ..trainer import train
from ..trainer.data import following
from ..trainer.process import set_up_process
from ..trainer.weights import open_source
from ..utils.errors import DivergenceError, JComposerError, RunError
from ..utils.keys import is_evaluated
from ..utils.run_files import ENVIRONMENT, TIME
from .trials import OUTCOME, Outcome

__all__: list[str] = []


def main() -> None:
    job = json.loads(sys.stdin.readline())
    sys.path += [folder for folder in job["path"] if folder not in sys.path]
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    folder, metrics = Path(job["config"]["run_dir"]), {}
    jax.config.update("jax_enable_compilation_cache", False)  # also one that the environment names
    fill_caches(load(job["config"]))
    try:
        metrics = train(job["config"], restart=job["restart"]).metrics
    except DivergenceError as error:  # a result too, and a grid of rates is bound to have some
        print(error)
    except JComposerError as error:
        print(f"Error: {error}")
        sys.exit(1 if isinstance(error, RunError) else 2)
    spent, machine = (json.loads((folder / name).read_bytes()) for name in (TIME, ENVIRONMENT))
    outcome = Outcome(
        seconds=sum(spent.values()) - spent["saving"],
        compiling=spent["compiling"],
        metrics=finite_or_none({key: value for key, value in metrics.items() if is_evaluated(key)}),
        devices=f"{machine['num_devices']} x {machine['device_kind']}",
        inputs=job["inputs"],
    )
    (draft := folder / f".{OUTCOME}").write_text(json.dumps(dataclasses.asdict(outcome)))
    draft.replace(folder / OUTCOME)


def fill_caches(config: Config) -> None:
    """Downloads and tokenises before the clock starts, or the first trial would pay for all."""
    with contextlib.suppress(JComposerError), warnings.catch_warnings(action="ignore"):  # the run says it better
        set_up_process(config)
        config = resolve(config)
        config = following(config, open_source(config))
        config.train_dataset.source(config.seed, training=True)
        for evaluator in config.val_dataset:
            evaluator.dataset.source(config.seed, training=False)


def _stop_with_the_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
