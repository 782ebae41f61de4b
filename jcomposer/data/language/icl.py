"""In-context learning: a task's settings, and its few-shot prompts. `jcomposer.prompting` runs them."""

import dataclasses
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...storage import locate
from ...storage.urls import is_url
from ...utils.components import as_list
from ...utils.errors import ConfigError, require
from ..conventions import Conventions
from ..dataset import Dataset
from ..io.rows import read_rows
from ..pipeline.source import Source
from .questions import Question, TaskType, names_a_task, read_questions
from .tokenizer import load_tokenizer
from .tokenizer_files import absolute_name

__all__ = ["ICL", "Questions"]

_GENERATING = ("question_answering", "code_evaluation")
_ONLY_FOR = {
    **dict.fromkeys(["cot_delimiter", "do_normalization"], ("question_answering",)),
    **dict.fromkeys(["generation_kwargs", "early_stopping_criteria", "samples_path"], _GENERATING),
    **dict.fromkeys(["pass_at_k", "generations_per_sample", "runner"], ("code_evaluation",)),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Questions(Source):
    """Its `data` is a list of `Question`s, with whole prompts as their contexts."""

    kind: TaskType
    tokenizer: str

    def fingerprint(self) -> str:
        digest = hashlib.sha256(load_tokenizer(self.tokenizer).fingerprint.encode())
        for question in self.data:
            digest.update(json.dumps([question.options, question.gold, question.answers, question.category]).encode())
        return f"{self.size} questions, {digest.hexdigest()[:12]}"

    def conventions(self, *, training: bool) -> Conventions:
        return {"tokenizer": load_tokenizer(self.tokenizer).signature}


@dataclass(frozen=True, eq=False)
class ICL(Dataset):
    """Questions that a language model answers from a prompt, for `val_dataset`.

    Attributes:
        dataset_uri: A file of rows, a `datasets` object or a list of dicts.
        icl_task_type: By default, the first row's fields tell it.
        continuation_delimiter: By default a space, or nothing for code.
        max_seq_len: By default, the most that the model takes.
        runner: `(program, row) -> bool`, or its `module:attribute`. Nothing else executes generated code.
        samples_path: A .jsonl file for what was generated.
    """

    dataset_uri: Any
    icl_task_type: TaskType | None = None
    _: KW_ONLY
    tokenizer: str | None = None
    num_fewshot: int = 0
    fewshot_random_seed: int = 1234
    prompt_string: str = ""
    example_delimiter: str = "\n"
    continuation_delimiter: str | None = None
    question_prelimiter: str = ""
    cot_delimiter: str = ""
    max_seq_len: int | None = None
    has_categories: bool = False
    do_normalization: bool = True
    generation_kwargs: Mapping[str, Any] | None = None
    early_stopping_criteria: str | Sequence[str] | None = None
    pass_at_k: int | Sequence[int] = 1
    generations_per_sample: int = 1
    runner: Any = None
    samples_path: os.PathLike[str] | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._is_file:
            is_rows = hasattr(self.dataset_uri, "__iter__") and not isinstance(self.dataset_uri, Mapping)
            require(is_rows, "dataset_uri", "is a file, one split of a `datasets` object, or a list of dicts.")
        elif not is_url(str(self.dataset_uri)):
            self._expand_paths("dataset_uri")
        if self.tokenizer is not None:
            object.__setattr__(self, "tokenizer", absolute_name(self.tokenizer))
        self._expand_paths("samples_path")
        require(
            not self.samples_path or Path(self.samples_path).suffix == ".jsonl", "samples_path", "must end in .jsonl."
        )
        for name in ("split", "shuffle", "drop_last"):
            require(not getattr(self, name), name, "has no meaning for icl, which scores every row once. Remove it.")
        require(self.num_fewshot >= 0, "num_fewshot", "must be 0 or more.")
        require(0 <= self.fewshot_random_seed < 2**32, "fewshot_random_seed", "must lie between 0 and 2**32 - 1.")
        require(self.max_seq_len is None or self.max_seq_len >= 2, "max_seq_len", "must be 2 or more.")
        require(all(as_list(self.early_stopping_criteria)), "early_stopping_criteria", "holds an empty text.")
        tries, count = as_list(self.pass_at_k), self.generations_per_sample
        problem = f"must lie between 1 and generations_per_sample, which is {count}."
        require(tries and all(1 <= k <= count for k in tries), "pass_at_k", problem)
        problem = "is a function, or its name as package.module:attribute."
        require(self.runner is None or callable(self.runner) or isinstance(self.runner, str), "runner", problem)

    @property
    def label(self) -> str | None:
        """The file's name without its endings."""
        name = locate(self.dataset_uri, "dataset_uri").name if self._is_file else ""
        return re.sub(r"(\.[A-Za-z]\w*){1,2}$", "", name) or None

    def for_model(self, tokenizer: str | None, masked: bool) -> "ICL":
        require(not masked, "icl", "needs a model that predicts the next token, and this one fills masks.")
        return dataclasses.replace(self, tokenizer=self.tokenizer or tokenizer)

    def source(self, seed: int, *, training: bool) -> Questions:
        require(not training, "icl", "is for evaluation. Put it under val_dataset.")
        if self.tokenizer is None:
            raise ConfigError("is required, since the model names none. For example, bytes.", ("icl", "tokenizer"))
        kind, questions = read_questions(
            self._rows(), self.icl_task_type, categories=self.has_categories, cot_delimiter=self.cot_delimiter
        )
        for name, kinds in _ONLY_FOR.items():
            if kind not in kinds and getattr(self, name) != getattr(ICL, name):
                raise ConfigError(f"is for {' and '.join(kinds)}, but this task is {kind}.", ("icl", name))
        prompted = [self._prompted(*pair, kind) for pair in self._with_shots(questions)]
        return Questions(prompted, len(prompted), kind=kind, tokenizer=self.tokenizer)

    @property
    def _is_file(self) -> bool:
        return isinstance(self.dataset_uri, str | os.PathLike)

    def _rows(self) -> Iterator[tuple[str, Any]]:
        if not self._is_file:
            return ((f"dataset_uri[{index}]", row) for index, row in enumerate(self.dataset_uri))
        return read_rows(locate(self.dataset_uri, "dataset_uri"), names_a_task)

    def _with_shots(self, questions: list[Question]) -> Iterator[tuple[Question, list[Question]]]:
        """Shots are other rows of the same category. They are drawn row by row, so `limit` changes no prompt."""
        categories = defaultdict(list)
        for index, question in enumerate(questions):
            categories[question.category].append(index)
        for index, question in enumerate(questions[: self.limit]):
            peers = categories[question.category]
            if len(peers) <= self.num_fewshot:
                owner = "the task" if question.category is None else f"the category {question.category!r}"
                raise ConfigError(f"must be below the {len(peers)} row(s) of {owner}.", ("icl", "num_fewshot"))
            shots = []
            if self.num_fewshot:  # NumPy keeps the legacy generator's draws the same in every release
                order = np.random.RandomState([self.fewshot_random_seed, index]).permutation(len(peers))
                shots = [peers[at] for at in order[: self.num_fewshot + 1] if peers[at] != index][: self.num_fewshot]
            yield question, [questions[shot] for shot in shots]

    def _prompted(self, question: Question, shots: list[Question], kind: TaskType) -> Question:
        is_code = kind == "code_evaluation"
        usual = "" if is_code else " "
        delimiter = usual if self.continuation_delimiter is None else self.continuation_delimiter
        before = [self.prompt_string] if self.prompt_string else []
        before += [self.question_prelimiter + delimiter.join(shot.options[shot.gold]) for shot in shots]

        def prompt(context: str) -> str:
            text = self.example_delimiter.join([*before, self.question_prelimiter + context + delimiter])
            return text if is_code else text.rstrip()  # a word's token holds the space before it

        return dataclasses.replace(question, options=tuple((prompt(a), b) for a, b in question.options))
