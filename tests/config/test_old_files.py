"""YAML files as Composer 0.2 to 0.8 wrote them."""

import copy
import functools
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.config import load, with_listed, with_overrides
from jcomposer.config.resolve import resolve
from jcomposer.config.text import dump_yaml, parse_yaml
from jcomposer.core.timeline.timeline import BatchPlan, Timeline
from jcomposer.optim.scheduling import plan_schedule
from tests.reference import load_json

pytestmark = pytest.mark.filterwarnings("ignore::jcomposer.JComposerWarning")

EARLY = """\
train_dataset:
  mnist: {is_train: true, datadir: /datasets/mnist, download: false, shuffle: true, drop_last: true}
val_dataset:
  mnist: {is_train: false, datadir: /datasets/mnist, download: false, shuffle: false, drop_last: false}
optimizer:
  sgd: {lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}
schedulers:
  - warmup: {warmup_iters: 2ep, warmup_method: linear, warmup_factor: 0, verbose: false, interval: step}
  - cosine_decay: {T_max: 6ep, eta_min: 0, interval: step}
model:
  mnist_classifier: {initializers: [kaiming_normal, bn_uniform], num_classes: 10}
loggers:
  - tqdm: {}
max_epochs: 8
total_batch_size: 8
eval_batch_size: 100
seed: 42
device:
  cpu: {n_cpus: 1}
dataloader: {pin_memory: true, timeout: 0, prefetch_factor: 2, persistent_workers: true, num_workers: 1}
validate_every_n_epochs: 4
grad_accum: 2
grad_clip_norm: 5.0
precision: fp32
"""
LATE = """\
datadir: /datasets/cifar
train_dataset:
  cifar10: {is_train: true, download: false, use_synthetic: false, datadir: null}
evaluators:
  - label: held_out
    eval_dataset: {cifar10: {is_train: false, download: false}}
    metric_names: [MulticlassAccuracy]
model:
  resnet9_cifar10: {initializers: kaiming_normal, num_classes: 10}
optimizer:
  decoupled_adamw: {lr: 1.0e-3}
schedulers:
  - multistep_with_warmup: {warmup_time: 1ep, milestones: [2ep], gamma: 0.5}
algorithms:
  label_smoothing: {alpha: 0.2}
  cutout: {n_holes: 1, length: 8}
callbacks: [lr_monitor]
loggers:
  - file: {log_level: BATCH, log_interval: 2}
  - file+copy: {filename: "{run_dir}/log.txt", flush_interval: 5}
max_duration: 3ep
train_batch_size: 8
eval_batch_size: 8
train_subset_num_batches: 2
eval_subset_num_batches: 1
device: gpu
precision: amp
seed: None
load_path: null
load_strict_model_weights: false
save_folder: saved
save_interval: 1ep
"""
RECIPE = """\
model:
  resnet:
    model_name: resnet50
    loss_name: binary_cross_entropy_with_logits
    initializers: [KAIMING_NORMAL, BN_UNIFORM, LINEAR_LOG_CONSTANT_BIAS]
train_dataset: {imagenet: {is_train: true, use_ffcv: true, ffcv_dir: /fast, ffcv_dest: a.ffcv, datadir: /a}}
optimizers: {decoupled_sgdw: {lr: 2.048, momentum: 0.875, weight_decay: 5.0e-4}}
schedulers: {cosine_decay_with_warmup: {t_warmup: 8ep}}
algorithms:
  blurpool: {}
  ema: {half_life: 100ba, update_interval: 20ba, train_with_ema_weights: false}
  fused_layernorm: {}
  label_smoothing: {smoothing: 0.08}
  progressive_resizing: {delay_fraction: 0.4}
loggers: {progress_bar: {console_log_level: EPOCH}}
deepspeed_config: {zero_optimization: {stage: 0}}
train_batch_size: 2048
max_duration: 90ep
grad_accum: auto
grad_clip_norm: -1.0
"""
TEXT = {"lm": {"split": "train", "datadir": ["/a"], "tokenizer_name": "gpt2", "num_tokens": 2048, "shuffle": False}}
IMAGES = {"imagenet": {"is_train": True, "datadir": "/a", "resize_size": -1, "crop_size": 224}}
GLUE = {"glue": {"task": "rte", "split": "train", "tokenizer_name": "bert-base-uncased", "num_workers": 4}}
BERT = {"tokenizer_name": "bert-base-uncased", "pretrained_model_name": "bert-base-uncased"}
GPT2 = {"n_layer": 5, "n_embd": 480, "n_head": 10, "n_inner": 1816, "resid_pdrop": 0.2, "summary_type": "cls_index"}


