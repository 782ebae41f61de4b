"""Run folders written by hand, and pages read back."""

import base64
import json
import re
from pathlib import Path

import numpy as np

HOSTILE = "</script><img src=x onerror=alert(1)><b>a/../b</b> &lt; %{x} $y$ <!--\x1b[2J"
SHOWN = HOSTILE.replace("\x1b", r"\x1b")


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_run(folder, steps=10, *, config=None, extra=lambda step: {}, files=None):
    """A step takes 8 samples and 2 seconds of training, and 3 seconds on the wall. `files` adds or replaces some."""
    numbers = range(1, steps + 1)
    content = {
        "config.yaml": "# The resolved config of this run, written by jcomposer.\n" + json.dumps(config or {}),
        "metrics.jsonl": lines(
            {"step": n, "loss/train/total": 1 / n, "time/sample": 8 * n} | extra(n) for n in numbers
        ),
        "logs/timing.jsonl": lines({"step": n, "seconds": 2 * n, "time": 1e9 + 3 * n} for n in numbers),
    }
    for name, each in (content | (files or {})).items():
        if each is not None:
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            each = json.dumps(each) if isinstance(each, dict | list) else each
            path.write_bytes(each.encode() if isinstance(each, str) else each)
    return Path(folder)


def mistakes(name="cat", **example):
    worst = [{"place": f"data/{n}.csv", "label": name, "predicted": "dog", "confidence": 0.9} | example for n in "ab"]
    counts = {"step": 10, "rows": 1300, "wrong": 52, "classes": 30, "matrix": [[1200, 40, 2], [10, 48, 0]]}
    return {"logs/mistakes.json": {"eval": counts | {"names": [name, "dog"], "worst": worst}}}


def unpack(packed):
    return np.frombuffer(base64.b64decode(packed[1]), packed[0].lower())


def without_scripts(page):
    return re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)
