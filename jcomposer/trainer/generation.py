"""What a finished run, or a model from the hub, writes in reply to prompts."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..checkpoint import Manifest, open_checkpoint
from ..checkpoint.finding import Source
from ..core.task.batch import Batch
from ..data.io.rows import Record
from ..data.language.messages import as_messages, as_text
from ..data.language.tokenizer import Tokenizer
from ..data.tables.cells import as_list, cell_of, is_empty
from ..data.tables.inputs import INPUT, Inputs
from ..interop import from_pretrained
from ..interop.generating import TorchWriter
from ..interop.pretrained import find_pretrained
from ..prompting.completion import Completions, Decoding, Targets, new_tokens, tokenizer_for
from ..prompting.encoding import Encoder, Limits
from ..utils.errors import JComposerError, require
from ..utils.validation import written_arguments
from .answering import Advance, Out, Questions
from .inference import load_model
from .process import use_compile_cache
from .results import Result

__all__ = ["generate"]

_NEW_TOKENS = 256
_MOST_TOKENS = 512  # of an encoder's input, where no run names a limit


def generate(
    source: Source | Result,
    prompts: Any,
    out: Out = None,
    *,
    system: str | None = None,
    chat: bool | None = None,
    column: str | None = None,
    batch_size: int = 16,
    seed: int = 0,
    allow_imports: bool = False,
    **decoding: Any,
) -> Any:
    """The new text for one prompt or conversation, and a list for several. Given `out`, it returns that instead.

    Args:
        source: A run, its folder or a checkpoint; or a model's name on the hub, or a folder in its layout.
        prompts: A text, a list of messages, a list of either, or the `Path` of a text file or a table.
        out: A .csv, .tsv or .jsonl file, or a stream for CSV, to write each prompt to with its `output`.
        system: A message that goes before each conversation.
        chat: Whether prompts go through the chat template. By default they do if the tokenizer has one.
        column: A table's column of prompts. By default `messages`, `prompt`, or the one that the run read.
        **decoding: `max_new_tokens`, `temperature`, `top_k`, `top_p`, `do_sample` and `eos_token_id`.
    """
    require(batch_size >= 1, "batch_size", "must be 1 or more.")
    require(0 <= seed < 2**32, "seed", "must lie between 0 and 2**32 - 1.")
    Decoding.of(decoding)
    source = source.run_dir if isinstance(source, Result) else source
    hub = find_pretrained(source)
    manifest = None if hub else open_checkpoint(source).manifest
    settings = written_arguments(manifest.config["train_dataset"]) if manifest else {}
    if not (name := hub.address if hub else manifest and manifest.tokenizer):
        raise JComposerError(
            "The run has no tokenizer, so it cannot read a prompt. To classify, use jcomposer predict."
        )
    tokenizer = tokenizer_for(name, manifest.conventions if manifest else {})
    chat = tokenizer.chat_template is not None if chat is None else chat
    columns = [column] if column else _columns(settings)
    read = functools.partial(_prompt, columns=columns, tokenizer=tokenizer, chat=chat, system=system)
    is_one = isinstance(prompts, str) or _is_conversation(prompts)
    given = prompts if isinstance(prompts, os.PathLike) else [prompts] if is_one else list(prompts)
    questions = Questions.checked(functools.partial(_records, given, columns), read, out)

    limits, write, has_encoder = _writer(source, hub, manifest, allow_imports)
    room = _NEW_TOKENS if limits.length is None else min(_NEW_TOKENS, limits.length // 2)
    chosen, encoder = Decoding.of(decoding, max_new_tokens=room), Encoder(tokenizer, limits)
    size, parts = min(batch_size, questions.count), itertools.count()

    def answer(texts: list[str], advance: Advance) -> list[dict[str, str]]:
        most = min(settings.get("max_seq_length", _MOST_TOKENS), limits.length or 2**31)
        job = Targets(tokenizer, texts, chosen, most) if has_encoder else Completions(encoder, texts, chosen, chat=chat)
        part_seed = (seed + next(parts)) % 2**32  # rows are numbered anew in each part

        def tokens(batch: Batch) -> np.ndarray:
            # Batches are filled up, since each number of rows would be one more compile.
            rows = len(numbers := batch["number"])
            new = write(job.decoding, jax.tree.map(lambda x: x[np.arange(size) % rows], batch), part_seed)
            advance(len({*numbers.tolist()}))
            return new[:rows]

        return [{"output": text} for text in job.texts(job.buckets.map(lambda batches: map(tokens, batches), size))]

    rows = questions.answered(answer, ["output"], batch_size)
    texts = rows if out else [next(reversed(row.values())) for row in rows]
    return texts[0] if is_one and not out else texts


def _columns(settings: Mapping[str, Any]) -> list[str]:
    """Those that may hold the prompts, best first."""
    own = [
        settings.get("text"),
        settings.get("prompt"),
        *map((settings.get("columns") or {}).get, ("messages", "prompt")),
    ]
    return [*(name for name in own if isinstance(name, str)), "messages", "prompt", INPUT, "text"]


def _is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(isinstance(each, Mapping) for each in given)


def _records(given: Any, columns: Sequence[str]) -> Iterator[Record]:
    if isinstance(given, os.PathLike):
        return Inputs("text", columns).records([given])
    return ((f"Prompt {number}", {INPUT: each}) for number, each in enumerate(given, 1))


def _prompt(
    place: str, record: Mapping[str, Any], columns: Sequence[str], tokenizer: Tokenizer, chat: bool, system: str | None
) -> str:
    """As the model reads it."""
    present = {name.casefold() for name in record}
    cell = cell_of(record, column := next((name for name in columns if name.casefold() in present), columns[0]))
    is_listed = isinstance(cell, list | tuple) or (column != INPUT and str(cell).lstrip().startswith("[{"))
    if not chat:
        if is_listed or system is not None:
            fix = (
                "Leave the chat template on." if tokenizer.chat_template else "Use a chat model, or give a plain text."
            )
            raise JComposerError(f"messages and a system prompt need a chat template. {fix}")
        return as_text(cell, "prompt")
    turns = as_list(list(cell) if isinstance(cell, tuple) else cell, column) if is_listed else None
    messages = as_messages(turns or [{"role": "user", "content": as_text(cell, "prompt")}], tokenizer.chat_template)
    if messages[-1]["role"] == "assistant":
        raise JComposerError("the last message is the assistant's, so there is nothing to reply to. Remove it.")
    if system is not None and messages[0]["role"] == "system":
        raise JComposerError("the messages have a system prompt already. Keep one of the two.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    tools = None if is_empty(record.get("tools")) else as_list(record["tools"], "tools")
    return tokenizer.render_chat([*opening, *messages], add_generation_prompt=True, tools=tools or None)


def _writer(
    source: Any, hub: Any, manifest: Manifest | None, allow_imports: bool
) -> tuple[Limits, Callable[[Decoding, Batch, int], np.ndarray], bool]:
    """The model's limits, what gives its new tokens, and whether it reads its prompt with an encoder."""
    if hub.is_module if hub else manifest and "transformers" in manifest.model:
        writer = TorchWriter.of(hub or source, allow_imports)
        return Limits(writer.vocab_size, writer.positions), writer, writer.has_encoder
    if not manifest or manifest.config["compile_cache"]:
        use_compile_cache()
    model = from_pretrained(source) if hub else load_model(source, allow_imports=allow_imports)
    return Limits.of(model), functools.partial(new_tokens, model), False