def file(text, name="old.yaml"):
    Path(name).write_text(text)
    return name


def written(text, **changes):
    return resolve(load(parse_yaml(text, "old")[0] | changes)).written


def found_at(path, native):
    return functools.reduce(lambda node, key: node[int(key) if key.isdecimal() else key], path.split("."), native)


def rates(result):
    return [rate for _, rate in result.history["lr"]]


@pytest.mark.parametrize(
    ("model", "dataset", "name", "arguments"),
    [
        *(
            (
                {name: {"initializers": ["kaiming_normal", "bn_uniform"], "num_classes": 7}},
                IMAGES,
                name,
                {"num_classes": 7},
            )
            for name in ("resnet18", "resnet50", "resnet101", "resnet56_cifar10", "resnet20_cifar10", "efficientnetb0")
        ),
        ({"resnet": {"model_name": "resnet34", "pretrained": False, "groups": 2}}, IMAGES, "resnet34", {"groups": 2}),
        ({"unet": {"num_classes": None}}, {"brats": {"datadir": "/a", "download": False}}, "unet", {}),
        ({"gpt2": {"model_config": GPT2, "use_pretrained": False}}, TEXT, "gpt2", {"n_inner": 1816, "dropout": 0.2}),
        ({"gpt2": {"pretrained_model_name": "gpt2", "use_pretrained": True}}, TEXT, "pretrained", {"name": "gpt2"}),
        ({"bert": BERT}, {"lm": TEXT["lm"] | {"use_masked_lm": True}}, "bert", {"vocab_size": 30522}),
        ({"bert_classification": BERT | {"num_labels": 3}}, GLUE, "bert_classification", {"num_labels": 3}),
        ({"bert_classification": BERT | {"use_pretrained": True}}, GLUE, "pretrained", {"num_classes": 2}),
    ],
)
@pytest.mark.parametrize("text", [EARLY, LATE.replace("datadir: /datasets/cifar\n", "")], ids=["0.2", "0.4"])
def test_each_model_resolves_to_a_native_config(text, model, dataset, name, arguments):
    held_out = {"val_dataset": dataset} if text == EARLY else {"evaluators": [{"label": "a", "eval_dataset": dataset}]}
    native = written(text, model=model, train_dataset=dataset, **held_out)
    assert arguments.items() <= native["model"][name].items()
    with warnings.catch_warnings(action="error"):
        assert resolve(load(file(dump_yaml(native)))).written == native


@pytest.mark.parametrize("case", load_json("old_schedulers.json"), ids=lambda case: case["name"])
def test_a_list_of_schedulers_gives_the_rates_of_composer_0_2(case):
    specs = written(EARLY, schedulers=case["schedulers"])["schedulers"]
    batches = BatchPlan(case["size"], case["examples"], case["drop_last"])
    timeline = Timeline(None, batches.batches_per_epoch, batches).lasting(case["epochs"], case["ratio"])
    actual = 0.1 * plan_schedule(specs, timeline)(np.arange(timeline.total_steps))
    np.testing.assert_allclose(actual, case["rates"], atol=2e-7)


