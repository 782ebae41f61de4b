"""The loggers that write text or post JSON."""

import contextlib
import io
import json
import os
import pty
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import pytest
from werkzeug import Request, Response

import jcomposer
from jcomposer.core.timeline.clock import Clock
from jcomposer.loggers import CometMLLogger, InMemoryLogger, ProgressBarLogger, SlackLogger, StatusLogger, WandBLogger
from jcomposer.loggers.terminal import tapped
from tests.loggers.support import KEY, NAME, config, record
from tests.loggers.test_queue import _impatient, until, working  # noqa: F401
from tests.stores import Server

LOSS = "loss/train/total"
ESCAPED = r"../<i>x//y\x1b[31m\n"


@contextlib.contextmanager
def receiving():
    """A server that keeps what is posted, and gives the `answers` before it says ok."""

    @Request.application
    def app(request):
        if server.answers:
            return server.answers.pop(0)
        server.posts.setdefault(request.path, []).append(json.loads(request.data))
        server.logins.add(request.headers.get("Authorization"))
        return Response('{"ok": true}')

    server = Server(app)
    server.posts, server.logins, server.answers = {}, set(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield server
    server.stop()


class Prints(jcomposer.Callback):
    def batch_end(self, run):
        if run.step == 2:
            print("half", end="")
            print(" a \x1b[1mline\x1b[2J")
            run.note("noted")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run with them all."""
    memory, out, err = InMemoryLogger(), io.StringIO(), io.StringIO()
    with receiving() as server, contextlib.chdir(tmp_path_factory.mktemp("run")):
        slack = {"base_url": server.url, "channel_id": "C1", "slack_logging_api_key": "xoxb-hunter2"}
        slack |= {"include_keys": ["loss/train", "metrics/", r"\.\.", "seed"], "max_logs_per_message": 2}
        status = {"destination": f"{server.url}/{{run_name}}", "token": "hunter2", "ignore_keys": ["time/*"]}
        loggers = [memory, "tqdm", {"console": {"log_interval": "1ep", "stream": "stdout"}}, "status"]
        loggers += [{"file": {"filename": "{run_name}/{rank}.txt"}}, {"status": status}]
        settings = config(loggers=[*loggers, {"slack": slack | {"log_interval": "4ba"}}])
        settings["callbacks"].append(Prints())
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            trainer = jcomposer.Trainer(settings)
            with jax.transfer_guard("disallow"):
                result = trainer.fit()
            assert (sys.stdout, sys.stderr) == (out, err)
        return types.SimpleNamespace(
            memory=memory, out=out.getvalue(), err=err.getvalue(), server=server, result=result, home=Path.cwd()
        )


def test_in_memory(run):
    series = run.memory.get_timeseries(LOSS)
    assert list(zip(series["batch"], series[LOSS], strict=True)) == record(LOSS, run.result.run_dir)
    assert series["sample"][-1] == 80
    assert run.memory.most_recent_values == run.result.metrics
    assert run.memory.hyperparameters["run_name"] == NAME
    assert run.memory.tables["a/table"][1] == {"text": "two\nlines", "number": 2.5}


def test_the_console_prints_at_its_interval_and_escapes(run):
    lines = [line for line in run.out.splitlines() if not line.startswith("half")]
    losses = dict(run.result.history[LOSS])
    assert [line for line in lines if LOSS in line] == [f"  Train {LOSS}: {losses[step]:.4f}" for step in (1, 5, 10)]
    assert {"[batch=5/10]:", "  batch_size: 8", r"  run_name: ../<b>a/b\x1b[2J"} <= set(lines)
    assert lines[-1].startswith("  Eval ")
    assert all(line.isprintable() for line in [*lines, *run.err.splitlines()])


def test_the_file_holds_values_and_printed_lines_in_order(run):
    (file,) = run.home.glob("*/0.txt")
    lines = file.read_text().splitlines()
    wanted = ["[hyperparameter]: batch_size: 8", "[metric][batch=2]: time/batch: 2", r"[stdout]: half a line\x1b[2J"]
    wanted += ["[stderr]: noted", f"[metric][batch=3]: {ESCAPED}: 3"]
    assert [line for line in lines if line in wanted] == wanted
    assert all(line.isprintable() and line.startswith("[") for line in [*lines, "[" + file.parent.name])


def test_status_in_a_file_and_at_a_url(run):
    (path,) = (path for path in run.server.posts if "chat" not in path)
    posted, filed = run.server.posts[path], json.loads((run.result.run_dir / "logs/status.json").read_text())
    assert path.count("/") == 1
    assert [each["state"] for each in posted] == ["running"] * (len(posted) - 1) + ["finished"]
    assert filed["metrics"] == run.result.metrics
    assert posted[-1]["metrics"] == {key: x for key, x in run.result.metrics.items() if not key.startswith("time/")}
    assert (filed["run_name"], filed["training_progress"]) == (NAME, "[batch=10/10]")
    assert filed["model_initialized_time"] < filed["train_started_time"] < filed["train_finished_time"]


def test_slack(run):
    posts = run.server.posts["/chat.postMessage"]
    texts = [block["text"] for post in posts for block in post["blocks"]]
    assert {(post["channel"], len(post["blocks"]) <= 2, "<" in post["text"]) for post in posts} == {("C1", True, False)}
    assert {text["type"] for text in texts} == {"plain_text"}
    lines, losses = [line for text in texts for line in text["text"].split("\n")], dict(run.result.history[LOSS])
    assert [line for line in lines if LOSS in line] == [f"{LOSS}: {losses[step]:.4f}" for step in (1, 4, 8, 10)]
    assert ("seed: 17" in lines, sum("accuracy" in line for line in lines)) == (True, 2)
    assert lines[-1].endswith("has finished, at step 10.")


def test_tokens_reach_their_servers_and_no_file(run):
    assert run.server.logins == {"Bearer hunter2", "Bearer xoxb-hunter2"}
    assert not [path for path in run.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_printed_secrets_stay_out_of_the_file_that_trackers_get(monkeypatch):
    class Prints(jcomposer.Callback):
        def fit_end(self, run):
            print("Fetched https://me:hunter2@host/a?sig=hunter2 with", os.environ["MY_TOKEN"])

    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    result = jcomposer.train(config(loggers=["file"], callbacks=[Prints()], max_duration="1ba"))
    assert "[stdout]: Fetched https://host/a with $MY_TOKEN\n" in (result.run_dir / "logs/rank0.txt").read_text()


@pytest.mark.parametrize("login", ["", "token:x-oauth-basic@"])
def test_a_git_remote_with_a_login_is_kept_from_wandb_and_comet(login, monkeypatch):
    """Comet sends the address as it is, and wandb without the password alone."""
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "remote", "add", "origin", f"https://{login}git.invalid/repo"], check=True)
    client = mock.MagicMock(run=None, OfflineExperiment=object, **{"get_running_experiment.return_value": None})
    monkeypatch.setitem(sys.modules, "wandb", client)
    monkeypatch.setitem(sys.modules, "comet_ml", client)
    for logger in WandBLogger(), CometMLLogger():
        logger.begin(mock.Mock(folder=Path("run"), id="id", rank=0, step=0))
    assert client.init.call_args.kwargs["settings"].get("disable_git", False) == bool(login)
    assert client.ExperimentConfig.call_args.kwargs.get("log_git_metadata", True) != bool(login)


def test_slack_waits_out_a_rate_limit_and_names_a_refusal():
    with receiving() as server:
        logger = SlackLogger(["x"], lambda values, header: [values], base_url=server.url, channel_id="C1")
        logger.flush_seconds, server.answers = 0.01, [Response('{"ok": false}', 429), Response("down", 503)]
        with working(logger) as run:
            run.log(1)
            until(lambda: server.posts)
        assert (server.posts["/chat.postMessage"][0]["blocks"], run.notes) == ([{"x": 1.0}], [])

        logger.flush_seconds, server.answers = 60, [Response('{"ok": false, "error": "invalid_auth"}')] * 9
        with working(logger) as run:
            run.log(1)
        assert "Slack answered invalid_auth" in str(run.warnings[0].message)
        assert "1 notice of the run's end" in run.notes[0]


def test_status_logs_in_and_follows_no_redirect():
    with receiving() as server:
        logger = StatusLogger(server.url.replace("//", "//me:p%40ss@") + "/here")
        logger.init(types.SimpleNamespace(name="name", folder=Path()))
        server.answers = [Response("", 302, {"Location": "/elsewhere"})]
        with working(logger) as run:
            run.log(1)
    assert {request.partition("?")[0] for request in server.requests} == {"POST /here"}
    assert server.logins == {"Basic bWU6cEBzcw=="}
    assert "302" in str(run.warnings[0].message)


def test_a_missing_client_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(jcomposer.ConfigError, match=r"needs wandb. Run: pip install 'jcomposer\[wandb\]'"):
        WandBLogger().init(None)


def test_the_bar_fits_a_terminal_and_gives_way_to_other_lines(monkeypatch):
    reader, writer = pty.openpty()
    for name, value in {"COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    run = types.SimpleNamespace(step=1, last_step=2, metrics={LOSS: 1.0}, clock=Clock(), evaluator=KEY + "漢" * 50)
    bar, heard = ProgressBarLogger(), []
    with os.fdopen(writer, "w", encoding="utf-8") as terminal, contextlib.redirect_stderr(terminal):
        with tapped("stderr", heard.append):
            bar.fit_start(run)
            bar.eval_batch_start(run)
            print("other", file=sys.stderr)
        run.step = 2
        bar.batch_end(run)
        bar.close(run)
        assert sys.stderr is terminal
    sent = b""
    with contextlib.suppress(OSError), os.fdopen(reader, "rb", 0) as screen:
        while chunk := screen.read(4096):
            sent += chunk
    lines = [line.split("\r\x1b[K") for line in sent.decode().split("\r\n")]
    assert [line[-1] for line in lines] == ["other", "━" * 20 + " step 2/2  loss 1.0000", ""]
    assert all(each.isprintable() and len(each) + each.count("漢") < 80 for line in lines for each in line)
    assert "".join(heard) == "other\n"
