"""Images as the model sees them."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from ..core.model.job import Job
from ..core.model.modes import set_mode
from ..core.model.variables import Arrays
from ..core.task.batch import Batch, Key, find_input, find_target
from ..core.task.task import Blend, Weighted
from ..utils.errors import ConfigError, at, require
from ..utils.time import Time
from .monitor import Monitor, Seen
from .run import Run

__all__ = ["ImageVisualizer"]


class ImageVisualizer(Monitor):
    """Logs `Images/Train`, after augmentation and all methods, and `Images/Eval` from each evaluator's first batch.

    Args:
        mode: `segmentation` adds the masks `prediction` and `ground_truth`.
        channels_last: Composer's. Images here always have their channels last.
    """

    def __init__(
        self,
        interval: Time | str = "100ba",
        mode: Literal["input", "segmentation"] = "input",
        num_images: int = 8,
        channels_last: bool = True,
        input_key: Key | None = None,
        target_key: Key | None = None,
    ) -> None:
        super().__init__(interval)
        require(num_images >= 1, "num_images", "must be 1 or more.")
        self._has_masks, self._count, self._keys = mode == "segmentation", num_images, (input_key, target_key)
        self._is_due = False

    def measure(self, seen: Seen) -> Arrays:
        def predict(batch: Batch) -> jax.Array:
            model = seen.forward()[0]
            set_mode(model, train=False)
            return seen.job.task.outputs(model, batch)

        return self._pictures(seen.job, jax.tree.map(lambda x: x[: self._count], seen.batch), predict)

    def report(self, run: Run, values: dict[str, Any], name: str = "Images/Train") -> None:
        images, normalization = values.pop("images"), run.train_step.job.normalization
        if normalization:
            images = np.clip(images * np.array(normalization[1]) + np.array(normalization[0]), 0, 1)
        run.log_images(name, images, {key: mask.astype(np.int32) for key, mask in values.items()} or None)

    def eval_start(self, run: Run) -> None:
        self._is_due = True

    def eval_batch_start(self, run: Run) -> None:
        if self._is_due and run.preview:
            self._is_due, (batch, outputs) = False, run.preview(self._count)
            values = self._pictures(run.train_step.job, batch, lambda _: outputs)
            self.report(run, values, "Images/Eval" if run.evaluator == "eval" else f"Images/Eval/{run.evaluator}")

    def _pictures(self, job: Job, batch: Batch, predict: Callable[[Batch], Any]) -> dict[str, Any]:
        input_key, target_key = self._keys
        with at("callbacks", "image_visualizer"):
            images = batch[find_input(batch, job.task.input_key if input_key is None else input_key)]
            if images.ndim != 4:
                raise ConfigError(f"needs images of shape (rows, height, width, channels), not {images.shape}.")
            pictures = {"images": images if images.shape[-1] == 3 else images[..., :1]}
            if not self._has_masks:
                return pictures
            truth = batch[find_target(batch, job.task.target_key if target_key is None else target_key)]
            while isinstance(truth, Blend | Weighted):
                truth = truth[0]
            require(truth.shape[:3] == images.shape[:3], "mode", "is segmentation, which needs masks as targets.")
        truth = truth.argmax(-1) if truth.ndim == 4 else truth
        return pictures | {"prediction": predict(batch).argmax(-1), "ground_truth": truth}
