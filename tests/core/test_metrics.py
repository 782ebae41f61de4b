import jax
import numpy as np
import pytest

from jcomposer import JComposerError, metrics, train
from jcomposer.core.task import losses
from jcomposer.models import Classification
from tests.reference import cases, nhwc
from tests.support import points, tiny


def over_batches(metric, case, preds=None, target=None):
    state, cuts = metric.init(), np.cumsum(case["batch_sizes"])[:-1]
    preds, target = (case["preds"], case["target"]) if preds is None else (preds, target)
    for batch in zip(np.split(preds, cuts), np.split(target, cuts), strict=True):
        state = metric.update(state, *jax.jit(metric.observe)(*batch))
    return metric.compute(state)


@cases("metrics", "accuracy", "masked_accuracy")
def test_accuracy(case):
    case.expect("value", over_batches(metrics.Accuracy(case.args.get("top_k", 1)), case))


@cases("metrics", "cross_entropy", "language_cross_entropy", "soft_cross_entropy")
def test_cross_entropy(case):
    if "value" in case:
        case.expect("value", over_batches(metrics.CrossEntropy(), case))
    else:  # Composer averages these batches' means, so only a single batch can be compared
        total, weight = metrics.CrossEntropy().observe(
            *(case[role][: case["batch_sizes"][0]] for role in ("preds", "target"))
        )
        assert total / weight == pytest.approx(case["per_batch"][0], rel=1e-5)


@cases("metrics", "perplexity")
def test_perplexity(case):
    case.expect("value", over_batches(metrics.Perplexity(), case))


@cases("metrics", "miou")
def test_mean_iou(case):
    target = np.where(case["target"] == -1, -100, case["target"])
    case.expect("value", over_batches(metrics.MeanIoU(), case, nhwc(case["preds"]), target))


@cases("metrics", "loss_")
def test_the_loss(case):
    case.expect("none", losses.cross_entropy(case["preds"], case["target"]))


def test_a_label_out_of_range_is_nan_and_not_some_other_class():
    values = losses.cross_entropy(np.zeros((4, 3)), np.array([2, 3, -1, -100]))
    np.testing.assert_allclose(values, [np.log(3), np.nan, np.nan, 0], rtol=1e-6)


def test_a_column_of_outputs_does_not_broadcast_against_targets():
    np.testing.assert_array_equal(losses.squared_error(np.array([[1.0], [2.0]]), np.array([1.0, 4.0])), [0, 4])
    with pytest.raises(JComposerError, match="do not fit"):
        losses.squared_error(np.zeros((2, 2)), np.zeros(2))


@pytest.mark.parametrize(
    "metric",
    [metrics.Accuracy(), metrics.Accuracy(2), metrics.MeanIoU(), metrics.Dice(), metrics.MatthewsCorrelation()],
    ids=lambda metric: type(metric).__name__,
)
@pytest.mark.parametrize("labels", [[0, 0], [0, 1]])
def test_outputs_that_are_nan_are_never_right(metric, labels):
    logits = np.where(np.eye(3)[[labels]], np.nan, 0)  # where argmax finds the label
    assert metric.compute(metric.update(metric.init(), *jax.jit(metric.observe)(logits, np.array([labels])))) <= 0


def test_nan_is_no_true_negative():
    assert metrics.BinaryAccuracy().observe(np.array([np.nan, -1, np.nan]), np.array([0, 0, 1])) == (1, 3)
    f1 = metrics.F1()
    assert f1.compute(np.stack(f1.observe(np.array([[0, 1], [np.nan] * 2]), np.array([1, 0])))) == 2 / 3


@pytest.mark.parametrize("metric", [metrics.Accuracy(), metrics.MeanIoU(), metrics.MatthewsCorrelation()])
def test_shapes_that_would_score_as_right_are_refused(metric):
    with pytest.raises(JComposerError, match="Use BinaryAccuracy"):
        metric.observe(np.ones((4, 1)), np.zeros((4, 1)))
    with pytest.raises(JComposerError, match=r"need labels of shape \(4,\), not \(4, 1\)"):
        metric.observe(np.eye(4), np.arange(4)[::-1, None])


def test_a_metric_that_computes_a_dict_logs_each_part():
    class Shares(metrics.Accuracy):
        def compute(self, state):
            return {"right": super().compute(state), "wrong": 1 - super().compute(state)}

    task = Classification(metrics={"accuracy": metrics.Accuracy(), "shares": Shares()})
    logged = train(tiny(task=task, val_dataset=points(8), max_duration="1ba")).metrics
    accuracy = logged["metrics/eval/accuracy"]
    assert (logged["metrics/eval/shares/right"], logged["metrics/eval/shares/wrong"]) == (accuracy, 1 - accuracy)
