import jax
import jax.numpy as jnp
from flax import nnx

from jcomposer.methods import METHODS
from jcomposer.methods.low_precision_norms import LowPrecisionGroupNorm, apply_low_precision_groupnorm
from tests.support import assert_close


def test_it_returns_16_bits_from_float32_weights():
    norm, x = nnx.GroupNorm(8, 2, rngs=nnx.Rngs(0)), jax.random.normal(jax.random.key(0), (2, 3, 8))
    lowered = apply_low_precision_groupnorm(norm, "bf16")
    assert (norm(x).dtype, lowered(x).dtype, lowered.scale.dtype) == (jnp.float32, jnp.bfloat16, jnp.float32)
    assert_close(lowered(x).astype(jnp.float32), norm(x), 2e-2)


def test_it_follows_every_other_rewrite():
    rewrites = [cls for name, cls in METHODS.entries.items() if "rewrite" in vars(cls) and "low_precision" not in name]
    assert max(cls.stage for cls in rewrites) < LowPrecisionGroupNorm.stage
