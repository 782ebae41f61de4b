"""Statistics of what goes into each layer, and of what comes out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import get_opaque_trace_state

from ..core.model.modules import extend, layers_by_path
from ..core.model.variables import Arrays
from ..layers import Attention
from ..utils.components import as_list
from ..utils.errors import ConfigError
from ..utils.time import Time
from .monitor import Monitor, Seen

__all__ = ["ActivationMonitor"]


class ActivationMonitor(Monitor):
    """Logs the norm, mean, kurtosis and maximum over the last axis, each averaged over the first microbatch.

    Args:
        ignore_module_types: Leaves out the layers whose path or class has one of these texts in it.
        only_log_wandb: Composer's. Here every logger gets the keys.
    """

    def __init__(
        self,
        interval: Time | str = "25ba",
        ignore_module_types: str | Sequence[str] | None = None,
        only_log_wandb: bool = False,
    ) -> None:
        super().__init__(interval)
        self._ignored = [text.lower() for text in as_list(ignore_module_types)]

    def measure(self, seen: Seen) -> Arrays:
        (model, batch, key), found = seen.forward(), dict[str, jax.Array]()
        own_trace = get_opaque_trace_state()

        def watch(path: str, inputs: Any, outputs: Any) -> None:
            if get_opaque_trace_state() != own_trace:
                return  # a value cannot leave a loop or a branch of the model's own
            for side, values in {"input": inputs, "output": outputs}.items():
                for index, x in enumerate(filter(_is_activation, jax.tree.leaves(values))):
                    for name, value in _statistics(x.astype(jnp.float32)).items():
                        found.setdefault(f"activations/{name}/{path or 'model'}_{side}.{index}", value)

        layers = layers_by_path(model)
        fused = [x.dropout for x in layers.values() if isinstance(x, Attention) and x.gpu_kernels]  # inside a kernel
        for path, layer in layers.items():
            names = f"{path} {type(layer).__name__}".lower()
            is_leaf = not path and len(list(nnx.iter_modules(layer))) == 1
            if (
                (path or is_leaf)
                and callable(layer)
                and layer not in fused
                and not any(x in names for x in self._ignored)
            ):
                extend(layer, _Watched).watch = functools.partial(watch, path)
        seen.job.task.losses(model, batch, key)
        if not found:
            raise ConfigError("activation_monitor found no nnx layer to watch.", ("callbacks",))
        return found


class _Watched(nnx.Module):
    watch: Callable[[Any, Any], None]

    def __call__(self, *args: Any, **options: Any) -> Any:
        outputs = super().__call__(*args, **options)
        self.watch(args, outputs)
        return outputs


def _is_activation(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.floating)


def _statistics(x: jax.Array) -> Arrays:
    squares = jnp.square(x - x.mean(-1, keepdims=True))
    variance = squares.mean(-1)
    kurtosis = jnp.square(squares / jnp.where(variance == 0, 1, variance)[..., None]).mean(-1)
    rows = {"l2_norm": jnp.linalg.norm(x, axis=-1), "average": x.mean(-1), "kurtosis": kurtosis, "max": x.max(-1)}
    return {name: values.mean() for name, values in rows.items()}
