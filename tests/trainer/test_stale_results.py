"""Ways in which a run could hand back numbers, or take files, that are not its own."""

import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jcomposer
from jcomposer import JComposerError, JComposerWarning, Task
from jcomposer.checkpoint import open_checkpoint
from jcomposer.models import Classification
from tests.support import StopAt, points, tiny

DIGITS = {"digits": {"limit": 16}}


def saving(**changes):
    return tiny(save_interval="1dur", run_name="run") | changes


def class_weighted(weights):
    def loss(model, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"]) * weights[batch["y"]]

    return Task(loss)


@pytest.mark.parametrize(
    "settings",
    [
        lambda n: {"task": class_weighted(jnp.array([1.0, n, 1.0]))},
        lambda n: {"task": Classification(weights=lambda batch: 1 + n * batch["y"])},
        lambda n: {"model": nnx.Linear(6, 3, rngs=nnx.Rngs(n))},
    ],
    ids=["constants", "weights", "initial weights"],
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
    with pytest.warns(JComposerWarning, match="load_path is not used"):
        jcomposer.train(source, max_duration="3ep", load_path="elsewhere")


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


def test_a_loss_that_broadcasts_to_every_pair_of_rows_warns():
    task = Task(lambda model, batch, key: (model(batch["x"]) - batch["y"]) ** 2)
    data = {"x": points()["x"], "y": np.zeros(40)}
    with pytest.warns(JComposerWarning, match="every pair of rows"):
        jcomposer.Trainer(tiny(model=nnx.Linear(6, 1, rngs=nnx.Rngs(0)), task=task, train_dataset=data))
