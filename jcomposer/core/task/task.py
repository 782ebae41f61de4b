"""What depends on the job: how to call the model, the loss with its weights, and the metrics."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from ...utils.errors import ConfigError, JComposerError
from ..arguments import refuse_torch
from .batch import TARGET_NAMES, Batch, Key, count_rows, find_input, find_target
from .calling import call_model
from .metrics import Metric

__all__ = ["Blend", "Criterion", "Loss", "Losses", "Task", "Weighted", "weighted_sums", "widened"]

Losses = jax.Array | Mapping[str, jax.Array]
Loss = Callable[[Any, Batch, jax.Array], Losses]
Criterion = Callable[[Any, Any], Losses]


class Blend(NamedTuple):
    """Two targets for one example. Its loss is `1 - share` of the first's and `share` of the second's."""

    own: Any
    partner: Any
    share: jax.Array  # one value a row, or a pixel


class Weighted(NamedTuple):
    """Mixed targets with their weights, which the task could tell only before they were mixed."""

    targets: Any
    weights: jax.Array


@dataclass(frozen=True, eq=False)
class Task:
    """Give either `loss`, or a `criterion`, which label methods such as smoothing can also work with.

    Both return losses with one row an example, or a scalar mean, or a dict of these. Of a dict, `total`
    is minimised if it is there, and otherwise the sum of the parts.

    Attributes:
        loss: `(model, batch, key) -> losses`.
        metrics: By name, each a `Metric`, or a function `(model, batch) -> values` whose mean is reported.
        criterion: `(outputs, targets) -> losses`.
        predict: `(model, batch) -> outputs`. By default the model is called on the batch's input, and on the
            other entries that it takes by name.
        weights: `batch -> weights`, one an example or token. By default every example weighs 1.
        input_key: The batch's input. Found by itself in a pair, or under a usual name such as `x`.
        target_key: Likewise, the batch's target.
    """

    loss: Loss | None = None
    metrics: Mapping[str, Metric | Callable[..., jax.Array]] = field(default_factory=dict)
    _: KW_ONLY
    criterion: Criterion | None = None
    predict: Callable[[Any, Batch], Any] | None = None
    weights: Callable[[Batch], jax.Array] | None = None
    input_key: Key | None = None
    target_key: Key | None = None

    reads_tokens: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False  # whether the outputs' last axis holds logits, of which one is right
    needs_reference: ClassVar[bool] = False  # whether the model must keep its first weights

    def __post_init__(self) -> None:
        if (self.loss is None) == (self.criterion is None):
            raise ConfigError("a Task takes one of loss(model, batch, key) and criterion(outputs, targets).")
        if not isinstance(self.metrics, Mapping):
            raise ConfigError("give a dict from names to metrics.", ("metrics",))
        for name, function in [("loss", self.loss), ("criterion", self.criterion), *self.metrics.items()]:
            refuse_torch(name, function)

    def inputs(self, batch: Batch) -> Any:
        return batch[find_input(batch, self.input_key)]

    def targets(self, batch: Batch) -> Any:
        targets = batch[find_target(batch, self.target_key)]
        return targets.targets if isinstance(targets, Weighted) else targets

    def columns(self, batch: Batch) -> dict[str, Any]:
        """The batch's named entries beside its input and its target."""
        if not isinstance(batch, Mapping):
            return {}
        taken = (find_input(batch, self.input_key), self.target_key, *TARGET_NAMES)
        return {name: value for name, value in batch.items() if name not in taken}

    def outputs(self, model: Any, batch: Batch) -> Any:
        return (
            self.predict(model, batch) if self.predict else call_model(model, self.inputs(batch), self.columns(batch))
        )

    def losses(self, model: Any, batch: Batch, key: jax.Array) -> Losses:
        if self.loss is not None:
            return self.loss(model, batch, key)
        return self._score(self.outputs(model, batch), self.targets(batch))

    def loss_sums(self, model: Any, batch: Batch, key: jax.Array) -> dict[str, jax.Array]:
        """The weighted sum of each part of the loss. Only the `total` is differentiated."""
        return weighted_sums(self.losses(model, batch, key), self.loss_weights(batch))

    def over_microbatches(self, count: int) -> "Task | None":
        """Where rows depend on each other: a task that takes the whole batch, and splits its own work so often."""
        return None

    def examine(
        self, model: Any, batch: Batch, key: jax.Array, metrics: Mapping[str, Any]
    ) -> tuple[dict[str, jax.Array], dict[str, tuple[Any, ...]]]:
        """The loss's sums, and what each metric observes, from one call of the model."""
        outputs = functools.cache(lambda: widened(self.outputs(model, batch)))
        task = replace(self, predict=lambda model, batch: outputs())
        observers = {name: getattr(metric, "observe", Metric().observe) for name, metric in metrics.items()}
        observed = {name: observe(outputs(), self.targets(batch)) for name, observe in observers.items()}
        return task.loss_sums(model, batch, key), observed

    def loss_weights(self, batch: Batch) -> jax.Array:
        """From the batch alone, so that the whole batch's weight is known before it is split."""
        for entry in jax.tree.leaves(batch, is_leaf=lambda entry: isinstance(entry, Weighted)):
            if isinstance(entry, Weighted):
                return entry.weights
        return jnp.asarray(self.weights(batch), jnp.float32) if self.weights else jnp.ones(count_rows(batch))

    def check(self, examples: Batch, outputs: Any, rows: Any) -> None:
        """Refuses host data that JAX would train on without complaint. `rows` number the examples."""

    def _score(self, outputs: Any, targets: Any) -> Losses:
        assert self.criterion is not None
        if not isinstance(targets, Blend):
            return self.criterion(outputs, targets)

        def blend(own: jax.Array, partner: jax.Array) -> jax.Array:
            share = jnp.mean(targets.share, range(own.ndim, targets.share.ndim))
            share = jnp.expand_dims(share, range(share.ndim, own.ndim))
            return (1 - share) * own + share * partner

        return jax.tree.map(blend, self._score(outputs, targets.own), self._score(outputs, targets.partner))


def widened(outputs: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x, outputs)


def weighted_sums(losses: Losses, weights: jax.Array) -> dict[str, jax.Array]:
    """Each part of a loss, and its `total`, summed under `weights`. Sums add up over microbatches."""
    parts = losses if isinstance(losses, Mapping) else {"total": losses}
    sums = {name: _weighted_sum(name, part, weights) for name, part in parts.items()}
    if not sums:
        raise JComposerError("The loss is an empty dict. Return at least one part.")
    return sums if "total" in sums else {"total": sum(sums.values(), jnp.float32(0)), **sums}


def _weighted_sum(name: str, values: Any, weights: jax.Array) -> jax.Array:
    if values is None or isinstance(values, tuple | list | Mapping):
        raise JComposerError(f"'{name}' is a {type(values).__name__}. Return an array, or a dict of arrays.")
    values = jnp.asarray(values, jnp.float32)
    shared = min(values.ndim, weights.ndim)
    if values.shape[:shared] != weights.shape[:shared]:
        raise JComposerError(
            f"'{name}' has shape {values.shape}, but the batch's weights have shape {weights.shape}. "
            "Return one row per example, or a scalar."
        )
    values = values.mean(range(shared, values.ndim))
    weights = weights.sum(range(shared, weights.ndim))
    return jnp.sum(jnp.where(weights != 0, values * weights, 0.0))
