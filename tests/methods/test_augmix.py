import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jcomposer.methods.augmix import AugMix, augmix_image
from jcomposer.utils.errors import ConfigError
from tests.methods.image_probes import assert_images_stay_on_their_devices, pictures

KEY = jax.random.key(0)


def with_chains(chain, monkeypatch, images, **settings):
    monkeypatch.setattr(importlib.import_module(AugMix.__module__), "random_chain", chain)
    return np.asarray(jax.jit(lambda images: augmix_image(images, **settings, key=KEY))(images))


def test_the_copies_share_is_beta_and_is_split_by_dirichlet(monkeypatch):
    def chain(images, key, *settings):  # the first channel of every copy is white, and the second of half of them
        second = jax.random.bernoulli(key, shape=images.shape[:-1])
        return 255 * jnp.stack([jnp.ones_like(second), second], -1).astype(np.uint8)

    mixed = with_chains(chain, monkeypatch, np.zeros((4000, 1, 1, 2), np.uint8), width=3, alpha=2.0)
    beta, both = mixed.reshape(-1, 2).T / 255
    assert (beta.mean(), beta.var()) == pytest.approx((1 / 2, 1 / 20), rel=0.06)
    dirichlet_squares = (2 + 1) / (3 * 2 + 1)
    assert (both / beta.clip(1e-3))[beta > 0.3].var() == pytest.approx(dirichlet_squares / 4, rel=0.06)


def test_copies_that_equal_the_image_do_not_darken_it(monkeypatch):
    np.testing.assert_array_equal(with_chains(lambda images, *_: images, monkeypatch, pictures()), pictures())


def test_severity_0_is_the_identity():
    np.testing.assert_array_equal(augmix_image(pictures(), 0, key=KEY), pictures())


@pytest.mark.parametrize("settings", [{"width": 0}, {"alpha": 0}, {"augmentation_set": "some"}, {"std": 0}])
def test_nonsense_is_refused(settings):
    with pytest.raises(ConfigError, match=f"{next(iter(settings))}: (must|'some' is unknown)"):
        augmix_image(np.zeros((8, 8, 3), np.float32), key=jax.random.key(0), **settings)


@pytest.mark.long
def test_images_stay_on_their_devices():
    assert_images_stay_on_their_devices(AugMix())
