"""A model with shapes but no values yet, so that no device need ever hold all of it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from ...kernels.rewriting import with_kernels
from ...kernels.rows import Rows
from ...utils.errors import ConfigError, at, warn
from ..random import named_key, traced_rngs
from ..step.method import Method, arrange
from ..task.batch import Batch
from ..task.task import Task
from ..timeline.timeline import Timeline
from .batch_norms import guard_batch_norms
from .blocks import Blocks, Checkpointing
from .convolutions import guard_convolutions, refuse_unguarded
from .fast_paths import use_fast_paths
from .fp8 import use_fp8
from .job import Job
from .layout import Layout, Sharded
from .linen import LinenModel
from .lookups import look_up_in
from .modes import InEval, pass_mode, set_mode
from .modules import tensor_plan_of
from .precision import COMPUTE_TYPES, compute_in, follows_precision, resolve_precision
from .reference import add_reference, first_reference
from .variables import Arrays, Variables, split

__all__ = ["AbstractModel", "ModelSource", "Prepare", "shapes_of"]

ModelSource = nnx.Module | linen.Module | Callable[[nnx.Rngs], nnx.Module]
Prepare = Callable[[Batch, jax.Array | None], Batch]  # the key is None in evaluation
Make = Callable[[Variables | None, jax.Array, Variables | None], Variables]
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AbstractModel:
    """A model after the methods' rewrites, and how it is to run. Training and evaluation each hold one.

    Attributes:
        stock: The `job` before any rewrite.
        given: The weights of a model that came ready-made.
        make: The first weights, from `given`, a seed, and any weights that replace those of the stock model.
        prepare: What the device does to each batch before the model gets it.
    """

    job: Job
    stock: Job
    given: Variables | None
    make: Make
    layout: Layout
    blocks: Blocks
    prepare: Prepare | None
    fast_paths: bool

    @classmethod
    def trace(
        cls,
        model: ModelSource,
        task: Task,
        methods: Sequence[Method],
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
    ) -> "AbstractModel":
        """The arguments are those of `Step`."""
        layout = layout or Layout.single()
        layout = layout.deterministic() if deterministic else layout
        facts = {
            "microbatches": microbatches,
            "precision": resolve_precision(precision, layout.device),
            "normalization": getattr(prepare, "normalization", None),
        }
        sample = _prepared(sample, prepare)
        job, stock, given, make, tensor_plan = _rewritten(model, arrange(methods), task, timeline, sample, facts)
        if precision != "auto" and job.precision != "fp32" and not job.inspect(_follows_precision):
            warn(f"Every layer of this model sets its own dtype, so precision {precision} changes nothing in it.")
        with at("parallelism"):
            fitted = layout.fitted(job.variables, tensor_plan)
        blocks = job.inspect(lambda model: Blocks.find(model, fitted, activation_checkpointing, scan_layers))
        return cls(job, stock, given, make, fitted, blocks, prepare, fast_paths)

    def with_sample(self, batch: Batch) -> "AbstractModel":
        return dataclasses.replace(self, job=dataclasses.replace(self.job, sample=_prepared(batch, self.prepare)))

    def with_frozen(self, params: Collection[str]) -> "AbstractModel":
        """One in which the parts that came in eval mode stay so, where all their parameters are among `params`."""
        in_eval = self.job.in_eval._replace(chosen=self.job.in_eval.staying(self.job.variables.params, params))
        job = dataclasses.replace(self.job, in_eval=in_eval)
        return (
            dataclasses.replace(self, job=job, stock=job if self.stock is self.job else self.stock) if params else self
        )

    @property
    def variables(self) -> Variables:
        """Their shapes, types and shardings."""
        return self.layout.abstract(self.job.variables)

    def first_variables(
        self, given: Variables | None, seed: jax.Array, weights: Variables | None, stock: Variables | None
    ) -> Variables:
        """For use while tracing. XLA drops the drawing of those that `weights` or `stock` replace."""
        variables = self.make(given, seed, stock)
        weights = weights or Variables({}, {})
        variables = variables.replaced(weights)
        return self.layout.scatter(variables.replaced(first_reference(variables)).replaced(weights))

    def init(self, seed: int, weights: Variables | None = None, *, stock: Variables | None = None) -> Variables:
        """The first weights, created already sharded."""
        own = self.given, np.uint32(seed)
        shardings = jax.tree.map(lambda like: like.sharding, self.variables)
        first = jax.jit(self.first_variables, out_shardings=shardings)
        return first(*self.layout.distribute(own, self.layout.shardings(own)), weights, stock)

    def instantiate(
        self,
        variables: Variables,
        key: jax.Array,
        step: jax.typing.ArrayLike = 0,
        *,
        train: bool,
        frozen: Collection[str] = (),
        amax: Arrays | None = None,
    ) -> nnx.Module:
        """The model as compiled code runs it: with its weights gathered, its precision set and the fast paths in.

        The linear layers in `amax` run in 8 bits.
        """
        layout, skeleton = self.layout, self.job.skeleton
        weights = skeleton.weights(variables)
        dtype = COMPUTE_TYPES[self.job.precision]
        narrow = {name: weights[name].astype(dtype) for name in (self._narrowed if train else ())}
        gathered = self.blocks.gather_rest(variables, narrow, weights, layout)
        model = skeleton.merge(gathered, named_key(key, "model"), step)
        set_mode(model, train=train, eval_parts=self.job.eval_parts if train else ())
        if train:
            guard_batch_norms(model)
        pass_mode(model, train=train)
        compute_in(model, self.job.precision)
        is_split = layout.shards_weights or layout.shards("features") > 1
        if train and is_split and self.job.task.reads_tokens and self.job.precision != "fp32":
            look_up_in(model, dtype)
        if amax:
            use_fp8(model, amax)
        if self.fast_paths:
            use_fast_paths(model, layout)
        for _, layer in nnx.iter_modules(model):
            if isinstance(layer, Sharded):
                layer.layout = layout
        guard_convolutions(model, layout)
        self.blocks.arrange(model, weights, layout, frozen)
        return model

    @functools.cached_property
    def _narrowed(self) -> list[str]:
        """The weights that training casts before it gathers them, or stacks them for a scan."""
        if self.layout.shards_weights:
            return sorted(self.job.narrow_weights)
        return sorted(filter(self.blocks.owner, self.job.narrow_weights)) if self.blocks.scanned else []

    def accelerated(self, function: Callable[..., T]) -> Callable[..., T]:
        """For the whole of a function that is about to be jitted, so that the kernels see its gradients too."""
        if not self.fast_paths or self.layout.device.platform != "cpu":
            return function
        rows = Rows(self.layout.mesh, self.layout.axes.get("batch", ()))
        return functools.wraps(function)(lambda *args: with_kernels(lambda: function(*args), rows))

    def check_layout(self) -> None:
        def losses(variables: Variables, batch: Batch, key: jax.Array) -> Any:
            return self.job.task.losses(self.instantiate(variables, key, train=True), batch, key)

        if self.layout.shards("features") > 1:
            key = jax.eval_shape(jax.random.key, 0)
            refuse_unguarded(jax.make_jaxpr(losses)(self.job.variables, self.job.batch, key).jaxpr, self.layout)


def _rewritten(
    model: ModelSource,
    methods: Sequence[Method],
    task: Task,
    timeline: Timeline,
    sample: Batch | None,
    facts: dict[str, Any],
) -> tuple[Job, Job, Variables | None, Make, dict[str, str]]:
    """Also returns what the layers say about the tensor axis. `facts` are further fields of the `Job`."""
    skeleton, given = split(model) if isinstance(model, nnx.Module) else (None, None)
    traced: list[tuple[Job, Job, dict[str, str]]] = []

    def describe(built: nnx.Module, in_eval: InEval) -> Job:
        skeleton, variables = split(built)
        return Job(task, timeline, skeleton, shapes_of(_widened(variables)), sample, in_eval=in_eval, **facts)

    @jax.jit  # so that one trace serves for the shapes and, later, for the values
    def make(given: Variables | None, seed: jax.Array, stock: Variables | None) -> Variables:
        key = named_key(jax.random.key(seed), "init")
        built = skeleton.merge(given, key) if skeleton and given else _build(model, key, task, sample)
        if stock:
            bones, own = split(built)
            typed = jax.tree.map(lambda new, old: new.astype(old.dtype), own.replaced(stock), _widened(own))
            built = bones.merge(typed, key)
        job = before = describe(built, InEval.of(built))
        for method in methods:
            if method.overrides("rewrite"):
                with at("methods", method.name):
                    if isinstance(built, LinenModel) and method.by_hand:
                        raise ConfigError(
                            f"cannot rewrite a Linen module. Use {method.by_hand} in it, or an nnx model."
                        )
                    built = method.rewrite(built, named_key(key, method.name), job)
                    job = describe(built, before.in_eval)
        if task.needs_reference:
            add_reference(built)
            job = describe(built, before.in_eval)
        traced.append((job, before, tensor_plan_of(built)))
        return _widened(split(built)[1])

    jax.eval_shape(make, shapes_of(given), jax.ShapeDtypeStruct((), jnp.uint32), None)
    job, stock, tensor_plan = traced[0]
    return job, stock, given, make, tensor_plan


def _follows_precision(model: nnx.Module) -> bool:
    return any(follows_precision(layer) for _, layer in nnx.iter_modules(model))


def _prepared(sample: Batch | None, prepare: Prepare | None) -> Batch | None:
    shapes = shapes_of(sample)
    if sample is None or prepare is None:
        return shapes
    return jax.eval_shape(lambda batch: prepare(batch, jax.random.key(0)), shapes)


def _build(factory: Any, key: jax.Array, task: Task, sample: Batch | None) -> nnx.Module:
    with at("model"):
        model = factory(traced_rngs(key)) if callable(factory) and not isinstance(factory, linen.Module) else factory
        if isinstance(model, linen.Module):
            if sample is None:
                raise ConfigError("a Linen module gets its shapes from a batch. Pass one as sample=.")
            model = LinenModel(model, nnx.Rngs(key))
            model.eval()  # so that this call only creates the variables
            task.losses(model, jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), sample), key)
            model.train()
        if not isinstance(model, nnx.Module):
            raise ConfigError(f"expected a Flax module, not a {type(model).__name__}.")
    return model


def _widened(variables: Variables) -> Variables:
    """Next to 1, bfloat16 rounds away any update below 0.002. So what trains is kept in 32 bits at least."""
    params = {name: x.astype(jnp.promote_types(x.dtype, jnp.float32)) for name, x in variables.params.items()}
    return variables._replace(params=params)


def shapes_of(tree: Any) -> Any:
    """Shapes and types as a compiled program would see them."""

    def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype)

    return jax.tree.map(shape_of, tree)
