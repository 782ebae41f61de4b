import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import Task, make_step
from jcomposer.core.step.method import arrange
from jcomposer.core.task.losses import cross_entropy
from jcomposer.methods import MixUp
from jcomposer.methods.cutout import CutOut
from jcomposer.methods.selective_backprop import SelectiveBackprop, rank_log_weights, select_using_loss
from jcomposer.models import MLP, Classification
from jcomposer.utils.errors import ConfigError, JComposerWarning
from tests.methods.image_probes import (
    PixelNet,
    assert_images_stay_on_their_devices,
    checked,
    labelled,
    over_keys,
    pictures,
)
from tests.methods.probes import batch_after, flops
from tests.reference import cases, nchw, nhwc
from tests.support import assert_close, points

ALWAYS = {"start": 0, "end": 1, "interrupt": 0}


def mlp(*hidden):
    return MLP(6, 3, hidden, rngs=nnx.Rngs(0))


@cases("selective_backprop", "schedule")
def test_it_selects_when_composer_does(case):
    settings = {name: case.args[name] for name in ("start", "end", "keep", "interrupt")}
    run = {name: case.args[name] for name in ("max_duration", "batches_per_epoch")}
    step, expected = checked(SelectiveBackprop(**settings), mlp(), points(8), **run), case["active"].copy()
    if case.id == "schedule_epochs":
        expected[27:] = False  # 0.9 of 30 steps; Composer notices only when the epoch ends
    assert [step.phase_at(done)[0] for done in range(len(expected))] == expected.tolist()


@cases("selective_backprop", "select")
def test_it_selects_what_composer_does(case):
    def model(x):
        case.expect("x_scored", nchw(x))
        return case["logits"]

    arguments = nhwc(case["x"]), case["y"], model, cross_entropy
    inputs, targets = select_using_loss(*arguments, **case.args, ranks=case["chosen_ranks"])
    case.expect("x_kept", nchw(inputs))
    case.expect("y_kept", targets)
    case.expect("probabilities", jax.nn.softmax(rank_log_weights(10, case.args["keep"])))


def drawn_losses(losses, keep, count):
    return over_keys(
        lambda key: select_using_loss(losses, losses, lambda x: x, lambda x, y: x, keep, key=key)[0], count
    )


def test_draws_follow_the_weights_of_the_ranks():
    drawn = drawn_losses(np.array([2, 0, 1]), 0.5, 4000)
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / 4000, np.array([1, 3, 5]) / 9, atol=0.025)


@pytest.mark.parametrize(("rows", "keep", "kept"), [(10, 0.3, 3), (7, 0.1, 1), (64, 0.5, 32), (100, 0.75, 75)])
def test_no_row_is_drawn_twice(rows, keep, kept):
    drawn = drawn_losses(np.arange(rows), keep, 8)
    assert drawn.shape == (8, kept)
    assert (np.diff(drawn) > 0).all()


def test_the_step_trains_on_hard_rows_with_all_their_entries():
    model, batch = mlp(), points(64) | {"row": np.arange(64)}
    seen, _ = batch_after([SelectiveBackprop(**ALWAYS, keep=0.25)], model, batch, max_duration="1ba", microbatches=2)
    assert_close(seen, {name: entry[seen["row"]] for name, entry in batch.items()})
    losses = cross_entropy(model(batch["x"]), batch["y"])
    assert len(seen["row"]) == 16
    assert np.argsort(np.argsort(losses))[seen["row"]].mean() > 42  # 31.5 by chance


def test_it_scores_before_any_augmentation():
    assert arrange([MixUp(), CutOut(), SelectiveBackprop()])[0] == SelectiveBackprop()


def test_scoring_leaves_batch_norm_statistics_alone():
    model = nnx.Sequential(nnx.BatchNorm(6, momentum=0.5, rngs=nnx.Rngs(0)), mlp())
    step, state = make_step(model, Classification(), optax.sgd(0.1), [SelectiveBackprop(**ALWAYS)], max_duration="1ba")
    state, _ = step(state, {"x": np.ones((8, 6), np.float32), "y": np.zeros(8, int)})
    assert_close(state.buffers["layers.0.mean"], np.full(6, 0.5))  # 0.75 after two passes


def test_a_selective_step_costs_less():
    step = checked(SelectiveBackprop(), mlp(64, 64, 64), batch := points(256), max_duration="8ba")
    assert flops(step, batch, 4) < 0.9 * flops(step, batch, 5)


@pytest.mark.long
def test_scoring_smaller_images_costs_less():
    model, batch = nnx.Sequential(nnx.Conv(3, 32, (3, 3), rngs=nnx.Rngs(0)), PixelNet(32)), labelled(pictures() / 255)
    small, full = (
        flops(checked(SelectiveBackprop(**ALWAYS, scale_factor=scale), model, batch, max_duration="1ba"), batch, 0)
        for scale in (0.5, 1)
    )
    assert small < 0.8 * full


@pytest.mark.parametrize("settings", [{"interrupt": 1}, {"start": 0.6, "end": 0.7}])
def test_it_warns_if_it_would_never_select(settings):
    with pytest.warns(JComposerWarning, match="selective_backprop .* Try"):
        checked(SelectiveBackprop(**settings), mlp(), points(8), max_duration="4ba")


def test_what_would_fail_halfway_through_the_run_is_refused_at_its_start():
    scalar = Task(lambda model, batch, key: model(batch["x"]).mean())
    with pytest.raises(ConfigError, match="one loss per example"):
        checked(SelectiveBackprop(), mlp(), points(8), scalar, max_duration="8ba")
    with pytest.raises(ConfigError, match="scale_factor: must be 1"):
        checked(SelectiveBackprop(scale_factor=0.5), mlp(), points(8), max_duration="8ba")
    flat = MLP(360, 4, rngs=nnx.Rngs(0))
    with pytest.raises(ConfigError, match="which the model or its loss does not take"):
        checked(SelectiveBackprop(scale_factor=0.5), flat, labelled(pictures() / 255), max_duration="8ba")


def test_images_stay_on_their_devices():
    assert_images_stay_on_their_devices(SelectiveBackprop(**ALWAYS), max_duration="1ba")
