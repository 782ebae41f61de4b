import jax
import numpy as np
import pytest

from jcomposer import JComposerError, Task
from jcomposer.core.task.task import Blend
from jcomposer.methods import AugMix, ColOut, LabelSmoothing, MixUp, ProgressiveResizing, RandAugment
from jcomposer.methods.boxes import box_around, paste
from jcomposer.methods.cutmix import CutMix, box_sides, cutmix_batch
from jcomposer.methods.mixing import mix_targets
from jcomposer.models import Classification, Segmentation
from tests.methods.image_probes import (
    PixelNet,
    assert_images_stay_on_their_devices,
    checked,
    labelled,
    over_keys,
    pictures,
    segmented,
)
from tests.methods.probes import batch_after
from tests.reference import cases, nchw, nhwc
from tests.support import assert_close, long

# Each image is filled with its own one-hot label, so its mean is the target that it should have.
ONE_HOT = labelled(np.tile(np.eye(4, dtype=np.float32)[:, None, None], (1, 10, 12, 1)))


@cases("cutmix", "batch", "soft_targets", "interpolate_loss", "dense_targets")
def test_equals_composer(case):
    mixed, partner, share, box = cutmix_batch(nhwc(case["x"]), case["y"], bbox=case["box"], indices=case["permutation"])
    case.expect("x_mixed", nchw(mixed))
    case.expect("weight", share)
    if "y_permuted" in case:
        case.expect("y_permuted", partner)
        return
    if case.id == "dense_targets":
        targets = paste(case["y"], partner, box)
    else:
        own, partner = np.eye(5)[case["y"]], np.eye(5)[partner]
        targets = mix_targets(None, own, partner, 1 - share, case.args["interpolate_loss"])
    if not isinstance(targets, Blend):
        case.expect("y_mixed", targets)
    case.expect("loss", Classification().losses(lambda x: nhwc(case["logits"]), (mixed, targets), None).mean())


@cases("cutmix", "boxes")
def test_boxes_equal_composers(case):
    size = case.args["height"], case.args["width"]
    box = jax.vmap(lambda drawn, center: box_around(center, box_sides((1 - drawn) ** 0.5, size), size))
    case.expect("boxes", jax.jit(box)(case["beta_draws"], case["centers"]))


def test_alpha_0_mixes_nothing():
    images = pictures()
    mixed, _, share, _ = over_keys(lambda key: cutmix_batch(images, np.arange(4), alpha=0, key=key), 8)
    assert (mixed == images).all()
    assert (share == 1).all()


def test_length_is_the_share_of_each_side():
    boxes = over_keys(lambda key: cutmix_batch(pictures(2, 20, 40), np.arange(2), 0.1, key=key)[3], 32)
    assert (boxes[:, 2:] - boxes[:, :2]).max(0).tolist() == [2, 4]


@pytest.mark.long
@pytest.mark.parametrize("interpolate_loss", [False, True])
def test_with_mixup_and_smoothing_targets_follow_the_pixels(interpolate_loss):
    model, listed = PixelNet(4), [LabelSmoothing(0.2), MixUp(4.0), CutMix(4.0, interpolate_loss)]
    seen, metrics = batch_after(listed, model, ONE_HOT)
    assert (np.ptp(seen["image"], axis=(1, 2)).max(-1) > 0).all()
    targets = 0.8 * seen["image"].mean((1, 2)) + 0.05
    assert_close(metrics["loss/train/total"], -(targets * jax.nn.log_softmax(model(seen["image"]))).sum(-1).mean())


def test_per_pixel_targets_get_the_same_box():
    seen, _ = batch_after([CutMix(4.0)], PixelNet(per_pixel=True), segmented(), Segmentation())
    assert (seen["label"] != segmented()["label"]).any()
    np.testing.assert_array_equal(seen["label"], seen["image"][..., 0].astype(seen["label"].dtype), strict=True)


def test_what_cannot_be_mixed_is_refused():
    with pytest.raises(JComposerError, match="interpolate_loss: must be false"):
        checked(CutMix(interpolate_loss=True), PixelNet(per_pixel=True), segmented(), Segmentation())
    with pytest.raises(JComposerError, match="needs NHWC images"):
        checked(CutMix(), PixelNet(), labelled(pictures()[..., 0]))
    with pytest.raises(JComposerError, match="inside your own loss"):
        checked(CutMix(), PixelNet(), labelled(pictures()), Task(lambda model, batch, key: 0.0))


@pytest.mark.long
def test_images_stay_on_their_devices():
    assert_images_stay_on_their_devices(CutMix())


@pytest.mark.parametrize(("side", "mask_side"), [(12, 3), long(6, 12)])
def test_masks_of_another_size_and_other_maps_get_the_same_box(side, mask_side):
    def filled(side):
        return np.tile(np.arange(4)[:, None, None], (1, side, side))

    def at_masks(x):
        return jax.image.resize(x, (len(x), mask_side, mask_side, *x.shape[3:]), "linear", antialias=False)

    batch = {"image": np.eye(4, dtype=np.float32)[filled(side)], "label": filled(mask_side), "depth": filled(side)}
    task = Segmentation(predict=lambda model, batch: at_masks(model(batch["image"])))
    seen, _ = batch_after([CutMix(4.0)], PixelNet(4, per_pixel=True), batch, task)
    assert (seen["label"] != batch["label"]).any()
    finer = np.lcm(side, mask_side)
    maps = seen["image"].argmax(-1), seen["label"], seen["depth"]
    first, *others = (x.repeat(finer // x.shape[1], 1).repeat(finer // x.shape[2], 2) for x in maps)
    np.testing.assert_array_equal(others, [first, first])


@pytest.mark.parametrize(
    ("method", "size", "message"),
    [
        (CutMix(), (8, 10), "cannot tell where masks"),
        (ColOut(), (5, 6), "cannot drop the same rows"),
        (RandAugment(), (5, 6), "no longer line up"),
        (AugMix(), (20, 24), "no longer line up"),
        (ProgressiveResizing("crop"), (5, 6), "resize_targets: must be true"),
    ],
)
def test_no_method_leaves_a_mask_of_another_size_behind(method, size, message):
    batch = segmented() | {"label": np.zeros((4, *size), int)}
    task = Segmentation(predict=lambda model, batch: jax.image.resize(model(batch["image"]), (4, *size, 4), "linear"))
    with pytest.raises(JComposerError, match=message):
        checked(method, PixelNet(per_pixel=True), batch, task, max_duration="8ba")
