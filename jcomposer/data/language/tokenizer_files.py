"""Finds a tokenizer's files, in a folder or on the hub."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...storage import hub
from ...utils.errors import JComposerError, printable
from ...utils.validation import expand_path
from ..io.files import list_folder, read_file, reading
from ..io.text import decode_text

__all__ = ["BYTE_TOKENS", "absolute_name", "byte_definition", "read_files", "stamp"]

BYTE_TOKENS = {"<|pad|>": 253, "<|mask|>": 254, "<|end|>": 255}

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")
_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json", "generation_config.json"),
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
)


def absolute_name(name: str | os.PathLike[str]) -> str:
    """A name that means the same tokenizer in any working directory."""
    if isinstance(name, str):
        is_path = not name.startswith(hub.SCHEME) and (os.path.lexists(name) or name.lower().endswith(".json"))
        if name == "bytes" or (hub.full_name(name) and not is_path):
            return name
    return str(expand_path(name, "tokenizer"))


def stamp(name: str) -> object:
    """Changes when a local tokenizer's files do."""
    path = Path(name)
    with reading(path):
        files = [path, *_known_files(path).values()] if path.is_absolute() else []
        return tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())


def read_files(name: str) -> dict[str, str]:
    """The text of each, by its usual name."""
    paths = _local_files(Path(name)) if Path(name).is_absolute() else _hub_files(name)
    return {file: _text(file, path) for file, path in paths.items()}


def _text(file: str, path: Path) -> str:
    text = decode_text(read_file(path).content, str(path))
    if file.endswith(".txt"):  # a blank line at the end would be a token
        text = "\n".join(line.rstrip(" \t") for line in text.rstrip(" \t\n").split("\n"))
    if file in (*_VOCABULARIES, "merges.txt") and not text.strip():
        raise JComposerError(printable(f"{path} is empty. Copy or download it again."))
    if file in _SETTINGS and file.endswith(".json"):
        try:
            json.loads(text)
        except json.JSONDecodeError as error:
            raise JComposerError(printable(f"{path}, line {error.lineno}: {error.msg}. Fix the JSON.")) from None
    return text


def _known_files(path: Path) -> dict[str, Path]:
    """Those in the folder `path`, or beside the file, whatever the case of their names."""
    folder = path.parent if path.is_file() else path
    present = {entry.name.lower(): entry for entry in list_folder(folder)} if path.exists() else {}
    files = {name: present.get(name, folder / name) for name in (*_VOCABULARIES, "merges.txt", *_SETTINGS)}
    return {name: file for name, file in files.items() if file.is_file()}


def _local_files(path: Path) -> dict[str, Path]:
    if not path.exists():
        problem = f"The tokenizer {path} does not exist. Name bytes, a folder, or one on the hub as owner/name."
        raise JComposerError(printable(problem))
    if path.is_file() and path.name.lower() not in _VOCABULARIES:  # the settings beside it may be another's
        return {"tokenizer.json": path}
    return _gather(str(path), _known_files(path).get)


def _hub_files(name: str) -> dict[str, Path]:
    with hub.visiting(name) as repository:
        if not any(map(repository.find, _VOCABULARIES)):
            repository.get("config.json")  # to tell a missing model from one without a tokenizer
        return _gather(name, repository.find)


def _gather(name: str, find: Callable[[str], Path | None]) -> dict[str, Path]:
    for needed in ["tokenizer.json"], ["vocab.txt"], ["vocab.json", "merges.txt"]:
        if all(map(find, needed)):
            return {file: path for file in (*needed, *_SETTINGS) if (path := find(file))}
    lack = "has no tokenizer.json, vocab.txt, or vocab.json with merges.txt"
    fix = "Name another tokenizer, or convert this one with transformers' save_pretrained."
    if not Path(name).is_absolute() and hub.is_offline():
        lack, fix = f"{lack} in the hub's cache", "Unset HF_HUB_OFFLINE."
    raise JComposerError(printable(f"{name} {lack}. {fix}"))


def byte_definition() -> dict[str, Any]:
    """The tokenizer.json of `bytes`: no merges, so every character falls back on its bytes."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    first, second = ({"Sequence": {"id": name, "type_id": type}} for type, name in enumerate("AB"))
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(min(BYTE_TOKENS.values()))} | BYTE_TOKENS
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token, **flags} for token, id in BYTE_TOKENS.items()],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first],
            "pair": [first, {"SpecialToken": {"id": "<|end|>", "type_id": 0}}, second],
            "special_tokens": {"<|end|>": {"id": "<|end|>", "ids": [BYTE_TOKENS["<|end|>"]], "tokens": ["<|end|>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
    }
