"""The base of the twins that only say how to call their layers. `building` gives them those."""

from torch import nn

__all__ = ["CONTAINERS", "Container"]

CONTAINERS: dict[type, type["Container"]] = {}


class Container(nn.Module):
    """The twin `of` a Flax class. `extras` are the sizes, activations and optional layers that it also needs."""

    def __init_subclass__(cls, of: type, extras: tuple[str, ...] = ()) -> None:
        CONTAINERS[of], cls.extras = cls, extras
