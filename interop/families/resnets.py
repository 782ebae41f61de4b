"""timm's and transformers' ResNets."""

from collections.abc import Callable, Mapping
from typing import Any

from jcomposer.data.conventions import Conventions
from jcomposer.models.resnet import ResNet

from ..links import substituted
from .family import ModelMatch, Unsupported, refuse_unknown, require_head, require_options
from .labels import class_names, label_maps
from .preprocessing import to_timm

__all__ = ["find_resnet", "resnet_config", "torchvision_name", "transformers_name"]

_TIMM = {
    **{f"resnet{depth}": (f"resnet{depth}", {}) for depth in (18, 34, 50, 101, 152)},
    **{f"wide_resnet{depth}_2": (f"resnet{depth}", {"width_per_group": 128}) for depth in (50, 101)},
    "resnext50_32x4d": ("resnet50", {"groups": 32, "width_per_group": 4}),
    "resnext101_32x8d": ("resnet101", {"groups": 32, "width_per_group": 8}),
}
_USUAL_WIDTH = {"groups": 1, "width_per_group": 64}
_DEPTHS = {
    ("basic", (2, 2, 2, 2)): 18,
    ("basic", (3, 4, 6, 3)): 34,
    ("bottleneck", (3, 4, 6, 3)): 50,
    ("bottleneck", (3, 4, 23, 3)): 101,
    ("bottleneck", (3, 8, 36, 3)): 152,
}
_RESNET_OPTIONS: dict[str, Any] = {
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
_RESNET_OPTIONS |= {"auto_map": None, "quantization_config": None, "transformers_weights": None}
_TO_TRANSFORMERS: Any = (
    (r"^fc", "classifier.1"),
    (r"^(conv|bn)1", r"resnet.embedder.embedder.\1"),
    (r"^layer(\d)", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers"),
    (r"(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{found[1]}"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.bn"),
    (r"\.conv\.", ".convolution."),
    (r"\.bn\.", ".normalization."),
)
_TO_TORCHVISION: Any = (
    (r"^(resnet\.)?embedder\.embedder\.(\w+)", r"\g<2>1"),
    (r"^(?:resnet\.)?encoder\.stages\.(\d+)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.(\w+)", lambda found: f".{found[2]}{int(found[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    ("convolution", "conv"),
    ("normalization", "bn"),
    (r"^classifier\.1", "fc"),
)


def find_resnet(
    config: Mapping[str, Any], read_tensors: Callable[[], Mapping[str, Any]], num_classes: int | None
) -> ModelMatch:
    """The config is checked first, so that no weights are downloaded in vain."""
    model, arguments = _of_timm(config) if "architecture" in config else _of_transformers(config)
    tensors = read_tensors()
    stem = next((x for x in tensors.values() if len(x.shape) == 4 and x.shape[2] == 7), None)
    if stem is None:
        raise Unsupported("has no stem of 7x7")
    own = next((x.shape[0] for name, x in tensors.items() if name in ("fc.bias", "classifier.1.bias")), None)
    sizes = {"num_classes": num_classes or own, "in_channels": stem.shape[1]}
    if not own or num_classes not in (None, own):
        return ModelMatch(model, arguments | sizes, fresh=("fc",))
    require_head(config, own)
    return ModelMatch(model, arguments | sizes)


def resnet_config(model: Any, trained: Conventions) -> dict[str, Any] | None:
    """The `config.json` of a built-in ResNet: transformers' if its images are cropped as there, and else timm's."""
    if not isinstance(model, ResNet):
        return None
    depth, channels, count = model.settings["depth"], model.settings["in_channels"], model.settings["num_classes"]
    wider = {key: x for key, x in model.settings.items() if x != _USUAL_WIDTH.get(key, x)}
    if trained.get("center_crop") == "transformers" and not wider:
        kind, depths = next(form for form, own in _DEPTHS.items() if own == depth)
        widths = [(64 if kind == "basic" else 256) * 2**stage for stage in range(4)]
        form = {"layer_type": kind, "depths": list(depths), "hidden_sizes": widths, "num_channels": channels}
        names = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"]}
        return names | form | label_maps(trained, count)
    name = next((name for name, form in _TIMM.items() if form == (f"resnet{depth}", wider)), None)
    inputs = {"input_size": [channels, 224, 224], "first_conv": "conv1", "classifier": "fc", "num_classes": count}
    config = {"architecture": name, "num_classes": count, "label_names": class_names(trained, count)}
    config |= {"model_args": {"in_chans": channels}} if channels != 3 else {}
    return config | {"pretrained_cfg": inputs | to_timm(trained, channels)} if name else None


def transformers_name(name: str) -> str:
    return substituted(name, _TO_TRANSFORMERS)


def torchvision_name(name: str) -> str:
    return substituted(name, _TO_TORCHVISION)


def _of_timm(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    if (name := str(config["architecture"])) not in _TIMM:
        raise Unsupported(f"is timm's {name}")
    if set(config.get("model_args") or ()) - {"in_chans", "num_classes"} or config.get("global_pool", "avg") != "avg":
        raise Unsupported(f"has timm's options {config.get('model_args') or config['global_pool']}")
    return _TIMM[name]


def _of_transformers(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    require_options(config, _RESNET_OPTIONS)
    refuse_unknown(config, {*_RESNET_OPTIONS, "layer_type", "embedding_size"})
    form = config.get("layer_type", "bottleneck"), tuple(config.get("depths", (3, 4, 6, 3)))
    if form not in _DEPTHS:
        raise Unsupported(f"has {form[0]} blocks in stages of {list(form[1])}")
    return f"resnet{_DEPTHS[form]}", {}
