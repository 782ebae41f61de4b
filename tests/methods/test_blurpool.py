import warnings

import optax
import pytest
from flax import nnx

from jcomposer import JComposerWarning, functional as CF, make_step
from jcomposer.methods.blurpool import BlurConv, BlurMaxPool, BlurPool
from jcomposer.models import Classification, resnet20_cifar10
from tests.reference import cases, from_torch_layout, nchw, nhwc
from tests.support import ConvNet, images


@cases("blur_2d")
def test_blur(case):
    case.expect("out", nchw(CF.blur_2d(nhwc(case["x"]), case.args["stride"])))


@cases("blur_max_pool")
def test_pool(case):
    case.expect("out", nchw(BlurMaxPool(**case.args)(nhwc(case["x"]))))


@cases("blur_conv")
def test_conv(case):
    args = case.args
    size = (args["kernel_size"],) * 2
    conv = nnx.Conv(3, 4, size, args["stride"], padding=args["padding"], use_bias=args["bias"], rngs=nnx.Rngs(0))
    conv.kernel[...] = from_torch_layout(case["weight"])
    if args["bias"]:
        conv.bias[...] = case["bias"]
    blurred = CF.apply_blurpool(conv, blur_first=args["blur_first"], min_channels=3)
    case.expect("out", nchw(blurred(nhwc(case["x"]))))


def test_it_takes_strided_convolutions_and_shortcuts():
    model = nnx.eval_shape(lambda: CF.apply_blurpool(resnet20_cifar10(rngs=nnx.Rngs(0))))
    found = {".".join(map(str, path)) for path, layer in nnx.iter_modules(model) if isinstance(layer, BlurConv)}
    assert found == {"blocks.3.conv1", "blocks.3.shortcut.0", "blocks.6.conv1", "blocks.6.shortcut.0"}


def test_a_result_that_is_thrown_away_warns():
    with pytest.warns(JComposerWarning, match="never used"):
        CF.apply_blurpool(ConvNet())
    with warnings.catch_warnings(action="error"):
        model = CF.apply_blurpool(ConvNet())
    assert isinstance(model.pool, BlurMaxPool)


def test_pools_that_are_function_calls_are_reported():
    class Functional(ConvNet):
        def __call__(self, x):
            return super().__call__(nnx.max_pool(x, (3, 3), (2, 2)))

    with pytest.warns(JComposerWarning, match=r"cannot reach 1 max pool\(s\) \(3x3\)"):
        make_step(Functional(), Classification(), optax.sgd(0.1), [BlurPool()], sample=images(2))
