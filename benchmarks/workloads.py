"""The jobs that all sides run. NumPy only, so that any environment can load it.

A name such as `resnet50:8x224` gives a model of images its batch and their size. A last `:bf16` sets the precision.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

GPT2 = {"n_layer": 4, "n_head": 4, "n_embd": 256, "n_positions": 256, "vocab_size": 8192}
NEW_TOKENS = 64

_WORDS = [
    "the",
    "a",
    "film",
    "story",
    "is",
    "was",
    "not",
    "very",
    "good",
    "bad",
    "and",
    "but",
    "of",
    "with",
    "makes",
    "feels",
    "little",
    "never",
    "quite",
    "rather",
    "one",
    "it",
]


@dataclass(frozen=True)
class Workload:
    model: str
    shape: tuple[int, ...]
    batch_size: int
    steps_per_block: int
    dropout: float | None = None  # set for language models
    vocab_size: int = GPT2["vocab_size"]
    pretrained: str | None = None  # a model on the hub
    bf16: bool = False

    def data(self):
        """Enough for a block or more: images (NHWC) and labels, or token ids."""
        rng, rows = np.random.default_rng(0), self.batch_size * max(self.steps_per_block, 12)
        if self.dropout is not None:
            return rng.integers(self.vocab_size, size=(rows, *self.shape), dtype=np.int32)
        labels = (rows, *self.shape[:2]) if self.model == "unet" else rows
        return rng.standard_normal((rows, *self.shape), np.float32), rng.integers(10, size=labels, dtype=np.int32)

    def sentences(self, median, seed=0):
        """One for each row of a block. Their lengths are log-normal, and spread about as those of SST-2's are."""
        rng = np.random.default_rng(seed)
        lengths = rng.lognormal(np.log(median), 0.6, self.batch_size * self.steps_per_block).clip(1, 4 * median)
        return [" ".join(rng.choice(_WORDS, int(length))) for length in lengths]

    def chats(self):
        pairs = zip(self.sentences(25), self.sentences(50, seed=1), strict=True)
        return [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = {
    "mlp": Workload("mlp", (784,), 128, 400),
    "resnet20": Workload("resnet20_cifar10", (32, 32, 3), 128, 10),
    "gpt2": Workload("gpt2", (256,), 8, 4, dropout=0.1),
    "gpt2_no_dropout": Workload("gpt2", (256,), 8, 4, dropout=0.0),
    "bert": Workload("bert", (128,), 16, 8, pretrained="google-bert/bert-base-uncased"),
    "lora": Workload("lora", (384,), 4, 6, pretrained=SMOL),
    "generate_1": Workload("generate", (32,), 1, 1, 0.0, pretrained=SMOL),
    "generate_16": Workload("generate", (32,), 16, 1, 0.0, pretrained=SMOL),
}
# For `language.py`, with GPT-2's own vocabulary.
LANGUAGE = {
    "gpt2_4_layers": Workload("gpt2", (256,), 8, 2, 0.1, 50257),
    "distilgpt2": Workload("gpt2", (512,), 4, 1, 0.1, 50257, "distilbert/distilgpt2"),
    "gpt2_124m": Workload("gpt2", (1024,), 2, 1, 0.1, 50257, "openai-community/gpt2"),
}


def workload(name):
    if name.endswith(":bf16"):
        return dataclasses.replace(workload(name.removesuffix(":bf16")), bf16=True)
    model, _, size = name.partition(":")
    if not size:
        return (WORKLOADS | LANGUAGE)[name]
    rows, side = map(int, size.split("x"))
    return Workload(model, (side, side, 3), rows, 30 if model == "own_cnn" else 3)
