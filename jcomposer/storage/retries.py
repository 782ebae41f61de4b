"""Tries again when a fault may pass, and words the failure when it does not."""

import random
from collections.abc import Callable
from time import sleep
from typing import TypeVar

from ..utils.errors import JComposerError, printable
from .credentials import redact, redact_environment
from .faults import diagnose

__all__ = ["DELAYS", "StorageError", "retrying"]

DELAYS: tuple[float, ...] = (1, 2, 4)  # seconds before each further attempt

T = TypeVar("T")


class StorageError(JComposerError):
    """A disk or a store failed, for another reason than a missing file."""


def retrying(action: Callable[[], T], what: str) -> T:
    """The result of `action`, which must be safe to repeat.

    Args:
        what: Completes "Could not ...", such as `write s3://bucket/file`.

    Raises:
        StorageError: For every failure but `FileNotFoundError`, `FileExistsError` and this package's own errors,
            which are answers rather than faults.
    """
    delays = list(DELAYS)
    attempts = 0
    while True:
        attempts += 1
        try:
            return action()
        except (FileNotFoundError, FileExistsError, JComposerError):
            raise
        except Exception as error:
            fault = diagnose(error)
        if not (fault.transient and delays):
            break
        sleep(delays.pop(0) * random.SystemRandom().uniform(1, 1.25))  # so that processes do not return in step
    # Raised out here, with no context, since a client's own error may quote a signed URL.
    tried = f" in {attempts} attempts" if attempts > 1 else ""
    cause = " ".join(redact(redact_environment(fault.cause)).split())
    cause = cause.rstrip(".") if len(cause) <= 200 else f"{cause[:130]} ... {cause[-60:].rstrip('.')}"
    raise StorageError(printable(f"Could not {redact(what)}{tried}: {cause}. {fault.fix}"))
