"""The methods as plain functions of arrays, pytrees and keys, for any Flax loop.

Images are NHWC and classes lie on the last axis. Nothing changes in place.
"""

from .methods.batch_size_warmup import batch_size_ramp
from .methods.blurpool import apply_blurpool, blur_2d
from .methods.channels_last import apply_channels_last
from .methods.ema import compute_ema
from .methods.gradient_clipping import apply_gradient_clipping
from .methods.label_smoothing import smooth_labels
from .methods.layer_freezing import freeze_layers
from .methods.mixup import mixup_batch
from .methods.no_op_model import no_op_loss
from .methods.progressive_resizing import resize_batch
from .methods.sam import sam_gradient
from .methods.scale_schedule import scale_schedule
from .methods.swa import compute_swa

__all__ = [
    "apply_blurpool",
    "apply_channels_last",
    "apply_gradient_clipping",
    "batch_size_ramp",
    "blur_2d",
    "compute_ema",
    "compute_swa",
    "freeze_layers",
    "mixup_batch",
    "no_op_loss",
    "resize_batch",
    "sam_gradient",
    "scale_schedule",
    "smooth_labels",
]
