"""What every data set takes, and how it becomes a loader."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..core.task.task import Task
from ..core.timeline.batch_plan import BatchPlan
from ..utils.errors import ConfigError, require
from ..utils.validation import expand_path, validate_arguments
from .conventions import Conventions, class_index_for
from .pipeline.holding_out import Reserve
from .pipeline.loader import Loader
from .pipeline.source import Source, StreamSource

__all__ = ["Dataset"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """What every data set takes. A setting left out follows from its use, for training or evaluation.

    Attributes:
        split: `train`, or the held-out one under any of its names.
        shuffle: Whether each epoch has an order of its own. A stream keeps its order.
        limit: Only the first so many examples. It gives a stream its length.
        drop_last: Whether a short last batch is left out of an epoch.
        reserve: Set by `tune`, for the examples that it chooses on.
    """

    split: Literal["train", "val", "validation", "test"] | None = None
    shuffle: bool | None = None
    limit: int | None = None
    drop_last: bool | None = None
    reserve: Reserve = dataclasses.field(default=Reserve(), repr=False)

    internal: ClassVar[tuple[str, ...]] = ("reserve",)
    # The settings that follow the model if they are left out, with their values where it tells none.
    usual: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self) -> None:
        require(self.limit is None or self.limit >= 1, "limit", "must be 1 or more.")

    def _expand_paths(self, *keys: str) -> None:
        """Makes these settings absolute, where they are paths."""
        for key in keys:
            if isinstance(path := getattr(self, key), str | os.PathLike):
                object.__setattr__(self, key, expand_path(path, key))

    def read(self, train: bool) -> Source:
        """The training split, or the held-out one."""
        raise NotImplementedError

    def for_model(self, tokenizer: str | None, masked: bool) -> "Dataset":
        """With the settings that were left out and follow from the model: its tokenizer, and whether it fills masks."""
        return self

    @property
    def default_task(self) -> str | None:
        """The name of the task that its settings choose. None leaves that to the model."""
        return None

    def for_task(self, task: Task | None) -> "Dataset":
        """With its labels in the form that the task takes."""
        return self

    def class_names(self, training: bool) -> Sequence[str]:
        """Those that its setting `class_index` numbers, if it has one."""
        return ()

    def inherited(self, trained: Conventions) -> dict[str, Any]:
        """The settings that were left out, as the model was `trained` with them."""
        left_out = {key: trained[key] for key in self.usual if key in trained and getattr(self, key) is None}
        return {key: x for key, x in left_out.items() if key not in ("mean", "std") or len(x) == 3}

    def following(self, trained: Conventions, *, training: bool, of_all: bool = False) -> "Dataset":
        """With the model's preprocessing and its numbers for the classes, wherever these were left out.

        Args:
            of_all: Whether the numbers are taken only if it has all the model's classes.
        """
        settings = self.inherited(trained)
        is_open = trained.get("classes") and getattr(self, "class_index", ()) is None
        if is_open and (index := class_index_for(self.class_names(training), trained, of_all=of_all)):
            settings["class_index"] = index
        try:
            return dataclasses.replace(self, **validate_arguments(type(self), settings)) if settings else self
        except ConfigError as error:
            error.problem += " This value came with the model. Set another one on the data set."
            raise

    def setting(self, key: str) -> Any:
        """One of the `usual` ones, as it applies."""
        return self.usual[key] if getattr(self, key) is None else getattr(self, key)

    def conventions(self, source: Source, *, training: bool) -> Conventions:
        """Those of its `source`, and what only it knows."""
        return source.conventions(training=training)

    def takes_train_split(self, training: bool) -> bool:
        return (training or bool(self.reserve.share)) if self.split is None else self.split == "train"

    def source(self, seed: int, *, training: bool) -> Source:
        """The examples for this use. A data set that augments on the host overrides it."""
        return self.read(self.takes_train_split(training))

    def loader(self, batch_size: int, seed: int, *, training: bool) -> Loader:
        source = self.source(seed, training=training)
        require(
            not (self.shuffle and isinstance(source, StreamSource)),
            "shuffle",
            "cannot reorder a stream. Shuffle it in Grain.",
        )
        plan = BatchPlan(batch_size, source.size, drop_last=training if self.drop_last is None else self.drop_last)
        if plan.drop_last:
            source.check_fills(batch_size)
        loader = Loader(source, plan, shuffle=training if self.shuffle is None else self.shuffle, seed=seed)
        return loader.apart_from(self.reserve, training=training)
