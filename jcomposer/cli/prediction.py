"""`jcomposer predict` and `jcomposer generate`: a finished run's answers to raw input."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import jcomposer

from ..utils.errors import JComposerError, one_line, printable
from .parameters import AllowImports, Source

__all__ = ["generate", "predict"]

Out = Annotated[str | None, typer.Option("-o", "--out", metavar="FILE", help="A .csv, .tsv or .jsonl file to write.")]
BatchSize = Annotated[int, typer.Option(min=1, metavar="N", help="How many inputs the model reads at once.")]


def predict(
    run: Source,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Tables, files, folders, or texts.")],
    out: Out = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The column to read, if not training's. Twice for a pair.")
    ] = None,
    all_classes: Annotated[bool, typer.Option("--all-classes", help="Add each class's probability.")] = False,
    batch_size: BatchSize = 32,
    allow_imports: AllowImports = False,
) -> None:
    """Label texts or images with a run's model. It prints CSV, unless --out names a file."""
    options: dict[str, Any] = {"all_classes": all_classes, "batch_size": batch_size, "allow_imports": allow_imports}
    _report(jcomposer.predict(run, inputs, out or sys.stdout, columns=column, **options))


def generate(
    run: Annotated[str, typer.Argument(metavar="RUN_OR_HUB_NAME", help="A run, a checkpoint, or a model on the hub.")],
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="A text, or a user's message.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    messages: Annotated[
        str | None, typer.Option(metavar="JSON", help="A list of messages, or a file of one. PROMPT follows them.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="A table of prompts, or a text file with one a line.")] = None,
    column: Annotated[str | None, typer.Option(metavar="NAME", help="The table's column of prompts.")] = None,
    out: Out = None,
    chat: Annotated[bool | None, typer.Option(help="Use the chat template. By default, if there is one.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(metavar="N", help="By default 256, if there is room.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Above 0, tokens are drawn at random.")] = None,
    top_k: Annotated[int | None, typer.Option(metavar="N", help="Draw among so many of the likeliest.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw among the likeliest that add up to this.")] = None,
    seed: Annotated[int, typer.Option(help="For the draws.")] = 0,
    batch_size: BatchSize = 16,
    allow_imports: AllowImports = False,
) -> None:
    """Print what a language model writes after a prompt. For a file of prompts it prints CSV."""
    if (file is None) == (prompt is None and messages is None):
        raise JComposerError("Give a prompt or --messages, or else --file.")
    given = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    options |= {"system": system, "chat": chat, "column": column, "seed": seed, "batch_size": batch_size}
    prompts = file or (prompt if messages is None else _conversation(messages, prompt))
    target = out or (sys.stdout if file else None)
    written = jcomposer.generate(run, prompts, target, allow_imports=allow_imports, **options)
    if target:
        _report(written)
    else:
        print("\t".join(map(printable, written.split("\t"))) if sys.stdout.isatty() else written)


def _conversation(messages: str, prompt: str | None) -> list[Any]:
    from ..data.io.files import read_file
    from ..data.io.text import decode_text
    from ..data.language.messages import as_json

    is_inline = messages.lstrip().startswith(("[", "{"))
    turns = as_json(messages if is_inline else decode_text(read_file(Path(messages)).content, messages), "The messages")
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise JComposerError('--messages takes a list such as [{"role": "user", "content": "Hello"}].')
    return turns if prompt is None else [*turns, {"role": "user", "content": prompt}]


def _report(written: Any) -> None:
    if isinstance(written, Path):
        print(one_line(f"Wrote {written}"))
