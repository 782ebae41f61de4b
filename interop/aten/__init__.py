"""Any PyTorch module as a Flax one: `torch.export` gives its graph of ATen operators, and each has a rule in JAX."""

from .model import TorchModel

__all__ = ["TorchModel"]
