"""BlurPool, MixUp, label smoothing and clipping as plain functions, in a hand-written nnx loop."""

import jax
import numpy as np
import optax
from flax import nnx

from jcomposer import functional as CF
from jcomposer.data import Digits
from jcomposer.kernels import accelerate


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), 2, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 32, 10, rngs=rngs)

    def __call__(self, images):
        features = nnx.relu(self.conv2(nnx.relu(self.conv1(images / 16))))
        return self.head(features.reshape(len(images), -1))


@nnx.jit
@accelerate  # faster kernels on a CPU
def train_step(model, optimizer, images, labels, key):
    images, partners, share = CF.mixup_batch(images, labels, alpha=0.2, key=key)

    def loss(model):
        logits = model(images)
        targets = (1 - share) * CF.smooth_labels(logits, labels) + share * CF.smooth_labels(logits, partners)
        return optax.softmax_cross_entropy(logits, targets).mean()

    optimizer.update(model, CF.apply_gradient_clipping(nnx.grad(loss)(model), "norm", 1.0))


model = CF.apply_blurpool(Net(nnx.Rngs(0)))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
images, labels = Digits().read(train=True).known().values()
for step, rows in enumerate(np.random.default_rng(0).integers(len(labels), size=(200, 32))):
    train_step(model, optimizer, images[rows], labels[rows], jax.random.key(step))

images, labels = Digits().read(train=False).known().values()
accuracy = np.mean(model(images).argmax(-1) == labels)
print(f"accuracy {accuracy:.3f}")
