"""The pure function that a training step compiles: every hook of every method, in order."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ...utils.errors import ConfigError, JComposerError
from ..model.abstract_model import AbstractModel
from ..model.blocks import Blocks
from ..model.fp8 import measured_layers, recent_amax, with_observed
from ..model.gradients import noting_gradients
from ..model.job import Job
from ..model.layout import Layout
from ..model.variables import Arrays, Variables, penalties_of, split
from ..random import named_key
from ..task.batch import Batch, count_rows, split_microbatches
from ..task.task import weighted_sums
from .health import Diagnosis, diagnose, guard, judge
from .method import Context, Gradient, Method
from .microbatches import Forward, accumulate
from .probe import Probe, Reading, Seen, take_reading
from .state import TrainState
from .update import apply_gradients

__all__ = ["Findings", "Phase", "Program"]

Phase = tuple[Hashable, ...]  # one value a method
Hooks = Sequence[tuple[Method, Context]]
T = TypeVar("T")


class Findings(NamedTuple):
    """What a step tells the trainer beside its metrics."""

    diagnosis: Diagnosis
    readings: list[Reading]  # one a probe


@dataclass(frozen=True, eq=False)
class Program:
    """Everything about a step that is fixed for the whole run."""

    model: AbstractModel
    optimizer: optax.GradientTransformation
    methods: tuple[Method, ...]
    probes: tuple[Probe, ...] = ()

    @property
    def job(self) -> Job:
        return self.model.job

    @property
    def layout(self) -> Layout:
        return self.model.layout

    @functools.cached_property
    def _fp8(self) -> list[str]:
        return measured_layers(self.job)

    def train(self, state: TrainState, batch: Batch, phase: Phase) -> tuple[TrainState, Arrays, Findings]:
        """One update, and its metrics."""
        key = jax.random.fold_in(named_key(jax.random.key(state.seed), "train"), state.step)
        logged: Arrays = {}
        whole = state.variables  # only the model sees frozen weights, so nothing copies or averages them
        state = state.replace(buffers=self.job.skeleton.changing(whole).buffers)

        def context(method: Method, own_phase: Any) -> Context:
            own_key = named_key(key, f"methods/{method.name}")
            return Context(self.job, state.step, own_key, own_phase, state.methods.get(method.name), logged)

        hooks = [(method, context(method, own)) for method, own in zip(self.methods, phase, strict=True)]

        batch = self.layout.split_rows(batch)
        if self.model.prepare:
            with jax.named_scope("prepare"):
                batch = self.model.prepare(batch, named_key(key, "data"))
        for method, own in hooks:
            with jax.named_scope(method.name):
                selected = method.select(own, batch, lambda rows: self._row_losses(whole, rows, key))
            batch = _returned(selected, method, "select")
        batch = self.layout.split_rows(_through(hooks, "batch", batch))

        trainable = _through(hooks, "trainable", frozenset(state.params))
        reached: set[str] = set()
        gradient = _through(hooks, "gradient", self._gradient(hooks, state, whole, batch, key, reached))

        def differentiate(params: Arrays) -> tuple[Forward, Arrays]:
            """As in PyTorch, a parameter that the loss does not reach has no gradient, so nothing decays it."""
            forward, grads = gradient({name: p for name, p in params.items() if name in trainable})
            grads = self.model.blocks.unstacked(grads)
            return forward, {name: grad for name, grad in grads.items() if name in reached or not reached}

        def objective(params: Arrays) -> tuple[jax.Array, Arrays]:
            forward, grads = differentiate(params)
            return forward.metrics["loss/train/total"], grads

        forward, grads = differentiate(state.params)
        loss = forward.metrics["loss/train/total"]
        with jax.named_scope("optimizer"), self.layout.in_effect():
            updated = apply_gradients(self.optimizer, state, loss, grads, objective)
        updated = updated.replace(buffers=forward.buffers)
        if state.amax_history and forward.amax:
            updated = updated.replace(amax_history=with_observed(state.amax_history, forward.amax))
        rates = _applied_rates(updated.opt_state)
        if state.loss_scale is not None:
            rates["loss_scale"] = state.loss_scale.scale
        seen = Seen(
            self.job,
            batch,
            grads,
            before=state,
            # Anew, so that the real update works in place.
            after=lambda: apply_gradients(self.optimizer, state, loss, grads, objective),
            forward=lambda: self._first_forward(whole, batch, key, state.step),
        )
        readings = [take_reading(probe, seen) for probe in self.probes]

        verdict, judged = judge(state, loss, grads), {}
        for method, own in hooks:
            if method.overrides("judge"):
                verdict, judged[method.name] = method.judge(own, verdict, grads)
        after = guard(state, updated, verdict)
        after = _through(hooks, "update", after.replace(methods=after.methods | judged))
        findings = Findings(diagnose(verdict, forward.metrics, grads), readings)
        return after.replace(buffers=whole.buffers | after.buffers), forward.metrics | rates | logged, findings

    def _first_forward(
        self, variables: Variables, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[nnx.Module, Batch, jax.Array]:
        """With no block scanned or recomputed, so that a probe can see inside each."""
        key, rows = jax.random.fold_in(key, 0), jax.tree.map(lambda x: x[:: self.job.microbatches], batch)
        model = dataclasses.replace(self.model, blocks=Blocks()).instantiate(variables, key, step, train=True)
        return model, self.layout.split_inputs(rows), named_key(key, "loss")

    def _gradient(
        self, hooks: Hooks, state: TrainState, whole: Variables, batch: Batch, key: jax.Array, reached: set[str]
    ) -> Gradient:
        """The gradient of the batch's weighted mean loss, however it is split. It notes the parameters `reached`."""
        task, rows = self.job.task, count_rows(batch)
        unsplit = task.over_microbatches(self.job.microbatches) is not None
        weight = task.loss_weights(batch).sum()
        weight = jnp.where(weight == 0, 1.0, weight)  # every label may be ignored
        scale = 1.0 if state.loss_scale is None else state.loss_scale.scale

        def objective(params: Arrays, amax: Arrays, buffers: Arrays, microbatch: Batch, index: jax.Array) -> Any:
            own_key = jax.random.fold_in(key, index)
            logged: Arrays = {}
            own_hooks = [(m, _for_microbatch(context, index, logged)) for m, context in hooks]
            params = noting_gradients(params, reached)
            variables, frozen = whole.replaced(Variables(params, buffers)), state.params.keys() - params.keys()
            model = self.model.instantiate(variables, own_key, state.step, train=True, frozen=frozen, amax=amax)
            sums = self._loss_sums(own_hooks, model, microbatch, named_key(own_key, "loss"))
            metrics = {f"loss/train/{name}": total / weight for name, total in sums.items()}
            metrics |= {name: value * count_rows(microbatch) / rows for name, value in logged.items()}
            written = split(model)[1].buffers
            buffers = {name: jnp.asarray(written[name], old.dtype) for name, old in buffers.items()}
            return scale * metrics["loss/train/total"], Forward(metrics, buffers)

        def gradient(params: Arrays) -> tuple[Forward, Arrays]:
            resharded, count = self.model.blocks.resharding(objective), 1 if unsplit else self.job.microbatches
            amax = recent_amax({path: state.amax_history[path] for path in self._fp8} if state.amax_history else {})
            forward, grads = accumulate(resharded, params, amax, state.buffers, batch, count, self.layout)
            if state.loss_scale is not None:
                grads = {name: (grad / scale).astype(grad.dtype) for name, grad in grads.items()}
            return forward, grads

        return gradient

    def _loss_sums(self, hooks: Hooks, model: nnx.Module, batch: Batch, key: jax.Array) -> Arrays:
        task = self.job.task
        if task.criterion is not None:
            task = dataclasses.replace(task, criterion=_through(hooks, "criterion", task.criterion))
        task = task.over_microbatches(self.job.microbatches) or task
        weights = task.loss_weights(batch)
        # A task may take its gradient early, which the scale of an fp16 loss would not reach.
        if self.job.precision == "fp16" or any(method.overrides("loss") for method, _ in hooks):
            sums = weighted_sums(_through(hooks, "loss", task.losses)(model, batch, key), weights)
        else:
            sums = task.loss_sums(model, batch, key)
        penalties = {name: value * weights.sum() for name, value in penalties_of(model).items()}
        return penalties | sums | {"total": sum(penalties.values(), sums["total"])}

    def _row_losses(self, variables: Variables, batch: Batch, key: jax.Array) -> jax.Array:
        """In eval mode, and a microbatch at a time."""
        task = self.job.task

        def score(rows: Batch) -> jax.Array:
            rows = self.layout.split_inputs(rows)
            losses = task.losses(self.model.instantiate(variables, key, train=False), rows, named_key(key, "loss"))
            if not all(jnp.ndim(part) for part in jax.tree.leaves(losses)):
                raise JComposerError("A method selects rows by their loss. Return one loss per example, not a scalar.")
            weights = task.loss_weights(rows)
            totals = jax.vmap(lambda losses, weights: weighted_sums(losses, weights)["total"])(losses, weights)
            counts = weights.reshape(len(weights), -1).sum(-1)
            return totals / jnp.where(counts == 0, 1.0, counts)

        if self.job.microbatches == 1:
            return score(batch)
        scores = jnp.zeros(count_rows(batch))
        for stack, rows in split_microbatches((batch, jnp.arange(len(scores))), self.job.microbatches):
            scores = scores.at[rows].set(jax.lax.map(score, stack))
        return scores


