"""The data that a search chooses on, which is never the job's own `val_dataset`."""

import dataclasses
import warnings
from typing import Any, NamedTuple

from ..compare.trials import needs_evaluations
from ..config import Config, Evaluator
from ..config.resolve import RunConfig, resolve
from ..data import Dataset
from ..data.datasets import LM
from ..data.pipeline.holding_out import Reserve
from ..data.pipeline.source import IndexedSource, Source, is_shuffled
from ..trainer.data import following
from ..trainer.weights import open_source
from ..utils.errors import JComposerError
from ..utils.keys import label_of

__all__ = ["HeldOut", "hold_out"]

_FEWEST_ROWS, _ENOUGH_ROWS, _MOST_ROWS = 10, 1000, 10_000


class HeldOut(NamedTuple):
    """Without a `reserve`, it is a data set that the user gave for the purpose."""

    evaluators: list[Evaluator]
    rows: int
    reserve: Reserve | None

    def applied_to(self, config: Config) -> Config:
        """The held-out rows follow the config's own data set, which a search may have changed."""
        if not self.reserve:
            return dataclasses.replace(config, val_dataset=self.evaluators)
        train = dataclasses.replace(resolve(config, ("train_dataset",)).train_dataset, reserve=self.reserve)
        held = dataclasses.replace(train, shuffle=None, drop_last=None)
        evaluators = [dataclasses.replace(each, dataset=held) for each in self.evaluators]
        return dataclasses.replace(config, train_dataset=train, val_dataset=evaluators)

    def check_same_rows(self, job: Config, changed: Config, path: str) -> None:
        """Scores on other examples would not compare."""

        def rows(config: Config) -> str:
            with warnings.catch_warnings(action="ignore"):
                resolved = resolve(config)
                return _as_scored(following(resolved, open_source(resolved)).train_dataset).fingerprint()

        if self.reserve and path.startswith("train_") and rows(job) != rows(changed):
            raise _cannot_split(f"changes with {path}")


def hold_out(job: Config, resolved: RunConfig, metric: str | None, given: Any) -> HeldOut:
    """It stands in for the evaluator that `metric` names, or else the first; or for all, if the job may heed any."""
    named = [each for each in resolved.val_dataset if each.label == label_of(metric or "")] or resolved.val_dataset[:1]
    likes = (resolved.val_dataset if needs_evaluations(resolved) else named) or [Evaluator(None)]
    evaluators = [dataclasses.replace(each, dataset=given, eval_interval=None) for each in likes]
    with warnings.catch_warnings(action="ignore"), job.locating_errors():  # a run says them
        config = following(resolved, open_source(resolved))
        if given is not None:
            return HeldOut(evaluators, _given_rows(config, dataclasses.replace(job, val_dataset=evaluators[0])), None)
        size = _splittable_rows(config.train_dataset, config.batch_size)
    reserve = Reserve(min(max(0.1, _ENOUGH_ROWS / size), 0.2, _MOST_ROWS / size))
    if (rows := int(reserve.rows(size, training=False).sum())) < _FEWEST_ROWS:
        raise _cannot_split(f"has only {size} rows")
    return HeldOut(evaluators, rows, reserve)


def _given_rows(config: RunConfig, with_given: Config) -> int:
    """Of a data set that is neither the one to train on nor one to confirm on."""

    def source(dataset: Dataset, *, training: bool = False) -> Source:
        return dataset.for_model(config.tokenizer, False).loader(1, 0, training=training).source

    given = source(resolve(with_given, ("val_dataset",)).val_dataset[0].dataset)
    others = [("val_dataset", source(each.dataset)) for each in config.val_dataset]
    for key, other in [*others, ("train_dataset", source(config.train_dataset, training=True))]:
        if other.fingerprint() == given.fingerprint():
            raise JComposerError(f"--held-out has the examples of {key}, so the search would fool itself. Name others.")
    return given.size or _MOST_ROWS


def _splittable_rows(dataset: Dataset, batch_size: int) -> int:
    """A row's number must mean the same example in every epoch, and in evaluation."""
    source = dataset.loader(batch_size, 0, training=True).source
    if not isinstance(source, IndexedSource) or not source.size:
        raise _cannot_split("is a stream")
    if isinstance(dataset, LM) and dataset.mix:
        raise _cannot_split("is a mix")
    if hasattr(data := getattr(dataset, "data", None), "batch_sampler"):
        raise _cannot_split("is a DataLoader, and not its data set")
    if hasattr(data, "parents") and is_shuffled(data):
        raise _cannot_split("shuffles itself")
    if not 0 <= (_as_scored(dataset).size or 0) - source.size <= 1:  # evaluation also reads the end of a text
        raise _cannot_split("has other rows in evaluation")
    return source.size


def _as_scored(dataset: Dataset) -> Source:
    """The training examples, as an evaluator reads them."""
    return dataclasses.replace(dataset, reserve=Reserve(1), shuffle=None).loader(1, 0, training=False).source


def _cannot_split(reason: str) -> JComposerError:
    problem = f"The search chooses on examples that it sets aside, and cannot do so: train_dataset {reason}."
    return JComposerError(f"{problem} Name other data to choose on with --held-out (held_out= in Python).")
