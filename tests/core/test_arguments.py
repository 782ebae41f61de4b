"""What a newcomer from Composer or Flax tries first."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

from jcomposer import ConfigError, Task, Timeline, functional as CF, make_step, methods, optim
from tests.support import ConvNet

IMAGES, LABELS = np.zeros((4, 8, 8, 3), np.float32), np.arange(4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.DecoupledAdamW(iter([]), lr=1e-3), "DecoupledAdamW takes only its settings"),
        (lambda: optim.SGD(params=[], lr=0.1), "params: is unknown.*no model, parameters"),
        (lambda: optim.AdamW(optax.constant_schedule(1)), "lr: expected a number, not a value of type function"),
        (lambda: optim.CosineDecay(optim.AdamW(), T_max=10), "t_max: expected a time"),
        (lambda: optim.MultiStep("30ep"), "milestones: expected a list"),
        (lambda: optim.make_optimizer("adam", optim.CosineDecay()), "make_schedule turns"),
        (lambda: make_step(ConvNet(), "classification", optax.sgd(1), ["mixup"]), "task: must be a Task object"),
        (lambda: methods.EMA(ConvNet()), "EMA takes only its settings"),
        (lambda: methods.MixUp(alfa=1), "Did you mean 'alpha'"),
        (lambda: CF.apply_blurpool(linen.Dense(2)), "must be an nnx.Module, not a value of type flax.linen"),
        (lambda: CF.apply_blurpool(ConvNet(), optimizers=None), "Make the optimizer for the model"),
        (lambda: CF.apply_gradient_clipping(ConvNet(), "norm", 1), "must be gradients"),
        (lambda: CF.compute_ema(ConvNet(), nnx.state(ConvNet())), "must have the structure of the weights"),
        (lambda: CF.mixup_batch(jax.random.key(0), IMAGES, LABELS), "Pass that as key="),
        (lambda: CF.mixup_batch(IMAGES, LABELS, key=nnx.Rngs(0)), r"or rngs\(\)"),
        (lambda: CF.mixup_batch(IMAGES, LABELS, 1.5), "mixing: must lie between 0 and 1"),
        (lambda: CF.mixup_batch(IMAGES, LABELS[:2], 0.5, indices=LABELS), "one target for each of 4"),
        (lambda: CF.smooth_labels(LABELS, 0.1), "The arguments of smooth_labels are logits, target"),
        (lambda: CF.cutout_batch(np.zeros((4, 3, 8, 8)), centers=[[1, 1]]), "channels last"),
        (lambda: CF.resize_batch(IMAGES[0], None, 0.5), "needs NHWC images"),
        (lambda: CF.resize_batch(IMAGES, np.ones((4, 5, 4)), 0.5, resize_targets=True), "are boxes or points"),
        (lambda: CF.sam_gradient(nnx.value_and_grad(lambda model, x: 0.0), ConvNet()), "lambda model: loss"),
        (lambda: CF.sam_gradient(nnx.value_and_grad(lambda model, x: 0.0), ConvNet(), IMAGES), "rho: must be a number"),
        (lambda: CF.sam_gradient(nnx.value_and_grad(lambda m: m(IMAGES)), nnx.state(ConvNet(), nnx.Param)), "For nnx"),
        (lambda: optim.make_schedule({"step": {"step_size": "1ba", "gamma": -1}}, "4ba"), "gamma: must be 0 or more"),
        (lambda: optim.make_schedule({"linear": {"t_warmup": "1e10ba"}}, "4ba"), "t_warmup: is more than the 2,147"),
        (lambda: methods.SWA(update_interval="1e10ba").window(Timeline().lasting("9ba")), "update_interval: is more"),
        (lambda: methods.SWA(anneal_steps=10**18), "anneal_steps: must lie between 1 and 2,147,483,647"),
        (lambda: methods.BatchSizeWarmup("1e99ba").timeline(Timeline.of(8, 5)), "duration: is more than the 2,147"),
        (lambda: methods.BatchSizeWarmup("1e9ba").timeline(Timeline.of(8, 5).lasting(2)), "is longer than the run"),
        (lambda: methods.GyroDropout(1), "p: must be at least 0 and below 1"),
        (lambda: methods.GyroDropout(np.float32("nan")), "p: must be at least 0 and below 1"),
        (lambda: methods.GyroDropout("half"), "p: expected a number"),
        (lambda: methods.SWA(swa_lr=0), "swa_lr: must be above 0"),
        (lambda: methods.LayerFreezing(buckets=1), "buckets: must be 2 or more. Or give null"),
        (lambda: methods.METHODS.build({"layer_freezing": {"buckets": True}}), "buckets: expected a number"),
        (lambda: type("Own", (methods.MixUp,), {})(alpha=-1), "alpha: must be 0 or more"),
        (lambda: CF.apply_lora(ConvNet(), bias="al"), "bias: 'al' is unknown. Did you mean 'all'"),
        (lambda: CF.apply_gated_linear_units(ConvNet(), width_scale=0), "must be above 0 and at most 1"),
        (lambda: methods.EMA(ema_start="1e10ba").plan(Timeline()), "ema_start: is more"),
        (lambda: jax.jit(lambda scale: CF.resize_batch(IMAGES, None, scale))(0.5), "cannot be traced"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()


def test_an_optimizers_settings_say_how_to_step_with_them():
    with pytest.raises(AttributeError, match="make_optimizer"):
        nnx.Optimizer(ConvNet(), optim.AdamW(), wrt=nnx.Param)


def test_tensors_are_taken_as_arrays():
    import torch

    mixed, partner, _ = CF.mixup_batch(torch.eye(2), torch.arange(2), 0.25, indices=np.array([1, 0]))
    np.testing.assert_array_equal([*mixed, partner], [[0.75, 0.25], [0.25, 0.75], [1, 0]])


def test_pytorch_s_losses_are_refused_where_they_are_given():
    import torch

    for loss in (torch.nn.CrossEntropyLoss(), torch.nn.functional.cross_entropy):
        with pytest.raises(ConfigError, match="criterion: is PyTorch's"):
            Task(criterion=loss)
        with pytest.raises(ConfigError, match="loss_fun: is PyTorch's"):
            CF.select_using_loss(IMAGES, LABELS, ConvNet(), loss)
