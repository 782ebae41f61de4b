import signal

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerError, JComposerWarning, Task
from jcomposer.checkpoint import open_checkpoint
from jcomposer.interop import to_numpy
from tests.support import ConvNet, StopAt, assert_close, assert_same_bits, images, losses, points, tiny


def saving(**changes):
    return tiny(save_interval="1ep", run_name="run") | changes


def record(result):
    return (result.run_dir / "metrics.jsonl").read_text()


def test_stopped_again_and_again_it_ends_as_an_unbroken_run():
    config = saving(model=ConvNet(), train_dataset=images(), val_dataset=images(8), microbatches=2, log_interval="2ba")
    config |= {"methods": ["mixup", {"sam": {"interval": 2}}, {"ema": {"half_life": "1ba"}}], "schedulers": "linear"}
    unbroken = jcomposer.train(config, run_name="unbroken")
    stops = (1, 3, 4, 6, 9)  # three within an epoch, one at its end, and one in the next
    for step in (*stops, 12):
        result = jcomposer.train(config, callbacks=[StopAt(*stops)])
        assert result.state.step == step
    assert_same_bits(result.state, unbroken.state)
    assert (record(result), result.history) == (record(unbroken), unbroken.history)


def test_ctrl_c_saves_and_then_interrupts():
    class CtrlC(jcomposer.Callback):
        def batch_start(self, run):
            if run.step == 2:
                signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        jcomposer.train(saving(callbacks=[CtrlC()]))
    assert open_checkpoint("runs/run").folder.name == "3"
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.long
@pytest.mark.parametrize(("first", "then"), [({"fsdp": 1}, {"replicas": 2, "fsdp": 2})])
def test_another_layout_goes_on_within_rounding(first, then):
    config = saving(model=ConvNet(), train_dataset=images(), methods=["mixup", {"ema": {"half_life": "1ba"}}])
    unbroken = jcomposer.train(config, run_name="unbroken", microbatches=2)
    jcomposer.train(config, parallelism=first, microbatches=2, callbacks=[StopAt(4)])
    result = jcomposer.train(config, parallelism=then)  # it keeps the two microbatches by itself
    assert_close((losses(result), result.state), (losses(unbroken), unbroken.state), 1e-4)


class Tabular(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed, self.norm = nnx.Embed(5, 4, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)
        self.head, self.seen = nnx.Linear(10, 2, rngs=rngs), nnx.Variable(jnp.int32(0))

    def __call__(self, numbers, category):
        self.seen[...] += len(numbers)
        return self.head(jnp.concatenate([self.norm(numbers), self.embed(category)], -1))


@pytest.mark.long
def test_a_tabular_model_with_two_inputs_and_two_losses_trains_resumes_and_reloads():
    rng = np.random.default_rng(0)
    numbers, category = rng.normal(size=(200, 6)), rng.integers(5, size=200)
    data = {"numbers": numbers, "category": category, "price": numbers[:, 0] + category, "sold": numbers[:, 1] > 0}

    def loss(model, batch, key):
        price, sold = model(batch["numbers"], batch["category"]).T
        return {"price": (price - batch["price"]) ** 2, "sold": optax.sigmoid_binary_cross_entropy(sold, batch["sold"])}

    def right(model, batch):
        return (model(batch["numbers"], batch["category"])[:, 1] > 0) == batch["sold"]

    def train(**changes):
        config = saving(model=Tabular(), task=Task(loss, {"right": right}), train_dataset=data, val_dataset=data)
        return jcomposer.train(config, batch_size=20, max_duration="6ep", optimizer=optax.adam(0.1), **changes)

    unbroken = train(run_name="unbroken")
    train(callbacks=[StopAt(25)])
    result = train()
    assert_same_bits(result.state, unbroken.state)
    assert result.state.buffers["seen"] == 1200
    assert result.metrics["metrics/eval/right"] > 0.9
    assert result.metrics["loss/eval/price"] < 0.2
    assert_close(
        result.metrics["loss/train/total"], result.metrics["loss/train/price"] + result.metrics["loss/train/sold"]
    )
    reloaded = jcomposer.load_model(result.run_dir, model=Tabular(seed=1))
    assert_same_bits(reloaded(numbers, category), result.model(numbers, category))

    with pytest.raises(JComposerError, match="Pass it from Python, as model="):
        jcomposer.load_model(result.run_dir)
    wider = Tabular()
    wider.extra = nnx.Param(jnp.zeros(2))
    with pytest.raises(JComposerError, match="Missing: extra"):
        jcomposer.load_model(result.run_dir, model=wider)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["records", "stream"])
def test_a_grain_dataset_resumes_where_it_stopped(kind):
    data = points(43)
    records = grain.MapDataset.range(43).map(lambda row: jax.tree.map(lambda x: x[row], data))
    noisy = records.seed(1).random_map(lambda row, rng: row | {"x": row["x"] + np.float32(rng.normal())})
    dataset = noisy if kind == "records" else noisy.filter(lambda row: row["x"][5] < 2).to_iter_dataset()
    config = saving(model={"mlp": {"num_classes": 3}}, train_dataset=dataset, val_dataset=records)
    unbroken = jcomposer.train(config, run_name="unbroken")
    jcomposer.train(config, callbacks=[StopAt(2)])
    result = jcomposer.train(config)
    assert result.metrics["time/epoch"] == 2
    assert_same_bits(result.state, unbroken.state)


