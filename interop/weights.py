"""A state dict as the first weights of a run."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jcomposer.checkpoint.selection import Selection
from jcomposer.core.model.abstract_model import AbstractModel
from jcomposer.core.model.job import Job
from jcomposer.core.model.layout import Layout
from jcomposer.core.model.variables import Variables
from jcomposer.core.step.state import TrainState
from jcomposer.core.step.step import Step
from jcomposer.core.timeline.clock import Clock
from jcomposer.core.timeline.timeline import Timeline
from jcomposer.layers.description import describe_layers

from .hazards import input_of
from .links import Link
from .mapping import Rules, shapes_of
from .matching import Match

__all__ = ["Weights", "put_sharded"]


@dataclass(frozen=True, eq=False)
class Weights:
    """A state dict for a run to start from.

    Attributes:
        fresh: The layers that start afresh, such as a head for other classes.
        unused: The modules that were left out of `weights`, since the model has no place for them.
    """

    source: str
    weights: Mapping[str, Any]
    fresh: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()

    @property
    def remark(self) -> str:
        lists = {"New": self.fresh, "Not used": self.unused}
        return " ".join(f"{kind}: {', '.join(names)}." for kind, names in lists.items() if names)

    def clock(self, timeline: Timeline) -> Clock | None:
        return None

    def first_state(self, step: Step, seed: int, selection: Selection, optimizer: Any = None) -> TrainState:
        return step.init_in_place(seed, **self.read(step.abstract_model, selection))

    def read(self, model: AbstractModel, selection: Selection) -> dict[str, Variables]:
        """Its arrays on the devices, as the argument of `init` that takes them."""
        job, match, chosen = self.choose(selection, model)
        like = job.variables.params | job.variables.buffers

        def put(name: str, x: np.ndarray) -> Any:
            frozen = model.job.variables.buffers.get(name, like[name])  # a rewrite may keep it in 16 bits
            return put_sharded(model.layout, name, np.asarray(x, frozen.dtype))

        read = match.read(chosen, put)
        given = Variables(*({name: read[name] for name in group if name in read} for group in job.variables))
        return {"weights" if job is model.job else "stock": given}

    def choose(self, selection: Selection, model: AbstractModel) -> tuple[Job, Match, dict[str, Link]]:
        """Weights of the stock architecture go in before its rewrites, and those of a rewritten one after."""
        matches = {
            job: Match.of(self.weights, job.inspect(describe_layers), shapes_of(job.variables), Rules())
            for job in dict.fromkeys([model.job, model.stock])
        }
        job, match = min(matches.items(), key=lambda pair: pair[1].misses)
        chosen = match.choose(dataclasses.replace(selection, ignored=[*selection.ignored, *self.fresh]), self.source)
        inputs, way = input_of(job.batch, job.task.input_key), "Load it with jcomposer.interop.from_torch, and pass"
        match.check_hazards(chosen, inputs.shape if inputs else (), way)
        return job, match, chosen


def put_sharded(layout: Layout, name: str, x: np.ndarray) -> Any:
    return layout.distribute({name: x}, layout.shardings({name: x}))[name]
