"""PyTorch's weights into a Flax model, or into the first state of a run."""

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jcomposer.checkpoint.selection import Selection
from jcomposer.core.model.abstract_model import AbstractModel
from jcomposer.core.model.job import Job
from jcomposer.core.model.layout import Layout
from jcomposer.core.model.modes import set_mode
from jcomposer.core.model.modules import tensor_plan_of
from jcomposer.core.model.variables import Variables, split
from jcomposer.core.step.state import TrainState
from jcomposer.core.step.step import Step
from jcomposer.core.timeline.clock import Clock
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.layers.description import describe_layers
from jcomposer.storage import Location
from jcomposer.utils.errors import JComposerError, warn

from . import formats
from .export_source import export_source_of, input_of
from .hazards import check_hazards, is_own_model
from .links import Link
from .mapping import Layers, Rules, link_model
from .matching import Match, read_variables, weights_in
from .state_dict import StateDict, import_torch
from .verification import Trial

__all__ = ["Weights", "from_torch", "read_content"]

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
    match = _match(weights, layers, own, Rules(**rules))
    _check(match, layers)
    selection = Selection([ignore] if isinstance(ignore, str) else ignore, strict, (), _ADVICE, "this model")
    chosen, is_module = match.choose(weights, selection, source), hasattr(state_dict, "named_modules")
    if sample is not None and not is_module:
        raise JComposerError("sample needs a PyTorch module to run on. Pass that in place of its state dict.")
    is_compared = verify and sample is not None
    if not is_compared:
        check_hazards(layers, _shapes(own), Rules(**rules), spared=_spared(layers, chosen))
    fitted = layout and layout.fitted(own, tensor_plan_of(model))

    def put(name: str, x: Any) -> Any:
        return _put(fitted, name, np.asarray(x, like[name].dtype)) if fitted else jnp.array(x, like[name].dtype)

    read = read_variables(weights, chosen, put)
    arrays = Variables(*({n: read[n] if n in read else put(n, x) for n, x in group.items()} for group in own))
    loaded = skeleton.merge(arrays, jax.random.key(0))
    nnx.update(loaded, nnx.state(model, nnx.RngState))
    set_mode(loaded, train=False)
    if is_compared:
        module = copy.deepcopy(state_dict).to("cpu", import_torch().float32).eval()
        Trial(StateDict(export_source_of(loaded), Rules(**rules), "float32"), sample).check(module)
    elif verify and (is_module or is_own_model(layers)):
        warn(
            "The weights fit, but it is not verified that the outputs do: padding, epsilons or activations may differ. "
            "Pass the PyTorch module with an input as sample=, or verify=False."
        )
    return loaded


def read_content(source: str | os.PathLike[str] | Location) -> Any:
    return formats.read(formats.fetch(source) if isinstance(source, str) and formats.is_hub_name(source) else source)


@dataclass(frozen=True, eq=False)
class Weights:
    """A state dict for a run to start from.

    Attributes:
        fresh: The layers that start afresh, such as a head for other classes.
        unused: The modules that were left out of `weights`, since the model has no place for them.
    """

    source: str
    weights: Mapping[str, Any]
    fresh: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()

    @property
    def remark(self) -> str:
        lists = {"New": self.fresh, "Not used": self.unused}
        return " ".join(f"{kind}: {', '.join(names)}." for kind, names in lists.items() if names)

    def clock(self, timeline: Timeline) -> Clock | None:
        return None

    def first_state(self, step: Step, seed: int, selection: Selection, optimizer: Any = None) -> TrainState:
        return step.init(seed, **self.read(step.abstract_model, selection))

    def read(self, model: AbstractModel, selection: Selection) -> dict[str, Variables]:
        """Its arrays on the devices, as the argument of `init` that takes them."""
        job, chosen = self.choose(selection, model)
        layout, like = model.layout, job.variables.params | job.variables.buffers

        def put(name: str, x: np.ndarray) -> Any:
            waits = job is not model.job and x.dtype == jnp.bfloat16  # a rewrite may keep it in 16 bits
            return _put(layout, name, x if waits else np.asarray(x, like[name].dtype))

        read = read_variables(self.weights, chosen, put)
        given = Variables(*({name: read[name] for name in group if name in read} for group in job.variables))
        return {"weights" if job is model.job else "stock": given}

    def choose(self, selection: Selection, model: AbstractModel) -> tuple[Job, dict[str, Link]]:
        """Weights of the stock architecture go in before its rewrites, and those of a rewritten one after."""
        layers = {job: job.inspect(describe_layers) for job in dict.fromkeys([model.job, model.stock])}
        matches = {job: _match(self.weights, layers[job], job.variables, Rules()) for job in layers}
        job = min(matches, key=lambda job: matches[job].misses)
        _check(matches[job], layers[job])
        selection = dataclasses.replace(selection, ignored=[*selection.ignored, *self.fresh])
        chosen, inputs = (
            matches[job].choose(self.weights, selection, self.source),
            input_of(job.batch, job.task.input_key),
        )
        advice: Any = {
            "spared": _spared(layers[job], chosen),
            "way": "Load it with jcomposer.interop.from_torch, and pass",
        }
        check_hazards(layers[job], _shapes(job.variables), Rules(), inputs.shape if inputs else (), **advice)
        return job, chosen


def _put(layout: Layout, name: str, x: np.ndarray) -> Any:
    return layout.distribute({name: x}, layout.shardings({name: x}))[name]


def _shapes(variables: Variables) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in (variables.params | variables.buffers).items()}


def _match(weights: Mapping[str, Any], layers: Layers, variables: Variables, rules: Rules) -> Match:
    return Match.of(weights, link_model(layers, _shapes(variables), rules, fold=False))


def _spared(layers: Layers, chosen: Mapping[str, Link]) -> set[str]:
    return layers.keys() - {link.layer for link in chosen.values()}


def _check(match: Match, layers: Layers) -> None:
    for name, key in match.keys.items():
        if (
            key.endswith(".original")
            and name in match.links
            and layers[match.links[name].layer]["type"] != "StandardizedConv"
        ):
            raise JComposerError(
                f"{key} is not the kernel that PyTorch uses. If it is standardized, add weight_standardization."
            )
