"""The settings and the job with which the contract suite runs each method."""

import dataclasses
from collections.abc import Callable

import numpy as np
from flax import nnx

from jcomposer.layers import Residual
from tests.interop import twins
from tests.support import ONE_DEVICE, ConvNet, images

STEPS = 8
TOKENS = np.cumsum(np.random.default_rng(0).integers(1, 3, size=(32, 16)), axis=1) % 24


class NormedNet(ConvNet):
    """Its norms feed a mean and an activation, where 16 bits show."""

    def __init__(self):
        super().__init__()
        self.norm = nnx.GroupNorm(16, 4, rngs=nnx.Rngs(0))
        self.down = nnx.Sequential(self.down, nnx.LayerNorm(16, rngs=nnx.Rngs(0)))


class ResidualNet(ConvNet):
    def __init__(self):
        super().__init__()
        rngs = nnx.Rngs(1)
        branch = nnx.Conv(16, 16, (3, 3), rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.down = nnx.Sequential(self.down, Residual(*branch))


def vision(model=ConvNet):
    return {"model": model(), "train_dataset": images(32), "val_dataset": images(8, seed=1)}


def mixed_precision():
    return vision(NormedNet) | {"precision": "bf16"}


def residual():
    return vision(ResidualNet)


def language():
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 32, "n_positions": 16, "vocab_size": 24}}
    return {"model": model, "train_dataset": {"input_ids": TOKENS}, "val_dataset": {"input_ids": TOKENS[:8]}}


@dataclasses.dataclass(frozen=True)
class Contract:
    """How to put a method to work.

    Attributes:
        settings: The method's arguments, which must make it act within a run of `STEPS` steps.
        job: Returns the config keys for the model and the data, and any others that the method needs.
        active_at: A step in the middle of its work, at which the run is stopped and resumed.
        no_op: Whether it is meant to leave the run as it is.
        twin: Makes a stock PyTorch counterpart of the job's model, unless that is built in.
        tolerance: How far a sharded run may be from one device's.
    """

    settings: dict = dataclasses.field(default_factory=dict)
    job: Callable[[], dict] = vision
    active_at: int = 5
    no_op: bool = False
    tolerance: float = 2e-4
    twin: Callable[[], object] = twins.ConvNet

    def config(self, *listed, **changes):
        shared = {
            "batch_size": 8,
            "eval_batch_size": 8,
            "microbatches": 2,
            "max_duration": f"{STEPS}ba",
            "optimizer": {"decoupled_sgdw": {"lr": 0.1, "momentum": 0.5, "weight_decay": 1e-3}},
            "log_interval": "1ba",
            "eval_interval": "1dur",
            "save_interval": None,
            "parallelism": ONE_DEVICE,
            "loggers": [],
        }
        return shared | self.job() | {"methods": list(listed)} | changes


CONTRACTS = {
    "alibi": Contract({"train_sequence_length_scaling": 0.5}, job=language),
    "augmix": Contract(),
    "batch_size_warmup": Contract({"duration": "2ba", "doublings": 1}, active_at=3),
    "blurpool": Contract(),
    "channels_last": Contract(no_op=True),
    "colout": Contract(),
    "cutmix": Contract(),
    "cutout": Contract(),
    "distillation": Contract({"teacher": NormedNet()}),
    "dummy": Contract(no_op=True),
    "ema": Contract({"half_life": "1ba", "update_interval": "2ba"}),
    "factorize": Contract({"min_channels": 16, "latent_channels": 0.5, "min_features": 4, "latent_features": 3}),
    "freeze": Contract({"weights": "down"}),
    "gated_linear_units": Contract(job=language),
    "ghost_batchnorm": Contract({"ghost_batch_size": 2}),
    "gradient_clipping": Contract({"clipping_threshold": 0.5}),
    "gyro_dropout": Contract({"p": 0.25, "sigma": 4, "tau": 2}),
    "label_smoothing": Contract(),
    "layer_freezing": Contract({"freeze_start": 0.0, "buckets": 2}),
    "lora": Contract({"r": 2, "lora_alpha": 64, "lora_dropout": 0.1}, language),
    "low_precision_groupnorm": Contract(job=mixed_precision, tolerance=3e-2, twin=twins.NormedNet),
    "low_precision_layernorm": Contract(job=mixed_precision, tolerance=3e-2, twin=twins.NormedNet),
    "mixup": Contract({"alpha": 1.0}),
    "no_op_model": Contract(),
    "progressive_resizing": Contract({"buckets": 2, "delay_fraction": 0.75, "finetune_fraction": 0.25}),
    "randaugment": Contract({"severity": 3, "depth": 1}),
    "sam": Contract({"rho": 0.2, "interval": 2}),
    "scale_schedule": Contract({"ratio": 0.75}, active_at=3),
    "selective_backprop": Contract({"start": 0.25, "scale_factor": 0.5}),
    "seq_length_warmup": Contract({"duration": 1.0, "buckets": 2}, job=language, active_at=3),
    "skip_bad_steps": Contract({"spike_factor": 100, "warmup_steps": 1}, no_op=True),
    "squeeze_excite": Contract({"latent_channels": 4, "min_channels": 16}),
    "stochastic_depth": Contract({"drop_rate": 0.5, "drop_warmup": 0.25}, residual, twin=twins.ResidualNet),
    "swa": Contract({"swa_start": "3ba", "swa_end": "7ba", "update_interval": "2ba"}),
    "weight_standardization": Contract({"n_last_layers_ignore": 1}),  # no norm follows that one
    "z_loss": Contract(job=language),
}
