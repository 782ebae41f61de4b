"""How much of a device's memory a program needs, and how much there is."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized
from jax.extend.core import jaxprs_in_params
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from ..core.model.layout import Layout
from ..kernels.gpu.validation import is_simulated
from ..utils.errors import ConfigError, first_line
from .gpus import visible_gpus

__all__ = [
    "bytes_a_device",
    "capacity",
    "compiled_bytes",
    "describe_out_of_memory",
    "is_of_the_host",
    "is_out_of_memory",
    "parse_bytes",
    "pool_advice",
    "traced_bytes",
    "tuning_bytes",
    "usable_bytes",
    "widen_pools",
]

_SIZE = re.compile(r"(\d+\.?\d*) ?(?:([kmgt])(i?)b|b)", re.IGNORECASE)
_USABLE = 0.95  # the rest is for the batches that wait, and for gaps between buffers
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_FRACTION, _OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_POOL = 0.9  # of a card; CUDA itself, cuDNN and NCCL allocate beside the pool
_PRODUCTS = ("dot_general", "conv_general_dilated")
_PINNED, _USUAL_PINNED = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64


def parse_bytes(size: str | int) -> int:
    if isinstance(size, int) and size >= 2**10:
        return size
    if not (parts := _SIZE.fullmatch(str(size).strip())) or not float(parts[1]):
        raise ConfigError(f"{size!r} is not a size. Write it like 2GiB or 500MB.")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmgt".index((parts[2] or " ").lower()))


def widen_pools() -> None:
    """Left alone, XLA takes 75% of a card, and offloads 64 GiB at most. It reads both limits as JAX starts."""
    if backends_are_initialized():
        return
    if not any(option.startswith("memory_fraction") for option in generate_pjrt_gpu_plugin_options()):
        os.environ[_FRACTION] = str(_POOL)  # the user has set none, and this release's pool cannot grow
    if (pinned := int(_USABLE * (_host_bytes() or 0) / max(len(visible_gpus()), 1) / 2**30)) > _USUAL_PINNED:
        os.environ.setdefault(_PINNED, str(pinned))


def pool_advice(layout: Layout) -> str | None:
    """Where a GPU's pool may be smaller than it could be."""
    name = _OLD_FRACTION if os.environ.get(_OLD_FRACTION) else _FRACTION
    is_real_gpu = layout.device.platform == "gpu" and not is_simulated(layout.device)
    is_small = is_real_gpu and float(os.environ.get(name) or 0) < _POOL
    return f"{name}={_POOL} in the environment, for more of the card" if is_small else None


def capacity(layout: Layout) -> int | None:
    """The bytes that one device can use: on a GPU, of XLA's pool. Simulated devices share the host's."""
    if layout.device.platform != "cpu":
        limit = (layout.device.memory_stats() or {}).get("bytes_limit")
        return limit and int(_USABLE * limit)
    limit = _host_bytes()
    return limit and int(_USABLE * limit / len(layout.mesh.local_devices))


def usable_bytes(card: int) -> int:
    """What `capacity` would give on a GPU of this size."""
    return int(_USABLE * _POOL * card)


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
    jaxpr = traced.jaxpr.jaxpr
    return _bytes(jaxpr.invars) + sum(_bytes(equation.outvars) for equation in _equations(jaxpr))


def tuning_bytes(traced: jax.stages.Traced) -> int:
    """With no compile: what a GPU's compiler allocates to time the largest product or convolution, unsharded.

    That is its operands, its result, and a second result to compare with.
    """
    products = (each for each in _equations(traced.jaxpr.jaxpr) if each.primitive.name in _PRODUCTS)
    return max((_bytes(each.invars) + 2 * _bytes(each.outvars) for each in products), default=0)


def is_out_of_memory(error: BaseException) -> bool:
    """Of a device, or of the host's memory that it offloads to. JAX raises it as one of two types."""
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


def is_of_the_host(error: BaseException) -> bool:
    return re.search(f"host memory|host_bfc|{_PINNED}", str(error)) is not None


def describe_out_of_memory(error: BaseException, when: str) -> str:
    if is_of_the_host(error):
        limit = os.environ.get(_PINNED, _USUAL_PINNED)
        return f"Offloading filled its {limit} GiB of the host's memory {when}. If there is more, raise {_PINNED}."
    return f"A device ran out of memory {when} ({first_line(error)})."


def _host_bytes() -> int | None:
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _bytes(variables: Iterable[Any]) -> int:
    return sum(each.aval.size * each.aval.dtype.itemsize for each in variables if hasattr(each.aval, "dtype"))
