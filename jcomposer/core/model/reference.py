"""A model's first weights, kept inside it for a loss that compares it with what it was."""

from typing import Any

import jax
from flax import nnx

from .modes import set_mode
from .variables import Frozen, Variables, split

__all__ = ["REFERENCE", "Reference", "add_reference", "drop_reference", "first_reference", "reference_of"]

REFERENCE = "reference_weights"


class Reference(nnx.Module):
    """A copy of each parameter under its dotted path. What is frozen needs none, so under LoRA it is small."""


def add_reference(model: Any) -> None:
    reference = Reference()
    for name, x in split(model)[1].params.items():
        setattr(reference, name, Frozen(x))
    setattr(model, REFERENCE, reference)


def drop_reference(model: Any) -> None:
    if hasattr(model, REFERENCE):
        delattr(model, REFERENCE)


def first_reference(variables: Variables) -> Variables:
    """The copies that `variables` have a place for, taken from their parameters."""
    copies = {f"{REFERENCE}.{name}": x for name, x in variables.params.items()}
    return Variables({}, {name: x for name, x in copies.items() if name in variables.buffers})


def reference_of(model: nnx.Module) -> nnx.Module:
    """The model as it started, in eval mode and without gradients."""
    first, weights = nnx.clone(model), getattr(model, REFERENCE)
    for path, held in nnx.to_flat_state(nnx.state(first, nnx.Param)):
        x = getattr(weights, ".".join(map(str, path)))[...]
        held.set_value(jax.lax.stop_gradient(x).astype(held.dtype))
    set_mode(first, train=False)
    return first
