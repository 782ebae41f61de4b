"""Loaded examples: arrays in memory, records to look up, or a stream."""

import os
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from ...core.fingerprint import HASHED_BYTES, fingerprint
from ...core.model.abstract_model import Prepare
from ...core.paths import path_name
from ...core.task.batch import Batch, count_rows
from ...utils.errors import JComposerError
from ..conventions import Conventions
from .generators import keeping_generators, seed_generators
from .order import Order, shuffled
from .padding import stacked

__all__ = [
    "ArraySource",
    "Extreme",
    "IndexedSource",
    "RecordSource",
    "Source",
    "StreamSource",
    "checked",
    "collate",
    "count_tokens",
    "is_padded",
    "is_shuffled",
    "source_of",
]

_ENDLESS = 2**40  # Grain gives what repeats for ever the length sys.maxsize, and a shard of it a share of that
_PROBED_EXAMPLES = 8


class Extreme(NamedTuple):
    """A batch of one example with the largest label or token id, and a function that tells where the files have it."""

    batch: Batch
    place: Callable[[], str]


@dataclass(frozen=True, eq=False)
class Source:
    """Examples, with what a run should know about them.

    Attributes:
        size: The number of examples, unless it is a stream of unknown length.
        prepare: What the device does to each batch, such as augmenting and normalising it.
        facts: Sizes that a model can take as defaults, such as `num_classes`.
        endless: Whether it is a stream that is known never to end.
        per_process: Whether it is only this process's part of a stream. None leaves that to be told from its content.
        origin: What errors call the files that it came from.
    """

    data: Any
    size: int | None
    prepare: Prepare | None = None
    facts: Mapping[str, int] = field(default_factory=dict)
    endless: bool = False
    per_process: bool | None = None
    origin: str | None = None

    def known(self) -> Batch:
        """The examples that are cheap to look at: all of them in memory, and otherwise the first few."""
        raise NotImplementedError

    def extremes(self) -> Sequence[Extreme]:
        """A model that has room for these has room for all, which then need not be read before training."""
        return ()

    @property
    def counts_tokens(self) -> bool:
        """Whether it knows how many tokens each row has, without reading it."""
        return False

    @property
    def sequences(self) -> tuple[str, ...]:
        """The entries that buckets cut. By default, all that are as long as `input_ids`."""
        return ()

    def labels(self) -> np.ndarray | None:
        """Those of all examples, where it has them without a read."""
        return None

    def fingerprint(self) -> str:
        """Changes when the known examples do, so that a run does not resume on other data."""
        return f"{'a stream of' if self.size is None else self.size} examples, {fingerprint(self.known())}"

    def checksum(self) -> str | None:
        """A digest of all its content, where that is cheap and `fingerprint` covers only a part."""
        return None

    @property
    def is_sampled(self) -> bool:
        """Whether its examples could change and leave both the fingerprint and the checksum as they are."""
        return False

    def conventions(self, *, training: bool) -> Conventions:
        """Those that a model learns from it in `training`, or else those that it relies on."""
        normalization = getattr(self.prepare, "normalization", None) or ()
        return {key: np.ravel(x).tolist() for key, x in zip(("mean", "std"), normalization, strict=False)}

    def check_held_out(self, other: "Source") -> None:
        """Warns of a source for evaluation that does not go with this one for training, as when they overlap."""

    def check_fills(self, batch_size: int) -> None:
        """May refuse a batch size that it has too few rows for, if it can explain that better than the loader."""


