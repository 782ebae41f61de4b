"""A step's time with the usual monitors and two loggers, over the same step with none.

    python benchmarks/monitors.py

Two trainers take turns in one process, in blocks of steps that each end with the queued work done.
"""

import argparse
import contextlib
import statistics
import tempfile
import threading
import time

import jax
import numpy as np
from turns import ratio

import jcomposer

STEPS_A_BLOCK = 100
WATCHED = {
    "callbacks": ["speed_monitor", "lr_monitor", "memory_monitor", "runtime_estimator", "grad_monitor"],
    "loggers": ["tensorboard", {"file": {"capture_stdout": False, "capture_stderr": False}}],
}


class Side(jcomposer.Callback):
    def __init__(self):
        self.turn, self.done, self.times = threading.Semaphore(0), threading.Semaphore(0), []

    def batch_start(self, run):
        if run.step % STEPS_A_BLOCK == 0:
            self.turn.acquire()
            self.began = time.perf_counter()

    def batch_checkpoint(self, run):
        if run.step % STEPS_A_BLOCK == 0:
            jax.block_until_ready(run.state)
            self.times.append((time.perf_counter() - self.began) / STEPS_A_BLOCK)
            self.done.release()


def start(folder, blocks, callbacks=(), loggers=()):
    side, rng = Side(), np.random.default_rng(0)
    trainer = jcomposer.Trainer(
        model={"mlp": {"hidden": [512] * 4}},
        train_dataset=(rng.standard_normal((4096, 512), np.float32), rng.integers(10, size=4096)),
        optimizer={"adamw": {"lr": 1e-4}},
        batch_size=512,
        max_duration=f"{blocks * STEPS_A_BLOCK}ba",
        callbacks=[*callbacks, side],
        loggers=list(loggers),
        run_dir=folder,
        save_interval=None,
    )

    def fit():
        with jax.transfer_guard("disallow"):
            trainer.fit()

    side.thread = threading.Thread(target=fit)
    side.thread.start()
    return side


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=20)
    blocks = parser.parse_args().rounds + 1  # the first compiles
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        plain, watched = sides = start(f"{folder}/plain", blocks), start(f"{folder}/watched", blocks, **WATCHED)
        for index in range(blocks):
            for side in sides[:: 1 if index % 2 else -1]:
                side.turn.release()
                while not side.done.acquire(timeout=5):
                    assert side.thread.is_alive()
        for side in sides:
            side.thread.join()
    print(f"A step of {1000 * statistics.median(plain.times[1:]):.1f} ms takes", end=" ")
    print(f"{ratio(watched.times[1:], plain.times[1:], digits=3)} times as long.")


if __name__ == "__main__":
    main()
