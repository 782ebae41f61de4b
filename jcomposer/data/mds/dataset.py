"""The `streaming` data set and its settings."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.task.batch import TARGET_NAMES, find_target
from ...storage import Location, locate
from ...utils.errors import ConfigError, JComposerError, at, printable, require, warn
from ..conventions import Conventions
from ..io.bounded_cache import BoundedCache, parse_limit
from ..io.cache import Cache
from ..io.limits import MOST_CLASSES
from ..language.tokenizer import load_tokenizer
from ..language.tokenizer_files import absolute_name
from ..pipeline.source import Source
from ..vision.class_index import read_class_index
from ..vision.image_dataset import ImageDataset
from ..vision.image_source import available_workers
from ..vision.images import ImagePipeline
from .fields import Fields, choose_fields
from .index import find_indexes, holds_splits, read_shards
from .order import SHUFFLED_SHARDS
from .samples import Samples
from .source import SampleSource

__all__ = ["Streaming"]

_MOST_SCANNED = 2**28  # bytes of a set on a disk, whose labels are all read at the start


@dataclass(frozen=True, eq=False)
class _Placed:
    """A base of its own makes these the first arguments."""

    remote: Path | str | None = None
    local: Path | str | None = None


@dataclass(frozen=True, eq=False)
class Streaming(ImageDataset, _Placed):
    """MDS shards of any columns. Pictures are cropped as `ImageFolder`'s are, and a `text` is tokenised.

    Attributes:
        remote: The folder or URL of the set, or of its splits.
        local: Where to keep copies of its shards. Without `remote`, it is the set itself.
        columns: Those to read, as a list or by their names in a batch. By default, all that a model can take.
        cache_limit: The most that those copies may take, such as `50GB`. By default, half of the free space.
        shuffled_shards: How many shards are shuffled together, and so are in use at a time.
        val_fraction: The share at the end of the training samples that is the held-out split.
        num_classes: By default it is counted, if the set is small and on a disk.
        class_index: Numbers for labels that are names, or a JSON file of them.
        tokenizer: By default the model's, or else `bytes`.
        seq_len: The tokens that each text is cut or padded to.
    """

    _: KW_ONLY
    columns: Mapping[str, str] | Sequence[str] | None = None
    cache_limit: int | str | None = None
    shuffled_shards: int = SHUFFLED_SHARDS
    val_fraction: float | None = None
    num_classes: int | None = None
    class_index: Path | str | Mapping[str | int, int] | None = None
    tokenizer: str | Path | None = None
    seq_len: int = 512

    def __post_init__(self) -> None:
        require(self.remote or self.local, "remote", "is required, unless local holds the shards.")
        if self.remote:
            object.__setattr__(self, "remote", locate(self.remote, "remote").local or self.remote)
        if self.local:
            require(locate(self.local, "local").local, "local", "must be a folder on a disk. Give a URL as remote.")
        if self.tokenizer:
            object.__setattr__(self, "tokenizer", absolute_name(self.tokenizer))
        self._expand_paths("local", "class_index")
        parse_limit(self.cache_limit)
        require(self.shuffled_shards >= 1, "shuffled_shards", "must be 1 or more.")
        require(self.val_fraction is None or 0 < self.val_fraction < 1, "val_fraction", "must lie between 0 and 1.")
        count = 1 if self.num_classes is None else self.num_classes
        require(1 <= count <= MOST_CLASSES, "num_classes", f"must be 1 to {MOST_CLASSES:,}.")
        require(self.seq_len >= 2, "seq_len", "must be 2 or more.")
        require(not self.skip_damaged, "skip_damaged", "would read every shard before training. Leave it out.")
        super().__post_init__()

    def samples(self, train: bool = True) -> Samples:
        """The whole of a split, as a sequence of dicts with each column's own values."""
        return self._open(train)[0]

    def for_model(self, tokenizer: str | None, masked: bool) -> "Streaming":
        if not (fields := self._fields(self._any_split)).text:
            return self
        problem = "has only text, and hides none of it for a masked language model. Use the data set lm."
        require(not masked or fields.arrays, "streaming", problem)
        return dataclasses.replace(self, tokenizer=self.tokenizer or tokenizer or "bytes")

    def inherited(self, trained: Conventions) -> dict[str, Any]:
        settings = super().inherited(trained)
        return settings if settings and self._fields(self._any_split).image else {}

    def class_names(self, training: bool) -> Sequence[str]:
        labels = self._labels(self._fields(self._open(self.takes_train_split(training))[0]))
        return sorted({label for label in labels if isinstance(label, str)})

    def conventions(self, source: Source, *, training: bool) -> Conventions:
        return (
            super().conventions(source, training=training) if source.prepare else source.conventions(training=training)
        )

    def read(self, train: bool) -> SampleSource:
        samples, is_carved = self._open(train)
        rows = range(len(samples))
        if is_carved:
            kept = len(rows) - round((self.val_fraction or 0) * len(rows))
            require(
                0 < kept < len(rows), "val_fraction", f"splits the {len(rows):,} samples so that one part is empty."
            )
            rows = rows[:kept] if train else rows[kept:]
        fields = self._fields(samples)
        self._refuse_idle_settings(fields)
        fields.classes, count = self._classes(fields, train)
        tokenizer = load_tokenizer(self.tokenizer or "bytes") if fields.text else None
        facts = {"num_classes": count, "vocab_size": tokenizer and tokenizer.vocab_size}
        return SampleSource(
            data=fields,
            size=len(rows[: self.limit]),
            start=rows.start,
            prepare=ImagePipeline(255, tuple(self.setting("mean")), tuple(self.setting("std")))
            if fields.image
            else None,
            facts={key: value for key, value in facts.items() if value},
            origin=str(self._indexes[0]),
            cropping=self.cropping(training=False),
            upright=self.exif_orientation,
            workers=available_workers() if self.num_workers is None else self.num_workers,
            tokenizer=tokenizer,
            seq_len=self.seq_len,
            is_held_out=not train,
        )

    @property
    def _any_split(self) -> Samples:
        return self._samples(("train", "val", "test") if self.takes_train_split(True) else ("val", "test", "train"))

    @functools.cached_property
    def _indexes(self) -> tuple[Location, dict[str, Location]]:
        folder = locate(self.remote or self.local or "", "remote")
        if not (indexes := find_indexes(folder)):
            raise JComposerError(printable(f"Found no index.json in {folder}, or below it. Check the path."))
        return folder, indexes

    def _open(self, train: bool) -> tuple[Samples, bool]:
        """The samples, and whether `val_fraction` divides them."""
        if train or not holds_splits(self._indexes[1]) or (self.val_fraction and self.split != "test"):
            return self._samples(("train",)), bool(self.val_fraction)
        return self._samples(("test", "val") if self.split == "test" else ("val", "test")), False

    def _samples(self, splits: Sequence[str]) -> Samples:
        copies = bool(self.remote and self.local and self.remote != self.local)
        cache = BoundedCache(Cache(self.local if copies else None).folder, parse_limit(self.cache_limit))
        return Samples(read_shards(*self._indexes, splits), cache, self.shuffled_shards, in_place=not copies)

    def _fields(self, samples: Samples) -> Fields:
        return choose_fields(samples, self.columns, TARGET_NAMES)

    def _refuse_idle_settings(self, fields: Fields) -> None:
        idle: dict[str, Any] = {} if fields.image else {**self.usual, "resize_size": None}
        for key, usual in idle.items():
            problem = "is for one column of the type jpeg, png or pil, but these samples have none, or several."
            require(getattr(self, key) is None or np.array_equal(getattr(self, key), usual), key, problem)

    def _classes(self, fields: Fields, train: bool) -> tuple[dict[str, int], int | None]:
        """Numbers by name, and how many there are, as far as either can be told."""
        if (index := self.class_index) is not None:
            with at("class_index"):
                classes = read_class_index(index if isinstance(index, Mapping) else Path(index))
            return classes, self.num_classes or 1 + max(classes.values())
        labels = self._labels(fields)
        if train and len(fields.samples.shards) > self.shuffled_shards and _is_sorted(labels):
            warn("The samples are sorted by label, so a batch holds few classes. Raise shuffled_shards.")
        classes = {name: number for number, name in enumerate(sorted({x for x in labels if isinstance(x, str)}))}
        return classes, self.num_classes or len(classes) or (int(max(labels)) + 1 if labels else None)

    def _labels(self, fields: Fields) -> list[Any]:
        """Each sample's class, by number or by name, where that is cheap to tell."""
        shards, name = fields.samples.shards, ""
        with contextlib.suppress(ConfigError):
            name = fields.columns[str(find_target(fields.columns))]
        if name not in fields.arrays.values() or not shards[0].file.local:
            return []
        first = fields.samples.values(name, np.arange(1))[0]
        is_needed = isinstance(first, str) or (isinstance(first, int | np.integer) and not self.num_classes)
        is_small = sum(shard.size for shard in shards) <= _MOST_SCANNED
        return Samples(shards, cache=None).column(name) if is_needed and is_small else []


def _is_sorted(labels: list[Any]) -> bool:
    runs = sum(1 for _ in itertools.groupby(labels))
    return 1 < runs == len(set(labels)) < len(labels) / 2
