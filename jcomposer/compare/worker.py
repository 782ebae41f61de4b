"""The process of one trial. It reads its `Launch` from stdin, and leaves its outcome in the run's folder."""

import contextlib
import dataclasses
import json
import os
import pickle
import signal
import sys
import threading
import time
import warnings

import jax

from ..checkpoint import Best
from ..config import Config
from ..config.resolve import resolve
from ..loggers.metrics_log import finite_or_none
from ..trainer import Result, train
from ..trainer.data import following
from ..trainer.process import set_up_process
from ..trainer.weights import open_source
from ..utils.errors import DivergenceError, JComposerError, RunError
from ..utils.keys import is_evaluated
from ..utils.run_files import ENVIRONMENT, TIME
from .processes import Abandoned, Launch, Outcome

__all__: list[str] = []


def main() -> None:
    sys.path += [folder for folder in pickle.load(sys.stdin.buffer) if folder not in sys.path]
    launch: Launch = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_with_the_parent, args=[launch.resumable], daemon=True).start()
    folder, metrics, fault = launch.folder.absolute(), {}, ""
    config = dataclasses.replace(launch.config, run_dir=folder, compile_cache=bool(launch.cache))
    jax.config.update("jax_enable_compilation_cache", bool(launch.cache))  # also one that the environment names
    if launch.cache:
        jax.config.update("jax_compilation_cache_dir", str(launch.cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if launch.resumable:
        fill_caches(config)
    try:
        metrics = _scores(train(config, restart=launch.restart), launch.best)
    except (DivergenceError, Abandoned) as error:  # a result too, and a grid of rates is bound to have some
        print(error)
        fault = str(error) if isinstance(error, Abandoned) else "diverged"
    except JComposerError as error:
        print(f"Error: {error}")
        sys.exit(1 if isinstance(error, RunError) else 2)
    spent, machine = (json.loads((folder / name).read_bytes()) for name in (TIME, ENVIRONMENT))
    Outcome(
        seconds=sum(spent.values()) - spent["saving"],
        compiling=spent["compiling"],
        metrics=finite_or_none(metrics),
        devices=f"{machine['num_devices']} x {machine['device_kind']}",
        inputs=launch.inputs,
        process=time.time() - launch.began,
        steps=spent["steps"] + spent["waiting for data"],
        fault=fault,
    ).write(folder)


def _scores(result: Result, best: Best | None) -> dict[str, float]:
    """At the step of the best checkpoint, or else at the end."""
    last = {key: value for key, value in result.metrics.items() if is_evaluated(key)}
    best = best and best.among(result.metrics)
    if not best or not (steps := best.choose(dict(result.history[best.metric]))):
        return last
    return {key: dict(result.history[key]).get(steps[0], value) for key, value in last.items()}


def fill_caches(config: Config) -> None:
    """Downloads and tokenises before the clock starts, or the first trial would pay for all."""
    with contextlib.suppress(JComposerError), warnings.catch_warnings(action="ignore"):  # the run says it better
        set_up_process(config)
        config = resolve(config)
        config = following(config, open_source(config))
        config.train_dataset.source(config.seed, training=True)
        for evaluator in config.val_dataset:
            evaluator.dataset.source(config.seed, training=False)


def _stop_with_the_parent(saves: bool) -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM if saves else signal.SIGKILL)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
