import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jcomposer.report import read_runs, sections
from jcomposer.report.lines import Series
from jcomposer.report.thinning import thin
from tests.report.folders import mistakes, unpack, write_run


def parts(title, *folders):
    return next(section.parts for section in sections(read_runs(folders)) if section.title == title)


def test_thinning_keeps_spikes_gaps_and_ends():
    steps, values = np.arange(1, 200_002), np.random.default_rng(0).normal(size=200_001)
    values[[77_777, 77_778, 150_003]] = 50, -40, np.nan
    points, means = thin(Series(steps, values), 100)
    assert len(points.steps) <= 203
    assert {1, 77_778, 77_779, 150_004, 200_001} <= set(points.steps)
    assert_array_equal(points.values, values[points.steps - 1])
    for bucket, own in enumerate(np.split(values, range(2000, 200_000, 2000))):
        assert {np.nanmin(own), np.nanmax(own)} <= set(points.values)
        assert_allclose(means.values[bucket], np.nanmean(own))


def test_a_curve_holds_the_logged_values_at_their_places():
    run = write_run("a", 2000, extra=lambda step: {"time/token": step * (2**33 + 1)})
    (curves,) = parts("Curves", run, write_run("b", files={"logs/timing.jsonl": None}))
    assert curves.axes == ["steps", "samples", "tokens", "training time", "wall time"]
    long, short = curves.charts[0]["lines"]
    at = {axis: unpack(places)[unpack(long["rows"])] for axis, places in curves.runs[0]["axes"].items()}
    steps = at["steps"].astype(int)
    assert len(steps) < 700
    assert_array_equal(unpack(long["y"]), 1 / steps)
    assert_array_equal([at["samples"], at["tokens"], at["training time"]], np.outer([8, 2**33 + 1, 2], steps))
    assert_array_equal(unpack(short["y"]), 1 / np.arange(1, 11))
    assert np.isnan(unpack(curves.runs[1]["axes"]["wall time"])).all()


def test_layers_are_folded_in_their_order_and_no_key_is_lost():
    layers = [f"l2_norm/grad/blocks.{n}.kernel" for n in range(11)]
    keys = dict.fromkeys([*layers[::-1], "l2_norm/grad/global", "lr", "metrics/eval/accuracy"], 1)
    (curves,) = parts("Curves", write_run("a", extra=lambda step: keys))
    assert [(group["title"], list(group["charts"].values()), group["folded"]) for group in curves.groups] == [
        ("Losses and metrics", ["loss/train/total", "metrics/eval/accuracy"], False),
        ("Other keys", ["lr", "l2_norm/grad/global"], False),
        ("l2_norm/grad", layers, True),
        ("Counters", ["time/sample"], True),
    ]


def test_phases_end_where_the_run_is_and_brief_ones_merge():
    phases = [(0, "grow", "16"), (40, "grow", "32"), (900, "grow", "64"), (0, "skip", "False")]
    phases += [(step, "skip", str(step % 2 == 0)) for step in range(100, 180)]
    file = [dict(zip(("step", "method", "value"), phase, strict=True)) for phase in phases]
    (curves,) = parts("Curves", write_run("a", 300, files={"logs/phases.json": file}))
    assert [[(s["start"], s["end"], s["text"]) for s in method["spans"]] for method in curves.runs[0]["methods"]] == [
        [(0, 40, "16"), (40, 300, "32")],
        [(0, 100, "False"), (100, 179, "True / False (79 phases)"), (179, 300, "False")],
    ]


def test_the_summary():
    a = write_run("a", 100, extra=lambda step: {"metrics/eval/accuracy": None if step == 100 else 0.5})
    table, _ = parts("Runs", a, write_run("b", files={"metrics.jsonl": None, "logs/timing.jsonl": None}))
    assert dict(zip(table.columns, zip(*table.rows, strict=True), strict=True)) == {
        "Run": ("a", "b"),
        "Status": ("not running", "not running"),
        "Steps": ("100", "0"),
        "loss/train/total": ("0.0100", "—"),
        "metrics/eval/accuracy": ("not finite\nbest 0.5000 at 1", "—"),
        "Samples": ("800", "—"),
        "Training time": ("3.3 min", "—"),
        "Wall time": ("5.0 min", "—"),
        "Samples per second": ("4", "—"),
    }


