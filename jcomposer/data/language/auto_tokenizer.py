"""What transformers makes of a tokenizer's files.

Importing it takes seconds, and loads torch where that is installed. So its answer is kept in the cache.
"""

import datetime
import functools
import importlib.metadata
import json
import logging
import operator
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import JComposerError, first_line, printable
from ..io.cache import Cache
from .tokenizer_files import read_files

__all__ = ["GENERIC", "Parts", "Template", "read_parts"]

GENERIC = "PreTrainedTokenizerFast"  # the class that takes a tokenizer.json as it is

_FORMAT = 3  # goes up whenever the same files would give other parts
_TODAY = datetime.datetime(2024, 7, 26)  # Llama 3's default. The real date would change the tokens from day to day
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# For files that name no class. The first family whose tokens are all there applies.
_FAMILIES = (
    dict(zip(_ROLES[2:], ("[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"), strict=True)),
    dict(zip(_ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True)),
    dict.fromkeys(_ROLES[:3], "<|endoftext|>"),
    dict(zip(_ROLES[:3], ("<s>", "</s>", "<unk>"), strict=True)),
)


class Parts(NamedTuple):
    """Plain data.

    Attributes:
        definition: The JSON from which the `tokenizers` library splits text as transformers does.
        config: A tokenizer_config.json that goes with the `original`, or else with the `definition`.
        original: The tokenizer.json, where a model's class rebuilds it in its own way.
        generation: The generation_config.json.
    """

    definition: str
    roles: dict[str, str]
    config: dict[str, Any]
    original: str | None = None
    generation: dict[str, Any] | None = None
    stop_ids: tuple[int, ...] = ()
    has_type_ids: bool = False


class Template:
    """A tokenizer's `apply_chat_template`, which runs in Jinja's sandbox."""

    def __init__(self, backend: Any, parts: Parts) -> None:
        settings = {key: parts.config[key] for key in ("chat_template", *parts.roles)}
        self._tokenizer = getattr(_transformers(), GENERIC)(tokenizer_object=backend, **settings)

    def __call__(self, messages: list[dict[str, Any]], tools: Any, **variables: Any) -> str:
        template = _dated(self._tokenizer.get_chat_template(tools=tools))
        if any(message.get("content", "") is None for message in messages):  # transformers would drop that key
            template, variables = "{% set messages = with_nulls %}\n" + template, variables | {"with_nulls": messages}
        return self._tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **variables)


def read_parts(name: str) -> Parts:
    try:
        versions = list(map(importlib.metadata.version, ("transformers", "tokenizers")))
    except ImportError:
        problem = f"The tokenizer {name} needs transformers. Run: pip install 'jcomposer[text]'"
        raise JComposerError(printable(problem)) from None
    files = read_files(name)
    try:
        return Parts(*Cache().remembered([_FORMAT, versions, files], lambda: _parts(files)))
    except Exception as error:  # the libraries raise nothing narrower
        problem = f"The files of the tokenizer {name} are damaged, or need code of their own: {first_line(error)}."
        raise JComposerError(printable(f"{problem} Copy or download them again, or name another.")) from None


@functools.lru_cache(maxsize=8)
def _dated(template: str) -> str:
    """transformers passes a template no function, so each call of the clock is replaced by its answer."""
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(_TODAY.strftime(call[2])), template)


def _parts(files: dict[str, str]) -> Parts:
    config, generation = _settings(files, "tokenizer_config"), _settings(files, "generation_config")
    tokenizer = _loaded(files, config.get("tokenizer_class"))
    backend, is_generic = tokenizer.backend_tokenizer, type(tokenizer) is getattr(_transformers(), GENERIC)
    roles = {role: tokenizer.special_tokens_map[role] for role in _ROLES if role in tokenizer.special_tokens_map}
    backend.no_padding()
    backend.no_truncation()
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    backend.add_special_tokens([token for token in tokenizer.all_special_tokens if token not in special])
    has_frame = _settings(files, "tokenizer").get("post_processor")
    if is_generic and {"cls_token", "sep_token"} <= roles.keys() and not has_frame:
        from tokenizers.processors import RobertaProcessing

        backend.post_processor = RobertaProcessing(
            (tokenizer.sep_token, tokenizer.sep_token_id), (tokenizer.cls_token, tokenizer.cls_token_id)
        )
    if not backend.get_vocab_size(with_added_tokens=False):
        raise ValueError("the vocabulary is empty")
    backend.encode("\N{GOTHIC LETTER AHSA}")  # without its token for the unknown, it would fail on some rare word

    config = {key: value for key, value in config.items() if key != "auto_map" and not key.endswith("_file")} | roles
    config["tokenizer_class"] = GENERIC if is_generic else type(tokenizer).__name__
    config["added_tokens_decoder"] = {
        str(id): token.__getstate__() for id, token in sorted(backend.get_added_tokens_decoder().items())
    }
    config["chat_template"] = tokenizer.chat_template
    stops = generation.get("eos_token_id")
    stops = (stops,) if isinstance(stops, int) else tuple(map(operator.index, stops or ()))
    original = None if is_generic else files.get("tokenizer.json")
    is_like_bert = "cls_token" in roles and any(backend.encode("a", "b").type_ids)
    has_type_ids = is_like_bert if is_generic else "token_type_ids" in tokenizer.model_input_names
    return Parts(backend.to_str(), roles, config, original, generation, stops, has_type_ids)


def _loaded(files: dict[str, str], kind: str | None) -> Any:
    """From clean copies, since transformers reads neither a byte-order mark nor UTF-16."""
    transformers = _transformers()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(text.encode())
        if kind and not (kind in (GENERIC, "TokenizersBackend") and "tokenizer.json" in files):
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if "tokenizer.json" not in files:
            return _of_vocabulary(folder, files)
        tokenizer = getattr(transformers, GENERIC).from_pretrained(folder)
        for role, token in () if kind else _family(tokenizer.get_vocab()).items():
            if role not in tokenizer.init_kwargs:
                setattr(tokenizer, role, token)
        return tokenizer


def _of_vocabulary(folder: str, files: dict[str, str]) -> Any:
    """Where no class is named, none may add its special tokens to a vocabulary that lacks them."""
    is_bert = "vocab.txt" in files
    usual = _family(files["vocab.txt"].split("\n") if is_bert else json.loads(files["vocab.json"]))
    named = _settings(files, "tokenizer_config") | _settings(files, "special_tokens_map")
    roles = {role: usual.get(role, "[UNK]" if is_bert and role == "unk_token" else None) for role in _ROLES}
    kind = "BertTokenizer" if is_bert else "RobertaTokenizer" if "cls_token" in usual else "GPT2Tokenizer"
    tokenizer = getattr(_transformers(), kind).from_pretrained(folder, **{r: roles[r] for r in roles if r not in named})
    if is_bert and not tokenizer.cls_token:
        tokenizer.backend_tokenizer.post_processor = None
    return tokenizer


def _family(vocabulary: Collection[str]) -> dict[str, str]:
    return next((roles for roles in _FAMILIES if all(token in vocabulary for token in roles.values())), {})


def _settings(files: dict[str, str], name: str) -> dict[str, Any]:
    return json.loads(files.get(f"{name}.json", "{}"))


def _transformers() -> Any:
    """Without its notice that PyTorch is missing, which tokenizers do not need."""
    logger, quiet = logging.getLogger("transformers"), lambda record: False
    logger.addFilter(quiet)
    try:
        return importlib.import_module("transformers")
    finally:
        logger.removeFilter(quiet)
