"""Finds the assistant's tokens in a rendered chat, whatever the template.

A template may write a turn differently once others follow it, so the text of a chat's start need not start its text.
Instead each message is found by rendering the chat with a mark in place of its content.
"""

import bisect
import functools
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from ...core.errors import JComposerError, printable
from ..limits import check_length
from ..tokenizer import MARK, Tokenizer
from .messages import Message, is_learnt, reasoning_of

__all__ = ["encode_chat"]

_BARE_REPLY = {"role": "assistant", "content": MARK}


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], variables: dict[str, Any], first: int = 0
) -> tuple[list[int], np.ndarray]:
    """The ids, and which are learnt. From message `first` on, those are each reply and its end token."""
    if not any(message["role"] == "assistant" for message in messages[first:]):
        raise JComposerError("no message has the role assistant, so there is nothing to learn. Add one.")
    if not (turns := [turn for turn in range(first, len(messages)) if is_learnt(messages[turn])]):
        raise JComposerError("every reply has a weight or label that switches it off. Remove the row.")
    chat = _Chat(tokenizer, messages, variables)
    if chat.lost_call():  # some templates write calls only beside a content of null
        nulled = [
            each | {"content": each.get("content") or None} if "tool_calls" in each else each for each in messages
        ]
        chat = _Chat(tokenizer, nulled, variables)
    chat.check_whole()

    ids, ends = tokenizer.offsets(chat.text)
    learnt = np.zeros(len(ids), bool)
    for turn in turns:
        places = chat.reply_start(turn), chat.content(turn)[1], chat.content(turn + 1)[0]
        begin, end, following = (bisect.bisect_right(ends, place) for place in places)
        # Tool calls follow the content, and may hold special tokens of their own.
        closers = [place for place in range(end, following) if ids[place] in tokenizer.reply_stop_ids]
        if not closers and "tool_calls" in messages[turn]:
            closers = [bisect.bisect_right(ends, chat.calls_end(turn)) - 1]
        closers = closers or [place for place in range(end, following) if ids[place] in tokenizer.special_ids]
        learnt[begin : closers[0] + 1 if closers else end] = True
    return ids, learnt


class _Chat:
    """Messages, their text, and places in it."""

    def __init__(self, tokenizer: Tokenizer, messages: Sequence[Message], variables: dict[str, Any]) -> None:
        self.tokenizer, self.messages, self.variables = tokenizer, messages, variables
        self.text = self._render(messages)
        self._around = functools.cache(lambda turn: self._render(self._marked(turn)).partition(MARK))
        check_length(len(self.text), "the chat")

    def content(self, turn: int) -> tuple[int, int]:
        """Where a message's content starts and stops."""
        if not 0 <= turn < len(self.messages):
            return (0, 0) if turn < 0 else (len(self.text), len(self.text))
        before, mark, after = self._around(turn)
        if not mark:  # beside a call of a tool, some templates write no content
            before, after = self._render([*self.messages[:turn], _BARE_REPLY]).partition(MARK)[0], self.text
        start = _shared(before, self.text)
        return start, max(start, len(self.text) - _shared(after[::-1], self.text[::-1]))

    def reply_start(self, turn: int) -> int:
        """Where the model would begin to write. Its reasoning or its calls may come before its content."""
        start = self.content(turn)[0]
        if not turn:
            return start
        history = self._marked(turn - 1)[:turn]
        if "add_generation_prompt" in str(self.tokenizer.chat_template):
            asked = self._render(history, add_generation_prompt=True)
        else:
            asked = self._render([*history, _BARE_REPLY]).rpartition(MARK)[0]
        _, mark, opening = asked.partition(MARK)
        previous = self.content(turn - 1)[1]
        return min(start, previous + _shared(opening, self.text[previous:])) if mark else start

    def calls_end(self, turn: int) -> int:
        return max(self.content(turn)[1], _shared(self._render(self.messages[: turn + 1]).rstrip(), self.text))

    def lost_call(self) -> str | None:
        """The name of a tool whose call is not in the text."""
        for turn, message in enumerate(self.messages):
            for call in message.get("tool_calls", ()):
                own = self.text[self.reply_start(turn) : self.content(turn + 1)[0]]
                if (name := call.get("function", call)["name"]) not in own:
                    return name
        return None

    def check_whole(self) -> None:
        """Templates leave out what they do not know. Only the reasoning of earlier turns is meant to go."""
        lost = [f"the call of the tool {name!r:.40}"] if (name := self.lost_call()) else []
        for turn, message in enumerate(self.messages):
            if "tool_calls" not in message and message["content"].strip() not in self.text:
                lost += [] if self._around(turn)[1] else [f"message {turn + 1}, whose role is {message['role']}"]
        last = {key: value for key, value in self.messages[-1].items() if value is not None}
        if is_learnt(last) and reasoning_of(last) not in self.text:
            lost.append("the reasoning of the last reply")
        if lost:
            problem = f"the chat template of {self.tokenizer.name} leaves out {lost[0]}"
            raise JComposerError(printable(f"{problem}. Use a template that writes it, or remove it from the rows."))

    def _marked(self, turn: int) -> list[Message]:
        return [*self.messages[:turn], self.messages[turn] | {"content": MARK}, *self.messages[turn + 1 :]]

    def _render(self, messages: Sequence[Message], **more: Any) -> str:
        return self.tokenizer.render_chat(messages, **self.variables | more)


def _shared(first: str, second: str) -> int:
    return len(first) if second.startswith(first) else len(commonprefix([first, second]))  # noqa: RUF071
