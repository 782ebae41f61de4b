import pytest
from hypothesis import given, strategies as st

from jcomposer import JComposerError, Time, Timeline
from jcomposer.core.timeline.batch_plan import BatchPlan
from jcomposer.core.timeline.clock import Clock, Interval
from tests.reference import load_json

REFERENCE = load_json("time.json")


@pytest.mark.parametrize("case", REFERENCE["valid"], ids=lambda case: case["string"])
def test_reads_what_composer_reads(case):
    time = Time.parse(case["string"])
    assert (time.value, time.unit, str(time)) == (case["value"], case["unit"], case["canonical"])


@pytest.mark.parametrize("text", [case["string"] for case in REFERENCE["invalid"]] + ["", "5", "-1ep", "nandur", True])
def test_refuses_the_rest(text):
    with pytest.raises(JComposerError):
        Time.parse(text)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [("90m", "5400sec"), ("25h", "90000sec"), ("1_000BA", "1000ba"), (3, "3ep"), (" 2 ep", "2ep")],
)
def test_other_spellings(text, canonical):
    assert str(Time.parse(text)) == canonical


@given(st.integers(0, 10**18), st.sampled_from(["ep", "ba", "sp", "tok", "sec", "iter"]), st.floats(1e-20, 2))
def test_text_round_trips(count, unit, fraction):
    for time in (Time(count, unit), Time(fraction, "dur")):
        assert Time.parse(str(time)) == time


def test_arithmetic():
    five = Time.parse("5ep")
    assert (five + "2ep", five - "2ep", five * 0.5, five / "10ep") == tuple(map(Time.parse, [7, 3, 2, "0.5dur"]))
    assert five < "6ep"
    with pytest.raises(JComposerError, match="one unit"):
        five + "2ba"


SIZES = Timeline(batches_per_epoch=3, batches=BatchPlan(4, 10, drop_last=False), tokens_per_sample=8)


@pytest.mark.parametrize(
    ("duration", "steps"), [(2, 6), ("7ba", 7), ("9sp", 3), ("11sp", 4), ("20sp", 6), ("33tok", 2)]
)
def test_durations_become_steps_with_short_batches_counted(duration, steps):
    assert SIZES.lasting(duration).total_steps == steps


def test_a_ratio_is_not_rounded_to_whole_epochs():
    assert SIZES.lasting("3ep", 0.5).total_steps == 4


@pytest.mark.parametrize("duration", ["0ba", "1dur", "5m", "1iter", "3e9ba"])
def test_durations_that_cannot_limit_a_run(duration):
    with pytest.raises(JComposerError, match="max_duration"):
        SIZES.lasting(duration)


@pytest.mark.parametrize(
    ("times", "steps"),
    [(["4ba"], [4, 8]), (["10sp"], [3, 5, 8]), (["0.3dur"], [3, 6, 9]), (["5s", "7ba"], [3, 5, 7, 8]), ([0], [])],
)
def test_an_interval_fires_when_a_multiple_is_passed(times, steps):
    interval, clock, fired = Interval.plan(times, SIZES.lasting("9ba")), Clock(), []
    for _ in range(9):
        before, clock = clock, clock.after_batch(samples=4, tokens=0, seconds=2.0)
        fired += [clock.batch] * interval.fires(before, clock)
    assert fired == steps
