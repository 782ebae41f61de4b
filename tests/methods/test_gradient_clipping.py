import jax.numpy as jnp
import numpy as np

from jcomposer import functional as CF
from tests.methods.probes import flax_weights
from tests.reference import cases
from tests.support import assert_close


@cases("gradient_clipping")
def test_equals_composer(case):
    grads, params, expected = (flax_weights(case.under(f"{role}/")) for role in ("grads", "params", "clipped"))
    assert_close(CF.apply_gradient_clipping(grads, **case.args, params=params), expected, 1e-6)


def test_adaptive_clipping_lets_zeros_move_and_takes_an_embedding_by_rows():
    params = {"bias": jnp.zeros(1), "embedding": jnp.array([[3.0, 4.0], [30.0, 40.0]])}
    grads = {"bias": jnp.ones(1), "embedding": jnp.array([[0.0, 9.0], [0.0, 9.0]])}
    clipped = CF.apply_gradient_clipping(grads, "adaptive", 1.0, params=params)
    assert_close(clipped, {"bias": np.array([1e-3]), "embedding": np.array([[0, 5], [0, 9]])})
