"""Ends a process whose devices wait for ever, as in a collective that a peer has not joined.

Its heartbeats would go on, and it would never reach the exchange at which its peers notice.
"""

import os
import sys
import threading
import time
from typing import NoReturn

from ..core.step.flight import InFlight

__all__ = ["leave", "watchdog"]

_LOOKS = 10  # within one timeout


class _Watchdog:
    timeout: float | None = None

    def watch(self, timeout: float) -> None:
        earlier, self.timeout = self.timeout, timeout
        if earlier is None:
            threading.Thread(target=self._look, name="jcomposer-watchdog", daemon=True).start()

    def compiler_options(self) -> dict[str, str]:
        """XLA's own limit covers only a program's launch, during which there is no result to watch."""
        return {"xla_gpu_execution_terminate_timeout": f"{self.timeout:g}s"} if self.timeout else {}

    def _look(self) -> None:
        awaited, since = None, 0.0
        while timeout := self.timeout:
            if (oldest := InFlight.oldest_running()) is None or oldest is not awaited:
                awaited, since = oldest, time.monotonic()
            elif time.monotonic() - since > timeout:
                print(
                    f"Error: The devices have not finished a step in {timeout:g} seconds (dist_timeout), so another "
                    "process or the network is stuck. Run the same command again to resume. "
                    "If a step needs that long, raise dist_timeout.",
                    file=sys.stderr,
                )
                leave()
            time.sleep(min(timeout / _LOOKS, 5))


watchdog = _Watchdog()


def leave() -> NoReturn:
    """At exit JAX would wait for the lost peer."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
