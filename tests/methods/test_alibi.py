import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jcomposer import JComposerError, JComposerWarning, interop, make_step
from jcomposer.core.model.variables import split
from jcomposer.layers import Attention
from jcomposer.methods.alibi import Alibi, alibi_bias, alibi_slopes, apply_alibi
from jcomposer.methods.seq_length_warmup import SeqLengthWarmup
from jcomposer.models import Classification, LanguageModeling
from jcomposer.models.gpt2 import GPT2
from jcomposer.utils.components import Registry
from tests.methods.contract import TOKENS
from tests.methods.probes import batch_after
from tests.reference import cases
from tests.support import ConvNet, assert_close, images

BATCH = {"input_ids": TOKENS[:4]}


def gpt2(rngs, n_positions=16):
    return GPT2(1, 2, 8, n_positions, 24, dropout=0.0, rngs=rngs)


class Encoder(nnx.Module):
    def __init__(self, **options):
        rngs = nnx.Rngs(0)
        self.tokens, self.pos_embed = nnx.Embed(24, 8, rngs=rngs), nnx.Embed(4, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs, **options)

    def __call__(self, ids):
        return self.attention(self.tokens(ids) + self.pos_embed(jnp.arange(ids.shape[1])))


@cases("alibi")
def test_equals_composer(case):
    heads, length = case.args["n_heads"], case.args["max_token_length"]
    bias = alibi_bias(heads, length)
    case.expect("slopes", alibi_slopes(heads))
    case.expect("bias_bidirectional", bias[None])
    case.expect("bias_causal", bias[:, -1:] - bias[:, -1:, :1])  # the same to a softmax


@pytest.mark.parametrize("causal", [True, False])
def test_attention_adds_the_bias_in_float32(causal):
    layer = apply_alibi(Attention(causal=causal, rngs=nnx.Rngs(0)))
    # At this length, a bias that grows with the key's index has lost its steps in 16 bits.
    query, key, value = jnp.asarray(np.random.default_rng(0).normal(size=(3, 1, 600, 8, 8)), jnp.bfloat16)

    def exact(*inputs):
        inputs = (x.astype(jnp.float32) for x in inputs)
        return jax.nn.dot_product_attention(*inputs, bias=alibi_bias(8, 600), is_causal=causal)

    actual = nnx.jit(lambda layer, *inputs: layer(*inputs).astype(jnp.float32))(layer, query, key, value)
    assert_close(actual, jax.jit(exact)(query, key, value), 0.04)


def test_a_user_s_model_keeps_its_weights_and_loses_its_positions():
    model = Encoder()
    rewritten = apply_alibi(model, position_embedding_attribute="pos_embed")
    assert split(model)[1].params.keys() - split(rewritten)[1].params.keys() == {"pos_embed.embedding"}
    assert model.attention.attention_fn is nnx.dot_product_attention

    def biased(*inputs, **options):
        return nnx.dot_product_attention(*inputs, bias=alibi_bias(2, 16), **options)

    twin = Encoder(attention_fn=biased)
    assert_close(rewritten(TOKENS[:2]), twin.attention(twin.tokens(TOKENS[:2])))


@pytest.mark.long
def test_decoding_from_a_cache_equals_the_whole_sequence():
    layer, x = apply_alibi(Encoder().attention), np.random.default_rng(0).normal(size=(1, 3, 8)).astype(np.float32)
    whole = layer(x, mask=np.tri(3)[None, None])
    layer.init_cache((1, 40, 8))
    decode = nnx.jit(lambda layer, x: layer(x, decode=True))
    assert_close(np.concatenate([decode(layer, x[:, [i]]) for i in range(3)], 1), whole)


def test_positions_that_were_not_named_warn():
    with pytest.warns(JComposerWarning, match=r"leaves 'pos_embed\.embedding' in training"):
        assert isinstance(apply_alibi(Encoder()).pos_embed, nnx.Embed)


