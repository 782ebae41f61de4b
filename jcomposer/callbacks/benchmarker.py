"""How long a run would take, from a few steps of each of its programs."""

import bisect
import collections
import itertools
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.task.batch import Batch, count_rows
from ..core.task.losses import IGNORE_INDEX
from ..models import MaskedLanguageModeling
from ..utils.errors import ConfigError, at, require
from .callback import Callback
from .run import Run

__all__ = ["Benchmarker"]

_SAMPLED_STEPS = 20_000
_MASKED_SHARE = 0.15


class _Timing(NamedTuple):
    first_step: int
    steps: float
    batch_size: int
    step_seconds: float
    compile_seconds: float


class Benchmarker(Callback):
    """In place of training, times each phase of the methods on made-up batches, and logs `wall_clock_train`.

    The run then ends before its first step, so it saves nothing. Its weights are meaningless.

    Args:
        min_steps: How many steps to time in each phase.
        epoch_list: Epochs at which to time afresh, at each of `step_list`, even if no method changes there.
        all_epochs: Whether `epoch_list` holds them all.
    """

    def __init__(
        self,
        min_steps: int = 50,
        epoch_list: Sequence[int] = (0,),
        step_list: Sequence[int] = (0,),
        all_epochs: bool = False,
    ) -> None:
        require(min_steps >= 1, "min_steps", "must be 1 or more.")
        for key, listed in (("epoch_list", epoch_list), ("step_list", step_list)):
            require(min(listed, default=1) == 0, key, "must include 0, and no negative number.")
        self._min_steps, self._epochs, self._steps, self._all_epochs = min_steps, epoch_list, step_list, all_epochs

    def init(self, run: Run) -> None:
        with at("callbacks", "benchmarker"):
            if run.last_step is None:
                raise ConfigError("needs the run's length. Give max_duration in batches, or give the stream a limit.")
            self._end, epochs = run.last_step, self._epochs
            if self._all_epochs:
                epochs = range(self._end // run.timeline.steps(1) + 1)
            self._cuts = sorted({run.timeline.steps(epoch) + step for epoch in epochs for step in self._steps})

    def fit_start(self, run: Run) -> None:
        run.pause()
        run.is_rehearsal = True
        stride = (self._end - run.step) // _SAMPLED_STEPS * 2 + 1  # an odd one meets both of two phases that alternate
        sampled, plan = range(run.step, self._end, stride), run.timeline.batches
        stretches: dict[Hashable, list[int]] = collections.defaultdict(list)
        for done in sampled:
            size = plan and plan.size_at(done)
            stretches[run.train_step.phase_at(done), size, bisect.bisect(self._cuts, done)].append(done)
        if sampled:
            weight = (self._end - run.step) / len(sampled)
            _report(run, [self._time(run, steps, weight) for steps in stretches.values()])

    def _time(self, run: Run, steps: Sequence[int], weight: float) -> _Timing:
        """It trains the run's own state, since a second one may not fit beside it."""
        layout, shapes = run.train_step.layout, run.sample(steps[0])
        rows = count_rows(shapes)
        batch = layout.put(jax.tree.map(lambda x: x[layout.share(rows)], _made_up(run, shapes)), rows)

        def seconds(count: int) -> float:
            # Real step numbers, for a method that works only on some.
            counters = layout.distribute([np.int32(done) for done in itertools.islice(itertools.cycle(steps), count)])
            began = time.perf_counter()
            for counter in counters:
                run.adopt(run.train_step(run.state.replace(step=counter), batch)[0])
            jax.block_until_ready(run.state)
            return time.perf_counter() - began

        compiling = run.spent["compiling"]
        seconds(2)
        each = seconds(self._min_steps) / self._min_steps
        run.adopt(run.state.replace(step=layout.distribute(np.int32(run.step))))
        return _Timing(steps[0], len(steps) * weight, rows, each, run.spent["compiling"] - compiling)


def _made_up(run: Run, shapes: Batch) -> Batch:
    """Not zeros, which would read as padding, and would all go to one expert."""
    job, rng = run.train_step.job, np.random.default_rng(0)
    tokens = job.inspect(lambda model: getattr(model, "settings", {}).get("vocab_size", 2))

    def made_up(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        name = getattr(path[-1], "key", None) if path else None
        if name == "labels" and isinstance(job.task, MaskedLanguageModeling):
            return np.where(rng.random(like.shape) < _MASKED_SHARE, 1, IGNORE_INDEX).astype(like.dtype)
        if jnp.issubdtype(like.dtype, jnp.floating):
            return rng.random(like.shape, np.float32).astype(like.dtype)
        values = rng.integers(tokens, size=like.shape) if name == "input_ids" else name == "attention_mask"
        return np.full(like.shape, values, like.dtype)

    return jax.tree.map_with_path(made_up, shapes)


def _report(run: Run, timings: Sequence[_Timing]) -> None:
    training = sum(each.steps * each.step_seconds for each in timings)
    before = run.spent["starting"] + run.spent["compiling"]  # some programs were compiled while it started
    total = training + before
    samples = sum(each.steps * each.batch_size for each in timings)
    run.log({"throughput/step": samples / training, "wall_clock_train": total})
    run.log_table("benchmark", _Timing._fields, timings)
    lines = [f"{'from step':>10}{'steps':>10}{'batch':>8}{'ms a step':>12}{'compile':>10}"]
    for first, steps, rows, seconds, compile_seconds in timings:
        lines.append(f"{first:>10}{steps:>10.0f}{rows:>8}{1000 * seconds:>12.2f}{compile_seconds:>9.1f}s")
    lines.append(f"The run would take {total:,.1f}s ({total / 3600:.2f}h), with {before:.1f}s to start and compile.")
    run.note(
        "\n".join(
            [
                *lines,
                "That excludes loading data, evaluating and saving. Do not use this run's weights.",
            ]
        )
    )
