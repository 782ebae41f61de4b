"""The kernels in whole steps: a user's own, and the trainer's."""

import os
import shutil
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import NamedSharding, PartitionSpec

import jcomposer
from jcomposer import make_step
from jcomposer.core.model.blocks import Checkpointing
from jcomposer.kernels import accelerate, choices, compiler, ffi
from jcomposer.models import GPT2, Classification, LanguageModeling, resnet20_cifar10
from jcomposer.parallel import make_layout
from tests.kernels.support import assert_matches_xla, both, kernels_in
from tests.support import ConvNet, assert_close, finish, images, long, python

X = np.random.default_rng(0).normal(size=(8, 30, 40)).astype(np.float32)


def layer(x):
    return jnp.tanh(x @ x[0].T / 9).sum(1)


def test_an_nnx_loop_trains_as_it_does_without():
    def train_step(model, optimizer, batch, *, smoothing):
        def loss(model):
            targets = optax.smooth_labels(jax.nn.one_hot(batch["label"], 4), smoothing)
            return optax.softmax_cross_entropy(model(batch["image"]), targets).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    def trained(function):
        optimizer = nnx.Optimizer(model := ConvNet(), optax.sgd(0.1, 0.9), wrt=nnx.Param)
        step = nnx.jit(function, static_argnames="smoothing")
        values = [step(model, optimizer, images(8), smoothing=0.1) for _ in range(3)]
        kept = nnx.state((model, optimizer), nnx.Not(nnx.RngKey))
        return (values, kept), kernels_in(step.lower(model, optimizer, images(8), smoothing=0.1))

    (ours, kernels), (plain, none) = trained(accelerate(train_step)), trained(train_step)
    assert {"convolve", "kernel_gradient", "pool", "max_pool_gradient", "fused"} <= kernels
    assert not none
    assert ours[0][2] < ours[0][0]
    assert_close(ours, plain)


def test_they_reach_a_linen_model():
    model, x = linen.Sequential([linen.Conv(9, (3, 3)), linen.gelu, linen.ConvTranspose(8, (3, 3), 2)]), X[..., None]
    gradient = jax.grad(lambda params, x: jnp.square(model.apply(params, x)).mean())
    assert "kernel_gradient" in assert_matches_xla(gradient, model.init(jax.random.key(0), x), x, error=5e-5)


@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda x: jax.lax.map(f, jnp.stack([x, -x])),
        lambda f: lambda x: jax.lax.cond(x[0, 0, 0] > 0, f, lambda x: -f(x), x),
        lambda f: lambda x: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(x * c[0])), (0, f(x)))[1],
        lambda f: jax.grad(lambda x: jax.checkpoint(f)(x).std()),
        lambda f: lambda x: jax.jvp(jax.grad(lambda x: f(x).std()), (x,), (x,)),
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
    ],
    ids=["scan", "cond", "while", "remat", "hessian", "vmap"],
)
def test_they_work_inside_any_transformation(around):
    assert {"dot", "fused"} <= assert_matches_xla(around(layer), X, error=5e-5)


def test_a_gradient_around_it_keeps_custom_rules():
    straight_through = jax.custom_jvp(lambda x: jnp.where(x > 0, 1.0, 0.0))
    straight_through.defjvps(lambda tangent, y, x: tangent)
    assert (jax.jit(jax.grad(accelerate(lambda x: straight_through(x).sum())))(X) == 1).all()


def test_it_works_under_a_named_vmap_and_without_jit():
    def centred(x):
        return layer(x) - jax.lax.pmean(layer(x), "pair")

    plain, ours = (jax.vmap(each, axis_name="pair") for each in (centred, accelerate(centred)))
    pair = np.stack([X, X**2])
    assert_close((jax.jit(ours)(pair), ours(pair)), (plain(pair),) * 2, 1e-4)


def test_outputs_that_a_vmap_does_not_touch_stay_shared():
    mapped = jax.jit(jax.vmap(jax.jit(accelerate(lambda x, y: (layer(x), layer(x + y)))), (None, 0), (None, 0)))
    assert kernels_in(mapped.lower(X, X[:2]))
    assert_close(mapped(X, X[:2]), (layer(X), np.stack([layer(X + y) for y in X[:2]])), 1e-4)


