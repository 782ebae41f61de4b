"""The eight tasks of GLUE (Wang et al. 2018, arXiv:1804.07461), tokenised into memory."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from ...core.fingerprint import fingerprint
from ...utils.errors import ConfigError, at, require, warn
from ..dataset import Dataset
from ..pipeline.loader import Loader
from ..pipeline.source import Source
from ..vision.class_index import read_class_index
from .glue_files import GLUE_TASKS, read_glue
from .token_rows import TokenRows, encode_texts
from .tokenizer import load_tokenizer
from .tokenizer_files import absolute_name

__all__ = ["GLUE"]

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
        ids, types = encode_texts(tokenizer, table.texts, self.max_seq_length)
        arrays: dict[str, Any] = {"input_ids": ids, "token_type_ids": types}
        classes, labels = self._classes(), table.labels
        if labels is not None:
            arrays["label"] = np.array([*classes.values()], labels.dtype)[labels] if classes else labels
        count = 1 + max((self.class_index or classes).values(), default=0)
        return _Sentences(
            data=arrays,
            size=len(table.lines),
            facts={"num_classes": count, "vocab_size": tokenizer.vocab_size},
            origin=str(table.path),
            places=[f"{table.path}, line {line}" for line in table.lines],
            task=self.task,
            classes=classes,
            tokenizer=tokenizer,
            max_length=self.max_seq_length,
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


@dataclass(frozen=True, eq=False, kw_only=True)
class _Sentences(TokenRows):
    task: str
    is_training_split: bool

    def fingerprint(self) -> str:
        """Under the names that stored runs were hashed with."""
        ids, types = self.data["input_ids"], self.data["token_type_ids"]
        arrays = {"ids": ids.values, "types": types.values, "starts": ids.starts, "label": self.labels()}
        return f"{self.size} examples, {fingerprint(arrays)}"

    def check_held_out(self, other: Source) -> None:
        if isinstance(other, _Sentences) and other.origin == self.origin and not other.is_training_split:
            raise ConfigError("is the split that train_dataset reads. Give them different splits.", ("val_dataset",))
        if isinstance(other, _Sentences) and other.task != self.task:
            warn(f"The run trains on {self.task} and evaluates on {other.task}, whose labels mean something else.")
