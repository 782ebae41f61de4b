"""What the data sets of image files share: how pictures are decoded, cropped and normalised."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, get_args

from PIL import Image

from ...utils.errors import JComposerError, require, require_choice
from ..conventions import Conventions
from ..dataset import Dataset
from ..pipeline.source import Source
from .crops import MOST_SIDE, Cropping
from .image_source import ImageSource, available_workers, without_damaged
from .images import ImagePipeline, check_normalization
from .listing import Listing

__all__ = ["ImageDataset"]

Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"]

_MOST_WORKERS = 1024


@dataclass(frozen=True, eq=False)
class ImageDataset(Dataset):
    """Random resized crops and flips for training, and centre crops for evaluation.

    The crop, the filter, `mean` and `std` are by default those that the model was trained with.

    Attributes:
        resize_size: The shorter side before cropping. With None or -1, training crops the picture as it is, and
            evaluation takes `crop_size / crop_pct`.
        crop_pct: The share of the shorter side that evaluation keeps. It is usually 224/256.
        crop_mode: With `squash`, evaluation resizes both sides alike, and not only the shorter one.
        center_crop: Whose centre is taken, since they may differ by a pixel. By default torchvision's with the bilinear
            filter and transformers' with the bicubic one, as each library's ResNets have it.
        reduced_decoding: Whether a JPEG that has pixels to spare is decoded smaller. By default, in training.
        exif_orientation: Whether pictures are turned as a viewer would show them.
        skip_damaged: Whether all files are tried at the start, and those that fail left out.
        num_workers: Threads that decode. By default, one a core.
    """

    resize_size: int | None = None
    crop_size: int | None = None
    _: KW_ONLY
    crop_pct: float | None = None
    crop_mode: Literal["center", "squash"] | None = None
    interpolation: Interpolation | None = None
    center_crop: Literal["torchvision", "transformers"] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    reduced_decoding: bool | None = None
    exif_orientation: bool = True
    skip_damaged: bool = False
    num_workers: int | None = None

    usual: ClassVar[Mapping[str, Any]] = {
        "crop_size": 224,
        "interpolation": "bilinear",
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        **dict.fromkeys(("crop_pct", "crop_mode", "center_crop")),
    }

    def __post_init__(self) -> None:
        if self.resize_size == -1:
            object.__setattr__(self, "resize_size", None)
        sides = f"must lie between 1 and {MOST_SIDE:,} pixels."
        require(1 <= self.setting("crop_size") <= MOST_SIDE, "crop_size", sides)
        require(self.resize_size is None or 1 <= self.resize_size <= MOST_SIDE, "resize_size", sides)
        require(self.crop_pct is None or 0.25 <= self.crop_pct <= 1, "crop_pct", "must lie between 0.25 and 1.")
        require(
            not (self.crop_pct and self.resize_size), "crop_pct", "and resize_size both set the resizing. Keep one."
        )
        require_choice(self.crop_mode or "center", "crop_mode", ("center", "squash"))
        require_choice(self.center_crop or "torchvision", "center_crop", ("torchvision", "transformers"))
        require_choice(self.setting("interpolation"), "interpolation", get_args(Interpolation))
        check_normalization(self.setting("mean"), self.setting("std"))
        require(0 <= (self.num_workers or 0) <= _MOST_WORKERS, "num_workers", f"must be 0 to {_MOST_WORKERS:,}.")
        super().__post_init__()

    def inherited(self, trained: Conventions) -> dict[str, Any]:
        replaced = ("crop_pct", "crop_mode") if self.resize_size else ()
        return {key: x for key, x in super().inherited(trained).items() if key not in replaced}

    def conventions(self, source: Source, *, training: bool) -> Conventions:
        crop = {key: self.setting(key) for key in self.usual if key not in ("mean", "std") and self.setting(key)}
        return {**crop, **super().conventions(source, training=training)}

    def source(self, seed: int, *, training: bool) -> Source:
        size = self.setting("crop_size")
        problem = f"is less than crop_size, {size}. Raise it, or leave it out."
        require(training or (self.resize_size or size) >= size, "resize_size", problem)
        source: Any = self.read(self.takes_train_split(training))
        return dataclasses.replace(source, seed=seed, cropping=self.cropping(training=True)) if training else source

    def images(self, listing: Listing, origin: str, *, is_held_out: bool) -> ImageSource:
        """With centre crops."""
        workers = available_workers() if self.num_workers is None else self.num_workers
        if self.skip_damaged and not len(listing := without_damaged(listing, workers)):
            raise JComposerError(f"No image in {origin} can be decoded. Check how they were copied.")
        return ImageSource(
            data=listing,
            size=len(listing),
            prepare=ImagePipeline(255, tuple(self.setting("mean")), tuple(self.setting("std"))),
            facts={"num_classes": listing.num_classes},
            origin=origin,
            cropping=self.cropping(training=False),
            upright=self.exif_orientation,
            workers=workers,
            is_held_out=is_held_out,
        )

    def cropping(self, *, training: bool) -> Cropping:
        size, interpolation = self.setting("crop_size"), self.setting("interpolation")
        floors = self.center_crop == "transformers" if self.center_crop else interpolation == "bicubic"
        return Cropping(
            size,
            self.resize_size,
            Image.Resampling[interpolation.upper()],
            reduced=training if self.reduced_decoding is None else self.reduced_decoding,
            rounding=math.floor if floors else round,
            share=self.crop_pct,
            squashes=self.crop_mode == "squash",
        )
