import numpy as np
import optax
import pytest

from jcomposer import JComposerError, Task, functional as CF, make_step
from jcomposer.core.task.losses import cross_entropy
from jcomposer.methods import LabelSmoothing
from jcomposer.models import Regression
from tests.reference import cases, nchw, nhwc
from tests.support import ConvNet, images


@cases("label_smoothing")
def test_equals_composer(case):
    logits = nhwc(case["logits"])
    smoothed = CF.smooth_labels(logits, case["target"], **case.args)
    case.expect("smoothed", nchw(smoothed))
    case.expect("loss", cross_entropy(logits, smoothed).mean())


def test_an_ignored_label_stays_ignored():
    np.testing.assert_allclose(CF.smooth_labels(np.zeros((2, 2)), np.array([-100, 1]), 0.2), [[0, 0], [0.1, 0.9]], 1e-6)


@pytest.mark.parametrize(
    ("task", "reason"),
    [(Task(lambda model, batch, key: model(batch["image"])), "criterion"), (Regression(), "classes")],
)
def test_a_task_that_it_cannot_act_on_is_refused(task, reason):
    with pytest.raises(JComposerError, match=f"label_smoothing.*{reason}"):
        make_step(ConvNet(), task, optax.sgd(0.1), [LabelSmoothing()], sample=images(4))
