"""Labelled image files: in class folders, tar shards or ArrayRecord shards."""

import contextlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...storage import locate
from ...storage.credentials import redact
from ...storage.ownership import in_the_way
from ...utils.errors import ConfigError, JComposerError, at, printable, require, suggest, warn
from ..io.cache import Cache
from ..pipeline.holding_out import HOW_TO_HOLD_OUT
from .array_records import write_records
from .class_folders import ClassFolders
from .class_index import read_class_index
from .image_dataset import ImageDataset
from .image_source import ImageSource
from .listing import Listing
from .packs import Pack, Split, split_named
from .splits import find_splits

__all__ = ["ImageFolder", "ImageNet"]

Splits = Mapping[str | None, Split]


@dataclass(frozen=True, eq=False)
class _InFolder:
    """A base of its own makes `datadir` the first argument."""

    datadir: Path | str


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageFolder(ImageDataset, _InFolder):
    """Images whose folders or shards tell their classes.

    Attributes:
        datadir: Holds `train` and `val`, or is one split itself. Shards may be behind a URL.
        class_index: Numbers by folder name, or a JSON file of them. By default the model's, or else in sorted order.
        val_fraction: The share of each training class that is the held-out split, chosen by `val_seed`.
        cache_dir: For copies of remote shards, and the indexes of all.
    """

    class_index: Path | str | Mapping[str | int, int] | None = None
    val_fraction: float | None = None
    val_seed: int = 0
    cache_dir: Path | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "datadir", locate(self.datadir, "datadir").local or self.datadir)
        self._expand_paths("class_index", "cache_dir")
        require(self.val_fraction is None or 0 < self.val_fraction < 1, "val_fraction", "must lie between 0 and 1.")
        super().__post_init__()

    def class_names(self, training: bool) -> Sequence[str]:
        splits, train = self._splits(), self.takes_train_split(training)
        return splits[self._split_name(splits, train)].classes()

    def read(self, train: bool) -> ImageSource:
        splits = self._splits()
        is_carved = self._is_carved(splits, train)
        listing = self._listing(splits, train)
        if self.val_fraction and (train or is_carved):
            listing = listing.select(listing.held_out(self.val_fraction, self.val_seed) == is_carved)
        return self.images(listing.select(slice(self.limit)), self._shown, is_held_out=not train)

    def write_array_records(self, destination: Path | str, images_per_shard: int = 8192) -> None:
        """Packs the split, `train` by default, into shards in a folder or a store. No image is encoded again."""
        require(images_per_shard >= 1, "images_per_shard", "must be 1 or more.")
        folder, split = locate(destination, "destination"), split_named(self.split or "train")
        if any(name.startswith(f"{split}.array_record") for name in folder.names()):
            raise JComposerError(f"{folder} has shards of the split {split} already. Delete them, or choose another.")
        listing = self.read(train=split == "train").data
        index_file, classes = folder / "class_index.json", json.dumps(listing.classes, indent=0).encode()
        if listing.classes and index_file.exists() and index_file.read() != classes:
            raise in_the_way(index_file)
        starts = range(0, len(listing), images_per_shard)
        with tempfile.TemporaryDirectory() as scratch:
            for index, start in enumerate(starts):
                rows = range(start, min(start + images_per_shard, len(listing)))
                examples = ((listing.read(row), int(listing.labels[row]), listing.name(row)) for row in rows)
                write_records(draft := Path(scratch, "shard"), examples)
                (folder / f"{split}.array_record-{index:05}-of-{len(starts):05}").upload(draft)
        if listing.classes:
            index_file.write(classes)

    @property
    def _shown(self) -> str:
        return redact(self.datadir) if isinstance(self.datadir, str) else str(self.datadir)

    def _splits(self) -> Splits:
        return find_splits(self.datadir, Cache(self.cache_dir))

    def _is_carved(self, splits: Splits, train: bool) -> bool:
        """Whether the held-out images are a share of the training split."""
        return bool(self.val_fraction) and not train and not (self.split == "test" and "test" in splits)

    def _split_name(self, splits: Splits, train: bool) -> str | None:
        return self._training_split(splits) if train or self._is_carved(splits, train) else self._held_out_split(splits)

    def _listing(self, splits: Splits, train: bool) -> Listing:
        name, train = self._split_name(splits, train), train or self._is_carved(splits, train)
        if name is None and not train and not self._is_named_held_out:
            warn(f"{self._shown} has no val split, so all of its images are taken as the evaluation data.")
        everything = splits[name].packs()
        if not (packs := [pack for pack in everything if pack.names]):
            raise JComposerError(f"Found no images in the class folders of {self._shown}.")
        if not isinstance(packs[0].labels, str):
            require(self.class_index is None, "class_index", "is for class folders, but these shards hold numbers.")
            return Listing.of(packs, {})
        if self.class_index is not None:
            with at("class_index"):
                index = self.class_index
                return _numbered(packs, read_class_index(index if isinstance(index, Mapping) else Path(index)), True)
        trained = None if train else splits.get("train") or self._sibling()
        if not trained and (empty := [pack.where for pack in everything if not pack.names]):
            raise JComposerError(printable(f"{empty[0]} holds no images. Remove it, or give a class_index."))
        names = trained.classes() if trained else [str(pack.labels) for pack in packs]
        return _numbered(packs, {name: number for number, name in enumerate(sorted(set(names)))}, False)

    def _training_split(self, splits: Splits) -> str | None:
        if not {"train", None} & splits.keys():
            raise JComposerError(f"{self._shown} has no train split. Add one, or set split: {next(iter(splits))}.")
        return "train" if "train" in splits else None

    def _held_out_split(self, splits: Splits) -> str | None:
        for name in ("test", "val") if self.split == "test" else ("val", "test"):
            if name in splits:
                return name
        if None not in splits:
            raise JComposerError(f"{self._shown} has only images for training. {HOW_TO_HOLD_OUT}")
        return None

    @property
    def _is_named_held_out(self) -> bool:
        return split_named(locate(self.datadir, "datadir").name) in ("val", "test")

    def _sibling(self) -> Split | None:
        """The training folder beside a `datadir` that ends in `val`, since it may have more classes."""
        if isinstance(self.datadir, Path) and self._is_named_held_out:
            with contextlib.suppress(OSError, StopIteration):
                beside = (path for path in self.datadir.parent.iterdir() if split_named(path.name) == "train")
                return ClassFolders(next(filter(Path.is_dir, beside)))
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageNet(ImageFolder):
    """As `ImageFolder`, but with EXIF orientation ignored, as it is in published results."""

    exif_orientation: bool = False


def _numbered(packs: Sequence[Pack], classes: Mapping[str, int], is_given: bool) -> Listing:
    for pack in (pack for pack in packs if pack.labels not in classes):
        if is_given:
            hint = suggest(pack.labels, classes)
            hint = hint if len(hint) < 200 else "Add it."
            raise ConfigError(printable(f"has no number for the class {pack.labels!r} of {pack.where}. {hint}"))
        problem = f"The class {pack.labels!r} of {pack.where} has no folder in the training split."
        raise JComposerError(printable(f"{problem} Rename or remove it, or give both a class_index."))
    return Listing.of(packs, classes)
