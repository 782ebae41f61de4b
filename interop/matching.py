"""Finding a model's weights in a state dict, whatever wrappers it was saved under."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jcomposer.checkpoint.selection import Selection
from jcomposer.utils.errors import JComposerError

from .experts import with_stacked_experts
from .families import FAMILIES, torchvision_name
from .formats import Opaque
from .hazards import check_hazards
from .links import Link, Shape, substituted
from .mapping import Layers, Rules, link_model

__all__ = ["Match", "is_tensor", "weights_in"]

_HOLDERS = ("state", "model", "state_dict", "model_state_dict", "model_state", "module", "net")
_LEADING = re.compile(r"(module|model|base_model|net|network)\.")
# Of torch.compile, FSDP and activation checkpointing; then Composer's ghost batch norm and weight standardization.
_ANYWHERE = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OF_METHODS = ((r"(?<![^.])batchnorm\.(?=\w+$)", ""), (r"parametrizations\.weight\.original$", "weight"))
_OLD_NORMS = ((r"LayerNorm\.gamma$", "LayerNorm.weight"), (r"LayerNorm\.beta$", "LayerNorm.bias"))
_BODIES = {family.embedding.partition(".")[0] for family in FAMILIES.values()}
_NO_WEIGHT = re.compile(r"(^|\.)(num_batches_tracked|attn\.bias|attn\.masked_bias|position_ids|inv_freq|n_averaged)$")


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def weights_in(content: Any, source: object) -> dict[str, Any]:
    """The state dict, which training scripts often save inside a dict of their own."""
    content = content.state_dict() if callable(getattr(content, "state_dict", None)) else content
    while isinstance(content, Mapping):
        if holder := next((key for key in _HOLDERS if isinstance(content.get(key), Mapping)), None):
            content = content[holder]
        elif weights := {name: x for name, x in content.items() if isinstance(name, str) and is_tensor(x)}:
            if unread := next((name for name, x in content.items() if _is_unread_tensor(x)), None):
                raise JComposerError(
                    f"{unread} in {source} is not a plain tensor. Convert it to a dense, unquantized one."
                )
            return with_stacked_experts(weights, _array)
        else:
            break
    held = f"the keys {', '.join(map(str, list(content)[:8]))}" if isinstance(content, Mapping) else "no dict"
    advice = "Save the state dict by itself, or under the key state_dict."
    raise JComposerError(f"{source} holds {held}, and no state dict. {advice}")


@dataclass(frozen=True)
class Match:
    """A state dict beside a model. Nothing is folded, so each weight can go back to its variables.

    Attributes:
        keys: For each of the model's PyTorch names, the key in `weights`, under the spelling that fits best.
    """

    weights: Mapping[str, Any]
    layers: Layers
    shapes: Mapping[str, Shape]
    rules: Rules
    links: Mapping[str, Link]
    keys: Mapping[str, str]

    @classmethod
    def of(cls, weights: Mapping[str, Any], layers: Layers, shapes: Mapping[str, Shape], rules: Rules) -> "Match":
        links = link_model(layers, shapes, rules, fold=False)
        spellings = (dict(zip(names, weights, strict=True)) for names in _spellings(list(weights), links))
        found = (cls(weights, layers, shapes, rules, links, keys) for keys in spellings if len(keys) == len(weights))
        return min(found, key=lambda match: match.misses)

    @property
    def misses(self) -> int:
        return sum(not _NO_WEIGHT.search(name) for name in self.links.keys() ^ self.keys.keys())

    def choose(self, selection: Selection, source: object) -> dict[str, Link]:
        """What to read, by key. Of tied weights, the state dict needs to have only one."""
        for name, key in self.keys.items():
            link = self.links.get(name)
            if key.endswith(".original") and link and self.layers[link.layer]["type"] != "StandardizedConv":
                raise JComposerError(
                    f"{key} is not the kernel that PyTorch uses, since a parametrization changes it first. "
                    "If that standardizes it, add weight_standardization to the methods."
                )
        weights, first = self.weights, dict[Link, str]()
        for name, link in sorted(self.links.items(), key=lambda pair: pair[0] not in self.keys):
            other = first.setdefault(link, name)
            if other != name and name in self.keys and not _equal(weights[self.keys[name]], weights[self.keys[other]]):
                raise JComposerError(f"{name} and {other} differ in {source}, but are one weight in this model.")
        wanted = {name: jax.ShapeDtypeStruct(link.shape, "float32") for link, name in first.items() if link.moves}
        saved = {
            name: f"float32[{','.join(map(str, weights[key].shape))}]"
            for name, key in self.keys.items()
            if name in wanted or not self._is_spare(name, weights[key])
        }
        return {self.keys[name]: self.links[name] for name in selection.choose(saved, wanted, source)}

    def check_hazards(self, chosen: Mapping[str, Link], inputs: Shape = (), way: str = "Pass") -> None:
        spared = self.layers.keys() - {link.layer for link in chosen.values()}
        check_hazards(self.layers, self.shapes, self.rules, inputs, spared=spared, way=way)

    def read(self, chosen: Mapping[str, Link], put: Callable[[str, np.ndarray], Any]) -> dict[str, Any]:
        """The variables, one tensor at a time. `put` casts each, and takes it off the host."""
        parts = (link.to_flax(_array(self.weights[key])) for key, link in chosen.items())
        return {name: put(name, x) for part in parts for name, x in part.items()}

    def _is_spare(self, name: str, tensor: Any) -> bool:
        if (link := self.links.get(name)) is None:
            return bool(_NO_WEIGHT.search(name))
        return not link.is_binding or _equal(tensor, link.constant)


def _is_unread_tensor(value: Any) -> bool:
    return isinstance(value, Opaque) and value.name.startswith("torch._")


def _spellings(keys: list[str], links: Mapping[str, Link]) -> Iterator[list[str]]:
    yield keys
    names = [substituted(_ANYWHERE.sub("", key), _OLD_NORMS) for key in keys]
    while True:
        yield names
        yield [substituted(name, _OF_METHODS) for name in names]
        if any("embedder.embedder." in name for name in names):
            yield list(map(torchvision_name, names))
        for part in {name.partition(".")[0] for name in links} & _BODIES:  # saved without its head
            yield [f"{part}.{name}" for name in names]
        if not any(map(_LEADING.match, names)):
            return
        names = [name[found.end() :] if (found := _LEADING.match(name)) else name for name in names]


def _array(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # NumPy does not know PyTorch's bfloat16
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
        return tensor.numpy()
    return np.asarray(tensor)


def _equal(first: Any, second: Any) -> bool:
    same = first is second or getattr(first, "storage_key", 0) == getattr(second, "storage_key", 1)
    return same or np.array_equal(_array(first), _array(second))
