"""Whether ten times the data, or ten times the steps, changes the time of a step or the memory of a run.

    python benchmarks/growth.py [data] [steps]

A very small GPT-2 trains on made-up text, logging every step, so that whatever else grows has the most to show.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from turns import ratio

MEGABYTES, STEPS, ROUNDS = 20, 2000, 5
GROWN = {"data": (10, 1), "steps": (1, 10)}
CASES = {"usual": (1, 1)} | {f"ten times the {what}": GROWN[what] for what in sys.argv[1:] or GROWN}
MODEL = "{gpt2: {n_layer: 1, n_head: 1, n_embd: 16, n_positions: 32}}"


def write_text(file, megabytes):
    rng = np.random.default_rng(0)
    with file.open("wb") as text:
        for _ in range(megabytes):
            text.write(rng.choice(np.frombuffer(b"abcdefghij \n", np.uint8), 10**6).tobytes())


def run(folder, data, steps):
    """Milliseconds a step, and the peak memory in GB: its own, and with the pages of the files that it maps."""
    settings = [f"model={MODEL}", "train_dataset.seq_len=32", "val_dataset=null", "batch_size=4", "log_interval=1ba"]
    settings += [f"max_duration={steps * STEPS}ba", f"run_dir={folder / 'run'}", "loggers=[]", "--restart"]
    command = [sys.executable, "-m", "jcomposer", "train", "gpt2_tiny", "--datadir", folder / f"{data}.txt", *settings]
    with (folder / "output.txt").open("w") as output:
        env = os.environ | {"XDG_CACHE_HOME": str(folder)}
        process, peaks = psutil.Popen(command, env=env, stdout=output, stderr=output), np.zeros(2)
        while process.poll() is None:
            memory = process.memory_info()
            peaks = np.maximum(peaks, [memory.rss - memory.shared, memory.rss])
            time.sleep(0.1)
    if process.returncode:
        sys.exit((folder / "output.txt").read_text())
    spent = json.loads((folder / "run/logs/time.json").read_text())
    return 1000 * (spent["steps"] + spent["waiting for data"]) / (steps * STEPS), *peaks / 1e9


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for data in (1, 10):
            write_text(folder / f"{data}.txt", data * MEGABYTES)
            run(folder, data, 1)  # tokenises and compiles
        rounds = np.array([[run(folder, *case) for case in CASES.values()] for _ in range(ROUNDS)])
    print("| Case |", *(f"{x} | Over the usual |" for x in ("ms a step", "Peak GB", "With mapped files")))
    print("|---" * 7 + "|")
    for index, case in enumerate(CASES):
        cells = (f"{np.median(own[index]):.2f} | {ratio(own[index], own[0])}" for own in rounds.T)
        print(f"| {case} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
