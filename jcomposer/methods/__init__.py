"""The speed-up methods, for `make_step` and `train`. Their plain functions are in `jcomposer.functional`."""

from ..core.components import Registry
from ..core.method import Context, Method, Stage
from .batch_size_warmup import BatchSizeWarmup
from .blurpool import BlurPool
from .channels_last import ChannelsLast
from .dummy import Dummy
from .ema import EMA
from .gradient_clipping import GradientClipping
from .label_smoothing import LabelSmoothing
from .layer_freezing import LayerFreezing
from .mixup import MixUp
from .no_op_model import NoOpModel
from .progressive_resizing import ProgressiveResizing
from .sam import SAM
from .scale_schedule import ScaleSchedule
from .swa import SWA

__all__ = [
    "EMA",
    "METHODS",
    "SAM",
    "SWA",
    "BatchSizeWarmup",
    "BlurPool",
    "ChannelsLast",
    "Context",
    "Dummy",
    "GradientClipping",
    "LabelSmoothing",
    "LayerFreezing",
    "Method",
    "MixUp",
    "NoOpModel",
    "ProgressiveResizing",
    "ScaleSchedule",
    "Stage",
]

METHODS = Registry(
    "method",
    {
        method.name: method
        for method in (
            BatchSizeWarmup,
            BlurPool,
            ChannelsLast,
            Dummy,
            EMA,
            GradientClipping,
            LabelSmoothing,
            LayerFreezing,
            MixUp,
            NoOpModel,
            ProgressiveResizing,
            SAM,
            ScaleSchedule,
            SWA,
        )
    },
)
