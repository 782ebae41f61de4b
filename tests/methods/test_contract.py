"""What holds for every method. A new one joins by its line in `CONTRACTS`."""

import functools
import tempfile

import jax
import numpy as np
import pytest

import jcomposer
from jcomposer.methods import METHODS
from tests.methods.contract import CONTRACTS, Contract, language
from tests.support import StopAt, assert_close, assert_same_bits, case, counting_compiles, long, losses

# One process takes all of a method's tests, which share its first run.
NAMES = [case(name, is_quick=name == "ema", shares_work=True) for name in CONTRACTS]
pytestmark = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(autouse=True)
def _kernels_for_every_shape(monkeypatch):
    """These jobs are so small that the fast paths would leave most of them to XLA."""
    monkeypatch.setattr("jcomposer.kernels.choices.SMALLEST", 1)
    monkeypatch.setenv("JCOMPOSER_CHECK_BOUNDS", "1")


def config(name, **changes):
    contract = CONTRACTS[name]
    return contract.config(METHODS.entries[name](**contract.settings), **changes)


@functools.cache
def first_run(name):
    """On one device, in two microbatches: its result, its compiles and its phases."""

    class Phases(jcomposer.Callback):
        def init(self, run):
            self.count = len(run.train_step.phases())

    with counting_compiles() as compiles, tempfile.TemporaryDirectory() as folder:
        result = jcomposer.train(config(name, run_dir=folder, callbacks=[phases := Phases()], eval_first=True))
    return result, compiles.count("train_step"), phases.count


@functools.cache
def run_without_it(job):
    with tempfile.TemporaryDirectory() as folder:
        return jcomposer.train(Contract(job=job).config(run_dir=folder, eval_first=True))


def test_it_trains_in_microbatches(name):
    result, _, _ = first_run(name)
    (_, before), (_, after) = result.history["loss/eval/total"]
    assert np.isfinite(losses(result)).all()
    assert after < before or losses(result)[-1] < 0.5 * losses(result)[0]


def test_it_compiles_once_a_phase(name):
    _, compiles, phases = first_run(name)
    assert compiles == phases <= 4


def test_it_changes_the_run_unless_it_is_a_no_op(name):
    contract = CONTRACTS[name]
    with_it, without = first_run(name)[0].history, run_without_it(contract.job).history
    assert all(with_it[key] == without[key] for key in ("loss/train/total", "loss/eval/total")) == contract.no_op


def test_it_resumes_bit_for_bit_in_the_middle_of_its_work(name):
    saving = {"run_name": "run", "save_interval": "1dur", "eval_first": True}
    stopped = jcomposer.train(config(name, **saving, callbacks=[StopAt(CONTRACTS[name].active_at)]))
    resumed, unbroken = jcomposer.train(config(name, **saving)), first_run(name)[0]
    assert stopped.state.step < resumed.state.step
    assert_same_bits(resumed.state, unbroken.state)
    assert resumed.history == unbroken.history


@pytest.mark.parametrize("fast_paths", [True, long(False)], ids=["fast", "plain"])  # GPUs take the plain ones
def test_a_sharded_mesh_matches_one_device(name, fast_paths):
    mesh = {"replicas": 2, "fsdp": 2}
    sharded = jcomposer.train(config(name, parallelism=mesh, eval_interval=None, fast_paths=fast_paths))
    single = first_run(name)[0]
    assert_close((losses(sharded), sharded.state), (losses(single), single.state), CONTRACTS[name].tolerance)


def test_the_fast_paths_give_the_plain_run(name):
    fast, plain = first_run(name)[0], jcomposer.train(config(name, eval_interval=None, fast_paths=False))
    assert_close((losses(fast), fast.state), (losses(plain), plain.state), CONTRACTS[name].tolerance)


def test_its_model_is_served_by_pytorch(name):
    contract, result = CONTRACTS[name], first_run(name)[0]
    into = None if contract.job is language else contract.twin()
    if name == "no_op_model":
        with pytest.raises(jcomposer.JComposerError, match="no_op_model replaced the model"):
            jcomposer.interop.to_torch_module(result, into)
    else:  # which raises unless the outputs match
        assert not jcomposer.interop.to_torch_module(result, into).training


def test_its_state_keeps_shapes_and_types_under_bf16(name):
    class Inspect(jcomposer.Callback):
        def init(self, run):
            step, job = run.train_step, run.train_step.job
            expected = jax.tree.map(lambda like: (like.shape, like.dtype), step.abstract_state)
            for done in step.phases().values():
                rows = step.batch_size(done)
                batch = jax.tree.map(
                    lambda x, rows=rows: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), job.batch
                )
                state = step.trace(batch, done).out_info[0]
                assert jax.tree.map(lambda like: (like.shape, like.dtype), state) == expected
            state = step.abstract_state
            changing = state.replace(buffers=job.skeleton.changing(state.variables).buffers)
            assert not [leaf for leaf in jax.tree.leaves(changing) if leaf.dtype == "bfloat16"]
            raise StopIteration

    with pytest.raises(StopIteration):
        jcomposer.Trainer(config(name, precision="bf16", callbacks=[Inspect()], val_dataset=None))
