import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.metrics
import torch
import torch.nn.functional as F
from flax import nnx
from sklearn.utils.class_weight import compute_class_weight

import jcomposer
from jcomposer import JComposerError
from jcomposer.metrics import EntityF1
from jcomposer.models import Classification, MultiLabel
from tests.support import assert_close, long, losses, points, tiny

RNG = np.random.default_rng(0)
SCORES = {
    "precision": sklearn.metrics.precision_score,
    "recall": sklearn.metrics.recall_score,
    "f1": sklearn.metrics.f1_score,
}


def score(metric, outputs, targets):
    state = metric.init()
    for rows in np.array_split(np.arange(len(outputs)), 3):
        state = metric.update(state, *map(np.asarray, metric.observe(outputs[rows], targets[rows])))
    return metric.compute(state)


def named(task, name):
    return task(metrics=[name]).metrics[name]


@pytest.mark.parametrize("task", [Classification, MultiLabel])
@pytest.mark.parametrize("name", SCORES)
def test_scores_by_class_and_their_averages_are_scikit_learn_s(task, name):
    logits = RNG.normal(size=(90, 6)).astype(np.float32)
    logits[:, [3, 5]] = -9  # 3 is never predicted, 4 is no label, and 5 is neither
    labels = RNG.integers(4, size=90)
    predicted = logits.argmax(-1)
    if task is MultiLabel:
        labels, predicted = np.float32(RNG.random((90, 6)) < [0.5, 0.2, 0.3, 0.3, 0, 0]), logits > 0
    for average in ("macro", "micro", "weighted"):
        expected = SCORES[name](labels, predicted, average=average, zero_division=0)
        assert score(named(task, f"{average}_{name}"), logits, labels) == pytest.approx(expected)
    each = SCORES[name](labels, predicted, labels=range(6), average=None, zero_division=0)
    by_class = named(task, f"{name}_by_class").for_classes(dict(enumerate("abcdef")))
    assert score(by_class, logits, labels) == pytest.approx(dict(zip("abcdef", each, strict=True)))


@pytest.mark.parametrize("classes", [2, 4])
def test_auroc_is_scikit_learn_s(classes):
    logits, labels = (
        RNG.normal(size=(30, classes)).astype(np.float32)[RNG.integers(30, size=90)],
        np.arange(90) % classes,
    )
    chances = torch.tensor(logits).double().softmax(-1).numpy()
    expected = sklearn.metrics.roc_auc_score(
        labels[5:], chances[5:, 1] if classes == 2 else chances[5:], multi_class="ovr"
    )
    ignored = np.where(np.arange(90) < 5, -100, labels)
    assert score(named(Classification, "auroc"), logits, ignored) == pytest.approx(expected)
    flags = np.float32(RNG.random((90, classes)) < 0.3)
    assert score(named(MultiLabel, "auroc"), logits, flags) == pytest.approx(
        sklearn.metrics.roc_auc_score(flags, logits)
    )


@pytest.mark.parametrize(
    ("true", "predicted", "expected"),
    [
        ("B-A I-A O B-B", "B-A I-A O B-B", 1),
        ("B-A I-A O B-B", "B-A O O B-B", 1 / 2),
        ("B-A I-A O B-B", "I-A I-A O I-B", 1),  # an entity may begin with I
        ("B-A I-A B-A O", "B-A I-B B-A O", 2 / 5),
        ("B-A E-A S-A S-B", "B-A E-A I-A O", 4 / 5),
        ("NOUN NOUN VERB O", "NOUN VERB VERB O", 2 / 3),
    ],
)
def test_an_entity_needs_its_type_and_both_ends(true, predicted, expected):
    names = sorted({*true.split(), *predicted.split()})
    labels, best = (np.tile([names.index(tag) for tag in tags.split()], (3, 1)) for tags in (true, predicted))
    labels, best = np.insert(labels, 1, -100, axis=1), np.insert(best, 1, 0, axis=1)  # a later sub-word
    metric = EntityF1().for_classes(dict(enumerate(names)))
    assert score(metric, np.eye(len(names))[best], labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("task", "given", "changes"),
    [
        ("classification", "balanced", {"microbatches": 3}),
        long("classification", {1: 4, "2": 0.5}, {"parallelism": {}}),
        long("multi_label", "balanced", {"microbatches": 3}),
    ],
)
def test_class_weights_are_pytorch_s(task, given, changes):
    x, y = points(16).values()
    weights = compute_class_weight("balanced", classes=np.arange(3), y=y) if given == "balanced" else [1, 4, 0.5]
    if task == "multi_label":
        y = np.float32(x[:, :3] > 0.4)
        weights = (1 - y).sum(0) / y.sum(0)
    model, theirs = nnx.Linear(6, 3, rngs=nnx.Rngs(0)), torch.nn.Linear(6, 3)
    theirs.load_state_dict({"weight": torch.tensor(np.array(model.kernel[...]).T), "bias": torch.zeros(3)})
    optimizer, expected, weights = torch.optim.SGD(theirs.parameters(), 0.5), [], torch.tensor(weights).float()
    for _ in range(3):
        logits, labels = theirs(torch.tensor(x)), torch.tensor(y)
        if task == "multi_label":
            loss = F.binary_cross_entropy_with_logits(logits, labels, pos_weight=weights)
        else:
            loss = F.cross_entropy(logits, labels, weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    spec = {task: {"class_weights": given, "metrics": ["macro_f1", "auroc"]}}
    config = tiny(model=model, task=spec, train_dataset=(x, y), val_dataset=(x, y), batch_size=16, max_duration="3ba")
    result = jcomposer.train(config | changes, optimizer={"sgd": {"lr": 0.5}}, schedulers=[])
    assert_close(losses(result), expected)
    logits = theirs(torch.tensor(x)).detach()
    chances = logits.sigmoid() if task == "multi_label" else logits.softmax(-1)
    assert result.metrics["metrics/eval/auroc"] == pytest.approx(
        sklearn.metrics.roc_auc_score(y, chances, multi_class="ovr")
    )


@pytest.mark.long
def test_under_mixup_each_label_keeps_its_own_weight():
    def run(task):
        return losses(jcomposer.train(tiny(task=task, methods=["mixup"], max_duration="3ba")))

    by_label = Classification(weights=lambda batch: jnp.array([1.0, 5.0, 0.2])[batch["y"]])
    assert_close(run(Classification(class_weights=[1, 5, 0.2])), run(by_label))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"metrics": ["macro_f"]}, "'macro_f' is unknown. Did you mean 'macro_f1'"),
        ({"metrics": ["recall"]}, "two classes.* Use macro_recall, or recall_by_class"),
        ({"class_weights": [1, 2]}, "2 class_weights, but the model has 3 classes"),
        ({"class_weights": [1, -2, 1]}, "must be 0 or more"),
        ({"class_weights": {"cat": 2}}, "class_weights.cat: is not a class of the data. Choose from: 0, 1, 2"),
    ],
)
def test_mistakes_are_refused_before_training(settings, problem):
    with pytest.raises(JComposerError, match=problem):
        jcomposer.train(tiny(task={"classification": settings}, val_dataset=points(8)))