def test_the_time_breakdown():
    timed = write_run("b", files={"logs/time.json": {"steps": 450, "compiling": 150, "saving": None}})
    figure, table = parts("Where the time went", write_run("a"), timed)
    assert {bar["name"]: bar["x"] for bar in figure.data} == {"compiling": [2.5], "steps": [7.5]}
    assert table.rows == [["b", "10.0 min", "2.5 min (25%)", "7.5 min (75%)"]]


def test_configs_are_compared_by_the_names_of_their_methods():
    ema, common = {"ema": {"half_life": "1ep"}}, {"seed": 1, "model": {"mlp": {"hidden": [8]}}}
    runs = [
        write_run(name, config={"run_name": name, "methods": methods, **common}, files={"logs/environment.json": known})
        for name, methods, known in [
            ("a", [ema], {"seed": 1, "jax_version": "1"}),
            ("b", [{"mixup": {"alpha": 0.2}}, ema], {"seed": 1, "jax_version": "2"}),
        ]
    ]
    assert {section.title: section.parts[0].rows for section in parts("Config", *runs)} == {
        "Settings that differ": [["methods", "ema", "mixup, ema"], ["methods.mixup.alpha", "—", "0.2"]],
        "Settings in common": [["methods.ema.half_life", "1ep"], ["seed", "1"], ["model.mlp.hidden", "[8]"]],
        "Versions and hardware that differ": [["jax_version", "1", "2"]],
    }


ADAM = {"optimizer": {"adamw": {"lr": 0.1, "eps": 1}}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}, {"optimizer": {"adamw": {"lr": 0.2, "eps": 1}}}], ["lr=0.1", "lr=0.2"]),
        ([{}, {"optimizer": {"sgd": {"lr": 0.1, "momentum": 0}}}], ["optimizer=adamw", "optimizer=sgd"]),
        ([{"methods": []}, {"methods": [{"mixup": {"a": 1}}, {"ema": {}}]}], ["methods=none", "methods=mixup+ema"]),
        ([{"seed": 1, "log_interval": 1}, {"seed": 2, "log_interval": 2, "run_name": "mine"}], ["seed=1", "mine"]),
        ([dict.fromkeys("abcd", 0), dict.fromkeys("abcd", 1)], ["a=0, b=0, c=0", "a=1, b=1, c=1"]),
        (
            [{"a": {"n": 0, "m": 0}, "b": {"n": 0, "m": 0}}, {"a": {"n": 1, "m": 0}, "b": {"n": 1, "m": 0}}],
            ["a.n=0, b.n=0", "a.n=1, b.n=1"],
        ),
        ([{}, {}], ["job-0000000a", "job-0000001a"]),
        ([{"seed": 1}, {"seed": 2}, {"seed": 2}], ["seed=1", "seed=2 (job-0000001a)", "seed=2 (job-0000002a)"]),
    ],
)
def test_runs_with_default_names_are_labelled_by_the_settings_that_differ(changes, expected):
    runs = [write_run(str(n), config=ADAM | {"run_name": f"job-{n:07}a"} | own) for n, own in enumerate(changes)]
    assert [row[0] for row in parts("Runs", *runs)[0].rows] == expected
    assert [run["name"] for run in parts("Curves", *runs)[0].runs] == expected


def test_the_best_value_stands_under_the_last():
    def scores(step):
        value = None if step == 2 else abs(step - 4)
        return dict.fromkeys(["loss/eval/total", "metrics/eval/accuracy", "metrics/eval/own"], value)

    run = write_run("a", 6, extra=scores, config={"keep_best": {"metric": "metrics/eval/own", "mode": "min"}})
    table = parts("Runs", run)[0]
    cells = dict(zip(table.columns, table.rows[0], strict=True))
    assert cells["loss/train/total"] == "0.1667"
    assert cells["loss/eval/total"] == cells["metrics/eval/own"] == "2.0000\nbest 0.0000 at 4"
    assert cells["metrics/eval/accuracy"] == "2.0000\nbest 3.0000 at 1"


@pytest.mark.parametrize("example", [{"image": "AAAA"}, {"confidence": None}])
def test_damaged_mistakes_are_left_out(example):
    (record,) = read_runs([write_run("a", files=mistakes(**example))])
    assert (record.mistakes, len(record.notes)) == ([], 1)
