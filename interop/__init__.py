"""The bridge to PyTorch. Installed as `jcomposer.interop`; the only part that imports torch."""

from .files import export
from .state_dict import to_numpy, to_torch

__all__ = ["export", "to_numpy", "to_torch"]