def test_a_gradient_around_it_leaves_other_inputs_alone():
    function = jax.jit(accelerate(lambda w, z: (w * jnp.sqrt(z)).sum()))
    assert jax.jvp(lambda w: function(w, 0 * X), (X,), (X,))[1] == 0


def test_every_change_to_an_nnx_argument_is_kept():
    class Counter(nnx.Module):
        def __init__(self):
            self.count, self.drop = jnp.zeros(()), nnx.Dropout(0.5)
            self.sow(nnx.Intermediate, "seen", jnp.ones(()))

    def step(model):
        model.count, model.head = model.count + 1, nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        model.eval()
        return model, len(nnx.pop(model, nnx.Intermediate))

    model, jitted = Counter(), nnx.jit(accelerate(step))
    assert [(returned is model, int(popped)) for returned, popped in map(jitted, [model] * 2)] == [(True, 1), (True, 0)]
    assert (model.count, model.drop.deterministic, model.head.in_features) == (2, True, 2)


def test_it_can_be_debugged_and_exported():
    assert accelerate(lambda x: float(x.sum()))(jnp.ones(3)) == 3
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 30, 40"), X.dtype)
    assert_close(jax.export.export(jax.jit(accelerate(layer)))(rows).call(X), layer(X), 1e-4)


def test_an_array_of_all_pairs_is_not_stored_where_xla_would_not():
    def nearest(a):
        return jax.value_and_grad(lambda a: (a[:, None] * a).max(1).sum())(a)

    ours, xla_s = (jax.jit(each).lower(X.reshape(-1, 40)).compile() for each in (accelerate(nearest), nearest))
    assert ours.memory_analysis().temp_size_in_bytes <= xla_s.memory_analysis().temp_size_in_bytes + 4 * X.nbytes


def test_effects_still_happen():
    seen, counter = [], jax.new_ref(jnp.zeros(()))

    def tells(x):
        jax.debug.callback(seen.append, layer(x), ordered=True)

    def counts(x):
        own = jax.new_ref(layer(x))
        counter[...] += own[0, 0]

    assert kernels_in(jax.jit(accelerate(tells)).lower(X))
    jax.jit(accelerate(tells))(X), jax.jit(accelerate(counts))(X), jax.effects_barrier()
    assert_close((seen, counter[...]), ([layer(X)], layer(X)[0, 0]), 1e-4)


def test_none_reaches_a_gpu_or_arrays_that_are_split_in_an_unknown_way():
    step = jax.jit(accelerate(layer))
    assert kernels_in(step.lower(X))
    assert not kernels_in(step.trace(X).lower(lowering_platforms=("cuda",)))
    assert not kernels_in(step.lower(jax.device_put(X, NamedSharding(make_layout(fsdp=2).mesh, PartitionSpec("fsdp")))))


def test_small_arrays_stay_with_xla(monkeypatch):
    monkeypatch.undo()
    assert X.size < choices.SMALLEST
    assert not both(layer, X)[2]
    assert both(layer, np.tile(X, (3, 1, 1)))[2]


def test_another_layout_of_xla_s_structs_turns_them_off(monkeypatch, tmp_path):
    header = Path(shutil.copytree(jax.ffi.include_dir(), tmp_path / "include"), "xla/ffi/api/c_api.h")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path / "include"))
    monkeypatch.setattr(ffi, "api_version", ffi.api_version.__wrapped__)
    assert compiler.is_supported()
    header.write_text(header.read_text().replace("  void* data;", "  int64_t offset;\n  void* data;"))
    assert not assert_matches_xla(layer, X)


