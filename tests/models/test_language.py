"""The chunked loss, packed rows, experts and generation, each against the plain way to the same number."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import ConfigError, JComposerError, functional as CF, make_step, methods
from jcomposer.core.step.evaluation import Evaluation
from jcomposer.layers import Attention, MixtureOfExperts
from jcomposer.models import GPT2, Bert, LanguageModeling, Llama, MaskedLanguageModeling, Mixtral, generate
from jcomposer.models.gpt2 import SIZES
from jcomposer.models.language import context_length
from jcomposer.parallel import make_layout
from tests.support import assert_close, long

IDS = np.random.default_rng(0).integers(32, size=(8, 14))
MASK = (np.arange(14) < np.array([14, 3, 9, 14, 5, 14, 12, 7])[:, None]).astype(np.int32)
FEW_LABELS = np.where(np.random.default_rng(1).random(IDS.shape) < 0.3, IDS, -100)
SPEED_RUN = {"rope_theta": 100, "qk_norm": True, "value_embeddings": True}
MODELS = {
    "speed_run": functools.partial(GPT2, 3, 4, 32, 32, 32, 0.0, activation_function="relu2", **SPEED_RUN),
    "gpt2": functools.partial(GPT2, 1, 4, 32, 32, 32, 0.0),
    "bert": functools.partial(Bert, 1, 4, 32, 64, 32, 32, dropout=0.0),
    "llama": functools.partial(Llama, 1, 4, 32, 2, vocab_size=32),
    "mixtral": functools.partial(Mixtral, 2, 4, 32, 2, vocab_size=32, num_local_experts=4, router_aux_loss_coef=0.1),
}


@functools.cache
def model_of(name):
    """With weights that are large enough for every part to matter."""
    model, rng = nnx.eval_shape(lambda: MODELS[name](rngs=nnx.Rngs(0))), np.random.default_rng(0)

    def drawn(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key(0) if is_key else jnp.asarray(0.3 * rng.normal(size=x.shape), x.dtype)

    nnx.update(model, jax.tree.map(drawn, nnx.state(model)))
    model.eval()
    return model


def task_of(name, **settings):
    return (MaskedLanguageModeling if name == "bert" else LanguageModeling)(**settings)


def stepped(name, batch, listed=(), chunks=1, **options):
    step, state = make_step(model_of(name), task_of(name, chunks=chunks), optax.sgd(0.1), listed, **options)
    state, metrics = step(state, batch)
    return jax.device_get((state.params, metrics))


@pytest.mark.parametrize(
    ("name", "labels", "listed"),
    [("gpt2", {}, [methods.LabelSmoothing(), methods.ZLoss(0.1)]), long("bert", {"labels": FEW_LABELS}, [])],
)
def test_a_step_in_chunks_equals_one_on_all_logits(name, labels, listed):
    batch = {"input_ids": IDS, "attention_mask": MASK, **labels}
    assert_close(stepped(name, batch, listed, chunks=4, microbatches=2), stepped(name, batch, listed))


@pytest.mark.long
def test_losses_and_metrics_in_chunks_equal_those_of_all_logits():
    batch, model = {"input_ids": IDS, "attention_mask": MASK, "labels": FEW_LABELS}, model_of("llama")

    def results(chunks):
        task = LanguageModeling(chunks=chunks)
        step, state = make_step(model, task, optax.sgd(0.1))
        uneven = nnx.jit(nnx.grad(lambda model: (task.losses(model, batch, None) * IDS).mean()))(model)
        return Evaluation(step.abstract_model, "eval", task.metrics)(state.variables, state.seed, [batch]), uneven

    assert_close(results(3), results(1), 1e-4)


def test_a_target_at_padding_gets_the_model_s_own_logits():
    class EveryToken(LanguageModeling):
        def targets(self, batch):
            return batch["input_ids"]

    def loss(chunks):
        batch = {"input_ids": jnp.asarray(IDS), "attention_mask": jnp.asarray(MASK)}
        return nnx.jit(lambda model: EveryToken(chunks=chunks).loss_sums(model, batch, None))(model_of("llama"))

    assert_close(loss(2), loss(1))


def test_a_batch_with_no_label_changes_nothing():
    params, metrics = stepped("llama", {"input_ids": IDS, "labels": np.full_like(IDS, -100)}, chunks=2)
    assert metrics["loss/train/total"] == 0
    np.testing.assert_array_equal(params["lm_head.kernel"], model_of("llama").lm_head.kernel[...])


@pytest.mark.long
def test_all_logits_never_exist_at_once_unless_the_criterion_is_the_user_s():
    def largest(task):
        model = functools.partial(GPT2, 1, 1, 8, 512, 50257, 0.0)
        step, _ = make_step(lambda rngs: model(rngs=rngs), task, optax.sgd(0.1))
        return (
            step.trace({"input_ids": np.zeros((8, 512), np.int32)})
            .lower()
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    logits = 8 * 512 * 50257 * 4
    assert largest(LanguageModeling()) < logits / 3
    assert LanguageModeling(criterion=optax.softmax_cross_entropy_with_integer_labels).chunks == 1
    assert dataclasses.replace(LanguageModeling(), criterion=max).chunks == "auto"  # as a method wraps it


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt2", "speed_run", "bert", "mixtral"])
def test_packed_documents_do_not_see_one_another(name):
    call = nnx.jit(lambda model, ids, **details: model(ids, **details))
    segments = np.tile(np.repeat([1, 2, 1], [5, 5, 4]), (8, 1))
    packed = call(model_of(name), IDS, segment_ids=segments)
    assert_close(packed[:, :10].reshape(16, 5, -1), call(model_of(name), IDS[:, :10].reshape(16, 5)), 1e-4)
    targets = LanguageModeling().targets({"input_ids": IDS, "segment_ids": segments})
    assert np.flatnonzero(targets[0] == -100).tolist() == [4, 9, 13]


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("bert", {"fsdp": 2, "tensor": 2, "sequence": 2}),
        ("speed_run", {"fsdp": 2, "tensor": 2, "sequence": 2}),
        ("llama", {"fsdp": 1, "tensor": 4, "sequence": 2}),
        ("mixtral", {"fsdp": 2, "expert": 2, "tensor": 2}),
    ],
)
@pytest.mark.long
def test_a_mesh_gives_the_step_of_one_device(name, mesh):
    batch = {"input_ids": IDS, "attention_mask": MASK, "labels": FEW_LABELS}
    options = {"layout": make_layout(**mesh), "scan_layers": True, "chunks": 3}
    assert_close(stepped(name, batch, **options), stepped(name, batch), 1e-4)


def test_the_expert_axis_needs_experts():
    with pytest.raises(ConfigError, match="expert: is 2, but this model has no mixture"):
        make_step(model_of("llama"), LanguageModeling(), optax.sgd(1), layout=make_layout(expert=2))


def test_no_token_is_dropped_when_all_want_the_same_experts():
    mixture = MixtureOfExperts(4, 6, 8, 2, balance=1, std=0.5, rngs=nnx.Rngs(0))
    x = 5 + np.random.default_rng(0).normal(size=(2, 16, 4)).astype(np.float32) / 10

    def dense(mixture, x):
        best, chosen = jax.lax.top_k(mixture.gate(x), 2)
        gate, up, down = (getattr(mixture.experts, f"{name}_proj").kernel[...] for name in ("gate", "up", "down"))
        hidden = jax.nn.silu(jnp.einsum("bti,eio->bteo", x, gate)) * jnp.einsum("bti,eio->bteo", x, up)
        every = jnp.einsum("btei,eio->bteo", hidden, down)
        return (jnp.take_along_axis(every, chosen[..., None], 2) * jax.nn.softmax(best)[..., None]).sum(2)

    def with_gradients(call):
        return nnx.jit(nnx.value_and_grad(lambda mixture, x: jnp.sin(call(mixture, x)).mean(), argnums=(0, 1)))(
            mixture, x
        )

    assert len(np.unique(mixture.gate(x).argmax(-1))) == 1
    assert_close(with_gradients(MixtureOfExperts.__call__), with_gradients(dense), 1e-4)


@pytest.mark.long
@pytest.mark.parametrize(("name", "gated"), [("bert", True), ("llama", False)])
def test_the_methods_for_transformers_apply(name, gated):
    listed = [methods.Alibi(16, 1), methods.LowPrecisionLayerNorm(), methods.SeqLengthWarmup(1.0, 4, step_size=2)]
    listed += [methods.GatedLinearUnits()] * gated
    batch = {"input_ids": IDS, "attention_mask": MASK, "labels": FEW_LABELS}
    params, metrics = stepped(name, batch, listed, precision="bf16", max_duration="8ba")
    assert np.isfinite(metrics["loss/train/total"])
    assert metrics["seq_length_warmup/curr_seq_len"] == 4
    assert not any("position" in key for key in params)
    assert any("gated_layer" in key for key in params) == gated


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "count"),
    [("gpt2_52m", 51_475_968), ("gpt2_83m", 82_056_320), ("gpt2_125m", 124_439_808), ("bert", 109_514_298)],
)
def test_sizes(name, count):
    model = nnx.eval_shape(lambda: (SIZES | {"bert": Bert})[name](rngs=nnx.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) == count


@pytest.mark.parametrize(("name", "own"), [("gpt2", 32), ("speed_run", 32), ("llama", 8192)])
def test_alibi_sets_how_many_positions_a_model_takes(name, own):
    assert context_length(model_of(name)) == own
    assert context_length(CF.apply_alibi(model_of(name), 20_000)) == 20_000


@pytest.mark.parametrize(
    ("options", "key"),
    [({"rope_theta": 0}, "rope_theta"), ({"rope_theta": 100, "n_embd": 6}, "n_head")],
)
def test_gpt2_refuses_options_that_do_not_fit(options, key):
    with pytest.raises(ConfigError, match=key):
        GPT2(**{"n_layer": 1, "n_head": 2, "n_embd": 8} | options, rngs=nnx.Rngs(0))


class Wrapped(nnx.Module):
    """A model that `generate` knows nothing about."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, input_ids):
        return self.inner(input_ids)


