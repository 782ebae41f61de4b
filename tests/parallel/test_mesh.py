from types import SimpleNamespace

import jax
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jcomposer
from jcomposer import JComposerError, JComposerWarning, Timeline
from jcomposer.config.resolve import resolve
from jcomposer.core.step.step import Step
from jcomposer.models import GPT2, Classification
from jcomposer.parallel import Checkpointing, Parallelism, make_layout, mesh
from jcomposer.parallel.watchdog import watchdog
from tests.support import ConvNet


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, (1, 8, 1, 1, 1)),
        ({"replicas": 2, "tensor": 2}, (2, 2, 1, 1, 2)),
        ({"replicas": -1}, (8, 1, 1, 1, 1)),
        ({"sequence": -1, "fsdp": 4}, (1, 4, 1, 2, 1)),
        ({"replicas": -1, "fsdp": "host", "tensor": 2}, (2, 2, 1, 1, 2)),
    ],
)
def test_one_axis_takes_the_devices_that_are_left(given, sizes):
    assert tuple(Parallelism(**given).sizes(8, per_host=4).values()) == sizes


@pytest.mark.parametrize(
    "given", [{"fsdp": 16}, {"replicas": 3}, {"tensor": -1, "fsdp": -1}, {"expert": 3}, {"fsdp": 0}]
)
def test_impossible_meshes_are_refused(given):
    with pytest.raises(JComposerError):
        Parallelism(**given).sizes(8)


def test_the_chatty_axes_stay_within_a_host(monkeypatch):
    """Two hosts of four devices, listed in turns."""
    devices = [SimpleNamespace(id=n, process_index=n % 2, slice_index=n % 2, platform="cpu") for n in range(8)]
    monkeypatch.setattr(jax, "devices", lambda backend: devices)
    monkeypatch.setattr(mesh, "Mesh", lambda grid, axes: grid)
    grid = make_layout(replicas=2, sequence=2, tensor=2).mesh
    assert [{device.slice_index for device in replica.flat} for replica in grid] == [{0}, {1}]
    with pytest.warns(JComposerWarning, match="span hosts"):
        make_layout(tensor=8)
    with pytest.raises(JComposerError, match="uses 4 of the processes' 8 devices"):
        make_layout(fsdp=4)


@pytest.fixture
def cyclic_gpus(monkeypatch):
    """Eight processes, dealt round two hosts."""
    devices = [SimpleNamespace(id=n, process_index=n, slice_index=n % 2, platform="gpu") for n in range(8)]
    monkeypatch.setattr(jax, "devices", lambda backend=None: devices)
    monkeypatch.setattr(mesh, "Mesh", lambda grid, axes: grid)


def test_ranks_that_alternate_between_hosts_still_shard_within_each(cyclic_gpus):
    grid = make_layout(replicas=-1, fsdp="host").mesh
    assert [[device.process_index for device in replica.flat] for replica in grid] == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_program_that_hangs_in_its_launch_is_ended_after_dist_timeout(cyclic_gpus, monkeypatch):
    monkeypatch.setattr(watchdog, "timeout", 90)
    assert make_layout().compiler_options["xla_gpu_execution_terminate_timeout"] == "90s"


@pytest.mark.parametrize("kind", ["all_gather", "all_reduce", "reduce_scatter"])
def test_collectives_are_pipelined_in_whichever_spelling_xla_takes(kind, monkeypatch):
    old, new = f"xla_gpu_enable_pipelined_{kind}", f"xla_gpu_pipeline_{kind}"
    assert len(mesh.overlap_options().keys() & {old, new}) == 1
    monkeypatch.setattr(mesh, "_is_known", lambda option, value: option != old)
    assert mesh.overlap_options()[new] == "COLLECTIVE_PIPELINING_MODE_ON"
    monkeypatch.setenv("XLA_FLAGS", f"--{old}=false")
    assert new not in mesh.overlap_options()


def test_overlap_options_are_ones_that_xla_has_and_yield_to_the_user_s(monkeypatch):
    scheduler = "xla_gpu_enable_latency_hiding_scheduler"
    assert mesh.overlap_options()[scheduler] is True
    assert not mesh._is_known("xla_gpu_enable_wishful_thinking")
    assert not make_layout(fsdp=2).compiler_options.keys() & mesh.overlap_options().keys()  # not on a CPU
    monkeypatch.setenv("XLA_FLAGS", f"--{scheduler}=false")
    assert scheduler not in mesh.overlap_options()


def placements(model, **sizes):
    step = Step(model, Classification(), optax.sgd(0.1), [], Timeline(), layout=make_layout(**sizes))
    return step.layout.placements


