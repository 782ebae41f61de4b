"""The frozen weights that an adapter's checkpoint leaves out, read from the model that it names."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jcomposer.checkpoint import Checkpoint
from jcomposer.checkpoint.rebuild import refuse_foreign
from jcomposer.models import MODELS
from jcomposer.utils.errors import JComposerError

from .mapping import Rules
from .matching import Match
from .pretrained import Pretrained
from .torch_models import makes_torch

__all__ = ["with_base"]


def with_base(checkpoint: Checkpoint) -> Checkpoint:
    """One that can read all its weights. The base model is fetched only when one of its own is asked for."""
    return dataclasses.replace(checkpoint, base_reader=_base_reader)


def _base_reader(checkpoint: Checkpoint) -> Callable[[str], np.ndarray]:
    """Reads a variable, once the base's hash has been found to be the one that the adapter was trained on."""
    base = checkpoint.manifest.base or {}
    lead, pretrained = f"{checkpoint.source} holds only an adapter for {base['name']}", Pretrained(base["name"])
    try:
        found = pretrained.identity()["hash"]
    except JComposerError as error:
        raise JComposerError(f"{lead}, which cannot be read. {error}") from None
    if found != base["hash"]:
        hashes = f"{found:.19} now, {base['hash']:.19} then"
        raise JComposerError(f"{lead}, whose weights have changed ({hashes}). Restore the original weights.")

    shapes = {name: checkpoint.shape_of(stored).shape for name, stored in checkpoint.manifest.weights.items()}
    refuse_foreign("model", checkpoint.manifest.model, allow_imports=False)
    tensors, architecture = pretrained.tensors, MODELS.parse(checkpoint.manifest.model)
    if makes_torch(architecture):  # its library may rename what it reads
        tensors = pretrained.load(0, architecture).module.state_dict()
    match = Match.of(tensors, checkpoint.manifest.layers, shapes, Rules())
    links = {key: match.links[name] for name, key in match.keys.items() if name in match.links}
    keys = {move.variable: key for key, link in links.items() for move in link.moves}

    def read(name: str) -> np.ndarray:
        return match.read({keys[name]: links[keys[name]]}, lambda _, x: x)[name]

    return read
