"""Turns texts and rows into documents of tokens."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.task.losses import IGNORE_INDEX
from ...utils.errors import JComposerError, require
from ..io.limits import check_length
from ..io.rows import Record, at_place
from ..io.text import read_text
from .chats import encode_chat
from .columns import MASKS, VERDICTS, find_columns, passed_over, prompt_parts
from .inputs import Input, Texts
from .long_text import encode_all, encode_long
from .messages import Message, as_json, as_messages, as_text, is_missing
from .tokenizer import Tokenizer, load_tokenizer

__all__ = ["Encoder", "Span"]

_CHARACTERS_AT_ONCE = 1 << 20
_ROWS_AT_ONCE = 4096
_OR_NAME_COLUMNS = "To train without it, name the columns to read in the setting columns."


class Span(NamedTuple):
    """A document's next tokens. `learnt` says which of them the loss is on, unless it is on all."""

    ids: Sequence[int] | np.ndarray
    learnt: np.ndarray | None = None
    is_last: bool = True


@dataclass(frozen=True)
class Encoder:
    """How to tokenise an input.

    Attributes:
        named: The tokenizer. Without one, text becomes bytes, and ids that are given may be any.
        bare: Whether documents go without the tokenizer's frame and end token, since each row will have the frame.
    """

    named: Tokenizer | None
    columns: Mapping[str, str] | None
    bare: bool

    @property
    def tokenizer(self) -> Tokenizer:
        return self.named or load_tokenizer("bytes")

    @property
    def id_limit(self) -> int:
        return self.named.vocab_size if self.named else 2**31

    def spans(self, input: Input, advance: Callable[[int], None]) -> Iterator[Span]:
        if isinstance(input, Texts):
            require(not self.columns, "columns", f"is for tables, but {input.name} is named as plain text.")
            input.refuse_tables()
            return self._of_texts(input, advance)
        return self.of_records(input.records(advance, self.columns), input.name)

    def is_tokenised(self, input: Input) -> bool:
        for place, row in () if isinstance(input, Texts) else input.records(lambda count: None, self.columns):
            with at_place(place):
                return "input_ids" in find_columns(list(row), self.columns)
        return False

    def unread(self, input: Input) -> list[str]:
        """The columns that seem to be meant for training, and are left out though nobody has chosen the others."""
        for _, row in () if self.columns or isinstance(input, Texts) else input.records(lambda count: None, None):
            return passed_over(tuple(row))
        return []

    def place_of(self, id: int, input: Input) -> str:
        """Of the first row that was given this id. It reads the input again."""
        for place, row in () if isinstance(input, Texts) else input.records(lambda count: None, self.columns):
            name = find_columns(list(row), self.columns).get("input_ids")
            if name and id in _parsed(row[name]):
                return place
        return input.name

    def _around(self, *, closed: bool) -> tuple[list[int], list[int]]:
        """The ids before and after a document. One that is `closed` has an end token, though the frame has none."""
        before, after = self.tokenizer.frame
        eos = [] if self.tokenizer.eos_id is None or not closed else [self.tokenizer.eos_id]
        return ([], []) if self.bare else (before, after or eos)

    def _of_texts(self, input: Texts, advance: Callable[[int], None]) -> Iterator[Span]:
        files = [file._replace(advance=advance) for file in input.files]
        documents = [files] if self.tokenizer.name == "bytes" else [[file] for file in files]
        for document in documents:
            before, after = self._around(closed=document is not documents[-1])
            yield Span(before, is_last=False)
            yield from (Span(ids, is_last=False) for ids in encode_long(self.tokenizer, read_text(document)))
            yield Span(after)

    def of_records(self, records: Iterable[Record], name: str) -> Iterator[Span]:
        waiting: list[tuple[str, ...]] = []  # texts are tokenised many at a time, on all cores
        first, characters, has_reply = None, 0, False
        for place, row in records:
            with at_place(place):
                cells = {role: row[column] for role, column in find_columns(list(row), self.columns).items()}
                kind = _kind(cells)
                if kind != (first := first or kind):
                    raise JComposerError(f"this row is {kind}, but the first is {first}. Give each kind its own files.")
                if kind != "a text" and not self.columns:
                    _refuse_weights(row)
                if "input_ids" in cells:
                    yield self._given(cells)
                elif kind == "a chat":
                    messages, asked = self._messages(cells)
                    self._refuse_lost_prompt(row, (message.get("content", "") for message in messages))
                    has_reply = has_reply or any(map(_is_reply, messages[asked:]))
                    yield Span(*encode_chat(self.tokenizer, messages, _variables(cells, self.tokenizer), asked))
                else:
                    waiting.append(_texts(cells))
                    if kind != "a text":
                        self._refuse_lost_prompt(row, waiting[-1][:1])
                    has_reply = has_reply or bool(waiting[-1][-1].strip())
                    characters += sum(map(len, waiting[-1]))
            if characters > _CHARACTERS_AT_ONCE or len(waiting) == _ROWS_AT_ONCE:
                yield from self._encoded(waiting)
                waiting, characters = [], 0
        if first in ("a chat", "a prompt and a response") and not has_reply:
            raise JComposerError(f"Every response in {name} is empty, which teaches only to stop. Check the columns.")
        yield from self._encoded(waiting)

    def _refuse_lost_prompt(self, row: dict[str, Any], read: Iterable[str]) -> None:
        """Alpaca's `input` is half of its question. Many sets keep such a column beside a prompt that holds it."""
        names = () if self.columns else prompt_parts(tuple(row))
        if parts := {name: row[name].strip() for name in names if isinstance(row[name], str)}:
            text = "\n".join(read)
            if lost := [name for name, part in parts.items() if part not in text]:
                problem = f"the column {lost[0]!r} would not be read. Put its text in the prompt or the messages."
                raise JComposerError(f"{problem} {_OR_NAME_COLUMNS}")

    def _encoded(self, rows: list[tuple[str, ...]]) -> Iterator[Span]:
        """A prompt is tokenised apart from its response, as it will be when the model is asked."""
        before, after = self._around(closed=True)
        columns = list(zip(*rows, strict=True))
        encoded = [encode_all(self.tokenizer, texts) for texts in columns[:1]]
        encoded += [self.tokenizer.encode_after(columns[0], responses) for responses in columns[1:]]
        for *prompt, body in zip(*encoded, strict=True):
            if any(map(len, (*prompt, body))):
                ids = np.concatenate([np.asarray(part, np.int32) for part in (before, *prompt, body, after)])
                yield Span(ids, np.arange(len(ids)) >= len(before) + len(prompt[0]) if prompt else None)

    def _messages(self, cells: dict[str, Any]) -> tuple[list[Message], int]:
        """All of a chat, and how many of them are its prompt."""
        template = self.tokenizer.chat_template
        prompt = as_messages(cells["prompt"], template) if "prompt" in cells else []
        return prompt + as_messages(cells.get("messages", cells.get("response")), template), len(prompt)

    def _given(self, cells: dict[str, Any]) -> Span:
        arrays = {role: _as_numbers(cells, role) for role in cells}
        if len({len(array) for array in arrays.values()}) > 1:
            raise JComposerError(f"{' and '.join(arrays)} differ in length. Give each token its entry in all.")
        kept = arrays["attention_mask"] != 0 if "attention_mask" in arrays else slice(None)
        ids, labels = arrays["input_ids"][kept], arrays.get("labels", arrays["input_ids"])[kept]
        if len(strays := ids[(ids < 0) | (ids >= self.id_limit)]):
            owner = f"the tokenizer {self.named.name}. Name the one that made it" if self.named else "any tokenizer"
            raise JComposerError(f"{strays[0]} is not an id of {owner}.")
        if ((labels != ids) & (labels != IGNORE_INDEX)).any():
            raise JComposerError(f"each label must be its own token's id, or {IGNORE_INDEX}. Do not shift them.")
        for name in arrays.keys() & MASKS:
            if not np.isin(arrays[name], (0, 1)).all():
                raise JComposerError(f"{name} must hold only 0 and 1, since a token is learnt or not.")
            labels = np.where(arrays[name][kept], labels, IGNORE_INDEX)
        if self.bare:
            before, after = self.tokenizer.frame
            start = len(before) * (ids[: len(before)].tolist() == before)
            stop = len(ids) - len(after) * (ids[len(ids) - len(after) :].tolist() == after)
            ids, labels = ids[start:stop], labels[start:stop]
        return Span(ids, labels == ids if _has_labels(cells) else None)