def test_rules_split_outputs_inputs_and_heads():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.attend = nnx.MultiHeadAttention(4, 64, rngs=rngs)
            self.conv, self.embed = nnx.Conv(16, 32, (3,), rngs=rngs), nnx.Embed(128, 64, rngs=rngs)

    plan = {"attend.out": "rowwise", "attend": "ColwiseParallel", "conv": "rowwise", "embed": "rowwise"}
    stored = {name: place.stored for name, place in placements(Net, tensor=2, layer_plan=plan).items()}
    assert stored["attend.query.kernel"] == P("fsdp", "tensor")
    assert stored["attend.out.kernel"] == P("tensor", None, "fsdp")
    assert (stored["attend.key.bias"], stored["attend.out.bias"]) == (P("tensor"), P())
    assert (stored["conv.kernel"], stored["embed.embedding"]) == (P(None, "tensor", "fsdp"), P("tensor", "fsdp"))


def test_a_size_that_does_not_divide_stays_whole_and_says_so():
    with pytest.warns(JComposerWarning, match=r"does not divide transformer.wte.embedding \(101\)"):
        place = placements(lambda rngs: GPT2(1, 2, 16, 8, 101, rngs=rngs), tensor=2)["transformer.wte.embedding"]
    assert place.stored == P(None, "fsdp")
    assert "2 does not divide 101" in place.rule


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tensor": 2}, "splits no layer of this model. Name some in layer_plan"),
        ({"tensor": 8, "layer_plan": {"classify": "colwise"}}, r"Make it divide classify.bias \(4\)"),
        ({"tensor": 2, "layer_plan": {"clasify": "colwise"}}, "matches no layer. Did you mean 'classify'"),
        ({"layer_plan": {"stem": "colwize"}}, "Did you mean 'colwise'"),
    ],
)
def test_a_plan_that_would_do_nothing_is_refused(sizes, message):
    with pytest.raises(JComposerError, match=message):
        placements(ConvNet(), **sizes)


def native(**keys):
    return resolve(jcomposer.load(keys), ("parallelism", "activation_checkpointing"))


@pytest.mark.parametrize(
    ("fsdp", "sizes", "reshards"),
    [
        ({"sharding_strategy": "NO_SHARD"}, (8, 1), None),
        ({"sharding_strategy": "SHARD_GRAD_OP"}, (1, 8), False),
        ({}, (1, 8), True),
        ({"sharding_strategy": "full_shard", "data_parallel_replicate_degree": 4}, (4, 2), True),
        ({"sharding_strategy": "HYBRID_SHARD"}, (2, 4), True),
        ({"sharding_strategy": "_HYBRID_SHARD_ZERO2", "data_parallel_shard_degree": 2}, (4, 2), False),
    ],
)
def test_composer_s_strategies(fsdp, sizes, reshards):
    parallelism = native(fsdp_config=fsdp).parallelism
    assert parallelism == native(parallelism_config={"fsdp": fsdp}).parallelism
    assert (tuple(parallelism.sizes(8, per_host=4).values())[:2], parallelism.reshard_after_forward) == (
        sizes,
        reshards,
    )


def test_composer_s_tensor_plan_and_checkpointing():
    styles = pytest.importorskip("torch.distributed.tensor.parallel")
    tp = {
        "tensor_parallel_degree": 2,
        "layer_plan": {"module.fc1": styles.ColwiseParallel(), "fc2": styles.RowwiseParallel()},
    }
    fsdp = {"activation_checkpointing": True, "use_orig_params": True}
    for keys in ({"parallelism_config": {"fsdp": fsdp, "tp_config": tp}}, {"fsdp_config": fsdp, "tp_config": tp}):
        with pytest.warns(JComposerWarning, match="no effect here: use_orig_params"):
            config = native(**keys)
        assert config.parallelism.layer_plan == {"fc1": "colwise", "fc2": "rowwise"}
        assert (config.parallelism.tensor, config.activation_checkpointing) == (2, Checkpointing())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parallelism_config": {"fdsp": {}}}, "parallelism_config.fdsp: is not a known key. Did you mean 'fsdp'"),
        ({"fsdp_config": {"sharding_strategy": "FULL_SHARED"}}, "Did you mean 'FULL_SHARD'"),
        ({"fsdp_config": {"cpu_offload": True}}, "fsdp_config.cpu_offload"),
        ({"fsdp_config": {}, "parallelism": {"fsdp": 2}}, "Keep one"),
    ],
)
def test_composer_s_keys_are_checked(keys, message):
    with pytest.raises(JComposerError, match=message):
        native(**keys)
