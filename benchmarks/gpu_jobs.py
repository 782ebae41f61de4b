"""The jobs of `gpu.py`."""

from dataclasses import dataclass, field, replace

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
    documents: int = 1  # in a row
    settings: dict = field(default_factory=dict)

    unit = "tokens"

    @property
    def units(self):
        return self.batch_size * self.length

    @property
    def flops_a_unit(self):
        matrices = {"gpt2": 2, "llama": 3, "mixtral": 2 * 3}[self.family]  # a token meets two experts
        weights = self.width * (self.layers * (4 * self.width + matrices * self.inner) + self.vocab_size)
        passes = 2 if "lora" in self.settings.get("methods", ()) else 3
        return 2 * passes * weights + 12 * self.layers * self.width * self.length / self.documents

    def data(self):
        rng, shape = np.random.default_rng(0), (self.batch_size, self.length)
        columns = {"input_ids": rng.integers(self.vocab_size, size=shape, dtype=np.int32)}
        if self.documents > 1:  # of about equal lengths, and not aligned with the kernel's tiles
            places = np.arange(self.length) + rng.integers(self.length, size=(self.batch_size, 1))
            columns["segment_ids"] = (places * self.documents // self.length).astype(np.int32)
        return columns


@dataclass(frozen=True)
class ResNet50:
    side: int
    batch_size: int
    steps_per_block: int
    microbatches: int = 1

    unit, flops_a_unit = "images", None

    @property
    def units(self):
        return self.batch_size

    def data(self):
        rng = np.random.default_rng(0)
        images = rng.integers(256, size=(self.batch_size, self.side, self.side, 3), dtype=np.uint8)
        return {"x": images, "y": rng.integers(1000, size=self.batch_size, dtype=np.int32)}


def variants(llama):
    return {
        "llama": llama,
        "scanned": replace(llama, settings={"scan_layers": True}),  # the default at this depth
        "packed": replace(llama, documents=4),
        "fp8": replace(llama, settings={"precision": "fp8"}),
        "muon": replace(llama, settings={"optimizer": "muon"}),
        "lora": replace(llama, settings={"methods": ["lora"]}),
    }


BESIDE_PYTORCH = ("gpt2", "llama", "resnet50")
# Each side has half of the GPU's memory. GPT-2's vocabulary is rounded up to a multiple of 64, as is usual.
JOBS = {
    "gpt2": Transformer("gpt2", 12, 768, 12, 3072, 50304, 1024, 64, 2, 6),
    "resnet50": ResNet50(224, 256, 10),
    "mixtral": Transformer("mixtral", 8, 1024, 8, 3584, 32000, 2048, 16, 4, 2),
    **variants(Transformer("llama", 16, 2048, 16, 6144, 32000, 2048, 16, 8, 2)),
}
TINY = {
    "gpt2": Transformer("gpt2", 1, 16, 1, 64, 64, 8, 4, 2, 2),
    "resnet50": ResNet50(32, 2, 1),
    "mixtral": Transformer("mixtral", 2, 16, 2, 32, 64, 8, 4, 2, 2),
    **variants(Transformer("llama", 2, 16, 2, 32, 64, 8, 4, 2, 2)),
}
