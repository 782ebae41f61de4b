import functools
import json
import os
import pty
import re
import sys
from pathlib import Path

import pytest

from tests import support
from tests.support import finish, python

QUICK = ["max_duration=4ba", "parallelism.fsdp=1"]


@pytest.fixture
def command(capsys):
    return functools.partial(support.command, capsys)


def test_train_then_eval_and_export(command):
    status, out, err = command("train", "digits", "--methods", "mixup", "ema", "run_dir=a b", *QUICK)
    assert status == 0
    assert "Warning: The warm-up takes 22 steps and this run has 4" in err
    assert "mixup" in Path("a b/config.yaml").read_text()
    accuracy = json.loads(command("eval", "a b", "--json")[1])["metrics/eval/accuracy"]
    assert re.search(rf"metrics/eval/accuracy +{accuracy:.4f}", out)
    assert (
        json.loads(command("eval", "a b", "val_dataset.0.dataset.split=train", "--json")[1])["metrics/eval/accuracy"]
        != accuracy
    )
    assert json.loads(command("eval", "a b", "val_dataset.limit=1", "--json")[1])["metrics/eval/accuracy"] in (0, 1)
    assert command("eval", "a b", "optimizer.lr=1")[0] == 2
    assert command("export", "a b", "out/model.safetensors")[0] == 0
    assert os.listdir("out") == ["model.safetensors"]  # noqa: PTH208
    assert command("export", "a b", "model.h5")[0] == 2


OWN = """
from flax import nnx
class Net(nnx.Module):
    def __init__(self, num_classes: int, width: int = 4, *, rngs):
        self.fc = nnx.Linear(64, num_classes, rngs=rngs)
    def __call__(self, x):
        return self.fc(x.reshape(len(x), -1))
class Broken(Net):
    def __call__(self, x):
        return 1 / 0
"""


@pytest.mark.long
def test_own_code_is_imported_from_a_config_but_not_from_a_checkpoint(command):
    Path("own_nets.py").write_text(OWN)
    assert command("train", "digits", "model=own_nets:Net", "run_dir=run", *QUICK)[0] == 0
    del sys.modules["own_nets"]
    status, _, err = command("eval", "run")
    assert (status, "--allow-imports" in err) == (2, True)
    assert command("export", "run", "model.pt")[0] == 0
    assert "own_nets" not in sys.modules
    assert command("eval", "run", "--allow-imports")[0] == 0
    with pytest.raises(ZeroDivisionError):
        command("train", "digits", "model=own_nets:Broken")


@pytest.mark.parametrize(
    "args",
    [
        ("train", "digitz"),
        ("train", "digits", "seed"),
        ("train", "digits", "--methods", "mixpu"),
        ("train", "digits", "--datadir", "x"),
        ("train", "mnist", "--datadir", "x", "train_dataset.download=false"),
        ("eval", "nowhere"),
        ("export", ".", "out.pt"),
        ("list", "modles"),
    ],
)
def test_bad_input_exits_2_with_a_short_message(command, args):
    status, _, err = command(*args)
    assert status == 2
    assert err.startswith("Error: ")
    assert len(err) < 400


def test_a_script_from_windows_and_a_narrow_encoding_change_nothing():
    words = ["-m", "jcomposer", "config", "digits", "run_name=café\r"]
    assert "run_name: caf\\xe9\n" in finish(python(*words, variables={"PYTHONIOENCODING": "ascii"}))


def test_list(command):
    assert json.loads(command("list", "methods", "--json")[1])["mixup"]["defaults"]["alpha"] == 0.2
    assert all(name in command("list")[1] for name in ("resnet20_cifar10", "decoupled_adamw", "recipes: bert_base"))


def test_help_loads_no_jax():
    process = python("-X", "importtime", "-m", "jcomposer", "--help")
    out, err = process.communicate()
    assert "export" in out
    assert not re.search(r"\| +jax$", err, re.MULTILINE)


@pytest.mark.long
def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, terminal = pty.openpty()
    finish(python("-m", "jcomposer", "train", "digits", "max_duration=2ep", stderr=terminal))
    shown = os.read(reader, 1 << 16).decode()
    assert "━" in shown
    assert re.search(r"step 44/44  loss [\d.]+  [\d,]+ samples/s  0:00:00 left", shown)


@pytest.mark.parametrize(
    ("args", "answer"),
    [
        (["--help"], "Usage"),
        (["train", "digts"], "digits"),
        (["train", "digits", "batch_siz=3"], "batch_size"),
        (["inspect", Path(__file__).parents[1] / "checkpoint/formats/1"], "intact"),
    ],
)
def test_quick_answers_do_not_wait_for_jax(args, answer):
    out, err = python("-X", "importtime", "-m", "jcomposer", *args).communicate()
    imported = re.findall(r"^import time:.*\| +(\S+)$", err, re.MULTILINE)
    assert answer in out + re.sub("import time:.*", "", err)
    assert "typer" in imported
    assert "jax" not in imported
