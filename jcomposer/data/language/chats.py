"""Finds the assistant's tokens in a rendered chat, whatever the template.

A template may write a turn differently once others follow it, so the text of a chat's start need not start its text.
Instead the chat is rendered once more with marks inside each content. A reply starts where its generation prompt ends.
"""

import bisect
import collections
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from ...utils.errors import JComposerError, printable
from ..io.limits import MOST_MESSAGES, check_length
from .messages import Message, answer_of, functions_of, is_learnt, reasoning_of, spellings
from .tokenizer import MARK, Tokenizer

__all__ = ["encode_chat"]

Span = tuple[int, int]

_MARKS = re.compile(rf"{MARK}(\d+){MARK}")  # the turn, and then 0 before its content or 1 after
# Templates look for tags and switches, such as <tool_response> and /no_think, so the marks stay clear of those.
_WORD, _WORD_BACKWARDS = re.compile(r"(?<![\w</\[|])\w"), re.compile(r"\b\w++(?![</\[|])")


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], variables: dict[str, Any], first: int = 0
) -> tuple[list[int], np.ndarray]:
    """The ids, and which are learnt. From message `first` on, those are each reply and its end token."""
    if not any(message["role"] == "assistant" for message in messages[first:]):
        raise JComposerError("no message has the role assistant, so there is nothing to learn. Add one.")
    if not (turns := [turn for turn in range(first, len(messages)) if is_learnt(messages[turn])]):
        raise JComposerError("every reply has a weight or label that switches it off. Remove the row.")
    if len(messages) > MOST_MESSAGES:
        raise JComposerError(f"the chat has more than {MOST_MESSAGES:,} messages. Split it.")
    check_length(sum(len(message.get("content", "")) for message in messages), "the chat")
    chat = _written_whole(tokenizer, messages, variables)
    ids, ends = tokenizer.offsets(chat.text)
    learnt = np.zeros(len(ids), bool)
    for turn in turns:
        begin, end, following = (bisect.bisect_right(ends, place) for place in chat.reply(turn))
        # Tool calls follow the content, and may hold special tokens of their own.
        closers = [place for place in range(end, following) if ids[place] in tokenizer.reply_stop_ids]
        if not closers and "tool_calls" in messages[turn]:
            closers = [min(following, bisect.bisect_right(ends, chat.calls_end(turn))) - 1]
        closers = closers or [place for place in range(end, following) if ids[place] in tokenizer.special_ids]
        learnt[begin : max(end, closers[0] + 1 if closers else 0)] = True
    return ids, learnt


class _LeftOut(JComposerError):
    """Templates drop what they do not know."""


def _written_whole(tokenizer: Tokenizer, messages: Sequence[Message], variables: dict[str, Any]) -> "_Chat":
    errors: list[JComposerError] = []
    for spelling in spellings(messages):
        try:
            chat = _Chat(tokenizer, spelling, variables)
            chat.check_whole()
            return chat
        except JComposerError as error:
            errors.append(error)
    raise max(errors, key=lambda error: isinstance(error, _LeftOut))


