"""Runs that earlier releases wrote. Never write those in `formats/` again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jcomposer
from jcomposer.checkpoint import FORMAT_VERSION, open_checkpoint
from tests.checkpoint.stored_runs import RUNS
from tests.support import ONE_DEVICE, assert_close

FORMATS = Path(__file__).parent / "formats"


def test_every_format_has_a_run():
    assert {int(name.partition("-")[0]) for name in RUNS} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_loads_and_goes_on_as_it_did(name):
    (x, from_python), expected = RUNS[name], json.loads((FORMATS / name / "expected.json").read_text())
    shutil.copytree(FORMATS / name, "old")
    if Path("old/base").exists():  # the adapter names it as /proc/self/cwd/base
        if not Path("/proc/self").exists():
            pytest.skip("needs Linux")
        Path("old/base").rename("base")
    open_checkpoint("old").verify()
    assert_close(jcomposer.load_model("old", allow_imports=True)(x)[0], np.array(expected["logits"]))
    result = jcomposer.train("old", parallelism=ONE_DEVICE, **from_python)
    assert_close(np.array(result.history["loss/train/total"]), np.array(expected["losses"]), 1e-4)
