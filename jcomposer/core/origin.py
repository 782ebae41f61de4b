"""How a run's first state comes to be: built, rewritten and sharded inside one compiled program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from .batch import Batch
from .errors import ConfigError, at
from .job import Job
from .linen import LinenModel
from .method import Method
from .modes import InEval
from .modules import tensor_plan_of
from .random import named_key, traced_rngs
from .task import Task
from .timeline import Timeline
from .variables import Variables, split

__all__ = ["ModelSource", "Origin", "shapes_of"]

ModelSource = nnx.Module | linen.Module | Callable[[nnx.Rngs], nnx.Module]


@dataclass(frozen=True, eq=False)
class Origin:
    """A rewritten model that has shapes but no values yet, so that no device need ever hold all of it."""

    job: Job
    stock: Job  # the same before any rewrite
    given: Variables | None  # the weights of a model that came ready-made
    make: Callable[[Variables | None, jax.Array, Variables | None], Variables]  # from `given`, the seed, stock weights
    tensor_plan: dict[str, str]  # what its layers say about the tensor axis

    @classmethod
    def trace(
        cls,
        model: ModelSource,
        methods: Sequence[Method],
        task: Task,
        timeline: Timeline,
        sample: Batch | None,
        **facts: Any,
    ) -> "Origin":
        """`facts` are further fields of the `Job`."""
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
                        if isinstance(built, LinenModel):
                            raise ConfigError(
                                f"cannot rewrite a Linen module. Use {method.by_hand} in it, or an nnx model."
                            )
                        built = method.rewrite(built, named_key(key, method.name), job)
                        job = describe(built, before.in_eval)
            traced.append((job, before, tensor_plan_of(built)))
            return _widened(split(built)[1])

        jax.eval_shape(make, shapes_of(given), jax.ShapeDtypeStruct((), jnp.uint32), None)
        job, stock, tensor_plan = traced[0]
        return cls(job, stock, given, make, tensor_plan)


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
