import jax
import numpy as np
import pytest
from flax import nnx

from jcomposer import JComposerError
from jcomposer.data import CIFAR10
from jcomposer.models import WhitenedNet


@pytest.mark.long
def test_the_stem_whitens_real_photographs_and_never_trains(shared_data):
    source = CIFAR10(shared_data / "cifar10", limit=500).read(train=True)
    model = WhitenedNet(widths=[24], stem_stride=2, rngs=nnx.Rngs(0))
    conv, norm = model.body[:2]
    patterns = np.asarray(norm(conv(source.prepare(source.known(), None)["image"]))).reshape(-1, 24)
    np.testing.assert_allclose(patterns[:, :12], -patterns[:, 12:], atol=1e-5)
    assert np.linalg.cond(np.corrcoef(patterns[:, :12].T)) < 4  # of the pixels themselves, over 10,000
    assert not nnx.state((conv, norm), nnx.Param)


def test_images_that_the_pools_leave_nothing_of_are_refused():
    model = nnx.eval_shape(lambda: WhitenedNet(widths=[8] * 3, stem_stride=2, rngs=nnx.Rngs(0)))
    with pytest.raises(JComposerError, match="too small"):
        nnx.eval_shape(lambda model, x: model(x), model, jax.ShapeDtypeStruct((2, 8, 8, 3), "float32"))
