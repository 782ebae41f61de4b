"""Two real processes on loopback, with two simulated devices each."""

import json
import re
import shutil
import signal
import socket
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

import jcomposer
from jcomposer.checkpoint import open_checkpoint
from tests.parallel import scenarios
from tests.stores import new_s3_bucket, s3_server
from tests.support import assert_close, finish, points, python

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("processes")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_two(variables, *args, **options):
    address = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    return [python(*args, variables=address | variables(str(rank)), **options) for rank in (0, 1)]


def on_one_host(rank):
    return {"RANK": rank, "WORLD_SIZE": "2", "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    with pytest.MonkeyPatch.context() as patch:
        bucket = new_s3_bucket(patch, s3_server().url)
        processes = start_two(on_one_host, scenarios.__file__, bucket, devices=2, cwd=folder)
    try:
        errors = [process.communicate(timeout=400)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()

    def outcomes(name):
        assert (folder / f"{name}.1.json").exists(), "\n".join(errors)
        return [json.loads((folder / f"{name}.{rank}.json").read_text()) for rank in (0, 1)]

    outcomes.folder, outcomes.errors, outcomes.statuses = folder, errors, [p.returncode for p in processes]
    return outcomes


def assert_like_one_process(outcomes, config):
    alone = json.loads(json.dumps(scenarios.outcome(jcomposer.train(config, run_name="alone"))))
    assert outcomes[0]["history"] == outcomes[1]["history"]
    for outcome in outcomes:
        assert outcome["history"].keys() == alone["history"].keys()
        for key in alone:
            np.testing.assert_allclose(jax.tree.leaves(outcome[key]), jax.tree.leaves(alone[key]), 1e-4, 1e-4)


def test_they_match_one_process_and_each_reads_only_its_share(two):
    first, second = outcomes = two("sharded_language")
    assert_like_one_process(outcomes, scenarios.language())
    assert not set(first["read"]) & set(second["read"])
    assert min(len(first["read"]), len(second["read"])) >= 16


def test_a_tensor_group_across_processes_gets_the_same_rows(two):
    config = scenarios.resumable(train_dataset=scenarios.stream(0, 40), val_dataset=scenarios.stream(0, 13))
    assert_like_one_process(
        two("tensor_across_processes"), config | {"model": {"mlp": {"hidden": [512], "num_classes": 3}}}
    )


def test_streams_of_unequal_length_end_the_epoch_together_and_evaluation_counts_everything(two):
    first, second = two("unequal_streams")
    assert first == second
    assert first["history"]["time/epoch"][-1] == [10, 2]
    assert first["predicted"] == 49
    assert_close(first["singly"], first["history"]["loss/eval/total"][-1][1])
    data = jax.tree.map(lambda x: x[:49], points(96))
    b1, w1, b2, w2 = map(np.array, first["weights"])
    logits = np.maximum(data["x"] @ w1 + b1, 0) @ w2 + b2
    assert_close(
        first["history"]["loss/eval/total"][-1][1], -jax.nn.log_softmax(logits)[np.arange(49), data["y"]].mean()
    )

    order = [start + 4 * batch + row for batch in range(5) for start in (0, 20) for row in range(4)]
    same_rows = jax.tree.map(lambda x: x[order], data) | {"shuffle": False}
    alone = jcomposer.train(scenarios.tiny(model={"mlp": {"num_classes": 3}}, train_dataset=same_rows))
    assert_close(np.array(first["history"]["loss/train/total"]), np.array(alone.history["loss/train/total"]))


def test_one_process_can_pause_both_and_one_process_goes_on_from_their_checkpoint(two):
    assert two("one_process_asks") == [4, 4]
    assert [file.name for file in two.folder.glob("logged.*")] == ["logged.0"]
    assert "Resuming from" in two.errors[0]
    assert "Resuming from" not in two.errors[1]
    shutil.copytree(two.folder / "runs" / "resumable", "runs/resumable")
    resumed, unbroken = (jcomposer.train(scenarios.resumable(), run_name=name) for name in ("resumable", "unbroken"))
    assert_close((resumed.history, resumed.state), (unbroken.history, unbroken.state), 1e-4)


def test_they_resume_from_a_store_with_no_shared_disk_and_read_only_their_shards(two):
    first, second = outcomes = two("no_shared_disk")
    assert_like_one_process(outcomes, scenarios.resumable())
    assert [part for part, _ in first["parts"]] == ["00-0"]
    assert not [name for part, names in second["parts"] for name in names if part == "00-0" and "@" in name]
    assert len((two.folder / "second0" / "metrics.jsonl").read_text().splitlines()) == 10


def test_processes_that_disagree_are_refused_together(two):
    for data, seed, folder in two("refusals"):
        assert "The processes have different examples" in data
        assert "seed: 0 in process 0, 1 in this one" in seed
        assert "is not the same folder for the processes [1]" in folder


def test_when_one_crashes_the_other_ends_with_an_error(two):
    two("refusals")
    assert two.statuses[1] == -signal.SIGKILL
    assert two.statuses[0] != 0


def test_a_peer_that_is_stuck_ends_the_other_within_the_timeout_under_slurm_s_variables():
    def variables(rank):
        step = {
            "SLURM_JOB_ID": "7",
            "SLURM_STEP_ID": "0",
            "SLURM_STEP_NODELIST": "localhost",
            "SLURM_STEP_NUM_NODES": "1",
        }
        tasks = dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"], "2")
        return step | tasks | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NODEID": "0"}

    script = """
import dataclasses, time, jcomposer
world = jcomposer.parallel.initialize()
print(world.exchange(world.rank + 5), flush=True)
time.sleep(200 * world.rank)
dataclasses.replace(world, timeout=1).exchange()
"""
    waiting, stuck = start_two(variables, "-c", script)
    try:
        out, err = waiting.communicate(timeout=100)
    finally:
        stuck.kill()
        stuck.communicate()
    assert ("[5, 6]" in out, waiting.returncode) == (True, 1)
    assert "did not answer in 1 seconds" in err


def test_a_step_that_hangs_ends_the_process_within_the_timeout():
    script = """
import time, jcomposer
from jcomposer.core.step.flight import InFlight
class Hanging:
    is_deleted = is_ready = bool
    def block_until_ready(self):
        time.sleep(90)
world = jcomposer.parallel.initialize()
world.exchange()
jcomposer.parallel.initialize(timeout=1)
print("met", flush=True)
InFlight(limit=0).add(Hanging())
"""
    processes = start_two(on_one_host, "-c", script)
    outputs = [process.communicate(timeout=80) for process in processes]
    assert all(process.returncode for process in processes)
    assert any("met" in out and "have not finished a step in 1 seconds" in err for out, err in outputs)


def test_they_deal_out_the_gpus_that_both_see_and_use_a_compile_cache_only_if_they_share_it():
    script = """
import os, jax, jcomposer
from jcomposer.parallel import world
from jcomposer.trainer.process import use_compile_cache
world.may_use_gpus = lambda: True
rank = jcomposer.parallel.initialize().rank
print(jax.config.values["jax_cuda_visible_devices"])
jax.default_backend = lambda: "gpu"
for home, given in [(f"home{rank}", None), ("home", None), ("home", f"given{rank}"), ("home", "given")]:
    os.environ["XDG_CACHE_HOME"] = os.path.abspath(home)
    jax.config.update("jax_compilation_cache_dir", given)
    use_compile_cache()
    print(bool(jax.config.values["jax_compilation_cache_dir"]))
"""

    def variables(rank):
        step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "localhost", "SLURM_NODEID": "0"}
        tasks = dict.fromkeys(["SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"], "2")
        gpus = {"SLURM_GPU_BIND": "closest", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
        return step | tasks | gpus | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}

    printed = [finish(process).split()[-5:] for process in start_two(variables, "-c", script)]
    assert printed == [[gpus, "False", "True", "False", "True"] for gpus in ("0,1", "2,3")]
    assert not list(Path().rglob(".probe*"))


def test_the_manual_s_launchers_leave_time_to_save():
    page = (Path(__file__).parents[2] / "docs" / "scaling.md").read_text()
    _, job = yaml.safe_load_all(re.search(r"```text\n(apiVersion.*?)```", page, re.DOTALL)[1])
    assert job["spec"]["podReplacementPolicy"] == "Failed"
    flags = re.search(r"\| torchrun \|.*`(.*)`", page)[1].split()
    assert pytest.importorskip("torch.distributed.run").parse_args([*flags, "script.py"]).shutdown_timeout == 180


SIGNALS = """
import os, signal, jcomposer
class Preempt(jcomposer.Callback):
    def batch_end(self, run):
        if os.environ.get("RANK") == "1" and run.step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
"""


def test_sigterm_to_one_launched_process_saves_both_and_loses_no_step():
    Path("signals.py").write_text(SIGNALS)
    job = {
        "model": "mlp",
        "train_dataset": {"digits": {"limit": 64}},
        "batch_size": 8,
        "max_duration": "1ep",
        "log_interval": "1ba",
    }
    Path("job.yaml").write_text(json.dumps(job | {"run_name": "run", "callbacks": ["signals:Preempt"]}))
    launcher = python("-m", "jcomposer", "launch", "-n", "2", "--log-dir", "logs", "--", "train", "job.yaml")
    _, err = launcher.communicate(timeout=300)
    assert launcher.returncode == 128 + signal.SIGTERM, err
    assert "Stopped by SIGTERM at step 3. Saved a checkpoint" in err
    assert "step" not in Path("logs/rank1.log").read_text()
    assert open_checkpoint("runs/run").manifest.step == 3
    resumed, unbroken = (jcomposer.train(job, run_name=name, parallelism={"fsdp": 1}) for name in ("run", "unbroken"))
    assert_close(resumed.history, unbroken.history)


def test_a_single_process_opens_no_connection():
    script = """
import os, sys
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
import jax, jcomposer
assert jcomposer.parallel.initialize().size == 1 and not jax.distributed.is_initialized()
jax.devices()
"""
    finish(python("-c", script, variables={"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}))


def test_processes_pad_their_rows_to_the_same_lengths(two):
    first, second = two("unequal_lengths")
    data = {"train_dataset": scenarios.sentences(range(24)), "val_dataset": scenarios.sentences(range(11))}
    alone = jcomposer.train(scenarios.language(**data, batch_size=4))
    assert first["weights"] == second["weights"]
    for key in ("loss/train/total", "loss/eval/total", "time/token"):
        assert_close(np.array(first["history"][key]), np.array(alone.history[key]))
