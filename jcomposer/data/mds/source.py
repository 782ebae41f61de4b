"""Batches of samples, each row a function of its number and the epoch alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ...core.task.batch import Batch
from ...utils.errors import JComposerError, printable, warn
from ..conventions import Conventions
from ..language.long_text import encode_all
from ..language.tokenizer import Tokenizer
from ..pipeline.order import Order
from ..pipeline.source import IndexedSource, Source, checked
from ..vision.crops import Cropping
from ..vision.decoding import DamagedImageError, Picture
from ..vision.image_source import crop_all
from .encodings import as_image_file
from .fields import Fields
from .order import ShardOrder
from .samples import fetching_ahead

__all__ = ["SampleSource"]


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleSource(IndexedSource):
    """The samples from `start` on.

    Attributes:
        seed: Of the random crops. Without one, it takes the centre.
        is_held_out: Whether it was asked for as the held-out split.
    """

    data: Fields
    size: int
    start: int
    cropping: Cropping
    upright: bool
    workers: int
    tokenizer: Tokenizer | None
    seq_len: int
    is_held_out: bool
    seed: int | None = None

    readers: ClassVar[int] = 1  # more would only compete for the GIL

    def fingerprint(self) -> str:
        return f"{self.size} samples, {self.data.samples.digest[:12]}"

    def checksum(self) -> str:
        """A resumed run may name its columns anew, but must read the same ones."""
        return f"from {self.start}, {sorted(self.data.columns.items())}, {sorted(self.data.classes.items())}"

    @property
    def is_sampled(self) -> bool:
        return not self.data.samples.is_hashed

    def conventions(self, *, training: bool) -> Conventions:
        told = {"tokenizer": self.tokenizer and self.tokenizer.signature, "classes": dict(self.data.classes)}
        return {**super().conventions(training=training), **{key: value for key, value in told.items() if value}}

    def check_held_out(self, other: Source) -> None:
        if isinstance(other, SampleSource) and other.is_held_out:
            overlaps = max(self.start, other.start) < min(self.start + self.size, other.start + other.size)
            if overlaps and self.data.samples.digest == other.data.samples.digest:
                warn("The samples for evaluation are trained on too. Set the same val_fraction on both data sets.")

    def epoch_order(self, seed: int | None, epoch: int) -> Order | None:
        edges = np.unique((self.data.samples.edges - self.start).clip(0, self.size))
        return None if seed is None else ShardOrder(edges, self.data.samples.width, seed, epoch)

    def batches(self, groups: Sequence[np.ndarray], share: Callable[[int], slice], epoch: int) -> Iterator[Batch]:
        samples, batches = self.data.samples, super().batches(groups, share, epoch)
        shard_rows = len(samples) / len(samples.shards)
        return fetching_ahead(batches, groups, lambda rows: samples.fetch(self.start + rows), shard_rows, samples.width)

    def take(self, rows: np.ndarray, epoch: int) -> Batch:
        fields, rows = self.data, self.start + rows
        batch = fields.take(rows)
        if fields.image:
            batch["image"] = self._images(fields.image, rows, epoch)
        if fields.text and self.tokenizer:
            batch |= self._tokens(self.tokenizer, fields.samples.values(fields.text, rows))
        try:
            return checked(batch) if len(rows) else batch
        except JComposerError as error:
            raise JComposerError(printable(f"{self.origin}: {error}")) from None

    def _images(self, name: str, rows: np.ndarray, epoch: int) -> np.ndarray:
        samples, numbers = self.data.samples, rows.tolist()
        encoding = samples.encoding(name)
        files = dict(zip(numbers, samples.values(name, rows, lambda cell: as_image_file(encoding, cell)), strict=True))

        def picture(row: int) -> Picture:
            return Picture(files[row], f"The image in {samples.place(row)}", self.upright)

        try:
            return crop_all(picture, numbers, self.cropping, self.seed, epoch, self.workers)
        except DamagedImageError as error:
            raise JComposerError(f"{str(error).rpartition('. ')[0]}. Copy or write the shard again.") from None

    def _tokens(self, tokenizer: Tokenizer, texts: list[str]) -> Batch:
        """A row for each text, cut or padded. A text that stands alone is a language model's, and so gets an end."""
        before, after = tokenizer.frame
        if len(self.data.columns) == 1 and not after and tokenizer.eos_id is not None:
            after, room = [tokenizer.eos_id], self.seq_len
        else:
            room = max(self.seq_len - len(before) - len(after), 0)
        ids = np.full((len(texts), self.seq_len), tokenizer.pad_id or 0, np.int32)
        mask = np.zeros_like(ids)
        for row, body in enumerate(encode_all(tokenizer, texts)):
            tokens = [*before, *body[:room], *after][: self.seq_len]
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        return {"input_ids": ids, "attention_mask": mask}
