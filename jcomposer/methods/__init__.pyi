# Written by `make names`.

from ..core.model.job import Job as Job
from ..core.model.variables import Variables as Variables
from ..core.step.health import Verdict as Verdict
from ..core.step.method import Context as Context, Method as Method, Stage as Stage
from ..utils.components import Registry
from .alibi import Alibi as Alibi
from .augmix import AugMix as AugMix
from .batch_size_warmup import BatchSizeWarmup as BatchSizeWarmup
from .blurpool import BlurPool as BlurPool
from .channels_last import ChannelsLast as ChannelsLast
from .colout import ColOut as ColOut
from .cutmix import CutMix as CutMix
from .cutout import CutOut as CutOut
from .distillation import Distillation as Distillation
from .dummy import Dummy as Dummy
from .ema import EMA as EMA
from .factorize import Factorize as Factorize
from .freeze import Freeze as Freeze
from .gated_linear_units import GatedLinearUnits as GatedLinearUnits
from .ghost_batchnorm import GhostBatchNorm as GhostBatchNorm
from .gradient_clipping import GradientClipping as GradientClipping
from .gyro_dropout import GyroDropout as GyroDropout
from .label_smoothing import LabelSmoothing as LabelSmoothing
from .layer_freezing import LayerFreezing as LayerFreezing
from .lora import LoRA as LoRA
from .low_precision_norms import (
    LowPrecisionGroupNorm as LowPrecisionGroupNorm,
    LowPrecisionLayerNorm as LowPrecisionLayerNorm,
)
from .mixup import MixUp as MixUp
from .no_op_model import NoOpModel as NoOpModel
from .progressive_resizing import ProgressiveResizing as ProgressiveResizing
from .randaugment import RandAugment as RandAugment
from .sam import SAM as SAM
from .scale_schedule import ScaleSchedule as ScaleSchedule
from .selective_backprop import SelectiveBackprop as SelectiveBackprop
from .seq_length_warmup import SeqLengthWarmup as SeqLengthWarmup
from .skip_bad_steps import SkipBadSteps as SkipBadSteps
from .squeeze_excite import SqueezeExcite as SqueezeExcite
from .stochastic_depth import StochasticDepth as StochasticDepth
from .swa import SWA as SWA
from .weight_standardization import WeightStandardization as WeightStandardization
from .z_loss import ZLoss as ZLoss

METHODS: Registry
