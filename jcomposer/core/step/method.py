"""The protocol of speed-up methods: pure hooks, of which a method overrides the few it needs."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ...utils.errors import ConfigError, at
from ...utils.hooks import check_hooks
from ...utils.validation import is_own_dataclass
from ..arguments import TakesSettings
from ..model.job import Job
from ..model.variables import Arrays, Variables
from ..task.batch import Batch
from ..task.task import Criterion, Loss
from ..timeline.timeline import Timeline
from .health import Verdict
from .state import TrainState

__all__ = ["Context", "Gradient", "Method", "SearchSpace", "Stage", "arrange", "plan_timeline"]

Gradient = Callable[[Arrays], tuple[Any, Arrays]]  # params -> (aux, grads), like jax.value_and_grad
SearchSpace = Mapping[str, Sequence[Any]]


class Stage(IntEnum):
    """Methods run by stage and then by name, so the order of a config's list never matters."""

    REWRITE = 0
    SELECT = 100
    AUGMENT = 200
    MIX = 300
    RESIZE = 400
    DEFAULT = 500
    AVERAGE = 600


@dataclass(frozen=True)
class Context:
    """What a hook inside the step is given."""

    job: Job
    step: jax.Array  # updates done before this one
    key: jax.Array  # this method's own, new for each step, and in the loss hooks for each microbatch
    phase: Any  # what the method's `phase` returned: a Python value, fixed for this compile
    state: Any  # what the method's `init` or last `update` returned
    logged: Arrays = field(repr=False)

    @property
    def progress(self) -> jax.Array:
        """The fraction of the run that is done."""
        return self.job.timeline.traced_progress(self.step)

    def log(self, name: str, value: jax.typing.ArrayLike) -> None:
        """Adds a scalar to the step's metrics. From a loss hook, it is averaged over microbatches."""
        self.logged[name] = jnp.asarray(value, jnp.float32)


@dataclass(frozen=True)
class Method(metaclass=TakesSettings):
    """A speed-up method: a frozen dataclass of its settings. Hooks are listed in the order they run."""

    name: ClassVar[str]  # names its state in checkpoints and seeds its keys; by default from the class
    stage: ClassVar[int] = Stage.DEFAULT
    renamed: ClassVar[Mapping[str, str]] = {}  # old names of arguments, and their new ones
    conflicts: ClassVar[Mapping[str, str]] = {}  # the methods that it cannot be combined with, and why
    by_hand: ClassVar[str] = "its layers"  # what a Linen model uses in place of the rewrite, if it needs to
    notice: ClassVar[str] = ""  # what the trainer says when it starts

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Method, hook)

    @classmethod
    def search_space(cls, job: Job) -> SearchSpace | None:
        """For `tune`: the values to try for its arguments, the likeliest first. None if it does not suit the job."""
        return None

    # Once, before the first step.

    def timeline(self, timeline: Timeline) -> Timeline:
        """The run's plan, with another length or other batch sizes."""
        return timeline

    def rewrite(self, model: nnx.Module, key: jax.Array, job: Job) -> nnx.Module:
        """A changed copy of the model. It is traced, so weights have shapes but no values."""
        return model

    def optimizer(self, optimizer: optax.GradientTransformation, job: Job) -> optax.GradientTransformation:
        return optimizer

    def init(self, variables: Variables) -> Any:
        """The method's own state: a pytree that is sharded and saved with the rest."""
        return None

    def given_state(self) -> Any:
        """In place of `init`, a state that exists already, such as a teacher's weights."""
        return None

    def check(self, job: Job) -> None:
        """Raises `ConfigError` if the method makes no sense for this job."""

    # On the host, before each step.

    def phase(self, step: int, job: Job) -> Hashable:
        """A small value that fixes shapes. Each new one costs a compile, so keep to a handful."""
        return None

    # Inside the step.

    def select(self, context: Context, batch: Batch, loss: Callable[[Batch], jax.Array]) -> Batch:
        """The rows to train on. `loss` scores each row of a batch, and changes nothing."""
        return batch

    def batch(self, context: Context, batch: Batch) -> Batch:
        """The global batch, before it is split into microbatches."""
        return batch

    def trainable(self, context: Context, names: frozenset[str]) -> frozenset[str]:
        """The parameters to differentiate in this phase. The rest, and their moments, stay as they are."""
        return names

    def criterion(self, context: Context, criterion: Criterion) -> Criterion:
        """Wraps the task's `(outputs, targets) -> losses`."""
        return criterion

    def loss(self, context: Context, loss: Loss) -> Loss:
        """Wraps the task's `(model, batch, key) -> losses`."""
        return loss

    def gradient(self, context: Context, gradient: Gradient) -> Gradient:
        """Wraps the gradient over all microbatches."""
        return gradient

    def judge(self, context: Context, verdict: Verdict, grads: Arrays) -> tuple[Verdict, Any]:
        """May find a step bad, or excuse a bad one, which is then skipped. It also returns its own next state."""
        return verdict, context.state

    def update(self, context: Context, state: TrainState) -> TrainState:
        """Sees the state after the optimizer, and keeps its own in it with `with_state`."""
        return state

    # On the host, after the last step.

    def finish(self, state: TrainState, job: Job) -> TrainState:
        """The state that the run ends on. A callback may end it at any step."""
        return state

    # Before evaluation and export.

    def eval_variables(self, variables: Variables, state: TrainState) -> Variables:
        return variables

    def leaves_stale_statistics(self, job: Job) -> bool:
        """Whether the run ends on weights that its batch-norm statistics were not measured with."""
        return False

    def with_state(self, state: TrainState, own: Any) -> TrainState:
        return state.replace(methods={**state.methods, self.name: own})


_HOOKS = {name for name, x in vars(Method).items() if callable(x) and name[0] != "_"} - {"overrides", "with_state"}


def arrange(methods: Iterable[Method]) -> tuple[Method, ...]:
    """Methods in the order that they run."""
    listed = list(methods)
    for index, method in enumerate(listed):
        if not isinstance(method, Method):
            raise ConfigError(f"{method!r} is not a Method, such as MixUp().", ("methods", index))
        with at("methods", index):
            _check_class(method)
        if any(method.name == earlier.name for earlier in listed[:index]):
            raise ConfigError(f"{method.name} is listed twice. Keep one.", ("methods", index))
    for index, method in enumerate(listed):
        if other := next((other.name for other in listed if other.name in method.conflicts), None):
            problem = f"{method.name} cannot be combined with {other}: {method.conflicts[other]}. Keep one."
            raise ConfigError(problem, ("methods", index))
    return tuple(sorted(listed, key=lambda method: (method.stage, method.name)))


def _check_class(method: Method) -> None:
    maker = next(kind for kind in type(method).__mro__ if "__init__" in vars(kind))
    if not is_own_dataclass(maker):  # a run could not tell when its settings change
        raise ConfigError(f"{maker.__name__} has its own __init__. Make its settings fields of a frozen dataclass.")
    check_hooks(method, Method, _HOOKS, strict=True)


def plan_timeline(timeline: Timeline, methods: Iterable[Method]) -> Timeline:
    for method in arrange(methods):
        with at("methods", method.name):
            timeline = method.timeline(timeline)
    return timeline
