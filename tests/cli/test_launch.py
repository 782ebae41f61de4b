import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from jcomposer import JComposerError
from jcomposer.cli import launch as module
from jcomposer.cli.launch import LAUNCH_SETTINGS, launch
from tests.support import python

LAUNCHER = """
import sys, typer
from jcomposer.cli.launch import LAUNCH_SETTINGS, launch
assert "jax" not in sys.modules
app = typer.Typer(pretty_exceptions_enable=False)
app.command(context_settings=LAUNCH_SETTINGS)(launch)
app()
"""
# Notes each signal in a file, and runs the code that it is given for its rank once all ranks are up.
RANK = """
import os, signal, sys, time
rank = int(os.environ["RANK"])
def note(name, text=""):
    with open(name, "a") as file: print(text, file=file)
def until(name):
    while not os.path.exists(name): time.sleep(0.01)
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: note(f"signals{rank}", number))
note(f"pid{rank}", os.getpid())
for other in range(len(sys.argv) - 1): until(f"pid{other}")
exec(sys.argv[1 + rank])
"""
FOREVER = "time.sleep(60)"
NODES = "-n 2 --world_size 6 --master_addr a --master_port 7"


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "BASE_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


@pytest.fixture
def plan(monkeypatch):
    """The command and the ranks that some arguments would start."""
    app, planned = typer.Typer(), []
    app.command(context_settings=LAUNCH_SETTINGS)(launch)
    monkeypatch.setattr(module, "supervise", lambda command, ranks, grace: planned.append((command, ranks)) or 0)

    def plan(args, **env):
        result = CliRunner().invoke(app, args, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return planned.pop()

    return plan


@pytest.fixture
def start():
    """Starts a real launcher, with a piece of code for each rank."""
    started = []

    def start(*codes, flags=""):
        Path("rank.py").write_text(RANK)
        args = ["-n", len(codes), *flags.split(), "rank.py", *codes]
        started.append(python("-c", LAUNCHER, *args, start_new_session=True))
        return started[-1]

    yield start
    for launcher in started:
        launcher.kill()
        launcher.communicate()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def noted(name):
    return [int(word) for word in Path(name).read_text().split()] if Path(name).exists() else []


def is_gone(name):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(*noted(name))], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


def ended(launcher):
    _, err = launcher.communicate(timeout=30)
    return launcher.returncode, err


@pytest.mark.parametrize(
    ("args", "command"),
    [
        ("-n 2 -- train a.yaml --restart", [sys.executable, "-m", "jcomposer", "train", "a.yaml", "--restart"]),
        ("my.py -n 3 --help", [sys.executable, "my.py", "-n", "3", "--help"]),
        ("--module_mode my.module -v", [sys.executable, "-m", "my.module", "-v"]),
        ("-c sh -c true", ["sh", "-c", "true"]),
    ],
)
def test_what_is_run(plan, args, command):
    Path("my.py").touch()
    assert plan(args)[0] == command


def test_one_node_has_a_process_for_each_gpu_on_loopback(plan):
    assert len(plan("train")[1]) == 1
    ranks = plan("train", CUDA_VISIBLE_DEVICES="2,3,5")[1]
    assert [rank.number for rank in ranks] == [0, 1, 2]
    ((host, port),) = {(rank.variables["MASTER_ADDR"], rank.variables["MASTER_PORT"]) for rank in ranks}
    assert host == "127.0.0.1" and int(port) > 0


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (f"{NODES} --node_rank 2", {"WORLD_SIZE": "9"}),
        ("--nproc 2 --world-size 6 --master-addr a --master-port 7 --base-rank 4", {}),
        ("", {"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "6", "MASTER_ADDR": "a", "MASTER_PORT": "7", "NODE_RANK": "2"}),
    ],
)
def test_ranks_get_composer_s_variables(plan, flags, env):
    first, second = plan(f"{flags} --stdout o{{rank}}-{{node_rank}} --stderr e{{local_rank:02}} train", **env)[1]
    assert (first.number, first.stdout, first.stderr) == (4, None, None)
    assert (second.stdout, second.stderr) == (Path("o5-2"), Path("e01"))
    assert second.variables == {
        "RANK": "5",
        "WORLD_SIZE": "6",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "2",
        "NODE_RANK": "2",
        "MASTER_ADDR": "a",
        "MASTER_PORT": "7",
        "PYTHONUNBUFFERED": "1",
    }


