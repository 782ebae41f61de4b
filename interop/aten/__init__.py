"""Any PyTorch module as a Flax one: `torch.export` gives its graph of ATen operators, and each has a rule in JAX."""

from .losses import ComposerModel, task_of_loss
from .model import TorchModel

__all__ = ["ComposerModel", "TorchModel", "task_of_loss"]
