"""Kills `jcomposer train` at seeded moments, and runs the same command again. `test_kills.py` starts this.

Each command is a fork of this process, which has imported everything and started nothing.
"""

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import grain  # noqa: F401
import orbax.checkpoint  # noqa: F401
import s3fs  # noqa: F401

import jcomposer.trainer  # noqa: F401
from jcomposer.checkpoint import CheckpointDirectory, writer
from jcomposer.cli import main
from jcomposer.core.step.step import Step
from jcomposer.storage import Location

JOB = {
    "model": {"mlp": {"hidden": [16]}},
    "train_dataset": {"digits": {"limit": 40}},
    "batch_size": 8,
    "microbatches": 2,
    "max_duration": "12ba",
    "log_interval": "1ba",
    "save_interval": "4ba",
    "save_filename": "ba{batch}.tar",
    "keep_last": 1,
    "optimizer": {"sgd": {"lr": 0.1, "momentum": 0.9}},
    "methods": [{"ema": {"half_life": "1ba"}}],
    "loggers": [],
}

# Each place, with how often a run passes it at least, and about how many seconds it stays there on a disk and in S3.
PLACES = {
    "upload": (Location, "upload", 20, (0, 0.02)),
    "save": (writer.Writer, "_write_part", 3, (0.06, 0.2)),
    "clean-up": (CheckpointDirectory, "delete", 2, (0.002, 0.15)),
    "step": (Step, "__call__", 12, (0.001, 0.001)),
    "commit": (CheckpointDirectory, "commit", 3, (0.003, 0.01)),
    "packing": (writer.Writer, "_pack", 3, (0.005, 0.15)),
}


def kill_in(place, rng, is_remote):
    owner, name, passes, seconds = PLACES[place]
    original, calls, delay = (
        getattr(owner, name),
        iter(range(rng.randrange(passes), -99, -1)),
        rng.random() * seconds[is_remote],
    )

    def doomed(*args, **options):
        if next(calls) == 0:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            original(*args, **options)
            time.sleep(60)
        return original(*args, **options)

    setattr(owner, name, doomed)


def run(args, prepare=lambda: None):
    if (pid := os.fork()) == 0:
        prepare()
        try:
            main(["train", "job.yaml", *args])
        except SystemExit as exit:
            os._exit(exit.code or 0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    count, bucket = int(sys.argv[1]), sys.argv[2]
    Path("job.yaml").write_text(json.dumps(JOB))
    assert run(["run_name=unbroken"]) == 0
    for seed in range(count):
        rng, place = random.Random(seed), list(PLACES)[seed % len(PLACES)]
        is_remote = place == "upload" or seed // len(PLACES) % 2 == 1
        args = [f"run_name=killed{seed}", *[f"save_folder={bucket}/{seed}"] * is_remote]
        assert run(args, lambda: kill_in(place, rng, is_remote)) == -signal.SIGKILL, (seed, place)  # noqa: B023
        assert run(args) == 0, (seed, place)
