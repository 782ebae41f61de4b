"""From gradients to the next state, in which frozen parameters stay put."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ...utils.errors import require
from ..model.variables import Arrays
from .state import TrainState

__all__ = [
    "apply_gradients",
    "averaged_params",
    "first_update",
    "is_schedule_free",
    "never_updated",
    "taking_any_extras",
]

Differentiate = Callable[[Arrays], tuple[jax.Array, Arrays]]  # the loss and its gradient

_UNFIT = {
    optax.LookaheadState: "optax.lookahead needs two sets of weights, and a run has one. Try the method ema.",
    optax.contrib.DifferentiallyPrivateAggregateState: "needs a gradient for each example, and gets one a batch.",
}


def apply_gradients(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    loss: jax.Array,
    grads: Arrays,
    differentiate: Differentiate,
) -> TrainState:
    """Updates the parameters that have a gradient.

    The others keep their old values and moments, so that neither decay nor momentum moves them.
    That choice is made while tracing, and XLA drops the work that it leaves unused.
    """
    frozen = state.params.keys() - grads.keys()
    found = loss, grads
    updates, opt_state = _update_with_extras(optimizer, state.opt_state, state.params, state.step, found, differentiate)
    params = optax.apply_updates(state.params, updates)

    def choose(path: jax.tree_util.KeyPath[Any], old: jax.Array, new: jax.Array) -> jax.Array:
        is_frozen = any(getattr(entry, "key", None) in frozen for entry in path)
        return old if is_frozen else jnp.asarray(new, old.dtype)

    params, opt_state = jax.tree.map_with_path(choose, (state.params, state.opt_state), (params, opt_state))
    return state.replace(params=params, opt_state=opt_state)


def taking_any_extras(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """As `optax.with_extra_args_support`, but also for one that takes some extra arguments and refuses others."""
    taken = inspect.signature(optimizer.update).parameters
    if any(each.kind == each.VAR_KEYWORD for each in taken.values()):
        return optax.with_extra_args_support(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> Any:
        return optimizer.update(updates, state, params, **{name: x for name, x in extras.items() if name in taken})

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _update_with_extras(
    optimizer: optax.GradientTransformation,
    opt_state: optax.OptState,
    params: Arrays,
    step: jax.Array,
    loss_and_grads: tuple[jax.Array, Arrays],
    differentiate: Differentiate,
) -> tuple[Any, optax.OptState]:
    """`optimizer.update`, with all that Optax's optimizers ask for by name, such as the loss at other parameters."""
    for kind, problem in _UNFIT.items():
        require(not _states(opt_state, kind), "optimizer", problem)

    @jax.custom_jvp
    def loss(params: Arrays) -> jax.Array:
        return differentiate(params)[0]

    @loss.defjvp
    def _(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[jax.Array, jax.Array]:
        value, grads = differentiate(*primals)  # a microbatch at a time, as in the step itself
        return value, optax.tree.vdot(_padded(grads, *primals), *tangents)

    grads = _padded(loss_and_grads[1], params)
    return taking_any_extras(optimizer).update(
        grads,
        opt_state,
        params,
        step=step,
        value=loss_and_grads[0],
        grad=grads,
        obj_fn=loss,
        grad_fn=lambda params, index: jax.grad(loss)(params),
        value_fn=lambda params, step=None, obj_fn=None, grad_fn=None: loss(params),  # line searches refuse the unnamed
    )


def first_update(optimizer: optax.GradientTransformation, grads: Arrays, params: Arrays) -> tuple[Any, optax.OptState]:
    """With no model behind the loss, to trace what the optimizer alone computes."""
    found = jnp.float32(0), grads
    return _update_with_extras(optimizer, optimizer.init(params), params, jnp.int32(0), found, lambda _: found)


def never_updated(optimizer: optax.GradientTransformation, params: Arrays) -> set[str]:
    """The parameters whose update does not depend on any gradient, as under `optax.set_to_zero`."""

    jaxpr = jax.make_jaxpr(lambda grads, params: first_update(optimizer, grads, params)[0])(params, params).jaxpr
    reached = set(map(id, jaxpr.invars[: len(params)]))
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return {name for name, update in zip(sorted(params), jaxpr.outvars, strict=True) if id(update) not in reached}


def _padded(grads: Arrays, params: Arrays) -> Arrays:
    return {name: grads[name] if name in grads else jnp.zeros_like(param) for name, param in params.items()}


def is_schedule_free(state: TrainState) -> bool:
    return bool(_states(state.opt_state, optax.contrib.ScheduleFreeState))


def averaged_params(state: TrainState) -> Arrays:
    """The parameters to evaluate. A schedule-free optimizer trains at others."""
    averaging = _states(state.opt_state, optax.contrib.ScheduleFreeState)
    return _schedule_free_params(averaging[0], state.params) if averaging else state.params


def _states(opt_state: optax.OptState, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


_schedule_free_params = jax.jit(optax.contrib.schedule_free_eval_params)
