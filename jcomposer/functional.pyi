# Written by `make names`.

from .layers.positions import alibi_slopes as alibi_slopes
from .methods.alibi import alibi_bias as alibi_bias, apply_alibi as apply_alibi
from .methods.augmix import augment_and_mix as augment_and_mix, augmix_image as augmix_image
from .methods.batch_size_warmup import batch_size_ramp as batch_size_ramp
from .methods.blurpool import apply_blurpool as apply_blurpool, blur_2d as blur_2d
from .methods.channels_last import apply_channels_last as apply_channels_last
from .methods.colout import colout as colout, colout_batch as colout_batch
from .methods.cutmix import cutmix_batch as cutmix_batch
from .methods.cutout import cutout as cutout, cutout_batch as cutout_batch
from .methods.distillation import distillation_loss as distillation_loss
from .methods.ema import compute_ema as compute_ema
from .methods.factorize import (
    apply_factorization as apply_factorization,
    factorize_conv2d as factorize_conv2d,
    factorize_matrix as factorize_matrix,
)
from .methods.freeze import apply_freeze as apply_freeze
from .methods.gated_linear_units import apply_gated_linear_units as apply_gated_linear_units
from .methods.ghost_batchnorm import apply_ghost_batchnorm as apply_ghost_batchnorm
from .methods.gradient_clipping import apply_gradient_clipping as apply_gradient_clipping
from .methods.gyro_dropout import (
    apply_gyro_dropout as apply_gyro_dropout,
    drop_by_masks as drop_by_masks,
    gyro_masks as gyro_masks,
)
from .methods.label_smoothing import smooth_labels as smooth_labels
from .methods.layer_freezing import freeze_layers as freeze_layers
from .methods.lora import apply_lora as apply_lora, merge_lora as merge_lora
from .methods.low_precision_norms import (
    apply_low_precision_groupnorm as apply_low_precision_groupnorm,
    apply_low_precision_layernorm as apply_low_precision_layernorm,
)
from .methods.mixup import mixup_batch as mixup_batch
from .methods.no_op_model import no_op_loss as no_op_loss
from .methods.progressive_resizing import resize_batch as resize_batch, resize_inputs as resize_inputs
from .methods.randaugment import randaugment as randaugment, randaugment_image as randaugment_image
from .methods.sam import sam_gradient as sam_gradient
from .methods.scale_schedule import scale_schedule as scale_schedule, scale_scheduler as scale_scheduler
from .methods.selective_backprop import (
    do_selective_backprop as do_selective_backprop,
    select_using_loss as select_using_loss,
    selective_backprop as selective_backprop,
    should_selective_backprop as should_selective_backprop,
)
from .methods.seq_length_warmup import (
    apply_seq_length_warmup as apply_seq_length_warmup,
    set_batch_sequence_length as set_batch_sequence_length,
)
from .methods.skip_bad_steps import detect_gradient_spike as detect_gradient_spike
from .methods.squeeze_excite import apply_se as apply_se, apply_squeeze_excite as apply_squeeze_excite
from .methods.stochastic_depth import apply_stochastic_depth as apply_stochastic_depth
from .methods.swa import compute_swa as compute_swa
from .methods.weight_standardization import (
    apply_weight_standardization as apply_weight_standardization,
    standardize_kernel as standardize_kernel,
)
from .methods.z_loss import z_loss as z_loss