@pytest.mark.parametrize("name", ["llama", long("speed_run")])
def test_the_cache_gives_the_tokens_of_reading_all_again_also_under_alibi(name):
    model = CF.apply_alibi(model_of(name)) if name == "llama" else model_of(name)
    drawn = {} if name == "llama" else {"temperature": 1.0, "key": jax.random.key(0)}  # a tied head repeats itself
    cached, plain = (generate(each, IDS, MASK, max_new_tokens=6, **drawn) for each in (model, Wrapped(model)))
    np.testing.assert_array_equal(cached, plain)
    assert len(np.unique(cached)) > 5


def test_draws_follow_the_distribution_that_transformers_makes():
    import torch
    from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    model, prompts = model_of("gpt2"), np.tile(IDS[:1, :2], (4000, 1))
    drawn = generate(model, prompts, max_new_tokens=1, temperature=0.7, top_k=9, top_p=0.8, key=jax.random.key(0))
    warp = LogitsProcessorList([TemperatureLogitsWarper(0.7), TopKLogitsWarper(9), TopPLogitsWarper(0.8)])
    expected = (
        warp(None, torch.tensor(np.asarray(nnx.jit(lambda model: model(prompts[:1]))(model))[:, -1]))
        .softmax(-1)[0]
        .numpy()
    )
    shares = np.bincount(np.asarray(drawn)[:, 0], minlength=32) / 4000
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.025)


