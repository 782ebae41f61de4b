import html
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jcomposer
from jcomposer.cli import main
from jcomposer.report import Figure, Section, read_runs, write_page
from tests.report.folders import HOSTILE, SHOWN, without_scripts, write_run
from tests.support import finish, python


def report(*args):
    with pytest.raises(SystemExit) as exit:
        main(["report", *args])
    return exit.value.code or 0


def test_a_real_run_that_was_resumed():
    class Show(jcomposer.Callback):
        def batch_end(self, run):
            run.log_table("a/table", ["n"], [[run.step]])
            run.log_images("an/image", np.zeros((2, 4, 4, 3), np.uint8))
            if run.step == 2:
                run.pause()

    class Halves(jcomposer.Method):
        def phase(self, step, job):
            return "early" if step < 100 else "late"

    settings = {"max_duration": "4ba", "run_dir": "run", "run_name": "r", "val_dataset": None, "log_interval": "1ba"}
    settings |= {"model": {"mlp": {"hidden": []}}, "optimizer": {"sgd": {"lr": 0.1}}, "schedulers": []}
    for status in ("interrupted", "finished"):
        result = jcomposer.train("digits", callbacks=[Show()], methods=[Halves()], **settings)
        (record,) = read_runs(["."])
        assert (record.status, record.notes) == (status, [])
    assert_array_equal(np.transpose(record.metrics["loss/train/total"]), result.history["loss/train/total"])
    assert record.at("samples", np.arange(5)).tolist() == [0, 64, 128, 192, 256]
    assert (np.diff(record.at("wall time", np.arange(1, 5))) > 0).all()
    assert record.seconds["steps"] > 0
    assert [(phase.step, phase.value) for phase in record.phases] == [(0, "early")]
    assert [(each.name, each.step, each.count) for each in record.media] == [("a/table", 4, 1), ("an/image", 4, 2)]
    assert report("run") == 0
    assert Path("report.html").read_text(encoding="utf-8").count('src="data:image/webp') == 2


def test_users_text_stays_text_in_the_page_and_the_terminal(capsys):
    files = {"logs/time.json": {HOSTILE: 1}, "logs/phases.json": "["}
    write_run("r\x1b[2J\n", config={"run_name": HOSTILE, HOSTILE: HOSTILE}, extra=lambda n: {HOSTILE: n}, files=files)
    assert report(".", "-o", "out/page.html") == 0
    out, err = capsys.readouterr()
    assert out == f"Wrote out/page.html, which shows the run {SHOWN}. Open it in a browser.\n"
    assert err.startswith(r"Warning: r\x1b[2J\n: left out logs/phases.json")
    assert os.listdir("out") == ["page.html"]  # noqa: PTH208
    page = Path("out/page.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page
    assert f"<h1>{SHOWN}</h1>" in html.unescape(without_scripts(page))


def test_a_run_that_has_logged_nothing_needs_no_jax():
    write_run("run", 0)
    script = "import atexit, sys; from jcomposer.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    assert not {"jax", "flax"} & set(finish(python("-c", script, "report", "run")).split())
    assert "Nothing has been logged yet." in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("out", ["run/metrics.jsonl", "run/config.yaml/page.html", "taken.html"])
def test_a_bad_place_for_the_page(out, capsys):
    before = {file: file.is_file() and file.read_bytes() for file in write_run("run").rglob("*")}
    Path("taken.html").mkdir()
    assert report("run", "-o", out) == 2
    assert out in capsys.readouterr().err
    assert before == {file: file.is_file() and file.read_bytes() for file in Path().rglob("*") if file.parent.name}
    assert sorted(os.listdir()) == ["run", "taken.html"]  # noqa: PTH208


def test_a_page_takes_a_figure_of_one_s_own():
    write_page("own.html", "Mine", [Section("Trade-off", [Figure([{"x": [1.25], "y": [2]}], {})])])
    assert '{"data":[{"x":[1.25],"y":[2]}],"layout":{}}' in Path("own.html").read_text(encoding="utf-8")


def test_another_program_s_config_is_no_run():
    write_run("runs/ours", 0)
    Path("runs/theirs").mkdir()
    Path("runs/theirs/config.yaml").write_text("# A job for jcomposer.\nmodel: mlp\n")
    assert len(read_runs(["runs"])) == 1


def test_watching_follows_a_run_until_it_has_finished(monkeypatch):
    pages = []

    def train_on(seconds):
        pages.append(without_scripts(Path("report.html").read_text(encoding="utf-8")))
        write_run("run", 111 * len(pages), files={".progress.json": {"ended": len(pages) == 2}})

    monkeypatch.setattr("time.sleep", train_on)
    assert report(str(write_run("run", 7)), "--watch") == 0
    pages.append(without_scripts(Path("report.html").read_text(encoding="utf-8")))
    for page, steps in zip(pages, (7, 111, 222), strict=True):
        assert f"<td>{steps}</td>" in page
        assert ("data-refresh" in page) == (steps < 222)
