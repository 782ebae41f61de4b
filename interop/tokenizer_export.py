"""The tokenizer and the stop tokens of an exported language model."""

from pathlib import Path
from typing import Any

from jcomposer.data.conventions import has_other_tokenizer
from jcomposer.data.language.tokenizer import load_tokenizer
from jcomposer.utils.errors import JComposerError, warn
from jcomposer.utils.validation import written_arguments

from .export_source import ExportSource
from .formats.hub import read_settings, write_settings

__all__ = ["write_tokenizer"]


def write_tokenizer(exported: ExportSource, folder: Path, name: str | None, size: int) -> dict[str, Any]:
    """`size` is that of the model's vocabulary. Returns the keys of a config that it decides."""
    try:
        if not (known := name or exported.config().get("tokenizer")):
            raise JComposerError("The model's tokenizer is not known.")
        tokenizer = load_tokenizer(known)
    except JComposerError as error:
        if name:
            raise
        warn(f"No tokenizer is written. {error} Name one with --tokenizer (tokenizer= in Python).")
        return dict.fromkeys(("bos_token_id", "eos_token_id"))
    if tokenizer.vocab_size > size:
        raise JComposerError(f"The tokenizer {known} has {tokenizer.vocab_size} tokens, and the model only {size}.")
    if has_other_tokenizer(exported.conventions, {"tokenizer": tokenizer.signature}):
        problem = f"The tokenizer {known} is not the one that the model was trained with"
        if not name:
            raise JComposerError(f"{problem} any more. Name the original with --tokenizer (tokenizer= in Python).")
        warn(f"{problem}, so some ids mean something else.")
    tokenizer.save(folder)
    dataset = exported.config().get("train_dataset")
    if isinstance(dataset, dict) and dataset.keys() & {"table", "glue", "streaming"}:  # for `truncation=True`
        settings, said = written_arguments(dataset), read_settings(file := folder / "tokenizer_config.json")
        most = settings.get("max_seq_length") or settings["seq_len"]
        if tokenizer.pad_id is None and tokenizer.eos_id is not None:  # a batch of texts needs one
            said["pad_token"] = tokenizer.decode([tokenizer.eos_id], special=True)
        write_settings(file, said | {"model_max_length": min(said.get("model_max_length") or most, most)})
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": tokenizer.pad_id}
    if stops := sorted(tokenizer.reply_stop_ids):
        # Its sampling settings belong to the model that it came with, so a borrowed tokenizer gives none.
        is_own = known == exported.pretrained or not (name or "model" in exported.config())
        given = tokenizer.generation_config if is_own else {}
        given = read_settings(file := folder / "generation_config.json") | dict(given)
        own = {key: x for key, x in given.items() if not key.startswith(("_", "transformers_"))}
        write_settings(file, own | ids | {"eos_token_id": stops})
    return ids