def test_generation_puts_a_model_s_own_mode_in_eval():
    class Repeats(nnx.Module):
        def __init__(self):
            self.training = True

        def __call__(self, input_ids):
            return jax.nn.one_hot(input_ids + self.training, 8)

    assert generate(model := Repeats(), [[3]], max_new_tokens=2).tolist() == [[3, 3]]
    assert model.training


def test_generation_refuses_what_would_be_wrong():
    with pytest.raises(JComposerError, match="come to 44 tokens, but the model has 32 positions"):
        generate(model_of("gpt2"), IDS, max_new_tokens=30)
    for prompts in ([[1, 2], [3]], "text"):
        with pytest.raises(ConfigError, match="input_ids: must be rows of ids"):
            generate(model_of("gpt2"), prompts, max_new_tokens=1)
    with pytest.raises(JComposerError, match="both directions"):
        generate(model_of("bert"), IDS, max_new_tokens=1)
    with pytest.raises(ConfigError, match="key: is needed"):
        generate(model_of("gpt2"), IDS, max_new_tokens=1, temperature=1)


@pytest.mark.parametrize("mesh", [{"fsdp": 1}, {"fsdp": 2, "tensor": 2}], ids=str)
def test_long_causal_attention_in_bands_has_the_outputs_and_gradients_of_jax_s(mesh):
    query, key, value, weights = np.random.default_rng(0).normal(size=(4, 2, 400, 4, 4)).astype(np.float32)
    inputs, segments = (query, key[:, :, :2], value[:, :, :2]), np.tile(np.arange(400) // 150, (2, 1))
    layer = CF.apply_alibi(Attention(causal=True, window=100, rngs=nnx.Rngs(0)))
    layer.layout = make_layout(**mesh)
    options = {"mask": segments[:, None, :, None] == segments[:, None, None], "local_window_size": (99, 0)}

    def results(attend):
        @jax.jit
        def forward_and_back(*inputs):
            outputs, back = jax.vjp(attend, *inputs)
            return outputs, back(weights)

        return forward_and_back(*inputs)

    theirs = results(
        lambda *x: jax.nn.dot_product_attention(*x, CF.alibi_bias(4, 400)[None], is_causal=True, **options)
    )
    assert_close(results(lambda *x: layer(*x, None, segments)), theirs)
