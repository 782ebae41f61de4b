"""The interface of loggers."""

from collections.abc import Mapping

from ..callbacks import Callback

__all__ = ["Logger"]


class Logger(Callback):
    """A callback that is also handed every logged value."""

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None: ...
