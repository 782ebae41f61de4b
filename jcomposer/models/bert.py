"""BERT (Devlin et al. 2019), under the names of Hugging Face's masked-LM and sequence-classification models."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from ..layers import Attention, Dropout, LanguageModel, Sequences, Sharded, Stack, mark_positions
from ..layers.feed_forward import Intermediate, activation
from ..utils.errors import require
from .language import platform_of
from .transformer_parts import Settings, embedding, linear, record_settings

__all__ = ["Bert", "BertClassification"]

_STD = 0.02


class Embeddings(nnx.Module):
    tensor_plan: ClassVar[dict[str, str]] = {"word_embeddings": "rowwise"}

    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.word_embeddings = embedding(of.vocab_size, of.hidden_size, _STD, rngs)
        self.position_embeddings = mark_positions(embedding(of.max_position_embeddings, of.hidden_size, _STD, rngs))
        self.token_type_embeddings = embedding(of.type_vocab_size, of.hidden_size, _STD, rngs)
        self.LayerNorm, self.dropout = _layer_norm(of, rngs), Dropout(of.dropout, rngs=rngs)

    def __call__(self, input_ids: jax.Array, token_type_ids: jax.Array | None, rows: Sequences) -> jax.Array:
        types = jnp.zeros((1, 1), jnp.int32) if token_type_ids is None else token_type_ids
        x = self.word_embeddings(input_ids) + rows.embed(self.position_embeddings, input_ids.shape[1])
        return self.dropout(self.LayerNorm(x + self.token_type_embeddings(types)))


class Heads(nnx.Module):
    tensor_plan: ClassVar[dict[str, str]] = dict.fromkeys(("query", "key", "value"), "colwise")

    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.heads = of.num_attention_heads
        self.query, self.key, self.value = (linear(of.hidden_size, of.hidden_size, _STD, rngs) for _ in range(3))
        self.attention = Attention(causal=False, dropout=of.attn_dropout, rngs=rngs)

    def __call__(self, x: jax.Array, rows: Sequences) -> jax.Array:
        query, key, value = (to(x).reshape(*x.shape[:2], self.heads, -1) for to in (self.query, self.key, self.value))
        return self.attention(query, key, value, rows.attention_mask, rows.segment_ids).reshape(x.shape)


class Output(Sharded):
    """The end of a post-norm branch. `gated_linear_units` takes its `dense` away."""

    tensor_plan: ClassVar[dict[str, str]] = {"dense": "rowwise"}

    def __init__(self, inputs: int, of: Settings, rngs: nnx.Rngs) -> None:
        self.dense: nnx.Linear | None = linear(inputs, of.hidden_size, _STD, rngs)
        self.dropout, self.LayerNorm = Dropout(of.dropout, rngs=rngs), _layer_norm(of, rngs)

    def __call__(self, branch: jax.Array, x: jax.Array) -> jax.Array:
        branch = branch if self.dense is None else self.dense(branch)
        return self.shard(self.LayerNorm(x + self.dropout(branch)), "batch", "length")


class BertAttention(nnx.Module):
    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.self, self.output = Heads(of, rngs), Output(of.hidden_size, of, rngs)

    def __call__(self, x: jax.Array, rows: Sequences) -> jax.Array:
        return self.output(rows.where_read(self.self(rows.where_read(x), rows)), x)


class BertLayer(nnx.Module):
    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        inner, act_fn = of.intermediate_size, activation(of.hidden_act, "hidden_act")
        self.attention = BertAttention(of, rngs)
        self.intermediate = Intermediate(linear(of.hidden_size, inner, _STD, rngs), act_fn)
        self.output = Output(inner, of, rngs)

    def __call__(self, x: jax.Array, rows: Sequences) -> jax.Array:
        x = self.attention(x, rows)
        return self.output(self.intermediate(rows.where_read(x)), x)


class Encoder(Sharded):
    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.layer = Stack([BertLayer(of, rngs) for _ in range(of.num_hidden_layers)])

    def __call__(self, x: jax.Array, rows: Sequences) -> jax.Array:
        return self.layer(self.shard(x, "batch", "length"), rows)


class Pooler(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.dense = linear(width, width, _STD, rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return jnp.tanh(self.dense(hidden[:, 0]))


class BertModel(nnx.Module):
    def __init__(self, of: Settings, rngs: nnx.Rngs, *, pooled: bool) -> None:
        problem = f"must divide hidden_size, which is {of.hidden_size}."
        require(of.hidden_size % of.num_attention_heads == 0, "num_attention_heads", problem)
        self.embeddings, self.encoder = Embeddings(of, rngs), Encoder(of, rngs)
        if pooled:
            self.pooler = Pooler(of.hidden_size, rngs)

    def __call__(
        self,
        input_ids: jax.Array,
        attention_mask: jax.Array | None,
        token_type_ids: jax.Array | None = None,
        **details: jax.Array,
    ) -> jax.Array:
        rows = Sequences(attention_mask, **details)
        return self.encoder(self.embeddings(jnp.asarray(input_ids), token_type_ids, rows), rows)


class Transform(nnx.Module):
    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.dense, self.act_fn = linear(of.hidden_size, of.hidden_size, _STD, rngs), activation(of.hidden_act)
        self.LayerNorm = _layer_norm(of, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.LayerNorm(self.act_fn(self.dense(x)))


class Predictions(nnx.Module):
    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.transform, self.bias = Transform(of, rngs), nnx.Param(jnp.zeros(of.vocab_size))


class MaskHead(nnx.Module):
    def __init__(self, of: Settings, rngs: nnx.Rngs) -> None:
        self.predictions = Predictions(of, rngs)


class Bert(LanguageModel):
    """A post-norm encoder that fills in masked tokens. The defaults are BERT-base."""

    default_task: ClassVar[str] = "masked_language_modeling"
    lora_targets: ClassVar[tuple[str, ...]] = ("query", "value")
    tied_weights: ClassVar[dict[str, str]] = {
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }

    def __init__(
        self,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 12,
        hidden_size: int = 768,
        intermediate_size: int | None = None,
        max_position_embeddings: int = 512,
        vocab_size: int = 30522,
        type_vocab_size: int = 2,
        dropout: float = 0.1,
        attn_dropout: float | None = None,
        hidden_act: str = "gelu",
        layer_norm_eps: float = 1e-12,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__()
        intermediate_size = intermediate_size or 4 * hidden_size
        attn_dropout = dropout if attn_dropout is None else attn_dropout
        settings = record_settings(self, locals())
        self.bert, self.cls = BertModel(settings, rngs, pooled=False), MaskHead(settings, rngs)

    def hidden_states(
        self, input_ids: jax.Array, attention_mask: jax.Array | None = None, **details: jax.Array
    ) -> jax.Array:
        return self.bert(input_ids, attention_mask, **details)

    def head(self, hidden: jax.Array) -> jax.Array:
        head = self.cls.predictions
        return self.attend(head.transform(hidden), self.bert.embeddings.word_embeddings) + head.bias[...]


class BertClassification(nnx.Module):
    """BERT with a class for each row, read from its first token. One label is a regression."""

    default_task: ClassVar[str] = "sequence_classification"
    lora_targets: ClassVar[tuple[str, ...]] = Bert.lora_targets
    lora_trained: ClassVar[tuple[str, ...]] = ("classifier", "pooler")

    def __init__(
        self,
        num_labels: int = 2,
        num_hidden_layers: int = 12,
        num_attention_heads: int = 12,
        hidden_size: int = 768,
        intermediate_size: int | None = None,
        max_position_embeddings: int = 512,
        vocab_size: int = 30522,
        type_vocab_size: int = 2,
        dropout: float = 0.1,
        attn_dropout: float | None = None,
        classifier_dropout: float | None = None,
        hidden_act: str = "gelu",
        layer_norm_eps: float = 1e-12,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        intermediate_size = intermediate_size or 4 * hidden_size
        attn_dropout = dropout if attn_dropout is None else attn_dropout
        self.bert = BertModel(record_settings(self, locals()), rngs, pooled=True)
        self.dropout = Dropout(dropout if classifier_dropout is None else classifier_dropout, rngs=rngs)
        self.classifier = linear(hidden_size, num_labels, _STD, rngs)

    def __call__(
        self,
        input_ids: jax.Array,
        attention_mask: jax.Array | None = None,
        token_type_ids: jax.Array | None = None,
        **details: jax.Array,
    ) -> jax.Array:
        if attention_mask is not None and platform_of(self.bert.encoder) == "cpu":
            details["is_read"] = (attention_mask != 0) | (jnp.arange(input_ids.shape[1]) == 0)
        hidden = self.bert(input_ids, attention_mask, token_type_ids, **details)
        return self.classifier(self.dropout(self.bert.pooler(hidden)))


def _layer_norm(of: Settings, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(of.hidden_size, epsilon=of.layer_norm_eps, rngs=rngs)
