"""A run that logs one of everything under awkward names. As a script, it takes the config's changes as JSON."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import jcomposer
from tests.support import points, python, tiny

NAME = "../<b>a/b\x1b[2J"
KEY = "../<i>x//y\x1b[31m\n"
IMAGES = np.random.default_rng(0).integers(256, size=(2, 6, 5, 3), dtype=np.uint8)
MASK = np.arange(60).reshape(2, 6, 5) % 3
ROWS = [["<script>", 1], ["two\nlines", 2.5]]


class Ends(jcomposer.Callback):
    """Ends the run as the environment says, which keeps the config the same."""

    def batch_end(self, run):
        if run.step == int(os.environ.get("KILL_AT", -1)):
            time.sleep(float(os.environ.get("KILL_AFTER", 0)))
            os.kill(os.getpid(), signal.SIGKILL)
        if run.step == int(os.environ.get("PAUSE_AT", -1)):
            run.pause()
        if run.step == int(os.environ.get("FAIL_AT", -1)):
            raise ZeroDivisionError


class Everything(Ends):
    def batch_end(self, run):
        if run.step in (3, 7):
            run.log({KEY: run.step})
            run.log_table("a/table", ["text", "number"], ROWS)
            run.log_images("Images/Train", IMAGES, masks={"truth": MASK})
            Path("note.txt").write_text(f"step {run.step}")
            run.log_file("note.txt", "notes/note.txt")
            Path("note.txt").write_text("changed since")
        super().batch_end(run)


def config(**changes):
    settings = {"val_dataset": points(8), "run_name": NAME, "run_dir": "run", "save_interval": "5ba", "keep_last": 1}
    return tiny(**settings, callbacks=["tests.loggers.support:Everything"]) | changes


def record(key, folder="run"):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row[key]) for row in rows if key in row]


def in_a_process(variables=None, **changes):
    """Its status and all that it printed. Clients change their process, and may hang its exit."""
    variables = {"PYTHONPATH": str(Path(__file__).parents[2])} | (variables or {})
    process = python("-m", __name__, json.dumps(changes), variables=variables)
    try:
        output = "".join(process.communicate(timeout=150))
    finally:
        process.kill()
    return process.returncode, output


def stay_on_loopback():
    def check(event, args):
        host = args[1][0] if event == "socket.connect" and isinstance(args[1], tuple) else None
        host = args[0] if event in ("socket.getaddrinfo", "socket.gethostbyname") else host
        if host not in (None, "127.0.0.1", "localhost"):
            os.write(2, f"It wanted to reach {host}".encode())
            os._exit(9)

    sys.addaudithook(check)


if __name__ == "__main__":
    stay_on_loopback()
    jcomposer.train(config(**json.loads(sys.argv[1])))
