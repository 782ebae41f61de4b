import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from jcomposer import ConfigError, JComposerWarning, interop
from jcomposer.core.step.step import Step
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.methods.blurpool import BlurPool
from jcomposer.methods.factorize import Factorize
from jcomposer.methods.squeeze_excite import SqueezeExcite
from jcomposer.methods.weight_standardization import (
    StandardizedConv,
    WeightStandardization,
    apply_weight_standardization,
)
from jcomposer.models import Classification
from tests.reference import cases, from_torch_layout, nchw, nhwc
from tests.support import ConvNet, assert_close, images


def standardized(model):
    return {".".join(path) for path, layer in nnx.iter_modules(model) if isinstance(layer, StandardizedConv)}


def standardized_by(*methods, **options):
    return Step(ConvNet(), Classification(), optax.sgd(0.1), methods, Timeline(), **options).job.inspect(standardized)


@cases("weight_standardization")
def test_reference_and_export(case):
    kernel = from_torch_layout(case["weight"])
    conv = nnx.Conv(*kernel.shape[-2:], kernel.shape[:-2], padding="VALID", rngs=nnx.Rngs(0))
    conv.kernel[...], conv.bias[...] = jnp.asarray(kernel), case["bias"]
    conv = apply_weight_standardization(conv)
    case.expect("out", nchw(conv(nhwc(case["x"]))))
    case.expect("weight", conv.kernel[...].transpose(-1, -2, *range(kernel.ndim - 2)))
    case.expect("standardized", interop.to_numpy(conv)["weight"])


def test_the_gradient_passes_through_it_and_a_subclass_keeps_its_call():
    class Squared(nnx.Conv):
        def __call__(self, x):
            return super().__call__(x) ** 2

    conv, x = apply_weight_standardization(Squared(3, 2, (2, 2), rngs=nnx.Rngs(0))), images(1, size=4)["image"]
    grad = jax.jit(jax.grad(lambda conv: conv(x).mean()))(conv).kernel[...]
    assert conv(x).min() >= 0 and abs(grad).max() > 0.1
    assert_close(grad.sum((0, 1, 2)), 0, 1e-4)  # shifting a channel's weights changes nothing


def test_the_last_convolutions_are_those_that_run_last():
    assert standardized_by(WeightStandardization(1), sample=images(2)) == {"stem"}
    assert standardized(apply_weight_standardization(ConvNet(), 1, sample=images(2)["image"])) == {"stem"}
    with pytest.warns(JComposerWarning, match="sample="):
        assert standardized(apply_weight_standardization(ConvNet(), 1)) == {"down"}
    with pytest.warns(JComposerWarning, match="Try n_last_layers_ignore: 1"):
        assert not standardized_by(WeightStandardization(2))


def test_it_reaches_convolutions_that_other_methods_rebuild():
    others = BlurPool(), Factorize(min_channels=16), SqueezeExcite(min_channels=4)
    expected = {"stem", "down.conv.module0.conv", "down.conv.module1.conv"}
    assert standardized_by(WeightStandardization(), *others) == expected


def test_it_does_not_stack():
    with pytest.raises(ConfigError, match="not yet standardized"):
        apply_weight_standardization(apply_weight_standardization(ConvNet()))
