import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import JComposerError, make_step
from jcomposer.core.task.losses import cross_entropy
from jcomposer.methods import LabelSmoothing, MixUp
from jcomposer.methods.z_loss import ZLoss, z_loss
from jcomposer.models import Classification, MultiLabel, Regression
from tests.support import assert_close

LOGITS = np.random.default_rng(0).normal(1, 2, size=(4, 3, 5)).astype(np.float32)
LABELS = np.array([[0, 1, 2], [3, -100, -100], [4, 0, -100], [-100, -100, -100]])
SQUARES = np.log(np.exp(LOGITS).sum(-1)) ** 2


class Shift(nnx.Module):
    """Its input is its logits. Cross-entropy has no gradient for its one parameter."""

    def __init__(self):
        self.shift = nnx.Param(jnp.zeros(()))

    def __call__(self, x):
        return x + self.shift


def first_step(listed, task=None, batch=(LOGITS, LABELS)):
    step, state = make_step(Shift(), task or Classification(), optax.sgd(1.0), listed)
    state, metrics = step(state, batch)
    return state.params["shift"], {name.removeprefix("loss/train/"): value for name, value in metrics.items()}


def test_it_is_the_squared_log_normaliser_of_counted_labels_in_float32():
    assert_close(z_loss(LOGITS) * 1e4, SQUARES)
    for targets in (LABELS, jax.nn.one_hot(LABELS, 5), jax.nn.one_hot(LABELS, 5, dtype=int)):
        assert_close(z_loss(LOGITS, targets, 0.5), 0.5 * SQUARES * (LABELS >= 0))
    assert z_loss(jnp.full((1, 2), 300, jnp.float16), coefficient=1) == pytest.approx((300 + np.log(2)) ** 2)


def mean_over_counted(logits, targets):
    return cross_entropy(logits, targets).sum() / (targets >= 0).sum()


@pytest.mark.long
@pytest.mark.parametrize(
    "criterion",
    [
        cross_entropy,
        mean_over_counted,
        lambda *pair: {"a": 0.25 * cross_entropy(*pair), "b": 0.75 * cross_entropy(*pair)},
        lambda *pair: {"total": cross_entropy(*pair), "watched": 7 * cross_entropy(*pair)},
    ],
    ids=["tokens", "scalar", "parts", "total"],
)
def test_it_is_reported_and_minimised_whatever_the_form_of_the_loss(criterion):
    shift, metrics = first_step([ZLoss(0.1)], Classification(criterion=criterion))
    penalty = 0.1 * SQUARES[LABELS >= 0].mean()
    assert_close((metrics["z_loss"], metrics["total"]), (penalty, mean_over_counted(LOGITS, LABELS) + penalty))
    assert_close(shift, -0.2 * np.log(np.exp(LOGITS).sum(-1))[LABELS >= 0].mean())


@pytest.mark.long
@pytest.mark.parametrize("interpolate_loss", [False, True])
def test_it_adds_to_smoothed_and_mixed_losses(interpolate_loss):
    batch = (np.tile(LOGITS[0, 0], (4, 1)), np.arange(4))  # equal rows, which mixing leaves as they are
    others = [LabelSmoothing(), MixUp(1.0, interpolate_loss)]
    without, with_it = (first_step(listed, batch=batch)[1] for listed in (others, [ZLoss(0.1), *others]))
    assert_close((with_it["z_loss"], with_it["total"] - without["total"]), (0.1 * SQUARES[0, 0],) * 2)


@pytest.mark.parametrize("task", [Regression(), MultiLabel()])
def test_a_task_without_a_softmax_is_refused(task):
    with pytest.raises(JComposerError, match="for a softmax"):
        first_step([ZLoss()], task, (LOGITS, np.zeros_like(LOGITS)))
