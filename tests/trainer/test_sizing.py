"""`microbatch_size: auto`, running out of memory, and `jcomposer plan`."""

import json
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.cli.rendering import render_forecast
from jcomposer.config.resolve import resolve
from jcomposer.core.step.step import Step
from jcomposer.parallel import World
from jcomposer.parallel.memory import compiled_bytes, parse_bytes
from jcomposer.trainer import sizing
from jcomposer.trainer.plan import plan_run
from tests.support import (
    StopAt,
    assert_close,
    assert_same_bits,
    counting_compiles,
    finish,
    images,
    losses,
    points,
    python,
    tiny,
)

LIMIT = 3 * 2**20


def wide(**changes):
    """Its activations take 16 KiB an example in each of a few buffers."""
    return (
        tiny(model={"mlp": {"hidden": [4096]}}, train_dataset=points(256), batch_size=256, max_duration="2ba") | changes
    )


def needs(config):
    figures = jcomposer.plan(config, 8)
    return sum(figures["exact"].values()) + figures["estimated"]["activations"]


@pytest.mark.long
def test_auto_takes_the_largest_size_that_fits_for_training_and_evaluation():
    class Sizes(jcomposer.Callback):
        def eval_batch_start(self, run):
            self.rows, self.count = (
                max(len(run.batch["x"]), getattr(self, "rows", 0)),
                run.train_step.job.microbatches,
            )

    whole = jcomposer.train(wide(val_dataset=points(500)))
    fitted = jcomposer.train(
        wide(val_dataset=points(500), eval_batch_size=500, memory_limit="3MiB", callbacks=[sizes := Sizes()])
    )
    assert needs(wide(microbatches=sizes.count)) <= LIMIT < needs(wide(microbatches=sizes.count - 1))
    assert 256 / sizes.count < sizes.rows < LIMIT / 2**14
    assert_close(fitted.history, whole.history)


@pytest.mark.long
def test_it_is_sized_for_the_largest_phase_and_compiles_that_once():
    class Pooled(nnx.Module):
        def __init__(self, rngs):
            self.pixels, self.head = nnx.Linear(3, 128, rngs=rngs), nnx.Linear(128, 4, rngs=rngs)

        def __call__(self, x):
            return self.head(jnp.tanh(self.pixels(x)).mean((1, 2)))

    class Check(jcomposer.Callback):
        def fit_start(self, run):
            step = run.train_step
            self.needs = [compiled_bytes(step.trace(step.job.batch, done).lower().compile()) for done in (0, 3)]

    resizing = {"progressive_resizing": {"initial_scale": 0.25, "buckets": 2}}
    config = tiny(model=Pooled, train_dataset=images(32), batch_size=32, max_duration="4ba", methods=[resizing])
    trainer = jcomposer.Trainer(config, memory_limit=LIMIT, callbacks=[check := Check()])
    with counting_compiles() as compiles:
        trainer.fit()
    assert 4 * check.needs[0] < check.needs[1] <= LIMIT
    assert compiles.count("train_step") == 1  # the small phase


@pytest.mark.long
def test_a_size_whose_trial_step_fails_is_passed_over(monkeypatch):
    tried = []

    def try_out(step, batch, done):
        tried.append(step.job.microbatches)
        if len(tried) == 1:
            jnp.zeros(2**46).block_until_ready()

    monkeypatch.setattr(Step, "try_out", try_out)
    trainer = jcomposer.Trainer(wide(memory_limit=LIMIT))
    assert tried[0] < tried[1] == trainer.train_step.job.microbatches


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"memory_limit": "200KiB", "optimizer": "adam"},
            r"fit in 200.0 KiB.*\n  optimizer state: 320.0 KiB\n  parameters: 160.0 KiB.*such as sgd",
        ),
        (
            {"memory_limit": LIMIT, "microbatch_size": 256},
            "256 example.*\n  activations and gradients.*Try microbatch_size: auto",
        ),
        ({"memory_limit": "2 gigs"}, "is not a size"),
    ],
)
def test_when_nothing_fits_the_error_says_what_takes_the_memory(changes, message):
    with pytest.raises(JComposerError, match=f"(?s)memory_limit: .*{message}"):
        jcomposer.Trainer(wide(**changes))


def test_sizes():
    assert [parse_bytes(text) for text in ("2GiB", "1.5 mb", "4096B", 4096)] == [2**31, 1_500_000, 4096, 4096]


@pytest.mark.long
def test_several_processes_compile_no_size_whose_kernels_could_not_be_timed(monkeypatch):
    """The hidden layer of 256 rows takes 4 MiB, and that of 128 rows, twice over, as well."""
    compiled, need = [], sizing._Search._need
    monkeypatch.setattr(World, "exchange", lambda self, value=None: [value])
    monkeypatch.setattr(sizing._Search, "_need", lambda self, n: compiled.extend({n} - {*self.needs}) or need(self, n))
    plan = plan_run(resolve(jcomposer.load(wide())), "run")
    together = sizing.fit_to_memory(plan, LIMIT, World(size=2))
    assert min(compiled) > 2
    assert together.manifest.microbatches == sizing.fit_to_memory(plan, LIMIT).manifest.microbatches


