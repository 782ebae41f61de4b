"""The jobs of `gpu.py`."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Transformer:
    family: str
    layers: int
    width: int
    heads: int
    inner: int
    vocab_size: int
    length: int
    batch_size: int
    microbatches: int
    steps_per_block: int

    @property
    def units(self):
        return self.batch_size * self.length

    def flops_a_unit(self, parameters):
        looked_up = self.width * (self.length if self.family == "gpt2" else self.vocab_size)  # GPT-2's head is tied
        return 6 * (parameters - looked_up) + 12 * self.layers * self.width * self.length

    def data(self):
        return np.random.default_rng(0).integers(self.vocab_size, size=(self.batch_size, self.length), dtype=np.int32)


@dataclass(frozen=True)
class ResNet50:
    side: int
    batch_size: int
    steps_per_block: int
    microbatches: int = 1

    @property
    def units(self):
        return self.batch_size

    def flops_a_unit(self, parameters):
        return None

    def data(self):
        rng = np.random.default_rng(0)
        images = rng.integers(256, size=(self.batch_size, self.side, self.side, 3), dtype=np.uint8)
        return images, rng.integers(1000, size=self.batch_size, dtype=np.int32)


# Each side has half of the GPU's memory. GPT-2's vocabulary is rounded up to a multiple of 64, as is usual.
JOBS = {
    "gpt2": Transformer("gpt2", 12, 768, 12, 3072, 50304, 1024, 64, 2, 6),
    "llama": Transformer("llama", 16, 2048, 16, 6144, 32000, 2048, 16, 8, 2),
    "resnet50": ResNet50(224, 256, 10),
}
TINY = {
    "gpt2": Transformer("gpt2", 1, 16, 2, 64, 64, 8, 4, 2, 2),
    "llama": Transformer("llama", 2, 16, 2, 32, 64, 8, 4, 2, 2),
    "resnet50": ResNet50(32, 2, 1),
}
