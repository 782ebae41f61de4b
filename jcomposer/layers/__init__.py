"""What models and methods share. Use these in your own model where a method must find a layer."""

from .attention import Attention
from .dropout import Dropout
from .norms import BatchNorm
from .pools import MaxPool, adaptive_average_pool
from .surgery import call_order, replace_layers

__all__ = ["Attention", "BatchNorm", "Dropout", "MaxPool", "adaptive_average_pool", "call_order", "replace_layers"]