def gpt2():
    return GPT2(2, 2, 32, 32, 40, 0.1, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("model", "options", "tolerance"),
    [
        (ConvNet, {"microbatches": 2}, 1e-5),
        (ConvNet, {"layout": {"replicas": 2, "fsdp": 2}, "microbatches": 2}, 1e-5),
        long(ConvNet, {"precision": "bf16"}, 5e-3),
        long(ConvNet, {"precision": "bf16", "layout": {"fsdp": 4}}, 5e-3),
        long(lambda: resnet20_cifar10(rngs=nnx.Rngs(0)), {"activation_checkpointing": Checkpointing()}, 2e-3),
        (gpt2, {"scan_layers": True, "activation_checkpointing": Checkpointing()}, 1e-5),
        long(gpt2, {"precision": "bf16", "microbatches": 2}, 5e-3),
    ],
)
def test_the_trainer_s_step_is_the_same_with_them(model, options, tolerance):
    tokens = {"input_ids": np.random.default_rng(0).integers(40, size=(8, 32))}
    task, batch = (LanguageModeling(chunks=2), tokens) if model is gpt2 else (Classification(), images(8))
    options = options | {"layout": make_layout(**options.get("layout", {"fsdp": 1}))}
    fast, plain = (make_step(model(), task, optax.sgd(0.1), fast_paths=on, **options) for on in (True, False))
    assert {"fused", "dot" if model is gpt2 else "kernel_gradient"} <= kernels_in(fast[0].trace(batch).lower())
    assert not kernels_in(plain[0].trace(batch).lower())
    assert_close(*(step(state, batch)[0].variables for step, state in (fast, plain)), tolerance)


OUT_OF_BOUNDS = """
import jax, numpy
from jcomposer.kernels import compiler, language

def shifted(y, x):
    for index in language.loop(len(y)):
        y[index] = x[index + 1].read()

x = numpy.ones((4, 4), "float32")
with compiler.compiling_kernels():
    lowered = jax.jit(lambda x: compiler.launch(shifted, jax.ShapeDtypeStruct((4, 4), x.dtype), x)).lower(x)
lowered.compile()(x).block_until_ready()
"""


def test_the_bounds_check_stops_a_kernel_that_leaves_its_buffer():
    process = python("-c", OUT_OF_BOUNDS)
    process.communicate()
    assert -process.returncode in (signal.SIGILL, signal.SIGTRAP)


TRAINING = """
import hashlib, sys
import jax, jcomposer
from jcomposer.kernels import compiler
from tests.support import StopAt, images

events, compiled = [], compiler._compiled
compiler._compiled = lambda source: events.append("kernel") or compiled(source)
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
result = jcomposer.train(
    model="resnet20_cifar10", train_dataset=images(96, size=24), batch_size=48, max_duration="4ba", loggers=[],
    optimizer="adam", grad_clip_norm=0.5, run_name=sys.argv[1], callbacks=[StopAt(*map(int, sys.argv[2:]))],
)
state = hashlib.sha256(b"".join(jax.device_get(x).tobytes() for x in jax.tree.leaves(result.state))).hexdigest()
print(state, events.count("kernel"), events.count("cache_misses"))
"""


@pytest.mark.long
@pytest.mark.optimized
def test_a_run_resumes_to_the_same_bits_on_any_threads_from_the_cache_and_a_read_only_install(tmp_path):
    install, cache = (
        shutil.copytree(Path(jcomposer.__file__).parent, tmp_path / "site" / "jcomposer"),
        tmp_path / "cache",
    )
    files = sorted(install.rglob("*"))
    variables = {"XDG_CACHE_HOME": str(cache), "PYTHONDONTWRITEBYTECODE": "1", "JCOMPOSER_CHECK_BOUNDS": "0"}
    variables["PYTHONPATH"] = os.pathsep.join([str(install.parent), str(Path(__file__).parents[2])])

    def train(threads, *args):
        state, *counts = finish(python("-c", TRAINING, *args, variables=variables | {"NPROC": str(threads)})).split()
        return state, *map(int, counts)

    unbroken, kernels, programs = train(2, "unbroken")
    assert kernels and programs
    assert train(1, "broken", 2)[1] == 0
    damaged = next(cache.rglob("jcomposer_convolve_*"))
    damaged.write_bytes(damaged.read_bytes()[:-9] + bytes(9))
    assert train(7, "broken")[:2] == (unbroken, 1)
    assert train(2, "again")[1:] == (0, 0)
    assert sorted(install.rglob("*")) == files
