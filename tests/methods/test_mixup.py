import jax
import numpy as np
import pytest
from flax import nnx

from jcomposer import JComposerError, functional as CF
from jcomposer.core.task.task import Blend
from jcomposer.methods import CutMix, LabelSmoothing, MixUp
from jcomposer.models import GPT2, MLP, Classification, LanguageModeling, Regression, Segmentation
from tests.methods.image_probes import PixelNet, labelled, segmented
from tests.methods.probes import batch_after
from tests.reference import cases
from tests.support import assert_close, long


@cases("mixup")
def test_equals_composer(case):
    mixed, partner, share = CF.mixup_batch(case["x"], case["y"], case["mixing"], indices=case["permutation"])
    case.expect("x_mixed", mixed)
    if "y_permuted" in case:
        case.expect("y_permuted", partner)
    else:
        targets = Blend(case["y"], partner, np.full(len(partner), share))
        case.expect("loss", Classification().losses(lambda x: case["logits"], (mixed, targets), None).mean())


@pytest.mark.long
@pytest.mark.parametrize("rows", [2, 7, 24, 64])
def test_every_row_gets_another_and_keeps_the_larger_share(rows):
    for seed in range(4):
        _, partner, share = CF.mixup_batch(np.zeros(rows), np.arange(rows), alpha=1.0, key=jax.random.key(seed))
        assert sorted(partner.tolist()) == list(range(rows))
        assert (partner != np.arange(rows)).all()
        assert 0 < share <= 0.5


@pytest.mark.long
def test_targets_are_mixed_as_inputs_are_and_smoothing_commutes_with_it():
    batch, model = {"x": np.eye(4, dtype=np.float32), "y": np.arange(4)}, MLP(4, 4, rngs=nnx.Rngs(0))
    seen, dense = batch_after([LabelSmoothing(0.2), MixUp(2.0)], model, batch)
    assert (seen["x"] != batch["x"]).any()
    assert_close(seen["y"], seen["x"])
    expected = -((0.8 * seen["y"] + 0.05) * jax.nn.log_softmax(model(seen["x"]))).sum(-1).mean()
    _, interpolated = batch_after([MixUp(2.0, interpolate_loss=True), LabelSmoothing(0.2)], model, batch)
    assert_close([dense["loss/train/total"], interpolated["loss/train/total"]], [expected] * 2)


def test_token_ids_are_refused():
    model, batch = (
        GPT2(1, 1, 4, 4, 4, rngs=nnx.Rngs(0)),
        {"input_ids": np.zeros((2, 4), int), "labels": np.zeros((2, 4), int)},
    )
    with pytest.raises(JComposerError, match="must hold floats"):
        batch_after([MixUp()], model, batch, LanguageModeling())


@pytest.mark.parametrize(
    "listed",
    [[MixUp(2.0)], long([MixUp(2.0, True)]), long([CutMix(4.0), MixUp(2.0)]), long([CutMix(4.0, True), MixUp(2.0)])],
)
def test_class_weights_follow_each_label_as_in_pytorch(listed):
    import torch

    batch = labelled(np.tile(np.eye(4, dtype=np.float32)[:, None, None], (1, 10, 12, 1)))  # so its mean is its target
    weights, model = np.float32([1, 2, 9, 0]), PixelNet(4)
    task = Classification(weights=lambda batch: jax.numpy.array(weights)[batch["label"]])
    seen, metrics = batch_after(listed, model, batch, task, microbatches=2)
    logits, targets = (torch.tensor(np.array(x)) for x in (model(seen["image"]), seen["image"].mean((1, 2))))
    summed = torch.nn.functional.cross_entropy(logits, targets, torch.tensor(weights), reduction="sum")
    assert_close(metrics["loss/train/total"], float(summed) / weights.sum())


@pytest.mark.long
def test_weights_do_not_move_the_target_of_a_regression():
    batch = {"x": np.eye(4, dtype=np.float32), "y": np.eye(4, dtype=np.float32), "weight": np.float32([1, 2, 9, 0])}
    seen, _ = batch_after([MixUp(2.0)], MLP(4, 4, rngs=nnx.Rngs(0)), batch, Regression(weights=lambda b: b["weight"]))
    assert_close(tuple(seen["y"]), (seen["x"], seen["x"] @ batch["weight"]))


@pytest.mark.long
def test_a_label_counts_though_its_partners_is_ignored_and_volumes_may_be_numbered():
    batch = segmented() | {"volume": np.arange(4)}
    batch["label"][::2, :5] = -100
    runs = (batch_after([MixUp(2.0, way)], PixelNet(per_pixel=True), batch, Segmentation()) for way in (False, True))
    assert_close(*(metrics["loss/train/total"] for _, metrics in runs))
