"""Architectures that have no built-in family, as the modules that transformers and timm make of them."""

import contextlib
import importlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jcomposer.utils.components import Component
from jcomposer.utils.errors import JComposerError, first_line

from .formats.hub import read_settings

__all__ = [
    "Loaded",
    "build_timm",
    "build_transformers",
    "fills_masks",
    "image_processor",
    "is_read",
    "kind_of_head",
    "library",
    "load_module",
    "quietly",
    "seeded_torch",
    "transformers_spec",
]

# For each kind of head, the classes that may have it. The first that knows the architecture is taken.
_HEADS = {
    "classes": ("ImageClassification", "SequenceClassification", "AudioClassification", "VideoClassification"),
    "tags": ("TokenClassification", "AudioFrameClassification"),
    "next tokens": ("CausalLM",),
    "masked tokens": ("MaskedLM",),
    "target tokens": ("Seq2SeqLM", "SpeechSeq2Seq"),
}
_FOR_TRUST = "If you trust its authors, set trust_remote_code: true."


class Loaded(NamedTuple):
    """A module with pretrained weights, its layers that those did not fill, and their layers that it lacks."""

    module: Any
    fresh: tuple[str, ...]
    unused: tuple[str, ...] = ()


def library(name: str) -> Any:
    try:
        return [importlib.import_module(each) for each in ("torch", name)][1]
    except ModuleNotFoundError as error:
        raise JComposerError(f"This model runs as a PyTorch module, which needs: pip install {error.name}.") from None


def transformers_spec(
    name: str,
    given: Mapping[str, Any],
    changes: Mapping[str, Any],
    head: str | None,
    dropout: float | None,
    trusted: str | None,
) -> dict[str, Any]:
    """The arguments of `build_transformers`, for a model whose `config.json` is `given`.

    Args:
        head: A kind of head, `none`, or a class of transformers. By default it keeps its own.
        trusted: Where its own code lies, if that may run.
    """
    transformers, own = library("transformers"), given.get("auto_map") or {}
    if given.get("quantization_config"):
        raise JComposerError(f"{name} is quantized. Use the model that it was made from.")
    if own and not trusted:
        raise JComposerError(f"{name} is defined by code in its own repository. {_FOR_TRUST}")
    if not own and given.get("model_type") not in transformers.CONFIG_MAPPING:
        problem = (
            f"is of the type {given.get('model_type')}, which transformers {transformers.__version__} does not know"
        )
        raise JComposerError(f"{name} {problem}. Check its config.json, or upgrade transformers.")
    trusted = trusted if own else None
    config = _config(given, trusted)
    for key in changes.keys() - {"pad_token_id"} - set(dir(config)):
        raise JComposerError(f"The config of {name} has no key {key!r}. Leave it out.")
    if dropout is not None:
        rates = [key for key, x in config.to_dict().items() if re.search("dropout|pdrop", key) and type(x) is float]
        if not rates:
            raise JComposerError(f"{name} has no dropout to set. Leave dropout out.")
        changes = dict.fromkeys(rates, dropout) | dict(changes)
    architecture = next(iter(config.architectures or ()), "AutoModel")
    body = "AutoModelForTextEncoding" if config.is_encoder_decoder else "AutoModel"
    autos = [body] if head == "none" else [f"AutoModelFor{kind}" for kind in _HEADS.get(head or "", ())]
    if not autos:
        head = head or next((auto for auto, code in own.items() if code.endswith(f".{architecture}")), architecture)
    elif not (
        head := next((x for x in autos if x in own or type(config) in getattr(transformers, x)._model_mapping), "")
    ):
        raise JComposerError(f"transformers has no {autos[0]} for {name}. Choose another model, or another task.")
    if head not in own and not hasattr(transformers, head):
        raise JComposerError(f"{name} is a {head}, which transformers does not have. Set a task to choose its head.")
    settings = {key: x for key, x in given.items() if key not in ("id2label", "label2id", "_name_or_path")}
    return {
        "config": settings | {"num_labels": config.num_labels, **changes},
        "head": head,
        "trust_remote_code": trusted,
    }


def kind_of_head(config: Mapping[str, Any]) -> str | None:
    name = next(iter(config.get("architectures") or ()), "")
    if config.get("is_encoder_decoder") and name.endswith(("ForConditionalGeneration", "Model")):
        return "target tokens"
    name = name.replace("LMHeadModel", "CausalLM")
    return next((kind for kind, ends in _HEADS.items() if name.endswith(ends)), None)


