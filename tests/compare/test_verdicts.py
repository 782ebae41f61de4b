"""Against made-up learning curves, whose true speed-ups are known."""

import json

import numpy as np
import pytest

from jcomposer.compare import describe, summary
from jcomposer.compare.verdicts import Runs, judge

LENGTHS = np.array([0.25, 0.5, 1])


def runs(rng, pace=1.0, worth=1.0, seeds=3, noise=0.003):
    """Its steps take `pace` times as long as the baseline's, and each is `worth` so many of those."""
    seconds = 100 * pace * LENGTHS[:, None] * np.exp(0.03 * rng.standard_normal((3, seeds)))
    return Runs(seconds, 0.9 - 0.05 / (worth * LENGTHS[:, None]) ** 0.5 + noise * rng.standard_normal((3, seeds)))


def verdicts(repeats, seeds=3, **changes):
    rng = np.random.default_rng(0)
    pairs = ({"baseline": runs(rng, seeds=seeds), "other": runs(rng, seeds=seeds, **changes)} for _ in range(repeats))
    return [judge(pair, 1).standings["other"].verdict for pair in pairs]


@pytest.mark.long
@pytest.mark.parametrize("seeds", [1, 2, 3])
def test_an_equal_variant_is_rarely_called_different(seeds):
    found = verdicts(60, seeds)
    assert sum(verdict in ("no clear difference", "may fall short") for verdict in found) >= 56


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"pace": 0.5}, "faster"),
        ({"worth": 2.5}, "faster"),
        ({"pace": 2.0, "worth": 1.2}, "slower"),
        ({"pace": 0.2, "worth": 0.3}, "falls short"),
    ],
)
def test_a_real_difference_is_found(changes, verdict):
    assert verdicts(20, **changes).count(verdict) >= 14


def exact(seconds, quality):
    return Runs(*(np.repeat(np.array(values, float)[:, None], 2, 1) for values in (seconds, quality)))


def test_times_lie_between_lengths_and_a_lower_loss_is_better():
    variants = {
        "baseline": exact([50, 100], [3.0, 2.0]),
        "quick": exact([20, 40], [2.5, 1.5]),
        "wild": exact([20, 40], [2.2, np.nan]),
        "costly": exact([200, 400], [2.0, 1.0]),
    }
    comparison = judge(variants, -1)
    found = {name: (round(each.seconds, 5), each.length, each.verdict) for name, each in comparison.standings.items()}
    assert found == {
        "baseline": (100, 1, "baseline"),
        "quick": (30, 1, "faster"),
        "wild": (np.inf, None, "diverged"),
        "costly": (200, 0, "slower"),
    }
    assert (comparison.target, comparison.winner) == (2, "quick")
    assert comparison.frontier() == [(20, 2.2), (40, 1.5), (400, 1.0)]
    assert "3.33 (3.33 to 3.33)" in describe(comparison, "loss", [0.5, 1])
    assert (
        json.loads(json.dumps(summary(comparison, "loss", [0.5, 1]), allow_nan=False))["variants"]["wild"]["seconds"]
        is None
    )


def test_a_baseline_that_was_trained_for_too_long_makes_nothing_look_fast():
    saturated = {"baseline": exact([50, 100], [0.9, 0.9]), "same": exact([50, 100], [0.9, 0.9])}
    assert judge(saturated, 1).standings["same"].speedup == 1


def around(seconds, quality, deviation=0.002):
    spread = np.array([-1, 0, 1])
    return Runs(np.outer(seconds, 1 + 0.01 * spread), np.array(quality)[:, None] + deviation * spread)


@pytest.mark.parametrize(
    ("baseline", "other", "verdict"),
    [
        (around([100], [0.8]), around([110], [0.95]), "needs shorter lengths"),
        (around([50, 99], [0.9] * 2, 0.01), around([45, 90], [0.885] * 2, 1e-4), "needs shorter lengths"),
        (around([100], [0.9]), around([20], [0.9]), "faster, if as good"),
        (around([100], [0.7], 0), around([50], [0.7], 0), "faster"),
        (exact([100], [0.96]), Runs(np.array([[100, 101]]), np.array([[0.2, 0.5]])), "may fall short"),
    ],
)
def test_a_verdict_claims_no_more_and_no_less_than_the_runs_show(baseline, other, verdict):
    assert judge({"baseline": baseline, "other": other}, 1).standings["other"].verdict == verdict


def test_a_target_that_nothing_reaches_is_pointed_out():
    comparison = judge({"baseline": around([100], [0.9]), "other": around([50], [0.9])}, 1, target=95)
    assert comparison.standings["other"].verdict == "falls short"
    assert "No run reaches the target" in describe(comparison, "accuracy", [1])


def test_ranges_widen_with_the_number_of_variants_so_that_they_hold_for_all_at_once():
    rng = np.random.default_rng(0)
    pair = {"baseline": runs(rng), "other": runs(rng, worth=2)}
    many = pair | dict.fromkeys("abcdefghi", pair["other"])
    (low, high), (lower, higher) = (judge(each, 1).standings["other"].speedup_range for each in (pair, many))
    assert lower < low < high < higher


@pytest.mark.parametrize(("pace", "winner"), [(1.0, "other"), (3.0, "baseline")])
def test_a_far_better_variant_wins_unless_it_takes_longer(pace, winner):
    baseline = Runs(np.array([[10.0, 10.2]]), np.array([[0.30, 0.36]]))
    other = Runs(pace * np.array([[10.3, 10.1]]), np.array([[0.97, 0.96]]))
    assert judge({"baseline": baseline, "other": other}, 1).winner == winner
