"""What a save and a restore cost, beside Composer's, for an MLP whose state under Adam is just over 1 GB.

    python benchmarks/checkpoints.py --composer-python PATH/TO/VENV/bin/python

The sides take turns. Each trains and saves in one process, and resumes in another. Linux only.
"""

import argparse
import functools
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

WIDTHS = [784, *[4096] * 6, 10]
SAVE_EVERY, STEPS = 3, 7
SECONDS_FOR_A_SAVE = 6  # training pauses for these, so that the peak is the background save's own


class Watch:
    """The events that both trainers fire around a save and a load."""

    def __init__(self):
        self.figures, self.saves, self.began, self.steps, self.peak = {}, [], None, 0, 0

    def before_load(self, *_):
        self.began = time.perf_counter()

    def after_load(self, *_):
        self.figures = {"restore": time.perf_counter() - self.began, "restore_peak": memory("VmHWM")}
        self.began = None

    def batch_end(self, run, *_):
        self.steps += 1
        if hasattr(run, "train_step"):
            run.state.step.block_until_ready()
        if self.steps % SAVE_EVERY == 0:
            time.sleep(0.5)  # the step's temporary buffers are freed after its result is ready
            self.peak, self.before = max(self.peak, memory("VmHWM")), memory("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
            self.began = time.perf_counter()

    def batch_start(self, *_):
        if self.began:
            stall, self.began = time.perf_counter() - self.began, None
            time.sleep(SECONDS_FOR_A_SAVE)
            self.saves.append((stall, memory("VmHWM") - self.before))


def memory(field):
    """In GB."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def data():
    rng = np.random.default_rng(0)
    return rng.standard_normal((800, WIDTHS[0]), np.float32), rng.integers(WIDTHS[-1], size=800)


def jcomposer_trainer(folder, **settings):
    import jcomposer

    watch = type("Watch", (Watch, jcomposer.Callback), {})()
    config = {"model": {"mlp": {"hidden": WIDTHS[1:-1]}}, "train_dataset": data(), "batch_size": 8, "optimizer": "adam"}
    config |= {"max_duration": f"{STEPS}ba", "save_interval": f"{SAVE_EVERY}ba", "run_dir": folder, "loggers": []}
    return watch, jcomposer.Trainer(config, callbacks=[watch], **settings)


def composer_trainer(folder):
    import composer
    import torch

    watch = type("Watch", (Watch, composer.Callback), {})()
    layers = [layer for pair in itertools.pairwise(WIDTHS) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    model = composer.models.ComposerClassifier(torch.nn.Sequential(*layers[:-1]), WIDTHS[-1])
    return watch, composer.Trainer(
        model=model,
        train_dataloader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, data())), 8),
        optimizers=torch.optim.Adam(model.parameters()),
        max_duration=f"{STEPS}ba",
        save_interval=f"{SAVE_EVERY}ba",
        save_folder=folder,
        save_num_checkpoints_to_keep=2,
        run_name="run",
        autoresume=True,
        callbacks=[watch],
        progress_bar=False,
    )


# Untuned, as on a GPU's host, the allocator cannot hide a save in memory that it has kept.
SIDES = {
    "jcomposer": jcomposer_trainer,
    "untuned": functools.partial(jcomposer_trainer, tune_allocator=False),
    "composer": composer_trainer,
}


def side(name, mode, folder):
    warnings.simplefilter("ignore")
    watch, trainer = SIDES[name](folder)
    if mode == "save":
        trainer.fit()
        stalls, extras = zip(*watch.saves, strict=True)
        watch.figures = {"stall": statistics.mean(stalls), "extra": max(extras), "peak": watch.peak}
    print(json.dumps(watch.figures))


def measure(python, name):
    with tempfile.TemporaryDirectory() as folder:
        commands = ([python, __file__, "--side", name, mode, folder] for mode in ("save", "restore"))
        saved, restored = (json.loads(subprocess.check_output(each).splitlines()[-1]) for each in commands)
    return saved | restored


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--composer-python", help="the Python of an environment that has mosaicml")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return side(*args.side)
    pythons = dict.fromkeys(SIDES, sys.executable) | {"composer": args.composer_python}
    rounds = [{name: measure(python, name) for name, python in pythons.items()} for _ in range(args.rounds)]
    titles = {
        "stall": "Stall a save, s",
        "restore": "Restore, s",
        "peak": "Peak memory of the run, GB",
        "extra": "Memory that a save adds, GB",
        "restore_peak": "Peak memory in a restore, GB",
    }
    print("| | jcomposer | With `tune_allocator: false` | Composer | Ratios to Composer |\n|---|---|---|---|---|")
    for key, title in titles.items():
        medians = [f"{statistics.median(each[name][key] for each in rounds):.2f}" for name in SIDES]
        ours = ("jcomposer", "untuned") if key != "extra" else ()
        ratios = [
            f"{statistics.median(each[name][key] / each['composer'][key] for each in rounds):.2f}" for name in ours
        ]
        print("|", " | ".join([title, *medians, ", ".join(ratios)]), "|")
    return None


if __name__ == "__main__":
    main()
