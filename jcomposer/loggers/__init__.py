"""Where a run's metrics go, besides its own `metrics.jsonl`. A tracker's client is imported only when it is used."""

from ..utils.components import Registry
from .comet import CometMLLogger
from .console import ConsoleLogger
from .file import FileLogger
from .in_memory import InMemoryLogger
from .logger import Logger, RunInfo
from .mlflow import MLFlowLogger
from .neptune import NeptuneLogger
from .progress_bar import ProgressBarLogger
from .slack import SlackLogger
from .status import StatusLogger
from .tensorboard import TensorboardLogger
from .wandb import WandBLogger

__all__ = [
    "LOGGERS",
    "CometMLLogger",
    "ConsoleLogger",
    "FileLogger",
    "InMemoryLogger",
    "Logger",
    "MLFlowLogger",
    "NeptuneLogger",
    "ProgressBarLogger",
    "RunInfo",
    "SlackLogger",
    "StatusLogger",
    "TensorboardLogger",
    "WandBLogger",
]

LOGGERS = Registry(
    "logger",
    {
        "progress_bar": ProgressBarLogger,
        "console": ConsoleLogger,
        "file": FileLogger,
        "in_memory": InMemoryLogger,
        "status": StatusLogger,
        "tensorboard": TensorboardLogger,
        "wandb": WandBLogger,
        "mlflow": MLFlowLogger,
        "neptune": NeptuneLogger,
        "comet": CometMLLogger,
        "slack": SlackLogger,
    },
    aliases={"tqdm": "progress_bar", "cometml": "comet", "comet_ml": "comet"},
)
