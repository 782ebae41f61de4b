"""What a callback sees of a run, and how it steers it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jax
from flax import nnx

from ..core.step.state import TrainState
from ..core.step.step import Step
from ..core.task.batch import Batch
from ..core.timeline.clock import Clock
from ..core.timeline.timeline import Timeline
from ..data.conventions import Conventions, with_heritage
from ..parallel import World
from ..utils.errors import JComposerError

__all__ = ["Run"]


@dataclass(eq=False)
class Run:
    """A live run.

    Attributes:
        last_step: The step that it will end on, unless it reads a stream for a number of epochs.
        metrics: The latest logged value of every key. Reading it never waits for a device.
        log: Adds `{key: number}` to the current step's record.
        log_table: Takes a name, the columns' names and the rows.
        log_images: Takes a name, images as NHWC, and optionally `masks`: `{name: classes as NHW}`.
        log_file: Takes a file, and optionally its `name`, for the trackers that keep files.
        note: Tells the user a line, and keeps it in `logs/run.log`.
        config: The resolved config as plain data, as in `config.yaml`.
        world: The processes. All of them must make the same exchanges.
        spent: This Trainer's seconds so far, by kind.
        sample: Gives the shapes of the batch after so many updates.
        keys: Those that the step and the evaluators log.
        tokenizer: The name of the run's tokenizer, if it has one.
        conventions: The classes, the preprocessing and the tokenizer that the model is trained with.
        batch: The current batch, on the devices. With several processes, each holds its share.
        evaluator: The label of the evaluator at work.
        preview: Gives so many rows of that evaluator's batch as the model gets them, and its outputs.
        error: The one that `out_of_memory` is about.
        is_rehearsal: Set it if the weights are not worth keeping. `fit_end` is then left out.
    """

    name: str
    folder: Path
    train_step: Step
    last_step: int | None
    metrics: Mapping[str, float]
    log: Callable[[Mapping[str, Any]], None]
    log_table: Callable[[str, Sequence[str], Sequence[Sequence[Any]]], None]
    log_images: Callable[..., None]
    log_file: Callable[..., None]
    note: Callable[[str], None]
    config: Mapping[str, Any]
    world: World
    spent: Mapping[str, float]
    sample: Callable[[int], Batch]
    keys: tuple[str, ...]
    tokenizer: str | None = None
    conventions: Conventions = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    batch: Batch = None
    evaluator: str | None = None
    preview: Callable[[int], tuple[Batch, Any]] | None = None
    error: BaseException | None = None
    is_rehearsal: bool = False
    requests: set[Literal["stop", "pause", "eval", "save", "check"]] = field(default_factory=set)
    _state: TrainState | None = None

    @property
    def step(self) -> int:
        """The number of updates done."""
        return self.clock.batch

    @property
    def has_logged(self) -> bool:
        """Whether `metrics` has this step's loss."""
        return self.metrics.get("time/batch") == self.step

    @property
    def timeline(self) -> Timeline:
        return self.train_step.job.timeline

    @property
    def state(self) -> TrainState:
        """Assign to it to replace it. The next step donates its arrays, so copy what you keep."""
        if self._state is None:
            raise JComposerError("The run has no state before the after_load event.")
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        def sharding(leaf: Any, like: jax.ShapeDtypeStruct) -> Any:
            if (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
                raise JComposerError(f"A new state must keep shapes and types, but {like} became {jax.typeof(leaf)}.")
            return like.sharding

        # A copy, since the caller's arrays are not ours to donate.
        step = self.train_step
        self._state = step.layout.distribute(state, jax.tree.map(sharding, state, step.abstract_state))

    @property
    def model(self) -> nnx.Module:
        """A copy of the model as it would be evaluated now."""
        return with_heritage(self.train_step.model(self.state), self.conventions, self.tokenizer)

    def stop(self) -> None:
        """Finishes the run after this step, with an evaluation and a checkpoint."""
        self.requests.add("stop")

    def pause(self) -> None:
        """Like `stop`, but the run goes on when it is started again."""
        self.requests.add("pause")

    def request_eval(self) -> None:
        self.requests.add("eval")

    def request_save(self) -> None:
        self.requests.add("save")

    def adopt(self, state: TrainState | None) -> None:
        """Takes a state that the step or a checkpoint made, with no check and no copy."""
        self._state = state
