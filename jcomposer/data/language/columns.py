"""What a table's rows are, as told by the names of its columns."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

from ...utils.errors import ConfigError, JComposerError, suggest

__all__ = ["MASKS", "VERDICTS", "check_columns", "find_columns", "has_columns", "passed_over", "prompt_parts"]

# The first kind that a row has all the columns of. Sets of chats often have a `prompt` or a `text` too.
_KINDS = (("input_ids",), ("messages",), ("prompt", "response"), ("text",))
MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")  # which of the ids are learnt
VERDICTS = ("label", "labels", "weight")  # on a whole row
_FOR_TEMPLATES = ("tools", "documents", "chat_template_kwargs")
_EXTRAS = {
    "input_ids": ("labels", "attention_mask", *MASKS),
    "messages": _FOR_TEMPLATES,
    "prompt": _FOR_TEMPLATES,
    "text": (),
}
# Unlike an id or a URL, these would change what is learnt.
_TELLING = (*VERDICTS, "loss_weights", "position_ids", "segment_ids", "seq_lengths")
_PROMPT_PARTS = ("system", "system_prompt", "instruction", "input", "context")
_SPELLINGS = {"completion": "response"}


def check_columns(columns: Mapping[str, str] | None) -> None:
    roles = [role for kind in _KINDS for role in kind]
    for role in columns or ():
        if role not in roles:
            raise ConfigError(f"is not a kind of column. {suggest(role, roles)}", ("columns", role))
    if columns and not any(columns.keys() <= set(kind) for kind in _KINDS):
        raise ConfigError(
            "must name only one of these: text, messages, input_ids, or prompt with response.", ("columns",)
        )


def find_columns(names: Sequence[str], columns: Mapping[str, str] | None) -> dict[str, str]:
    """Of the `names`, the one for each use."""
    return _find(tuple(names), tuple((columns or {}).items()))


def has_columns(names: Sequence[str], columns: Mapping[str, str] | None) -> bool:
    with contextlib.suppress(JComposerError):
        return bool(find_columns(names, columns))
    return False


@functools.lru_cache(maxsize=64)
def passed_over(names: tuple[str, ...]) -> list[str]:
    """Those that seem to be meant for training, and are not read."""
    return [name for name in names if name.lower() in _TELLING and name not in find_columns(names, None).values()]


@functools.lru_cache(maxsize=64)
def prompt_parts(names: tuple[str, ...]) -> list[str]:
    """Those that a response may depend on, though they are not read."""
    return [name for name in names if name.lower() in _PROMPT_PARTS]


@functools.lru_cache(maxsize=64)
def _find(names: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, str]:
    def named(wanted: str) -> str | None:
        return wanted if wanted in names else next((name for name in names if name.lower() == wanted.lower()), None)

    found = {role: name for spelling, role in _SPELLINGS.items() if (name := named(spelling))}
    found |= {role: name for name in reversed(names) if (role := name.lower())}
    for role, wanted in columns:
        if (name := named(wanted)) is None:
            raise JComposerError(f"there is no column {wanted!r}. {suggest(wanted, names)[:200]}")
        found[role] = name
    for kind in _KINDS:
        if dict(columns).keys() <= set(kind) <= found.keys():
            return {role: found[role] for role in (*kind, *_EXTRAS[kind[0]]) if role in found}
    raise JComposerError(
        f"found no column text, messages, input_ids, or prompt with response, among {list(names)!s:.120}. "
        "Name yours, as in columns: {text: body}, or delete any title above the header."
    )
