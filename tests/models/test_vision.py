"""The vision zoo against torchvision 0.22 and Composer 0.4, and under the methods that rewrite a model."""

import math
import zlib

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import JComposerError, methods
from jcomposer.core.model.modules import layers_by_path
from jcomposer.core.step.step import Step
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.layers import MaxPool, Residual
from jcomposer.models import MODELS, Classification, UNet
from jcomposer.models.efficientnet import InvertedBottleneck, InvertedResidual
from jcomposer.models.parts import Parts, in_turn
from jcomposer.models.resnet import BasicBlock, ResNetBottleneck
from jcomposer.models.unet import UNetDown, UNetUp
from tests.reference import from_torch_layout, nhwc
from tests.support import images, long

TORCH_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
RESNEXT = {"resnet50": {"groups": 32, "width_per_group": 4}}


def abstract(spec):
    return nnx.eval_shape(lambda: MODELS.parse(spec).given(rngs=nnx.Rngs(0)).build())


def count(model):
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))


def torch_weights(name, shape, gain):
    """A state dict's entry, from its key and its shape alone. So equal logits prove equal names too."""
    values = np.resize(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, 1009).astype(np.float32), shape)
    if len(shape) > 1:
        return values * (gain / math.prod(shape[1:])) ** 0.5
    return values / 4 + name.endswith(("weight", "running_var"))


@pytest.mark.parametrize(
    ("spec", "parameters", "shape", "gain", "last_logits"),
    [
        ("resnet9_cifar10", 2_447_946, (1, 3, 32, 32), 9, [1.06006, -0.11665, -0.78866, 0.00165]),
        long("resnet18", 11_689_512, (1, 3, 34, 33), 3, [0.42711, -0.21185, -0.10287, -0.39775]),
        long(RESNEXT, 25_028_904, (1, 3, 34, 33), 3, [0.0375, -0.16569, -2.89509, -0.71493]),
        long("efficientnetb0", 5_288_548, (1, 3, 34, 33), 9, [25.15163, 13.19937, 37.35627, 14.80875]),
        long("unet", 24_543_268, (1, 4, 64, 96), 3, [-1.61289, 0.49968, -1.05771, 0.023]),
    ],
    ids=["resnet9", "resnet18", "resnext50", "efficientnetb0", "unet"],
)
def test_the_logits_are_pytorch_s(spec, parameters, shape, gain, last_logits):
    model = abstract(spec)
    assert count(model) == parameters
    model.eval()
    graphdef, state, generators = nnx.split(model, (nnx.Param, nnx.BatchStat), ...)
    for (*path, name), variable in nnx.to_flat_state(state):
        *window, inputs, outputs = variable.shape if variable.ndim > 1 else (0, 0)
        stored = (outputs, inputs, *window) if variable.ndim > 1 else variable.shape
        variable.set_value(
            from_torch_layout(torch_weights(".".join(map(str, [*path, TORCH_NAMES[name]])), stored, gain))
        )
    x = nhwc(np.random.RandomState(0).randn(*shape).astype(np.float32))
    logits = jax.jit(lambda state: nnx.merge(graphdef, state, generators)(x))(state)
    np.testing.assert_allclose(np.ravel(logits)[-4:], last_logits, rtol=1e-4, atol=1e-4)


def test_a_deeper_resnet_has_torchvision_s_size():
    assert count(abstract("resnet34")) == 21_797_672


@pytest.mark.long
def test_efficientnet_drops_the_branches_of_whole_examples_and_later_ones_more_often():
    blocks = enumerate(abstract("efficientnetb0").blocks)
    rates = {index: block.drop_connect.rate for index, block in blocks if isinstance(block, Residual)}
    assert rates == pytest.approx({index: 0.2 * index / 16 for index in (2, 4, 6, 7, 9, 10, 12, 13, 14)})

    @jax.jit
    def changes(x):
        block = InvertedResidual(4, 3, 0.25, Parts(nnx.Rngs(0)))
        return block(x) - x, block.branch(x)

    change, branch = map(np.asarray, changes(np.random.RandomState(0).randn(200, 2, 2, 4).astype(np.float32)))
    kept = change.any((1, 2, 3))
    assert 130 < kept.sum() < 170
    np.testing.assert_allclose(change[kept], branch[kept] / 0.75, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "path", "std"),
    [
        ("resnet18", "conv1", math.sqrt(2 / (64 * 49))),
        ({"resnet18": {"initializers": ["kaiming_normal"]}}, "conv1", math.sqrt(2 / (3 * 49))),
        ("efficientnetb0", "blocks.14.conv_depthwise", math.sqrt(2 / 25)),
        ({"efficientnetb0": {"num_classes": 10}}, "classifier", math.sqrt(1 / (3 * 10))),
        ({"unet": {"widths": [32, 64]}}, "upsamples.0.transp_conv", math.sqrt(1 / (3 * 32 * 4))),
    ],
)
def test_each_model_starts_as_its_original_does(spec, path, std):
    def kernel():
        layer = MODELS.parse(spec).given(rngs=nnx.Rngs(0)).build()
        for name in path.split("."):
            layer = getattr(layer, name)
        return layer.kernel[...]

    assert np.std(np.asarray(jax.jit(kernel)())) == pytest.approx(std, rel=0.03)


def test_unet_takes_any_size():
    logits = jax.eval_shape(lambda: UNet(3, 1, widths=[2, 2, 2], rngs=nnx.Rngs(0))(np.zeros((1, 13, 6, 1))))
    assert logits.shape == (1, 13, 6, 3)


def test_what_a_model_cannot_do_is_refused():
    with pytest.raises(JComposerError, match="groups: must be 1, since ResNet-18 has no bottlenecks"):
        abstract({"resnet18": {"groups": 2}})
    with pytest.raises(JComposerError, match="built for 32x32 images, and these are 28x28"):
        abstract("resnet9_cifar10")(np.zeros((1, 28, 28, 3)))


class EveryBlock(nnx.Module):
    def __init__(self, rngs):
        parts = Parts(rngs)
        self.stem = nnx.List([parts.conv(3, 8, 7, 2), MaxPool(3, 2, 1)])
        self.blocks = nnx.List([BasicBlock(8, 8, 1, parts), ResNetBottleneck(8, 8, 8, 2, 2, parts)])
        self.blocks.extend([InvertedBottleneck(8, 4, 5, 2, parts), InvertedResidual(4, 3, 0.1, parts)])
        self.down, self.up = UNetDown(4, 8, 2, parts), UNetUp(8, 4, parts)

    def __call__(self, x):
        x = in_turn([*self.stem, *self.blocks], x)
        return self.up(self.down(x), x).mean((1, 2))


REWRITES = [
    methods.BlurPool(min_channels=4),
    methods.Factorize(min_channels=8),
    methods.SqueezeExcite(2, min_channels=8),
    methods.GhostBatchNorm(2),
    methods.StochasticDepth(),
    methods.WeightStandardization(),
]


@pytest.mark.long
def test_a_step_traces_with_every_rewrite_on_every_kind_of_block():
    batch = images(4, size=48)
    step = Step(EveryBlock, Classification(), optax.sgd(0.1), REWRITES, Timeline(1), sample=batch)
    assert step.trace(batch).out_info[1]["loss/train/total"].shape == ()
    layers = step.job.inspect(layers_by_path)
    dropped = {path for path, layer in layers.items() if hasattr(layer, "stochastic_depth")}
    assert dropped == {"blocks.0", "blocks.1", "blocks.3", "down"}
    assert all(f"{path}.{layers[path].last_layer}" in layers for path in dropped)
