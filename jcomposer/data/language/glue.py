"""The eight tasks of GLUE (Wang et al. 2018, arXiv:1804.07461), tokenised into memory."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ...core.fingerprint import fingerprint
from ...core.task.batch import Batch
from ...utils.errors import ConfigError, at, require, warn
from ..conventions import Conventions
from ..dataset import Dataset
from ..pipeline.loader import Loader
from ..pipeline.source import Extreme, IndexedSource, Source
from ..vision.class_index import read_class_index
from .glue_files import GLUE_TASKS, Table, read_glue
from .tokenizer import Tokenizer, load_tokenizer
from .tokenizer_files import absolute_name

__all__ = ["GLUE"]

_ENCODED_AT_ONCE = 4096
# What the files call 0 and 1, as the hub's models name it.
_NAMES = {"cola": ("unacceptable", "acceptable"), "sst2": ("negative", "positive")}
_NAMES |= {"mrpc": ("not_equivalent", "equivalent"), "qqp": ("not_duplicate", "duplicate")}

Split = Literal[
    "train",
    "val",
    "validation",
    "validation_matched",
    "validation_mismatched",
    "test",
    "test_matched",
    "test_mismatched",
]


@dataclass(frozen=True, eq=False)
class GLUE(Dataset):
    """One task of GLUE, from its original TSV files.

    Attributes:
        tokenizer: By default the model's.
        max_seq_length: A longer example loses the end of its longer text.
        split: `validation` is `dev.tsv`, and `test` has no labels. MNLI has each `_matched`, which is the default,
            and `_mismatched`.
        buckets: The most lengths that batches are padded to. Each is one compile.
        group_by_length: Whether shuffled training batches hold examples of one bucket.
        class_index: Numbers by the names of its classes. By default the model's, or else GLUE's own.
    """

    task: Literal["cola", "sst2", "mrpc", "qqp", "stsb", "mnli", "qnli", "rte"]
    datadir: Path | str
    tokenizer: str | None = None
    max_seq_length: int = 256
    _: KW_ONLY
    split: Split | None = None  # type: ignore[assignment]
    buckets: int = 4
    group_by_length: bool = True
    class_index: Mapping[str, int] | None = None

    renamed: ClassVar[dict[str, str]] = {"tokenizer_name": "tokenizer"}

    def __post_init__(self) -> None:
        self._expand_paths("datadir")
        object.__setattr__(self, "tokenizer", self.tokenizer and absolute_name(self.tokenizer))
        require(self.max_seq_length >= 1, "max_seq_length", "must be 1 or more.")
        require(self.buckets >= 1, "buckets", "must be 1 or more.")
        require(self.task == "mnli" or "_" not in (self.split or ""), "split", f"{self.split} exists only for MNLI.")
        super().__post_init__()

    def for_model(self, tokenizer: str | None, masked: bool) -> "GLUE":
        return dataclasses.replace(self, tokenizer=self.tokenizer or tokenizer)

    def class_names(self, training: bool) -> Sequence[str]:
        return _NAMES.get(self.task) or GLUE_TASKS[self.task].classes

    def loader(self, batch_size: int, seed: int, *, training: bool) -> Loader:
        loader = super().loader(batch_size, seed, training=training)
        require(not training or "label" in loader.source.data, "split", f"{self.split} has no labels to train on.")
        return dataclasses.replace(loader, most_buckets=self.buckets, group_by_length=self.group_by_length and training)

    def read(self, train: bool) -> Source:
        if self.tokenizer is None:
            problem = "is needed, since the model brings none. Name one, such as google-bert/bert-base-uncased."
            raise ConfigError(problem, ("tokenizer",))
        table = read_glue(Path(self.datadir), self.task, "train" if train else self._held_out(), self.limit)
        with at("tokenizer"):
            tokenizer = load_tokenizer(self.tokenizer)
        arrays = _encoded(table, tokenizer, self.max_seq_length)
        if (classes := self._classes()) and "label" in arrays:
            arrays["label"] = np.array([*classes.values()], arrays["label"].dtype)[arrays["label"]]
        longest = int(np.diff(arrays["starts"]).max())
        count = 1 + max((self.class_index or classes).values(), default=0)
        return _Sentences(
            arrays,
            len(table.texts[0]),
            facts={"num_classes": count, "vocab_size": tokenizer.vocab_size},
            origin=str(table.path),
            lines=np.array(table.lines),
            task=self.task,
            classes=classes,
            tokenizer=tokenizer,
            length=min(max(longest + -longest % 8, 8), self.max_seq_length),
            is_training_split=train,
        )

    def _classes(self) -> dict[str, int]:
        names = self.class_names(training=True)
        if self.class_index is None:
            return {name: number for number, name in enumerate(names)}
        index = read_class_index(self.class_index)
        require(names, "class_index", f"has no meaning for {self.task}, whose labels are scores.")
        require(index.keys() >= {*names}, "class_index", f"must number each of {', '.join(names)}.")
        return {name: index[name] for name in names}

    def _held_out(self) -> str:
        kind, _, genres = (self.split or "").partition("_")
        name = "test" if kind == "test" else "dev"
        return f"{name}_{genres or 'matched'}" if self.task == "mnli" else name


def _encoded(table: Table, tokenizer: Tokenizer, max_length: int) -> dict[str, np.ndarray]:
    """All rows end to end, and where each starts. Padded to 256, MNLI would take over a gigabyte."""
    ids, types, lengths = [], [], [0]
    for start in range(0, len(table.texts[0]), _ENCODED_AT_ONCE):
        first, *second = (column[start : start + _ENCODED_AT_ONCE] for column in table.texts)
        rows, kinds = tokenizer.encode_pairs(first, second[0] if second else None, max_length)
        ids.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
        types.append(np.fromiter(itertools.chain.from_iterable(kinds), np.int8))
        lengths += map(len, rows)
    arrays: dict[str, Any] = {"ids": np.concatenate(ids), "types": np.concatenate(types), "starts": np.cumsum(lengths)}
    return arrays if table.labels is None else arrays | {"label": table.labels}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Sentences(IndexedSource):
    lines: np.ndarray
    task: str
    classes: Mapping[str, int]
    tokenizer: Tokenizer
    length: int
    is_training_split: bool

    readers: ClassVar[int] = 0

    def extremes(self) -> Sequence[Extreme]:
        if "label" not in self.data:
            return ()
        rows = self.data["label"].argmax(keepdims=True)
        return [Extreme(self.take(rows, epoch=0), lambda: f"{self.origin}, line {self.lines[rows[0]]}")]

    def fingerprint(self) -> str:
        return f"{self.size} examples, {fingerprint(self.data)}"

    def count_tokens(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        return self.data["starts"][rows + 1] - self.data["starts"][rows]

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        mask = np.arange(self.length) < self.count_tokens(rows, epoch)[:, None]
        places = (self.data["starts"][rows, None] + np.arange(self.length))[mask]
        ids, types = np.full(mask.shape, self.tokenizer.pad_id or 0, np.int32), np.zeros(mask.shape, np.int32)
        ids[mask], types[mask] = self.data["ids"][places], self.data["types"][places]
        batch = {"input_ids": ids, "token_type_ids": types, "attention_mask": mask.astype(np.int32)}
        return batch | {"label": self.data["label"][rows]} if "label" in self.data else batch

    def conventions(self, *, training: bool) -> Conventions:
        return {"tokenizer": self.tokenizer.signature} | ({"classes": self.classes} if self.classes else {})

    def check_held_out(self, other: Source) -> None:
        if isinstance(other, _Sentences) and other.origin == self.origin and not other.is_training_split:
            raise ConfigError("is the split that train_dataset reads. Give them different splits.", ("val_dataset",))
        if isinstance(other, _Sentences) and other.task != self.task:
            warn(f"The run trains on {self.task} and evaluates on {other.task}, whose labels mean something else.")
