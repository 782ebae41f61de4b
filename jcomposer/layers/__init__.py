"""What models and methods share. Use these in your own model where a method must find a layer."""

from ..core.model.blocks import Stack
from ..core.model.layout import Sharded
from ..core.model.variables import Frozen, Penalty, penalties_of
from .attention import Attention
from .dropout import Dropout
from .experts import MixtureOfExperts
from .feed_forward import FeedForward, SwiGLU
from .language_model import LanguageModel
from .norms import BatchNorm
from .pools import MaxPool, adaptive_average_pool
from .positions import Rotary, Sequences, mark_positions, rotate
from .residual import Residual
from .surgery import call_order, replace_layers

__all__ = [
    "Attention",
    "BatchNorm",
    "Dropout",
    "FeedForward",
    "Frozen",
    "LanguageModel",
    "MaxPool",
    "MixtureOfExperts",
    "Penalty",
    "Residual",
    "Rotary",
    "Sequences",
    "Sharded",
    "Stack",
    "SwiGLU",
    "adaptive_average_pool",
    "call_order",
    "mark_positions",
    "penalties_of",
    "replace_layers",
    "rotate",
]
