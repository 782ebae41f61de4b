"""Evaluation. A short last batch runs at its own size, so no padding row can reach a metric."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ...utils.errors import JComposerError, warn
from ..model.abstract_model import AbstractModel
from ..model.variables import Variables
from ..random import named_key
from ..task.batch import Batch, count_rows
from ..task.losses import IGNORE_INDEX, is_counted
from ..task.metrics import Mean, Metric, classes_of
from ..task.task import weighted_sums, widened
from .flight import InFlight

__all__ = ["Evaluation"]

Observations = dict[str, tuple[Any, ...]]


_CHOICES = "choices"


class _Choices(Metric):
    """Each row's label, predicted class, confidence in that, and loss. A label that does not count is negative."""

    def observe(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array]:
        labels, predicted = classes_of(targets, outputs).astype(jnp.int32), outputs.argmax(-1)
        logits = jnp.take_along_axis(outputs, jnp.stack([labels.clip(0), predicted], axis=1), axis=1)
        of_label, of_predicted = (logits - jax.nn.logsumexp(outputs, axis=1, keepdims=True)).T
        labels = jnp.where(is_counted(targets), labels, IGNORE_INDEX)
        # One array, since each costs a copy to the host. float32 holds the number of any class exactly.
        return (jnp.stack([labels, predicted, jnp.exp(of_predicted), -of_label], axis=1, dtype=jnp.float32),)