@pytest.mark.parametrize(
    ("text", "schedulers", "expected"),
    [
        (EARLY, [], [1 / 3, 1 / 3 + 2 / 15, *[None] * 4, 0.75, 0.75]),  # and not a third for good
        (EARLY, [{"cosine_decay": {"T_max": "1ep", "interval": "step"}}], [1, *[None] * 5, 0, 0]),  # it stays down
        (LATE, [{"exponential": {"gamma": 0.5}}], [1] * 6 + [0.5] * 2),
        (LATE, [{"cosine_decay": {"t_max": "4ba", "min_factor": 0.2}}], [1, None, 0.6, None, 0.2]),
        (
            LATE,
            [
                {"warmup": {"warmup_ratio": 1 / 9 + 1e-9, "warmup_factor": 0}},
                {"linear_decay": {"start_factor": 1, "end_factor": 0, "total_iters": "4ba", "interval": "step"}},
            ],
            [0, 0.5, 1, 0.75, 0.5, 0.25, 0],
        ),
    ],
)
def test_the_other_forms_of_schedulers(text, schedulers, expected):
    specs = written(text, schedulers=schedulers)["schedulers"]
    actual = plan_schedule(specs, Timeline.of(8, 6).lasting("3ep"))(np.arange(len(expected)))
    checked = [step for step, rate in enumerate(expected) if rate is not None]
    np.testing.assert_allclose(np.take(actual, checked), [expected[step] for step in checked], atol=1e-6)


@pytest.mark.long
def test_the_mnist_file_trains_at_the_old_rates(shared_data):
    limits = {"train_dataset.limit": 25, "val_dataset.limit": 100, "parallelism.fsdp": 1}
    result = jcomposer.train(file(EARLY), datadir=shared_data / "mnist", log_interval="1ba", **limits)
    (expected,) = (case["rates"] for case in load_json("old_schedulers.json") if case["name"] == "warm-up then cosine")
    np.testing.assert_allclose(rates(result), expected, atol=2e-7)
    assert [step for step, _ in result.history["metrics/eval/accuracy"]] == [12, 24]
    assert result.history["loss/train/total"][-1][1] < 0.5 * result.history["loss/train/total"][0][1]


@pytest.mark.slow
def test_the_cifar_file_trains_at_the_old_rates(shared_data, capsys):
    with pytest.warns(JComposerWarning, match="device is gpu, but JAX sees none"):
        result = jcomposer.train(
            file(LATE), datadir=shared_data / "cifar10", log_interval="1ba", parallelism={"fsdp": 1}
        )
    np.testing.assert_allclose(rates(result), [0, 5e-4, 1e-3, 1e-3, 5e-4, 5e-4], rtol=1e-6)
    assert [key for key in result.metrics if key.startswith("metrics/")] == ["metrics/held_out/accuracy"]
    assert sorted(path.name for path in Path("saved").glob("[0-9]*")) == ["2", "4", "6"]
    assert "Train lr: 0.0010" in capsys.readouterr().out
    assert "[metric][batch=6]" in (result.run_dir / "log.txt").read_text()


@pytest.mark.long
def test_tokenised_rows_stay_as_they_were_stored():
    import datasets

    rows = datasets.Dataset.from_dict({"input_ids": np.arange(40 * 12).reshape(40, 12) % 50})
    datasets.DatasetDict({"train": rows, "validation": rows.select(range(3))}).save_to_disk("text")
    text = {"datadir": "text", "seed": 5, "drop_last": False}
    sets = {
        "train_dataset": text | {"split": "train", "num_tokens": 240},
        "val_dataset": text | {"split": "validation"},
    }
    model = {"gpt2": {"model_config": {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 50, "n_positions": 16}}}
    changes = {key: {"lm": spec} for key, spec in sets.items()} | {"model": model, "max_epochs": 1, "grad_accum": 1}
    result = jcomposer.train(parse_yaml(EARLY, "old")[0] | changes, schedulers="constant", parallelism={"fsdp": 1})
    assert [result.metrics[f"time/{count}"] for count in ("batch", "sample", "token")] == [3, 20, 240]


def test_a_key_without_meaning_gets_one_line():
    with pytest.warns(JComposerWarning) as caught:
        written(EARLY, ddp={"num_nodes": 2}, log_level="INFO", deepspeed=None)
    keys = sorted(str(warning.message).partition(" has no effect here: ")[0] for warning in caught)
    assert keys == ["dataloader", "ddp", "device.cpu.n_cpus", "log_level"]


