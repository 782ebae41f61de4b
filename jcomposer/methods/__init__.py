"""The speed-up methods, for `make_step` and `train`. Their plain functions are in `jcomposer.functional`."""

from ..core.model.job import Job
from ..core.model.variables import Variables
from ..core.step.health import Verdict
from ..core.step.method import Context, Method, Stage
from ..utils.components import Registry
from .alibi import Alibi
from .augmix import AugMix
from .batch_size_warmup import BatchSizeWarmup
from .blurpool import BlurPool
from .channels_last import ChannelsLast
from .colout import ColOut
from .cutmix import CutMix
from .cutout import CutOut
from .dummy import Dummy
from .ema import EMA
from .factorize import Factorize
from .gated_linear_units import GatedLinearUnits
from .ghost_batchnorm import GhostBatchNorm
from .gradient_clipping import GradientClipping
from .gyro_dropout import GyroDropout
from .label_smoothing import LabelSmoothing
from .layer_freezing import LayerFreezing
from .lora import LoRA
from .low_precision_norms import LowPrecisionGroupNorm, LowPrecisionLayerNorm
from .mixup import MixUp
from .no_op_model import NoOpModel
from .progressive_resizing import ProgressiveResizing
from .randaugment import RandAugment
from .sam import SAM
from .scale_schedule import ScaleSchedule
from .selective_backprop import SelectiveBackprop
from .seq_length_warmup import SeqLengthWarmup
from .skip_bad_steps import SkipBadSteps
from .squeeze_excite import SqueezeExcite
from .stochastic_depth import StochasticDepth
from .swa import SWA
from .weight_standardization import WeightStandardization
from .z_loss import ZLoss

__all__ = [
    "EMA",
    "METHODS",
    "SAM",
    "SWA",
    "Alibi",
    "AugMix",
    "BatchSizeWarmup",
    "BlurPool",
    "ChannelsLast",
    "ColOut",
    "Context",
    "CutMix",
    "CutOut",
    "Dummy",
    "Factorize",
    "GatedLinearUnits",
    "GhostBatchNorm",
    "GradientClipping",
    "GyroDropout",
    "Job",
    "LabelSmoothing",
    "LayerFreezing",
    "LoRA",
    "LowPrecisionGroupNorm",
    "LowPrecisionLayerNorm",
    "Method",
    "MixUp",
    "NoOpModel",
    "ProgressiveResizing",
    "RandAugment",
    "ScaleSchedule",
    "SelectiveBackprop",
    "SeqLengthWarmup",
    "SkipBadSteps",
    "SqueezeExcite",
    "Stage",
    "StochasticDepth",
    "Variables",
    "Verdict",
    "WeightStandardization",
    "ZLoss",
]

METHODS = Registry(
    "method",
    {
        method.name: method
        for method in (
            Alibi,
            AugMix,
            BatchSizeWarmup,
            BlurPool,
            ChannelsLast,
            ColOut,
            CutMix,
            CutOut,
            Dummy,
            EMA,
            Factorize,
            GatedLinearUnits,
            GhostBatchNorm,
            GradientClipping,
            GyroDropout,
            LabelSmoothing,
            LayerFreezing,
            LoRA,
            LowPrecisionGroupNorm,
            LowPrecisionLayerNorm,
            MixUp,
            NoOpModel,
            ProgressiveResizing,
            RandAugment,
            SAM,
            ScaleSchedule,
            SelectiveBackprop,
            SeqLengthWarmup,
            SkipBadSteps,
            SqueezeExcite,
            StochasticDepth,
            SWA,
            WeightStandardization,
            ZLoss,
        )
    },
    aliases={"curriculum_learning": "seq_length_warmup"},
)