class _Chat:
    """Messages, their text, and the `spans` of their contents in it, by turn."""

    def __init__(self, tokenizer: Tokenizer, messages: Sequence[Message], variables: dict[str, Any]) -> None:
        self.tokenizer, self.messages, self.variables = tokenizer, messages, variables
        self.text = self._render(messages)
        check_length(len(self.text), "the chat")
        unmarked, self.spans = self._located(messages)
        if unmarked != self.text:
            problem = f"the chat template of {tokenizer.name} cuts or rewrites a message, which hides where replies are"
            raise JComposerError(printable(f"{problem}. Give the row as input_ids with a completion_mask."))
        self._starts = sorted((start, turn) for turn, (start, _) in self.spans.items())
        self._openings: dict[str, tuple[str, str]] = {}

    def reply(self, turn: int) -> tuple[int, int, int]:
        """Where the model would begin to write, where the content ends, and where another message's starts."""
        begin = self._prompt_end(turn)
        near = self._starts[(index := bisect.bisect_left(self._starts, (begin, 0))) : index + 2]
        following = next((start for start, other in near if other != turn), len(self.text))
        stop = self.spans.get(turn, (begin, begin))[1]
        return begin, stop if stop <= following else begin, following

    def calls_end(self, turn: int) -> int:
        return _shared(self._render(self.messages[: turn + 1]).rstrip(), self.text)

    def check_whole(self) -> None:
        """Only the reasoning of earlier turns, and the content beside a call, are meant to go."""
        for turn, message in enumerate(self.messages):
            if "tool_calls" in message:
                self._check_calls(turn)
            elif answer_of(message) and turn not in self.spans:
                raise self._left_out(f"message {turn + 1}, whose role is {message['role']}")
        if is_learnt(self.messages[-1]) and reasoning_of(self.messages[-1]) not in self.text:
            raise self._left_out("the reasoning of the last reply")
        for tool in functions_of(self.variables.get("tools") or ()):
            if str(tool.get("name", "")) not in self.text:
                raise self._left_out(f"the tool {tool['name']!r:.40}")

    def _check_calls(self, turn: int) -> None:
        begin, _, following = self.reply(turn)
        written = self.text[begin:following].replace(answer_of(self.messages[turn]), "", 1)
        calls = functions_of(self.messages[turn]["tool_calls"])
        for name, count in collections.Counter(call["name"] for call in calls).items():
            if written.count(name) < count:
                raise self._left_out(f"a call of the tool {name!r:.40}")
        if any(isinstance(given := call.get("arguments"), dict) and given and str(given) in written for call in calls):
            raise JComposerError("the chat template takes a tool call's arguments as text. Give them as JSON text.")

    def _left_out(self, what: str) -> _LeftOut:
        problem = f"the chat template of {self.tokenizer.name} leaves out {what}"
        return _LeftOut(printable(f"{problem}. Use a template that writes it, or remove it from the rows."))

    def _prompt_end(self, turn: int) -> int:
        """An opening that fitted is used again, or the time would grow with the square of a chat's length."""
        last = next((earlier for earlier in reversed(range(turn)) if earlier in self.spans), -1)
        place = self.spans.get(last, (0, 0))[1]
        key = self.messages[last]["role"] if last == turn - 1 >= 0 else f"turn {turn}"
        if key not in self._openings or not self.text.startswith(self._openings[key][1], place):
            opening = self._opening(last, turn)
            self._openings[key] = opening, opening[: _shared(opening, self.text, place)]
        opening = self._openings[key][0]
        end = place + _shared(opening, self.text, place)
        return end if end == place + len(opening) else min(end, self.spans.get(turn, (end, end))[0])

    def _opening(self, last: int, turn: int) -> str:
        """What the model is given after the content of message `last`, when it is asked for message `turn`."""
        if turn and "add_generation_prompt" in str(self.tokenizer.chat_template):
            text, spans = self._located(self.messages[:turn], add_generation_prompt=True)
        else:
            text, spans = self._located([*self.messages[:turn], {"role": "assistant", "content": "a"}])
        return text[spans.get(last, (0, 0))[1] : spans.get(turn, (len(text), 0))[0]]

    def _located(self, messages: Sequence[Message], **more: Any) -> tuple[str, dict[int, Span]]:
        parts = [_parts(answer_of(message)) for message in messages]
        marked = [_marked(message, turn, *parts[turn]) for turn, message in enumerate(messages)]
        pieces, places, length = _MARKS.split(self._render(marked, **more)), dict[str, int](), 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            places.setdefault(mark, length := length + len(piece))
        text, spans = "".join(pieces[::2]), {}
        for turn, (head, _, tail) in enumerate(parts):
            if (start := places.get(f"{turn}0")) is not None:
                stop, before = places.get(f"{turn}1", start), text[max(0, start - len(head)) : start]
                spans[turn] = start - _shared(head[::-1], before[::-1]), stop + _shared(tail, text, stop)
        return text, spans

    def _render(self, messages: Sequence[Message], **more: Any) -> str:
        return self.tokenizer.render_chat(messages, **self.variables | more)


def _parts(text: str) -> tuple[str, str, str]:
    """What stands before its first plain word, all from there to its last, and the rest."""
    first, last = _WORD.search(text), _WORD_BACKWARDS.search(text[::-1])
    start, stop = (first.start(), len(text) - last.start()) if first and last else (0, len(text))
    return text[:start], text[start:stop], text[stop:]


def _marked(message: Message, turn: int, head: str, words: str, tail: str) -> Message:
    if not words:
        return message
    before, _, after = message["content"].rpartition(head + words + tail)
    return message | {"content": f"{before}{head}{MARK}{turn}0{MARK}{words}{MARK}{turn}1{MARK}{tail}{after}"}


def _shared(part: str, text: str, place: int = 0) -> int:
    """How much of `part` stands in `text` at that place."""
    if text.startswith(part, place):
        return len(part)
    return len(commonprefix([part, text[place : place + len(part)]]))  # noqa: RUF071