@pytest.mark.parametrize(
    ("changes", "path", "expected"),
    [
        ({"validate_every_n_batches": 50}, "eval_interval", ["4ep", "50ba"]),
        ({"validate_every_n_epochs": -1, "validate_every_n_batches": 0}, "eval_interval", []),
        ({"checkpoint_interval_unit": "it", "checkpoint_interval": 7}, "save_interval", ["7ba"]),
        ({"checkpoint_interval": 7, "checkpoint_interval_unit": "ep"}, "keep_last", None),
        ({"save_compression": "gzip"}, "save_filename", "ep{epoch}-ba{batch}.tar.gz"),
        ({"load_object_store": {"provider": "s3", "container": "b"}, "load_path": "a.pt"}, "load_path", "s3://b/a.pt"),
        ({"deterministic_mode": "yes"}, "deterministic", True),
        ({"precision": "AMP"}, "precision", "auto"),
        ({"optimizer": {"decoupled_adamw": None}}, "optimizer.decoupled_adamw.betas", [0.9, 0.999]),
        ({"algorithms": "swa"}, "methods.0.swa.swa_end", "1.0dur"),
        ({"algorithms": [{"curriculum_learning": {"truncate": "true"}}]}, "methods.0.seq_length_warmup.truncate", True),
        ({"prof_active": 2, "profiler_trace_file": "t.json"}, "callbacks.0.profiler.active", 2),
        (
            {"callbacks": {"pytorch_profiler": {"tensorboard_trace_handler_dir": "t"}}},
            "callbacks.0.profiler.folder",
            "t",
        ),
        ({"loggers": {"wandb": {"tags": "a, b", "extra_init_params": {}}}}, "loggers.0.wandb.tags", ["a", "b"]),
        ({"loggers": {"file": {"every_n_epochs": 3, "every_n_batches": 9}}}, "loggers.0.console.log_interval", "3ep"),
        (
            {
                "callbacks": {
                    "run_directory_uploader": {"provider": "google_storage", "container": "b", "use_procs": True}
                }
            },
            "callbacks.0.run_directory_uploader.destination",
            "gs://b/{run_name}",
        ),
        ({"save_folder": "saved", "evaluators": None}, "keep_last", None),
        ({"max_epochs": "10"}, "max_duration", "10ep"),
        ({"loggers": {"file": {"log_level": "batch", "every_n_batches": 3}}}, "log_interval", ["3ba"]),
        (
            {"algorithms": {"label_smoothing": {"alpha": 0.2, "smoothing": 0.3}}},
            "methods.0.label_smoothing.smoothing",
            0.3,
        ),
        (
            {
                "val_dataset": None,
                "evaluators": {"evaluator+1": {"label": "a", "eval_dataset": IMAGES, "metric_names": "b"}},
            },
            "val_dataset.0.metric_names",
            ["b"],
        ),
        ({"train_dataset": TEXT}, "train_dataset.lm.shuffle", None),
        ({"train_dataset": {"mnist": {"use_synthetic": True}}}, "train_dataset.synthetic.shape", [28, 28, 1]),
        (
            {"train_dataset": {"synthetic": {"shape": [3, 8, 9], "device": "cpu", "data_type": "SEPARABLE"}}},
            "train_dataset.synthetic.shape",
            [8, 9, 3],
        ),
        (
            {"train_dataset": {"synthetic": {"data_shape": [5], "total_dataset_size": 70}}},
            "train_dataset.synthetic.num_samples",
            70,
        ),
    ],
)
def test_old_settings_keep_their_meaning(changes, path, expected):
    assert found_at(path, written(EARLY, **changes)) == expected


def test_a_resnet_recipe_of_0_8_is_the_shipped_one():
    theirs, ours = written(RECIPE), resolve(load("resnet50_mild")).written
    for key in ("model", "task", "optimizer", "schedulers", "methods", "microbatches", "microbatch_size"):
        assert theirs[key] == ours[key]
    assert resolve(load(theirs)).written == theirs


