"""New tokens from a transformers model that has no built-in family.

Its own `generate` caches keys and values, which its exported graph does not, and knows how its decoder starts.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jcomposer.core.task.batch import Batch
from jcomposer.prompting.completion import Decoding
from jcomposer.utils.components import as_list
from jcomposer.utils.errors import JComposerError

from .hub_modules import library, quietly, seeded_torch
from .modules import to_torch_module
from .pretrained import Pretrained

__all__ = ["TorchWriter"]


@dataclass(frozen=True)
class TorchWriter:
    module: Any

    @classmethod
    def of(cls, source: Any, allow_imports: bool) -> "TorchWriter":
        """`source` is a `Pretrained`, or a run."""
        is_hub = isinstance(source, Pretrained)
        module = source.load(seed=0).module if is_hub else to_torch_module(source, allow_imports=allow_imports)
        if not module.can_generate():
            raise JComposerError(f"A {type(module).__name__} writes no text. To classify, use jcomposer predict.")
        return cls(module.eval().to("cuda" if library("torch").cuda.is_available() else "cpu"))

    @property
    def vocab_size(self) -> int:
        return self.module.config.get_text_config().vocab_size

    @property
    def positions(self) -> int | None:
        return getattr(self.module.config.get_text_config(), "max_position_embeddings", None)

    @property
    def has_encoder(self) -> bool:
        return self.module.config.is_encoder_decoder

    def __call__(self, decoding: Decoding, batch: Batch, seed: int) -> np.ndarray:
        ids, mask = (library("torch").tensor(batch[name]).long() for name in ("input_ids", "attention_mask"))
        stops, count = as_list(decoding.eos_token_id), decoding.max_new_tokens
        settings: dict[str, Any] = {"max_new_tokens": count, "eos_token_id": stops or None, "use_cache": True}
        settings |= {"num_beams": 1, "do_sample": bool(decoding.temperature), "pad_token_id": (*stops, 0)[0]}
        if decoding.temperature:
            settings |= {
                "temperature": decoding.temperature,
                "top_k": decoding.top_k or 0,
                "top_p": decoding.top_p or 1.0,
            }
        with seeded_torch(seed << 16 | int(batch["number"][0])), quietly():
            device = self.module.device
            whole = self.module.generate(ids.to(device), attention_mask=mask.to(device), **settings).cpu().numpy()
        new = whole[:, 1 if self.has_encoder else ids.shape[1] :]
        return np.pad(new, ((0, 0), (0, count - new.shape[1])), constant_values=settings["pad_token_id"])
