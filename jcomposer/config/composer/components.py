"""The old arguments of data sets, models, loggers and callbacks, as those that mean the same here."""

import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...utils.components import Registry
from ...utils.errors import ConfigError, JComposerError, at, require
from ...utils.validation import arguments_of, validate
from .keys import bucket_url, no_effect
from .releases import defaults_of, without_nulls

__all__ = ["Entry", "native_entry"]

_IMAGE_SETS = {  # shape, classes, and the examples for training and evaluation
    "mnist": ((28, 28, 1), 10, 60_000, 10_000),
    "cifar10": ((32, 32, 3), 10, 50_000, 10_000),
    "imagenet": ((224, 224, 3), 1000, 1_281_167, 50_000),
}
_AS_FOLDERS = "Unpack the images, and use mnist, cifar10, imagenet or image_folder with their datadir."
_NOT_IMPLEMENTED = {
    "model": {
        "deeplabv3": "Give a Flax model of your own, with task: segmentation.",
        "ssd": "Give a model of your own.",
        "vit_small_patch16": "Write {timm: {name: vit_small_patch16_224}}.",
    },
    "dataset": {
        "ade20k wds_ade20k streaming_ade20k coco streaming_coco": "Give the examples from Python.",
        "c4 streaming_c4": "Give C4's JSON or MDS shards to lm as files, with a tokenizer and a seq_len.",
        "streaming_cifar10": "Use cifar10, or for random resized crops streaming: {remote: URL, crop_size: 32}.",
        "wds_imagenet1k wds_tinyimagenet200": _AS_FOLDERS,
        "wds_mnist wds_cifar10 wds_cifar20 wds_cifar100": _AS_FOLDERS,
    },
    "logger": {"object_store": "Give a URL as save_folder, or use the callback run_directory_uploader."},
    "callback": {
        "checkpoint_saver": "Use the keys save_folder, save_interval, save_filename and keep_last.",
        "mlperf": "The run's metrics.jsonl has the times and metrics that a submission needs.",
    },
}


@dataclass
class Entry:
    """A component as it is written, on its way to the native form.

    Attributes:
        key: The top-level key that holds it.
        settings: Other top-level keys, which its arguments stand for.
        is_left_out: Whether nothing remains of it.
    """

    key: str
    name: str
    args: dict[str, Any]
    release: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    is_left_out: bool = False

    def take(self, argument: str, annotation: Any = Any, default: Any = None) -> Any:
        with at(argument):
            return validate(annotation, self.args.pop(argument)) if argument in self.args else default

    def rename(self, **new_names: str) -> None:
        """The native one wins, since it comes from an override."""
        for old, new in new_names.items():
            if old in self.args:
                self.args.setdefault(new, self.args.pop(old))

    def ignore(self, reason: str, *arguments: str) -> None:
        if given := [argument for argument in arguments if self.args.pop(argument, None) is not None]:
            no_effect(f"{self.key}.{self.name}.{given[0] if len(given) == 1 else '{' + ', '.join(given) + '}'}", reason)


def native_entry(key: str, spec: Any, registry: Registry, release: str | None) -> Entry | None:
    """None for what no release of Composer could have written, which is left as it is."""
    name, args = next(iter(spec.items())) if isinstance(spec, Mapping) and len(spec) == 1 else (spec, None)
    if not isinstance(name, str) or ":" in name or not isinstance(args, Mapping | None):
        return None
    entry = Entry(key, name.partition("+")[0].lower(), dict(args or {}), release)  # name+suffix repeats an entry
    refusals = _NOT_IMPLEMENTED.get(registry.kind, {}).items()
    if advice := next((advice for names, advice in refusals if entry.name in names.split()), None):
        raise ConfigError(f"is not implemented. {advice}", (name,))
    if entry.name not in {*registry.entries, *registry.aliases, *_TRANSLATORS.get(registry.kind, {})}:
        return None
    with at(name):
        if release:
            entry.args = defaults_of(release, entry.name) | without_nulls(entry.args)
            if "initializers" in entry.args:  # it read them in any case
                entry.args["initializers"] = [str(each).lower() for each in _listed(entry.args["initializers"])]
        _TRANSLATORS.get(registry.kind, {}).get(entry.name, lambda entry: None)(entry)
    if release and key != "schedulers" and (factory := registry.built_in(entry.name)):
        renamed = getattr(factory, "renamed", {})  # of two spellings the later wins: an heir's, or an override's
        entry.args = {renamed.get(argument, argument): value for argument, value in entry.args.items()}
        for argument, parameter in arguments_of(factory).items():
            if argument in entry.args and typing.get_origin(parameter.annotation) in (Sequence, tuple):
                entry.args[argument] = _listed(entry.args[argument])
    return entry


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _images(entry: Entry) -> None:
    if (is_train := entry.take("is_train", bool)) is not None:
        entry.args.setdefault("split", "train" if is_train else "val")
    entry.ignore("there is no download of it", *["download"] * (entry.name in ("brats", "imagenet")))
    entry.ignore("examples are made on the host, channels last", "synthetic_device", "synthetic_memory_format")
    pool = entry.take("synthetic_num_unique_samples", int, 100)
    if entry.name in _IMAGE_SETS and entry.take("use_synthetic", bool):
        shape, classes, *counts = _IMAGE_SETS[entry.name]
        side = entry.take("crop_size", int, shape[0])
        kept = {key: entry.args[key] for key in ("split", "shuffle", "drop_last", "limit") if key in entry.args}
        sizes = {"num_samples": counts[entry.key != "train_dataset"], "sample_pool_size": pool}
        entry.name, entry.args = "synthetic", {"shape": [side, side, shape[2]], "num_classes": classes} | sizes | kept
    _ffcv(entry)


