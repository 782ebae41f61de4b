"""Channels last, which Flax already is."""

from dataclasses import dataclass

from flax import nnx

from ..core.arguments import checked
from ..core.step.method import Method

__all__ = ["ChannelsLast", "apply_channels_last"]


@checked
def apply_channels_last(model: nnx.Module) -> nnx.Module:
    """`model` itself: Flax's images are NHWC already, and XLA picks the layouts in memory."""
    return model


@dataclass(frozen=True)
class ChannelsLast(Method):
    """Changes nothing: Flax is channels-last already."""

    notice = "channels_last changes nothing: Flax is channels-last already."
