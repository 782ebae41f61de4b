"""Settings of the whole process. `train` and the command line make them; an import never does."""

import contextlib
import ctypes
import os
import platform
import secrets
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from ..config import Config
from ..config.resolve import resolve
from ..parallel import World, initialize
from ..parallel.cuda import may_use_gpus, stay_on_the_cpu
from ..storage.disk import cache_folder
from ..storage.urls import is_url

__all__ = [
    "Terminated",
    "catching_signals",
    "keep_freed_memory",
    "release_freed_memory",
    "set_up_process",
    "use_compile_cache",
]

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


class Terminated(SystemExit):
    """The run saved and stopped on SIGTERM. Left uncaught, it ends the process with status 143."""


def set_up_process(config: Config) -> World:
    """Before the rest of the config is resolved, which imports the user's modules and so may start JAX."""
    config = resolve(config, ("device", "tune_allocator", "compile_cache", "dist_timeout"))
    if config.device == "cpu":
        stay_on_the_cpu()
    if config.tune_allocator:
        keep_freed_memory()
    world = initialize(config.dist_timeout)
    if config.compile_cache:
        use_compile_cache(world)
    return world


def keep_freed_memory() -> None:
    """Stops glibc from handing XLA's buffers back to the kernel after each step, only to fault them in again.

    It must come before XLA starts its threads, so it cannot ask JAX which devices there are.
    """
    user_decided = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not user_decided and not may_use_gpus():
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_ARENA_MAX, 1)):
            mallopt(option, value)
        # On a thread of XLA's own, a step often cannot reuse the last one's block, and the heap grows by another.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def release_freed_memory() -> None:
    """Hands back what `keep_freed_memory` has kept, after work that will not come again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def use_compile_cache(world: World | None = None) -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given one already."""
    world = world or initialize()
    given = jax.config.values["jax_compilation_cache_dir"]
    # In JAX 0.12, a cached program's collectives between processes can hang on CPUs.
    folder = given or (None if world.size > 1 and jax.default_backend() == "cpu" else _own_cache())
    if world.size > 1 and not _is_shared(folder, world):
        folder = None  # only the first process writes it, and with a hit would leave the others waiting in the compiler
    if folder != given:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # JAX remembers what it had at its first compile


def _own_cache() -> str | None:
    try:
        folder = cache_folder("xla")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None  # with no home to write to, a run only compiles for longer
    return str(folder)


def _is_shared(folder: str | None, world: World) -> bool:
    """Whether every process finds in its `folder` what the first has written to its own."""
    folders, names = zip(*world.exchange([folder, f".probe-{secrets.token_hex(4)}"]), strict=True)
    if not (folder and all(folders)) or any(map(is_url, folders)):
        return bool(folder) and len(set(folders)) == 1
    probe = Path(folder, names[0])
    if world.rank == 0:
        with contextlib.suppress(OSError):
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
    world.exchange()
    seen = world.exchange(os.access(probe, os.F_OK))
    if world.rank == 0 and seen[0]:
        probe.unlink(missing_ok=True)
    return all(seen)


@contextlib.contextmanager
def catching_signals() -> Iterator[list[signal.Signals]]:
    """Notes the first SIGINT or SIGTERM in the list that it yields.

    A further SIGINT interrupts at once. A further SIGTERM does not, since a scheduler and a launcher may each send one.
    """
    caught: list[signal.Signals] = []
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}

    def note(number: int, frame: object) -> None:
        if caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        caught[:] = caught or [signal.Signals(number)]

    for number in previous:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
