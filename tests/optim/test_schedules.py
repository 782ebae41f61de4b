import jax
import numpy as np
import pytest

from jcomposer import JComposerError, JComposerWarning
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.optim import make_schedule
from jcomposer.optim.scheduling import plan_schedule
from tests.reference import load_json


def values(schedule, steps):
    return np.asarray(jax.jit(schedule)(np.arange(steps)))


@pytest.mark.parametrize("case", load_json("schedulers.json"), ids=lambda case: case["name"])
def test_equals_composer_without_its_lag(case):
    schedule = make_schedule(
        [{case["name"]: case["args"]}],
        max_duration=case["max_duration"],
        batches_per_epoch=case["batches_per_epoch"],
        scale_schedule_ratio=case["scale_schedule_ratio"],
    )
    expected = case["multipliers_unlagged"]
    np.testing.assert_allclose(values(schedule, len(expected)), expected, atol=1e-6)
    assert float(schedule(3)) == pytest.approx(expected[3], abs=1e-6)


def test_a_list_multiplies():
    schedule = make_schedule(["linear", {"constant": {"alpha": 0.5}}], "4ba")
    np.testing.assert_allclose(values(schedule, 4), [0.5, 0.375, 0.25, 0.125])


@pytest.mark.parametrize(
    ("warmup", "expected"), [(0, [1, 0.75, 0.5, 0.25]), (2, [0, 0.5, 1, 0.5]), (4, [0, 0.25, 0.5, 0.75])]
)
def test_any_warm_up_length_is_sound(warmup, expected):
    np.testing.assert_allclose(values(make_schedule({"linear": {"t_warmup": f"{warmup}ba"}}, "4ba"), 4), expected)


def test_a_warmup_ratio_gives_transformers_linear_schedule():
    import torch
    from transformers import get_linear_schedule_with_warmup

    theirs = get_linear_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 6, 100).lr_lambdas[0]
    ours = make_schedule({"linear_decay": {"warmup_ratio": 0.06}}, "4ep", 25)
    np.testing.assert_allclose(values(ours, 102), [theirs(step) for step in range(102)], atol=1e-6)


def test_scale_warmup_moves_the_ramp_and_the_decay_together():
    schedule = make_schedule({"linear": {"t_warmup": "4ba", "scale_warmup": True}}, "8ba", None, 0.5)
    np.testing.assert_allclose(values(schedule, 4), [0, 0.5, 1, 0.5])


def test_stepping_by_epoch_holds_the_rate_of_its_first_batch():
    timeline = Timeline(batches_per_epoch=2).lasting("2ep")
    np.testing.assert_allclose(values(plan_schedule("linear", timeline, every_batch=False), 4), [1, 1, 0.5, 0.5])


@pytest.mark.parametrize(
    ("shape", "falling"),
    [("linear", [0.75, 0.5, 0.25]), ("cosine", [0.8536, 0.5, 0.1464]), ("sqrt", [0.5, 0.2929, 0.134])],
)
def test_warmup_stable_decay(shape, falling):
    spec = {"warmup_stable_decay": {"t_warmup": "2ba", "t_decay": "0.5dur", "alpha_f": 0.2, "decay_shape": shape}}
    expected = [0, 0.5, 1, 1, 1, *(0.2 + 0.8 * np.array(falling)), 0.2, 0.2]
    np.testing.assert_allclose(values(make_schedule(spec, "8ba"), 10), expected, atol=1e-4)


def test_the_final_decay_follows_the_schedule_ratio():
    schedule = make_schedule({"warmup_stable_decay": {"t_decay": "4ba"}}, "8ba", None, 0.5)
    np.testing.assert_allclose(values(schedule, 5), [1, 1, 1, 0.5, 0])


def test_old_names_and_spellings():
    old = {"linear_decay_with_warmup": {"warmup_time": "2ba", "start_factor": 0.8, "end_factor": 0.2}}
    np.testing.assert_allclose(values(make_schedule(old, "5ba"), 5), [0, 0.4, 0.8, 0.6, 0.4], atol=1e-6)
    warmup = {"warmup": {"warmup_iters": "2ba", "warmup_factor": 0.5}}
    np.testing.assert_allclose(values(make_schedule(warmup), 4), [0.5, 0.75, 1, 1])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"step": {"step_size": "1ep"}}, "step_size: turning 1ep into steps needs batches_per_epoch"),
        ({"step": {"step_size": "0.01dur"}}, "less than one step"),
        ({"linear": {"t_max": "5m"}}, "cannot be planned in steps"),
        ({"linear": {"t_warmup": "1ba", "t_max": "5ba"}}, "ends before the run does"),
        ({"warmup_stable_decay": {"t_warmup": "9ba"}}, "t_decay: takes 2 steps and the warm-up 9"),
        ({"linear": {"warmup_ratio": 6}}, "warmup_ratio: must lie between 0 and 1"),
        ({"linear": {"warmup_ratio": 0.1, "t_warmup": "1ba"}}, "both set"),
        ("step", "step_size: is required"),
        ("cosine", "Did you mean 'cosine_decay'"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(JComposerError, match=message):
        make_schedule(spec, "10ba")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"cosine_decay": {"t_warmup": "500ba"}}, "warm-up takes 500 steps and this run has 8"),
        ({"warmup": {"warmup_iters": "2ep"}}, "shorten warmup_iters"),
        ({"composed": {"parts": [{"warmup": {"warmup_iters": "3ep"}}]}}, "warm-up takes 12 steps"),
        ({"multistep": {"milestones": ["30ep"]}}, "first drop at step 120"),
        ({"step": {"step_size": "2ep"}}, "first drop at step 8"),
    ],
)
def test_a_turn_that_the_run_never_reaches_is_told(spec, message):
    with pytest.warns(JComposerWarning, match=message):
        make_schedule(spec, "2ep", 4)
