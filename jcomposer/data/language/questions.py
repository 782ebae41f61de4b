"""The rows of an in-context-learning task, checked and brought into one form."""

import contextlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ...utils.errors import JComposerError, printable
from ..io.limits import check_length, check_rows
from .messages import is_missing

__all__ = ["Question", "TaskType", "names_a_task", "read_questions"]

TaskType = Literal["language_modeling", "multiple_choice", "schema", "question_answering", "code_evaluation"]

_TELLING_FIELDS: dict[str, TaskType] = {
    "choices": "multiple_choice",
    "context_options": "schema",
    "continuation": "language_modeling",
    "answer": "question_answering",
    "canonical_solution": "code_evaluation",
}


@dataclass(frozen=True)
class Question:
    """A row of any type.

    Attributes:
        place: Where it came from, for errors.
        options: Pairs of a context and its continuation, of which `gold` is the right one.
        answers: What a generation may start with.
        code: The start of the program that a generation finishes.
    """

    place: str
    row: Mapping[str, Any] = field(repr=False)
    options: tuple[tuple[str, str], ...]
    gold: int = 0
    answers: tuple[str, ...] = ()
    code: str = ""
    category: str | None = None


def read_questions(
    rows: Iterable[tuple[str, Any]], kind: TaskType | None, *, categories: bool, cot_delimiter: str
) -> tuple[TaskType, list[Question]]:
    """`rows` come with their places. Without a `kind`, the first one's fields tell it."""
    questions: list[Question] = []
    for place, row in rows:
        check_rows(len(questions) + 1, "The in-context-learning task")
        fields = _Fields(place, row)
        kind = kind or fields.kind()
        category = fields.text("category") if categories else None
        questions.append(Question(place, row, category=category, **_parts(fields, kind, cot_delimiter)))
    if not (kind and questions):
        raise JComposerError("The in-context-learning task has no rows. Check its dataset_uri.")
    return kind, questions


def names_a_task(names: Iterable[str]) -> bool:
    """Whether these may be a row's fields."""
    return any(name.lower() in _TELLING_FIELDS for name in names)


def _parts(fields: "_Fields", kind: TaskType, cot_delimiter: str) -> dict[str, Any]:
    match kind:
        case "language_modeling":
            options = [(fields.text("context", empty=True), fields.text("continuation"))]
        case "multiple_choice":
            options = [(fields.text("query", empty=True), choice) for choice in fields.texts("choices", 2)]
        case "schema":
            options = [(context, fields.text("continuation")) for context in fields.texts("context_options", 2)]
        case "code_evaluation":
            code = fields.text("prompt", strip=False)
            return {"options": ((code, fields.text("canonical_solution", strip=False)),), "code": code}
        case "question_answering":
            answer, thought = fields.text("answer"), fields.text("chain_of_thought", empty=True, default="")
            if thought and not cot_delimiter:
                raise fields.error("has a chain_of_thought. Set cot_delimiter to the text between it and the answer")
            answers = (answer, *filter(None, fields.texts("aliases", 0)))
            return {"options": ((fields.text("context"), thought + cot_delimiter + answer),), "answers": answers}
    return {"options": tuple(options), "gold": fields.index("gold", len(options)) if len(options) > 1 else 0}


class _Fields:
    def __init__(self, place: str, row: Any) -> None:
        self._place = place
        if not isinstance(row, Mapping):
            raise self.error(f"is {row!r:.40}, but a row is an object with named fields")
        self._row = {str(name).strip().lower(): value for name, value in row.items() if not is_missing(value)}

    def error(self, problem: str) -> JComposerError:
        return JComposerError(printable(f"{self._place}: the row {problem}."))

    def kind(self) -> TaskType:
        for name, kind in _TELLING_FIELDS.items():
            if name in self._row:
                return kind
        raise self.error(f"has the fields {list(self._row)}. A task needs one of {list(_TELLING_FIELDS)}")

    def text(self, name: str, *, empty: bool = False, strip: bool = True, default: str | None = None) -> str:
        return self._as_text(name, self._get(name, default), empty=empty, strip=strip)

    def texts(self, name: str, fewest: int) -> list[str]:
        values = self._get(name, None if fewest else [])
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(values or "[]") if isinstance(values, str) else values  # as a CSV cell holds them
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) < fewest:
            wanted = f"{fewest} or more texts" if fewest else "texts"
            raise self.error(f"has {values!r:.40} as '{name}'. Give a list of {wanted}")
        return [self._as_text(name, value, empty=not fewest) for value in values]

    def index(self, name: str, count: int) -> int:
        value = self._get(name)
        if (digits := str(value).strip().removesuffix(".0")) not in map(str, range(count)):
            raise self.error(f"has {value!r:.40} as '{name}'. Its {count} options are numbered 0 to {count - 1}")
        return int(digits)

    def _get(self, name: str, default: Any = None) -> Any:
        if name not in self._row and default is None:
            raise self.error(f"has no '{name}', only {list(self._row)}. Add it, or check icl_task_type")
        return self._row.get(name, default)

    def _as_text(self, name: str, value: Any, *, empty: bool, strip: bool = True) -> str:
        text = str(value) if type(value) is int or (type(value) is float and math.isfinite(value)) else value
        if not isinstance(text, str) or not (empty or text.strip()):
            raise self.error(f"has {value!r:.40} in '{name}'. Put text there")
        check_length(len(text), f"{self._place}: '{name}'")
        return text.strip() if strip else text
