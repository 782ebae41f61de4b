"""The data sets that a config can name, and their settings."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from ..core.task.batch import Batch, count_rows
from ..utils.components import Component, Registry
from ..utils.errors import require
from ..utils.validation import validate_arguments
from .conventions import Conventions
from .dataset import Dataset
from .io.limits import MOST_BYTES, MOST_CLASSES
from .language import LM, holds_text
from .language.glue import GLUE
from .language.icl import ICL
from .mds.dataset import Streaming
from .medical.brats import BraTS
from .own_classes import classes_of
from .pipeline.loader import Loader
from .pipeline.source import ArraySource, Source, StreamSource, source_of
from .tables import Preference, Table
from .vision.channels import IF_ANY, channels_last
from .vision.image_folder import ImageFolder, ImageNet
from .vision.small_images import CIFAR10, MNIST, Digits

__all__ = ["CIFAR10", "DATASETS", "LM", "MNIST", "Dataset", "Digits", "Examples", "Synthetic", "as_dataset"]


@dataclass(frozen=True, eq=False)
class Examples(Dataset):
    """Your own examples, as they are: arrays, a Grain dataset that is not batched, or PyTorch's data.

    Attributes:
        per_process: Whether this is a stream of which every process was given a part of its own.
        channels_first: Whether images come as NCHW, and are to be turned to NHWC.
    """

    data: Any = dataclasses.field(repr=False)
    per_process: bool | None = None
    channels_first: bool | None = dataclasses.field(default=None, repr=False)  # it shows in the fingerprint

    def loader(self, batch_size: int, seed: int, *, training: bool) -> Loader:
        require(self.split is None, "split", "has no meaning for your own examples. Pass each part separately.")
        return super().loader(batch_size, seed, training=training)

    def for_pytorch(self) -> "Examples":
        """A PyTorch module's own images have their channels first, unless the user says otherwise."""
        return dataclasses.replace(self, channels_first=IF_ANY) if self.channels_first is None else self

    def read(self, train: bool) -> Source:
        return self.source(0, training=train)

    def source(self, seed: int, *, training: bool) -> Source:
        source = source_of(self.data, self.limit, seed, per_process=self.per_process)
        problem = "is for streams. Give every process all of this data set: each reads only its share."
        require(isinstance(source, StreamSource) or not self.per_process, "per_process", problem)
        has_no_images = self.channels_first == IF_ANY and all(x.ndim < 4 for x in jax.tree.leaves(source.known()))
        if self.channels_first and not has_no_images:
            problem = "is for arrays and PyTorch's data sets. Move the channels last in a .map(), and set it to False."
            require(isinstance(source, ArraySource), "channels_first", problem)
            return dataclasses.replace(source, data=channels_last(source.data))
        return source

    def conventions(self, source: Source, *, training: bool) -> Conventions:
        classes = classes_of(self.data)
        return {**super().conventions(source, training=training), **({"classes": classes} if classes else {})}


@dataclass(frozen=True, eq=False)
class Synthetic(Dataset):
    """Made-up examples, to time or to debug a run."""

    shape: Sequence[int] = (32, 32, 3)
    num_classes: int | None = None  # 10, or 2 where the classes are separable
    data_type: Literal["gaussian", "separable", "increasing"] = "gaussian"
    one_hot: bool = False
    num_samples: int = 1024
    sample_pool_size: int = 100

    def read(self, train: bool) -> Source:
        separable = self.data_type == "separable"
        classes = self.num_classes if self.num_classes is not None else 2 if separable else 10
        require(
            classes == 2 or (classes > 2 and not separable),
            "num_classes",
            "must be 2 or more, and exactly 2 with data_type: separable.",
        )
        require(self.shape and min(self.shape) >= 1, "shape", "must hold sizes of 1 or more.")
        require(self.num_samples >= 1, "num_samples", "must be 1 or more.")
        require(self.sample_pool_size >= 1, "sample_pool_size", "must be 1 or more.")

        rng, pool = np.random.RandomState(int(train)), min(self.sample_pool_size, self.num_samples)
        require(classes <= MOST_CLASSES, "num_classes", f"must be at most {MOST_CLASSES:,}.")
        size = 4 * pool * (math.prod(self.shape) + classes * self.one_hot)
        problem = f"and sample_pool_size make more than {MOST_BYTES / 2**30:g} GiB of examples. Lower one."
        require(size <= MOST_BYTES, "shape", problem)
        labels = rng.randint(classes, size=pool).astype(np.int32)
        noise = rng.standard_normal((pool, *self.shape))
        increasing = self.data_type == "increasing"
        noise, offsets = (0 * noise, np.arange(pool)) if increasing else (noise, (6 * labels - 3) * separable)
        images = (noise + offsets.reshape(-1, *[1] * len(self.shape))).astype(np.float32)
        targets = (labels[:, None] == np.arange(classes)).astype(np.float32) if self.one_hot else labels
        size = min(self.num_samples, self.limit or self.num_samples)
        return _Repeating({"image": images[:size], "label": targets[:size]}, size, facts={"num_classes": classes})


class _Repeating(ArraySource):
    """Goes round its arrays, so that a set of any size takes little memory."""

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        return super().take(rows % count_rows(self.data), epoch)


DATASETS = Registry(
    "dataset",
    {
        "digits": Digits,
        "mnist": MNIST,
        "cifar10": CIFAR10,
        "imagenet": ImageNet,
        "image_folder": ImageFolder,
        "brats": BraTS,
        "synthetic": Synthetic,
        "lm": LM,
        "glue": GLUE,
        "icl": ICL,
        "streaming": Streaming,
        "table": Table,
        "preference": Preference,
    },
    for_locations="Say what it holds: {lm: {files: PATH}} for text or chats, "
    "{table: {files: PATH, text: COLUMN, label: COLUMN}}, or {image_folder: {datadir: PATH}}. "
    "Pass a table of numbers from Python, as (frame[features], frame[target]).",
)


def as_dataset(spec: Any) -> Dataset:
    """A `Dataset` from a name with its arguments, or from the examples themselves."""
    if any(kind.__name__ == "DataFrame" for kind in type(spec).__mro__):  # of pandas or Polars
        return Examples({str(column): np.asarray(spec[column]) for column in spec.columns})
    if holds_text(spec):
        return LM(spec)
    if isinstance(spec, str) or (isinstance(spec, Mapping) and not _holds_arrays(spec)):
        component: Component = DATASETS.parse(spec)
        spec = component.build()
    if isinstance(spec, Dataset):
        return spec
    if isinstance(spec, Mapping):  # settings may stand beside the arrays
        names = {field.name for field in dataclasses.fields(Dataset)}
        settings = {key: value for key, value in spec.items() if key in names and np.ndim(value) == 0}
        arrays = {key: value for key, value in spec.items() if key not in settings}
        return Examples(arrays, **validate_arguments(Dataset, settings))
    is_pair = isinstance(spec, list) and all(hasattr(entry, "__array__") for entry in spec)
    return Examples(tuple(spec) if is_pair else spec)


def _holds_arrays(spec: Any) -> bool:
    if isinstance(spec, Mapping) and len(spec) > 1 and any(isinstance(value, list) for value in spec.values()):
        return True
    is_named = any(key in DATASETS.entries or ":" in str(key) for key in spec)
    return not is_named and any(hasattr(leaf, "__array__") for leaf in jax.tree.leaves(dict(spec)))