def test_a_refusal_on_a_gpu_names_the_pool_that_could_be_larger(monkeypatch):
    plan = plan_run(resolve(jcomposer.load(wide())), "run")
    monkeypatch.setitem(vars(plan.step.layout), "device", SimpleNamespace(platform="gpu"))
    monkeypatch.setattr("jcomposer.parallel.memory.is_simulated", lambda device: False)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    with pytest.raises(JComposerError, match="Try XLA_CLIENT_MEM_FRACTION=0.9 in the environment"):
        sizing.fit_to_memory(plan, 2**10)


class Hungry(jcomposer.Callback):
    """Asks the device for 256 TiB at step 7, unless the batch is split."""

    batches = 0

    def batch_start(self, run):
        self.batches += 1
        if run.step == 7 and run.train_step.job.microbatches == 1:
            jnp.zeros(2**46).block_until_ready()

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


@pytest.mark.parametrize(("interval", "step"), [("1ep", 5), (None, 0)])
@pytest.mark.long
def test_after_running_out_of_memory_it_goes_on_from_its_checkpoint_with_more_microbatches(interval, step):
    with pytest.warns(JComposerWarning, match=f"ran out of memory near step 7.*back to step {step}"):
        result = jcomposer.train(tiny(save_interval=interval, callbacks=[hungry := Hungry()]))
    assert_close(losses(result), losses(jcomposer.train(tiny())))
    assert hungry.batches == 10
    assert [json.loads(line)["step"] for line in (result.run_dir / "metrics.jsonl").open()] == list(range(1, 11))


def test_a_size_that_the_user_gave_is_not_changed():
    with pytest.raises(JComposerError, match="ran out of memory.*set microbatch_size: auto"):
        jcomposer.train(tiny(microbatches=1, callbacks=[Hungry()]))


@pytest.mark.long
def test_a_resumed_run_keeps_its_count_when_more_memory_would_allow_fewer():
    config = wide(save_interval="1ba", run_name="run")
    jcomposer.train(config, memory_limit=LIMIT, callbacks=[StopAt(1)])
    assert_same_bits(
        jcomposer.train(config).state, jcomposer.train(config, memory_limit=LIMIT, run_name="unbroken").state
    )


@pytest.mark.long
def test_the_plan_s_state_and_compiles_are_those_of_the_real_run():
    config = wide(
        val_dataset=points(300), optimizer="adam", methods=[{"ema": {"half_life": "1ba"}}], max_duration="5ba"
    )
    config |= {"parallelism": {"replicas": 2, "fsdp": 2, "tensor": 2}}
    figures = jcomposer.plan(config, 8)
    with counting_compiles() as compiles:
        state = jcomposer.train(config).state

    def held(part):
        return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(part))

    assert list(figures["exact"].values())[:3] == [held(state.params), held(state.opt_state), held(state.methods)]
    assert sum(figures["exact"].values()) == held(state)
    assert list(figures["compiles"].values()) == [
        compiles.count(name) for name in ("_initial_state", "train_step", "_observations")
    ]
    assert figures["layouts"]["fc1.kernel"]["shard"] == list(
        state.params["fc1.kernel"].addressable_shards[0].data.shape
    )
    assert "6/fsdp x 4096/tensor  fc1 is colwise" in render_forecast(figures)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_it_plans_seven_billion_parameters_on_64_devices_in_little_memory(tmp_path):
    (tmp_path / "text.txt").write_text("x" * 2048 * 64)
    model = {"gpt2": {"n_layer": 32, "n_head": 32, "n_embd": 4096, "n_positions": 2048, "vocab_size": 50304}}
    config = {"model": model, "train_dataset": {"lm": {"files": "text.txt", "seq_len": 2048}}, "optimizer": "adamw"}
    config |= {"batch_size": 64, "max_duration": "10ba", "activation_checkpointing": True}
    (tmp_path / "big.yaml").write_text(json.dumps(config))
    # `getrusage` would count the peak of the process that started it.
    status = "open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]"
    peak = f"import atexit; atexit.register(lambda: print({status}))"
    script = f"{peak}; from jcomposer.cli import main; main('plan big.yaml --devices 64 --json'.split())"
    text, _, kibibytes = finish(python("-c", script, cwd=tmp_path)).strip().rpartition("\n")
    figures = json.loads(text)
    assert np.isclose(figures["parameters"], 6.66e9, rtol=0.01)
    assert np.isclose(figures["exact"]["optimizer_state"], 8 * figures["parameters"] / 64, rtol=1e-3)
    assert figures["estimated"]["activations"] < 16 * 2**30
    assert figures["estimated"]["collectives"]["all-gather"]["bytes"] > 1.9 * 4 * figures["parameters"]
    assert int(kibibytes) < 4 * 2**20
