import optax

from jcomposer import make_step
from jcomposer.methods import NoOpModel
from jcomposer.models import Classification
from tests.methods.probes import flops
from tests.support import ConvNet, images


def test_it_drops_the_model_s_work_but_still_reads_the_batch():
    batch = images(8)
    real, (step, state) = (
        make_step(ConvNet(), Classification(), optax.sgd(0.1), listed, sample=batch) for listed in ([], [NoOpModel()])
    )
    assert list(state.params) == ["weight"]
    assert batch["image"].size / 2 < flops(step, batch, 0) < 0.02 * flops(real[0], batch, 0)
