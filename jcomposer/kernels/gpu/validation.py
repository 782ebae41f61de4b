"""A kernel is used only after it has matched the plain path on the user's own GPU, in values and gradients."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from ...utils.errors import first_line, warn

__all__ = ["is_simulated", "is_valid", "refused"]

Function = Callable[..., jax.Array]

# Rounding to 16 bits leaves about a quarter of each.
_MEAN_ERROR, _WORST_ERROR = 0.02, 0.05
# One process may be here alone, so it must not wait for the others to time kernels.
_ALONE = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}

_problems: dict[tuple[str, Any, str], str | None] = {}


def is_valid(
    name: str,
    fused: Function,
    plain: Function,
    shapes: Sequence[tuple[int, ...]],
    dtype: Any,
    device: Any,
    options: Mapping[str, Any],
) -> bool:
    """Whether both agree on random arrays of these shapes. `name` must tell all that selects the kernel's code."""
    if is_simulated(device):
        return True

    def run(function: Function) -> list[np.ndarray]:
        def with_gradients(key: jax.Array) -> Any:
            last, *keys = jax.random.split(key, len(shapes) + 1)
            inputs = (jax.random.normal(own, shape).astype(dtype) for own, shape in zip(keys, shapes, strict=True))
            out, pull_back = jax.vjp(function, *inputs)
            return out, *pull_back(jax.random.normal(last, out.shape).astype(out.dtype))

        with jax.default_device(device), jax.transfer_guard("allow"):
            results = jax.jit(with_gradients, compiler_options={**options, **_ALONE})(jax.random.key(0))
            return [np.asarray(x, np.float32) for x in results]

    if (key := (name, device, str(options))) not in _problems:
        with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's trace
            _problems[key] = pool.submit(_compare, run, fused, plain).result()
        if _problems[key]:
            warn(f"{name} is not used on this GPU, because it {_problems[key]}. A slower path gives the same results.")
    return not _problems[key]


def is_simulated(device: Any) -> bool:
    """Whether programs can be compiled for it, but not run."""
    try:
        return device not in jax.devices(device.platform)
    except RuntimeError:  # JAX has no such platform
        return True


def refused() -> list[str]:
    """The kernels that have not passed in this process."""
    return sorted({name for (name, *_), problem in _problems.items() if problem})


def _compare(run: Callable[[Function], list[np.ndarray]], fused: Function, plain: Function) -> str | None:
    expected = run(plain)
    try:
        actual = run(fused)
    except Exception as error:
        return f"failed ({type(error).__name__}: {first_line(error)})"
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        mean, worst = (np.linalg.norm((got - wanted).ravel(), p) for p in (2, np.inf))
        if not (mean <= _MEAN_ERROR * np.linalg.norm(wanted) and worst <= _WORST_ERROR * abs(wanted).max()):
            return f"gave wrong {'gradients' if index else 'values'} on a test input"
    return None
