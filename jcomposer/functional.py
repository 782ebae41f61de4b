"""The methods as plain functions of arrays, pytrees and keys, for any Flax loop.

Images are NHWC and classes lie on the last axis. Nothing changes in place.
"""

from .methods.blurpool import apply_blurpool, blur_2d
from .methods.ema import compute_ema
from .methods.gradient_clipping import apply_gradient_clipping
from .methods.label_smoothing import smooth_labels
from .methods.layer_freezing import freeze_layers
from .methods.mixup import mixup_batch
from .methods.progressive_resizing import resize_batch
from .methods.sam import sam_gradient

__all__ = [
    "apply_blurpool",
    "apply_gradient_clipping",
    "blur_2d",
    "compute_ema",
    "freeze_layers",
    "mixup_batch",
    "resize_batch",
    "sam_gradient",
    "smooth_labels",
]
