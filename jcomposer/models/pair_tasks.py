"""The tasks on pairs of sequences: a text and its match, or a better and a worse response."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from ..core.arguments import Positive
from ..core.model.modes import set_mode
from ..core.model.reference import REFERENCE, reference_of
from ..core.model.variables import Frozen
from ..core.task import losses, metrics
from ..core.task.batch import Batch, count_rows, split_microbatches
from ..core.task.calling import call_model
from ..core.task.task import Criterion, Losses, Task, weighted_sums
from ..utils.errors import require
from .language import has_own_head
from .tasks import default_metrics
from .token_tasks import LanguageModeling

__all__ = ["DPO", "Contrastive"]


class _OnPairs(Task):
    """Its criterion and its metrics take the `scores` of a batch, where another task's take the model's outputs."""

    reads_tokens = True

    def scores(self, model: Any, batch: Batch, key: jax.Array) -> jax.Array:
        raise NotImplementedError

    def losses(self, model: Any, batch: Batch, key: jax.Array) -> Losses:
        return self._score(self.scores(model, batch, key), self.targets(batch))

    def examine(self, model: Any, batch: Batch, key: jax.Array, metrics: Mapping[str, Any]) -> Any:
        scores, targets = self.scores(model, batch, key), self.targets(batch)
        sums = weighted_sums(self._score(scores, targets), self.loss_weights(batch))
        return sums, {name: metric.observe(scores, targets) for name, metric in metrics.items()}


def _columns(batch: Batch, **names: str) -> dict[str, jax.Array]:
    for name in names.values():
        require(isinstance(batch, Mapping) and name in batch, "task", f"needs the entry {name!r} in each batch.")
    return {usual: batch[name] for usual, name in names.items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class Contrastive(_OnPairs):
    """Embeddings. Each text is to be nearer to its positive than to those of the other rows of the whole batch.

    A batch holds `input_ids`, `attention_mask`, `positive_ids` and `positive_mask`. The outputs have a norm of 1.

    Attributes:
        temperature: What the cosines are divided by.
        pooling: How the tokens' vectors become one. By default as a pretrained model says, and else their mean.
    """

    temperature: Positive = 0.05
    pooling: Literal["mean", "cls", "last"] | None = None
    criterion: Criterion | None = losses.cross_entropy
    metrics: Mapping[str, Any] = default_metrics(accuracy=metrics.Accuracy())
    microbatches: int = field(default=1, init=False, repr=False)

    def over_microbatches(self, count: int) -> Task:
        task = dataclasses.replace(self)
        object.__setattr__(task, "microbatches", count)
        return task

    def outputs(self, model: Any, batch: Batch) -> jax.Array:
        require(not has_own_head(model), "task", "is contrastive, and this model gives logits. Use a pretrained one.")
        outputs = super().outputs(model, batch)
        x, mask = getattr(outputs, "last_hidden_state", outputs).astype(jnp.float32), batch["attention_mask"] != 0
        if x.ndim == 3:
            order = jnp.cumsum(mask, 1)
            taken = mask & {"cls": order == 1, "last": order == order[:, -1:]}.get(self.pooling or "", True)
            x = jnp.where(taken[..., None], x, 0).sum(1)
        return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))

    def targets(self, batch: Batch) -> jax.Array:
        return jnp.arange(count_rows(batch))

    def scores(self, model: Any, batch: Batch, key: jax.Array) -> jax.Array:
        texts = self._embedded(model, _columns(batch, input_ids="input_ids", attention_mask="attention_mask"))
        positives = self._embedded(model, _columns(batch, input_ids="positive_ids", attention_mask="positive_mask"))
        return jnp.inner(texts, positives, precision="highest") / self.temperature

    def _embedded(self, model: Any, rows: Batch) -> jax.Array:
        """A microbatch at a time, which the backward pass computes again (Gao et al. 2021, arXiv:2101.06983)."""
        if self.microbatches == 1:
            return self.outputs(model, rows)
        graphdef, weights, state = nnx.split(model, (nnx.Param, Frozen), ...)  # type: ignore[misc]

        @jax.checkpoint
        def embed(state: nnx.State, rows: Batch) -> tuple[nnx.State, jax.Array]:
            x = self.outputs(own := nnx.merge(graphdef, weights, state, copy=True), rows)
            return nnx.state(own, nnx.Not((nnx.Param, Frozen))), x

        embedded = None
        for stack, places in split_microbatches((rows, self.targets(rows)), self.microbatches):
            state, x = jax.lax.scan(embed, state, stack)
            embedded = (jnp.zeros((count_rows(rows), x.shape[-1])) if embedded is None else embedded).at[places].set(x)
        nnx.update(model, state)
        return jnp.asarray(embedded)


@dataclass(frozen=True, eq=False, kw_only=True)
class DPO(_OnPairs):
    """Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290), against the run's first weights.

    A batch holds `input_ids`, `attention_mask` and `labels` for the chosen response, and `rejected_ids`,
    `rejected_mask` and `rejected_labels`. Dropout is off, since its noise would drown the difference between the two.

    Attributes:
        beta: How strongly the model is held to where it started.
    """

    beta: Positive = 0.1
    criterion: Criterion | None = losses.cross_entropy
    metrics: Mapping[str, Any] = default_metrics(accuracy=metrics.Accuracy())

    needs_reference = True

    def outputs(self, model: Any, batch: Batch) -> Any:
        return (
            self.predict(model, batch) if self.predict else call_model(model, self.inputs(batch), self.columns(batch))
        )

    def targets(self, batch: Batch) -> jax.Array:
        return jnp.ones(count_rows(batch), jnp.int32)

    def scores(self, model: Any, batch: Batch, key: jax.Array) -> jax.Array:
        """The rewards of the rejected response and of the chosen one."""
        sides = (
            _columns(batch, input_ids="rejected_ids", attention_mask="rejected_mask", labels="rejected_labels"),
            _columns(batch, input_ids="input_ids", attention_mask="attention_mask", labels="labels"),
        )

        length = max(side["input_ids"].shape[1] for side in sides)

        def interleaved(name: str) -> jax.Array:
            """So that one call serves both, and each pair stays on its device."""
            fill = losses.IGNORE_INDEX if name == "labels" else 0
            padded = [jnp.pad(x[name], ((0, 0), (0, length - x[name].shape[1])), constant_values=fill) for x in sides]
            return jnp.stack(padded, 1).reshape(-1, length)

        def surprisals(model: Any) -> jax.Array:
            both = {name: interleaved(name) for name in sides[0]}
            of_tokens: Any = LanguageModeling(predict=self.predict).losses(model, both, key)
            return of_tokens.sum(1).reshape(-1, 2)

        set_mode(model := nnx.clone(model), train=False)
        # Methods trace the loss before the model has its reference.
        first = surprisals(reference_of(model)) if hasattr(model, REFERENCE) else 0.0
        return self.beta * (first - surprisals(model))

    def check(self, examples: Batch, outputs: Any, rows: Any) -> None:
        LanguageModeling().check(examples, outputs, rows)
        rejected = _columns(examples, input_ids="rejected_ids", labels="rejected_labels")
        LanguageModeling().check(rejected, outputs, rows)
