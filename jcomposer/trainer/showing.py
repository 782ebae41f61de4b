"""One example of a batch, as a person would read it or look at it."""

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..checkpoint import Manifest
from ..core.model.job import Job
from ..core.task.batch import Batch, find_input
from ..core.task.task import Task
from ..data.conventions import Conventions
from ..data.language.tokenizer import load_tokenizer
from ..loggers.pictures import as_images
from ..utils.errors import ConfigError, JComposerError

__all__ = ["Viewer", "shortened"]

_MOST_CHARACTERS = 400


@dataclass(frozen=True)
class Viewer:
    """It knows a run's class names and its tokenizer."""

    task: Task
    conventions: Conventions
    tokenizer: str | None

    @classmethod
    def of(cls, job: Job, manifest: Manifest) -> "Viewer":
        return cls(job.task, manifest.conventions, manifest.tokenizer)

    def class_name(self, number: int) -> str:
        return self._names.get(number, str(number))

    def inputs(self, example: Batch) -> np.ndarray:
        """The first array, where the task does not tell which is the input."""
        try:
            return np.asarray(jax.tree.leaves(example[find_input(example, self.task.input_key)])[0])
        except (ConfigError, TypeError):
            return np.asarray(jax.tree.leaves(example)[0])

    def picture(self, example: Batch, normalization: Any = None) -> np.ndarray | None:
        """In bytes, with one channel or three. None where the input is no image."""
        image = self.inputs(example)
        if image.ndim == 2 and min(image.shape) > 4 and image.dtype.kind != "i":  # grey, and no token ids
            image = image[..., None]
        if image.ndim != 3 or not 0 < image.shape[-1] <= 4 or image.dtype.kind == "c":
            return None
        if normalization:
            image = np.clip(image * np.array(normalization[1]) + np.array(normalization[0]), 0, 1)
        return as_images("example", image[None, ..., : 3 if image.shape[-1] >= 3 else 1])[0]

    def text(self, example: Batch) -> str:
        """Its tokens without the padding, or else the first and last of its numbers."""
        if isinstance(example, Mapping) and "input_ids" in example and example["input_ids"].ndim == 1:
            ids = example["input_ids"]
            return shortened(self.decode(ids[example["attention_mask"] != 0] if "attention_mask" in example else ids))
        values = self.inputs(example).ravel().astype(float)
        return np.array2string(
            values, threshold=12, edgeitems=4, max_line_width=999, formatter={"all": "{:.4g}".format}
        )

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        with contextlib.suppress(JComposerError):  # a pretrained model may come without one, and be given ids
            if self.tokenizer:
                return load_tokenizer(self.tokenizer).decode([id for id in ids if id >= 0], special=True)
        return " ".join(map(str, ids))

    def pieces(self, ids: np.ndarray, starts: Sequence[int]) -> list[str]:
        """The text of `ids`, cut before each of these tokens. Decoded apart, they would lose their spaces."""
        whole = self.decode(ids)
        cuts = [len(os.path.commonprefix([whole, self.decode(ids[:start])])) for start in starts]  # noqa: RUF071
        return [whole[start:end] for start, end in itertools.pairwise([*cuts, len(whole)])]

    @cached_property
    def _names(self) -> dict[int, str]:
        return {number: name for name, number in reversed(self.conventions.get("classes", {}).items())}


def shortened(text: str, most: int = _MOST_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} \N{HORIZONTAL ELLIPSIS} {text[-most // 2 :]}"
