import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import JComposerWarning, layers, make_step
from jcomposer.models import Classification
from tests.support import assert_close, points


@pytest.mark.parametrize("kind", [nnx.BatchNorm, layers.BatchNorm])
def test_a_row_alone_is_normalised_by_the_running_statistics_and_leaves_them(kind):
    step, state = make_step(kind(6, rngs=nnx.Rngs(0)), Classification(), optax.sgd(0.0))
    state, _ = step(state, points(8))
    before, row = jax.tree.map(np.array, state.buffers), points(1, seed=1)
    expected = optax.softmax_cross_entropy_with_integer_labels(step.model(state)(row["x"]), row["y"])
    with pytest.warns(JComposerWarning, match="one row"):
        state, metrics = step(state, row)
    assert_close((metrics["loss/train/total"], state.buffers), (expected[0], before))