@pytest.mark.long
def test_a_callback_s_state_and_a_random_optimizer_s_key_are_restored():
    class Count(jcomposer.Callback):
        batches = 0

        def batch_end(self, run):
            self.batches += 1

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    config, counters = saving(optimizer=optax.noisy_sgd(0.1, key=0)), [Count(), Count()]
    jcomposer.train(config, callbacks=[Count(), Count(), StopAt(3)])
    result = jcomposer.train(config, callbacks=counters)
    assert [counter.batches for counter in counters] == [10, 10]
    assert_same_bits(result.state.params, jcomposer.train(config, run_name="unbroken").state.params)


def test_a_finished_run_trains_nothing_and_restart_sets_it_aside(capsys):
    first = jcomposer.train(saving(val_dataset=points(8)))
    (first.run_dir / "notes.txt").write_text("mine")
    again = jcomposer.train(saving(val_dataset=points(8)))
    assert "trained nothing" in capsys.readouterr().err
    assert (again.metrics, again.history) == (first.metrics, first.history)
    other = jcomposer.train(saving(val_dataset=points(8, seed=3)))
    assert other.metrics["loss/eval/total"] != first.metrics["loss/eval/total"]

    fresh = jcomposer.train(saving(seed=1), restart=True)
    assert losses(fresh) != losses(first)
    assert (first.run_dir / "notes.txt").read_text() == "mine"
    assert_same_bits(to_numpy("runs/run.old1"), to_numpy(first))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": {"decoupled_sgdw": {"lr": 0.2}}}, "optimizer.decoupled_sgdw.lr: was 0.1, is now 0.2"),
        ({"train_dataset": points(seed=1)}, "train_dataset.content"),
        ({"methods": ["mixup"]}, "methods.mixup: was absent, is now listed"),
        ({"precision": "bf16"}, "precision: was fp32, is now bf16"),
        ({"max_duration": "1ep"}, "is past that"),
    ],
)
def test_a_changed_run_is_refused_and_left_untouched(change, message):
    config = (folder := jcomposer.train(saving()).run_dir) / "config.yaml"
    before = config.read_text()
    with pytest.raises(JComposerError, match=message):
        jcomposer.train(saving(**change))
    assert config.read_text() == before
    assert open_checkpoint(folder).folder.name == "10"


def test_changed_python_code_is_refused_too():
    jcomposer.train(saving(optimizer=optax.adam(0.1)))
    with pytest.raises(JComposerError, match="computes something else"):
        jcomposer.train(saving(optimizer=optax.adam(0.2)))


def test_more_microbatches_on_resume_are_reported():
    jcomposer.train(saving(callbacks=[StopAt(1)]))
    with pytest.warns(JComposerWarning, match="had 1 microbatches, and now has 4"):
        jcomposer.train(saving(microbatch_size=2))


@pytest.mark.long
def test_a_longer_run_keeps_its_timeline_unless_the_rate_is_spent():
    floor = {"linear": {"alpha_f": 0.5}}
    jcomposer.train(saving(schedulers=floor))
    assert_close(
        jcomposer.train(saving(schedulers=floor, max_duration="12ba")).history["lr"][-2:], [(11, 0.05), (12, 0.05)]
    )

    spent = saving(schedulers="linear", run_name="spent")
    jcomposer.train(spent)
    with pytest.raises(JComposerError, match=r"0% of the base learning rate.*replan: true.*resume with 5"):
        jcomposer.train(spent, max_duration="4ep")
    assert_close(jcomposer.train(spent, max_duration="4ep", replan=True).history["lr"][10], (11, 0.05))


def test_load_path_gives_the_whole_state_or_only_the_weights_and_yields_to_a_run_s_own():
    config = saving(optimizer={"adam": {"lr": 0.1}}, keep_last=None)
    source = jcomposer.train(config)
    continued = jcomposer.train(config, run_name="continued", load_path=source.run_dir / "checkpoints" / "5")
    assert losses(continued) == losses(source)[5:]

    tuning = config | {
        "run_name": "tuned",
        "load_path": source.run_dir,
        "load_weights_only": True,
        "optimizer": {"sgd": {"lr": 0.1}},
    }
    trainer = jcomposer.Trainer(tuning, callbacks=[StopAt(2)])
    assert_same_bits((trainer.state.step, trainer.state.params), (0, source.state.params))
    trainer.fit()
    assert jcomposer.Trainer(tuning).state.step == 2


@pytest.mark.long
def test_default_names_follow_what_affects_the_result():
    def name(**changes):
        return jcomposer.Trainer(tiny(train_dataset="digits") | changes).run_dir.name

    assert (
        name()
        == name(log_interval="7ba", eval_batch_size=3, callbacks="speed_monitor", parallelism={"fsdp": 2}, methods=None)
        != name(seed=1)
    )
    assert name(methods=["mixup"]) == name(methods=[jcomposer.methods.MixUp(alpha=0.2)])
    assert name(train_dataset=points()) != name(train_dataset=points())


@pytest.mark.long
def test_a_run_s_config_reruns_it_and_a_user_s_config_is_never_overwritten(tmp_path):
    config = tiny(train_dataset={"digits": {"limit": 16}}, val_dataset="digits", methods=["mixup"], schedulers="linear")
    first = jcomposer.train(config, save_interval="1ep", save_folder=tmp_path / "{run_name}")
    assert jcomposer.train(first.run_dir / "config.yaml", run_dir="again", save_folder=None).history == first.history
    assert open_checkpoint(first.run_dir).folder.local == tmp_path / first.run_dir.name / "4"
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(JComposerError, match="would overwrite"):
        jcomposer.train(config, run_dir=tmp_path)