def fills_masks(config: Mapping[str, Any]) -> bool:
    """Whether a language model is an encoder."""
    if (kind := kind_of_head(config)) in ("next tokens", "masked tokens", "target tokens"):
        return kind == "masked tokens"
    masked = library("transformers").models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return config.get("model_type") in masked and not (config.get("is_decoder") or config.get("is_encoder_decoder"))


def is_read(config: Mapping[str, Any], key: str) -> bool:
    """Whether transformers' own model heeds this key, and not only the code of a fork or an earlier release."""
    return hasattr(library("transformers").CONFIG_MAPPING[config["model_type"]](), key)


def image_processor(folder: Path) -> dict[str, Any]:
    """The settings of its processor with their defaults, if it has one for images."""
    said = read_settings(folder / "preprocessor_config.json")
    if not said or "sampling_rate" in said:
        return {}
    from transformers.models.auto.image_processing_auto import (
        AutoImageProcessor,
    )  # the top-level name needs torchvision

    with quietly():
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    return {"do_center_crop": False} | json.loads(processor.to_json_string())


def build_transformers(config: Mapping[str, Any], head: str, trusted: str | None) -> Any:
    kind, options = getattr(library("transformers"), head), _options(trusted)
    with quietly():
        return (kind.from_config if head.startswith("Auto") else kind._from_config)(_config(config, trusted), **options)


def build_timm(name: str, arguments: Mapping[str, Any], **options: Any) -> Any:
    try:
        return library("timm").create_model(name, **arguments, **options)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise JComposerError(f"timm cannot make {name.removeprefix('local-dir:')}: {first_line(error)}.") from error


def load_module(architecture: Component, folder: Path, own_classes: int | None, seed: int) -> Loaded:
    """The weights in `folder`, in this `transformers` or `timm` model. Those that it lacks are drawn from `seed`."""
    args = architecture.args
    with seeded_torch(seed):
        if architecture.name == "timm":
            arguments = {**(args["arguments"] or {}), "num_classes": args["num_classes"]}
            module = build_timm(f"local-dir:{folder}", arguments, pretrained=True)
            heads = module.pretrained_cfg["classifier"] if args["num_classes"] != own_classes else ()
            return Loaded(module, (heads,) if isinstance(heads, str) else tuple(heads))
        trusted = args["trust_remote_code"]
        options = _options(trusted) | {"config": _config(args["config"], trusted), "output_loading_info": True}
        options["trust_remote_code"] = bool(trusted)
        with quietly():
            kind = getattr(library("transformers"), args["head"])
            try:
                module, report = kind.from_pretrained(trusted or folder, ignore_mismatched_sizes=True, **options)
            except OSError as error:
                raise JComposerError(f"transformers cannot read {folder}: {first_line(error)}.") from error
    fresh = _layers([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    if len([path for path in fresh if path.startswith(f"{module.base_model_prefix}.") and "pooler" not in path]) > 2:
        raise JComposerError(
            f"{folder} has no weights that fit {', '.join(fresh[:3])} and more. Check its config.json."
        )
    return Loaded(module, fresh, _layers(report["unexpected_keys"]))


@contextlib.contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    with library("torch").random.fork_rng([]):
        library("torch").manual_seed(seed)
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    logging = library("transformers").logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _config(settings: Mapping[str, Any], trusted: str | None) -> Any:
    transformers = library("transformers")
    with quietly():
        if trusted:
            kind = type(transformers.AutoConfig.from_pretrained(trusted, trust_remote_code=True))
        else:
            kind = transformers.CONFIG_MAPPING[settings["model_type"]]
        return kind.from_dict({**_without_kernels(settings), "name_or_path": trusted or ""})


def _without_kernels(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config may name an implementation on the hub, whose code transformers would fetch and run."""
    kept = {key: x for key, x in settings.items() if "implementation" not in str(key) or str(x).isidentifier()}
    return {key: _without_kernels(x) if isinstance(x, Mapping) else x for key, x in kept.items()}


def _options(trusted: str | None) -> dict[str, Any]:
    return {"dtype": library("torch").float32} | ({"trust_remote_code": True} if trusted else {})


def _layers(names: list[str]) -> tuple[str, ...]:
    return tuple(sorted({re.sub(r"\.(weight|bias)$", "", name) for name in names}))
