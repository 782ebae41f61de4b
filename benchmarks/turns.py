"""Sides that take turns. Each is a process, which runs a block of work whenever it reads a line, and prints its time.

A ratio is formed within each round, so that a drift in the machine's speed falls on all sides alike.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
# What jcomposer's `tune_allocator` sets, for its peers.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_ARENA_MAX": "1"}


def start(python, script, *args, env=None):
    command = [python, str(HERE / script), *args]
    env = os.environ | (env or {})
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)


def block(side, mode):
    """Lets one side run a block of steps, and returns its seconds a step."""
    side.stdin.write(f"{mode}\n")
    side.stdin.flush()
    reply = side.stdout.readline()
    if not reply:
        raise ChildProcessError(f"{side.args} failed.")
    return float(reply)


def ratio(slower, faster, digits=2):
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


class Turns:
    """A side calls `after_step` after every step. That reports each block's time, and waits for the next turn."""

    def __init__(self, workload):
        self.block, self.steps = workload.steps_per_block, 0
        self._wait()

    def after_step(self, finish=lambda: None):
        self.steps += 1
        if self.steps % self.block == 0:
            finish()
            print((time.perf_counter() - self.began) / self.block, flush=True)
            self._wait()

    def _wait(self):
        self.mode = sys.stdin.readline().strip()
        if not self.mode:
            sys.exit()
        self.began = time.perf_counter()
