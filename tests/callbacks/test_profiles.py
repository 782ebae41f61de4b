"""The profiler's traces, and the page that is written when memory runs out."""

import gzip
import html
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jcomposer
from jcomposer.core.step.method import Method
from jcomposer.storage import locate
from jcomposer.utils.errors import ConfigError, JComposerWarning, RunError
from tests.parallel.test_processes import start_two
from tests.stores import s3_bucket  # noqa: F401
from tests.support import counting_compiles, finish, points, tiny


def spans(path):
    data = path.read_bytes()
    events = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def steps_in(path):
    return [int(span["name"][5:]) for span in spans(path) if re.fullmatch(r"step \d+", span["name"])]


class SortsLate(Method):
    def phase(self, step, job):
        return step >= 3

    def batch(self, context, batch):
        return batch | {"x": jnp.sort(batch["x"])} if context.phase else batch


@pytest.mark.long
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_trace_has_a_span_for_each_method_in_the_steps_where_it_works(devices):
    listed = [SortsLate(), "label_smoothing", "sam", "gradient_clipping", "lora"]
    settings = {"record_shapes": True, "with_flops": True}
    config = tiny(max_duration="1ep", methods=listed, parallelism={"fsdp": devices}, compile_cache=False)
    trainer = jcomposer.Trainer(config, callbacks={"profiler": settings})
    with jax.transfer_guard("disallow"), counting_compiles() as compiles:
        folder = trainer.fit().run_dir
    assert compiles.count("train_step") == 2

    found = spans(folder / "traces" / "rank0.5.trace.json")
    names = {"sorts_late", "label_smoothing", "sam", "gradient_clipping", "lora", "model", "optimizer"}
    assert names | {"steps", "waiting for data"} <= {span["name"] for span in found}
    (fourth,) = (span for span in found if span["name"] == "step 4")
    assert min(span["ts"] for span in found if span["name"] == "sorts_late") > fourth["ts"]
    assert fourth["args"]["flops"] > 0

    sorts = [span for span in found if span["args"].get("hlo_op", "").startswith("sort")]
    assert {span["args"]["shape"] for span in sorts} == {f"f32[{8 // devices},6]"}
    table = map(json.loads, (folder / "tables" / "profile" / "5.jsonl").read_text().splitlines())
    means = {row["name"]: row["ms_a_step"] for row in table}
    (line,) = (name for name in means if re.fullmatch(r"sort test_profiles.py:\d+ SortsLate.batch", name))
    assert means[line] == pytest.approx(sum(span["dur"] for span in sorts) / 1000 / 4 / devices)
    assert f"{means['sorts_late']:.3f}  sorts_late" in (folder / "logs" / "run.log").read_text()
    # SAM and the clipping wrap the model and the optimizer, but are not charged for them.
    products = [span for span in found if span["args"].get("scope", "").endswith("/dot_general")]
    wrappers = [span for span in found if span["name"] in ("sam", "gradient_clipping")]
    assert {(span["ts"], round(span["dur"], 3)) for span in products}.isdisjoint(
        (span["ts"], round(span["dur"], 3)) for span in wrappers
    )
    assert "<h2>Live arrays</h2>" in (folder / "traces" / "rank0.5.memory.html").read_text()
    assert list(folder.glob("traces/plugins/profile/rank0.5/*.xplane.pb"))


@pytest.mark.long
def test_the_schedule_runs_in_each_epoch_under_the_old_names_too_and_traces_are_uploaded(s3_bucket):  # noqa: F811
    old = {"tensorboard_trace_handler_dir": "out", "tensorboard_use_gzip": True, "skip": 1, "profile_memory": False}
    schedule = {"warmup": 1, "active": 2, "repeat": 0, "torch_prof_num_traces_to_keep": 2}
    remote = {"remote_file_name": s3_bucket + "/{run_name}/ba{batch}.json"}
    config = tiny(train_dataset=points(48), max_duration="9ba", run_name="run")
    jcomposer.train(config, callbacks={"pytorch_profiler": old | schedule | remote})
    kept = {path.name: steps_in(path) for path in Path("out").glob("*.*")}
    assert kept == {"rank0.6.trace.json.gz": [6], "rank0.9.trace.json.gz": [9]}
    assert len(list(Path("out/plugins/profile").iterdir())) == 2
    uploaded = locate(s3_bucket, "bucket") / "run"
    assert uploaded.names() == [f"ba{step}.trace.json.gz" for step in (4, 6, 9)]
    (uploaded / "ba4.trace.json.gz").download(first := Path("first.gz"))
    assert steps_in(first) == [3, 4]


def test_a_run_that_fails_while_recording_leaves_the_profiler_free(tmp_path):
    class Fails(jcomposer.Callback):
        def batch_end(self, run):
            assert run.step < 3

    with pytest.raises(AssertionError):
        jcomposer.train(tiny(), callbacks=["torch_profiler", Fails()])
    with jax.profiler.trace(tmp_path):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ({"profiler": {"skip_first": 4}}, "leaves none of an epoch's 5 steps"),
        ({"oom_observer": {"remote_filename": "{rnak}"}}, "Did you mean 'rank'"),
    ],
)
def test_mistakes_show_at_the_start(callback, message):
    with pytest.raises(ConfigError, match=message):
        jcomposer.Trainer(tiny(), callbacks=callback)


