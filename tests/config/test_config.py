import contextlib
import copy
import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import jcomposer
from jcomposer import JComposerError, methods
from jcomposer.config import load, parse_override, recipes, with_datadir, with_listed, with_overrides
from jcomposer.config.composer.keys import RENAMED, TRANSLATED
from jcomposer.config.resolve import resolve
from jcomposer.config.schema import KEYS
from jcomposer.config.text import dump_yaml, parse_yaml
from tests.support import counting_compiles, long

GOOD = """\
model: {mlp: {hidden: [8]}}
train_dataset: digits
batch_size: 8
max_duration: 2ep
optimizer:
  sgd:
    lr: 3e-4
algorithms:
  - label_smoothing
  - mixup:
      alpha: 0.4
"""


def file(text=GOOD, encoding="utf-8"):
    Path("job.yaml").write_bytes(text.encode(encoding))
    return "job.yaml"


def overridden(*texts):
    return with_overrides(load(file()), map(parse_override, texts))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size", "batchsize", "job.yaml:3: batchsize: is not a known key. Did you mean 'batch_size'?"),
        ("alpha", "alhpa", "job.yaml:11: methods.1.mixup.alhpa: is not a known key. Did you mean 'alpha'?"),
        ("0.4", "-1", "job.yaml:11: methods.1.mixup.alpha: must be 0 or more."),
        (
            "label_smoothing",
            "label_smothing",
            "job.yaml:9: methods.0.label_smothing: is not a known method. Did you mean 'label_smoothing'?",
        ),
        ("label_smoothing", "blurpool", "job.yaml:9: methods.blurpool: found nothing to change."),
        ("label_smoothing", "mixup", "job.yaml:10: methods.1: mixup is listed twice."),
        ("      alpha", "    alpha", "job.yaml:10: methods.1: expected one method"),
        ("3e-4", "fast", "job.yaml:7: optimizer.sgd.lr: expected a valid number, not 'fast'."),
        ("3e-4", "true", "job.yaml:7: optimizer.sgd.lr: expected a number, not True."),
        ("lr: 3e-4", "momentum: 0.9", "job.yaml:6: optimizer.sgd.lr: is required."),
        ("[8]", "[0]", "job.yaml:1: model.mlp.hidden: must hold widths of 1 to 16,777,216."),
        ("2ep", "2epochs", "job.yaml:4: max_duration: '2epochs' is not a time."),
        ("2ep", "5tok", "job.yaml:4: max_duration: turning 5tok into steps needs data with input_ids."),
        ("max_duration: 2ep\n", "", "job.yaml: max_duration: is required."),
        ("batch_size: 8", "batch_size: 8\nbatch_size: 9", 'job.yaml:4: found duplicate key "batch_size". Keep one.'),
        ("batch_size: 8", "batch_size: 8\nmethods: []", "is given as both methods and algorithms."),
        (
            "batch_size: 8",
            "batch_size: 8\nrun_name: 007",
            "job.yaml:4: run_name: expected a valid string, not 7. Put it in quotes.",
        ),
        (
            "batch_size: 8",
            "batch_size: 8\nprecision: bf17",
            "job.yaml:4: precision: 'bf17' is unknown. Did you mean 'bf16'?",
        ),
        ("batch_size: 8", "batch_size: 8\nparallelism: {fsdp: 64}", "job.yaml:4: parallelism:"),
        (
            "batch_size: 8",
            "batch_size: 8\nrun_dir: $NOT_SET/x",
            "job.yaml:4: run_dir: uses $NOT_SET, which is not set.",
        ),
        (
            "batch_size: 8",
            "batch_size: 8\nschedulers: [{step: {step_size: 1m}}]",
            "job.yaml:4: schedulers.0.step.step_size:",
        ),
        ("digits", "missing.module:Data", "job.yaml:2: train_dataset.missing.module:Data: there is no module"),
        ("digits", "train.csv", "Say what it holds: {lm: {files: train.csv}}"),
        ("digits", "s3://bucket/photos", "{image_folder: {datadir: s3://bucket/photos}}"),
        ("{mlp: {hidden: [8]}}", "Qwen/Qwen2.5-0.5B", "write {pretrained: {name: Qwen/Qwen2.5-0.5B}}"),
        ("digits", "my.data.Photos", "For your own, write my.data:Photos."),
        ("digits", "my/data.py", "For your own, write my.data:attribute."),
        ("digits", "data.py:Photos", "names a file. Name its module, as in data:Photos."),
        ("[8]", "[1,024]", "job.yaml:1: a comma before 024 splits one number into two."),
        ("  sgd", "\tsgd", "job.yaml:6: found a tab."),
        ("[8]", "&a [*a]", "holds itself"),
        ("[8]", "!!python/object/apply:os.getcwd []", "job.yaml:1: could not determine a constructor"),
    ],
)
def test_errors_name_file_line_key_and_fix_before_anything_compiles_or_is_written(old, new, message):
    with counting_compiles() as compiles, pytest.raises(JComposerError) as raised:
        jcomposer.train(file(GOOD.replace(old, new)))
    assert message in str(raised.value)
    assert not compiles
    assert not Path("runs").exists()


