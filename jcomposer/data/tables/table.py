"""The `table` data set, whose settings name its columns and so choose the task."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from ...core.task.losses import IGNORE_INDEX
from ...core.task.task import Task
from ...models.tasks import MultiLabel, Regression
from ...utils.errors import ConfigError, JComposerError, at, printable, require
from ..conventions import Conventions
from ..dataset import Dataset
from ..io.limits import check_length
from ..io.rows import at_place
from ..language.messages import as_text
from ..language.token_rows import Ragged, encode_texts
from ..pipeline.source import Source
from ..vision.class_index import read_class_index
from ..vision.image_dataset import ImageDataset
from .cells import as_list, as_name, as_names, as_number, as_words, cell_of, is_empty
from .classes import check_classes, number_classes
from .images import TableImages, folder_of, listing_of
from .inputs import Inputs
from .tabular import Row, Tabular
from .words import encode_words

__all__ = ["Table"]

# The keys that go together, and the task that they choose.
_TASKS: dict[tuple[str, ...], str | None] = {
    ("text", "label"): None,
    ("image", "label"): None,
    ("words", "tags"): "token_classification",
    ("text", "target"): "sequence_to_sequence",
    ("text", "positive"): "contrastive",
}
_KEYS = ("text", "image", "words", "label", "tags", "target", "positive")


@dataclass(frozen=True, eq=False, kw_only=True)
class Table(ImageDataset, Tabular):
    """Texts or images with their labels, words with their tags, or pairs of texts.

    Attributes:
        text: A column, or two that the model reads as a pair.
        image: A column of paths, which are relative to the table's file.
        target: The text that a model is to write.
        positive: A text whose embedding is to lie near that of `text`.
        label_type: By default `number` for a regression, `list` where cells hold lists, and otherwise `class`.
        label_separator: What stands between the names of a list in one cell.
        class_index: Numbers by class name, or a JSON file of them. By default the model's, or else in sorted order.
    """

    text: str | Sequence[str] | None = None
    image: str | None = None
    words: str | None = None
    label: str | None = None
    tags: str | None = None
    target: str | None = None
    positive: str | None = None
    label_type: Literal["class", "number", "list"] | None = None
    label_separator: str | None = None
    class_index: Path | str | Mapping[str | int, int] | None = None

    def __post_init__(self) -> None:
        if self._keys not in _TASKS:
            given, kinds = " and ".join(self._keys) or "no column", ", ".join(" with ".join(keys) for keys in _TASKS)
            raise ConfigError(f"names {given}. Name the columns of one of these: {kinds}.")
        if self.text and not isinstance(self.text, str):
            require(len(self.text) <= 1 + bool(self.label), "text", "takes one column, or two beside a label.")
        for key in ("label_type", "label_separator"):
            require(self.label or not getattr(self, key), key, "needs a label.")
        require(self.label_type in (None, "list") or not self.label_separator, "label_separator", "is only for lists.")
        require(self.class_index is None or self._has_classes, "class_index", "is only for labels that are classes.")
        unused = Tabular if self.image else ImageDataset
        for field in dataclasses.fields(unused):
            is_shared = hasattr(Dataset, field.name) or field.name.startswith(("files", "val_", "cache_"))
            problem = f"is only for a table of {'texts' if self.image else 'images'}."
            require(is_shared or getattr(self, field.name) == field.default, field.name, problem)
        self._expand_paths("class_index")
        (ImageDataset if self.image else Tabular).__post_init__(self)

    def setting(self, key: str) -> Any:
        return super().setting(key) if self.image else None

    def inherited(self, trained: Conventions) -> dict[str, Any]:
        return super().inherited(trained) if self.image else {}

    @property
    def default_task(self) -> str | None:
        return {"list": "multi_label", "number": "regression"}.get(self._label_type or "") or _TASKS[self._keys]

    @cached_property
    def inputs(self) -> Inputs:
        kind: Any = self._keys[0]
        return Inputs(kind, [named] if isinstance(named := getattr(self, kind), str) else named)

    @property
    def columns(self) -> Sequence[str]:
        return [*self.inputs.names, getattr(self, self._keys[1])]

    def for_model(self, tokenizer: str | None, masked: bool) -> Self:
        return self if self.image else super().for_model(tokenizer, masked)

    def for_task(self, task: Task | None) -> Self:
        if not self.label or self.label_type or not isinstance(task, Regression | MultiLabel):
            return self
        return dataclasses.replace(self, label_type="number" if isinstance(task, Regression) else "list")

    def class_names(self, training: bool) -> Sequence[str]:
        return (
            list(self._places(self._rows(self.takes_train_split(training), self._parsed))) if self._has_classes else ()
        )

    def source(self, seed: int, *, training: bool) -> Source:
        source = super().source(seed, training=training) if self.image else self.read(self.takes_train_split(training))
        if training and self._has_classes and self._label_type != "list" and source.facts["num_classes"] < 2:
            raise JComposerError(
                printable(f"Every row has the same {self.columns[-1]}. A classifier needs two or more.")
            )
        return source

    def read(self, train: bool) -> Source:
        rows = self._rows(train, self._parsed)
        numbers, classes, count = self._classes(rows)
        rows = self._split(rows, self._strata(rows, numbers), train)
        if not train:  # a held-out file may lack some, and then tells nothing of their numbers
            shown = {numbers[name] for name in self._places(rows)}
            classes = {name: number for name, number in classes.items() if number in shown}
        facts = {"num_classes": count} if self.label or self.tags else {}
        if self.image:
            images = self.images(listing_of([row.inputs[0] for row in rows]), "the table", is_held_out=not train)
            targets = self._labels(rows, numbers, count)[images.data.rows[:, 1]]
            fields: dict[str, Any] = vars(images) | {"facts": facts, "origin": None}
            return TableImages(**fields, targets=targets, classes=classes)
        data = self._tagged(rows, numbers) if self.tags else self._texts(rows)
        if self.label:
            data["labels"] = self._labels(rows, numbers, count)
        elif not self.tags:
            data["labels" if self.target else "positive_ids"] = self._encode_partners([row.label for row in rows])
        return self._tokens(data, rows, train, classes, facts)

    @property
    def _keys(self) -> tuple[str, ...]:
        return tuple(key for key in _KEYS if getattr(self, key))

    @property
    def _has_classes(self) -> bool:
        return bool(self.tags or (self.label and self.label_type != "number"))

    @cached_property
    def _label_type(self) -> str | None:
        """Where it is not given, the first label tells."""
        if not self.label or self.label_type or self.label_separator:
            return "list" if self.label_separator else self.label_type
        for place, record in self._records(self.takes_train_split(True)):
            with at_place(place):
                if not is_empty(cell := cell_of(record, self.label)):
                    return "class" if as_list(cell, self.label) is None else "list"
        return "class"

    def _parsed(self, place: str, record: Mapping[str, Any]) -> Row:
        inputs, column = self.inputs.read(place, record), self.columns[-1]
        cell = cell_of(record, column)
        if self._label_type == "list":
            return Row(place, inputs, as_names(cell, column, self.label_separator))
        if is_empty(cell):
            raise JComposerError(f"the {column} is empty. Fill it in, or remove the row.")
        if self._label_type == "number":
            return Row(place, inputs, as_number(cell, column))
        if self.label:
            if self.label_type is None and as_list(cell, column) is not None:
                raise JComposerError(f"the {column} is a list, unlike the first. Set label_type: list, or fix the row.")
            return Row(place, inputs, [as_name(cell, column)])
        if self.tags:
            if len(tags := as_words(cell, column)) != len(inputs):
                raise JComposerError(f"there are {len(inputs)} words, but {len(tags)} tags. Give each word one.")
            return Row(place, inputs, [as_name(tag, "tag") for tag in tags])
        check_length(len(text := as_text(cell, column)), "the row")
        return Row(place, inputs, text)

    def _key(self, row: Row) -> str:
        """An image's path from its table, which stays the same when the set moves."""
        return os.path.relpath(row.inputs[0], folder_of(row.place)) if self.image else super()._key(row)

    def _places(self, rows: Sequence[Row]) -> dict[str, str]:
        """Where each class first stands."""
        places: dict[str, str] = {}
        for row in rows if self._has_classes else ():
            for name in row.label:
                places.setdefault(name, row.place)
        return places

    def _classes(self, rows: Sequence[Row]) -> tuple[dict[str, int], dict[str, int], int]:
        """Numbers by the names in the table, the same by the classes' own names, and the count of a model's outputs."""
        places, index = self._places(rows), self.class_index
        with at("class_index"):
            given = None if index is None else read_class_index(index if isinstance(index, Mapping) else Path(index))
        is_split = bool(self.label_separator or self.tags)
        check_classes(places, self.label_type is None, is_numbered=bool(given), is_split=is_split)
        numbers = number_classes(places, given)
        return numbers, given or numbers, 1 + max((given or numbers).values(), default=0)

    def _strata(self, rows: Sequence[Row], numbers: Mapping[str, int]) -> np.ndarray:
        """A row with several labels is held out with its rarest class."""
        if not (self.label and numbers):
            return np.zeros(len(rows), np.int32)
        counts = collections.Counter(name for row in rows for name in row.label)
        return np.array([numbers[min(sorted(row.label), key=counts.__getitem__)] if row.label else -1 for row in rows])

    def _labels(self, rows: Sequence[Row], numbers: Mapping[str, int], count: int) -> np.ndarray:
        if self._label_type == "number":
            return np.array([row.label for row in rows], np.float32)
        if self._label_type == "class":
            return np.array([numbers[row.label[0]] for row in rows], np.int32)
        labels = np.zeros((len(rows), count), np.float32)
        for own, row in zip(labels, rows, strict=True):
            own[[numbers[name] for name in row.label]] = 1
        return labels

    def _texts(self, rows: Sequence[Row]) -> dict[str, Any]:
        tokenizer, columns = self._tokenizer(), zip(*(row.inputs for row in rows), strict=True)
        ids, types = encode_texts(tokenizer, list(columns), self.max_seq_length)
        return {"input_ids": ids} | ({"token_type_ids": types} if self.label and tokenizer.has_type_ids else {})

    def _tagged(self, rows: Sequence[Row], numbers: Mapping[str, int]) -> dict[str, Any]:
        tokenizer, ids, labels = self._tokenizer(), [], []
        for row in rows:
            own, firsts = encode_words(tokenizer, row.inputs, self.max_seq_length)
            ids.append(own)
            labels.append(tags := np.full(len(own), IGNORE_INDEX))
            tags[list(firsts.values())] = [numbers[row.label[word]] for word in firsts]
        return {"input_ids": Ragged.of(ids), "labels": Ragged.of(labels)}

    def _encode_partners(self, texts: Sequence[str]) -> Ragged:
        """A target ends with a token that says so, also where the tokenizer adds none."""
        tokenizer = self._tokenizer()
        if not self.target or tokenizer.frame[1] or tokenizer.eos_id is None:
            return encode_texts(tokenizer, [texts], self.max_seq_length)[0]
        return Ragged.of([[*ids[: self.max_seq_length - 1], tokenizer.eos_id] for ids in tokenizer.encode(texts)])