class Greedy(nnx.Module):
    """Needs 64 TiB in the step."""

    def __init__(self):
        self.layer = nnx.Linear(6, 1024, rngs=nnx.Rngs(0))

    def __call__(self, x):
        line = jnp.arange(2**22) * x.sum()
        return self.layer(x)[:, :3] + jnp.sort(jnp.outer(line, line))[0, 0]


def rows(page, title):
    table = page.partition(f"<h2>{html.escape(title)}</h2>")[2].partition("</table>")[0]
    return [re.findall(r"<td.*?>(.*?)</td>", row) for row in table.split("<tr>")[2:]]


@pytest.mark.long
def test_the_page_names_the_temporary_that_did_not_fit_and_the_arrays_beside_it(s3_bucket):  # noqa: F811
    held = jnp.ones((3, 12345))
    config = tiny(model=Greedy(), optimizer="adam", microbatches=1, parallelism={"fsdp": 2}, run_name="<b>&")
    observer = {"oom_observer": {"remote_filename": s3_bucket + "/oom{rank}", "max_entries": 1000}}
    with pytest.raises(RunError, match="ran out of memory"):
        jcomposer.train(config, callbacks=observer, run_dir="run")
    page = Path("run/traces/rank0_oom.html").read_text()
    assert (locate(s3_bucket, "bucket") / "oom0.html").read().decode() == page
    assert "<b>" not in page and "RESOURCE_EXHAUSTED" in page and not re.search("https?:|src=", page)

    size, _, shape, _, source = rows(page, "The step's largest temporaries")[0]
    assert (size, shape) == ("64.0 TiB", "f32[4194304,4194304]")
    assert re.fullmatch(r"test_profiles.py:\d+ Greedy.__call__", source)
    live = rows(page, "Live arrays")
    assert [f"{held.nbytes / 1024:.1f} KiB", "outside the state", "float32[3,12345]"] in live
    assert ["12.0 KiB", "params.layer.kernel", "float32[6,1024]"] in live
    assert any(re.fullmatch(r"opt_state.*mu.layer.kernel", name) for _, name, _ in live)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The run had 1 microbatches")
def test_a_run_that_goes_on_keeps_its_page_and_a_saved_shard_is_not_counted_twice():
    class Hungry(jcomposer.Callback):
        def batch_start(self, run):
            if run.step == 7 and run.train_step.job.microbatches == 1:
                assert run.state.params["layer.kernel"].addressable_shards
                jnp.zeros(2**46).block_until_ready()

    class Modest(Greedy):
        def __init__(self):
            self.layer = nnx.Linear(6, 4242, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.layer(x)[:, :3]

    config = tiny(model=Modest(), parallelism={"fsdp": 2}, save_interval="1ep")
    with pytest.warns(JComposerWarning, match="more microbatches"):
        result = jcomposer.train(config, callbacks=[Hungry(), {"oom_observer": {"max_entries": 1000}}])
    live = rows((result.run_dir / "traces" / "rank0_oom.html").read_text(), "Live arrays")
    assert any(name == "params.layer.kernel" for _, name, _ in live)
    assert not [shape for _, _, shape in live if "[6,2121]" in shape]


@pytest.mark.slow
def test_two_processes_compare_their_memory_stop_together_and_write_their_own_traces():
    script = """
import json, jcomposer
from tests.support import points, tiny
callbacks = ["speed_monitor", "lr_monitor", "memory_monitor", "system_metrics", "runtime_estimator", "oom_observer"]
callbacks += [{"profiler": {"with_stack": True}}, {"threshold_stopper": {"monitor": "accuracy", "threshold": -1}}]
config = tiny(val_dataset=points(8), eval_interval="1ep", parallelism={"fsdp": 2})
benchmark = jcomposer.train(config, run_name="benchmark", callbacks={"benchmarker": {"min_steps": 2}}).metrics
print(json.dumps(benchmark | jcomposer.train(config, run_name="run", callbacks=callbacks).metrics))
"""
    variables = lambda rank: {"RANK": rank, "WORLD_SIZE": "2", "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"}  # noqa: E731
    both = [json.loads(finish(process).splitlines()[-1]) for process in start_two(variables, "-c", script)]
    memory = [own["memory/current_allocated_mem"] for own in both]
    for rank, own in enumerate(both):
        assert own["time/batch"] == 5 and own["wall_clock_train"] > 0 and "lr-DecoupledSGDW/group0" in own
        assert [own[f"memory/current_allocated_mem_{end}"] for end in ("min", "max")] == sorted(memory)
        assert own["throughput/device/flops_per_sec"] == own["throughput/flops_per_sec"] / 2
        assert steps_in(Path(f"runs/run/traces/rank{rank}.5.trace.json")) == [2, 3, 4, 5]
