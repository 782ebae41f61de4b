"""From prompts to the texts that a model continues them with."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..core.task.batch import Batch
from ..data.conventions import Conventions, has_other_tokenizer, heritage_of
from ..data.language.tokenizer import Tokenizer, load_tokenizer
from ..models.generation import check_decoding, generate
from ..utils.components import as_list
from ..utils.errors import ConfigError, JComposerError, require, warn
from ..utils.validation import validate_arguments
from .buckets import Buckets
from .encoding import Encoder, Limits

__all__ = ["Completions", "Decoding", "Targets", "complete", "new_tokens", "tokenizer_for"]


def complete(
    model: Any,
    prompts: Sequence[str],
    tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
    *,
    chat: bool = False,
    batch_size: int = 16,
    seed: int = 0,
    **generate_kwargs: Any,
) -> list[str]:
    """The new text after each prompt, up to the tokenizer's end of text, or the end of a chat's turn.

    Args:
        model: A causal language model in eval mode.
        tokenizer: `bytes`, a name on the hub or a folder. By default, the one that the model was trained with.
        chat: Whether each prompt is a user's message, to be put in the tokenizer's chat template.
        **generate_kwargs: `max_new_tokens`, `temperature`, `top_k`, `top_p`, `do_sample` and `eos_token_id`.
    """
    is_stored = isinstance(model, str | os.PathLike) or hasattr(model, "run_dir")
    fix = "Pass jcomposer.load_model(run), or jcomposer.interop.from_pretrained(name) for one on the hub."
    require(not is_stored, "model", f"must be the model itself, and not a run, a path or a name. {fix}")
    require(batch_size >= 1, "batch_size", "must be 1 or more.")
    trained, own = heritage_of(model)
    if not (tokenizer := tokenizer or own):
        raise ConfigError("is needed, since the model has none. Give a hub name, a folder or bytes.", ("tokenizer",))
    if own and "tokenizer" not in trained:
        with contextlib.suppress(JComposerError):  # a pretrained model may come without one
            trained = {"tokenizer": load_tokenizer(own).signature}
    encoder = Encoder(tokenizer_for(tokenizer, trained), Limits.of(model))
    completions = Completions.of(encoder, prompts, Decoding.of(generate_kwargs), chat=chat)
    tokens = functools.partial(new_tokens, model, completions.decoding, seed=seed)
    return completions.texts(completions.buckets.map(lambda batches: map(tokens, batches), batch_size))


def new_tokens(model: Any, decoding: "Decoding", batch: Batch, seed: int) -> np.ndarray:
    return np.asarray(_generate(decoding, model, batch, jax.random.key(seed)))


def tokenizer_for(given: str | os.PathLike[str] | Tokenizer, trained: Conventions) -> Tokenizer:
    tokenizer = given if isinstance(given, Tokenizer) else load_tokenizer(given)
    is_other = has_other_tokenizer(trained, {"tokenizer": tokenizer.signature})
    require(
        not is_other, "tokenizer", "is not the one that the model was trained with. Leave it out, or name that one."
    )
    return tokenizer


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen. By default, greedily.

    Attributes:
        do_sample: Hugging Face's switch. True means a temperature of 1, unless one is given, and false means 0.
        eos_token_id: The ids that end a text, in place of the tokenizer's.
    """

    max_new_tokens: int = 64
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    do_sample: bool | None = None
    eos_token_id: int | tuple[int, ...] | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], **defaults: Any) -> "Decoding":
        given = validate_arguments(cls, settings)
        problem = "has no effect with do_sample: false. Remove one of them."
        require(not (given.get("temperature") and given.get("do_sample") is False), "temperature", problem)
        return cls(**defaults | given)

    def __post_init__(self) -> None:
        if self.temperature is None or self.do_sample is False:
            object.__setattr__(self, "temperature", float(bool(self.do_sample)))
        check_decoding(self.max_new_tokens, self.temperature or 0, self.top_k, self.top_p)
        for name in ("top_k", "top_p", "do_sample"):
            problem = "has no effect on greedy decoding. Give a temperature above 0."
            require(self.temperature or not getattr(self, name), name, problem)

    def __call__(self, model: Any, batch: Batch, key: jax.Array) -> jax.Array:
        """The new tokens. Each row has a key of its own, so its draws do not depend on the rest of its batch."""
        settings = {name: value for name, value in vars(self).items() if name != "do_sample"}
        if not self.temperature:
            return generate(model, batch["input_ids"], batch["attention_mask"], **settings)

        def draw(model: Any, ids: jax.Array, mask: jax.Array, number: jax.Array) -> jax.Array:
            return generate(model, ids[None], mask[None], **settings, key=jax.random.fold_in(key, number))[0]

        return jax.vmap(draw, (None, 0, 0, 0))(model, batch["input_ids"], batch["attention_mask"], batch["number"])