@pytest.mark.parametrize(
    ("keys", "release", "delay", "scale"),
    [
        ({}, "0.4", 0, 0.5),
        ({"schedulers": {"cosine_decay_with_warmup": {"t_warmup": "1ep"}}}, "0.5", 0, 0.5),
        ({"model": {"resnet_cifar": {"model_name": "resnet_9"}}}, "0.6", 0, 0.5),
        ({"eval_interval": 1}, "0.7", 0.5, 0.5),
        ({"optimizers": {"adam": {}}}, "0.8", 0.5, 1),
        ({"eval_interval": 1, "schedulers": {"cosine_decay_with_warmup": {"warmup_time": "1ep"}}}, "0.4", 0, 0.5),
    ],
)
def test_a_file_gets_the_defaults_of_the_release_that_its_names_are_from(keys, release, delay, scale):
    config = load({"train_batch_size": 8, "algorithms": ["progressive_resizing", "selective_backprop"]} | keys)
    resizing, selective = resolve(config, ("methods",)).methods
    assert (config.composer_version, resizing.delay_fraction, selective.scale_factor) == (release, delay, scale)


def test_exponential_falls_smoothly_after_0_4():
    specs = written(RECIPE, schedulers={"exponential": {"gamma": 0.25}})["schedulers"]
    assert plan_schedule(specs, Timeline.of(8, 6).lasting("3ep"))(3) == pytest.approx(0.5)


S3 = {"s3": {"bucket": "b", "prefix": "runs/", "region_name": "eu-west-1"}}
CYCLE = {"prof_schedule": {"cyclic": {"active": 7}}}


@pytest.mark.parametrize(
    ("changes", "path", "expected"),
    [
        ({"model": {"resnet_cifar": {"model_name": "resnet_20"}}}, "model.resnet20_cifar10.initializers", []),
        ({"algorithms": {"agc": {}}}, "methods.0.gradient_clipping.clipping_threshold", 0.01),
        ({"algorithms": {"agc": {}}}, "methods.0.gradient_clipping.clipping_type", "adaptive"),
        ({"algorithms": "ema", "composer_version": 0.6}, "methods.0.ema.half_life", "100ba"),
        ({"algorithms": "swa"}, "methods.0.swa.swa_end", "0.97dur"),
        ({"algorithms": "gated_linear_units"}, "methods.0.gated_linear_units.width_scale", 1),
        ({"deepspeed_config": {"gradient_clipping": 2}}, "methods.4.gradient_clipping.clipping_threshold", 2),
        ({"schedulers": {"poly_decay_with_warmup": {"t_warmup": "1ep"}}}, "schedulers.0.polynomial.power", 2),
        ({"loggers": {"progress_bar": {"progress_bar": False}}}, "loggers.0.console.stream", "stderr"),
        ({"loggers": {"progress_bar": {"progress_bar": False, "log_to_console": False}}}, "loggers", []),
        ({"loggers": {"file": {"artifact_name": "log"}}}, "loggers.0.file.remote_file_name", "log"),
        ({"load_object_store": S3, "load_path": "a.pt"}, "load_path", "s3://b/runs/a.pt"),
        ({"load_path_format": "a.pt", "load_weights_only": True}, "load_strict_model_weights", False),
        ({"eval_interval": -1}, "eval_interval", []),
        (CYCLE | {"torch_prof_folder": "t"}, "callbacks.0.profiler.folder", "t"),
        (
            {"profiler": {"sys_prof_net": True, "prof_trace_handlers": ["json"]} | CYCLE},
            "callbacks.0.profiler.active",
            7,
        ),
        (
            {"evaluators": {"label": "a", "eval_dataset": IMAGES, "subset_num_batches": 3}, "eval_batch_size": 5},
            "val_dataset.0.dataset.imagenet.limit",
            15,
        ),
        (
            {"train_dataset": {"lm": TEXT["lm"] | {"max_seq_length": 128, "use_synthetic": False}}},
            "train_dataset.lm.seq_len",
            None,
        ),
    ],
)
def test_later_settings_keep_their_meaning(changes, path, expected):
    assert found_at(path, written(RECIPE, **changes)) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", datadir: /a", "", "old.yaml:6: train_dataset.imagenet.use_ffcv: asks for FFCV's files"),
        ("imagenet", "wds_imagenet1k", "old.yaml:6: train_dataset.wds_imagenet1k: is not implemented."),
        ("weights: false", "weights: true", "train_with_ema_weights: is not implemented"),
        ("binary_cross", "focal", "old.yaml:4: model.resnet.loss_name: 'focal_entropy_with_logits' is"),
        ("progress_bar", "object_store", "object_store: is not implemented. Give a URL as save_folder"),
        ("grad_accum: auto", "load_path: a\nload_logger_destination: wandb", "Give the checkpoint's URL"),
    ],
)
def test_what_a_later_file_cannot_have_is_refused_with_the_reason(old, new, message):
    with pytest.raises(JComposerError) as raised:
        resolve(load(file(RECIPE.replace(old, new))))
    assert message in str(raised.value)


