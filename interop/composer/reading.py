"""Going on from a checkpoint of Composer's."""

import dataclasses
import datetime
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jcomposer.checkpoint.pieces import named_leaves
from jcomposer.checkpoint.selection import Selection
from jcomposer.core.step.state import TrainState
from jcomposer.core.step.step import Step
from jcomposer.core.timeline.clock import Clock
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.utils.errors import ConfigError, JComposerError, JComposerWarning, warn

from ..links import Link
from ..matching import is_tensor, weights_in
from ..weights import Weights
from .names import COUNTERS, MOMENT, SHARED_OPTIMIZERS, moment_names, moments_among

__all__ = ["ComposerRun"]

_BUFFER = re.compile(r"(running_mean|running_var|num_batches_tracked|blur_filter|filt2d)$")
_ONLY_WEIGHTS = "To load only its weights, set load_weights_only: true."


@dataclass(frozen=True, eq=False)
class ComposerRun(Weights):
    """A checkpoint of Composer's, to go on from. `weights` are the trained ones, and not their average."""

    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    average: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, source: str, content: Any, *, weights_only: bool) -> Weights:
        """Any other file, and one without a clock, gives plain `Weights`: those to evaluate with."""
        weights = weights_in(content, source)
        state = content.get("state") if isinstance(content.get("state"), Mapping) else {}
        ema, average = _algorithms(state).get("EMA", {}), None
        if ema.get("ema_started") and "named_parameters_dict" in ema.get("ema_model", {}):
            held = ema["ema_model"]["named_parameters_dict"] | ema["ema_model"]["named_buffers_dict"]
            # Composer takes DDP's prefix off the model's names, and leaves it on these.
            is_wrapped = all(name not in weights for name in held)
            other = weights | {name.removeprefix("module.") if is_wrapped else name: x for name, x in held.items()}
            # Composer swaps the two before it saves.
            weights, average = (other, weights) if ema.get("ema_weights_active") else (weights, other)
        if weights_only or not {"timestamp", "timer", "step"} & state.keys():
            return Weights(source, average or weights)
        return cls(source, weights, state=state, average=average)

    def clock(self, timeline: Timeline) -> Clock:
        batches, saved = timeline.batches, self.state.get("timestamp", self.state.get("timer", {}))
        saved = next(iter(saved.values())) if len(saved) == 1 else saved
        assert batches is not None
        if not saved:  # the earliest releases counted only these two
            epoch, step = self.state.get("epoch", 0), self.state["step"]
            within = step - batches.steps_for_epochs(epoch)
            saved = dict(
                zip(COUNTERS, (epoch, step, step * batches.size, 0, within, within * batches.size, 0), strict=True)
            )
        counts = {name: saved.get(name, 0 if "token" in name else None) for name in COUNTERS}
        if not all(type(count) is int and count >= 0 for count in counts.values()):
            raise ConfigError(f"{self.source} has a timestamp that cannot be read. {_ONLY_WEIGHTS}", ("load_path",))
        elapsed = saved.get("total_wct")
        clock = Clock(**counts, seconds=elapsed.total_seconds() if isinstance(elapsed, datetime.timedelta) else 0.0)

        if clock.batch_in_epoch and clock.batch_in_epoch == batches.batches_per_epoch:
            clock = clock.after_epoch()
        if batches.examples is None:
            return clock.after_epoch() if clock.batch_in_epoch else clock  # its place in a stream is not known
        ours = batches.steps_for_epochs(clock.epoch) + clock.batch_in_epoch
        if ours != clock.batch or (clock.sample_in_epoch != clock.batch_in_epoch * batches.size and not batches.ramp):
            raise ConfigError(
                f"{self.source} is at batch {clock.batch}, {clock.sample_in_epoch} examples into epoch {clock.epoch}. "
                f"That does not fit {batches.batches_per_epoch} batches of {batches.size} an epoch. "
                f"Use the same data, batch_size and drop_last as that run. {_ONLY_WEIGHTS}",
                ("load_path",),
            )
        return clock

    def first_state(self, step: Step, seed: int, selection: Selection, optimizer: Any = None) -> TrainState:
        job = step.job
        state = super().first_state(step, seed, selection)
        arrays, done = named_leaves(state), self.clock(job.timeline).batch
        with warnings.catch_warnings(action="ignore", category=JComposerWarning):  # they have just been given
            fitted, _, chosen = self.choose(selection, step.abstract_model)
        if fitted is not job:
            problem = f"rewrite the model, and {self.source} was saved without that. {_ONLY_WEIGHTS}"
            raise ConfigError(problem, ("methods",))

        def replace(name: str, value: Any) -> None:
            arrays[name] = step.layout.distribute(np.asarray(value, arrays[name].dtype), arrays[name].sharding)

        def fill(places: Mapping[str, str], tensors: Mapping[str, Any]) -> None:
            """`places` names the array for each variable."""
            for key, link in chosen.items():
                if link.moves[0].variable in places and key in tensors:
                    for variable, value in link.to_flax(np.asarray(tensors[key])).items():
                        replace(places[variable], value)

        moments, updates = self._moments(optimizer, arrays, chosen)
        for kind, tensors in moments.items():
            fill(moments_among(arrays)[kind], tensors)
        counts = {"updates": done, "count": updates if moments else 0, "started": bool(moments)}
        for name in (name for name in arrays if name.startswith("opt_state.") and not MOMENT.fullmatch(name)):
            if (field := name.rpartition(".")[2]) in counts:
                replace(name, counts[field])
        replace("step", done)

        for method, average in {"ema": self.average, "swa": self._swa_average()}.items():
            places = {
                name.split(".", 3)[3]: name for name in arrays if name.count(".") > 2 and f"methods.{method}." in name
            }
            if average and not places:
                warn(f"{self.source} has {method}'s averaged weights, which are dropped. Add that method to keep it.")
            fill(places, average or {})
            if average and places and method == "swa":
                replace("methods.swa.snapshots", average["n_averaged"])
        return jax.tree.unflatten(jax.tree.structure(state), list(arrays.values()))

    def _moments(
        self, optimizer: Any, arrays: Mapping[str, Any], chosen: Mapping[str, Link]
    ) -> tuple[dict[str, dict[str, Any]], int]:
        """Each of Optax's moments by the key of its weight, and the updates that made them."""
        ours, saved = type(optimizer).__name__, self.state.get("optimizers") or {}
        kinds = set(moments_among(arrays))
        if not saved or "SAMOptimizer" in saved:  # under SAM, Composer saves none of the optimizer that it wraps
            warn(f"{self.source} holds no optimizer state, so the moments start at zero.")
            return {}, 0
        if ours not in saved or ours not in SHARED_OPTIMIZERS:
            problem = f"is {ours}, but {self.source} has the state of {', '.join(saved)}. Use that optimizer."
            raise ConfigError(f"{problem} {_ONLY_WEIGHTS}", ("optimizer",))
        held = self._by_name(saved[ours].get("state", {}), saved[ours].get("param_groups", []))
        moments = {
            kind: {key: own[name] for key, own in held.items() if is_tensor(own.get(name))}
            for kind, name in moment_names(ours).items()
        }
        if (theirs := {kind for kind, tensors in moments.items() if tensors}) != kinds and held:
            names = [sorted(map(moment_names(ours).__getitem__, side)) or "nothing" for side in (kinds, theirs)]
            problem = f"keeps {names[0]}, but the one in {self.source} kept {names[1]}. Use the same settings."
            raise ConfigError(problem, ("optimizer",))
        for key, tensor in ((key, x) for tensors in moments.values() for key, x in tensors.items() if key in chosen):
            if tuple(tensor.shape) != chosen[key].shape:
                raise JComposerError(f"The moments in {self.source} do not fit the weight {key}. {_ONLY_WEIGHTS}")
        if idle := [key for key in chosen if kinds and key not in held and not _BUFFER.search(key)]:
            warn(f"{self.source} has no moments for {', '.join(idle[:4])} ({len(idle)} in all). They start at zero.")
        steps = [int(np.asarray(own["step"])) for own in held.values() if "step" in own]
        return {kind: moments[kind] for kind in kinds}, max(steps, default=0)

    def _by_name(self, held: Mapping[Any, Any], groups: list[Any]) -> dict[str, Any]:
        """Earlier releases key the optimizer's state by a parameter's position."""
        if all(isinstance(key, str) for key in held):
            return dict(held)
        names = list(
            {x.storage_key: key for key, x in reversed([*self.weights.items()]) if not _BUFFER.search(key)}.values()
        )
        names.sort(key=list(self.weights).index)
        if len(groups) != 1 or len(groups[0]["params"]) != len(names):
            raise JComposerError(f"{self.source} does not say which weights its moments belong to. {_ONLY_WEIGHTS}")
        return {names[position]: own for position, own in held.items()}

    def _swa_average(self) -> dict[str, Any] | None:
        saved = _algorithms(self.state).get("SWA", {}).get("swa_model") or {}
        is_begun = "n_averaged" in saved and np.asarray(saved["n_averaged"]) > 0
        return {name.removeprefix("module."): x for name, x in saved.items()} if is_begun else None


def _algorithms(state: Mapping[str, Any]) -> dict[str, Any]:
    listed = state.get("algorithms") or {}
    pairs = listed.items() if isinstance(listed, Mapping) else listed
    return {name: saved for name, saved in pairs if isinstance(saved, Mapping)}
