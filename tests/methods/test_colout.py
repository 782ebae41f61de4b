import jax
import numpy as np
import pytest
from flax import nnx

from jcomposer import Task
from jcomposer.methods.colout import ColOut, colout_batch
from jcomposer.models import MLP, Segmentation
from jcomposer.utils.components import Registry
from jcomposer.utils.errors import ConfigError
from tests.methods.image_probes import (
    PixelNet,
    assert_images_stay_on_their_devices,
    checked,
    labelled,
    pictures,
    segmented,
)
from tests.methods.probes import batch_after
from tests.reference import cases, nchw, nhwc


@cases("colout")
def test_equals_composer(case):
    pair = nhwc(case["x"]), case["target"]
    images, targets = colout_batch(pair, kept=(case["kept_rows"], case["kept_cols"]))
    case.expect("out", nchw(images))
    case.expect("target_out", targets)
    drawn = jax.eval_shape(lambda: colout_batch(pair[0][0], **case.args, key=jax.random.key(0)))
    assert drawn.shape == images.shape[1:]


@pytest.mark.parametrize("per_batch", [True, False])
def test_rows_and_columns_keep_their_order_and_are_drawn_once_a_batch_or_an_image(per_batch):
    places = np.tile(np.stack(np.mgrid[:10, :12], -1), (4, 1, 1, 1))
    cut = np.asarray(
        jax.jit(lambda key: colout_batch(places, 0.8, 0.5, key=key, per_batch=per_batch))(jax.random.key(0))
    )
    assert cut.shape == (4, 2, 6, 2)
    assert (np.diff(cut[..., 0], axis=1) > 0).all()
    assert (np.diff(cut[..., 1], axis=2) > 0).all()
    assert (cut == cut[0]).all() == per_batch


def test_per_pixel_targets_are_cut_with_their_own_image():
    seen, _ = batch_after([ColOut(per_batch=False)], PixelNet(per_pixel=True), segmented(), Segmentation())
    assert seen["label"].shape == (4, 8, 10)
    np.testing.assert_array_equal(seen["label"], seen["image"][..., 0])


def test_a_batch_needs_no_target():
    task = Task(lambda model, batch, key: model(batch["image"]) ** 2)
    assert batch_after([ColOut()], PixelNet(), {"image": pictures()}, task)[0]["image"].shape == (4, 8, 10, 3)


def test_composers_spelling_works_in_configs_and_in_python():
    from_config = Registry("method", {"colout": ColOut}).build({"colout": {"batch": False}})
    assert from_config == ColOut(batch=False) == ColOut(per_batch=False) != ColOut()


def test_nonsense_is_refused():
    with pytest.raises(ConfigError, match="p_col: must be at least 0 and below 1"):
        ColOut(p_col=1)
    with pytest.raises(ConfigError, match="resize_target: needs a target with the height and width"):
        checked(ColOut(resize_target=True), PixelNet(), labelled(pictures()))
    with pytest.raises(ConfigError, match=r"shrinks the input to \(4, 8, 10, 3\), which the model"):
        checked(ColOut(), MLP(360, 4, rngs=nnx.Rngs(0)), labelled(pictures()))
    with pytest.raises(ConfigError, match="which the model or its loss does not take"):
        checked(ColOut(resize_target=False), PixelNet(per_pixel=True), segmented(), Segmentation())


def test_images_stay_on_their_devices():
    assert_images_stay_on_their_devices(ColOut(per_batch=False))
