"""Criteria: losses of outputs against targets, one value an example or token, in float32."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ...utils.errors import JComposerError

__all__ = [
    "IGNORE_INDEX",
    "binary_cross_entropy",
    "cross_entropy",
    "cross_entropy_and_dice",
    "dense_targets",
    "is_counted",
    "one_vs_rest_cross_entropy",
    "soft_dice",
    "squared_error",
]

IGNORE_INDEX = -100
_DICE_SMOOTHING = 1e-5  # so that a class that is neither present nor predicted costs nothing


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Against class indices, or distributions shaped like the logits. Classes lie on the last axis.

    `IGNORE_INDEX` gives 0. Any other index out of range gives NaN, where JAX would pick some class.
    """
    logits = jnp.asarray(logits, jnp.float32)
    if _is_dense(logits, targets):
        return optax.losses.safe_softmax_cross_entropy(logits, jnp.asarray(targets, jnp.float32))
    targets, classes = jnp.asarray(targets, jnp.int32), logits.shape[-1]
    losses = jnp.where(_in_range(targets, classes), _surprisal(logits, targets.clip(0, classes - 1)), jnp.nan)
    return jnp.where(targets == IGNORE_INDEX, 0.0, losses)


@jax.custom_jvp
def _surprisal(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)


@_surprisal.defjvp
def _surprisal_jvp(primals: tuple[jax.Array, jax.Array], tangents: Any) -> tuple[jax.Array, jax.Array]:
    """One pass over the logits, where the derived gradient scatters into zeros of their size."""
    logits, labels = primals
    slope = jnp.exp(logits - jax.nn.logsumexp(logits, -1, keepdims=True)) - jax.nn.one_hot(labels, logits.shape[-1])
    return _surprisal(logits, labels), jnp.sum(slope * tangents[0], -1)


def binary_cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    logits, targets = _alike(logits, targets)
    return optax.losses.sigmoid_binary_cross_entropy(logits, targets)


def one_vs_rest_cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Binary cross-entropy against the targets that `cross_entropy` takes, summed over the classes.

    The sum keeps its gradient the size of `cross_entropy`'s, so that the same learning rates serve.
    """
    dense = dense_targets(logits, targets)
    return jnp.where(is_counted(dense), binary_cross_entropy(logits, dense).sum(-1), 0.0)


def soft_dice(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """One less the mean Dice of the softmax's classes but the first. A scalar: it sums over all rows at once."""
    true = dense_targets(logits, targets)
    predicted = jax.nn.softmax(jnp.asarray(logits, jnp.float32)) * is_counted(true)[..., None]
    pixels = tuple(range(true.ndim - 1))
    overlap, sizes = jnp.sum(predicted * true, pixels), jnp.sum(predicted + true, pixels)
    return 1 - jnp.mean(((2 * overlap + _DICE_SMOOTHING) / (sizes + _DICE_SMOOTHING))[1:])


def cross_entropy_and_dice(logits: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
    return {"cross_entropy": cross_entropy(logits, targets), "soft_dice": soft_dice(logits, targets)}


def squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    outputs, targets = _alike(outputs, targets)
    return jnp.square(outputs - targets)


def dense_targets(logits: jax.Array | jax.ShapeDtypeStruct, targets: jax.Array) -> jax.Array:
    """Targets as distributions over the logits' classes. An ignored label becomes a row of zeros."""
    if _is_dense(logits, targets):
        return jnp.asarray(targets, jnp.float32)
    targets, classes = jnp.asarray(targets, jnp.int32), logits.shape[-1]
    valid = _in_range(targets, classes) | (targets == IGNORE_INDEX)
    return jnp.where(valid[..., None], jax.nn.one_hot(targets, classes), jnp.nan)


def is_counted(targets: jax.Array) -> jax.Array:
    """Which class indices, or which distributions, take part in the loss."""
    if jnp.issubdtype(targets.dtype, jnp.floating):
        return jnp.any(targets != 0, axis=-1)
    return jnp.asarray(targets, jnp.int32) != IGNORE_INDEX


def _in_range(targets: jax.Array, classes: int) -> jax.Array:
    return (targets >= 0) & (targets < classes)


def _is_dense(logits: jax.Array | jax.ShapeDtypeStruct, targets: jax.Array) -> bool:
    floating = jnp.issubdtype(targets.dtype, jnp.floating)
    if targets.shape == logits.shape:
        return True
    if targets.shape == logits.shape[:-1] and not floating:
        return False
    raise JComposerError(
        f"Targets of shape {targets.shape} and type {targets.dtype} do not fit logits of shape {logits.shape}. "
        f"Give integer classes of shape {logits.shape[:-1]}, or choose another task, such as regression."
    )


def _alike(outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both in float32 and in one shape: (N, 1) against (N,) would broadcast to every pair of rows."""
    if outputs.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*outputs.shape, 1):
        raise JComposerError(f"Outputs of shape {outputs.shape} do not fit targets of shape {targets.shape}.")
    return jnp.asarray(outputs, jnp.float32).reshape(targets.shape), jnp.asarray(targets, jnp.float32)
