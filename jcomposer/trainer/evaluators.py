"""Each evaluator's data, metrics and interval."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from ..config import Config, Evaluator
from ..core.batch import Batch
from ..core.clock import Interval
from ..core.errors import ConfigError, at, suggest, warn
from ..core.evaluation import Evaluation
from ..core.layout import Layout
from ..core.program import Program
from ..core.variables import Variables
from ..data import Loader
from ..data.loader import prefetch
from ..parallel import World
from .assembly import checked
from .diagnosis import explaining_mismatches, warn_of_pairs

__all__ = ["Examiner", "examiner_for"]

Watch = Callable[[Iterable[Batch]], Iterator[Batch]]


@dataclass(frozen=True, eq=False)
class Examiner:
    """An `Evaluator`, ready to run."""

    label: str
    loader: Loader
    evaluation: Evaluation
    interval: Interval
    layout: Layout
    asked_size: int | None = None  # the `eval_batch_size` that the user gave
    keys: tuple[str, ...] = ()  # of its results

    def resized(self, batch_size: int) -> "Examiner":
        plan = dataclasses.replace(self.loader.plan, size=batch_size)
        return dataclasses.replace(self, loader=dataclasses.replace(self.loader, plan=plan))

    def batches(self) -> Iterator[Batch]:
        return (item.batch for item in prefetch(self.loader.epoch(), self.layout.put))

    def __call__(self, variables: Variables, seed: jax.Array, watch: Watch = iter) -> dict[str, float]:
        return self.evaluation(variables, seed, watch(self.batches()))


def examiner_for(
    evaluator: Evaluator, config: Config, program: Program, world: World, *, scored: bool = True
) -> Examiner:
    """`scored` is false for data without targets, which is only predicted on."""
    label = evaluator.label or "eval"
    # One microbatch of training is known to fit in memory.
    asked = evaluator.eval_batch_size or config.eval_batch_size
    batch_size = asked or math.ceil((config.batch_size or 1) / program.job.microbatches)
    with at("val_dataset"):
        loader = evaluator.dataset.loader(batch_size, config.seed, training=False).spread(program.layout, world)
        if loader.source.endless:
            raise ConfigError("repeats for ever. Drop its .repeat(), or give it a limit.")
        metrics = _chosen_metrics(evaluator, program)
    evaluation = Evaluation(dataclasses.replace(program, prepare=loader.source.prepare), label, metrics)
    if not scored:
        whole = dataclasses.replace(loader, shuffle=False, plan=dataclasses.replace(loader.plan, drop_last=False))
        return Examiner(label, whole, evaluation, Interval(), program.layout)
    if loader.plan.drop_last:
        warn(f"drop_last may leave examples out of the evaluator '{label}'. Remove it to count each one.")
    with explaining_mismatches("val_dataset", loader.sample()):
        loader = checked(loader, program.job, "val_dataset")
        keys = tuple(evaluation.trace(loader.sample()).out_info)
    for name, function in evaluation.functions().items():
        with contextlib.suppress(KeyError):  # it reads an entry that only the evaluator's batches have
            warn_of_pairs(name, function, program.job)
    with at("eval_interval"):
        times = config.eval_interval if evaluator.eval_interval is None else evaluator.eval_interval
        interval = Interval.plan(times, program.job.timeline)
    return Examiner(label, loader, evaluation, interval, program.layout, asked, keys)


def _chosen_metrics(evaluator: Evaluator, program: Program) -> dict[str, Any]:
    metrics = dict(program.job.task.metrics if evaluator.metrics is None else evaluator.metrics)
    if evaluator.metric_names is None:
        return metrics
    chosen = set()
    for pattern in evaluator.metric_names:
        try:
            # Composer's CrossEntropy finds cross_entropy.
            found = {
                name for name in metrics for form in (name, name.replace("_", "")) if re.search(pattern, form, re.I)
            }
        except re.error as error:
            raise ConfigError(f"{pattern!r} is not a regular expression: {error}.", ("metric_names",)) from None
        if not found:
            raise ConfigError(f"{pattern!r} matches no metric. {suggest(pattern, metrics)}", ("metric_names",))
        chosen |= found
    return {name: metric for name, metric in metrics.items() if name in chosen}