def test_overrides_come_before_what_depends_on_them():
    config = with_listed(load(file(EARLY.replace("eta_min: 0", "eta_min: 0.01"))), "methods", ["selective_backprop"])
    native = resolve(with_overrides(config, {"optimizer.lr": 0.5, "eval_interval": "9ba"})).written
    assert native["schedulers"][0]["composed"]["parts"][1]["cosine_decay"]["alpha_f"] == 0.02
    assert native["eval_interval"] == ["9ba"]
    selective, clipping = native["methods"]
    assert selective["selective_backprop"]["scale_factor"] == 0.5
    assert clipping["gradient_clipping"]["clipping_threshold"] == 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grad_accum", "grad_acum", "old.yaml:22: grad_acum: is not a known key. Did you mean 'grad_accum'?"),
        ("is_train: true", "is_trian: true", "old.yaml:2: train_dataset.mnist.is_trian: is not a known key."),
        ("is_train: true", "is_train: 3", "old.yaml:2: train_dataset.mnist.is_train: expected a valid boolean"),
        ("T_max", "T_mux", "old.yaml:9: schedulers.cosine_decay.T_mux: is not a known key. Did you mean 'T_max'?"),
        ("eta_min: 0, interval: step", "interval: stp", "old.yaml:9: schedulers.cosine_decay.interval: 'stp' is"),
        ("epochs: 4", "epochs: often", "old.yaml:21: validate_every_n_epochs: expected a valid integer"),
        ("num_workers", "num_wrokers", "old.yaml:20: dataloader.num_wrokers: is not a known key. Did you mean"),
        ("lr: 0.1", "lr: .inf", "old.yaml:6: optimizer.sgd.lr: expected a finite number"),
        ("n_cpus", "n_cores", "old.yaml:18: device: takes no options but"),
        ("max_epochs: 8", "max_epochs: 8\nmax_duration: 1ep", "is given as both max_epochs and max_duration."),
        ("mnist_classifier", "deeplabv3", "old.yaml:11: model.deeplabv3: is not implemented."),
    ],
)
def test_errors_name_the_line(old, new, message):
    with pytest.raises(JComposerError) as raised:
        resolve(load(file(EARLY.replace(old, new))))
    assert message in str(raised.value)


def paths(node, path=()):
    yield path
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from paths(value, (*path, key))


FILES = [parse_yaml(text, "old")[0] for text in (EARLY, LATE, RECIPE)]
JUNK = [None, True, -1, 0, 1.5, float("inf"), "", "x", "1ep", "\0", [], [[]], [None], {}, {1: 2}, {"a": {}}, ["x", {}]]


@pytest.mark.long
@settings(max_examples=150)
@given(
    st.sampled_from([(content, path) for content in FILES for path in paths(content) if path]), st.sampled_from(JUNK)
)
def test_any_value_anywhere_resolves_or_is_refused(place, junk):
    content, (*path, last) = copy.deepcopy(place)
    functools.reduce(lambda node, key: node[key], path, content)[last] = junk
    try:
        native = resolve(load(content)).written
    except JComposerError as error:
        assert len(str(error)) < 1500
    else:
        assert "<python" in str(native) or resolve(load(native)).written == native  # a list is taken for examples


def test_streaming_imagenet_becomes_streaming():
    old = {"streaming_imagenet1k": {"version": 2, "remote": "/set", "local": "/cache", "resize_size": -1}}
    new = written(RECIPE, train_dataset=old)["train_dataset"]["streaming"]
    assert [new[key] for key in ("remote", "local", "resize_size", "num_classes")] == ["/set", "/cache", None, 1000]
