import re

import jax
import optax
import pytest

from jcomposer import JComposerError, make_step, methods
from jcomposer.models import MLP, Classification
from jcomposer.parallel import Parallelism, make_layout
from tests.support import ConvNet, images


@pytest.mark.parametrize(
    ("given", "sizes"),
    [({}, (1, 8)), ({"replicas": 2}, (2, 4)), ({"replicas": -1}, (8, 1)), ({"replicas": -1, "fsdp": 4}, (2, 4))],
)
def test_one_axis_takes_the_devices_that_are_left(given, sizes):
    assert tuple(Parallelism(**given).sizes(8).values()) == sizes


@pytest.mark.parametrize(
    "given", [{"fsdp": 16}, {"replicas": 3}, {"replicas": -1, "fsdp": -1}, {"tensor": 2}, {"fsdp": 0}]
)
def test_impossible_meshes_are_refused(given):
    with pytest.raises(JComposerError):
        Parallelism(**given).sizes(8)


@pytest.mark.parametrize(("sizes", "share"), [({"fsdp": 4}, 4), ({"replicas": 2, "fsdp": 2}, 2), ({"replicas": 4}, 1)])
def test_weights_moments_and_averages_are_born_sharded_and_stay_so(sizes, share):
    def build(rngs):
        return MLP(768, 4, [64], rngs=rngs)

    step, state = make_step(build, Classification(), optax.adam(0.1), [methods.EMA()], layout=make_layout(**sizes))
    for _ in range(2):
        kernels = [leaf for leaf in jax.tree.leaves(state) if leaf.shape == (768, 64)]
        assert [kernel.nbytes // kernel.addressable_shards[0].data.nbytes for kernel in kernels] == [share] * 4
        state, _ = step(state, images(8))


def test_mixup_does_not_gather_the_batch():
    layout = make_layout(fsdp=4)
    step, _ = make_step(ConvNet(), Classification(), optax.sgd(0.1), [methods.MixUp()], layout=layout, microbatches=2)
    text = step.trace(layout.put(images(64))).lower().compile().as_text()
    moved = re.findall(r"= (.*) (?:all-gather|all-to-all|collective-permute)(?:-start)?\(", text)
    assert moved, "the weights are gathered"
    assert not [shapes for shapes in moved if re.search(r"16,16,3\]", shapes)]


def test_a_long_loop_without_waiting_does_not_deadlock():
    layout = make_layout(replicas=4)
    step, state = make_step(lambda rngs: MLP(768, 4, [], rngs=rngs), Classification(), optax.sgd(0.01), layout=layout)
    batch = layout.put(images(8))
    for _ in range(600):
        state, _ = step(state, batch)
    assert state.step == 600
