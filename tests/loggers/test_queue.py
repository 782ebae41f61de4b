"""Loggers that fail or stall, with no run around them."""

import contextlib
import threading
import time
import warnings
from pathlib import Path

import pytest

from jcomposer import JComposerWarning, Logger
from jcomposer.core.timeline.clock import Clock
from jcomposer.loggers import RunInfo, background, courier
from jcomposer.loggers.dispatcher import Dispatcher


class Collect(Logger):
    flush_seconds = 0.01

    def __init__(self):
        self.got, self.threads, self.outcomes, self.obstacle = [], set(), [], lambda step: None

    def log_metrics(self, metrics, step):
        self.threads.add(threading.current_thread())
        self.obstacle(step)
        self.got.append(step)

    def end(self, outcome):
        self.outcomes.append(outcome)


class WithEvents(Collect):
    def batch_end(self, run): ...


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    for module in (courier, background):
        monkeypatch.setattr(module, "MOST_SECONDS_BETWEEN_ATTEMPTS", 0.02)


@contextlib.contextmanager
def working(*loggers, history=None):
    """Yields the dispatcher, with `log(*steps)`, and the lists `warnings` and `notes`."""
    dispatcher = Dispatcher(loggers, Path(), Clock)
    dispatcher.log = lambda *steps: [dispatcher.send("log_metrics", {"x": 1.0}, step) for step in steps]
    dispatcher.notes = notes = []

    def describe(complain):
        return RunInfo("id", "name", Path(), 0, None, {}, 0, notes.append, complain)

    with warnings.catch_warnings(record=True, action="always", category=JComposerWarning) as dispatcher.warnings:  # noqa: SIM117
        with dispatcher.working(describe, history or {}, lambda: "finished", notes.append):
            yield dispatcher


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def fail(error):
    raise error


def test_a_logger_works_in_the_background_unless_it_handles_events():
    plain, with_events, asked = Collect(), WithEvents(), WithEvents()
    asked.background = True
    with working(plain, with_events, asked) as run:
        run.log(1, 2, 3)
    assert [threading.current_thread() in each.threads for each in (plain, with_events, asked)] == [False, True, False]
    assert [(each.got, each.outcomes) for each in (plain, with_events, asked)] == [([1, 2, 3], ["finished"])] * 3
    assert not run.warnings + run.notes


def test_a_server_that_refuses_then_stalls_then_returns_loses_nothing(monkeypatch):
    monkeypatch.setattr(background, "_ATTEMPTS", 10**6)
    logger, is_back = Collect(), threading.Event()
    logger.obstacle = lambda step: fail(ConnectionRefusedError("refused"))
    with working(logger) as run:
        run.log(1)
        until(lambda: run.log(2) and run.warnings)
        logger.obstacle = lambda step: is_back.wait()
        run.log(3, 4)
        assert not logger.got
        is_back.set()
        until(lambda: 4 in logger.got)
    assert sorted(set(logger.got)) == [1, 2, 3, 4]
    assert logger.got == sorted(logger.got)
    assert [str(each.message) for each in run.warnings] == [
        "Collect has a problem, but training continues. ConnectionRefusedError: refused."
    ]
    assert not run.notes


@pytest.mark.parametrize("kind", [Collect, WithEvents])
@pytest.mark.parametrize("error", [ValueError, ConnectionError])
def test_an_entry_that_always_fails_costs_only_itself(kind, error):
    logger = kind()
    logger.api_key = "hunter2"
    logger.obstacle = lambda step: step in (2, 3) and fail(error("hunter2 at https://me:word@host/?key=k\x1b[2J"))
    with working(logger) as run:
        run.log(1, 2, 3, 4)
        until(lambda: 4 in logger.got)
    assert logger.got == [1, 4]
    assert [str(each.message).partition("Error: ")[2] for each in run.warnings] == ["*** at https://host/."]
    assert run.notes == [f"{kind.__name__} did not get 2 step(s) of metrics."]


def test_an_upload_that_always_fails_holds_up_no_metrics(tmp_path):
    class Uploads(Collect):
        def log_file(self, path, name, step):
            raise ConnectionError("refused")

    (file := tmp_path / "file").write_text("text")
    with working(logger := Uploads()) as run:
        run.send_file(file, None, 1)
        run.log(2)
        until(lambda: 2 in logger.got)
    assert "1 file" in run.notes[0]


def test_a_stall_keeps_the_newest_entries_and_holds_up_no_other_logger(monkeypatch):
    monkeypatch.setitem(courier.KINDS, "log_metrics", ("steps", 3))
    logger, other, is_back = Collect(), Collect(), threading.Event()
    logger.obstacle = lambda step: is_back.wait()
    with working(logger, other) as run:
        for step in range(1, 10):
            run.log(step)
            until(lambda: logger.threads and step in other.got)  # noqa: B023
        is_back.set()
    assert logger.got == [1, 7, 8, 9]
    assert (len(run.warnings), run.notes) == (1, ["Collect did not get 5 steps."])


def test_a_stall_is_reported_and_given_up_on():
    logger, is_over = Collect(), threading.Event()
    logger.obstacle, logger.timeout = lambda step: is_over.wait(), 0.05
    with working(logger) as run:
        run.log(1)
        until(lambda: run.log(2) and run.warnings)
    assert "has not answered" in str(run.warnings[0].message)
    assert run.notes == ["Collect did not get 2 step(s) of metrics."]
    assert all(thread.daemon for thread in logger.threads)
    is_over.set()


def test_what_a_logger_gathered_counts_as_lost_if_it_is_never_sent():
    logger = Collect()
    logger.flush = lambda: fail(TimeoutError())
    with working(logger) as run:
        run.log(1, 2, 3)
    assert run.notes == ["Collect did not get 3 step(s) of metrics."]


@pytest.mark.parametrize("kind", [Collect, WithEvents])
def test_a_logger_that_connects_late_gets_what_it_lacks_of_the_record(kind):
    logger, answers = kind(), iter([None, None, 1])
    logger.begin = lambda run: next(answers) or fail(ConnectionError())
    with working(logger, history={"a": [(1, 0.0), (3, 0.0)], "b": [(2, 0.0), (3, 0.0)]}) as run:
        until(lambda: run.log(4) and logger.got)
    assert logger.got[:3] == [2, 3, 4]


def test_a_logger_hears_of_a_failure_and_of_nothing_when_nothing_is_logged():
    logger = Collect()
    with working(logger):
        pass
    with pytest.raises(ZeroDivisionError), working(logger) as run:
        run.log(1)
        raise ZeroDivisionError
    assert (logger.got, logger.outcomes) == ([1], ["failed"])
