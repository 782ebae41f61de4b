"""The learning rate of each group of parameters."""

import jax
import optax

from ..optim import OPTIMIZERS
from ..utils.errors import warn
from .callback import Callback
from .run import Run

__all__ = ["LRMonitor"]


class LRMonitor(Callback):
    """Logs `lr-<Optimizer>/group<i>`: the rates of the update whose loss is logged beside them.

    The `param_groups` come first, in their order, and then the other parameters.
    """

    steers = False

    def after_load(self, run: Run) -> None:
        spec = run.config["optimizer"]
        name = next(iter(spec)) if isinstance(spec, dict) else ""
        self._rates: dict[str, float] = {}
        if name in OPTIMIZERS.entries:
            settings = spec[name]
            groups: list[dict[str, float]] = [*settings["param_groups"], {}]
            rates = [group.get("lr", settings["lr"]) for group in groups]
            self._base, title = settings["lr"], OPTIMIZERS.entries[name].__name__
            self._rates = {f"lr-{title}/group{index}": rate for index, rate in enumerate(rates)}
        elif "lr" in run.keys:
            self._base, self._rates = 1.0, {"lr-Optax/group0": 1.0}
        else:
            warn("lr_monitor cannot see this optimizer's learning rate. Make it with optax.inject_hyperparams.")

    def batch_end(self, run: Run) -> None:
        if self._rates and run.has_logged:
            multiplier = run.metrics["lr"] / self._base if self._base else _stored_multiplier(run)
            run.log({key: rate * multiplier for key, rate in self._rates.items()})


def _stored_multiplier(run: Run) -> float:
    """Where only groups train, the logged rate is 0 and does not show the schedule."""
    (_, multiplier), *_ = optax.tree_utils.tree_get_all_with_path(run.state.opt_state, "lr_multiplier")
    return float(jax.device_get(multiplier))
