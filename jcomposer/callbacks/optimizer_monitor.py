"""Norms of gradients, weights, moments and updates."""

import jax
import jax.numpy as jnp

from ..core.model.variables import Arrays
from ..utils.errors import require
from ..utils.time import Time
from .monitor import Monitor, Seen

__all__ = ["GradMonitor", "OptimizerMonitor"]

_FIRST_MOMENTS = {"mu", "trace"}  # Optax's names, for Adam's and for momentum


class GradMonitor(Monitor):
    """Logs the gradient's norm, before any clipping, and optionally each parameter's."""

    def __init__(self, log_layer_grad_norms: bool = False, interval: Time | str = "20ba") -> None:
        super().__init__(interval)
        self._by_layer = log_layer_grad_norms

    def measure(self, seen: Seen) -> Arrays:
        norms = _norms("layer_grad_l2_norm", seen.grads)
        return {"grad_l2_norm/step": _joined(norms)} | (norms if self._by_layer else {})


class OptimizerMonitor(Monitor):
    """Logs the norms of each gradient, and of its parameter, first moment and update after the step."""

    def __init__(self, log_optimizer_metrics: bool = True, batch_log_interval: int = 10) -> None:
        require(batch_log_interval >= 1, "batch_log_interval", "must be 1 or more.")
        super().__init__(Time(batch_log_interval, "ba"))
        self._in_full = log_optimizer_metrics

    def measure(self, seen: Seen) -> Arrays:
        norms = _norms("l2_norm/grad", seen.grads)
        norms = {"l2_norm/grad/global": _joined(norms)} | norms
        if not self._in_full:
            return norms
        after = seen.after()
        moments = {
            name: x
            for path, x in jax.tree.leaves_with_path(after.opt_state)
            if (name := getattr(path[-1], "key", None)) in seen.grads
            and any(getattr(entry, "name", None) in _FIRST_MOMENTS for entry in path)
        }
        params = {name: after.params[name] for name in seen.grads}
        updates = {name: x - seen.before.params[name] for name, x in params.items()}
        for kind, arrays in {"param": params, "moment": moments, "update": updates}.items():
            norms |= _norms(f"l2_norm/{kind}", arrays)
        return norms


def _norms(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": jnp.sqrt(jnp.sum(jnp.square(x.astype(jnp.float32)))) for name, x in arrays.items()}


def _joined(norms: Arrays) -> jax.Array:
    return jnp.linalg.norm(jnp.stack(list(norms.values())))
