import shutil
import signal
from pathlib import Path

import pytest

from jcomposer.report import read_runs, sections, write_page
from tests.report.folders import HOSTILE, SHOWN, lines, mistakes, write_run
from tests.support import python

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome on the PATH")]


@pytest.fixture
def page():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=[*QUIET, "--disable-gpu"])
        yield browser.new_page(viewport={"width": 1280, "height": 2200})
        browser.close()


def test_the_page_in_a_browser(page):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    layers = {f"l2_norm/grad/blocks.{n}.kernel": n for n in range(20)}
    files = {
        "logs/time.json": {"steps": 3, HOSTILE: 1},
        "logs/phases.json": [{"step": step, "method": HOSTILE, "value": f"{step}{HOSTILE}"} for step in (0, 4)],
        "logs/media.jsonl": lines([{"step": 1, "name": HOSTILE, "files": ["tables/t/1.jsonl"]}]),
        "tables/t/1.jsonl": lines([{HOSTILE: HOSTILE}]),
    }
    write_run(
        "runs/a", config={"run_name": HOSTILE, "seed": HOSTILE}, extra=lambda n: {HOSTILE: n} | layers, files=files
    )
    write_run("runs/b", 20, config={"seed": 1})
    write_page(path := Path("page.html").resolve(), HOSTILE, sections(read_runs(["runs"])))
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))  # blocked requests
    page.goto(path.as_uri())

    loss = page.locator(".key", has_text="loss/train/total")
    ends = "plot => plot.data.filter(trace => !trace.yaxis).map(trace => trace.x.at(-1))"
    for axis, expected in {"steps": [10, 20], "samples": [80, 160], "wall time": [29, 59]}.items():
        page.locator("#axes").get_by_text(axis).click()
        expect(loss.locator(".xtitle")).to_contain_text(axis)
        expect(loss.locator(".js-line")).to_have_count(3)  # two runs, and a change of phase
        assert loss.locator(".plot").evaluate(ends) == expected

    loss.locator(".plot").evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 2, pointNumber: 3}])")
    expect(loss.locator(".hovertext .line").first).to_have_text(SHOWN)
    expect(page.locator("[data-kind=phases] .annotation-text")).to_have_text(f"{SHOWN} · {SHOWN}")
    expect(page.locator("[data-kind=figure] .legendtext")).to_have_text(["steps", SHOWN])
    for place in ("h1", "tbody th", "#runs label", "figcaption", "td"):
        assert SHOWN in page.locator(place).all_text_contents()
    assert page.locator("img, b").count() == 0

    layer = page.locator(".key", has_text="blocks.17.")
    assert layer.locator("svg").count() == 0
    page.get_by_label("Filter keys").fill("GRAD 17")
    expect(layer.locator(".js-line")).to_have_count(2)
    expect(loss).to_be_hidden()
    assert (requests, complaints) == ([path.as_uri()], [])


def test_the_mistakes_in_a_browser(page):
    from playwright.sync_api import expect

    run = write_run("run", files=mistakes(HOSTILE, text=HOSTILE))
    write_page(path := Path("page.html").resolve(), "Mistakes", sections(read_runs([run])))
    page.goto(path.as_uri())
    section = page.locator("section", has_text="52 of 1,300 examples are wrong")
    expect(section.locator(".heatmap-label text")).to_have_text(["1,200", "40", "2", "10", "48"], timeout=30_000)
    expect(section.locator(".xtick")).to_have_text([f"{HOSTILE[:23]}…", "dog", "any other"])
    expect(section.locator("tbody tr").first.locator("td")).to_have_text([SHOWN, "dog (90%)", SHOWN, "a.csv"])
    assert page.locator("img, b").count() == 0


def test_a_watched_page_follows_its_run_and_stays_as_it_was_left(page):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    write_run("runs/a"), write_run("runs/b")
    watcher = python("-c", "from jcomposer.cli import main; main()", "report", "runs", "--watch")
    try:
        assert "updates itself" in watcher.stdout.readline()
        page.goto(Path("report.html").resolve().as_uri())
        page.locator("#axes").get_by_text("samples").click()
        page.locator("#runs").get_by_label("b").uncheck()
        page.get_by_text("Counters").click()
        write_run("runs/a", 25)
        expect(page.locator("tbody tr").first).to_contain_text("200")
        loss = page.locator(".key", has_text="loss/train/total")
        expect(loss.locator(".xtitle")).to_have_text("samples")
        assert loss.locator(".plot").evaluate("plot => plot.data.map(trace => trace.x.at(-1))") == [200]
        expect(page.locator(".key", has_text="time/sample")).to_be_visible()
        watcher.send_signal(signal.SIGINT)
        expect(page.locator("header small")).not_to_contain_text("updating")
        assert watcher.wait(30) == 0
    finally:
        watcher.kill()
        watcher.communicate()
