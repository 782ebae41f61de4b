"""A chat's messages, checked and brought into the form that templates expect."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...utils.errors import JComposerError, suggest

__all__ = [
    "Message",
    "answer_of",
    "as_json",
    "as_messages",
    "as_text",
    "functions_of",
    "is_learnt",
    "is_missing",
    "reasoning_of",
    "spellings",
]

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_NAMES = {"human": "user", **dict.fromkeys(("gpt", "model", "bot", "chatbot", "ai"), "assistant")}
# The keys by which OpenAI's and other trainers' files say whether a turn is learnt, each with the value that means yes.
_SWITCHES = {**dict.fromkeys(("weight", "label", "train", "training", "loss", "loss_mask"), True), "masked": False}
_OTHER_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_REASONING = ("reasoning_content", "thinking", "reasoning")


def as_messages(value: Any, template: object) -> list[Message]:
    """Beside the usual roles they may have those that the `template` names."""
    if not isinstance(value := as_json(value, "the messages"), list):
        raise JComposerError(f"expected a list of messages, not {value!r:.40}.")
    return [_message(each, template) for each in value]


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(key, yes) == yes for key, yes in _SWITCHES.items())


def spellings(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The forms in which one template or another writes tool calls, the usual one first.

    OpenAI's files hold the arguments as JSON, which most templates would encode a second time.
    """
    if not any("tool_calls" in message for message in messages):
        yield messages
        return
    for parses, empty in itertools.product((True, False), ({}, {"content": None}, {"content": ""})):
        yield [_spelt(each, parses, empty) if "tool_calls" in each else each for each in messages]


def functions_of(tools: Iterable[Any]) -> list[dict[str, Any]]:
    """Of tools or their calls, with or without OpenAI's wrapper."""
    inner = (tool.get("function", tool) for tool in tools if isinstance(tool, dict))
    return [function for function in inner if isinstance(function, dict)]


def answer_of(message: Message) -> str:
    """The content, less any reasoning in it."""
    content = message.get("content") or ""
    return (content.rpartition("</think>")[2] if message["role"] == "assistant" else content).strip()


def reasoning_of(message: Message) -> str:
    """From its own field, or else from the start of the content."""
    inline, end, _ = (message.get("content") or "").partition("</think>")
    own = next((message[key] for key in _REASONING if isinstance(message.get(key), str)), "")
    return (own or (inline.replace("<think>", "") if end else "")).strip()


def is_missing(value: Any) -> bool:
    """A data frame writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_json(value: Any, name: str) -> Any:
    """A list or a mapping, which a CSV cell or an API holds as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except (ValueError, RecursionError):
        raise JComposerError(f"{name} are not valid JSON. Fix them.") from None


def as_text(cell: Any, name: str) -> str:
    text = str(cell) if type(cell) is int else cell
    if not isinstance(text, str):
        raise JComposerError(f"the {name} is {text!r:.40}, which is not text. Fix the row, or remove it.")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise JComposerError(
            f"the {name} holds {text[error.start]!a}, which is half of a Unicode surrogate pair. Remove it."
        ) from None
    return text


def _message(given: Any, template: object) -> Message:
    message = {key: x for key, x in given.items() if not is_missing(x)} if isinstance(given, dict) else {}
    if "role" not in message:
        message = {_OTHER_KEYS.get(key, key): x for key, x in message.items()}
    if isinstance(parts := message.get("content"), list) and all(map(_is_text, parts)):
        message["content"] = "".join(part["text"] for part in parts)
    if "function_call" in message:  # the older form of OpenAI's
        message.setdefault("tool_calls", [{"type": "function", "function": message["function_call"]}])
    if calls := as_json(message.pop("tool_calls", None), "the tool_calls"):
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if not (isinstance(message.get("role"), str) and isinstance(message.get("content", "" if calls else None), str)):
        raise JComposerError(f"a message needs a role and a content, both text, but got {given!r:.80}.")

    role = message["role"].strip().lower()
    message["role"] = role = _OTHER_NAMES.get(role, role)
    if role not in _ROLES and not re.search(rf"""(==|\bin\b)[^%}}]*['"]{re.escape(role)}\\?['"]""", str(template)):
        raise JComposerError(f"the chat template knows no role {role!r:.40}. {suggest(role, _ROLES)}")
    for key, yes in _SWITCHES.items():
        if message.get(key, 0) not in (0, 1):
            raise JComposerError(f"a message has the {key} {message[key]!r:.40}. Give 1 to learn it, or else 0.")
        if message.get(key) == yes and key != "masked" and role != "assistant":
            raise JComposerError(f"only the assistant's turns are learnt, so remove the {key} from that of the {role}.")
    return message


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type", "text") == "text"


def _spelt(message: Message, parses: bool, empty: Any) -> Message:
    parsed = list(map(_parsed, message["tool_calls"]))
    return message | ({"tool_calls": parsed} if parses else {}) | ({} if message.get("content") else empty)


def _parsed(call: Any) -> dict[str, Any]:
    function = next(iter(functions_of([call])), {})
    if not isinstance(function.get("name"), str):
        raise JComposerError(f"a tool call needs a function with a name, but got {call!r:.80}.")
    if "arguments" in function:
        function = function | {"arguments": as_json(function["arguments"], "a tool call's arguments")}
    return call | {"function": function} if "function" in call else function
