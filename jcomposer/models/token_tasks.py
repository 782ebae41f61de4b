"""The tasks on batches of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ..core.model.layout import Layout
from ..core.model.variables import Arrays
from ..core.task import losses, metrics
from ..core.task.batch import Batch, find_input, find_target
from ..core.task.calling import arguments_by_name, call_model
from ..core.task.chunks import cut, map_chunks, sum_chunks
from ..core.task.correlations import SpearmanCorrelation
from ..core.task.task import Losses, Task, weighted_sums, widened
from ..utils.errors import JComposerError, require
from .language import count_chunks, cut_hidden, details_for, has_own_head, hidden_states_at, platform_of
from .tasks import Classification, ClassWeights, Metrics, Regression, check_range, default_metrics

__all__ = [
    "LanguageModeling",
    "MaskedLanguageModeling",
    "SequenceToSequence",
    "TokenClassification",
    "sequence_classification",
]

_OF_A_NUMBER = {"mean_squared_error": metrics.MeanSquaredError(), "spearman_correlation": SpearmanCorrelation()}
_SUMMED_OVER_TOKENS = (metrics.Accuracy, metrics.CrossEntropy, metrics.Perplexity)


class _OnTokens(Task):
    reads_tokens = True

    def outputs(self, model: Any, batch: Batch) -> Any:
        if self.predict:
            return self.predict(model, batch)
        columns = self.columns(batch)
        return call_model(model, self.inputs(batch), columns, **details_for(model, columns))


@dataclass(frozen=True, eq=False, kw_only=True)
class _TokenPrediction(Classification, _OnTokens):
    """A class at each position. Every target token of the batch weighs the same.

    Attributes:
        chunks: How many parts a `LanguageModel`'s logits are made in. It is `auto`, or 1 with a criterion of your
            own, since chunks are right only for one that treats each token alone.
    """

    chunks: int | Literal["auto"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunks is None:
            object.__setattr__(self, "chunks", "auto" if self.criterion is losses.cross_entropy else 1)
        require(self.chunks == "auto" or int(self.chunks or 0) >= 1, "chunks", "must be 1 or more, or auto.")

    def losses(self, model: Any, batch: Batch, key: jax.Array) -> Losses:
        if not self._is_chunked(model):
            return super().losses(model, batch, key)
        hidden, count = self._hidden(model, batch)
        chunks = cut_hidden(model, hidden, count), cut(self.targets(batch), count, losses.IGNORE_INDEX)
        if count == 1:
            return self._score(model.head(hidden), self.targets(batch))
        return map_chunks(lambda x, targets: self._score(model.head(x), targets), *chunks, length=hidden.shape[1])

    def loss_sums(self, model: Any, batch: Batch, key: jax.Array) -> Arrays:
        if not self._is_chunked(model):
            return super().loss_sums(model, batch, key)

        def sums(hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> Arrays:
            return weighted_sums(self._score(model.head(hidden), targets), weights)

        hidden, targets, weights = self._chunks(model, batch)
        if len(hidden) == 1:
            return sums(hidden[0], targets[0], weights[0])
        # To skip chunks, a GPU's host must wait for the device. That pays only where most are sure to be empty.
        skips = isinstance(self, MaskedLanguageModeling) or platform_of(model) == "cpu"
        used = jnp.max(jnp.where(weights.any((1, 2)), jnp.arange(len(weights)) + 1, 0)) if skips else len(weights)
        dtype, layout = getattr(model, "dtype", None), model.layout or Layout.single()
        return sum_chunks(sums, hidden, targets, weights, used=used, dtype=dtype, layout=layout)

    def examine(self, model: Any, batch: Batch, key: jax.Array, metrics: Mapping[str, Any]) -> Any:
        if not self._is_chunked(model) or any(type(each) not in _SUMMED_OVER_TOKENS for each in metrics.values()):
            return super().examine(model, batch, key, metrics)

        def examined(chunk: tuple[jax.Array, ...]) -> Any:
            hidden, targets, weights = chunk
            logits = widened(model.head(hidden))
            observed = {name: metric.observe(logits, targets) for name, metric in metrics.items()}
            return weighted_sums(self._score(logits, targets), weights), observed

        return jax.tree.map(jnp.sum, jax.lax.map(examined, self._chunks(model, batch)))

    def check(self, examples: Batch, outputs: Any, rows: Any) -> None:
        inputs, labels = find_input(examples, self.input_key), self._labels_key(examples)
        for name in dict.fromkeys([inputs, labels]):
            what = f"token in {name!r}"
            check_range(np.asarray(examples[name]), outputs.shape[-1], rows, what, "tokens", ignore=name != inputs)

    def _labels_key(self, batch: Batch) -> Any:
        if not isinstance(batch, Mapping):
            raise JComposerError("Language modeling needs a dict of arrays, with the tokens under 'input_ids'.")
        if self.target_key is not None:
            return find_target(batch, self.target_key)
        return "labels" if "labels" in batch else find_input(batch, self.input_key)

    def _is_chunked(self, model: Any) -> bool:
        is_stock = type(self).outputs is _OnTokens.outputs and type(self).losses is _TokenPrediction.losses
        return self.chunks != 1 and is_stock and not (self.predict or self.loss) and has_own_head(model)

    def _hidden(self, model: Any, batch: Batch) -> tuple[jax.Array, int]:
        hidden = hidden_states_at(
            model, self.inputs(batch), self.columns(batch), losses.is_counted(self.targets(batch))
        )
        return hidden, min(self.chunks, hidden.shape[1]) if type(self.chunks) is int else count_chunks(model, hidden)

    def _chunks(self, model: Any, batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Hidden states, targets and weights. Where few tokens may count, those come first in each row."""
        (hidden, count), targets, weights = self._hidden(model, batch), self.targets(batch), self.loss_weights(batch)
        if count > 1 and self._labels_key(batch) != find_input(batch, self.input_key):
            order = jnp.argsort(weights == 0, axis=1, stable=True)
            hidden, targets, weights = (
                jax.vmap(lambda row, own: row[own])(x, order) for x in (hidden, targets, weights)
            )
        return cut_hidden(model, hidden, count), cut(targets, count, losses.IGNORE_INDEX), cut(weights, count)


