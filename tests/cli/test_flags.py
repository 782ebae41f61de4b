"""Composer's command line, and `jcomposer config`."""

import json
from pathlib import Path

import jsonschema
import pytest

from jcomposer.config import recipes
from jcomposer.config.text import parse_yaml
from tests.support import command as run

OLD = """\
model: mnist_classifier
train_dataset: {mnist: {is_train: true, datadir: /nowhere}}
val_dataset: {mnist: {is_train: false, datadir: /nowhere}}
optimizer: {sgd: {lr: 0.5, momentum: 0.9}}
schedulers: [{cosine_decay: {T_max: 2ep}}]
algorithms: [{blurpool: {blur_first: false}}, mixup]
max_epochs: 2
total_batch_size: 8
device: {gpu: {}}
"""


@pytest.fixture
def command(capsys):
    Path("old.yaml").write_text(OLD)
    return lambda line: run(capsys, *line.split())


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        ("--optimizer.sgd.lr 0.1", "optimizer", '"lr": 0.1, "momentum": 0.9'),
        ("--lr=1e-2", "optimizer", '"lr": 0.01,'),
        ("--sgd.nesterov", "optimizer", '"nesterov": true'),
        ("--betas 0.8 0.9 --optimizer adam", "optimizer", '{"adam": {"lr": 0.001, "betas": [0.8, 0.9]'),
        ("--algorithms layer_freezing blurpool seed=1", "methods", '"blur_first": false, "min_channels": 16}}]'),
        ("--algorithms sam --algorithms.sam.rho 0.5", "methods", '[{"sam": {"rho": 0.5'),
        ("--algorithms --seed 1", "methods", "[]"),
        ("--callbacks lr_monitor nan_monitor", "callbacks", '[{"lr_monitor": {}}, {"nan_monitor": {}}]'),
        ("--algorithms cutout --n_holes 2 --num_workers 0 --n_gpus 1", "methods", '"num_holes": 2'),
        ("--save_folder saved", "keep_last", "null"),
        ("--max_epochs 7", "max_duration", '"7ep"'),
        ("--max-epochs 7 max_duration=9ba", "max_duration", '"9ba"'),
        ("--validate_every_n_epochs -1 --validate_every_n_batches 5", "eval_interval", '["5ba"]'),
        ("--T_max 1ep", "schedulers", '{"T_max": "1ep"}'),
        ("--device cpu", "device", '"cpu"'),
        ("--device.cpu.n_cpus 2 --dataloader.num_workers 0", "device", '"cpu"'),
        ("--val_dataset None", "val_dataset", "[]"),
        ("--run_name 007", "run_name", '"007"'),
        ("--datadir /data --val_dataset.mnist.is_train true", "val_dataset", '"split": "train"'),
        ("--datadir /data", "val_dataset", '"datadir": "/data"'),
    ],
)
def test_any_key_is_a_flag(command, flags, key, expected):
    status, out, _ = command(f"config -f old.yaml {flags} --json")
    assert status == 0
    assert expected in json.dumps(json.loads(out)[key])


def test_the_printed_config_is_native_and_no_data_is_touched(command):
    status, out, err = command("train -d -f old.yaml --log_level INFO")
    assert (status, err) == (0, "Warning: log_level has no effect here: loggers decide what is shown.\n")
    Path("new.yaml").write_text(out)
    assert command("config new.yaml") == (0, out, "")
    assert sorted(path.name for path in Path().iterdir()) == ["new.yaml", "old.yaml"]


@pytest.mark.long
def test_an_old_command_trains(command, shared_data):
    small = "--train_subset_num_batches 2 --eval_subset_num_batches 1 --device cpu parallelism.fsdp=1"
    status, out, _ = command(
        f"train -f old.yaml --algorithms cutout layer_freezing --datadir {shared_data}/mnist {small}"
    )
    assert (status, "metrics/eval/accuracy" in out) == (0, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train -f old.yaml --momentun 1", "--momentun: is neither a flag nor a key. Did you mean 'momentum'?"),
        ("train -f old.yaml --limit 1", "may mean train_dataset.mnist.limit or val_dataset.mnist.limit."),
        ("train -f old.yaml --restrat", "Did you mean 'restart'?"),
        ("train -f old.yaml --dry-run", "use jcomposer plan"),
        ("train -f old.yaml --lr", "optimizer.sgd.lr: expected a number, not True."),
        ("train -f old.yaml --seed 1 2", "seed: expected a valid integer"),
        ("train -f old.yaml -f old.yaml", "Give one file."),
        ("train -f", "Missing argument"),
        ("config", "Give either a config or --schema."),
        ("config digits --datadir x", "reads no folder"),
    ],
)
def test_bad_flags_exit_2(command, line, message):
    status, _, err = command(line)
    assert (status, message in err) == (2, True), err


def test_the_schema_takes_every_recipe_and_marks_mistakes(command):
    schema = json.loads(command("config --schema")[1])
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for path in recipes().values():
        validator.validate(parse_yaml(path.read_text(), path.name)[0])
    validator.validate(json.loads(command("config old.yaml --json")[1]))
    validator.validate({"model": {"my.nets:Net": {"depth": 2}}, "algorithms": {"mixup": None, "sam": {"rho": 1}}})
    mistakes = [{"batchsize": 8}, {"precision": "bf17"}, {"methods": ["mixpu"]}, {"optimizer": {"sgd": {"lr": "x"}}}]
    assert not any(map(validator.is_valid, mistakes))