def _kind(cells: dict[str, Any]) -> str:
    if "input_ids" in cells:
        return "ids with labels" if _has_labels(cells) else "ids"
    if "messages" in cells or isinstance(cells.get("prompt"), list):
        return "a chat"
    return "a text" if "text" in cells else "a prompt and a response"


def _has_labels(cells: dict[str, Any]) -> bool:
    return any(role in cells for role in ("labels", *MASKS))


def _refuse_weights(row: dict[str, Any]) -> None:
    """Sets of preferences hold bad responses too, and only a weight tells them apart."""
    for name in passed_over(tuple(row)):
        if name.lower() in VERDICTS and str(row[name]).strip().lower() in ("0", "0.0", "false"):
            fix = "Remove such rows, or name the columns to read in the setting columns."
            raise JComposerError(f"the {name} is {row[name]}, but the row would be learnt like any other. {fix}")
        if name.lower() == "loss_weights":
            raise JComposerError(f"{name} is not supported. Give a loss_mask of 0 and 1. {_OR_NAME_COLUMNS}")


def _is_reply(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("content", "").strip() or "tool_calls" in message)


def _variables(cells: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """What a row gives its template beside the messages."""
    if "documents" not in str(tokenizer.chat_template):  # then it is a column like any other
        cells = cells | {"documents": None}
    found: dict[str, Any] = {}
    for role, kind in ("tools", list), ("documents", list), ("chat_template_kwargs", dict):
        value = kind() if is_missing(cells.get(role)) else as_json(cells[role], f"the {role}") or kind()
        if not isinstance(value, kind):
            raise JComposerError(f"the {role} are {value!r:.40}. Give a {kind.__name__}.")
        found[role] = value
    tools = [as_json(tool, "the tools") for tool in found["tools"]]
    return found["chat_template_kwargs"] | {"tools": tools or None, "documents": found["documents"] or None}


def _texts(cells: dict[str, Any]) -> tuple[str, ...]:
    if "text" in cells:
        return (as_text(cells["text"], "text"),)
    texts = as_text(cells["prompt"], "prompt"), as_text(cells["response"], "response")
    check_length(sum(map(len, texts)), "the row")
    return texts


def _parsed(cell: Any) -> Any:
    """A list, which CSV holds as JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell) if isinstance(cell, str) else cell
    return cell


def _as_numbers(cells: dict[str, Any], role: str) -> np.ndarray:
    with contextlib.suppress(ValueError):
        array = np.asarray(_parsed(cells[role]))
        is_whole = array.dtype.kind == "f" and ((array == array.round()) & (abs(array) < 2**53)).all()  # as from pandas
        if array.ndim == 1 and (array.dtype.kind in "iub" or is_whole):
            return array.astype(np.int64)
    raise JComposerError(f"{role} must be a list of whole numbers, not {cells[role]!r:.40}.")