_generate = jax.jit(Decoding.__call__, static_argnums=0)


class Completions:
    """Prompts as `buckets` to run `decoding` on, and the way from its tokens back to text.

    Args:
        chat: Whether the prompts are chats, which the template has written.
    """

    def __init__(self, encoder: Encoder, prompts: Sequence[str], decoding: Decoding, *, chat: bool = False) -> None:
        self._tokenizer = tokenizer = encoder.tokenizer
        new, length = decoding.max_new_tokens, encoder.limits.length
        problem = f"is {new}, which leaves no room for a prompt in the model's {length} positions. Lower it."
        require(new <= encoder.room(), "max_new_tokens", problem)
        self._prompts = encoder.prompts(prompts, [new] * len(prompts), framed=not chat)
        stops = tokenizer.reply_stop_ids if chat else tokenizer.stop_ids
        self._stops = stops if decoding.eos_token_id is None else tuple(as_list(decoding.eos_token_id))
        self._is_reply = chat
        self.decoding = dataclasses.replace(decoding, eos_token_id=self._stops)
        self.buckets = Buckets(self._prompts, length and length - new, left=True, number=range(len(prompts)))

    @classmethod
    def of(cls, encoder: Encoder, prompts: Sequence[str], decoding: Decoding, *, chat: bool = False) -> "Completions":
        """With `chat`, each prompt is a user's message."""
        is_texts = not isinstance(prompts, str) and len(prompts) and all(isinstance(each, str) for each in prompts)
        require(is_texts, "prompts", "must be a list of one or more texts.")
        if chat:
            messages = ([{"role": "user", "content": prompt}] for prompt in prompts)
            prompts = [encoder.tokenizer.render_chat(each, add_generation_prompt=True) for each in messages]
        return cls(encoder, prompts, decoding, chat=chat)

    def texts(self, tokens: np.ndarray) -> list[str]:
        return [self._text(prompt.tolist(), new.tolist()) for prompt, new in zip(self._prompts, tokens, strict=True)]

    def _text(self, prompt: list[int], new: list[int]) -> str:
        """Decoded after its prompt, since SentencePiece drops the space at the start of a text."""
        new = _until(self._stops, new)
        before, whole = map(self._tokenizer.decode, (prompt, prompt + new))
        return whole[len(before) :] if whole.startswith(before) and not self._is_reply else self._tokenizer.decode(new)


class Targets:
    """As `Completions`, for a model whose encoder reads the prompt and whose decoder writes a text of its own."""

    def __init__(self, tokenizer: Tokenizer, prompts: Sequence[str], decoding: Decoding, max_length: int) -> None:
        rows = list(map(np.array, tokenizer.encode_pairs(prompts, None, max_length)[0]))
        if cut := sum(len(row) == max_length for row in rows):
            warn(f"{cut} of {len(rows)} prompts reach {max_length} tokens, and lose what lies beyond.")
        self._tokenizer, self._stops = tokenizer, tuple(as_list(decoding.eos_token_id)) or tokenizer.stop_ids
        self.decoding = dataclasses.replace(decoding, eos_token_id=self._stops)
        self.buckets = Buckets(rows, max_length, left=False, number=range(len(rows)))

    def texts(self, tokens: np.ndarray) -> list[str]:
        return [self._tokenizer.decode(_until(self._stops, row)) for row in tokens.tolist()]


def _until(stops: Sequence[int], ids: list[int]) -> list[int]:
    return list(itertools.takewhile(lambda id: id not in stops, ids))
