import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from jcomposer import JComposerError, layers
from tests.reference import nchw
from tests.support import assert_close

X = np.random.default_rng(0).normal(1, 2, size=(3, 7, 10, 4)).astype(np.float32)


def test_batch_norm_keeps_pytorch_s_statistics():
    ours, theirs = layers.BatchNorm(4, rngs=nnx.Rngs(0)), torch.nn.BatchNorm2d(4)
    for x in (X[:1, :2, :2], X):
        assert_close(nchw(ours(x)), theirs(torch.tensor(nchw(x))).detach().numpy(), 1e-4)
    assert_close((ours.mean[...], ours.var[...]), (theirs.running_mean.numpy(), theirs.running_var.numpy()))


@pytest.mark.parametrize("size", [1, 4, 8])
def test_adaptive_pool_equals_pytorch(size):
    expected = torch.nn.AdaptiveAvgPool2d(size)(torch.tensor(nchw(X)))
    assert_close(nchw(layers.adaptive_average_pool(jnp.array(X), size)), expected.numpy())


@pytest.mark.parametrize("args", [(2,), (3, 2, 1)])
def test_max_pool_equals_pytorch(args):
    assert_close(nchw(layers.MaxPool(*args)(X)), torch.nn.MaxPool2d(*args)(torch.tensor(nchw(X))).numpy())


def test_dropout_masks_are_fair_and_independent():
    dropout = layers.Dropout(0.25, rngs=nnx.Rngs(0))
    first, second = (np.asarray(dropout(jnp.ones((64, 64, 64)))) for _ in range(2))
    assert_close(np.unique(first), np.array([0, 4 / 3]))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.004)
    for other in (second, *(np.roll(first, shift, axis) for axis in range(3) for shift in (1, 2))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    dropout.eval()
    assert (dropout(X) == X).all()


class Nest(nnx.Module):
    def __init__(self):
        self.shared = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.listed = nnx.List([nnx.Sequential(self.shared, nnx.relu)])
        self.named = nnx.Dict({"a": nnx.Linear(2, 2, rngs=nnx.Rngs(1))})
        self.plain = nnx.data([nnx.Linear(2, 2, rngs=nnx.Rngs(2))])


class Wrapper(nnx.Module):
    def __init__(self, inner):
        self.inner = inner


def wrap(model):
    def wrapped(path, layer):
        return Wrapper(layer) if isinstance(layer, nnx.Linear) else None

    return layers.replace_layers(model, wrapped, looking_for="an nnx.Linear", skip=Wrapper)


def test_surgery_reaches_every_container_and_keeps_sharing_and_the_original():
    model = Nest()
    changed = wrap(model)
    assert [type(layer) for layer in (changed.shared, changed.named["a"], changed.plain[0])] == [Wrapper] * 3
    assert changed.listed[0].layers[0] is changed.shared
    assert len(jax.tree.leaves(nnx.state(changed))) == 6
    changed.shared.inner.bias[...] += 1
    assert type(model.shared) is nnx.Linear
    assert not model.shared.bias[...].any()


def test_surgery_that_finds_nothing_says_what_it_looked_for():
    with pytest.raises(JComposerError, match=r"looks for an nnx\.Linear"):
        wrap(wrap(Nest()))
