"""What the data sets of rows share: their files, their split, and batches of rows of like length."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ...utils.errors import ConfigError, JComposerError, at, printable, require, warn
from ..dataset import Dataset
from ..io.cache import Cache
from ..io.limits import check_rows
from ..io.rows import Record, at_place
from ..language.inputs import check_files, is_split, open_input
from ..language.token_rows import TokenRows
from ..language.tokenizer import Tokenizer, load_tokenizer
from ..language.tokenizer_files import absolute_name
from ..pipeline.holding_out import HOW_TO_HOLD_OUT, held_out
from ..pipeline.loader import Loader
from ..pipeline.source import Source

__all__ = ["Row", "Tabular", "records_of"]

_LEAST_SAVED = 8192  # positions in an epoch, which take a CPU about as long as one more compile


class Row(NamedTuple):
    """One example, before it is tokenised or decoded."""

    place: str
    inputs: tuple[Any, ...]
    label: Any = None


def records_of(
    files: Any, columns: Sequence[str], cache: Cache, splits: Sequence[str], advance: Callable[[int], Any] = bool
) -> Iterator[Record]:
    """The rows below the header, which is the first line that names one of the `columns`."""
    opened: Any = open_input(files, cache, splits)
    if not hasattr(opened, "rows"):
        problem = f"{opened.name} is not named as a table. Save it as a .csv, .tsv, .jsonl or .parquet file."
        raise JComposerError(printable(problem))
    wanted = {column.casefold() for column in columns}
    return opened.rows(advance, lambda names: not wanted.isdisjoint(map(str.casefold, names)))


@dataclass(frozen=True, eq=False)
class Tabular(Dataset):
    """Rows that are held in memory.

    Attributes:
        files: Files, folders, globs and URLs, or a Hugging Face data set.
        tokenizer: By default the model's.
        val_fraction: The share of each class that is the held-out split, chosen by `val_seed`.
        buckets: The most lengths that batches are padded to. Each is one compile.
        group_by_length: Whether shuffled training batches hold rows of one bucket.
        cache_dir: For copies of remote files.
    """

    files: Any
    _: KW_ONLY
    tokenizer: str | Path | None = None
    max_seq_length: int = 512
    val_fraction: float | None = None
    val_seed: int = 0
    buckets: int = 4
    group_by_length: bool = True
    cache_dir: Path | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", check_files(self.files))
        object.__setattr__(self, "tokenizer", self.tokenizer and absolute_name(self.tokenizer))
        self._expand_paths("cache_dir")
        require(self.max_seq_length >= 2, "max_seq_length", "must be 2 or more.")
        require(self.buckets >= 1, "buckets", "must be 1 or more.")
        require(self.val_fraction is None or 0 < self.val_fraction < 1, "val_fraction", "must lie between 0 and 1.")
        super().__post_init__()

    @property
    def columns(self) -> Sequence[str]:
        """Those that it reads."""
        raise NotImplementedError

    def for_model(self, tokenizer: str | None, masked: bool) -> Self:
        return dataclasses.replace(self, tokenizer=self.tokenizer or tokenizer)

    def loader(self, batch_size: int, seed: int, *, training: bool) -> Loader:
        loader = super().loader(batch_size, seed, training=training)
        grouped = self.group_by_length and training
        return dataclasses.replace(loader, most_buckets=self.buckets, group_by_length=grouped, least_saved=_LEAST_SAVED)

    def _records(self, train: bool) -> Iterator[Record]:
        held = ("test", "val") if self.split == "test" else ("val", "test")
        splits = ("train",) if train or self._is_carved(train) else held
        return records_of(self.files, self.columns, Cache(self.cache_dir), splits)

    def _rows(self, train: bool, parse: Callable[[str, Mapping[str, Any]], Row]) -> list[Row]:
        """All that the files hold."""
        rows = []
        for place, record in self._records(train):
            with at_place(place):
                rows.append(parse(place, record))
            check_rows(len(rows), "The table")
        return rows

    def _split(self, rows: list[Row], classes: np.ndarray, train: bool) -> list[Row]:
        """Rows with the same inputs stay on one side, or the model would be scored on what it has learnt."""
        if self.val_fraction and (train or self._is_carved(train)):
            keys = [self._key(row) for row in rows]
            held = {
                keys[row] for row in np.flatnonzero(held_out(keys, classes, self.val_fraction, self.val_seed, "row"))
            }
            rows = [row for row, key in zip(rows, keys, strict=True) if (key in held) != train]
            require(rows, "val_fraction", "leaves no row to train on, since the rows repeat each other.")
        return rows[: self.limit]

    def _key(self, row: Row) -> str:
        return ascii(row.inputs)

    def _is_carved(self, train: bool) -> bool:
        """Whether the held-out rows are a share of those for training."""
        return bool(self.val_fraction) and not train and not (self.split == "test" and is_split(self.files))

    def _tokenizer(self) -> Tokenizer:
        problem = "is needed, since the model brings none. Name one, such as google-bert/bert-base-uncased, or bytes."
        require(self.tokenizer, "tokenizer", problem)
        with at("tokenizer"):
            return load_tokenizer(str(self.tokenizer))

    def _tokens(
        self, data: dict[str, Any], rows: list[Row], train: bool, classes: dict[str, int], facts: dict[str, int]
    ) -> Source:
        tokenizer = self._tokenizer()
        source = _TableRows(
            data=data,
            size=len(rows),
            facts={"vocab_size": tokenizer.vocab_size, **facts},
            origin=rows[0].place.rpartition(", ")[0] or None,
            tokenizer=tokenizer,
            max_length=self.max_seq_length,
            places=[row.place for row in rows],
            classes=classes,
            is_held_out=not train,
        )
        if len(long := np.flatnonzero(source.row_lengths(np.arange(len(rows)), 0) >= self.max_seq_length)):
            problem = f"{len(long):,} of {len(rows):,} rows reach max_seq_length, {self.max_seq_length:,} tokens"
            warn(printable(f"{problem}, and lose what lies beyond. The first is {rows[long[0]].place}."))
        return source


@dataclass(frozen=True, eq=False, kw_only=True)
class _TableRows(TokenRows):
    is_held_out: bool

    def check_held_out(self, other: Source) -> None:
        # Hugging Face data sets have no name that would tell two apart.
        if isinstance(other, _TableRows) and other.is_held_out and self.origin and {*self.places} & {*other.places}:
            raise ConfigError(f"has rows that are also trained on. {HOW_TO_HOLD_OUT}", ("val_dataset",))
