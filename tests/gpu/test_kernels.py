"""The fused kernels against PyTorch and the plain paths, in values and gradients."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import JComposerWarning, Task, make_step
from jcomposer.core.model.fast_paths import use_fast_paths
from jcomposer.functional import apply_alibi
from jcomposer.kernels.gpu import flash, grouped, validation
from jcomposer.layers import Attention, MixtureOfExperts
from jcomposer.models import GPT2, LanguageModeling, Llama, Mixtral
from jcomposer.parallel import Checkpointing, make_layout
from tests.support import assert_close, case, long

rng = np.random.default_rng(0)


def with_gradients(function, *inputs):
    def run(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    return jax.tree.map(lambda x: np.asarray(x, np.float32), jax.jit(run)(*inputs))


def assert_near(actual, expected, tolerance=0.015):
    """In norm, as befits 16 bits."""
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


def fused(layer, layout):
    layer = nnx.clone(layer)
    use_fast_paths(layer, layout)
    layer.layout = layout
    return layer


@pytest.mark.parametrize("seed", [case(seed, is_quick=seed == 0) for seed in range(6)])
def test_flash_attention_equals_pytorch_s_for_any_ranges_of_keys(interpreted, seed):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    queries, keys, size = rng.integers(1, 300), rng.integers(2, 300), rng.choice([8, 24, 64])
    shapes = (2, queries, 4, size), (2, keys, 2, size), (2, keys, 2, size)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    first = np.sort(rng.integers(keys, size=(2, queries), dtype=np.int32))
    end = np.minimum(first + rng.integers(1, 150, first.shape, np.int32), keys).astype(np.int32)
    present, slopes = (rng.random((2, keys)) < 0.8).astype(np.int32), rng.random(4, np.float32) / 8
    np.put_along_axis(present, first, 1, 1)
    actual = with_gradients(lambda *x: flash.flash_attention(*x, flash.Pattern(first, end, present, slopes)), *inputs)

    at = np.arange(keys)
    seen = (first[..., None] <= at) & (at < end[..., None]) & (present[:, None] != 0)
    bias = np.where(seen[:, None], -slopes[:, None, None] * abs(np.arange(queries)[:, None] - at), -np.inf)
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    attend = torch.nn.functional.scaled_dot_product_attention
    out = attend(*(x.transpose(1, 2) for x in tensors), torch.tensor(bias), enable_gqa=True).transpose(1, 2)
    out.backward(torch.arange(out.numel(), dtype=out.dtype).cos().reshape(out.shape))
    assert_close(actual, (out.detach().numpy(), tuple(x.grad.numpy() for x in tensors)), 1e-4)


KINDS = {
    "causal": {},
    "odd": {"length": 197, "causal": False},
    "window": {"window": 70},
    "odd window": {"window": 70, "length": 201},
    "padded": {"padded": True, "causal": False},
    "packed": {"packed": True},
    "packed both ways": {"packed": True, "causal": False},
    "alibi": {"alibi": True},
    "dropout": {"dropout": 0.2},
    "wide heads": {"size": 160},
    "fp16": {"packed": True, "dtype": jnp.float16},
    "all": {"length": 261, "size": 24, "window": 70, "padded": True, "packed": True, "alibi": True, "dropout": 0.2},
}


def attention_case(length=256, size=64, rows=2, heads=4, padded=False, packed=False, alibi=False, **settings):
    dtype = settings.pop("dtype", jnp.bfloat16)
    layer = Attention(**{"causal": True} | settings, rngs=nnx.Rngs(1))
    inputs = [jnp.asarray(rng.normal(size=(rows, length, count, size)), dtype) for count in (heads, 2, 2)]
    mask = np.arange(length) >= rng.integers(90, size=(rows, 1)) if padded else None  # on the left
    segment_ids = np.cumsum(rng.random((rows, length)) < 0.02, 1) % 2 if packed else None

    def call(layer):
        def attend(*inputs):
            out = nnx.clone(layer)(*inputs, mask, segment_ids)
            return out if mask is None else out * mask[..., None, None]

        return attend

    return apply_alibi(layer) if alibi else layer, call, inputs


@pytest.mark.parametrize("kind", [case(kind, is_quick=kind in ("window", "all")) for kind in KINDS])
def test_fused_attention_equals_the_plain_path_in_32_bits(device, kind):
    layer, call, inputs = attention_case(**KINDS[kind])
    attend = call(fused(layer, make_layout(devices=[device])))
    assert "plain_attention" not in jax.jit(attend).lower(*inputs).as_text(debug_info=True)
    with jax.default_matmul_precision("highest"):
        expected = with_gradients(call(layer), *(x.astype(jnp.float32) for x in inputs))
    assert_near(with_gradients(attend, *inputs), expected)
    assert not validation.refused()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["window", "all"])
@pytest.mark.parametrize(
    ("axes", "rows", "heads"), [({"fsdp": 2, "sequence": 2}, 4, 4), ({"tensor": 4}, 3, 8), ({"sequence": 4}, 1, 6)]
)
def test_fused_attention_is_the_same_on_any_mesh_even_one_that_divides_nothing(interpreted, kind, axes, rows, heads):
    layer, call, inputs = attention_case(rows=rows, heads=heads, **KINDS[kind])
    one, many = (with_gradients(call(fused(layer, make_layout(**each))), *inputs) for each in ({"fsdp": 1}, axes))
    assert_near(many, one, 0.005)


@pytest.mark.long
@pytest.mark.parametrize(("keys", "masked"), [(197, False), (64, False), (50, True)])
def test_flax_s_attention_is_fused_at_any_length(device, keys, masked):
    layer = nnx.MultiHeadAttention(2, 64, decode=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    inputs = [rng.normal(size=(2, length, 64)).astype(np.float32) for length in (keys + 2, keys)]
    mask = (np.arange(keys) < [[20], [keys]])[:, None, None] if masked else None
    use_fast_paths(fast := nnx.clone(layer), make_layout(devices=[device]))
    assert "plain_attention" not in jax.jit(lambda *x: fast(*x, mask=mask)).lower(*inputs).as_text(debug_info=True)
    actual, expected = (with_gradients(lambda *x, own=own: own(*x, mask=mask), *inputs) for own in (fast, layer))
    assert_near(actual, expected)


@pytest.mark.parametrize("shift", [case(0, is_quick=False), 5], ids=["even load", "all want the same"])
def test_the_experts_kernel_equals_the_plain_path(device, shift):
    layer = MixtureOfExperts(64, 96, 8, 2, balance=0, std=0.1, rngs=nnx.Rngs(0))
    layer.eval()
    x = jnp.asarray(shift + rng.normal(size=(2, 150, 64)), jnp.bfloat16)

    def call(layer):
        graphdef, params, rest = nnx.split(layer, nnx.Param, ...)
        return lambda params, x: nnx.merge(graphdef, params, rest)(x), params, x

    fast = call(fused(layer, make_layout(devices=[device])))
    assert "pallas_call" in str(jax.make_jaxpr(fast[0])(*fast[1:]))
    assert_near(with_gradients(*fast), with_gradients(*call(layer)))


def broken(*arguments, **options):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        long("_LOG2E", 1.3, "gave wrong values"),
        ("_attention_query_grad", lambda settings, queries, loop, *refs: None, "gave wrong gradients"),
        long("is_kept", lambda index, salt, rate: index % 5 > 0, "gave wrong values"),
        long("call", broken, r"failed \(RuntimeError: out of shared memory\)"),
    ],
)
def test_a_faulty_kernel_is_reported_once_and_not_used(interpreted, monkeypatch, name, fault, message):
    monkeypatch.setattr(flash, name, fault)
    layer, call, inputs = attention_case(length=64, dropout=0.2)
    attend = call(fused(layer, make_layout(fsdp=1)))
    with pytest.warns(JComposerWarning, match=f"Pallas's attention .*dropout.* is not used.*{message}") as caught:
        actual, _ = with_gradients(attend, *inputs), jax.eval_shape(attend, *inputs)
    assert len(caught) == len(validation.refused()) == 1
    assert_close(actual, with_gradients(call(layer), *inputs), 0)


@pytest.mark.long
def test_where_cudnn_fails_the_other_kernel_takes_over(interpreted, monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", broken)
    layer, call, inputs = attention_case(length=64)
    with pytest.warns(JComposerWarning, match="cuDNN's attention"):
        assert "pallas_call" in str(jax.make_jaxpr(call(fused(layer, make_layout(fsdp=1))))(*inputs))


@pytest.mark.long
def test_a_faulty_grouped_product_is_not_used(interpreted, monkeypatch):
    stock = grouped.matrix_grads
    monkeypatch.setattr(grouped, "matrix_grads", lambda x, grad, owners, groups: stock(x, grad, owners * 0, groups))
    layer = fused(MixtureOfExperts(64, 96, 8, 2, balance=0, rngs=nnx.Rngs(0)), make_layout(fsdp=1))
    layer.eval()
    with pytest.warns(JComposerWarning, match="grouped product .* gave wrong gradients"):
        assert "pallas_call" not in str(jax.make_jaxpr(layer)(jnp.zeros((2, 8, 64), jnp.bfloat16)))


ROWS = {
    "input_ids": rng.integers(64, size=(8, 48)),
    "segment_ids": np.tile(np.arange(48) // 20, (8, 1)),
    "attention_mask": np.tri(8, 48, 36, int),
}
MODELS = {
    "gpt2": lambda rngs: GPT2(2, 2, 32, 48, 64, rngs=rngs),
    "mistral": lambda rngs: Llama(2, 4, 64, 2, vocab_size=64, model_type="mistral", sliding_window=9, rngs=rngs),
    "mixtral": lambda rngs: Mixtral(2, 4, 64, 2, vocab_size=64, num_local_experts=4, rngs=rngs),
}


def update(model, task=None, **options):
    """The loss of one step, and what the step adds to the weights."""
    step, state = make_step(model, task or LanguageModeling(chunks=2), optax.sgd(1.0), precision="bf16", **options)
    before = jax.device_get(jax.tree.map(jnp.copy, state.params))
    state, metrics = step(state, step.layout.put(ROWS))
    return metrics["loss/train/total"], np.concatenate([(before[n] - x).ravel() for n, x in state.params.items()])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "axes", "options"),
    [
        ("gpt2", {"fsdp": 4}, {"scan_layers": True}),
        ("gpt2", {"replicas": 2, "fsdp": 2, "tensor": 2}, {"activation_checkpointing": "full"}),
        ("mistral", {"fsdp": 2, "sequence": 2}, {"activation_checkpointing": "dots", "scan_layers": True}),
        ("mixtral", {"fsdp": 2, "expert": 2, "tensor": 2}, {"activation_checkpointing": "dots"}),
        ("mixtral", {"expert": 4, "sequence": 2}, {}),
    ],
)
def test_a_sharded_step_with_the_kernels_equals_a_plain_one_on_one_device(interpreted, name, axes, options):
    if policy := options.get("activation_checkpointing"):
        options = options | {"activation_checkpointing": Checkpointing(policy)}
    with warnings.catch_warnings():
        warnings.simplefilter("error", JComposerWarning)
        loss, change = update(MODELS[name], layout=make_layout(**axes), **options)
    expected = update(MODELS[name], fast_paths=False)
    assert_close(loss, expected[0], 1e-3)
    assert_near(change, expected[1], 0.04 if name == "mixtral" else 0.02)  # rounding changes a few tokens' experts


@pytest.mark.long
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_loss_that_differentiates_the_model_runs_without_the_kernels(interpreted, mode):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.attend = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)

    def penalty(model, batch, key):
        x = jax.nn.one_hot(batch["input_ids"][:, :47] % 32, 32)
        if mode == "forward":
            return jnp.square(jax.jvp(lambda x: model.attend(x), (x,), (x,))[1].astype(float)).mean((1, 2))
        return jnp.square(jax.grad(lambda x: model.attend(x).astype(float).sum())(x)).mean((1, 2))

    with pytest.warns(JComposerWarning, match="only a first derivative"):
        actual = update(Model, Task(loss=penalty))
    assert_near(actual, update(Model, Task(loss=penalty), fast_paths=False), 1e-3)


def test_a_model_s_own_calls_of_its_functions_still_work(interpreted):
    class Own(nnx.Module):
        def __init__(self):
            self.act_fn, self.attention_fn = nnx.gelu, nnx.dot_product_attention

        def __call__(self, x):
            hidden = self.act_fn(x, approximate=False)
            return self.attention_fn(hidden, x, x, None, np.tri(4, dtype=bool)[None, None]) + self.attention_fn(
                x, x[:, :1], x[:, :1]
            )

    x = jnp.asarray(rng.normal(size=(1, 4, 2, 16)), jnp.bfloat16)
    use_fast_paths(model := Own(), make_layout(fsdp=1))
    assert_near(with_gradients(lambda x: model(x), x), with_gradients(lambda x: Own()(x), x), 0)
    assert not validation.refused()


@pytest.mark.long
def test_keys_and_masks_of_one_row_serve_all_rows(interpreted):
    layer, _, (query, key, value) = attention_case(length=40, rows=4, causal=False)
    inputs, mask = (query, key[:1], value[:1]), np.arange(40)[None] < 30
    fast = fused(layer, make_layout(fsdp=4))
    whole = with_gradients(lambda query, *rest: layer(query, *(x.repeat(4, 0) for x in rest), mask), *inputs)
    assert_near(with_gradients(lambda *x: fast(*x, mask), *inputs), whole)