def test_unequal_nodes_and_the_mosaicml_platform(plan):
    env = {"MOSAICML_LOG_DIR": "logs", "MOSAICML_GPU_LOG_FILE_PREFIX": "gpu_"}
    ranks = plan(f"{NODES} --base_rank 3 --node_rank 1 train", **env)[1]
    assert [(rank.number, rank.stdout) for rank in ranks] == [(3, None), (4, Path("logs/gpu_1.txt"))]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("-m -c a", "exclude each other"),
        ("missing.py", "no script missing.py"),
        ("a.yaml", "Put `train` before"),
        ("python my.py", "Leave out `python`"),
        ("-n 4 --world_size 2 train", "4 or more"),
        ("-n 2 --node_rank 1 train", "Give --world-size"),
        ("-n 2 --world_size 4 --node_rank 1 train", "--master-addr"),
        (f"{NODES} train", "--node-rank or --base-rank"),
        (f"{NODES} --base_rank 3 train", "need both"),
        (f"{NODES} --node_rank 3 train", "rank 7"),
        ("--stdout {host}.log train", "--stdout {host}.log.*{local_world_size}"),
    ],
)
def test_bad_flags_are_named(plan, args, message):
    with pytest.raises(JComposerError, match=message):
        plan(args)


def test_rank_0_keeps_the_terminal_and_the_others_have_logs(start):
    launcher = start(*["print('out', rank); print('err', rank, file=sys.stderr)"] * 3)
    out, err = launcher.communicate(timeout=30)
    (folder,) = Path("runs").iterdir()
    assert (launcher.returncode, out, err.count(str(folder))) == (0, "out 0\n", 1)
    logs = {log.name: log.read_text() for log in folder.iterdir()}
    assert logs == {"rank1.log": "out 1\nerr 1\n", "rank2.log": "out 2\nerr 2\n"}


def test_a_failure_ends_the_others_and_their_children(start):
    Path("rank1.log").write_text("an earlier run\n")
    forks = f"os.fork() or note('child', os.getpid()); {FOREVER}"
    fails = "until('child'); print('\\x1b[2Jbroken'); sys.exit(3)"
    status, err = ended(start(forks, fails, flags="--grace 0.5 --log-dir ."))
    assert status == 3
    assert err.endswith("Rank 1 exited with status 3.\nThe end of rank1.log:\n  \\x1b[2Jbroken\n")
    assert Path("rank1.log").read_text().startswith("an earlier run")
    assert noted("signals0") == [signal.SIGTERM] * 2
    eventually(lambda: is_gone("pid0") and is_gone("child"))


def test_the_status_is_that_of_the_first_to_fail(start):
    status, err = ended(start("until('signals0'); sys.exit(1)", "os.kill(os.getpid(), 9)"))
    assert status == 137
    assert "Rank 1 was killed by signal 9" in err


def test_a_rank_that_saved_and_stopped_is_no_failure(start):
    status, err = ended(start("sys.exit(143)", FOREVER, flags="--grace 0.3"))
    assert (status, noted("signals1")) == (143, [])
    assert "Killing rank 1" in err
    assert "Rank 0 exited" not in err


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_forwarded_once_and_saving_may_take_long(start, sent):
    saves = "until(f'signals{rank}'); time.sleep(0.3 * rank); note(f'saved{rank}', 1); sys.exit(143)"
    launcher = start(saves, saves, flags="--grace 0")
    eventually(lambda: noted("pid0") and noted("pid1"))
    os.killpg(launcher.pid, sent)  # as a terminal does
    assert ended(launcher)[0] == 128 + sent
    assert noted("signals0") == noted("signals1") == [sent]
    assert noted("saved1")


def test_a_failed_save_is_reported(start):
    launcher = start("until('signals0'); sys.exit(2)", FOREVER, flags="--grace 0.3")
    eventually(lambda: noted("pid0") and noted("pid1"))
    launcher.terminate()
    status, err = ended(launcher)
    assert (status, noted("signals1")) == (2, [signal.SIGTERM])
    assert "Rank 0 exited with status 2" in err


def test_a_second_signal_kills(start):
    launcher = start(FOREVER)
    for name in ("pid0", "signals0"):
        eventually(lambda name=name: noted(name))
        launcher.terminate()
    assert ended(launcher)[0] == 143
    assert is_gone("pid0")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent has died")
def test_ranks_die_with_the_launcher(start):
    launcher = start(FOREVER, FOREVER)
    eventually(lambda: noted("pid0") and noted("pid1"))
    launcher.kill()
    eventually(lambda: is_gone("pid0") and is_gone("pid1"))


def test_a_log_that_cannot_be_written_ends_the_ranks_already_started(start):
    status, err = ended(start(FOREVER, FOREVER, flags="--log-dir rank.py/logs"))
    assert status != 0
    assert "Cannot write rank.py/logs/rank1.log" in err
