import numpy as np
import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning, Timeline
from jcomposer.methods import SWA
from tests.methods.probes import flax_weights, recorded_run
from tests.reference import cases
from tests.support import ConvNet, assert_close, assert_same_bits, images, long, tiny


@cases("swa")
def test_trajectory(case):
    method = SWA(*(case.args[key] for key in ("swa_start", "swa_end", "update_interval")))
    for done, (_, state, _) in enumerate(recorded_run(case, method)):
        assert state.methods["swa"].snapshots == case["n_averaged"][done]
        assert_close(state.params, flax_weights(case.under("model/"), done), 1e-4)
        if case["n_averaged"][done]:
            assert_close(state.methods["swa"].params, flax_weights(case.under("average/"), done), 1e-4)


@pytest.mark.long
def test_the_last_checkpoint_holds_the_average_with_statistics_measured_for_it():
    data, method = images(16) | {"shuffle": False}, {"swa": {"swa_start": 0.5}}
    result = jcomposer.train(
        tiny(model=ConvNet(), train_dataset=data, methods=[method], max_duration="4ep", save_interval="1dur")
    )
    assert result.metrics["swa/snapshots"] == 3
    model = jcomposer.load_model(result.run_dir, model=ConvNet())
    assert_same_bits(model.stem.kernel[...], result.state.methods["swa"].params["stem.kernel"])
    features = np.asarray(model.stem(data["image"])).reshape(2, -1, 16)
    assert_close((model.norm.mean[...], model.norm.var[...]), (features.mean((0, 1)), features.var(1).mean(0)), 1e-4)


def test_the_rate_anneals_to_swa_lr_and_is_logged_as_applied():
    settings = {
        "swa_start": "2ba",
        "update_interval": "2ba",
        "schedule_swa_lr": True,
        "anneal_steps": 2,
        "swa_lr": 0.02,
    }
    result = jcomposer.train(tiny(methods=[{"swa": settings}, "gradient_clipping"], schedulers="linear"))
    assert_close([rate for _, rate in result.history["lr"]], [0.1, 0.09, 0.05, 0.05, *[0.02] * 6])


def test_a_window_without_two_snapshots_warns_and_ema_is_refused():
    with pytest.warns(JComposerWarning, match="update_interval: 1ba"):
        jcomposer.Trainer(tiny(methods=["swa"]))
    with pytest.raises(JComposerError, match="swa cannot be combined with ema"):
        jcomposer.Trainer(tiny(methods=["ema", "swa"]))


@pytest.mark.parametrize("unit", ["ba", "ep", "sp", "dur"])
def test_an_end_far_beyond_the_run_is_the_end_of_the_run(unit):
    assert SWA(swa_end=f"1e99{unit}").window(Timeline.of(8, 5).lasting("48ba")) == (35, 5, 48)


class EndAt(jcomposer.Callback):
    def __init__(self, last):
        self.last, self.kernels = last, {}

    def batch_end(self, run):
        self.kernels[run.step] = np.array(run.state.params["classify.kernel"])
        if run.step == self.last:
            run.stop()


@pytest.mark.parametrize(("last", "averaged"), [(5, [2, 4]), long(3, [3]), long(1, [1]), long(9, [9])])
def test_a_stopped_run_ends_on_the_mean_of_two_or_more_snapshots(last, averaged):
    data, method = images(16) | {"shuffle": False}, SWA("2ba", "8ba", "2ba")
    settings = {"callbacks": [end := EndAt(last)], "max_duration": "12ba", "save_interval": "1dur"}
    result = jcomposer.train(tiny(model=ConvNet(), train_dataset=data, methods=[method], **settings))
    model = jcomposer.load_model(result.run_dir, model=ConvNet())
    assert_close(model.classify.kernel[...], np.mean([end.kernels[step] for step in averaged], 0))
    assert_close(model.norm.mean[...], model.stem(data["image"]).mean((0, 1, 2)), 1e-4)


@pytest.mark.long
def test_a_single_snapshot_undoes_no_training():
    with pytest.warns(JComposerWarning, match="under two snapshots"):
        result = jcomposer.train(tiny(methods=[SWA("2ba", "8ba", "20ba")]))
    assert_close(result.state.params, jcomposer.train(tiny()).state.params)
