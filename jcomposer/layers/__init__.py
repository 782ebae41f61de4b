"""What models and methods share. Use these in your own model where a method must find a layer."""

from ..core.blocks import Stack
from ..core.layout import Sharded
from .attention import Attention
from .dropout import Dropout
from .feed_forward import FeedForward
from .norms import BatchNorm
from .pools import MaxPool, adaptive_average_pool
from .positions import mark_positions
from .residual import Residual
from .surgery import call_order, replace_layers

__all__ = [
    "Attention",
    "BatchNorm",
    "Dropout",
    "FeedForward",
    "MaxPool",
    "Residual",
    "Sharded",
    "Stack",
    "adaptive_average_pool",
    "call_order",
    "mark_positions",
    "replace_layers",
]
