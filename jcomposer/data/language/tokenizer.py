"""Text to ids and back: bytes, or a Hugging Face tokenizer as transformers builds it."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...storage.disk import replacing
from ...utils.errors import JComposerError, printable
from . import tokenizer_files
from .auto_tokenizer import GENERIC, Parts, Template, read_parts

__all__ = ["MARK", "Tokenizer", "load_tokenizer"]

Ids = list[list[int]]

MARK = "\ue000\ue001"  # finds a message in a chat's text. It is of private use, so no template or filter knows it

_PROBE = "It's 12345 Cafés,\n\n  日本"  # shows how text is normalised and split; checkpoints depend on it
_CHARACTERS_AT_ONCE = 1 << 21
_LEAD = 64  # the characters of a prompt that can bear on how the text after it is split


class Tokenizer:
    """Made by `load_tokenizer`. Any thread may use it.

    Attributes:
        roles: Special tokens by their use, under transformers' names, such as `eos_token`.
        has_type_ids: Whether its models take `token_type_ids`.
        stop_ids: Every id that ends a generation.
        frame: The ids that `encode` puts before a text, and those it puts after.
    """

    def __init__(self, name: str, parts: Parts) -> None:
        self.name, self._parts = name, parts
        self.has_type_ids = parts.has_type_ids
        self.roles, self.chat_template = parts.roles, parts.config.get("chat_template")
        self.bos_id, self.eos_id, self.pad_id, self.mask_id = (
            self._id_of(self.roles[role]) if role in self.roles else None
            for role in ("bos_token", "eos_token", "pad_token", "mask_token")
        )
        self.stop_ids = tuple(dict.fromkeys(id for id in (self.eos_id, *parts.stop_ids) if id is not None))

    def __repr__(self) -> str:
        return f"load_tokenizer({self.name!r})"

    @functools.cached_property
    def vocab_size(self) -> int:
        return 1 + max(self._vocabulary().values())

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(id for id, token in self._backend.get_added_tokens_decoder().items() if token.special)

    @functools.cached_property
    def fingerprint(self) -> str:
        content = [self._parts.definition, sorted(self.roles.items()), self.chat_template]
        content += ["split_special_tokens"] if self._parts.config.get("split_special_tokens") else []
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]

    @functools.cached_property
    def signature(self) -> dict[str, Any]:
        """Of what its ids mean. Unlike the `fingerprint`, it outlives a new chat template or library version.

        Appended special tokens stand apart from the digest, since one more, such as for padding, changes no other id.
        """
        appended = self._appended()
        content = [sorted(self._vocabulary().items() - appended.items()), self.encode([_PROBE])]
        return {"digest": hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24], "appended": appended}

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        encoding = self._backend.encode("a")
        inner = [place for place, added in enumerate(encoding.special_tokens_mask) if not added] or [len(encoding)]
        return encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :]

    @functools.cached_property
    def adds_space(self) -> bool:
        """Whether it takes a text to start with a space, as SentencePiece's do."""
        once, twice = self.encode(["a", "a a"], special=False)
        return twice == 2 * once

    @functools.cached_property
    def reply_stop_ids(self) -> tuple[int, ...]:
        """The `stop_ids`, and the token with which the chat template ends a reply. A base model's lack that one."""
        with contextlib.suppress(JComposerError):
            chat = self.render_chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": MARK}])
            after = self.encode([chat.partition(MARK)[2]], special=False)[0]
            added = self._backend.get_added_tokens_decoder()  # which need not be marked as special
            enders = [id for id in after if id in added and added[id].content.strip()]
            return tuple(dict.fromkeys([*self.stop_ids, *enders[:1]]))
        return self.stop_ids

    @property
    def generation_config(self) -> dict[str, Any]:
        """That of the model whose files it came with."""
        return self._parts.generation or {}

    def encode(self, texts: Sequence[str], *, special: bool = True) -> Ids:
        """Each text's ids, whole. With `special` they stand in the `frame`, such as BERT's [CLS] and [SEP]."""
        return [encoding.ids for encoding in self._encodings(texts, special)]

    def encode_after(self, prompts: Sequence[str], texts: Sequence[str]) -> Ids:
        """The ids with which each text goes on from the ids of its prompt, with nothing between them."""
        if not self.adds_space:
            return self.encode(texts, special=False)

        def continued(prompt: str, text: str) -> list[int]:
            for lead in prompt, "\n":  # the second serves where a token would span the join
                before, whole = self.encode([lead, lead + text], special=False)
                if whole[: len(before)] == before:
                    return whole[len(before) :]
            return self.encode([text], special=False)[0]

        return [continued(prompt[-_LEAD:], text) for prompt, text in zip(prompts, texts, strict=True)]

    def encode_pairs(self, firsts: Sequence[str], seconds: Sequence[str] | None, max_length: int) -> tuple[Ids, Ids]:
        """Ids and type ids, with special tokens. What is too long loses the end of its longer text first."""
        backend = self._backend
        room = self._room(max_length, backend.num_special_tokens_to_add(seconds is not None))
        sides = [self._encodings(texts, False) for texts in ([firsts] if seconds is None else [firsts, seconds])]
        rows = []
        for row in zip(*sides, strict=True):
            for encoding, length in zip(row, _longest_first(list(map(len, row)), room), strict=True):
                encoding.truncate(length + 1)  # each cut keeps what it removes, and a pair would combine all those
                encoding.truncate(length)
            rows.append(backend.post_process(*row))
        return [row.ids for row in rows], [row.type_ids for row in rows]

    def offsets(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of `text` without the frame, and the character at which each one ends."""
        encoding = self._backend.encode(_valid([text])[0], add_special_tokens=False)
        return encoding.ids, [stop for _, stop in encoding.offsets]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return self._backend.decode([int(id) for id in ids], skip_special_tokens=not special)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = False,
        tools: Any = None,
        **variables: Any,
    ) -> str:
        """The text holds its own special tokens, so encode it with `special=False`."""
        if self.chat_template is None:
            raise JComposerError(printable(f"The tokenizer {self.name} has no chat template. Use a chat model's."))
        try:
            return self._template(
                list(map(dict, messages)), tools, add_generation_prompt=add_generation_prompt, **variables
            )
        except Exception as error:  # a template can raise whatever Python can
            raise JComposerError(printable(f"The chat template of {self.name} fails: {str(error)[:200]}")) from None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files from which transformers makes this same tokenizer."""
        inputs = ["input_ids", *["token_type_ids"] * self.has_type_ids, "attention_mask"]
        config = {key: value for key, value in self._parts.config.items() if value or key != "chat_template"}
        config |= {"model_input_names": inputs} if config["tokenizer_class"] == GENERIC else {}
        files = {
            "tokenizer.json": self._parts.original or self._parts.definition,
            "tokenizer_config.json": json.dumps(config, indent=2),
        }
        for name, text in files.items():
            with replacing(Path(folder, name)) as out:
                out.write(text.encode())

    @functools.cached_property
    def _backend(self) -> Any:
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self._parts.definition)
        backend.encode_special_tokens = bool(self._parts.config.get("split_special_tokens"))
        return backend

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._backend, self._parts)

    def _encodings(self, texts: Sequence[str], special: bool) -> Iterator[Any]:
        """Many at a time, for the library to spread over the cores, but few enough to fit in memory."""
        totals = itertools.accumulate(map(len, texts := _valid(texts)))
        for _, group in itertools.groupby(zip(texts, totals, strict=True), lambda pair: pair[1] // _CHARACTERS_AT_ONCE):
            yield from self._backend.encode_batch_fast([text for text, _ in group], add_special_tokens=special)

    def _id_of(self, token: str) -> int:
        return self._backend.token_to_id(token)

    def _vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def _appended(self) -> dict[str, int]:
        backend = self._backend
        return {backend.id_to_token(id): id for id in sorted(self.special_ids) if backend.model.id_to_token(id) is None}

    def _room(self, max_length: int, added: int) -> int:
        if max_length <= added:
            raise JComposerError(f"A length of {max_length} leaves no room beside {added} special tokens. Raise it.")
        return max_length - added


class _Bytes(Tokenizer):
    """A token is a byte of UTF-8. The special ones are bytes that UTF-8 never uses, and no text spells them."""

    vocab_size = 256
    special_ids = frozenset(tokenizer_files.BYTE_TOKENS.values())

    def __init__(self) -> None:
        roles = {"pad_token": "<|pad|>", "mask_token": "<|mask|>", "eos_token": "<|end|>"}
        config = roles | {"tokenizer_class": GENERIC, "split_special_tokens": True}
        super().__init__("bytes", Parts(json.dumps(tokenizer_files.byte_definition()), roles, config))
        self.frame = [], []

    def encode(self, texts: Sequence[str], *, special: bool = True) -> Ids:
        return [list(text.encode()) for text in _valid(texts)]

    def encode_pairs(self, firsts: Sequence[str], seconds: Sequence[str] | None, max_length: int) -> tuple[Ids, Ids]:
        room = self._room(max_length, seconds is not None)
        if seconds is None:
            ids = [row[:room] for row in self.encode(firsts)]
            return ids, [[0] * len(row) for row in ids]
        ids, types = [], []
        for first, second in zip(self.encode(firsts), self.encode(seconds), strict=True):
            left, right = _longest_first([len(first), len(second)], room)
            ids.append([*first[:left], *self.stop_ids, *second[:right]])
            types.append([0] * (left + 1) + [1] * right)
        return ids, types

    def offsets(self, text: str) -> tuple[list[int], list[int]]:
        return self.encode([text])[0], [stop for stop, character in enumerate(text, 1) for _ in character.encode()]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        names = {id: token.encode() * special for token, id in tokenizer_files.BYTE_TOKENS.items()}
        known = (int(id) for id in ids if id < self.vocab_size)  # a model's vocabulary may be padded
        return b"".join(names.get(id, bytes([id])) for id in known).decode(errors="replace")

    def _id_of(self, token: str) -> int:
        return tokenizer_files.BYTE_TOKENS[token]

    def _vocabulary(self) -> dict[str, int]:
        return tokenizer_files.byte_definition()["model"]["vocab"]

    def _appended(self) -> dict[str, int]:
        return {}


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """`bytes`, a name on the hub, a folder in the hub's layout, or a tokenizer.json."""
    name = tokenizer_files.absolute_name(name)
    return _load(name, tokenizer_files.stamp(name))


@functools.lru_cache(maxsize=8)
def _load(name: str, stamp: object) -> Tokenizer:
    return _Bytes() if name == "bytes" else Tokenizer(name, read_parts(name))


def _valid(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("Give a list of texts.")
    try:
        for text in texts:
            text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        around = error.object[max(0, error.start - 20) : error.end + 20]
        raise JComposerError(f"The text {around!a} holds half of a Unicode character. Remove it.") from None
    return list(texts)


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """An odd token goes to the longer text, or else to the second, as in the `tokenizers` library."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
