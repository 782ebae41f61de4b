"""A whole model's state dict as links to its Flax variables, from its layers' description and shapes alone."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jcomposer.core.model.variables import Variables
from jcomposer.core.paths import matches
from jcomposer.utils.components import as_list
from jcomposer.utils.errors import JComposerError, suggest

from .layer_rules import RULES, Layer, packed_attention, packed_experts, with_adapter
from .links import Link, Shape

__all__ = ["Layers", "Rules", "link_model", "shapes_of", "torch_path"]

Layers = Mapping[str, Mapping[str, Any]]

_ATTENTION = ("MultiHeadAttention", "MultiHeadDotProductAttention", "SelfAttention")
_UNUSED_IN_EVALUATION = ("GyroDropoutLayer", "Reference")
# The children that PyTorch or Composer calls otherwise.
_CHILDREN = {"SqueezeExcite2d": {"reduce": "pool_and_mlp.2", "expand": "pool_and_mlp.4"}, "Sequential": {"layers": ""}}
_LINEAR_PARTS = {"Factorized": "module1", "BlurConv": "conv"}  # what scales the output of a layer that was rewritten


@dataclass(frozen=True)
class Rules:
    """Where a PyTorch module differs from the Flax model by more than the types of layers tell.

    Attributes:
        rename: Regular expressions and their replacements, applied in turn to each PyTorch name.
        flatten: For each linear layer that reads flattened feature maps, their shape or their number of channels.
            Flax flattens with the channels last, and PyTorch with them first.
        unflatten: Likewise, for each linear layer whose outputs are reshaped into feature maps.
        keep: Globs over variables that no layer's rule covers, to copy as they are.
        packed_attention: Whether attention becomes a `torch.nn.MultiheadAttention`, or else four linear layers.
    """

    rename: Mapping[str, str] = field(default_factory=dict)
    flatten: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    unflatten: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    keep: Sequence[str] = ()
    packed_attention: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "keep", as_list(self.keep))

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.rename.items():
            try:
                name = re.sub(pattern, replacement, name)
            except re.error as error:
                raise JComposerError(f"rename: cannot replace {pattern!r} by {replacement!r}: {error}.") from None
        return name


def link_model(layers: Layers, shapes: Mapping[str, Shape], rules: Rules, *, fold: bool = True) -> dict[str, Link]:
    """By PyTorch name. Tied weights have the same link. Without `fold`, each is left as training has it."""
    layers, variables = _with_aliases(layers, shapes)
    _check(rules, layers, variables)
    owned: dict[str, dict[str, tuple[str, Shape]]] = {path: {} for path in layers}
    for name, stored in variables.items():
        path = name
        while (path := path.rpartition(".")[0]) not in layers:
            pass
        owned[path][name.removeprefix(_prefix(path))] = (stored, shapes[stored])
    entries = {
        path: _entries(
            Layer(path, layers[path], owned[path], _channels(rules.flatten, path), _channels(rules.unflatten, path)),
            rules,
            fold,
        )
        for path in layers
    }

    for path, layer in layers.items():
        if fold and layer.get("branch_scale", 1) != 1:
            _fold_branch_scale(path, layers, entries)
        if rules.packed_attention and layer["type"] in _ATTENTION and f"{_prefix(path)}query" in layers:
            children = {side: entries.pop(_prefix(path) + side) for side in ("query", "key", "value", "out")}
            parts = {f"{side}.{name}": link for side, own in children.items() for name, link in own.items()}
            entries[path] |= packed_attention(parts, path)
        if layer["type"] == "Experts":
            stacks = {
                name: entries.pop(_prefix(path) + name)["weight"] for name in ("gate_proj", "up_proj", "down_proj")
            }
            entries[path] |= packed_experts(stacks, path.rpartition(".")[0])

    links: dict[str, Link] = {}
    shared: dict[Any, Link] = {}
    for path, own in entries.items():
        for name, link in own.items():
            link = link if fold else dataclasses.replace(link, standardized=False)
            link = shared.setdefault((link.moves, link.standardized, link.scale), link) if link.moves else link
            links[_prefix(torch_path(path, layers)) + name] = link
    for path, layer in layers.items():
        prefix = _prefix(torch_path(path, layers))
        links |= {prefix + alias: links[prefix + name] for alias, name in layer.get("tied_weights", {}).items()}
    return _renamed(links, rules)


def shapes_of(variables: Variables) -> dict[str, Shape]:
    return {name: x.shape for group in variables for name, x in group.items()}


def torch_path(path: str, layers: Layers) -> str:
    """The name of a layer's PyTorch module, before any renaming."""
    if not path:
        return ""
    parent, _, name = path.rpartition(".")
    children = _CHILDREN.get(layers[parent]["type"], {}) if parent in layers else {}
    return ".".join(filter(None, [torch_path(parent, layers), children.get(name, name)]))


