"""PyTorch's and Composer's file formats, in NumPy alone. Nothing that a file names is imported or run."""

from jcomposer.utils.pickles import Opaque

from .hub import fetch, is_hub_name
from .packed import is_composer_name, write_compressed
from .safetensors import write_safetensors
from .sources import read, recognizes
from .tensor import Tensor

__all__ = [
    "Opaque",
    "Tensor",
    "fetch",
    "is_composer_name",
    "is_hub_name",
    "read",
    "recognizes",
    "write_compressed",
    "write_safetensors",
]
