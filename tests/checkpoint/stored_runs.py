"""The jobs of the runs in `formats/`. Each was paused at step 3 by the release whose format its name starts with."""

import numpy as np
from flax import nnx

IDS = np.arange(40 * 8).reshape(40, 8) ** 2 % 11
X = np.sin(np.arange(240, dtype=np.float32)).reshape(40, 6)
POINTS = {"x": X, "y": X[:, :3].argmax(-1)}


class Own(nnx.Module):
    def __init__(self, rngs, width=4):
        self.first, self.norm = nnx.Linear(6, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)
        self.drop, self.last = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(width, 3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(nnx.relu(self.norm(self.first(x)))))


# By folder: an input, and what its config.yaml cannot hold.
RUNS = {
    "1": (np.ones((1, 8, 8, 1)), {}),
    "1-adapter": (IDS[:1, :2], {"train_dataset": {"input_ids": IDS}}),
    "1-callbacks": (np.ones((1, 8, 8, 1)), {}),
    "1-own-model": (X[:1], {"train_dataset": POINTS}),
}
