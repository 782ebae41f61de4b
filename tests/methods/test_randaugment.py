import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jcomposer.data.vision.images import ImagePipeline
from jcomposer.methods import augmenting
from jcomposer.methods.augmenting import in_bytes, random_chain
from jcomposer.methods.randaugment import RandAugment, randaugment_image
from jcomposer.models import Segmentation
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
from tests.support import assert_close

KEY = jax.random.key(0)
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


@pytest.mark.long
@pytest.mark.parametrize(("augmentation_set", "count"), [("safe", 9), ("all", 13)])
def test_each_image_draws_evenly_from_the_set(augmentation_set, count, monkeypatch):
    monkeypatch.setattr(augmenting, "operate", lambda image, operation, amount: image + operation.astype(np.uint8))
    drawn = randaugment_image(np.zeros((4000, 1, 1, 1), np.uint8), 9, 1, augmentation_set, key=KEY)
    np.testing.assert_allclose(np.bincount(drawn.ravel()), [4000 / count] * count, rtol=0.2)


@pytest.mark.long
@pytest.mark.parametrize(("depth", "shares"), [(2, [0, 0, 1]), ((1, 3), [0, 1 / 3, 1 / 3, 1 / 3])])
def test_a_chain_has_its_depth(depth, shares, monkeypatch):
    monkeypatch.setattr(augmenting, "operate", lambda image, operation, amount: image + 1)
    lengths = random_chain(np.zeros((4000, 1, 1, 1), np.uint8), KEY, 9, depth, "all")
    np.testing.assert_allclose(np.bincount(lengths.ravel()) / 4000, shares, rtol=0.1)


@pytest.mark.parametrize("settings", [{"severity": 0}, {"depth": 0}])
def test_severity_or_depth_0_is_the_identity(settings):
    images = pictures() / 300
    np.testing.assert_array_equal(randaugment_image(images, **settings, key=KEY), images)


@pytest.mark.long
def test_normalised_images_are_augmented_as_their_bytes_would_be():
    pipeline, batch = ImagePipeline(mean=MEAN, std=STD), labelled(pictures(8))
    raw, _ = batch_after([RandAugment()], PixelNet(), batch)
    normalised, _ = batch_after([RandAugment()], PixelNet(), batch, prepare=pipeline)
    assert (raw["image"] != batch["image"]).any()
    assert_close(normalised["image"], pipeline.normalize(raw["image"]))


def test_a_given_mean_and_std_are_undone_and_redone():
    normalize = ImagePipeline(mean=MEAN, std=STD).normalize
    assert_close(in_bytes(lambda x: x // 2, normalize(pictures()[0]), MEAN, STD), normalize(pictures()[0] // 2))


def test_floats_outside_0_to_1_are_not_clipped():
    images = (pictures(3) / 255 - np.reshape([0, 0.5, 0], (3, 1, 1, 1))) * np.reshape([1, 8, 255], (3, 1, 1, 1))
    errors = abs(in_bytes(lambda x: x, images, None, None) - images).max((1, 2, 3))
    assert (errors < np.array([1e-6, 4 / 255, 0.5])).all()
    assert in_bytes(lambda x: x, jnp.asarray(images, jnp.bfloat16), None, None).dtype == jnp.bfloat16


def test_nonsense_is_refused():
    with pytest.raises(ConfigError, match="severity: must lie between 0 and 10"):
        RandAugment(11)
    with pytest.raises(ConfigError, match="would no longer line up"):
        checked(RandAugment(), PixelNet(per_pixel=True), segmented(), Segmentation())
    with pytest.raises(ConfigError, match="floats or uint8, not of int32"):
        checked(RandAugment(), PixelNet(), labelled(pictures().astype(np.int32)))
    with pytest.raises(ConfigError, match="mean: needs one value, or one for each of 3 channels"):
        checked(RandAugment(mean=(0.5, 0.5)), PixelNet(), labelled(pictures() / 255))


@pytest.mark.long
def test_images_stay_on_their_devices():
    assert_images_stay_on_their_devices(RandAugment())
