import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

from jcomposer import JComposerWarning, layers, make_step
from jcomposer.core.model.linen import LinenModel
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


@pytest.mark.parametrize("as_field", [True, False])
def test_linen_s_batch_norm_uses_its_running_statistics_on_one_row(as_field):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return linen.BatchNorm(not train)(x) if as_field else linen.BatchNorm()(x, not train)

    model, row = LinenModel(Net(), nnx.Rngs(0)), np.array([[1.0, 2.0]], np.float32)
    with pytest.warns(JComposerWarning, match="one row"):
        np.testing.assert_allclose(model(row), row, rtol=1e-4)
    assert not model.BatchNorm_0.mean[...].any()
    np.testing.assert_allclose(model(np.concatenate([row, -row])), [[1, 1], [-1, -1]], rtol=1e-4)
