import itertools

import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import jcomposer
from jcomposer import JComposerError, make_step
from jcomposer.core.step.method import plan_timeline
from jcomposer.core.timeline.batch_plan import BatchPlan
from jcomposer.methods import BatchSizeWarmup
from jcomposer.models import Classification
from jcomposer.optim.scheduling import plan_schedule
from tests.support import ConvNet, images, points, tiny


def test_the_run_sees_the_same_examples_in_more_steps_and_its_schedule_ends_with_it():
    def train(*methods):
        class Rows(jcomposer.Callback):
            def batch_start(self, run):
                rows.append(np.asarray(run.batch["x"]))

        rows = []
        return jcomposer.train(tiny(methods=list(methods), schedulers="linear", callbacks=[Rows()])), rows

    (result, rows), (_, plain) = train(BatchSizeWarmup("2ba")), train()
    assert list(map(len, rows)) == [2] * 4 + [4] * 2 + [8] * 8
    np.testing.assert_array_equal(np.concatenate(rows), np.concatenate(plain))
    assert (result.metrics["time/epoch"], result.metrics["lr"]) == (2, pytest.approx(0.1 / 14))


@given(st.integers(8, 40), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_the_plan_s_arithmetic_equals_a_walk_through_its_batches(examples, first, second, drop_last):
    plan = BatchPlan(8, examples, drop_last, ((first, 2), (first + second, 4)))
    position = seen = epochs = 0
    for step in itertools.islice(itertools.count(), 60):
        rows, is_last = plan.batch(step, position)
        assert plan.steps_for_samples(seen + 1) == plan.steps_for_samples(seen + rows) == step + 1
        seen, position, epochs = seen + rows, 0 if is_last else position + rows, epochs + is_last
        assert not is_last or plan.steps_for_epochs(epochs) == step + 1


def test_a_loop_of_one_s_own_is_told_the_size_and_held_to_it():
    step, state = make_step(
        ConvNet(), Classification(), optax.sgd(0.1), [BatchSizeWarmup()], max_duration="400sp", batch_size=8
    )
    assert [step.batch_size(done) for done in (0, 10, 15)] == [2, 4, 8]
    with pytest.raises(JComposerError, match=r"step\.batch_size"):
        step(state, images(8))


def test_a_ramp_that_outlasts_the_run_is_refused():
    with pytest.raises(JComposerError, match="never reaches batch_size"):
        jcomposer.train(tiny(train_dataset=points(), max_duration="10ba", methods=[BatchSizeWarmup("0.5dur")]))


def ramped(ratio=1.0):
    return plan_timeline(jcomposer.Timeline.of(64, 100).lasting("90ep", ratio), [BatchSizeWarmup()])


def test_a_scaled_run_sees_its_share_of_the_epochs():
    timeline = ramped(0.5)
    assert (timeline.total_steps, timeline.scaled_steps("30ep")) == (timeline.steps("45ep"), timeline.steps("15ep"))


def test_a_last_stretch_has_epochs_of_the_full_size():
    schedule = plan_schedule({"warmup_stable_decay": {"t_decay": "10ep"}}, timeline := ramped())
    assert [float(schedule(timeline.steps(epoch))) for epoch in (80, 85)] == [1, 0.5]


@pytest.mark.parametrize("scheduler", [{"step": {"step_size": "30ep"}}, {"exponential": {"gamma": 0.9}}])
def test_a_period_in_epochs_is_refused(scheduler):
    with pytest.raises(JComposerError, match="a varying number of steps"):
        plan_schedule(scheduler, ramped())