def _streaming_imagenet(entry: Entry) -> None:
    require(entry.args.get("remote"), "remote", "is required, since Composer's default was a private bucket.")
    entry.ignore("the shards' index tells their version", "version")
    entry.ignore("the split names the examples", "is_train")
    entry.name, entry.args = "streaming", {"num_classes": 1000, "exif_orientation": False} | entry.args


def _ffcv(entry: Entry) -> None:
    if entry.take("use_ffcv", bool):
        problem = "asks for FFCV's files, which cannot be read here. Give their images' folder as --datadir."
        require(entry.args.get("datadir"), "use_ffcv", problem)
        no_effect(f"{entry.key}.{entry.name}.use_ffcv", "the images in datadir are read")
    for argument in ("ffcv_dir", "ffcv_dest", "ffcv_write_dataset", "ffcv_cpu_only"):
        entry.args.pop(argument, None)


def _synthetic(entry: Entry) -> None:
    entry.ignore("examples are made on the host, channels last", "device", "memory_format")
    entry.ignore("the labels are classes", "label_shape")
    if not entry.release:
        return
    entry.args.setdefault("num_classes", 2)
    if "data_shape" not in entry.args:  # in 0.2 the pool was the whole set
        entry.args.setdefault("num_samples", entry.args.get("sample_pool_size", 100))
    entry.rename(data_shape="shape", total_dataset_size="num_samples", num_unique_samples_to_create="sample_pool_size")
    shape = _listed(entry.args.get("shape", [3, 32, 32]))
    entry.args["shape"] = [*shape[1:], shape[0]] if len(shape) == 3 else shape  # channels go last
    for key in ("data_type", "label_type"):
        entry.args |= {key: entry.take(key, str).lower()} if key in entry.args else {}
    if entry.take("label_type", Literal["classification_int", "classification_one_hot"]) == "classification_one_hot":
        entry.args["one_hot"] = True


def _text(entry: Entry) -> None:
    require(not entry.take("use_synthetic", bool), "use_synthetic", "is not implemented for text. Give real files.")
    unused = ("synthetic_num_unique_samples", "synthetic_device", "synthetic_memory_format")
    entry.ignore("the split names the examples", "is_train", *unused)


def _lm(entry: Entry) -> None:
    _text(entry)
    entry.rename(datadir="files", tokenizer_name="tokenizer")
    lengths = ("train_sequence_length", "val_sequence_length", *["max_seq_length"] * bool(entry.release))
    entry.ignore("rows keep the length that they were stored with", *lengths)
    is_masked = entry.take("use_masked_lm", bool)
    if entry.release:
        entry.args.setdefault("seq_len", None)
    if is_masked:
        entry.args.setdefault("mlm_probability", 0.15)
    elif entry.release:
        entry.args.pop("mlm_probability", None)
    entry.ignore("the run's seed orders the data", "seed")
    if entry.release and entry.key == "train_dataset":
        entry.args.pop("shuffle", None)  # whatever it said, the rows had been shuffled once before


def _glue(entry: Entry) -> None:
    _text(entry)
    entry.ignore("the files in datadir are read at once", "num_workers", "max_network_retries")