def test_gpt2_runs_beyond_n_positions_and_up_to_the_maximum():
    def logits(length):
        model = apply_alibi(gpt2(nnx.Rngs(0), n_positions=4), 32)
        assert not [name for name in split(model)[1].params if "wpe" in name]
        return model(jnp.zeros((1, length), int))

    assert jax.eval_shape(lambda: logits(32)).shape == (1, 32, 24)
    with pytest.raises(
        JComposerError, match=r"alibi\.max_sequence_length: sequences have 33 tokens, but the model has 32"
    ):
        jax.eval_shape(lambda: logits(33))


@pytest.mark.long
def test_training_cuts_every_entry_into_pieces_and_loses_no_token():
    batch = BATCH | {"labels": TOKENS[4:8]}
    seen, _ = batch_after([Alibi()], gpt2, batch, LanguageModeling())
    jax.tree.map(lambda after, before: np.testing.assert_array_equal(after, before.reshape(16, 4)), seen, batch)


@pytest.mark.long
def test_a_length_warm_up_cuts_the_pieces():
    listed = [SeqLengthWarmup(min_seq_length=3), Alibi(train_sequence_length_scaling=0.5)]
    seen, metrics = batch_after(listed, gpt2, BATCH, LanguageModeling(), max_duration="10ba")
    np.testing.assert_array_equal(seen["input_ids"], TOKENS[:4].reshape(8, 8)[:, :3])
    assert np.isfinite(metrics["loss/train/total"])


@pytest.mark.parametrize(
    ("settings", "batch", "message"),
    [
        ({"train_sequence_length_scaling": 0.4}, BATCH, "1 over a whole number"),
        ({"train_sequence_length_scaling": 0}, BATCH, "1 over a whole number"),
        ({"train_sequence_length_scaling": 0.333}, BATCH, "sequences of 16 into 3 equal pieces"),
        ({"max_sequence_length": 8}, BATCH, "below the data's length of 16"),
        ({}, BATCH | {"topic": np.arange(4)}, "'topic' has shape"),
        ({"position_embedding_attribute": "transformer.wp"}, BATCH, "is no nnx.Embed. Did you mean"),
    ],
)
def test_refusals(settings, batch, message):
    with pytest.raises(JComposerError, match=message):
        make_step(gpt2, LanguageModeling(), optax.sgd(0.1), [Alibi(**settings)], sample=batch)


def test_a_model_that_it_cannot_serve_is_refused():
    with pytest.raises(JComposerError, match=r"looks for a jcomposer\.layers\.Attention"):
        make_step(lambda rngs: ConvNet(), Classification(), optax.sgd(0.1), [Alibi()], sample=images(4))
    with pytest.raises(JComposerError, match="must take a bias="):
        apply_alibi(Encoder(attention_fn=lambda query, key, value: value))
    with pytest.raises(JComposerError, match="no ALiBi yet"):
        apply_alibi(apply_alibi(Encoder().attention))
    with pytest.raises(JComposerError, match="is for self-attention"):
        apply_alibi(Encoder().attention)(np.ones((1, 3, 8)), np.ones((1, 5, 8)))


def test_an_old_config_still_applies():
    old = {
        "position_embedding_attribute": "module.pos_embed",
        "attention_module_name": "transformers.models.gpt2.modeling_gpt2.GPT2Attention",
        "attr_to_replace": "_attn",
        "alibi_attention": "composer.algorithms.alibi._gpt2_alibi._attn",
        "mask_replacement_function": "composer.algorithms.alibi._gpt2_alibi.enlarge_mask",
        "heads_per_layer": 2,
    }
    method = Registry("method", {"alibi": Alibi}).build({"alibi": old})
    assert method.rewrite(Encoder(), None, None).pos_embed.num_embeddings == 8192


def test_export_warns_that_a_stock_module_differs():
    with pytest.warns(JComposerWarning, match="without ALiBi"):
        interop.to_numpy(apply_alibi(gpt2(nnx.Rngs(0))))
