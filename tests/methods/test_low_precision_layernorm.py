import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from jcomposer import ConfigError, JComposerWarning
from jcomposer.core.step.step import Step
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.methods.low_precision_norms import (
    LowPrecisionGroupNorm,
    LowPrecisionLayerNorm,
    apply_low_precision_layernorm,
)
from jcomposer.models import Classification
from tests.methods.contract import NormedNet
from tests.support import ConvNet, assert_close


def norm_types(method, precision):
    step = Step(NormedNet(), Classification(), optax.sgd(0.1), [method], Timeline(), precision=precision)
    return step.job.inspect(lambda model: (model.norm.dtype, model.down.layers[1].dtype))


def test_each_method_lowers_its_own_norms_to_the_runs_type():
    assert norm_types(LowPrecisionLayerNorm(), "bf16") == (None, jnp.bfloat16)
    assert norm_types(LowPrecisionGroupNorm("after_load"), "amp_fp16") == (jnp.float16, None)


def test_under_fp32_it_only_warns():
    with pytest.warns(JComposerWarning, match="low_precision_layernorm changes nothing"):
        assert norm_types(LowPrecisionLayerNorm(), "fp32") == (None, None)


def test_weights_and_statistics_stay_in_float32():
    norm = nnx.LayerNorm(64, rngs=nnx.Rngs(0))
    x = (300 * jax.random.normal(jax.random.key(0), (2, 64))).astype(jnp.float16)  # whose squares overflow
    lowered = apply_low_precision_layernorm(norm, "amp_fp16")
    assert (norm(x).dtype, lowered(x).dtype, lowered.scale.dtype) == (jnp.float32, jnp.float16, jnp.float32)
    assert_close(lowered(x), norm(x), 2e-3)


def test_a_model_without_one_is_refused():
    with pytest.raises(ConfigError, match=r"nnx\.LayerNorm"):
        apply_low_precision_layernorm(ConvNet())