def _resnet(entry: Entry) -> None:
    require("model_name" in entry.args, "model_name", "is required, as in model_name: resnet50.")
    entry.name = entry.take("model_name", Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"])
    problem = "would download torchvision's weights. Give their file as load_path, or use the model pretrained."
    require(not entry.take("pretrained", bool), "pretrained", problem)
    loss = entry.take("loss_name", Literal["soft_cross_entropy", "binary_cross_entropy_with_logits"])
    entry.settings |= {"task": "sigmoid_classification"} if loss == "binary_cross_entropy_with_logits" else {}


def _resnet_cifar(entry: Entry) -> None:
    require("model_name" in entry.args, "model_name", "is required, as in model_name: resnet_56.")
    name = entry.take("model_name", Literal["resnet_9", "resnet_20", "resnet_56"])
    entry.name = f"{name.replace('_', '')}_cifar10"


def _transformer(entry: Entry) -> None:
    tokenizer, source = entry.take("tokenizer_name", str), entry.take("pretrained_model_name", str)
    described = entry.take("model_config", Mapping[str, Any])
    entry.settings |= {"tokenizer": tokenizer} if tokenizer else {}
    entry.settings |= {"activation_checkpointing": True} if entry.take("gradient_checkpointing", bool) else {}
    entry.ignore("Composer's transformers ignore it too", *["initializers", "num_classes"] * bool(entry.release))
    if entry.take("use_pretrained", bool):
        require(source, "use_pretrained", "needs a pretrained_model_name.")
        labels = entry.take("num_labels", int, 2 if entry.name == "bert_classification" else None)
        entry.name, entry.args = "pretrained", {"name": source, "num_classes": labels} | entry.args
    elif described or source:
        from ...interop import families  # late, since it brings JAX

        with at("model_config" if described else "pretrained_model_name"):
            try:
                entry.args = families.arguments_for(entry.name.partition("_")[0], described or source) | entry.args
            except JComposerError as error:
                raise ConfigError(str(error)) from None


def _ema(entry: Entry) -> None:
    problem = "is not implemented: training goes on from the raw weights. Make it false, or use swa."
    require(not entry.take("train_with_ema_weights", bool), "train_with_ema_weights", problem)
    if entry.release in ("0.6", "0.7") and "smoothing" not in entry.args:
        entry.args.setdefault("half_life", "100ba")


def _agc(entry: Entry) -> None:
    entry.name, entry.args = "gradient_clipping", {"clipping_type": "adaptive", "clipping_threshold": 0.01} | entry.args


def _fused_layernorm(entry: Entry) -> None:
    no_effect(entry.name, "XLA fuses every layer norm")
    entry.is_left_out = True


def _poly_decay(entry: Entry) -> None:
    entry.name = "polynomial_with_warmup"


def _progress_bar(entry: Entry) -> None:
    has_bar = entry.take("progress_bar", bool, True)
    entry.ignore("the bar and the console show what the run logs", "console_log_level")
    if has_bar:
        entry.ignore("list the logger console too", *["log_to_console"] * bool(entry.args.get("log_to_console")))
    entry.is_left_out = not (entry.take("log_to_console", bool, True) or has_bar)
    entry.name = "progress_bar" if has_bar else "console"


def _file_logger(entry: Entry) -> None:
    level = entry.take("log_level", str, "epoch").lower()
    levels = ("fit", "epoch", "batch", "microbatch", "verbose")
    require(level in levels, "log_level", f"must be one of {', '.join(levels)}.")
    is_by_epoch = level in ("fit", "epoch")
    counts = [entry.take(key, int, 1) for key in ("every_n_batches", "every_n_epochs")]
    interval = f"{entry.take('log_interval', int, counts[is_by_epoch])}{'ep' if is_by_epoch else 'ba'}"
    entry.rename(flush_every_n_batches="flush_interval", artifact_name="remote_file_name")
    if entry.args.get("filename") in ("stdout", "stderr"):
        entry.ignore("each line is printed at once", "buffer_size", "flush_interval")
        entry.rename(filename="stream")
        entry.name, entry.args["log_interval"] = "console", interval
    if entry.release:  # a logger sees only the steps that the run logs
        entry.settings["log_interval"] = interval


def _wandb(entry: Entry) -> None:
    entry.rename(extra_init_params="init_kwargs")
    unused = ("config", "flatten_config", "flatten_hparams", "log_artifacts_every_n_batches")
    entry.ignore("the run's settings are logged flat, and each checkpoint once", *unused)
    if isinstance(tags := entry.args.get("tags"), str):
        entry.args["tags"] = [tag.strip() for tag in tags.split(",") if tag.strip()]


def _image_visualizer(entry: Entry) -> None:
    entry.ignore("images have their channels last", *["channels_last"] * bool(entry.release))


def _uploader(entry: Entry) -> None:
    if "provider" in entry.args:
        tuning = ("num_concurrent_uploads", "use_procs", "upload_staging_folder", "upload_every_n_batches")
        entry.ignore("one thread uploads what has changed, once an interval", *tuning)
        prefix = entry.take("object_name_prefix", str, "{run_name}")
        own = {key: entry.args.pop(key) for key in ("interval", "timeout") if key in entry.args}
        entry.args = {"destination": bucket_url(entry.args, prefix, key=entry.name)} | own


_TRANSLATORS: dict[str, dict[str, Callable[[Entry], None]]] = {
    "dataset": {
        **dict.fromkeys((*_IMAGE_SETS, "brats"), _images),
        "streaming_imagenet1k": _streaming_imagenet,
        "synthetic": _synthetic,
        "lm": _lm,
        "glue": _glue,
    },
    "model": {
        **dict.fromkeys(("gpt2", "bert", "bert_classification"), _transformer),
        "resnet": _resnet,
        "resnet_cifar": _resnet_cifar,
    },
    "method": {"ema": _ema, "agc": _agc, "fused_layernorm": _fused_layernorm},
    "scheduler": {"poly_decay_with_warmup": _poly_decay},
    "logger": {
        "file": _file_logger,
        "progress_bar": _progress_bar,
        "wandb": _wandb,
        "in_memory": lambda entry: entry.ignore("it keeps all that the run logs", "log_level"),
    },
    "callback": {"run_directory_uploader": _uploader, "image_visualizer": _image_visualizer},
}