@pytest.mark.parametrize("text", ["seed=", "load_path=", "val_dataset= "])
def test_an_override_from_an_unset_shell_variable_is_refused(text):
    with pytest.raises(JComposerError, match="has no value"):
        parse_override(text)


@pytest.mark.parametrize(
    ("shape", "batch_size", "message"),
    [
        ([8], 10**10, "A batch may have at most 67,108,864 examples"),
        ([2**20], 2**24, "batch_size: takes .* batch alone"),
    ],
)
def test_an_absurd_batch_is_refused_before_anything_compiles(shape, batch_size, message):
    data = {"synthetic": {"shape": shape, "num_samples": 10**12, "sample_pool_size": 1}}
    with counting_compiles() as compiles, pytest.raises(JComposerError, match=message):
        jcomposer.train(file(), train_dataset=data, batch_size=batch_size, methods=[], max_duration="1ba")
    assert not compiles


def test_errors_in_several_keys_come_together():
    with pytest.raises(JComposerError, match=r"job.yaml:3: batch_size.*\njob.yaml:7: optimizer"):
        jcomposer.train(file(GOOD.replace("size: 8", "size: -8").replace("3e-4", "x")))


def test_an_overridden_key_is_not_blamed_on_the_file():
    with pytest.raises(JComposerError, match=r"^optimizer\.sgd\.lr: expected"):
        resolve(overridden("optimizer.lr=x"))


@pytest.mark.parametrize(("newline", "encoding"), [("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\n\n", "utf-8")])
def test_a_file_from_windows_reads_like_a_clean_one(newline, encoding):
    assert load(file(GOOD.replace("\n", newline), encoding)) == load(file())


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("optimizer.sgd.lr=1e-2", "optimizer", {"sgd": {"lr": 0.01}}),
        ("optimizer.momentum=0.9", "optimizer", {"sgd": {"lr": 3e-4, "momentum": 0.9}}),
        ("optimizer.adam.lr=1", "optimizer", {"adam": {"lr": 1}}),
        ("model.hidden.0=4", "model", {"mlp": {"hidden": [4]}}),
        ("train_dataset.limit=9", "train_dataset", {"digits": {"limit": 9}}),
        ("methods.mixup.alpha=1", "methods", ["label_smoothing", {"mixup": {"alpha": 1}}]),
        ("algorithms.0.smoothing=0.2", "methods", [{"label_smoothing": {"smoothing": 0.2}}, {"mixup": {"alpha": 0.4}}]),
        ("methods.sam.rho=1", "methods", ["label_smoothing", {"mixup": {"alpha": 0.4}}, {"sam": {"rho": 1}}]),
        ("methods=[sam]", "methods", ["sam"]),
        ("parallelism.fsdp=2", "parallelism", {"fsdp": 2}),
        ("run_name=007", "run_name", "007"),
        ("run_name=no", "run_name", "no"),
    ],
)
def test_overrides(override, key, expected):
    assert getattr(overridden(override), key) == expected


@pytest.mark.parametrize(
    "text", ["seed", "=1", "a..b=1", "sede=1", "methods.7.alpha=1", "batch_size.x=1", "seed=[", "optimizer.rl=1"]
)
def test_bad_overrides(text):
    with pytest.raises(JComposerError):
        resolve(overridden(text))


def test_overrides_reach_objects_and_change_no_original():
    original = {"methods": [methods.MixUp(0.1)], "optimizer": {"sgd": {"lr": 1}}}
    kept = copy.deepcopy(original)
    changed = with_overrides(load(original), {"methods.mixup.alpha": 0.5, "optimizer.lr": 2})
    assert (changed.methods, original) == ([methods.MixUp(0.5)], kept)


def test_methods_and_datadir_flags():
    assert with_listed(load(file()), "methods", ["sam", "mixup"]).methods == ["sam", {"mixup": {"alpha": 0.4}}]
    config = with_datadir(load("mnist"), "~/a b")
    resolved = resolve(config)
    assert resolved.train_dataset.datadir == resolved.val_dataset[0].dataset.datadir == Path.home() / "a b"


def test_a_scheduler_is_the_same_under_each_of_its_names():
    config = load({"schedulers": [{"cosine_decay_with_warmup": {"t_warmup": "1ba"}}]})
    changed = with_overrides(config, {"schedulers.cosine_decay.alpha_f": 0.1})
    assert changed.schedulers == [{"cosine_decay_with_warmup": {"t_warmup": "1ba", "alpha_f": 0.1}}]
    assert with_listed(config, "schedulers", ["cosine_decay"]).schedulers == config.schedulers


@pytest.mark.parametrize("wrap", [lambda x: {"dataloader": x}, lambda x: {"eval_dataset": x}, jcomposer.Evaluator])
def test_datadir_moves_an_evaluator_however_it_is_written(wrap):
    config = with_overrides(load("mnist"), {"val_dataset": [wrap({"mnist": {"datadir": "/old"}})]})
    assert resolve(with_datadir(config, "/new")).val_dataset[0].dataset.datadir == Path("/new")


