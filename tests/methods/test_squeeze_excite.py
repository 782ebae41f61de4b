import jax
import numpy as np
import pytest
from flax import nnx

from jcomposer import ConfigError, interop
from jcomposer.methods.squeeze_excite import SqueezeExcite2d, SqueezeExciteConv2d, apply_squeeze_excite
from tests.reference import cases, from_torch_layout, nchw, nhwc
from tests.support import ConvNet


def load(se, case):
    for layer, role in ((se.reduce, "fc1"), (se.expand, "fc2")):
        assert layer.kernel.shape == case[role].T.shape
        layer.kernel[...] = case[role].T


@cases("squeeze_excite", "count", "fraction")
def test_gate(case):
    load(se := SqueezeExcite2d(**case.args, rngs=nnx.Rngs(0)), case)
    case.expect("out", nchw(se(nhwc(case["x"]))))


@cases("squeeze_excite", "conv")
def test_conv_and_its_export(case):
    conv = nnx.Conv(3, 8, (3, 3), padding=case.args["padding"], rngs=nnx.Rngs(0))
    conv.kernel[...], conv.bias[...] = from_torch_layout(case["weight"]), case["bias"]
    gated = apply_squeeze_excite(conv, case.args["latent_channels"], 3)
    load(gated.se, case)
    case.expect("out", nchw(gated(nhwc(case["x"]))))
    roles = {"conv.weight": "weight", "conv.bias": "bias"}
    roles |= {"se.pool_and_mlp.2.weight": "fc1", "se.pool_and_mlp.4.weight": "fc2"}
    np.testing.assert_equal(interop.to_numpy(gated), {name: case[role] for name, role in roles.items()})


def test_both_sides_must_be_wide_and_nothing_is_wrapped_twice():
    model = apply_squeeze_excite(ConvNet(), 4, 16)
    assert (type(model.stem), type(model.down)) == (nnx.Conv, SqueezeExciteConv2d)
    assert (model.down.out_features, model.down.kernel.shape) == (16, (3, 3, 16, 16))
    with pytest.raises(ConfigError, match=r"nnx\.Conv with at least 16"):
        apply_squeeze_excite(model, 4, 16)


def test_the_hidden_width_never_rounds_to_zero():
    assert SqueezeExcite2d(8, 0.01, rngs=nnx.Rngs(0)).reduce.out_features == 1


def test_new_weights_follow_the_key_and_pytorchs_bound():
    model = ConvNet()
    default, again, other = (
        apply_squeeze_excite(model, 4, 16, key=key).down.se.reduce.kernel[...]
        for key in (None, None, jax.random.key(1))
    )
    assert (default == again).all() and (default != other).all()
    assert 0.2 < abs(default).max() <= 16**-0.5
