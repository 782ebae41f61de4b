"""What a family says of one of its models."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

__all__ = ["ModelMatch", "Unsupported", "refuse_unknown", "require_head", "require_options"]

# Configs hold all manner of notes. A key with one of these words in it speaks of what the model computes.
_OF_THE_FUNCTION = re.compile(
    r"(?<![a-z])(act|activation|alibi|attention|attn|bias|bidirectional|causal|clamp|clip|conv|dilation|dim|downsample"
    r"|embed|embeddings?|experts?|ffn|gated?|heads?|layernorm|layers?|logits?|mask|mlp|moe|multiplier|norm|parallel|pool"
    r"|positions?|positional|qk|qkv|residual|rope|rotary|router|scalar|scale|scaling|softcap|softcapping|stride|window)"
    r"(?![a-z])"
)
# Of those, the ones that choose only how it is computed, or that belong to a head or a tool that is not used.
_INERT = re.compile(
    r"^_|^(output|pooler|summary|sbert|unsloth)_|flash|fused|(implementation|token|token_id)$|^reorder_and_upcast_attn$"
)


class ModelMatch(NamedTuple):
    """A built-in model with its arguments.

    Attributes:
        fresh: Its layers that the weights do not fill.
        unused: The modules in the weights that it has no place for.
    """

    model: str
    arguments: dict[str, Any]
    fresh: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


class Unsupported(Exception):
    """What the model is or has, as it follows its name in a sentence; and the config's key that says so."""

    def __init__(self, problem: str, key: str | None = None) -> None:
        super().__init__(problem)
        self.key = key


def require_options(config: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Each of these is implemented with one value only."""
    for option, value in options.items():
        given = config.get(option, value)
        if given != value and (given is not None or value is True):  # null reads as false
            raise Unsupported(f"has {option}: {config[option]!s:.80}", option)


def require_head(config: Mapping[str, Any], outputs: int) -> None:
    """A head that is kept must be read as its number of outputs suggests."""
    require_options(config, {"problem_type": "regression" if outputs == 1 else "single_label_classification"})


def refuse_unknown(config: Mapping[str, Any], known: Collection[str]) -> None:
    """Any other key that is switched on and may change the model's function, as in a later transformers or a fork."""
    for key, value in config.items():
        if value and key not in known and _OF_THE_FUNCTION.search(key.lower()) and not _INERT.search(key):
            raise Unsupported(f"has {key}: {value!s:.80}", key)