def test_a_subset_counts_batches_of_the_evaluator_s_own_size():
    changes = {"val_dataset": [{"dataset": "digits", "eval_batch_size": 50}], "eval_subset_num_batches": 3}
    assert resolve(with_overrides(load("digits"), changes)).val_dataset[0].dataset.limit == 150


def test_datadir_moves_the_training_text_and_leaves_other_text():
    own, other = {"lm": {"files": "corpus", "val_fraction": 0.1}}, {"lm": {"files": "wiki.txt"}}
    config = with_datadir(load({"train_dataset": own, "val_dataset": [own, other]}), "books")
    moved = {"lm": {"files": "books", "val_fraction": 0.1}}
    assert (config.train_dataset, config.val_dataset) == (moved, [moved, other])


def test_datadir_never_makes_two_evaluators_one():
    own, hard, unset = ({"image_folder": {"datadir": folder}} for folder in ("photos", "hard", None))
    config = with_datadir(load({"train_dataset": own, "val_dataset": [own, hard, unset]}), "moved")
    assert [each["image_folder"]["datadir"] for each in config.val_dataset] == ["moved", "hard", "moved"]


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json_reads_like_yaml(indent):
    content = parse_yaml(GOOD, "good")[0] | {"run_name": "🙂 \\ud83d\\ude42 /"}
    assert load(file(json.dumps(content, indent=indent), "utf-8-sig")) == load(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"#" * 2**21, "over 1 MiB"),
        (b"run_name: [&a " + b"x" * 10_000 + b", *a" * 500 + b"]", "4,194,304 characters"),
        (b'// mine\n{"model": "mlp"}', "job.yaml:1: found a comment with //"),
        (b'{"save_folder": "s3://b",\n"seed": 1 /* mine */\n}', "job.yaml:2: found a comment with /"),
        (gzip.compress(b"seed: 1"), "is compressed"),
        (b"seed: " + b"[" * 60 + b"]" * 60, "nested over 50 deep"),
        long(b"seed: " + b"[" * 100_000, "nested over 50 deep"),
        (b"- &a0 [x]\n" + b"".join(b"- &a%d [*a%d, *a%d]\n" % (n + 1, n, n) for n in range(40)), "over 100,000 values"),
        (b"seed: " + b"9" * 5000, "job.yaml"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(content, message):
    Path("job.yaml").write_bytes(content)
    with pytest.raises(JComposerError, match=message):
        load("job.yaml")


PIECES = [
    *"[]{}:,-?&*!|>'\"#%@`~=.\n\t\r\0 01ae",
    "<<",
    "!!",
    "---",
    "inherits",
    "null",
    "2020-13-01",
    "\ud800",
    "!!int ",
]


@pytest.mark.long
@settings(max_examples=150)
@given(st.integers(0, len(GOOD)), st.integers(0, 9), st.lists(st.sampled_from(PIECES), max_size=4).map("".join))
def test_any_slip_in_a_file_resolves_or_is_refused(start, length, slip):
    Path("job.yaml").write_bytes((GOOD[:start] + slip + GOOD[start + length :]).encode(errors="surrogatepass"))
    try:
        assert resolve(load("job.yaml")).written["batch_size"] >= 1
    except JComposerError as error:
        assert "job.yaml" in str(error)


WORDS = ["methods", "optimizer", "val_dataset", "model", "parallelism", "device", "mixup", "sgd", "lr", "0", "1", "²"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats(-1, 1) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.long
@settings(max_examples=150)
@given(st.sampled_from([*KEYS, *RENAMED, *TRANSLATED]), st.lists(st.sampled_from(WORDS), max_size=3), VALUES)
@pytest.mark.filterwarnings("ignore::jcomposer.JComposerWarning")
def test_any_override_sets_its_value_or_is_refused(key, rest, value):
    path, parsed = parse_override(f"{'.'.join([key, *rest])}={json.dumps(value)}")
    assert parsed == value or isinstance(parsed, str)
    config = load(parse_yaml(GOOD, "good")[0])
    before = copy.deepcopy(config)
    with contextlib.suppress(JComposerError):
        changed = with_overrides(config, {path: parsed})
        assert rest or key not in KEYS or getattr(changed, key) == parsed
        resolve(changed)
    assert config == before


def test_a_loaded_config_can_be_changed_but_not_misspelt():
    config = load("digits")
    config.algorithms = ["sam"]
    assert config.methods == ["sam"]
    with pytest.raises(JComposerError, match="Did you mean 'max_duration'"):
        config.max_duraton = "1ep"


@pytest.mark.parametrize("name", recipes())
def test_a_resolved_recipe_resolves_to_itself(name):
    written = resolve(load(name)).written
    assert resolve(load(file(dump_yaml(written)))).written == written


@given(st.text(min_size=1), st.floats(0, 1e9))
def test_any_text_and_number_survive_a_config_file(name, rate):
    content = {"run_name": name, "optimizer": {"sgd": {"lr": rate}}}
    assert parse_yaml(dump_yaml(content), "file")[0] == content
