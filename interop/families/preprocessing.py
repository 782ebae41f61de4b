"""How timm and transformers prepare an image for a model, as the settings of `image_folder`, and back."""

import math
from collections.abc import Mapping
from typing import Any

from jcomposer.data.conventions import Conventions

__all__ = ["exact_share", "of_timm", "of_transformers", "to_timm", "to_transformers"]

Settings = dict[str, Any]

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # as Pillow numbers them
_SQUASHED_FROM = 384  # ConvNeXt's processor, which is the ResNets', crops no image of this size or more
_USUAL_SHARE = 0.875
# What each library assumes where a file leaves a key out.
_TIMM: Settings = {"input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": _USUAL_SHARE}
_TIMM |= {"crop_mode": "center", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_TRANSFORMERS: Settings = {"size": 384, "resample": 3, "crop_pct": _USUAL_SHARE, "image_mean": 0.5, "image_std": 0.5}
_TRANSFORMERS |= {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}


def of_timm(config: Mapping[str, Any]) -> Settings:
    said = _TIMM | _given(config.get("pretrained_cfg", config))  # older files have these keys at the top
    kept = {key: said[key] for key in ("mean", "std", "interpolation", "crop_pct", "crop_mode")}
    return kept | {"crop_size": _side(*said["input_size"][1:]), "center_crop": "torchvision"}


def of_transformers(processor: Mapping[str, Any]) -> Settings:
    """From a `preprocessor_config.json`. What has no counterpart here gets a value that `image_folder` refuses."""
    if not processor:
        return {"center_crop": "transformers"}
    said = _TRANSFORMERS | _given(processor)
    white = 255 * said["rescale_factor"] if said["do_rescale"] else 255
    given = {"mean": said["image_mean"], "std": said["image_std"]} if said["do_normalize"] else {"mean": 0, "std": 1}
    scale = {key: [x / white for x in (own if isinstance(own, list) else [own] * 3)] for key, own in given.items()}
    crop = _crop(said) | {"interpolation": _FILTERS[said["resample"]]} if said["do_resize"] else {}
    return scale | crop | {"center_crop": "transformers"}


def to_timm(trained: Conventions, channels: int) -> Settings:
    """A `pretrained_cfg`."""
    said = {key: trained[key] for key in ("mean", "std", "interpolation", "crop_mode") if key in trained}
    size = trained.get("crop_size")
    return said | ({"input_size": [channels, size, size], "crop_pct": _share(trained)} if size else {})


def to_transformers(trained: Conventions) -> Settings:
    """A `preprocessor_config.json`, or nothing if the images' scale is not known."""
    if "mean" not in trained:
        return {}
    said = {
        "image_processor_type": "ConvNextImageProcessor",
        "image_mean": trained["mean"],
        "image_std": trained["std"],
    }
    if not (size := trained.get("crop_size")):
        return said | {"do_resize": False}
    said["resample"], share = _FILTERS.index(trained.get("interpolation", "bilinear")), _share(trained)
    squashes, side = trained.get("crop_mode") == "squash", math.floor(size / share)
    if (squashes and share == 1) if size >= _SQUASHED_FROM else not squashes:
        return said | {"size": {"shortest_edge": size}, "crop_pct": share}
    resized = {"height": side, "width": side} if squashes else {"shortest_edge": side}
    crop = {"size": resized, "do_center_crop": True, "crop_size": {"height": size, "width": size}}
    return said | crop | {"image_processor_type": "BitImageProcessor"}


def _crop(said: Mapping[str, Any]) -> Settings:
    kind = said.get("image_processor_type", said.get("feature_extractor_type", "ConvNext"))
    size = said["size"] if isinstance(said["size"], dict) else {"shortest_edge": said["size"]}
    side: Any = size.get("shortest_edge") or _side(size["height"], size["width"])
    if kind.startswith("ConvNext") and "shortest_edge" in size and not said.get("do_center_crop"):
        if side < _SQUASHED_FROM:
            return {"crop_size": side, "crop_pct": said["crop_pct"], "crop_mode": "center"}
        return {"crop_size": side, "crop_pct": 1, "crop_mode": "squash"}
    if not kind.startswith(("Beit", "Bit", "CLIP", "DeiT", "MobileNet", "SiglipImage", "ViTImage", "ViTFeature")):
        return {"crop_mode": f"that of {kind}"}
    squashes = "shortest_edge" not in size or (kind.startswith("ViT") and not isinstance(said["size"], dict))
    crop = said.get("crop_size", 224) if said.get("do_center_crop", not kind.startswith("ViT")) else side
    crop = _side(crop["height"], crop["width"]) if isinstance(crop, dict) else crop
    share = {"crop_pct": exact_share(crop, side)} if isinstance(crop, int) and isinstance(side, int) else {}
    return share | {"crop_size": crop, "crop_mode": "squash" if squashes else "center"}


def _share(trained: Conventions) -> float:
    size = trained["crop_size"]
    return trained.get("crop_pct") or exact_share(size, round(size / _USUAL_SHARE))


def exact_share(crop: int, side: int) -> float:
    """One that gives `side` again, when `crop` is divided by it and rounded down."""
    shares = (_USUAL_SHARE, crop / side, crop / (side + 0.5))
    return next(share for share in shares if math.floor(crop / share) == side)


def _side(height: int, width: int) -> int | list[int]:
    return height if height == width else [height, width]


def _given(settings: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}
