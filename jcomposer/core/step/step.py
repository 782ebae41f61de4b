"""The whole compiled step, for a loop of one's own and for the trainer alike."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ...utils.errors import ConfigError, at, require, warn
from ..model.abstract_model import AbstractModel, ModelSource, Prepare, shapes_of
from ..model.blocks import Checkpointing
from ..model.fast_paths import has_gpu_kernels
from ..model.fp8 import first_histories, fp8_layers
from ..model.job import Job
from ..model.layout import Layout
from ..model.modes import set_mode
from ..model.precision import LossScale
from ..model.reference import drop_reference
from ..model.variables import Arrays, Variables, copy_of
from ..task.batch import Batch
from ..task.task import Task
from ..timeline.timeline import Timeline
from .flight import InFlight
from .hyperparameters import Hyperparameter, hyperparameters_of, with_hyperparameters
from .method import Method, Stage, arrange
from .probe import Probe, Reading
from .program import Findings, Phase, Program
from .state import TrainState
from .statistics import measure_statistics
from .update import averaged_params, is_schedule_free, never_updated

__all__ = ["Step"]


_SAMPLED_STEPS = 2000
_UNOPTIMIZED = "jax_disable_most_optimizations"


class Step:
    """One jitted program a phase, with the state donated. Nothing compiles until it is first used.

    Args:
        optimizer: An Optax transformation, or a function from the `Job` to one.
        sample: A batch, or its shapes. Needed by rewrites that trace the model; with it, methods are
            checked now rather than at the first step.
        microbatches: How many parts the batch is split into.
        precision: `fp32`, `bf16`, `fp16`, `fp8` or `auto`.
        layout: From `jcomposer.parallel.make_layout`. By default, one device.
        activation_checkpointing: Which blocks the backward pass computes again, and what they keep.
        scan_layers: Whether each `Stack` scans its blocks. By default, a deep one does.
        prepare: `(batch, key) -> batch`, run on the device before the methods.
        fast_paths: Whether to swap in the platform's faster kernels.
        deterministic: Whether a GPU may use only kernels that give the same bits every time.
        probes: What else to measure inside the step, each on its own steps.

    Attributes:
        findings: Those of the last call.
    """

    def __init__(
        self,
        model: ModelSource,
        task: Task,
        optimizer: optax.GradientTransformation | Callable[[Job], optax.GradientTransformation],
        methods: Iterable[Method],
        timeline: Timeline,
        *,
        sample: Batch | None = None,
        microbatches: int = 1,
        precision: str = "auto",
        layout: Layout | None = None,
        activation_checkpointing: Checkpointing | None = None,
        scan_layers: bool | None = None,
        prepare: Prepare | None = None,
        fast_paths: bool = True,
        deterministic: bool = False,
        probes: Iterable[Probe] = (),
    ) -> None:
        require(microbatches >= 1, "microbatches", "must be 1 or more.")
        methods = arrange(methods)
        traced = AbstractModel.trace(
            model,
            task,
            methods,
            timeline,
            sample=sample,
            microbatches=microbatches,
            precision=precision,
            layout=layout,
            activation_checkpointing=activation_checkpointing,
            scan_layers=scan_layers,
            prepare=prepare,
            fast_paths=fast_paths,
            deterministic=deterministic,
        )
        job, layout = traced.job, traced.layout
        require(job.variables.params, "model", "has no nnx.Param to train.")
        self._fp8_layers = job.inspect(fp8_layers) if job.precision == "fp8" else []
        problem = "is fp8, but the model has no nnx.Linear whose sizes are multiples of 16. Use bf16."
        require(self._fp8_layers or job.precision != "fp8", "precision", problem)
        transformation = optimizer(job) if callable(optimizer) else optimizer
        require(
            hasattr(transformation, "update"), "optimizer", "must be Optax's. jcomposer.optim.make_optimizer gives one."
        )
        if isinstance(transformation, optax.MultiSteps):
            transformation = transformation.gradient_transformation()
        for method in methods:
            with at("methods", method.name):
                transformation = method.optimizer(transformation, job)
        if job.in_eval.loaded and job.skeleton.statistics:
            traced = traced.with_frozen(never_updated(transformation, job.variables.params))
        self.program = Program(traced, transformation, methods, tuple(probes))
        self._periods = [probe.period(timeline) for probe in self.program.probes]
        self._compiler_options = traced.blocks.compiler_options(layout, microbatches)
        self._has_phases = any(method.overrides("phase") for method in methods)
        for method in methods:
            if method.stage == Stage.AVERAGE and is_schedule_free(self.abstract_state):
                raise ConfigError(
                    "averages weights, as a schedule-free optimizer does. Keep one.", ("methods", method.name)
                )
        if sample is not None:
            self._check()
        self._in_flight: InFlight[jax.Array] = InFlight()
        self._latest: tuple[jax.Array | None, int] = (None, 0)

    @property
    def abstract_model(self) -> AbstractModel:
        return self.program.model

    @property
    def job(self) -> Job:
        return self.program.job

    @property
    def layout(self) -> Layout:
        return self.program.layout

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Arrays]:
        """The next state and the step's metrics, both still on the device."""
        self._meet(batch)
        done = self._steps_done(state) if self._has_phases else 0
        with self.layout.reading_batches():
            state, metrics, self.findings = self._train(state, batch, self.phase_at(done), self._numbers)
        self._latest = (state.step, done + 1)
        self._in_flight.add(metrics["loss/train/total"])
        return state, metrics

    def has_reading(self, step: int) -> bool:
        return any(step % period == 0 for period in self._periods)

    def reading(self, probe: Probe, step: int) -> Reading | None:
        """What the last call measured, if that was the step of this number and the probe was due."""
        index = self.program.probes.index(probe)
        return None if step % self._periods[index] else self.findings.readings[index]

    def init(self, seed: int, weights: Variables | None = None, *, stock: Variables | None = None) -> TrainState:
        """The state before the first update, created already sharded.

        `weights` replace some or all of its own, and `stock` those of the model before methods rewrite it.
        """
        return self._init(*self._first_arguments(seed), weights, stock)

    def init_in_place(self, seed: int, weights: Variables | None = None, stock: Variables | None = None) -> TrainState:
        """As `init`, but the state takes over the memory of the arrays given, so that they are never held twice."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return self._jit_init(donate_argnums=(2, 3))(*self._first_arguments(seed), weights, stock)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The shapes, types and shardings of the state."""
        shapes = jax.eval_shape(self._initial_state, shapes_of(self._given), np.uint32(0))
        return self.layout.abstract(shapes)

    def phase_at(self, step: int) -> Phase:
        """What fixes the program that runs after `step` updates."""
        return tuple(method.phase(step, self.job) for method in self.program.methods)

    def phases(self, start: int = 0) -> dict[Phase, int]:
        """Those from `start` on, each with a step that has it. Each is one compile. A long run is sampled."""
        end = max(self.job.timeline.total_steps if self._has_phases else 0, start + 1)
        stride = (end - start) // _SAMPLED_STEPS * 2 + 1  # an odd one meets both of two that alternate
        return {self.phase_at(step): step for step in [end - 1, *reversed(range(start, end, stride))]}

    def batch_size(self, step: int) -> int:
        """The rows to pass after `step` updates, where `make_step` was told the `batch_size`."""
        if (batches := self.job.timeline.batches) is None:
            raise ConfigError("was not passed to make_step.", ("batch_size",))
        return batches.size_at(step)

    def trace(self, batch: Batch, step: int = 0) -> jax.stages.Traced:
        """The program that runs after `step` updates, from shapes alone, to lower or inspect."""
        self._meet(batch)
        scalar = functools.partial(jax.ShapeDtypeStruct, (), sharding=self.layout.replicated)
        numbers = [scalar(dtype) for dtype, _ in self._hyperparameters]
        return self._train.trace(self.abstract_state, batch, self.phase_at(step), numbers)

    def try_out(self, batch: Batch, step: int = 0) -> None:
        """Runs the program for after `step` updates once, on a state of its own, to see that it fits in memory."""
        with self.layout.reading_batches():
            jax.block_until_ready(self._train(self.blank_state(), batch, self.phase_at(step), self._numbers))

    def blank_state(self) -> TrainState:
        """Zeros, to try a program on. Drawing a deep model's weights takes longer to compile than its step."""
        like = self.abstract_state
        return jax.jit(lambda: optax.tree.zeros_like(like), out_shardings=self._shardings)()

    def eval_variables(self, state: TrainState) -> Variables:
        """The weights to evaluate and export: the averaged ones, where a method keeps an average."""
        variables = self.job.skeleton.changing(Variables(averaged_params(state), state.buffers))
        changing = state.replace(buffers=variables.buffers)
        for method in self.program.methods:
            variables = method.eval_variables(variables, changing)
        return state.variables.replaced(variables)

    def finish(self, state: TrainState) -> TrainState:
        """The state to end on, also before the planned end. It is `state` itself unless a method has a say."""
        return functools.reduce(lambda state, m: m.finish(state, self.job), self.program.methods, state)

    def leaves_stale_statistics(self, *, stopped: bool = False) -> bool:
        """Whether the run should end with `with_fresh_statistics`: as planned, or `stopped` before that."""
        job, methods = self.job, self.program.methods
        hook = "leaves_stale_statistics"
        by_method = any(m.overrides(hook) if stopped else m.leaves_stale_statistics(job) for m in methods)
        return bool(job.skeleton.statistics) and (by_method or is_schedule_free(self.abstract_state))

    def with_fresh_statistics(self, state: TrainState, batches: Iterable[Batch]) -> TrainState:
        """`state`, with batch-norm statistics measured on training `batches` for the weights to evaluate."""
        variables = self.eval_variables(state)._replace(buffers=state.buffers)
        return state.replace(buffers=measure_statistics(self.abstract_model, variables, state.seed, batches))

    def model(self, state: TrainState) -> nnx.Module:
        """A model in eval mode with a copy of `eval_variables`, which outlives further steps."""
        variables = copy_of(self.eval_variables(state))
        with jax.transfer_guard("allow"):
            model = self.job.skeleton.merge(variables, jax.random.key(int(state.seed)))
        set_mode(model, train=False)
        drop_reference(model)
        return model

    @functools.cached_property
    def _shardings(self) -> TrainState:
        return jax.tree.map(lambda like: like.sharding, self.abstract_state)

    @functools.cached_property
    def _init(self) -> Any:
        return self._jit_init()

    def _first_arguments(self, seed: int) -> Any:
        require(0 <= seed < 2**32, "seed", "must lie between 0 and 2**32 - 1.")
        own = self._given, np.uint32(seed)
        return self.layout.distribute(own, self.layout.shardings(own))

    def _jit_init(self, **settings: Any) -> Any:
        # LLVM's fuller optimisation would take four times as long, for a program that runs once.
        on_cpu, unoptimized = self.layout.device.platform == "cpu", jax.config.values[_UNOPTIMIZED]
        options = {"xla_backend_optimization_level": 1} if on_cpu and not unoptimized else {}
        options = {**self.layout.compiler_options, **options}
        return jax.jit(self._initial_state, out_shardings=self._shardings, compiler_options=options, **settings)

    @functools.cached_property
    def _hyperparameters(self) -> list[Hyperparameter]:
        with self.layout.in_effect():
            return hyperparameters_of(self.program.optimizer, self.job.variables.params)

    @functools.cached_property
    def _numbers(self) -> list[jax.Array]:
        """Their values, on the devices."""
        values: Any = [np.asarray(value, dtype) for dtype, value in self._hyperparameters]
        with jax.ensure_compile_time_eval():  # the first call may be under a jit of the user's
            return self.layout.distribute(values)

    @functools.cached_property
    def _train(self) -> Any:
        def train_step(
            state: TrainState, batch: Batch, phase: Phase, numbers: list[jax.Array]
        ) -> tuple[TrainState, Arrays, Findings]:
            def run(model: AbstractModel) -> tuple[TrainState, Arrays, Findings]:
                arrays = dict(zip(self._hyperparameters, numbers, strict=True))
                optimizer = with_hyperparameters(self.program.optimizer, arrays)
                return dataclasses.replace(self.program, model=model, optimizer=optimizer).train(state, batch, phase)

            try:
                return run(self.abstract_model)
            except (NotImplementedError, TypeError, AssertionError):
                if not (self.abstract_model.fast_paths and has_gpu_kernels(self.layout.device)):
                    raise
            outputs = run(plain := dataclasses.replace(self.abstract_model, fast_paths=False))
            self.program = dataclasses.replace(self.program, model=plain)  # for the evaluations too
            warn(
                "The GPU's fused kernels have only a first derivative, and this step needs more. It runs without them."
            )
            return outputs

        outputs = (self._shardings, *[self.layout.replicated] * 2)
        return jax.jit(
            self.abstract_model.accelerated(train_step),
            static_argnums=2,
            donate_argnums=0,
            out_shardings=outputs,
            compiler_options=self._compiler_options,
        )

    @functools.cached_property
    def _given(self) -> tuple[Variables | None, dict[str, Any]]:
        """The weights and the methods' states that came ready-made."""
        states = {m.name: m.given_state() for m in self.program.methods if m.overrides("given_state")}
        return self.abstract_model.given, states

    def _initial_state(
        self, given: Any, seed: jax.Array, weights: Variables | None = None, stock: Variables | None = None
    ) -> TrainState:
        program = self.program
        variables = program.model.first_variables(given[0], seed, weights, stock)
        with at("optimizer"):
            opt_state = program.optimizer.init(variables.params)
        changing = program.job.skeleton.changing(variables)
        states = {m.name: m.init(changing) for m in program.methods if m.overrides("init") or m.overrides("judge")}
        state = TrainState(
            step=jnp.int32(0),
            seed=seed,
            params=variables.params,
            buffers=variables.buffers,
            opt_state=opt_state,
            methods=states | given[1],
            loss_scale=LossScale.initial() if program.job.precision == "fp16" else None,
            diverged_at=jnp.int32(0),
            amax_history=first_histories(self._fp8_layers) or None,
        )
        # A copy each, since steps donate these; and no weak types, which would compile the step twice.
        return jax.tree.map(lambda leaf: jnp.array(leaf, jax.typeof(leaf).dtype), state)

    def _meet(self, batch: Batch) -> None:
        """Without a sample, the first batch is when methods learn the job's shapes."""
        if self.job.sample is None:
            self.program = dataclasses.replace(self.program, model=self.abstract_model.with_sample(batch))
            self._check()

    def _check(self) -> None:
        job = self.job
        for method in self.program.methods:
            with at("methods", method.name):
                if method.overrides("criterion") and job.task.criterion is None:
                    raise ConfigError(
                        "needs to see outputs and targets. Give the Task a criterion(outputs, targets) "
                        "in place of its loss, or call the method's plain function in your loss."
                    )
                method.check(job)
                method.phase(0, job)
        self.abstract_model.check_layout()

    def _steps_done(self, state: TrainState) -> int:
        """Counted on the host. Only a state that this step did not just return is asked."""
        counter, done = self._latest
        return done if state.step is counter else int(jax.device_get(state.step))
