"""`make test-kills` runs the whole sweep."""

import os
from pathlib import Path

import pytest

from jcomposer.checkpoint import open_checkpoint
from tests.stores import s3_bucket  # noqa: F401
from tests.support import assert_same_bits, python

pytestmark = pytest.mark.long


def whole(run):
    checkpoint = open_checkpoint(run)
    arrays = checkpoint.read({name: checkpoint.shape_of(name) for name in checkpoint.manifest.arrays})
    return (
        arrays,
        checkpoint.history(),
        sorted(checkpoint.folder.parent.names()),
        Path(run, "metrics.jsonl").read_bytes(),
    )


def test_killed_at_any_moment_the_same_command_ends_with_the_same_bits(s3_bucket):  # noqa: F811
    count = int(os.environ.get("JCOMPOSER_KILLS", "4"))
    process = python(Path(__file__).with_name("kills.py"), count, s3_bucket)
    _, errors = process.communicate(timeout=200 + 30 * count)
    assert process.returncode == 0, errors[-3000:]
    assert "Warning" not in errors  # no checkpoint was ever visible and damaged
    unbroken = whole("runs/unbroken")
    for seed in range(count):
        assert_same_bits(whole(f"runs/killed{seed}"), unbroken)
