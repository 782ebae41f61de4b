import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax
from scipy.stats import spearmanr

import jcomposer
from jcomposer import Evaluator, JComposerError, Task
from jcomposer.models import Regression
from tests.support import ConvNet, assert_close, images, long, points, tiny


@pytest.mark.parametrize(("count", "devices"), [long(101, 1), (101, 4), long(3, 4)])
def test_each_example_counts_once(count, devices):
    data = points(count, seed=1)
    trainer = jcomposer.Trainer(tiny(val_dataset=data, eval_batch_size=16, parallelism={"fsdp": devices}))
    logits = np.asarray(trainer.model(data["x"]))
    cross_entropy = -log_softmax(logits, -1)[np.arange(count), data["y"]].mean()
    expected = {"metrics/eval/accuracy": (logits.argmax(-1) == data["y"]).mean()}
    assert_close(
        trainer.eval(), expected | dict.fromkeys(["metrics/eval/cross_entropy", "loss/eval/total"], cross_entropy)
    )
    assert_close([trainer.predict(), trainer.predict(data["x"])], [logits] * 2)


@pytest.mark.long
def test_it_drops_nothing_and_normalises_with_the_running_statistics():
    data = images(8)
    trainer = jcomposer.Trainer(tiny(model=ConvNet(), train_dataset=data, val_dataset=data))
    logits = np.asarray(trainer.model(data["image"]))
    assert_close(trainer.predict(), logits)
    assert_close(trainer.eval()["loss/eval/total"], -log_softmax(logits, -1)[np.arange(8), data["label"]].mean())


class Spearman:
    def init(self):
        return []

    def update(self, state, outputs, targets):
        return [*state, *zip(outputs[:, 0], targets, strict=True)]

    def compute(self, state):
        return spearmanr(state).statistic


def test_own_metrics_and_a_scalar_loss_see_no_padding():
    data = {"x": points(21)["x"], "y": points(21)["x"].sum(-1)}
    task = Task(
        loss=lambda model, batch, key: ((model(batch["x"])[:, 0] - batch["y"]) ** 2).mean(),
        metrics={"rank": Spearman(), "error": lambda model, batch: abs(model(batch["x"])[:, 0] - batch["y"])},
    )
    model = nnx.Linear(6, 1, rngs=nnx.Rngs(0))
    results = jcomposer.Trainer(tiny(model=model, task=task, train_dataset=data, val_dataset=data)).eval()
    errors = np.asarray(model(data["x"]))[:, 0] - data["y"]
    expected = {"metrics/eval/rank": spearmanr(errors + data["y"], data["y"]).statistic}
    assert_close(results, expected | {"loss/eval/total": (errors**2).mean(), "metrics/eval/error": abs(errors).mean()})


def test_evaluators_have_their_own_metrics_batch_sizes_and_intervals():
    class Sizes(jcomposer.Callback):
        seen = set()  # noqa: RUF012

        def eval_batch_start(self, run):
            self.seen.add((run.evaluator, len(run.batch["x"])))

    often = {
        "label": "often",
        "dataset": points(6),
        "eval_interval": "4ba",
        "eval_batch_size": 3,
        "metric_names": ["Acc"],
    }
    top2 = Evaluator(points(8), "top", metrics={"top2": jcomposer.metrics.Accuracy(2)})
    result = jcomposer.train(tiny(val_dataset=[often, top2, points(8)], eval_first=True, callbacks=[Sizes()]))
    steps = {key: [step for step, _ in pairs] for key, pairs in result.history.items() if key.startswith("metrics/")}
    assert steps == {
        "metrics/often/accuracy": [0, 4, 8, 10],
        "metrics/top/top2": [0, 5, 10],
        "metrics/eval2/accuracy": [0, 5, 10],
        "metrics/eval2/cross_entropy": [0, 5, 10],
    }
    assert Sizes.seen == {("often", 3), ("top", 8), ("eval2", 8)}


def test_a_run_needs_no_evaluator():
    trainer = jcomposer.Trainer(tiny())
    assert not [key for key in trainer.fit().metrics if "eval" in key]
    with pytest.raises(JComposerError, match="nothing to evaluate"):
        trainer.eval()
    data = points(8, seed=1)
    assert trainer.eval(data)["metrics/eval/accuracy"] == (trainer.predict(data).argmax(-1) == data["y"]).mean()


@pytest.mark.long
@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_the_other_built_in_tasks_learn(task):
    x = points(64)["x"]
    data = {"x": x, "y": x[:, 0] if task == "regression" else (x[:, :2] > 0).astype(int)}
    config = tiny(task=task, train_dataset=data, val_dataset=data, eval_first=True, max_duration="8ep")
    history = jcomposer.train(config, optimizer={"adam": {"lr": 0.05}}).history["loss/eval/total"]
    assert history[-1][1] < 0.3 * history[0][1]


def test_segmentation_learns_and_ignores_unlabelled_pixels():
    x = np.random.default_rng(0).normal(size=(16, 4, 4, 3)).astype(np.float32)
    data = {"image": x, "label": np.where(x.max(-1) > 0, x.argmax(-1), -100)}
    config = tiny(model=nnx.Linear(3, 3, rngs=nnx.Rngs(0)), task="segmentation", train_dataset=data, val_dataset=data)
    assert (
        jcomposer.train(config, optimizer={"adam": {"lr": 0.2}}, max_duration="15ep").metrics["metrics/eval/mean_iou"]
        > 80
    )


def test_a_broken_metric_fails_before_the_training():
    data = {"x": points()["x"], "y": points()["x"][:, 0]}
    task = Regression(metrics={"wrong": lambda model, batch: batch["x"].mean(0)})
    with pytest.raises(JComposerError, match="metrics/eval/wrong"):
        jcomposer.Trainer(tiny(task=task, train_dataset=data, val_dataset=data))
