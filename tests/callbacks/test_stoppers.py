import math

import pytest

import jcomposer
from jcomposer.callbacks import EarlyStopper, ThresholdStopper
from jcomposer.utils.errors import ConfigError
from tests.support import StopAt, losses, points, tiny

CONFIG = tiny(val_dataset=points(8), eval_interval="1ep", max_duration="8ep")


class Scripted(jcomposer.Callback):
    """Replaces each evaluation's results, before a stopper sees them."""

    def __init__(self, *values):
        self.values = values

    def eval_end(self, run):
        value = self.values[run.step // 5 - 1]
        run.log({"metrics/eval/accuracy": value, "metrics/eval/cross_entropy": value})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jcomposer.Trainer(CONFIG, run_dir=tmp_path_factory.mktemp("run"))._session().run


def stops_at(run, stopper, values):
    """The epoch after which it asks to stop, with no training."""
    run.requests.clear()
    stopper.init(run)
    stopper.fit_start(run)
    run.evaluator = "eval"
    for epoch, value in enumerate(values, 1):
        run.clock = run.clock._replace(epoch=epoch, batch=5 * epoch)
        run.metrics[stopper.key] = value
        stopper.eval_end(run)
        if "stop" in run.requests:
            return epoch
    return None


@pytest.mark.parametrize(
    ("stopper", "values", "epoch"),
    [
        (EarlyStopper("MulticlassAccuracy", "eval"), [1, 2, 2, 1, 9], 4),
        (EarlyStopper("CrossEntropy", "eval"), [5, 4, 3, 2, 1], None),
        (EarlyStopper("CrossEntropy", "eval", comp="gt"), [5, 4, 3, 2, 1], 3),
        (EarlyStopper("loss", "eval", patience="10ba"), [5, 6, 6, 6, 1], 4),
        (EarlyStopper("accuracy", min_delta=0.5), [1, 1.3, 1.6, 2.1, 2.1, 9], 5),
        (EarlyStopper("metrics/eval/accuracy", comp=lambda new, best: new > 2 * best), [1, 1.5, 1.9], 3),
        (EarlyStopper("accuracy"), [math.nan] * 4, 3),
        (EarlyStopper("accuracy"), [math.nan, 1, 2, 3], None),
        (ThresholdStopper("accuracy", "eval", 2), [1, 2, 3], 3),
        (ThresholdStopper("cross_entropy", threshold=2), [3, math.nan, 1], 3),
    ],
)
def test_when_they_stop(run, stopper, values, epoch):
    assert stops_at(run, stopper, values) == epoch


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("acuracy",), "early_stopper.monitor: the run logs no 'acuracy'. Did you mean 'accuracy'"),
        (("accuracy", "evl"), "Did you mean 'eval'"),
        (("accuracy", "train"), "metrics need an evaluator"),
        (("loss",), "could be loss/train/total or loss/eval/total"),
        (("loss", "eval", "lesser"), "Did you mean 'less'"),
        (("loss", "eval", None, 0, "5sp"), "must be in ep or ba"),
    ],
)
def test_mistakes_are_refused_before_training(run, arguments, message):
    with pytest.raises(ConfigError, match=message):
        EarlyStopper(*arguments).init(run)


def test_the_best_value_survives_a_resume():
    config = CONFIG | {"save_interval": "1ep", "run_name": "run"}
    callbacks = [Scripted(1, 5, 2, 3, 4, 4.5, 4.6, 4.7), {"early_stopper": {"monitor": "accuracy", "patience": 2}}]
    jcomposer.train(config, callbacks=[*callbacks, StopAt(15)])
    assert jcomposer.train(config, callbacks=callbacks).metrics["time/batch"] == 25


def test_the_training_loss_is_judged_by_the_step_or_by_the_epoch_s_mean():
    series = losses(jcomposer.train(tiny(max_duration="3ep")))
    threshold = sum(series[5:10]) / 5 + 1e-4
    first = next(step for step, loss in enumerate(series, 1) if loss < threshold)
    assert first < 10 and sum(series[:5]) / 5 > threshold
    for on_batch, step in ((True, first), (False, 10)):
        stopper = {"threshold_stopper": {"monitor": "loss", "threshold": threshold, "stop_on_batch": on_batch}}
        assert jcomposer.train(tiny(max_duration="3ep"), callbacks=stopper).metrics["time/batch"] == step
