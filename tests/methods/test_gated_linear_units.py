import jax
import numpy as np
import pytest
from flax import nnx

from jcomposer import JComposerError, interop
from jcomposer.core.model.variables import split
from jcomposer.layers.feed_forward import FeedForward
from jcomposer.methods.gated_linear_units import GatedLinearUnits, apply_gated_linear_units
from jcomposer.models.gpt2 import GPT2
from tests.reference import cases
from tests.support import assert_close, assert_same_bits


def block(width=6, hidden=24, **options):
    rngs = nnx.Rngs(0)
    up = nnx.Linear(width, hidden, kernel_init=nnx.initializers.normal(3.0), rngs=rngs)
    return FeedForward(up, nnx.Linear(hidden, width, bias_init=nnx.initializers.ones, rngs=rngs), **options)


@cases("gated_linear_units")
def test_equals_composer_s_bert_block_with_a_norm_after_it(case):
    args, inside = case.args, []
    biases = args["gated_layer_bias"], args["non_gated_layer_bias"]
    layer = apply_gated_linear_units(block(args["d_embed"], args["d_ff"]), args["act_fn"], *biases, width_scale=1)
    for name, shaped in split(layer)[1].params.items():
        owner, own = name.split(".")
        getattr(getattr(layer, owner), own)[...] = case[name.replace("kernel", "weight")].T.reshape(shaped.shape)
    exported = interop.to_numpy(layer)
    assert_same_bits(exported, {name: case[name] for name in exported})

    norm = nnx.LayerNorm(args["d_embed"], epsilon=args["layernorm_eps"], rngs=nnx.Rngs(0))
    norm.scale[...], norm.bias[...] = case["layernorm.weight"], case["layernorm.bias"]
    layer.dropout = lambda hidden: inside.append(hidden) or hidden
    projected = layer(case["x"])
    case.expect("gated", inside[0])
    case.expect("projected", projected)
    case.expect("out", norm(projected + case["residual"]))


def test_gpt2_keeps_its_size_unless_the_width_is_kept():
    def feed_forward_weights(rewrite):
        params = jax.eval_shape(lambda: split(rewrite(GPT2(n_layer=1, rngs=nnx.Rngs(0))))[1].params)
        return sum(like.size for name, like in params.items() if ".mlp." in name and name.endswith("kernel"))

    before = feed_forward_weights(lambda model: model)
    assert feed_forward_weights(apply_gated_linear_units) == before
    assert feed_forward_weights(lambda model: apply_gated_linear_units(model, width_scale=1)) == 1.5 * before


def test_a_block_keeps_its_weights_scale_activation_and_dropout():
    old = block(32, 24, act_fn=nnx.relu, dropout=nnx.Dropout(1.0, rngs=nnx.Rngs(0)))
    new, x = apply_gated_linear_units(old), np.ones((1, 32), np.float32)
    assert_close(new(x), np.ones((1, 32)))  # all is dropped but the last bias
    new.eval()
    hidden = nnx.relu(x @ old.c_fc.kernel[:, :16]) * new.non_gated_layer(x)
    assert_close(new(x), hidden @ old.c_proj.kernel[:16] + 1, 1e-3)
    assert new.non_gated_layer.kernel[...].std() == pytest.approx(3, rel=0.15)


def test_shared_blocks_stay_shared_and_others_get_weights_of_their_own():
    shared = block()
    model = nnx.Sequential(shared, shared, block())
    first, second, third = apply_gated_linear_units(model).layers
    assert first is second
    assert model.layers[0] is shared
    rekeyed = apply_gated_linear_units(model, key=jax.random.key(1)).layers[0]
    for other in (third, rekeyed):
        assert not np.allclose(first.non_gated_layer.kernel[...], other.non_gated_layer.kernel[...])


def test_refusals():
    with pytest.raises(JComposerError, match=r"looks for a jcomposer\.layers\.FeedForward"):
        apply_gated_linear_units(block().c_fc)
    with pytest.raises(JComposerError, match="holds a Sequential and a Linear"):
        apply_gated_linear_units(FeedForward(nnx.Sequential(), block().c_proj))
    with pytest.raises(JComposerError, match="Did you mean 'silu'"):
        GatedLinearUnits("sillu")
    with pytest.raises(JComposerError, match="width_scale"):
        GatedLinearUnits(width_scale=1.5)
