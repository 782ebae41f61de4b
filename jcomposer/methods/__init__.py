"""The speed-up methods, for `make_step` and `train`. Their plain functions are in `jcomposer.functional`."""

from ..core.components import Registry
from ..core.method import Context, Method, Stage
from .blurpool import BlurPool
from .ema import EMA
from .gradient_clipping import GradientClipping
from .label_smoothing import LabelSmoothing
from .layer_freezing import LayerFreezing
from .mixup import MixUp
from .progressive_resizing import ProgressiveResizing
from .sam import SAM

__all__ = [
    "EMA",
    "METHODS",
    "SAM",
    "BlurPool",
    "Context",
    "GradientClipping",
    "LabelSmoothing",
    "LayerFreezing",
    "Method",
    "MixUp",
    "ProgressiveResizing",
    "Stage",
]

METHODS = Registry(
    "method",
    {
        "blurpool": BlurPool,
        "ema": EMA,
        "gradient_clipping": GradientClipping,
        "label_smoothing": LabelSmoothing,
        "layer_freezing": LayerFreezing,
        "mixup": MixUp,
        "progressive_resizing": ProgressiveResizing,
        "sam": SAM,
    },
)
