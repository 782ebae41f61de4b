"""A plan that fits in memory, and its first state: made, loaded, or from the newest sound checkpoint."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from ..checkpoint import Checkpoint, DamageError
from ..checkpoint.pieces import named_leaves
from ..checkpoint.selection import Selection
from ..config.resolve import Resolved
from ..core.errors import ConfigError, JComposerError, warn
from ..core.state import TrainState
from ..core.variables import Variables
from .folder import RunFolder
from .plan import Plan, plan_run
from .sizing import fit_to_memory, memory_budget

__all__ = ["Start", "Startup"]

_OUT_OF_MEMORY = ".out-of-memory"
# Weights compute the same without these.
_OPTIONAL_REWRITES = {"ghost_batchnorm", "gyro_dropout", "low_precision_groupnorm", "low_precision_layernorm"}
_LOADING_ADVICE = "To load it in part, name layers in load_ignore_keys, or set load_strict_model_weights: false."


class Start(NamedTuple):
    plan: Plan
    state: TrainState
    history: bytes


@dataclass(eq=False)
class Startup:
    resolved: Resolved
    folder: RunFolder
    resuming: bool
    trains: bool
    damaged: dict[int, DamageError] = field(default_factory=dict)

    def plan(self) -> Plan:
        named = self.resolved.config.run_name is not None
        own = self.folder.newest(self.damaged, resuming=self.resuming, named=named)
        return plan_run(self.resolved, self.folder.name, own, self.folder.world, trains=self.trains)

    def fitted(self, plan: Plan) -> Plan:
        world = self.folder.world
        if plan.continuation and (plan.continuation.stopped or plan.is_over(plan.continuation.clock)):
            return plan
        return fit_to_memory(plan, memory_budget(plan, world), world, world.first(lambda: self._ran_out_with(plan)))

    def load(self, plan: Plan) -> Start:
        """Damage shows only as a file is read. Then the run is planned again, from an earlier checkpoint."""
        while (start := self._unless_damaged(plan)) is None:
            plan = self.fitted(self.plan())
        for step, error in self.damaged.items() if self.resuming else ():
            warn(f"{error.summary} It is set aside, and the run goes on from step {plan.first_step}.")
            self.folder.world.first(functools.partial(self.folder.shelf.set_aside, step))
        self.damaged, self.resuming = {}, True
        saved, count = plan.continuation and plan.continuation.saved, plan.manifest.microbatches
        if saved and saved.microbatches != count:
            warn(f"The run had {saved.microbatches} microbatches, and now {count}. Batch norm and dropout will differ.")
        return start

    def remember_out_of_memory(self, plan: Plan) -> None:
        """On the shelf, where the next start finds it, on whichever host."""
        record = {"job": _job(plan), "microbatches": plan.manifest.microbatches}
        (self.folder.shelf.folder / _OUT_OF_MEMORY).write(json.dumps(record).encode())

    def _unless_damaged(self, plan: Plan) -> Start | None:
        if not plan.own:
            return Start(plan, _first_state(plan), b"")
        try:
            start, problem = Start(plan, _first_state(plan), plan.own.history()), None
        except DamageError as error:
            start, problem = None, error.problem
        if problem := next(filter(None, self.folder.world.exchange(problem)), None):  # each has read other files
            self.damaged[plan.own.manifest.step] = DamageError(plan.own.source, problem)
        return None if problem else start

    def _ran_out_with(self, plan: Plan) -> int:
        file = self.folder.shelf.folder / _OUT_OF_MEMORY
        if not self.resuming:
            file.delete()
        try:
            record = json.loads(file.read())
            return int(record["microbatches"]) if record["job"] == _job(plan) else 0
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return 0


def _job(plan: Plan) -> list[Any]:
    """What an out-of-memory error was true of."""
    manifest, device = plan.manifest, plan.step.program.layout.device
    settings = [manifest.config[key] for key in ("model", "batch_size", "parallelism", "activation_checkpointing")]
    return [device.device_kind, manifest.mesh, manifest.precision, *settings]


def _first_state(plan: Plan) -> TrainState:
    config, step, checkpoint = plan.config, plan.step, plan.own or plan.loaded
    optional = plan.continuation.optional_arrays if plan.continuation else []
    selection = Selection(optional=optional, advice="To start a new run from it, use load_path and load_weights_only.")
    if not plan.own:
        selection = Selection(config.load_ignore_keys, config.load_strict_model_weights, optional, _LOADING_ADVICE)
    if plan.foreign:
        return plan.foreign.first_state(step, config.seed, selection, config.optimizer)
    if checkpoint is None:
        return step.init(config.seed)
    if not plan.own:
        _check_rewrites(checkpoint, plan)
    if plan.continuation and not checkpoint.manifest.weights_only:
        return _restored(checkpoint, plan, selection)
    if plan.manifest.rewrites and not checkpoint.manifest.rewrites and not plan.own:
        stock = step.program.layout.abstract(step.origin.stock.variables)
        return step.init(config.seed, stock=checkpoint.variables(stock, selection))
    return step.init(config.seed, checkpoint.variables(step.abstract_state.variables, selection))


def _check_rewrites(checkpoint: Checkpoint, plan: Plan) -> None:
    """Without the method, the weights would not fit; or worse, they would, and compute something else."""
    saved, own = ({*map(_name, each.rewrites)} for each in (checkpoint.manifest, plan.manifest))
    if (missing := sorted(saved - own - _OPTIONAL_REWRITES)) and plan.config.load_strict_model_weights:
        problem = f"has weights for a model that {' and '.join(missing)} rewrote. Add that to methods."
        raise ConfigError(
            f"{problem} To load what fits without it, set load_strict_model_weights: false.", ("load_path",)
        )


def _name(spec: Any) -> str:
    return spec if isinstance(spec, str) else next(iter(spec))


def _restored(checkpoint: Checkpoint, plan: Plan, selection: Selection) -> TrainState:
    like = plan.step.abstract_state
    wanted = named_leaves(like)
    saved = {name: signature for name, signature in checkpoint.manifest.arrays.items() if not name.startswith("eval.")}
    chosen = {name: wanted[name] for name in selection.choose(saved, wanted, checkpoint.source)}
    if "step" not in chosen:
        raise JComposerError("load_ignore_keys leaves out the step. To start a new clock, set load_weights_only: true.")
    arrays = {}
    if len(chosen) < len(wanted):  # the rest is made anew around the saved weights, as an average must be
        weights = checkpoint.read({name: x for name, x in chosen.items() if name.startswith(("params.", "buffers."))})
        groups = (
            {name: weights.pop(f"{kind}.{name}") for name in own if f"{kind}.{name}" in weights}
            for kind, own in like.variables._asdict().items()
        )
        made = named_leaves(plan.step.init(plan.config.seed, Variables(*groups)))
        arrays = {
            name: made.pop(name) for name in wanted if name not in chosen or name.startswith(("params.", "buffers."))
        }
        del made
    arrays |= checkpoint.read({name: x for name, x in chosen.items() if name not in arrays})
    state = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
    return state.replace(seed=plan.step.program.layout.distribute(np.uint32(plan.config.seed)))
