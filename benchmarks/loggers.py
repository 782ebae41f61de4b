"""What each logger costs for one logged step of 12 values, in CPU time of this process.

    python benchmarks/loggers.py [NAME...]

Time in a logger's thread holds the GIL, so all of it may count against a step. MLflow needs MLFLOW_TRACKING_URI; the
other trackers work offline.
"""

import contextlib
import random
import sys
import tempfile
import time
import types
from pathlib import Path

from jcomposer.core.timeline.clock import Clock
from jcomposer.loggers import LOGGERS, RunInfo
from jcomposer.loggers.dispatcher import Dispatcher

STEPS, SECONDS_A_STEP = 1000, 0.02
OPTIONS = {
    "file": {"capture_stdout": False},
    "status": {},
    "tensorboard": {},
    "wandb": {
        "init_kwargs": {"mode": "offline", "settings": {"x_disable_stats": True, "x_disable_machine_info": True}}
    },
    "mlflow": {"log_system_metrics": False, "flush_interval": 2},
    "neptune": {"mode": "offline"},
    "comet": {"exp_kwargs": {"online": False}},
}


def measure(name):
    """Microseconds on the training thread, and on all others."""
    logger, step, folder = LOGGERS.build({name: OPTIONS[name]}), 0, Path.cwd()
    logger.init(types.SimpleNamespace(name="run", folder=folder))
    has_begun, begin = [], logger.begin
    logger.begin = lambda run: has_begun.append(begin(run))
    dispatcher = Dispatcher([logger], folder, lambda: Clock(batch=step))

    def describe(complain):
        return RunInfo(f"{random.getrandbits(48):012x}", "run", folder, 0, None, {}, 0, lambda text: None, complain)

    with dispatcher.working(describe, {}, lambda: "finished", print):
        dispatcher.begin()
        for _ in range(600):
            time.sleep(0 if has_begun else 0.1)
        assert has_begun, f"{name} did not connect"
        own, others = 0.0, time.thread_time() - time.process_time()
        for step in range(1, STEPS + 1):
            metrics = {f"loss/train/part{index}": random.random() for index in range(12)}
            own -= time.thread_time()
            dispatcher.send("log_metrics", metrics, step)
            own += time.thread_time()
            time.sleep(SECONDS_A_STEP)
        time.sleep(logger.flush_seconds + 1)
        others += time.process_time() - time.thread_time()
    return 1e6 * own / STEPS, 1e6 * others / STEPS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in sys.argv[1:] or OPTIONS:
            print("{:12} {:6.0f} µs on the training thread, {:6.0f} µs on others".format(name, *measure(name)))
