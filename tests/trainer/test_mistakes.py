"""What newcomers get wrong in their own methods, callbacks and loops."""

from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import jcomposer
from jcomposer import Callback, JComposerError, Method, functional as CF
from jcomposer.data.datasets import as_dataset
from jcomposer.utils.errors import JComposerWarning
from tests.support import assert_same_bits, tiny

pytestmark = pytest.mark.filterwarnings("error::jcomposer.utils.errors.JComposerWarning")


def planned(base, **functions):
    return jcomposer.Trainer(tiny(**{f"{base.__name__.lower()}s": [type("Mine", (base,), functions)()]}))


@pytest.mark.parametrize(
    ("base", "name", "hint"),
    [
        (Method, "on_batch", "'batch'"),
        (Method, "apply", "gradient"),
        (Callback, "on_epoch_end", "'epoch_end'"),
        (Callback, "evl_end", "'eval_end'"),
    ],
)
def test_a_hook_that_nothing_would_call_is_pointed_out(base, name, hint):
    with pytest.raises(
        jcomposer.ConfigError if base is Method else JComposerWarning, match=f"{name} is not a hook.*{hint}"
    ):
        planned(base, **{name: lambda *args: None})


def test_helpers_are_no_mistake():
    helpers = dict.fromkeys(["eval_loss", "on_improvement", "apply", "batch_ends"], lambda self: None)
    assert planned(Callback, batch_end=lambda self, run, extra=1: None, **helpers).fit().metrics["time/batch"] == 10


@pytest.mark.parametrize(
    ("base", "functions", "message"),
    [
        (Callback, {"batch_end": lambda self, state, logger: None}, r"Mine.batch_end must take \(self, run\)"),
        (Method, {"batch": lambda self, batch: batch}, r"must take \(self, context, batch\)"),
        (Method, {"batch": lambda self, context, batch: None}, "methods.mine: its batch returned nothing"),
        (Method, {"select": lambda self, context, batch, loss: None}, "its select returned nothing"),
        (Method, {"__init__": lambda self: None}, "fields of a frozen dataclass"),
    ],
)
def test_a_broken_hook_is_named_before_the_first_step(base, functions, message):
    with pytest.raises(JComposerError, match=message):
        planned(base, **functions)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": [{"undecorated:Scale": {"by": 2}}]}, "Put @dataclass"),
        ({"methods": ["undecorated.Scale"]}, "write undecorated:Scale"),
        ({"methods": ["mixup,cutmix"]}, "with spaces"),
        ({"callbacks": ["a,b"]}, r"as \[a, b\]\.$"),
        ({"optimizer": optax.adam}, "adam; call it"),
        ({"train_dataset": Path("photos")}, "image_folder"),
        ({"lr": 0.1}, "optimizer.lr"),
    ],
)
def test_a_setting_s_error_has_the_fix(settings, message, monkeypatch):
    Path("undecorated.py").write_text("import jcomposer\nclass Scale(jcomposer.Method):\n    by: float = 1.0\n")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(JComposerError, match=message):
        jcomposer.Trainer(tiny(**settings))


def test_plain_functions_refuse_numbers_out_of_range_and_still_take_traced_ones():
    x, y, key = jnp.ones((2, 8, 8, 3)), jnp.arange(2), jax.random.key(0)
    for name, call in [
        ("clipping_threshold", lambda: CF.apply_gradient_clipping(x, "norm", -1.0)),
        ("smoothing", lambda: CF.smooth_labels(jnp.ones((2, 3)), y, 10)),
        ("smoothing", lambda: CF.compute_ema(x, x, 99)),
        ("alpha", lambda: CF.mixup_batch(x, y, alpha=-1, key=key)),
        ("length", lambda: CF.cutmix_batch(x, y, length=4, key=key)),
        ("length", lambda: CF.cutout_batch(x, length=-1, key=key)),
        ("scale_factor", lambda: CF.resize_batch(x, y, 0)),
    ]:
        with pytest.raises(JComposerError, match=f"^{name}: must"):
            call()
    assert jax.jit(CF.compute_ema)(1.0, 0.0, 0.75) == 0.25


def test_image_functions_refuse_pytorch_s_layout():
    y, key = jnp.arange(2), jax.random.key(0)
    for call in [
        lambda x: CF.cutout_batch(x, key=key),
        lambda x: CF.cutmix_batch(x, y, key=key),
        lambda x: CF.colout_batch(x, key=key),
        lambda x: CF.resize_batch(x, y, 0.5),
    ]:
        jax.eval_shape(call, jnp.ones((2, 8, 8, 3)))
        with pytest.raises(JComposerError, match="channels first"):
            jax.eval_shape(call, jnp.ones((2, 3, 8, 8)))


def examples(data):
    return as_dataset(data).read(True).known()


def test_a_data_frame_is_its_columns():
    import pandas

    columns = {"x": jnp.arange(8.0), "y": jnp.arange(8) % 2}
    frame = type("Mine", (pandas.DataFrame,), {})(columns)
    assert_same_bits(examples(frame), columns)
    rows = [[x, flag] for x, flag in zip(range(8), [1.0, 0.0] * 4, strict=True)]
    assert examples(frame.assign(x=rows))["x"].tolist() == rows
    assert examples((frame.assign(flag=frame.y == 0)[["x", "flag"]], frame.y))[0].tolist() == rows
    for column in (list("abcdefgh"), pandas.date_range("2020", periods=8)):
        with pytest.raises(JComposerError, match="'z' must be an array of numbers.*Drop its text or dates"):
            examples(frame.assign(z=column))


def test_no_column_of_a_table_is_left_out_unasked():
    table = {"x": jnp.arange(8.0), "z": jnp.arange(8.0), "label": jnp.arange(8) % 2}
    for key in ("train_dataset", "val_dataset"):
        with pytest.raises(JComposerError, match=rf"{key}: is a table of 3 columns.*frame\[features\]"):
            jcomposer.Trainer(tiny(**{key: table}))
    assert jcomposer.Trainer(tiny(train_dataset=table, task={"classification": {"input_key": "z"}})).state
