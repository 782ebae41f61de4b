"""A model from the hub."""

from flax import nnx

__all__ = ["pretrained"]


def pretrained(name: str, num_classes: int | None = None, dropout: float | None = None) -> nnx.Module:
    """A model from the Hugging Face hub, or a folder in its layout. Another number of classes gets a new head."""
    from ..interop import from_pretrained  # which builds on this package

    return from_pretrained(name, num_classes, dropout=dropout)
