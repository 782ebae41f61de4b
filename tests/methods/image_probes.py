"""Small models and checks for the methods that change images."""

import jax
import numpy as np
import optax
from flax import nnx

from jcomposer import make_step
from jcomposer.models import Classification
from jcomposer.parallel import make_layout


class PixelNet(nnx.Module):
    """Four classes, for each pixel or for the image. It takes images of any size."""

    def __init__(self, channels=3, per_pixel=False):
        self.linear, self.per_pixel = nnx.Linear(channels, 4, rngs=nnx.Rngs(0)), per_pixel

    def __call__(self, x):
        return self.linear(x) if self.per_pixel else self.linear(x).mean((1, 2))


def pictures(count=4, height=10, width=12, channels=3):
    return np.random.default_rng(0).integers(30, 220, (count, height, width, channels), np.uint8)


def labelled(images):
    return {"image": images, "label": np.arange(len(images)) % 4}


def segmented(count=4):
    """Each pixel's first channel is its label."""
    labels = np.random.default_rng(0).integers(4, size=(count, 10, 12))
    return {"image": np.repeat(labels[..., None], 3, -1).astype(np.float32), "label": labels}


def checked(method, model, batch, task=None, **options):
    """A step that has run its checks, and compiled nothing of the method's."""
    return make_step(model, task or Classification(), optax.sgd(0.1), [method], sample=batch, **options)[0]


def over_keys(function, count):
    return jax.device_get(jax.jit(jax.vmap(function))(jax.random.split(jax.random.key(0), count)))


def assert_images_stay_on_their_devices(method, **options):
    """Of 64 images on 4 devices, no device holds more than its 16, however they are grouped."""
    batch = labelled(pictures(64, 11, 13).astype(np.float32))
    step = checked(method, PixelNet(), batch, layout=make_layout(replicas=4, fsdp=1), **options)
    program = step.trace(step.layout.put(batch)).lower().compile().as_text()
    assert "[16,11,13,3]" in program
    assert "[64,11,13,3]" not in program
    assert "[4,16,11,13,3]" not in program
