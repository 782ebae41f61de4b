"""A step's model FLOPs: the products of one forward and one backward pass, however the step arranges them."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from ..core.model.modes import pass_mode, set_mode
from ..core.model.modules import extend
from ..core.model.variables import Arrays, Variables, penalties_of
from ..core.step.method import Context
from ..core.step.program import Program
from ..core.step.state import TrainState
from ..core.step.step import Step
from ..core.task.batch import Batch, count_rows
from ..core.task.task import weighted_sums
from ..layers.attention import Attention
from ..layers.experts import MixtureOfExperts
from ..layers.feed_forward import SwiGLU
from ..utils.errors import JComposerError

__all__ = ["Uncountable", "model_flops"]

_OPAQUE = {"custom_lin": "a custom_vjp", "pallas_call": "a Pallas kernel", "ragged_dot_general": "a ragged product"}


class Uncountable(JComposerError):
    """The loss holds something whose cost its shapes do not tell."""


def model_flops(step: Step, batch: Batch, done: int = 0) -> float:
    """For such a batch after `done` updates, on all devices together. Only shapes are used."""
    program, given = step.program, []

    def differentiate(state: TrainState, batch: Batch) -> Any:
        batch, trained = _after_methods(program, state, batch, step.phase_at(done))

        def loss(params: Arrays) -> jax.Array:
            model = program.job.skeleton.merge(state.variables.replaced(Variables(params, {})), jax.random.key(0))
            if hasattr(model, "flops_per_batch"):
                given.append(_as_number(model.flops_per_batch(batch)))
                return jnp.float32(0)
            return _plain_loss(program, model, batch)

        # Forward mode has one product for each of the backward pass, of the same size, and recomputes nothing.
        return jax.jvp(loss, (trained,), (trained,))

    jaxpr = jax.make_jaxpr(differentiate)(step.abstract_state, batch).jaxpr
    return given[0] if given else _count(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _after_methods(program: Program, state: TrainState, batch: Batch, phase: Any) -> tuple[Batch, Arrays]:
    """The batch that the model gets, and the parameters that train."""
    key, names = jax.random.key(0), frozenset(state.params)
    hooks = [
        (method, Context(program.job, state.step, key, own, state.methods.get(method.name), {}))
        for method, own in zip(program.methods, phase, strict=True)
    ]
    batch = program.model.prepare(batch, key) if program.model.prepare else batch
    for method, context in hooks:
        batch = method.select(context, batch, lambda rows: jnp.zeros(count_rows(rows)))
    for method, context in hooks:
        batch, names = method.batch(context, batch), method.trainable(context, names)
    # Only the new shapes matter. What a method computes is no part of the model.
    return jax.tree.map(jnp.zeros_like, batch), {name: state.params[name] for name in names}


def _plain_loss(program: Program, model: nnx.Module, batch: Batch) -> jax.Array:
    task: Any = program.job.task
    task = dataclasses.replace(task, chunks=1) if hasattr(task, "chunks") else task
    set_mode(model, train=True)
    pass_mode(model, train=True)
    for _, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, MixtureOfExperts):
            extend(layer, _WithoutPadding)
        elif isinstance(layer, Attention):
            layer.causal = False  # by convention all scores count, whichever of them a kernel skips
    sums = weighted_sums(task.losses(model, batch, jax.random.key(0)), task.loss_weights(batch))
    return sum(penalties_of(model).values(), sums["total"])


class _WithoutPadding(MixtureOfExperts):
    """Every expert costs the same, so the first stands in for those that the tokens chose."""

    def _mix(self, x: jax.Array, chosen: jax.Array, shares: jax.Array, kernels: Arrays) -> jax.Array:
        first = SwiGLU(**{name: functools.partial(_times, kernel[0]) for name, kernel in kernels.items()})
        return jnp.sum(first(jnp.repeat(x[..., None, :], self.top_k, -2)) * shares[..., None], -2)


def _times(kernel: jax.Array, x: jax.Array) -> jax.Array:
    return x @ kernel


def _as_number(flops: Any) -> float:
    if isinstance(flops, jax.core.Tracer) or not 0 < float(flops) < math.inf:
        raise JComposerError("flops_per_batch(batch) must return a positive Python number, from the shapes alone.")
    return float(flops)


def _count(jaxpr: Any) -> int:
    return sum(map(_cost, jaxpr.eqns))


def _cost(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        return 2 * equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        window = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * equation.outvars[0].aval.size * window // math.prod(params["lhs_dilation"])  # without the holes
    if name in _OPAQUE:
        raise Uncountable(f"the loss holds {_OPAQUE[name]}")
    inner = [_count(jaxpr) for jaxpr in jaxprs_in_params(params)]
    if name == "while" and any(inner):
        raise Uncountable("the loss holds a loop of unknown length")
    if name == "shard_map":
        return sum(inner) * math.prod(params["mesh"].shape[axis] for axis in params["manual_axes"])
    return max(inner) if name == "cond" else sum(inner) * (params["length"] if name == "scan" else 1)
