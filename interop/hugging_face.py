"""Folders that `transformers`, `timm` and `peft` load."""

import importlib
import importlib.util
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jcomposer.core.model.modules import layers_by_path
from jcomposer.core.model.variables import split
from jcomposer.layers.description import describe_layers
from jcomposer.methods.lora import Adapted
from jcomposer.storage.hub import full_name
from jcomposer.utils.errors import JComposerError

from . import formats
from .experts import as_stored
from .export_source import ExportSource
from .families import config_of, resnet_config, transformers_name
from .families.preprocessing import to_transformers
from .formats.hub import write_settings
from .hub_modules import quietly
from .links import Link
from .mapping import Rules, link_model, shapes_of
from .module_exports import config_of_module
from .state_dict import StateDict, import_torch
from .tokenizer_export import write_tokenizer
from .verification import MismatchError

__all__ = ["check_stock", "load_written", "write_adapter", "write_model"]

_SHARD_SIZE = 2**30  # values
_PEFT_TASKS = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS"}
_PEFT_TASKS |= {"CausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "ConditionalGeneration": "SEQ_2_SEQ_LM"}


def check_stock(exported: ExportSource, format: str) -> dict[str, Any]:
    """The model's `config.json`, if it is one that transformers or timm has."""
    if exported.is_torch_model:
        own = config_of_module(exported, format)
        _refuse_changed(exported.new_layers)
        _refuse_without_adapter(exported, format)
        return own
    model = exported.outline_model()
    resnet = resnet_config(model, exported.served) if format == "hf" else None
    config = resnet or config_of(exported.model_class, getattr(model, "settings", {}), exported.conventions)
    if config is None:
        kinds = "language models and the ResNets that timm has" if format == "hf" else "language models"
        raise JComposerError(f"The format {format} is for the built-in {kinds}. Export to .safetensors.")
    stock = nnx.eval_shape(lambda: type(model)(**model.settings, rngs=nnx.Rngs(0)))  # type: ignore[attr-defined, call-arg]
    shapes = shapes_of(split(stock)[1])
    theirs, ours = link_model(describe_layers(stock), shapes, Rules()), StateDict(exported, Rules()).links
    changed = [name for name in ours if name not in theirs or ours[name].shape != theirs[name].shape]
    _refuse_changed(changed or [path for path, layer in exported.layers.items() if layer.get("has_alibi")])
    _refuse_without_adapter(exported, format)
    return config


def _refuse_changed(changed: list[str]) -> None:
    if changed:
        raise JComposerError(
            f"A method has changed {changed[0]}, and neither transformers nor timm has such a model. "
            "Export to .pt2 or .onnx, or use jcomposer.interop.to_torch_module."
        )


def _refuse_without_adapter(exported: ExportSource, format: str) -> None:
    if format == "peft" and not any("lora_scale" in layer for layer in exported.layers.values()):
        raise JComposerError("This model has no adapter. Train with the method lora, or use the format hf.")


def write_model(state: StateDict, folder: Path, tokenizer: str | None) -> None:
    config = check_stock(state.exported, "hf")
    if "vocab_size" in config:
        config |= write_tokenizer(state.exported, folder, tokenizer, config["vocab_size"])
    elif tokenizer:
        raise JComposerError("tokenizer has no meaning for a model of images. Leave it out.")
    is_renamed = config.get("model_type") == "resnet"
    if is_renamed and (processor := to_transformers(state.exported.served)):
        write_settings(folder / "preprocessor_config.json", processor)
    if "id2label" in config and "multi_label" in (state.exported.config().get("task") or ()):
        config["problem_type"] = "multi_label_classification"
    elif len(config.get("id2label", ())) == 1:
        config["problem_type"] = "regression"  # or a pipeline would apply a sigmoid
    write_settings(folder / "config.json", config | dict.fromkeys(("dtype", "torch_dtype"), str(state.dtype)))
    tied = {name for layer in state.exported.layers.values() for name in layer.get("tied_weights", ())}
    names = [name for name in state if name not in tied]
    ends = itertools.accumulate(math.prod(state.links[name].shape) for name in names)
    shards = [[name for name, _ in own] for _, own in itertools.groupby(zip(names, ends, strict=True), _shard_of)]

    def arrays(names: list[str]) -> Iterator[np.ndarray]:
        for name in names:
            array = state[name]
            yield from (array[index] for _, index in as_stored(name, array.shape))

    homes: dict[Any, Any] = {}
    for number, own in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        stored = [key for name in own for key, _ in as_stored(name, state.links[name].shape)]
        stored = list(map(transformers_name, stored)) if is_renamed else stored
        formats.write_safetensors(folder / file, stored, arrays(own), {"format": "pt"})
        homes |= dict.fromkeys(stored, file)
    if shards[1:]:
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        write_settings(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": homes})


def write_adapter(state: StateDict, folder: Path, tokenizer: str | None) -> None:
    exported, stock = state.exported, check_stock(state.exported, "peft")
    model, architecture = exported.outline_model(), stock["architectures"][0]
    adapted = {path: layer for path, layer in layers_by_path(model).items() if isinstance(layer, Adapted)}
    trained, first = split(model)[1].params, next(iter(adapted.values()))
    links = link_model(exported.layers, exported.shapes, Rules(), fold=False)
    links = {name: link for name, link in links.items() if any(move.variable in trained for move in link.moves)}
    whole, bias = _trained_besides(links, set(adapted))
    if len(set(links.values())) < len(links):
        raise JComposerError("A tied weight was trained with the adapter, and peft would untie it. Use the format hf.")

    rank, base, revision = first.lora_A.shape[1], exported.pretrained, ""
    if base and not Path(base).exists():  # peft knows neither hf:// nor name@revision
        base, _, revision = (full_name(base) or base).partition("@")
    config = {
        "peft_type": "LORA",
        "task_type": next((kind for ending, kind in _PEFT_TASKS.items() if architecture.endswith(ending)), None),
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": round(first.lora_scale * rank, 9),
        "lora_dropout": first.lora_dropout.rate,
        "target_modules": sorted(adapted),
        "modules_to_save": whole or None,
        "bias": bias,
        "fan_in_fan_out": any(exported.layers[path]["type"] == "Conv1D" for path in adapted),
        "inference_mode": True,
    }
    write_settings(folder / "adapter_config.json", config)
    if "vocab_size" in stock:
        write_tokenizer(exported, folder, tokenizer, stock["vocab_size"])
    names = [f"{name[:-4]}base_layer.bias" if name.removesuffix(".bias") in adapted else name for name in links]
    arrays = (link.to_torch(exported.read).astype(state.dtype) for link in links.values())
    names = [f"base_model.model.{name}" for name in names]
    formats.write_safetensors(folder / "adapter_model.safetensors", names, arrays, {"format": "pt"})


def load_written(exported: ExportSource, folder: Path, format: str) -> Any:
    """The folder as its own library loads it, in float32; or None without a recent library, or an adapter's base."""
    needed = ["torch", "transformers", *(["peft"] if format == "peft" else [])]
    if not all(map(importlib.util.find_spec, needed)) or (format == "peft" and not exported.pretrained):
        return None
    config, transformers = check_stock(exported, format), importlib.import_module("transformers")
    if int(transformers.__version__.partition(".")[0]) < 5 or "architectures" not in config:
        return None
    kind, options = getattr(transformers, config["architectures"][0]), {"dtype": import_torch().float32}
    with quietly(), jax.transfer_guard("allow"):
        if format == "peft":
            options |= {"id2label": config["id2label"], "ignore_mismatched_sizes": True} if "id2label" in config else {}
            base = kind.from_pretrained(formats.fetch(str(exported.pretrained)), **options)
            if any(x.dtype == "bfloat16" for x in split(exported.outline_model())[1].buffers.values()):
                for matrix in (x for x in base.parameters() if x.ndim > 1):  # as base_dtype rounded them
                    matrix.data = matrix.data.bfloat16().float()
            return importlib.import_module("peft").PeftModel.from_pretrained(base, str(folder)).eval()
        module, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    if wrong := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise MismatchError(f"transformers finds these weights missing or unexpected: {', '.join(wrong[:4])}.")
    return module.eval()


def _shard_of(entry: tuple[str, int]) -> int:
    return entry[1] // _SHARD_SIZE


def _trained_besides(links: dict[str, Link], adapted: set[str]) -> tuple[list[str], str]:
    """PEFT's `modules_to_save` and `bias`."""
    parts = [name.rpartition(".")[::2] for name in links if ".lora_" not in name]
    whole = {owner for owner, kind in parts if kind != "bias"}
    biases = {owner for owner, kind in parts if kind == "bias" and owner not in whole}
    whole = {"classifier" if owner.startswith("classifier.") else owner for owner in whole}  # which peft takes whole
    return sorted(whole), "all" if biases - adapted else "lora_only" if biases else "none"
