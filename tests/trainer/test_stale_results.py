"""Ways in which a run could hand back numbers, or take files, that are not its own."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerError, Task
from jcomposer.checkpoint import open_checkpoint
from jcomposer.models import Classification
from tests.support import ConvNet, StopAt, images, long, points, tiny

DIGITS = {"digits": {"limit": 16}}


def saving(**changes):
    return tiny(save_interval="1dur", run_name="run") | changes


def class_weighted(weights):
    def loss(model, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"]) * weights[batch["y"]]

    return Task(loss)


def scaling(factor):
    class Scaling(jcomposer.Method):
        def batch(self, context, batch):
            return batch | {"x": jax.jit(lambda x: x * np.full(6, factor))(batch["x"])}

    return Scaling()


def with_gradient_times(factor):
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, slope: (factor * slope,))
    return Classification(predict=lambda model, batch: scaled(model(batch["x"])))


def starting_at(value):
    return lambda rngs: nnx.Linear(6, 3, bias_init=nnx.initializers.constant(value), rngs=rngs)


@pytest.mark.parametrize(
    "settings",
    [
        lambda n: {"task": class_weighted(jnp.array([1.0, n, 1.0]))},
        lambda n: {"task": Classification(weights=lambda batch: 1 + n * batch["y"])},
        lambda n: {"model": nnx.Linear(6, 3, rngs=nnx.Rngs(n))},
        lambda n: {"methods": [scaling(n)]},
        long(lambda n: {"model": starting_at(n)}),
        long(lambda n: {"task": with_gradient_times(n)}),
    ],
    ids=["constants", "weights", "initial weights", "method", "initialiser", "gradient"],
)
def test_a_finished_run_knows_changed_python_objects_from_equal_ones(settings):
    first = jcomposer.train(saving(**settings(1)))
    assert jcomposer.train(saving(**settings(1))).metrics == first.metrics
    with pytest.raises(JComposerError, match="--restart"):
        jcomposer.train(saving(**settings(2)))


@pytest.mark.long
def test_a_changed_metric_is_evaluated_again():
    for value in (1.0, 2.0):
        task = Classification(metrics={"mine": lambda model, batch, value=value: value})
        assert jcomposer.train(saving(task=task, val_dataset=points(8))).metrics["metrics/eval/mine"] == value


@pytest.mark.long
def test_a_fine_tune_notices_that_its_source_has_moved_on():
    source = saving(run_name="source", train_dataset=DIGITS)
    tuning = source | {"run_name": None, "load_path": "runs/source", "load_weights_only": True}
    jcomposer.train(source)
    jcomposer.train(tuning)
    jcomposer.train(source, max_duration="3ep")
    with pytest.raises(JComposerError, match="started from other weights"):
        jcomposer.train(tuning)
    with pytest.raises(JComposerError, match="load_weights_only: true"):
        jcomposer.train(tuning, load_weights_only=False)
    jcomposer.train(source, max_duration="3ep", load_path="runs/source")  # where it goes on from anyway


@pytest.mark.long
@pytest.mark.parametrize("callbacks", [[], [StopAt(3)]], ids=["finished", "resumed"])
def test_a_run_does_not_stand_in_for_one_from_other_first_weights(callbacks):
    first, second = (jcomposer.train(saving(run_name=None, seed=seed)).run_dir for seed in (1, 2))
    tuning = saving(load_path=first, load_weights_only=True)
    jcomposer.train(tuning, callbacks=callbacks)
    for changes in ({"load_path": second}, {"load_path": None, "load_weights_only": False}, {"load_ignore_keys": "*"}):
        with pytest.raises(JComposerError, match=f"allow_changes: \\[{next(iter(changes))}"):
            jcomposer.train(tuning, **changes)
    assert jcomposer.train(tuning, load_path=shutil.move(first, "moved")).state.step == 10


class Rows:
    def __init__(self, changed=()):
        self.data = points()
        self.data["y"][list(changed)] = (self.data["y"][list(changed)] + 1) % 3

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return {name: column[row] for name, column in self.data.items()}


@pytest.mark.parametrize(("callbacks", "changed"), [([], [33]), long([StopAt(7)], range(8, 40))])
def test_examples_beyond_the_first_are_compared(callbacks, changed):
    config = saving(model={"mlp": {"num_classes": 3}}, train_dataset=Rows())
    jcomposer.train(config, callbacks=callbacks)
    with pytest.raises(JComposerError, match="of train_dataset differs from what this run read"):
        jcomposer.train(config, train_dataset=Rows(changed))
    assert jcomposer.train(config).state.step == 10
    jcomposer.train(config, train_dataset=Rows(changed), allow_changes=["train_dataset"])


@pytest.mark.long
@pytest.mark.parametrize("is_torch", [False, True])
def test_examples_that_draw_from_their_own_generator_resume(is_torch):
    class Noisy(Rows, pytest.importorskip("torch").utils.data.Dataset if is_torch else object):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng(0)

        def __getitem__(self, row):
            return super().__getitem__(row) | {"x": self.rng.normal(size=6)}

    config = saving(model={"mlp": {"num_classes": 3}})
    jcomposer.train(config, train_dataset=Noisy(), callbacks=[StopAt(3)])
    assert jcomposer.train(config, train_dataset=Noisy()).state.step == 10


def test_an_untrained_model_is_not_scored_under_a_misspelt_name():
    jcomposer.train(saving(run_name="baseline1"))
    with pytest.raises(JComposerError, match="Did you mean 'baseline1'"):
        jcomposer.Trainer(saving(run_name="basline1")).eval(points())
    assert jcomposer.Trainer(saving(run_name="baseline2")).eval(points())


@pytest.mark.long
def test_held_out_examples_beyond_the_first_are_scored_again():
    before, after = (jcomposer.train(saving(val_dataset=Rows(changed))) for changed in ([], [33]))
    assert after.metrics["loss/eval/total"] != before.metrics["loss/eval/total"]


@pytest.mark.long
def test_a_run_goes_on_once_its_stopper_is_more_patient():
    def stopped_at(patience):
        stopper = {"early_stopper": {"monitor": "accuracy", "min_delta": 1.0, "patience": patience}}
        config = saving(val_dataset=points(8), eval_interval="1ep", max_duration="9ep", callbacks=[stopper])
        return jcomposer.train(config).state.step

    assert stopped_at("1ep") == stopped_at("1ep") < stopped_at("3ep")


@pytest.mark.long
def test_weights_that_need_a_method_are_not_loaded_without_it():
    config = saving(model=ConvNet(), train_dataset=images(8), max_duration="1ba")
    jcomposer.train(config, methods=["weight_standardization"])
    with pytest.raises(JComposerError, match="weight_standardization rewrote"):
        jcomposer.train(config, run_name="other", load_path="runs/run", load_weights_only=True)


@pytest.mark.parametrize("restart", [False, True])
def test_another_run_s_checkpoints_in_a_shared_folder_are_left_alone(restart):
    jcomposer.train(saving(save_folder="shared"))
    with pytest.raises(JComposerError, match="holds the checkpoints of the run run"):
        jcomposer.train(saving(save_folder="shared", run_name="other"), restart=restart)
    assert open_checkpoint("runs/run").folder.name == "10"


@pytest.mark.long
def test_a_copied_run_and_a_renamed_config_leave_the_original_alone():
    jcomposer.train(saving(train_dataset=DIGITS))
    shutil.copytree("runs/run", "copy")
    assert jcomposer.train("copy", max_duration="3ep").run_dir.name == "copy"
    assert jcomposer.train("runs/run/config.yaml", run_name="other", seed=1).run_dir.name == "other"
    assert [open_checkpoint(run).folder.name for run in ("runs/run", "copy")] == ["4", "6"]


def test_evaluating_other_data_stays_out_of_the_record():
    first = jcomposer.train(saving(val_dataset=points(8)))
    trainer = jcomposer.Trainer(saving(val_dataset=points(8)))
    assert trainer.eval(points(8, seed=5))["loss/eval/total"] != first.metrics["loss/eval/total"]
    assert trainer.fit().history == first.history


@pytest.mark.long
def test_a_run_that_was_stopped_early_is_finished_until_its_length_changes():
    class Stop(StopAt):
        def batch_end(self, run):
            if run.step in self.steps:
                run.stop()

    config = saving(val_dataset=points(8), callbacks=[Stop(3)])
    first = jcomposer.train(config)
    assert first.state.step == 3
    assert jcomposer.train(config).history == first.history
    assert jcomposer.train(config, max_duration="3ep").state.step == 15


def test_a_fault_in_the_last_evaluation_does_not_cost_the_training():
    class Vector(jcomposer.metrics.CrossEntropy):
        def compute(self, state):
            return state

    with pytest.raises(JComposerError, match="metrics/eval/wrong came to"):
        jcomposer.train(
            saving(val_dataset=points(8), eval_interval="1dur", task=Classification(metrics={"wrong": Vector()}))
        )
    assert open_checkpoint("runs/run").folder.name == "10"


def test_a_loss_that_broadcasts_to_every_pair_of_rows_is_refused():
    task = Task(lambda model, batch, key: (model(batch["x"]) - batch["y"]) ** 2)
    data = {"x": points()["x"], "y": np.zeros(40)}
    with pytest.raises(JComposerError, match="every pair of rows"):
        jcomposer.Trainer(tiny(model=nnx.Linear(6, 1, rngs=nnx.Rngs(0)), task=task, train_dataset=data))


def test_a_runs_config_gives_the_model_that_the_data_sized():
    Path("text.txt").write_text("the cat sat on the mat. " * 20)
    model, text = {"gpt2": {"n_layer": 1, "n_head": 1, "n_embd": 4}}, {"lm": {"files": "text.txt", "seq_len": 8}}
    first = jcomposer.train(saving(model=model, train_dataset=text, max_duration="1ba"))
    (file := Path("runs/run/config.yaml")).write_text(file.read_text() + "# my notes\n")
    with pytest.warns(jcomposer.JComposerWarning, match="to make room"):
        assert jcomposer.train("runs/run").metrics == first.metrics
    assert Path("runs/run/config.old1.yaml").read_text().endswith("# my notes\n")
    assert jcomposer.train(file, run_name="other").run_dir.name == "other"


@pytest.mark.long
def test_a_run_notices_other_weights_in_a_folder():
    def export(seed):
        jcomposer.interop.export(jcomposer.train(tiny(seed=seed)), "weights/model.safetensors", verify=False)

    export(1), jcomposer.train(saving(load_path="weights")), export(2)
    with pytest.raises(JComposerError, match="started from other weights"):
        jcomposer.train(saving(load_path="weights"))
