import jax
import numpy as np
import pytest
from scipy.special import softmax

from jcomposer import metrics
from jcomposer.core.task import losses
from jcomposer.core.task.task import Blend
from jcomposer.methods.label_smoothing import smooth_labels
from jcomposer.models import SigmoidClassification
from tests.reference import cases, nhwc

LOGITS = np.array([[2, -1, 0.5], [0, 1, -3]], np.float32)


def dice(*batches):
    metric, state = metrics.Dice(), metrics.Dice().init()
    for batch in batches:
        state = metric.update(state, *jax.device_get(jax.jit(metric.observe)(*batch)))
    return metric.compute(state)


@cases("metrics", "dice")
def test_dice_is_composer_s_however_the_slices_are_batched(case):
    """Composer takes each batch for a volume."""
    logits, labels = nhwc(case["preds"]), case["target"]
    volume = np.repeat(np.arange(len(case["batch_sizes"])), case["batch_sizes"])
    shuffled = np.array_split(np.random.RandomState(0).permutation(len(volume)), 2)
    case.expect("value", dice(*((logits[rows], metrics.Slices(labels[rows], volume[rows])) for rows in shuffled)))


def test_a_class_that_a_volume_lacks_scores_all_or_nothing():
    labels = np.array([[1, 1, 0, -100], [1, 1, 0, 0]])
    logits = np.eye(3)[np.array([[1, 0, 0, 2], [1, 1, 2, 0]])]
    assert dice((logits[:1], labels[:1]), (logits[1:], labels[1:])) == pytest.approx(100 * np.mean([2 / 3, 1, 1, 0]))


def test_soft_dice_sums_over_the_batch_and_leaves_out_the_background_and_ignored_pixels():
    rng = np.random.RandomState(0)
    logits, labels = rng.randn(2, 5, 5, 3), rng.choice([0, 1, 2, -100], (2, 5, 5))
    predicted, true = softmax(logits[labels >= 0], -1), labels[labels >= 0]
    scores = [2 * predicted[true == c, c].sum() / (predicted[:, c].sum() + (true == c).sum()) for c in (1, 2)]
    assert jax.jit(losses.soft_dice)(logits, labels) == pytest.approx(1 - np.mean(scores), rel=1e-5)


def test_binary_cross_entropy_has_composer_s_scale():
    values = jax.jit(losses.one_vs_rest_cross_entropy)(np.vstack([LOGITS, LOGITS[:1]]), np.array([0, 2, -100]))
    np.testing.assert_allclose([np.mean(values[:2]), values[2]], [3.2346, 0], atol=1e-4)


def test_binary_cross_entropy_takes_smoothed_and_mixed_labels():
    own, partner = np.array([0, 2]), np.array([1, 0])

    @jax.jit
    def loss(targets):
        task = SigmoidClassification(criterion=lambda x, y: losses.one_vs_rest_cross_entropy(x, smooth_labels(x, y)))
        return task.losses(lambda x: x, (LOGITS, targets), None)

    mixed = 0.7 * np.eye(3)[own] + 0.3 * np.eye(3)[partner]
    expected = (np.logaddexp(0, LOGITS) - LOGITS * (0.9 * mixed + 0.1 / 3)).sum(-1)
    np.testing.assert_allclose([loss(mixed), loss(Blend(own, partner, np.full(2, 0.3)))], [expected] * 2, rtol=1e-5)
