"""Small tokenizers of the usual kinds, and text that is hard on them."""

import functools
import json
import random
from pathlib import Path

import huggingface_hub.constants
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from jcomposer import JComposerError
from jcomposer.data.language.tokenizer import load_tokenizer

KINDS = ("gpt2", "bert", "llama2", "llama3")
CHATML = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + m.content | trim + '</s>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)
_WORDS = "the cat sat on a mat and it's don't Über café 日本語 🙂 1 2024 123456789 . , !) user assistant".split()  # noqa: SIM905
_GAPS = [" "] * 12 + ["\n", "\n\n", "  ", " \n ", ".\n", "\t", "", "\n\n\n   "]


def prose(words, seed=0):
    rng = random.Random(seed)
    return "".join(rng.choice(_WORDS) + rng.choice(_GAPS) for _ in range(words))


@functools.cache
def _trained(kind):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"] if kind == "bert" else ["<unk>", "<s>", "</s>"]
    settings = {"vocab_size": 420, "special_tokens": ["<|endoftext|>"] if kind == "gpt2" else specials}
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]") if kind == "bert" else models.BPE())
    if kind == "bert":
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    elif kind == "llama2":  # it marks a text's start, and its tokens may span words
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        words = pre_tokenizers.Split(
            Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"), "isolated"
        )
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")
        tokenizer.pre_tokenizer = as_bytes if kind == "gpt2" else pre_tokenizers.Sequence([words, as_bytes])
        tokenizer.decoder, settings["initial_alphabet"] = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    if "llama" in kind:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    trainer = trainers.WordPieceTrainer if kind == "bert" else trainers.BpeTrainer
    tokenizer.train_from_iterator([prose(50, seed) for seed in range(60)], trainer(show_progress=False, **settings))
    return tokenizer.to_str()


def trained(kind):
    return Tokenizer.from_str(_trained(kind))


def tokenizer_folder(kind, **config):
    """In the working directory."""
    Path(kind).mkdir(exist_ok=True)
    Path(kind, "tokenizer.json").write_text(_trained(kind))
    Path(kind, "tokenizer_config.json").write_text(json.dumps(config))
    return kind


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def from_hub(name, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    try:
        return load_tokenizer(name)
    except JComposerError as error:
        pytest.skip(f"needs the hub: {error}")
