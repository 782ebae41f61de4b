import math

import jax
import numpy as np
import pytest
from flax import nnx

from jcomposer import JComposerError
from jcomposer.models import GPT2, MLP, MODELS


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "count"),
    [
        ("mnist_classifier", 21_610),
        ("resnet20_cifar10", 272_474),
        ("resnet56_cifar10", 855_770),
        ("gpt2", 124_439_808),
        ({"gpt2": {"n_embd": 512, "n_layer": 8, "n_head": 8}}, 51_475_968),
    ],
)
def test_parameter_counts_are_composer_s(spec, count):
    model = nnx.eval_shape(lambda: MODELS.parse(spec).given(rngs=nnx.Rngs(0)).build())
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == count


@pytest.mark.parametrize(
    ("initializers", "std", "bounded"),
    [
        ([], 1 / math.sqrt(3 * 400), True),
        (["xavier_uniform", "kaiming_normal"], math.sqrt(2 / 400), False),
        (["kaiming_uniform"], math.sqrt(2 / 400), True),
        (["xavier_uniform"], math.sqrt(2 / 500), True),
        (["xavier_normal"], math.sqrt(2 / 500), False),
    ],
)
def test_initializers(initializers, std, bounded):
    kernel = np.asarray(MLP(400, 100, [], initializers, rngs=nnx.Rngs(0)).fc1.kernel[...])
    assert kernel.std() == pytest.approx(std, rel=0.02)
    assert abs(kernel).max() < 1.001 * math.sqrt(3) * std if bounded else abs(kernel).max() > 3 * std


def test_norm_and_bias_initializers():
    spec = {"mnist_classifier": {"initializers": ["bn_uniform", "linear_log_constant_bias"]}}
    model = MODELS.parse(spec).given(rngs=nnx.Rngs(0)).build()
    assert 0 <= model.bn.scale[...].min() < 0.2 < 0.8 < model.bn.scale[...].max() < 1
    np.testing.assert_allclose(model.fc2.bias[...], -math.log(10))


def test_gpt2_scales_its_output_projections_down_with_depth():
    mlp = GPT2(2, 2, 128, 8, 8, rngs=nnx.Rngs(0)).transformer.h[0].mlp
    np.testing.assert_allclose([mlp.c_fc.kernel[...].std(), mlp.c_proj.kernel[...].std()], [0.02, 0.01], rtol=0.02)


@pytest.mark.parametrize(
    ("name", "key"),
    [("gpt2", "n_layer"), ("bert", "hidden_size"), ("llama", "head_dim"), ("resnet18", "num_classes")],
)
def test_an_absurd_size_is_refused_before_anything_is_built(name, key):
    with pytest.raises(JComposerError, match=f"{key}: is 120,000,000, and must be at most"):
        MODELS.parse({name: {key: 120_000_000}}).given(rngs=nnx.Rngs(0)).build()