class IndexedSource(Source):
    """Examples that can be read in any order.

    Attributes:
        readers: How many batches are read at once, ahead of their use.
        probed: How many of the first examples are `known`.
    """

    readers: ClassVar[int] = 4
    probed: ClassVar[int] = _PROBED_EXAMPLES

    def known(self) -> Batch:
        return self._first

    @cached_property
    def _first(self) -> Batch:
        return self.take(np.arange(min(self.size or 0, self.probed)), epoch=0)

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        raise NotImplementedError

    def epoch_order(self, seed: int | None, epoch: int) -> Order | None:
        """Shuffled by the `seed`, if there is one. None is the rows' own order."""
        return None if seed is None else shuffled(self.size or 0, seed, epoch)

    def count_tokens(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """Each row's tokens without padding, told without reading it. By default, the mean of the known rows."""
        known = self.known()
        return np.full(len(rows), count_tokens(known) / count_rows(known))

    def row_lengths(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """Of the longest of each row's `sequences`."""
        return self.count_tokens(rows, epoch)

    @property
    def counts_tokens(self) -> bool:
        return type(self).count_tokens is not IndexedSource.count_tokens

    def batches(self, groups: Sequence[np.ndarray], share: Callable[[int], slice], epoch: int) -> Iterator[Batch]:
        """This process's `share` of each group of rows."""

        def read(index: int) -> Batch:
            rows = groups[index]
            return self.take(rows[share(len(rows))], epoch)

        if not self.readers:  # Grain takes half a second to load
            return map(read, range(len(groups)))
        import grain

        options = grain.ReadOptions(num_threads=self.readers, prefetch_buffer_size=2 * self.readers)
        return iter(grain.MapDataset.range(len(groups)).map(read).to_iter_dataset(options))


class ArraySource(IndexedSource):
    """Indexed a whole batch at a time, which is a hundred times cheaper than a record at a time."""

    readers: ClassVar[int] = 0

    def known(self) -> Batch:
        return self.data

    @property
    def is_sampled(self) -> bool:
        return any(array.nbytes >= HASHED_BYTES for array in jax.tree.leaves(self.data))

    def extremes(self) -> Sequence[Extreme]:
        if self.origin is None:  # a user's own arrays, which are all known
            return ()
        rows = self.data["label"].argmax(keepdims=True)
        return [Extreme(self.take(rows, epoch=0), lambda: f"{self.origin}, example {rows[0]}")]

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        return jax.tree.map(lambda array: array[rows], self.data)

    def count_tokens(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        return self._tokens[rows] if is_padded(self.data) else super().count_tokens(rows, epoch)

    @cached_property
    def _tokens(self) -> np.ndarray:
        mask = self.data["attention_mask"]
        return np.count_nonzero(mask.reshape(len(mask), -1), axis=1)


class RecordSource(IndexedSource):
    """A repeated `grain.MapDataset`, whose random transforms draw anew in each epoch."""

    @property
    def is_sampled(self) -> bool:
        return True

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        examples = [self.data[epoch * (self.size or 0) + int(row)] for row in rows]
        if any(example is None for example in examples):
            raise JComposerError("A filtered Grain dataset has no length. Pass dataset.to_iter_dataset() instead.")
        return collate(examples)


@dataclass(frozen=True, eq=False)
class _OwnRecords(RecordSource):
    """Anything with a length and an index. It may share one open file among its examples, so no threads read it."""

    seed: int = 0
    readers: ClassVar[int] = 0

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        examples = []
        with keeping_generators():
            for row in rows.tolist():
                seed_generators(self.seed, epoch, row)
                examples.append(self.data[row])
        return collate(examples)


class StreamSource(Source):
    """A `grain.IterDataset`, read in its own order."""

    def known(self) -> Batch:
        count = min(self.size or _PROBED_EXAMPLES, _PROBED_EXAMPLES)
        return collate([example for _, example in zip(range(count), self.data, strict=False)])

    @property
    def is_sampled(self) -> bool:
        return True

    def examples(self, epoch: int) -> Any:
        """An iterator with `get_state` and `set_state`."""
        return iter(self.data)


def source_of(data: Any, limit: int | None = None, seed: int = 0, **details: Any) -> Source:
    """The first `limit` examples of arrays, a Grain dataset, or anything with a length and an index."""
    if isinstance(data, Mapping | tuple) and any(map(_is_ragged, jax.tree.leaves(data, is_leaf=_is_list))):
        data = _as_records(data)
    if isinstance(data, Mapping | tuple) or hasattr(data, "__array__"):
        arrays = checked(jax.tree.map(lambda x: _as_array(x, limit), data, is_leaf=_is_list))
        return ArraySource(arrays, count_rows(arrays), **details)
    if isinstance(data, os.PathLike):
        raise JComposerError("A path does not say what it holds. Name its kind, as in {image_folder: {datadir: PATH}}.")

    import grain

    if isinstance(data, grain.MapDataset | grain.IterDataset) and _is_batched(data):
        raise JComposerError("This Grain dataset is batched. Remove .batch(): batch_size does that.")
    if isinstance(data, grain.MapDataset) and len(data) > _ENDLESS:
        stream = data.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        return StreamSource(stream, limit, endless=limit is None, **details)
    if isinstance(data, grain.IterDataset):
        return StreamSource(data, limit, **details)
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise JComposerError(
            f"A {type(data).__name__} cannot be resumed, so it cannot be used as a data set. "
            "Give a dict or tuple of arrays or a Grain dataset, or yield its examples in a torch IterableDataset."
        )
    if not len(data):
        raise JComposerError("The data set is empty. Give it at least one example.")
    if not isinstance(data, grain.MapDataset):
        return _OwnRecords(data, min(len(data), limit or len(data)), seed=seed, **details)
    if _is_redrawn(data):
        raise JComposerError(
            "This Grain dataset is a slice of a shuffled one, so each epoch would draw other examples, held-out "
            "ones too. Fix the split with dataset.slice(slice(start, stop), wrap_around=True)."
        )
    if limit and limit < len(data):
        data = data.slice(slice(limit), wrap_around=is_shuffled(data))
    return RecordSource(data.repeat(), len(data), **details)


def collate(examples: list[Any]) -> Batch:
    if not examples:
        raise JComposerError("The data set is empty. Give it at least one example.")
    if any(example is None for example in examples):
        raise JComposerError("An example is None. Leave it out of the data set.")
    try:
        plain = (dict(each) if isinstance(each, UserDict) else each for each in examples)  # as a tokenizer gives them
        return checked(jax.tree.map(stacked, *plain, is_leaf=_is_list))
    except ValueError as error:
        raise JComposerError(f"Examples differ in their keys or shapes ({error}). Pad them to one shape.") from None


def count_tokens(batch: Batch) -> int:
    """Tokens without the padding."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return 0
    mask = batch.get("attention_mask")
    return int(np.ma.count(batch["input_ids"]) if mask is None else np.count_nonzero(mask))


def is_padded(batch: Batch) -> bool:
    """Whether its rows may hold different numbers of tokens."""
    return isinstance(batch, Mapping) and "input_ids" in batch and "attention_mask" in batch


def _as_array(values: Any, limit: int | None) -> Any:
    if np.ma.is_masked(values):
        raise JComposerError("An array has masked values, which would be trained on. Fill them, or drop their rows.")
    try:
        array = np.asarray(values)
        if array.dtype == object and not _holds_text(array):  # as a data frame gives lists, or columns of mixed types
            array = np.asarray(array.tolist())
    except ValueError:
        raise JComposerError("The rows of a list differ in length. Pad them to one shape.") from None
    return array[:limit].astype(array.dtype.newbyteorder("="), copy=False) if array.ndim else values


def _is_ragged(column: Any) -> bool:
    is_listed = _is_list(column) or (getattr(column, "dtype", None) == np.dtype(object) and column.ndim == 1)
    if not (is_listed and len(column) and isinstance(column[0], list | np.ndarray)):
        return False
    return len({len(row) for row in column if hasattr(row, "__len__")}) > 1


def _as_records(columns: Any) -> list[Any]:
    lists, tree = jax.tree.flatten(columns, is_leaf=_is_list)
    checked(jax.tree.unflatten(tree, [np.empty(np.shape(x)[:1] if np.isscalar(x) else len(x), bool) for x in lists]))
    return [jax.tree.unflatten(tree, row) for row in zip(*lists, strict=True)]


def _holds_text(array: Any) -> bool:
    """Or dates."""
    if not isinstance(array, np.ndarray) or not array.ndim:
        return False
    return array.dtype.kind in "SUMm" or (array.dtype == object and any(isinstance(x, str) for x in array[:1].flat))


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _is_batched(dataset: Any) -> bool:
    return type(dataset).__name__.startswith("Batch") or any(map(_is_batched, dataset.parents))


def is_shuffled(dataset: Any) -> bool:
    if getattr(dataset, "_wrap_around", False):  # its parent stays in the first epoch
        return False
    return "Shuffle" in type(dataset).__name__ or any(map(is_shuffled, dataset.parents))


def _is_redrawn(dataset: Any) -> bool:
    """Grain passes the epoch through a slice, and shuffles anew in each."""
    if getattr(dataset, "_wrap_around", False):
        return False
    if type(dataset).__name__.startswith(("Slice", "Reindex")) and len(dataset) < len(dataset.parents[0]):
        return is_shuffled(dataset)
    return any(map(_is_redrawn, dataset.parents))


def checked(batch: Batch) -> Batch:
    """Refuses what JAX cannot take, or would change without a word."""
    arrays = {path_name(path): array for path, array in jax.tree.leaves_with_path(batch)}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.char in "OSUMmVg" or not array.ndim:
            fix = "A list of single examples goes in jcomposer.data.Examples(...)."
            fix = "Drop its text or dates, or encode them." if _holds_text(array) else fix
            raise JComposerError(f"'{name}' must be an array of numbers, with one row per example. {fix}")
        if not len(array):
            raise JComposerError(f"The data set is empty: '{name}' has no rows.")
        on_device = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind in "iu" and on_device != array.dtype and array.size:
            limits = np.iinfo(on_device)
            if array.min() < limits.min or array.max() > limits.max:
                raise JComposerError(
                    f"'{name}' holds integers beyond {on_device}, which JAX would wrap. Renumber them."
                )
    if len({len(array) for array in arrays.values()}) != 1:
        lengths = {name: len(array) for name, array in arrays.items()}
        raise JComposerError(f"Every array needs one row per example, but their lengths are {lengths}.")
    return batch
