"""Flax models with PyTorch's weights, or with those of a model on the hub."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jcomposer.checkpoint.selection import Selection
from jcomposer.core.model.layout import Layout
from jcomposer.core.model.modes import set_mode
from jcomposer.core.model.modules import tensor_plan_of
from jcomposer.core.model.variables import Variables, split
from jcomposer.core.paths import matches
from jcomposer.core.random import traced_rngs
from jcomposer.data.conventions import with_heritage
from jcomposer.layers.description import describe_layers
from jcomposer.storage import Location
from jcomposer.utils.errors import JComposerError, warn

from . import formats
from .export_source import export_source_of
from .hazards import is_own_model
from .mapping import Rules, shapes_of
from .matching import Match, weights_in
from .pretrained import Pretrained
from .state_dict import StateDict, import_torch
from .torch_models import around
from .verification import Trial
from .weights import put_sharded

__all__ = ["from_pretrained", "from_torch", "read_content"]

_ADVICE = "To load it in part, name layers in ignore=, or pass strict=False. Use rename= where only the names differ."


def from_torch(
    model: nnx.Module,
    state_dict: Any,
    *,
    strict: bool = True,
    ignore: Sequence[str] = (),
    layout: Layout | None = None,
    sample: Any = None,
    verify: bool = True,
    **rules: Any,
) -> Any:
    """A copy of `model` in eval mode, with PyTorch's weights.

    Args:
        state_dict: A state dict or a module; a file, a folder or a URL; or a name on the hub.
        strict: Whether a weight that only one side has is an error, or else a warning.
        ignore: Globs over PyTorch's names of weights that stay as they are, such as a new head's.
        layout: From `jcomposer.parallel.make_layout`. Each weight then goes straight to its shards.
        sample: An input in Flax's layout, or a tuple of them, on which a module's outputs are compared with the copy's.
        verify: Whether to compare them, or else to warn where the weights alone do not decide the outputs.
        **rules: The fields of `Rules`, as they would be for the way to PyTorch.
    """
    if not isinstance(model, nnx.Module):
        raise JComposerError(f"Expected an nnx model as the first argument, not a {type(model).__name__}.")
    is_named = isinstance(state_dict, str | os.PathLike | Location)
    source = str(state_dict) if is_named else "The state dict"
    weights = weights_in(read_content(state_dict) if is_named else state_dict, source)
    skeleton, own = split(model)
    like, layers = own.params | own.buffers, describe_layers(model)
    match = Match.of(weights, layers, shapes_of(own), Rules(**rules))
    selection = Selection([ignore] if isinstance(ignore, str) else ignore, strict, (), _ADVICE, "this model")
    chosen, is_module = match.choose(selection, source), hasattr(state_dict, "named_modules")
    if sample is not None and not is_module:
        raise JComposerError("sample needs a PyTorch module to run on. Pass the module, and not its state dict.")
    is_compared = verify and sample is not None
    if not is_compared:
        match.check_hazards(chosen)
    fitted = layout and layout.fitted(own, tensor_plan_of(model))

    def put(name: str, x: Any) -> Any:
        dtype = like[name].dtype
        return put_sharded(fitted, name, np.asarray(x, dtype)) if fitted else jnp.array(x, dtype)

    read = match.read(chosen, put)
    arrays = Variables(*({n: read[n] if n in read else put(n, x) for n, x in group.items()} for group in own))
    loaded = skeleton.merge(arrays, jax.random.key(0))
    nnx.update(loaded, nnx.state(model, nnx.RngState))
    set_mode(loaded, train=False)
    if is_compared:
        module = copy.deepcopy(state_dict).to("cpu", import_torch().float32).eval()
        Trial(StateDict(export_source_of(loaded), match.rules, "float32"), sample).check(module)
    elif verify and (is_module or is_own_model(layers)):
        warn(
            "The weights fit, but it is not verified that the outputs do: padding, epsilons or activations may differ. "
            "Pass the PyTorch module with an input as sample=, or verify=False."
        )
    return loaded


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    num_classes: int | None = None,
    *,
    dropout: float | None = None,
    config: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    layout: Layout | None = None,
    seed: int = 0,
) -> Any:
    """A model in eval mode.

    Args:
        num_classes: With another number than its own, it gets a new head, drawn from `seed`.
        dropout: A language model's rate, in place of its own.
        config: Keys to change in a transformers config, or further arguments of `timm.create_model`.
        trust_remote_code: Whether the code in the model's repository may run.
        layout: From `jcomposer.parallel.make_layout`. Each weight then goes straight to its shards.
    """
    pretrained = Pretrained(name_or_folder, num_classes, dropout, config, trust_remote_code)
    model, fresh = _as_module(pretrained, layout, seed) if pretrained.is_module else _built_in(pretrained, layout, seed)
    told = {key: x for key, x in pretrained.told.items() if key != "classes" or not fresh}
    return with_heritage(model, told, pretrained.address if pretrained.is_language_model else None)


def _as_module(pretrained: Pretrained, layout: Layout | None, seed: int) -> tuple[Any, tuple[str, ...]]:
    loaded = pretrained.load(seed)
    skeleton, own = split(around(loaded.module, pretrained.component))
    fitted = layout and layout.fitted(own, {})
    placed = fitted.distribute(own, fitted.shardings(own)) if fitted else jax.tree.map(jnp.array, own)
    set_mode(model := skeleton.merge(placed, jax.random.key(seed)), train=False)
    return model, loaded.fresh


def _built_in(pretrained: Pretrained, layout: Layout | None, seed: int) -> tuple[Any, tuple[str, ...]]:
    weights = pretrained.weights()

    def is_drawn(path: tuple[Any, ...], held: Any) -> bool:
        return isinstance(held, nnx.RngState) or matches(".".join(map(str, path)), weights.fresh)

    @jax.jit  # so that one trace serves for the shapes and for the values
    def make() -> Any:
        return nnx.split(pretrained.component.given(rngs=traced_rngs(seed)).build(), is_drawn, ...)

    graph, _, shapes = jax.eval_shape(make)
    drawn = jax.jit(lambda: make()[1])()  # XLA drops the drawing of all the rest
    model = from_torch(nnx.merge(graph, drawn, shapes), weights.weights, ignore=weights.fresh, layout=layout)
    return model, weights.fresh


def read_content(source: str | os.PathLike[str] | Location) -> Any:
    return formats.read(formats.fetch(source) if isinstance(source, str) and formats.is_hub_name(source) else source)
