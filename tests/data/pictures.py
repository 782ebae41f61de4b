"""Small sets of image files."""

import io

import numpy as np
from PIL import Image

CLASSES = ("bus", "car", "train")


def noise(width=16, height=16, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def encoded(image, form="PNG", **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_set(root):
    """Four images of each class in `train`, and two in `val`."""
    names = [f"{split}/{name}/{i}.png" for split, n in (("train", 4), ("val", 2)) for name in CLASSES for i in range(n)]
    for seed, name in enumerate(names):
        write(root / name, encoded(noise(20 + seed, 24, seed)))
    return root


def everything(dataset, training=False):
    """An epoch as one batch."""
    batches = [item.batch for item in dataset.loader(4, seed=0, training=training).epoch()]
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
