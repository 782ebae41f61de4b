"""How much of a device's memory a program needs, and how much there is."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from ..core.errors import ConfigError
from ..core.layout import Layout

__all__ = [
    "bytes_a_device",
    "capacity",
    "compiled_bytes",
    "is_out_of_memory",
    "parse_bytes",
    "traced_bytes",
]

_SIZE = re.compile(r"(\d+\.?\d*) ?(?:([kmgt])(i?)b|b)", re.IGNORECASE)
_USABLE = 0.95  # the rest is for the batches that wait, and for gaps between buffers
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def parse_bytes(size: str | int) -> int:
    if isinstance(size, int) and size >= 2**10:
        return size
    if not (parts := _SIZE.fullmatch(str(size).strip())) or not float(parts[1]):
        raise ConfigError(f"{size!r} is not a size. Write it like 2GiB or 500MB.")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index((parts[2] or " ").lower()))


def capacity(layout: Layout) -> int | None:
    """The bytes that one device can use. Simulated devices share the host's."""
    if layout.device.platform != "cpu":
        limit = (layout.device.memory_stats() or {}).get("bytes_limit")
        return limit and int(_USABLE * limit)
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return int(_USABLE * min(limits) / len(layout.mesh.local_devices)) if limits else None


def bytes_a_device(tree: Any) -> int:
    """Exactly, for arrays or shapes that have a sharding."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compiled_bytes(compiled: jax.stages.Compiled) -> int:
    """The compiler's figure for one device. Its own `peak_memory_in_bytes` leaves out the temporaries on a CPU."""
    sizes: Any = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + outputs + sizes.temp_size_in_bytes


def traced_bytes(traced: jax.stages.Traced) -> int:
    """With no compile: every value of the program at once, unsharded. Far more than it needs, but it ranks programs."""

    def values(jaxpr: Any) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            yield from equation.outvars
            for inner in jaxprs_in_params(equation.params):
                yield from values(inner)

    jaxpr = traced.jaxpr.jaxpr
    avals = (var.aval for var in (*jaxpr.invars, *values(jaxpr)))
    return sum(aval.size * aval.dtype.itemsize for aval in avals if hasattr(aval, "dtype"))


def is_out_of_memory(error: BaseException) -> bool:
    """Of a device. JAX raises it as one of two types."""
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)