def _through(hooks: Hooks, hook: str, value: T) -> T:
    for method, context in hooks:
        if method.overrides(hook):
            with jax.named_scope(method.name):
                value = _returned(getattr(method, hook)(context, value), method, hook)
            value = jax.named_scope(method.name)(value) if callable(value) else value
    return value


def _returned(value: T | None, method: Method, hook: str) -> T:
    if value is None:
        raise ConfigError(f"its {hook} returned nothing. Hooks are pure: return the result.", ("methods", method.name))
    return value


def _for_microbatch(context: Context, index: jax.Array, logged: Arrays) -> Context:
    return dataclasses.replace(context, key=jax.random.fold_in(context.key, index), logged=logged)


def _applied_rates(opt_state: optax.OptState) -> Arrays:
    """The rate that the update used, from where `make_optimizer` and `inject_hyperparams` keep it."""

    def first(name: str) -> jax.Array | None:
        values = (value for _, value in optax.tree_utils.tree_get_all_with_path(opt_state, name))
        return next((value for value in values if isinstance(value, jax.Array)), None)

    rate, multiplier = first("learning_rate"), first("lr_multiplier")
    if rate is None:
        return {} if multiplier is None else {"lr_multiplier": multiplier}
    return {"lr": rate if multiplier is None else rate * multiplier}