@dataclass(frozen=True, eq=False, kw_only=True)
class LanguageModeling(_TokenPrediction):
    """Next-token prediction.

    A batch holds `input_ids`, and may hold an `attention_mask`, `segment_ids` and `labels`. As in Hugging Face's
    models, labels line up with the inputs and are shifted here.
    """

    metrics: Metrics = default_metrics(cross_entropy=metrics.CrossEntropy(), perplexity=metrics.Perplexity())

    def targets(self, batch: Batch) -> jax.Array:
        labels = jnp.asarray(batch[self._labels_key(batch)], jnp.int32)[:, 1:]
        if "attention_mask" in batch:
            attended = batch["attention_mask"] != 0
            labels = jnp.where(attended[:, 1:] & attended[:, :-1], labels, losses.IGNORE_INDEX)
        if "segment_ids" in batch:
            labels = jnp.where(jnp.diff(batch["segment_ids"]) == 0, labels, losses.IGNORE_INDEX)
        return jnp.pad(labels, ((0, 0), (0, 1)), constant_values=losses.IGNORE_INDEX)


@dataclass(frozen=True, eq=False, kw_only=True)
class MaskedLanguageModeling(_TokenPrediction):
    """Filling in masked tokens. A batch's `labels` hold the true ones there, and -100 elsewhere."""

    metrics: Metrics = default_metrics(cross_entropy=metrics.CrossEntropy(), masked_accuracy=metrics.Accuracy())

    def targets(self, batch: Batch) -> jax.Array:
        if (key := self._labels_key(batch)) == find_input(batch, self.input_key):
            raise JComposerError("Masked language modeling needs 'labels' in each batch. The data set lm adds them.")
        labels = jnp.asarray(batch[key], jnp.int32)
        return jnp.where(batch.get("attention_mask", 1) != 0, labels, losses.IGNORE_INDEX)


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenClassification(Classification, _OnTokens):
    """A tag for each token. A batch's `labels` are -100 where none is learnt, as on a word's later pieces."""

    metrics: Any = ("entity_f1", "accuracy", "cross_entropy")


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceToSequence(Classification):
    """Writing a target for each input. The model gets the `labels` too, and makes its decoder's inputs of them."""

    def outputs(self, model: Any, batch: Batch) -> Any:
        if self.predict:
            return self.predict(model, batch)
        require(
            "labels" in arguments_by_name(model), "task", "is sequence_to_sequence, which needs a model such as T5."
        )
        return call_model(model, self.inputs(batch), self.columns(batch), labels=self.targets(batch))


@dataclass(frozen=True, eq=False, kw_only=True)
class _SequenceClassification(Classification, _OnTokens): ...


@dataclass(frozen=True, eq=False, kw_only=True)
class _SequenceRegression(Regression, _OnTokens): ...


def sequence_classification(
    num_labels: int = 2, metrics: Metrics | None = None, class_weights: ClassWeights = None
) -> Task:
    """One class a row of tokens, or with one label a number. By default it has GLUE's metrics."""
    if num_labels == 1:
        require(class_weights is None, "class_weights", "needs two or more labels.")
        return _SequenceRegression(metrics=_OF_A_NUMBER if metrics is None else metrics)
    usual = ("accuracy", "matthews_correlation", *(["f1"] if num_labels == 2 else []))
    return _SequenceClassification(metrics=usual if metrics is None else metrics, class_weights=class_weights)