def _prefix(path: str) -> str:
    return f"{path}." if path else ""


def _with_aliases(layers: Layers, names: Iterable[str]) -> tuple[Layers, dict[str, str]]:
    """Layers and variables under every path that leads to them. Each variable comes with its stored name."""
    layers, variables = dict(layers), {name: name for name in names}
    for alias, first in layers[""].get("aliases", {}).items():
        for found in (layers, variables):
            inside = [name for name in found if f"{name}.".startswith(f"{first}.")]
            found.update({alias + name.removeprefix(first): found[name] for name in inside})
    return layers, variables


def _check(rules: Rules, layers: Layers, variables: Mapping[str, str]) -> None:
    linears = [path for path, layer in layers.items() if layer["type"] in ("Linear", "Dense")]
    for path in {*rules.flatten, *rules.unflatten} - set(linears):
        raise JComposerError(f"flatten: '{path}' is not a linear layer. {suggest(path, linears)}")
    for glob in (glob for glob in rules.keep if not any(matches(name, [glob]) for name in variables)):
        raise JComposerError(f"keep: '{glob}' matches no variable. {suggest(glob, list(variables)[:200])}")


def _channels(shapes: Mapping[str, int | Sequence[int]], path: str) -> int:
    shape = shapes.get(path, 1)
    return shape[-1] if isinstance(shape, Sequence) else shape


def _entries(layer: Layer, rules: Rules, fold: bool) -> dict[str, Link]:
    name, kind = layer.path or "model", layer.settings["type"]
    if reason := layer.settings.get("unconvertible"):
        raise JComposerError(f"The layer '{name}' has no counterpart in a PyTorch state dict: {reason}.")
    entries = RULES[kind](layer) if kind in RULES else {}
    covered = {move.variable for link in entries.values() for move in link.moves}
    if "lora_scale" in layer.settings:
        entries = with_adapter(layer, entries, merged=fold)
        covered |= {layer.variables[own][0] for own in ("lora_A", "lora_B")}
    left = [own for own, (stored, _) in layer.variables.items() if stored not in covered]
    entries |= {own: layer.link(own) for own in left if matches(_prefix(layer.path) + own, rules.keep)}
    if (left := [own for own in left if own not in entries]) and kind not in _UNUSED_IN_EVALUATION:
        advice = f"If PyTorch stores it in the same layout, pass keep=['{_prefix(layer.path)}{left[0]}'] (--keep)."
        advice = "Pass the Linen module as model=, and an input as sample=." if kind == "Scope" else advice
        problem = f"No rule converts {', '.join(left)} of the layer '{name}' ({layer.settings['class']}) to PyTorch."
        raise JComposerError(f"{problem} {advice}")
    return entries


def _fold_branch_scale(path: str, layers: Layers, entries: dict[str, dict[str, Link]]) -> None:
    """Stochastic depth scales a branch in evaluation. The branch's last layer can do that."""
    block = path.rpartition(".")[0]
    last = _prefix(block) + layers[block].get("last_layer", "?")
    while (kind := layers.get(last, {}).get("type")) in _LINEAR_PARTS:
        last = f"{last}.{_LINEAR_PARTS[kind]}"
    if "weight" not in entries.get(last, {}):
        raise JComposerError(
            f"Stochastic depth scales the branch of '{block or 'model'}', and export folds that factor into the "
            "branch's last layer. Set the block's last_layer to its path. It must be a linear layer, a convolution "
            "or a norm with a scale."
        )
    for name, link in entries[last].items():
        if name in ("weight", "bias"):
            entries[last][name] = dataclasses.replace(link, scale=link.scale * layers[path]["branch_scale"])


def _renamed(links: dict[str, Link], rules: Rules) -> dict[str, Link]:
    for pattern, replacement in rules.rename.items():
        step = Rules({pattern: replacement})
        renamed = {step.renamed(name): link for name, link in links.items()}
        if len(renamed) < len(links):
            raise JComposerError(f"rename: {pattern!r} gives two weights the same name.")
        if list(renamed) == list(links):
            raise JComposerError(f"rename: {pattern!r} changes no name. The first are {', '.join(list(links)[:4])}.")
        links = renamed
    return links