class Evaluation:
    """The loss and `metrics` of a model, under keys such as `metrics/<label>/accuracy`.

    Attributes:
        classifies: Set it before the first trace if each row has one class, to observe its `_Choices` too.
    """

    def __init__(self, abstract: AbstractModel, label: str, metrics: Mapping[str, Metric | Callable[..., Any]]) -> None:
        self._model, self._label, self.classifies = abstract, label, False
        self._metrics = {f"metrics/{label}/{name}": metric for name, metric in metrics.items()}
        layout = abstract.layout
        # Every process accumulates the metrics, so each needs all that was observed.
        outputs: Any = {"out_shardings": layout.replicated} if layout.mesh.is_multi_process else {}
        options = outputs | {"compiler_options": dict(layout.compiler_options)}
        self._observe = jax.jit(abstract.accelerated(self._observations), **options)
        self._predict = jax.jit(abstract.accelerated(self._outputs), **options)
        self._preview = jax.jit(self._first_rows, static_argnums=4, **options)

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The program for such a batch, from shapes alone. A broken metric fails here, and not after the training."""
        layout = self._model.layout
        scalar = jax.ShapeDtypeStruct((), jnp.uint32, sharding=layout.replicated)
        return self._observe.trace(layout.abstract(self._model.job.variables), scalar, scalar, layout.as_put(batch))

    def keys(self, batch: Batch) -> tuple[str, ...]:
        """Of the results for such a batch."""
        return tuple(key for key in self.trace(batch).out_info if key != _CHOICES)

    def __call__(
        self, variables: Variables, seed: jax.Array, batches: Iterable[Batch], review: Callable[..., None] | None = None
    ) -> dict[str, float]:
        """`review` is called with what `_Choices` observes of each batch."""
        return self.results(self._map(self._observe, variables, seed, batches), review)

    def results(self, batches: Iterable[Observations], review: Callable[..., None] | None = None) -> dict[str, float]:
        """From what was observed of each batch, on the host."""
        states: dict[str, Any] = {}
        for observations in batches:
            if (choices := observations.pop(_CHOICES, None)) and review:
                review(*choices)
            for key, observed in observations.items():
                metric = self._accumulator(key)
                states[key] = metric.update(states[key] if key in states else metric.init(), *observed)
        with jax.transfer_guard("allow"):  # a user's metric may compute with JAX
            results = {key: self._accumulator(key).compute(state) for key, state in states.items()}
        for key in [key for key, value in results.items() if isinstance(value, Mapping)]:
            results |= {f"{key}/{part}": value for part, value in results.pop(key).items()}
        if wrong := next((key for key, value in results.items() if value is None or np.size(value) != 1), None):
            advice = "A metric's compute returns one number, or a dict of them."
            raise JComposerError(f"{wrong} came to {results[wrong]!r:.60}. {advice}")
        if not states[f"loss/{self._label}/total"][1]:
            warn(f"Every label of the evaluator '{self._label}' is ignored, so its results are NaN.")
            return dict.fromkeys(results, np.nan)
        return {key: float(np.asarray(value).item()) for key, value in results.items()}

    def try_out(self, variables: Variables, seed: jax.Array, batch: Batch) -> None:
        """Runs one batch, to see that it fits in memory."""
        list(self._map(self._observe, variables, seed, [batch]))

    def functions(self) -> dict[str, Callable[..., jax.Array]]:
        """The metrics that are plain functions, all taking a key."""
        plain = {name: metric for name, metric in self._metrics.items() if not hasattr(metric, "update")}
        return {name: _with_key(function) for name, function in plain.items()}

    def predict(self, variables: Variables, seed: jax.Array, batches: Iterable[Batch]) -> Iterator[Any]:
        """The model's outputs for each batch, on the host."""
        return self._map(self._predict, variables, seed, batches)

    def preview(self, variables: Variables, seed: jax.Array, batch: Batch, rows: int) -> tuple[Batch, Any]:
        """A batch's first rows as the model gets them, and its outputs, on the host."""
        return next(self._map(lambda *args: self._preview(*args, rows), variables, seed, [batch]))

    def _map(self, function: Any, variables: Variables, seed: jax.Array, batches: Iterable[Batch]) -> Iterator[Any]:
        layout = self._model.layout
        in_flight: InFlight[Any] = InFlight()
        for index, batch in enumerate(batches):
            counter = layout.distribute(np.uint32(index))
            with layout.reading_batches():
                result = function(variables, seed, counter, batch)
            yield from jax.device_get(in_flight.add(result))
        yield from jax.device_get(in_flight.drain())

    def _accumulator(self, key: str) -> Any:
        metric = self._metrics.get(key)
        return metric if hasattr(metric, "update") else Mean()

    def _inputs(
        self, variables: Variables, seed: jax.Array, index: jax.Array, batch: Batch
    ) -> tuple[nnx.Module, Batch, jax.Array]:
        abstract = self._model
        key = jax.random.fold_in(named_key(jax.random.key(seed), "eval"), index)
        batch = abstract.layout.split_rows(batch)
        batch = abstract.prepare(batch, None) if abstract.prepare else batch
        batch = abstract.layout.split_inputs(batch)
        return abstract.instantiate(variables, key, train=False), batch, named_key(key, "loss")

    def _outputs(self, variables: Variables, seed: jax.Array, index: jax.Array, batch: Batch) -> Any:
        model, batch, _ = self._inputs(variables, seed, index, batch)
        return widened(self._model.job.task.outputs(model, batch))

    def _first_rows(self, variables: Variables, seed: jax.Array, index: jax.Array, batch: Batch, rows: int) -> Any:
        model, batch, _ = self._inputs(variables, seed, index, batch)
        batch = jax.tree.map(lambda x: x[:rows], batch)
        return widened((batch, self._model.job.task.outputs(model, batch)))

    def _observations(self, variables: Variables, seed: jax.Array, index: jax.Array, batch: Batch) -> Observations:
        return self.observe(*self._inputs(variables, seed, index, batch))

    def observe(self, model: Any, batch: Batch, key: jax.Array) -> Observations:
        task = self._model.job.task
        accumulated = {name: metric for name, metric in self._metrics.items() if hasattr(metric, "update")}
        accumulated |= {_CHOICES: _Choices()} if self.classifies else {}
        sums, observed = task.examine(model, batch, key, accumulated)
        weight = task.loss_weights(batch).sum()
        observations: Observations = {f"loss/{self._label}/{name}": (total, weight) for name, total in sums.items()}
        observations |= observed
        rows = count_rows(batch)
        for name, function in self.functions().items():
            observations[name] = (weighted_sums({name: function(model, batch, key)}, jnp.ones(rows))[name], rows)
        return observations


def _with_key(function: Any) -> Callable[..., jax.Array]:
    """A loss function serves as a metric too."""
    parameters = inspect.signature(function).parameters.values()
    takes_key = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 3
    return function if takes_key else lambda model, batch, key: function(model, batch)
