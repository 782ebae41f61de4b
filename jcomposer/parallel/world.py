"""The processes of a run, and how their hosts agree. No device takes part, so no step waits for it."""

import atexit
import collections
import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
from jax._src import distributed  # the coordination service has no public client

from ..utils.errors import JComposerError, JComposerWarning, PeerError
from .cluster import detect_cluster
from .cuda import may_use_gpus
from .gpus import name_gpus, own_gpus
from .memory import widen_pools
from .watchdog import leave, watchdog

__all__ = ["World", "initialize"]

T = TypeVar("T")

_MOST_SECONDS_WITHOUT_HEARTBEAT = 60
_SECONDS_TO_TELL_PEERS = 5
_SECONDS_FOR_AN_UPLOAD = 6 * 3600  # a dead peer is found by its missing heartbeat
_VISIBLE = "jax_cuda_visible_devices"
_exchanges: collections.Counter[str] = collections.Counter()  # by channel, and so the same in every process


def initialize(timeout: int = 300) -> "World":
    """Joins the other processes that a launcher started, if there are any. It must come before JAX's first array.

    Only the environment is read to find them, so a single process opens no connection.
    """
    widen_pools()
    if not jax.distributed.is_initialized() and (cluster := detect_cluster()):
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the trainer
        try:
            jax.distributed.initialize(
                cluster.coordinator,
                cluster.size,
                cluster.rank,
                cluster.gpus,
                cluster_detection_method="deactivate",
                coordinator_bind_address=cluster.bind_address,
                initialization_timeout=max(timeout, 60),  # processes start further apart than they then run
                heartbeat_timeout_seconds=min(timeout, _MOST_SECONDS_WITHOUT_HEARTBEAT),
                shutdown_timeout_seconds=max(timeout, 300),
            )
        except RuntimeError as error:
            if "must be called before" not in str(error):
                raise JComposerError(f"Cannot join the other processes at {cluster.coordinator}: {error}") from None
            raise JComposerError(
                f"This is one of {cluster.size} processes, but JAX has started without the others. "
                "Call jcomposer.parallel.initialize() first in your script, before any model or JAX array is made."
            ) from None
        if cluster.rank:
            warnings.simplefilter("ignore", JComposerWarning)  # the first process gives the same ones
        _keep_to_own_gpus(World(cluster.rank, cluster.size, timeout))
    if not jax.distributed.is_initialized():
        return World()
    watchdog.watch(timeout)
    return World(jax.process_index(), jax.process_count(), timeout)


def _keep_to_own_gpus(world: "World") -> None:
    """The environment does not tell everything: a scheduler may bind several processes to the same GPUs."""
    visible, dealt = name_gpus() if may_use_gpus() else [], jax.config.values[_VISIBLE].split(",")
    seen = [gpu for position, gpu in enumerate(visible) if dealt == ["all"] or str(position) in dealt]
    if len(own := own_gpus(world.exchange(seen), world.rank)) < len(seen):
        jax.config.update(_VISIBLE, ",".join(str(visible.index(gpu)) for gpu in own))


@dataclass(frozen=True)
class World:
    """Every process must make the same exchanges in the same order. Each thread needs a `channel` of its own."""

    rank: int = 0
    size: int = 1
    timeout: float = 300
    channel: str = "main"

    def exchange(self, value: Any = None) -> list[Any]:
        """Every process's `value`, by rank. Values travel as JSON."""
        if self.size == 1:
            return [value]
        messages = self._exchange(None if value is None else {"value": value}, self.timeout)
        if failed := [rank for rank, message in messages.items() if "failure" in message]:
            raise PeerError(f"Process {failed[0]} failed: {messages[failed[0]]['failure']}")
        return [messages.get(rank, {}).get("value") for rank in range(self.size)]

    def first(self, compute: Callable[[], T]) -> T:
        """What `compute` gives in the first process, which alone calls it."""
        return self.exchange(compute() if self.rank == 0 else None)[0]

    def wait_for_all(self) -> None:
        """For as long as an upload may take. A process that left early would, minutes later, abort the others."""
        replace(self, timeout=max(self.timeout, _SECONDS_FOR_AN_UPLOAD)).exchange()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in here ends the other processes too, at their next exchange, with its message."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not isinstance(error, PeerError):
                message = str(error) if isinstance(error, JComposerError) else f"{type(error).__name__}: {error}"
                patience = _SECONDS_TO_TELL_PEERS if self.channel == "main" else self.timeout
                with contextlib.suppress(PeerError):
                    self._exchange({"failure": message[:1000]}, patience)
            raise

    def _exchange(self, message: Any, timeout: float) -> dict[int, Any]:
        client: Any = distributed.global_state.client
        name, count = f"jcomposer/{self.channel}", _exchanges[self.channel]
        _exchanges[self.channel] += 1
        try:
            if message is not None:
                client.key_value_set(f"{name}/{count}/{self.rank}", json.dumps(message))
            client.wait_at_barrier(name, int(1000 * timeout))
            entries = client.key_value_dir_get(f"{name}/{count}")
            if self.rank == 0 and count:  # all have read the last one, or they would not be at this barrier
                client.key_value_delete(f"{name}/{count - 1}")
        except jax.errors.JaxRuntimeError as error:
            atexit.register(leave)
            is_late = "DEADLINE_EXCEEDED" in str(error)
            cause = f"did not answer in {timeout:g} seconds (dist_timeout)" if is_late else "has ended"
            raise PeerError(f"Another process {cause}. See its log. Run the same command again to resume.") from None
        return {int(key.rpartition("/")[2]): json.loads(text) for key, text in entries}
