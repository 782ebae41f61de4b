"""What GPT-2, BERT and Llama are built with, besides `jcomposer.layers`."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from flax import nnx
from flax.core import FrozenDict

from ..utils.errors import require
from .sizes import MOST_LAYERS, MOST_UNITS, MOST_WIDTH, check_size

__all__ = ["Settings", "embedding", "linear", "record_settings"]

Settings = SimpleNamespace

_MOST = dict.fromkeys(("n_layer", "num_hidden_layers"), MOST_LAYERS)
_MOST |= dict.fromkeys(("n_embd", "hidden_size", "head_dim", "in_channels"), MOST_WIDTH)


def record_settings(model: Any, arguments: Mapping[str, Any]) -> Settings:
    """Checks a constructor's `locals()`, and keeps them as `model.settings`, from which export writes a config."""
    settings = {name: x for name, x in arguments.items() if name not in ("self", "rngs", "__class__")}
    for name, value in settings.items():
        if value is not None and name.endswith("dropout"):
            require(0 <= value < 1, name, "must be at least 0 and below 1.")
        elif type(value) is int and not name.endswith(("coef", "theta")):
            check_size(value, name, _MOST.get(name, MOST_UNITS))
    model.settings = nnx.static(FrozenDict(settings))
    return Settings(**settings)


def linear(inputs: int, outputs: int, std: float, rngs: nnx.Rngs, *, bias: bool = True) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=nnx.initializers.normal(std), rngs=rngs)


def embedding(count: int, width: int, std: float, rngs: nnx.Rngs) -> nnx.Embed:
    return nnx.Embed(count, width, embedding_init=nnx.initializers.normal(std), rngs=rngs)
