"""`make_step`: the whole compiled step, for a loop of one's own and for the trainer alike."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from .batch import Batch
from .errors import ConfigError, at, require
from .flight import InFlight
from .layout import Layout
from .method import Method, arrange
from .origin import ModelSource, Origin, shapes_of
from .phases import Phase, Phases
from .precision import LossScale, resolve_precision
from .program import Prepare, Program
from .state import TrainState
from .task import Task
from .time import Time
from .timeline import Timeline
from .variables import Arrays, Variables

__all__ = ["Step", "make_step"]


def make_step(
    model: ModelSource,
    task: Task,
    optimizer: optax.GradientTransformation,
    methods: Iterable[Method] = (),
    *,
    max_duration: Time | str | int | None = None,
    batches_per_epoch: int | None = None,
    seed: int = 17,
    **options: Any,
) -> tuple["Step", TrainState]:
    """A training step with `methods` in it, and the state to start from: `state, metrics = step(state, batch)`.

    Args:
        model: An `nnx.Module`, which is left as it is; or a function from `nnx.Rngs` to one, whose weights
            are then created already sharded.
        task: The loss, and how to call the model.
        optimizer: Any Optax transformation. It sees the parameters as a flat dict by dotted path.
        methods: Speed-up methods, in any order.
        max_duration: The length of the run, which methods that follow progress need.
        batches_per_epoch: Needed for times given in epochs.
        seed: The source of all randomness.
        **options: Those of `Step`, such as `microbatches`, `precision` and `layout`.
    """
    timeline = Timeline(batches_per_epoch=batches_per_epoch).lasting(max_duration)
    step = Step(model, task, optimizer, methods, timeline, **options)
    return step, step.init(seed)


class Step:
    """One jitted program a phase, with the state donated. Nothing compiles until it is first used.

    Args:
        sample: A batch, or its shapes. Needed by rewrites that trace the model; with it, methods are
            checked now rather than at the first step.
        microbatches: How many parts the batch is split into.
        precision: `fp32`, `bf16`, `fp16` or `auto`.
        layout: From `jcomposer.parallel.make_layout`. By default, one device.
        prepare: `(batch, key) -> batch`, run on the device before the methods.
        fast_paths: Whether to swap in the platform's faster kernels.
        deterministic: Whether a GPU may use only kernels that give the same bits every time.
    """

    def __init__(
        self,
        model: ModelSource,
        task: Task,
        optimizer: optax.GradientTransformation,
        methods: Iterable[Method],
        timeline: Timeline,
        *,
        sample: Batch | None = None,
        microbatches: int = 1,
        precision: str = "auto",
        layout: Layout | None = None,
        prepare: Prepare | None = None,
        fast_paths: bool = True,
        deterministic: bool = False,
    ) -> None:
        require(microbatches >= 1, "microbatches", "must be 1 or more.")
        methods, layout = arrange(methods), layout or Layout.single()
        resolved = resolve_precision(precision, layout.device)
        self._origin = Origin.trace(model, methods, task, timeline, _prepared(sample, prepare))
        job = self._origin.job
        require(job.variables.params, "model", "has no nnx.Param to train.")
        for method in methods:
            with at("methods", method.name):
                optimizer = method.optimizer(optimizer, job)
        self.program = Program(job, optimizer, methods, layout, prepare, microbatches, resolved, fast_paths)
        self._compiler_options = {"xla_gpu_deterministic_ops": True} if deterministic else None
        self._phases = None if sample is None else self._plan()
        self._in_flight: InFlight[jax.Array] = InFlight()
        self._latest: tuple[jax.Array | None, int] = (None, 0)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Arrays]:
        """The next state and the step's metrics, both still on the device."""
        phases = self._phases_for(batch)
        done = self._steps_done(state) if len(phases) > 1 else 0
        with self.program.layout.reading_batches():
            state, metrics = self._train(state, batch, phases.at(done))
        self._latest = (state.step, done + 1)
        self._in_flight.add(metrics["loss/train/total"])
        return state, metrics

    def init(self, seed: int, weights: Variables | None = None) -> TrainState:
        """The state before the first update, created already sharded. `weights` replace the model's own."""
        require(0 <= seed < 2**32, "seed", "must lie between 0 and 2**32 - 1.")
        inputs = (None if weights else self._origin.given, np.uint32(seed), weights)
        inputs = jax.device_put(inputs, self.program.layout.shardings(inputs))
        return jax.jit(self._initial_state, out_shardings=self._shardings)(*inputs)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The shapes, types and shardings of the state."""
        shapes = jax.eval_shape(self._initial_state, shapes_of(self._origin.given), np.uint32(0))
        return jax.tree.map(
            lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
            shapes,
            self.program.layout.shardings(shapes),
        )

    @property
    def phases(self) -> Phases:
        if self._phases is None:
            raise ConfigError("the phases depend on the shapes of a batch. Pass one as sample=.")
        return self._phases

    def trace(self, batch: Batch, step: int = 0) -> jax.stages.Traced:
        """The program that runs after `step` updates, from shapes alone, to lower or inspect."""
        phase = self._phases_for(batch).at(step)
        return self._train.trace(self.abstract_state, batch, phase)

    def eval_variables(self, state: TrainState) -> Variables:
        """The weights to evaluate and export: the averaged ones, where a method keeps an average."""
        variables = state.variables
        for method in self.program.methods:
            variables = method.eval_variables(variables, state)
        return variables

    def model(self, state: TrainState) -> nnx.Module:
        """A model in eval mode with a copy of `eval_variables`, which outlives further steps."""
        variables = jax.device_put(self.eval_variables(state), may_alias=False)
        with jax.transfer_guard("allow"):
            model = self.program.job.skeleton.merge(variables, jax.random.key(int(state.seed)))
        model.eval()
        return model

    @functools.cached_property
    def _shardings(self) -> TrainState:
        return jax.tree.map(lambda like: like.sharding, self.abstract_state)

    @functools.cached_property
    def _train(self) -> Any:
        def train_step(state: TrainState, batch: Batch, phase: Phase) -> tuple[TrainState, Arrays]:
            return self.program.train(state, batch, phase)

        outputs = (self._shardings, self.program.layout.replicated)
        return jax.jit(
            train_step,
            static_argnums=2,
            donate_argnums=0,
            out_shardings=outputs,
            compiler_options=self._compiler_options,
        )

    def _initial_state(self, given: Variables | None, seed: jax.Array, weights: Variables | None = None) -> TrainState:
        program = self.program
        variables = weights or self._origin.make(given, seed)
        with at("optimizer"):
            opt_state = program.optimizer.init(variables.params)
        state = TrainState(
            step=jnp.int32(0),
            seed=seed,
            params=variables.params,
            buffers=variables.buffers,
            opt_state=opt_state,
            methods={m.name: m.init(variables) for m in program.methods if m.overrides("init")},
            loss_scale=LossScale.initial() if program.precision == "fp16" else None,
            diverged_at=jnp.int32(0),
        )
        # A copy each, since steps donate these; and no weak types, which would compile the step twice.
        return jax.tree.map(lambda leaf: jnp.array(leaf, jax.typeof(leaf).dtype), state)

    def _phases_for(self, batch: Batch) -> Phases:
        if self._phases is None:
            job = dataclasses.replace(self.program.job, sample=_prepared(batch, self.program.prepare))
            self.program = dataclasses.replace(self.program, job=job)
            self._phases = self._plan()
        return self._phases

    def _plan(self) -> Phases:
        job = self.program.job
        for method in self.program.methods:
            with at("methods", method.name):
                if method.overrides("criterion") and job.task.criterion is None:
                    raise ConfigError(
                        "needs to see outputs and targets. Give the Task a criterion(outputs, targets) "
                        "in place of its loss, or call the method's plain function in your loss."
                    )
                method.check(job)
        return Phases.plan(self.program.methods, job)

    def _steps_done(self, state: TrainState) -> int:
        """Counted on the host. Only a state that this step did not just return is asked."""
        counter, done = self._latest
        return done if state.step is counter else int(jax.device_get(state.step))


def _prepared(sample: Batch | None, prepare: Prepare | None) -> Batch | None:
    shapes = shapes_of(sample)
    if sample is None or prepare is None:
        return shapes
    return jax.eval_shape(lambda batch: prepare(batch, jax.random.key(0)), shapes)
