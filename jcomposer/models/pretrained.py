"""Models from the hub, and the architectures of transformers and timm.

`interop` builds on this package, so each function imports it late.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

__all__ = ["pretrained", "timm", "transformers"]


def pretrained(
    name: str,
    num_classes: int | None = None,
    dropout: float | None = None,
    config: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> nnx.Module:
    """A model from the Hugging Face hub, or a folder in its layout. Another number of classes gets a new head."""
    from ..interop import from_pretrained

    return from_pretrained(name, num_classes, dropout=dropout, config=config, trust_remote_code=trust_remote_code)


def timm(name: str, num_classes: int | None = None, arguments: Mapping[str, Any] | None = None) -> Any:
    """One of timm's architectures, with random weights. `arguments` go to `timm.create_model`."""
    from ..interop.hub_modules import build_timm

    return build_timm(name, {**(arguments or {}), "num_classes": num_classes})


def transformers(
    config: Mapping[str, Any],
    head: str = "AutoModel",
    trust_remote_code: str | None = None,
    new_layers: Sequence[str] = (),
) -> Any:
    """One of transformers' architectures, with random weights.

    Args:
        config: As in a `config.json`, with at least its `model_type`.
        head: The class that builds it, such as `AutoModelForCausalLM`.
        trust_remote_code: The repository or folder whose code defines it, and may run.
        new_layers: Those that pretrained weights did not fill, which `lora` trains whole.
    """
    from ..interop.hub_modules import build_transformers

    return build_transformers(config, head, trust_remote_code)
