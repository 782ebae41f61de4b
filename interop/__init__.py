"""The bridge to PyTorch, both ways. Installed as `jcomposer.interop`; the only part that imports torch."""

from .files import Export, export
from .importing import from_pretrained, from_torch
from .mapping import Rules
from .modules import apply_rewrites, to_torch_module
from .state_dict import to_numpy, to_torch
from .torch_models import from_torch_module
from .verification import MismatchError

__all__ = [
    "Export",
    "MismatchError",
    "Rules",
    "apply_rewrites",
    "export",
    "from_pretrained",
    "from_torch",
    "from_torch_module",
    "to_numpy",
    "to_torch",
    "to_torch_module",
]
