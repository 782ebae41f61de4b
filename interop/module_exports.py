"""Exports of a model that trained as a PyTorch module. Its weights need no conversion, only their module."""

import copy
import inspect
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jcomposer.core.task.batch import TARGET_NAMES, find_input
from jcomposer.data.vision.channels import has_channels
from jcomposer.utils.errors import JComposerError, warn
from jcomposer.utils.validation import written_arguments

from . import formats
from .export_source import ExportSource
from .families.labels import class_names, label_maps
from .families.preprocessing import to_timm, to_transformers
from .formats.hub import write_settings
from .hub_modules import library, quietly
from .sentences import write_pooling
from .state_dict import StateDict, import_torch
from .tokenizer_export import write_tokenizer
from .torch_models import arguments_in
from .verification import MismatchError

__all__ = [
    "check_rewrites",
    "config_of_module",
    "difference_between",
    "own_module",
    "reloaded",
    "served",
    "write_module",
]

_PROBLEMS = {"multi_label": "multi_label_classification", "regression": "regression"}
_TOLERANCE = 1e-3  # of the largest output


def own_module(exported: ExportSource) -> Any:
    """A new one of its architecture."""
    try:
        return copy.deepcopy(exported.exporter.module)
    except JComposerError as error:
        raise JComposerError(f"{error} Or pass the module as into= (--into).") from None


def check_rewrites(module: Any, exported: ExportSource, sample: Any) -> None:
    """The run has compared the stock model with PyTorch's. This compares what methods have made of both."""
    if not exported.new_layers and not any(map(_is_folded, exported.layers.values())):
        return None
    if sample is None and exported.batch is None:
        return warn("Not verified: the model's input is not known. Pass one as sample=.")
    args, kwargs = _call(module, exported, sample)
    with jax.transfer_guard("allow"), jax.default_matmul_precision("highest"):
        expected = nnx.jit(lambda model: _main(model(*args, **kwargs)))(exported.model(exported.read))
        plain, inputs = served(copy.deepcopy(module).float().cpu(), exported, sample)
        difference_between(plain(*inputs), expected, "the PyTorch module and the trained model")
    return None


def _is_folded(layer: Any) -> bool:
    return "lora_scale" in layer or layer["type"] == "StandardizedConv"


def config_of_module(exported: ExportSource, format: str) -> dict[str, Any]:
    """The `config.json` of a transformers or timm model, with what the run knows of its classes and its images."""
    module, recipe = exported.exporter.module, exported.exporter.recipe
    if hasattr(module, "pretrained_cfg") and format == "hf":
        count = module.num_classes
        if recipe is None:
            raise JComposerError(
                "timm needs the arguments that this module was made with. Use timm.models.save_for_hf."
            )
        given = {
            key: x for key, x in module.pretrained_cfg.items() if key not in ("url", "file", "source", "hf_hub_id")
        }
        given = {key: x for key, x in given.items() if not key.startswith(("label_", "test_", "custom_load"))}
        settings = given | to_timm(exported.served, given["input_size"][0]) | {"num_classes": count}
        names = {"num_classes": count, "label_names": class_names(exported.served, count)}
        arguments = {"model_args": recipe.args.get("arguments") or {}, "pretrained_cfg": settings}
        return {"architecture": recipe.args["name"].partition(".")[0]} | names | arguments
    if not hasattr(module, "save_pretrained"):
        raise JComposerError(f"The format {format} is for the models of transformers and timm. Export to .safetensors.")
    config = module.config.to_dict() | {"architectures": [type(module).__name__]}
    if type(module).__name__.endswith("Classification"):
        task = next(iter(exported.config().get("task") or ()), None)
        task = "regression" if module.config.num_labels == 1 and task != "multi_label" else task
        is_known = "classes" in exported.conventions
        config |= label_maps(exported.conventions, module.config.num_labels) if is_known else {}
        config |= {"problem_type": _PROBLEMS[task]} if task in _PROBLEMS else {}
    return config


def write_module(state: StateDict, module: Any, folder: Path, tokenizer: str | None) -> None:
    """`module` holds the weights of `state`."""
    exported, config = state.exported, config_of_module(state.exported, "hf")
    if "architecture" in config:
        write_settings(folder / "config.json", config)
        formats.write_safetensors(folder / "model.safetensors", list(state), state.values(), {"format": "pt"})
        return
    module.config.update({key: config[key] for key in ("id2label", "label2id", "problem_type") if key in config})
    module.config.use_cache = True
    with quietly():
        module.to(getattr(import_torch(), str(state.dtype))).save_pretrained(folder)
    if size := getattr(module.config.get_text_config(), "vocab_size", None):
        write_tokenizer(exported, folder, tokenizer, size)
    if processor := to_transformers(exported.served):
        write_settings(folder / "preprocessor_config.json", processor)
    elif exported.pretrained and (own := formats.fetch(exported.pretrained) / "preprocessor_config.json").exists():
        shutil.copyfile(own, folder / own.name)
    if pooling := written_arguments(exported.config().get("task")).get("pooling"):
        write_pooling(folder, pooling, module.config.hidden_size)


def reloaded(module: Any, folder: Path) -> Any:
    """The folder, as its own library loads it."""
    if hasattr(module, "pretrained_cfg"):
        return library("timm").create_model(f"local-dir:{folder}", pretrained=True).eval()
    with quietly():
        return type(module).from_pretrained(folder, dtype=import_torch().float32)


def served(module: Any, exported: ExportSource, sample: Any) -> tuple[Any, tuple[Any, ...]]:
    """`module` as a function from tensors to its main output, and tensors for it."""
    torch, (arrays, tree) = import_torch(), jax.tree.flatten(_call(module, exported, sample))

    class Served(torch.nn.Module):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *inputs: Any) -> Any:
            args, kwargs = jax.tree.unflatten(tree, inputs)
            return _main(self.module(*args, **kwargs))

    return Served().eval(), tuple(torch.tensor(x, dtype=torch.int64 if x.dtype.kind == "i" else None) for x in arrays)


def _call(module: Any, exported: ExportSource, sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments in `sample`, or else two rows of noise for those that the run's batches had."""
    if sample is not None:
        return arguments_in(sample)
    if (batch := exported.batch) is None:
        raise JComposerError("The model's input is not known. Pass one as sample=.")
    noise, names = np.random.default_rng(0).random, list(inspect.signature(module.forward).parameters)

    def made_up(x: Any) -> np.ndarray:
        values = noise((2, *x.shape[1:])) + (x.dtype.kind != "f")  # so that ids and masks are 1
        return np.moveaxis(values, -1, 1).astype(x.dtype) if has_channels(x, batch) else values.astype(x.dtype)

    given = written_arguments(exported.config().get("task")).get("input_key")
    named = {name: made_up(batch[name]) for name in names[1:] if isinstance(batch, dict) and name in batch}
    named = {name: x for name, x in named.items() if name not in TARGET_NAMES}
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False) and "labels" in batch:
        named.setdefault("decoder_input_ids", np.ones((2, 4), np.int32))
    key = names[0] if isinstance(batch, dict) and names[0] in batch else find_input(batch, given)
    is_composer_s = hasattr(module, "eval_forward")
    return ((jax.tree.map(made_up, batch),), {}) if is_composer_s else ((made_up(batch[key]),), named)


def _main(outputs: Any) -> Any:
    return outputs.get("logits", next(iter(outputs.values()))) if isinstance(outputs, dict) else outputs


def difference_between(actual: Any, expected: Any, what: str) -> tuple[float, float]:
    """The largest difference between two outputs, and the largest output."""
    pairs = zip(*(jax.tree.leaves(x) for x in (actual, expected)), strict=True)
    arrays = [[np.asarray(x.detach() if hasattr(x, "detach") else x, np.float32) for x in pair] for pair in pairs]
    difference, largest = max(abs(x - y).max() for x, y in arrays), max(abs(y).max() for _, y in arrays)
    if not difference <= _TOLERANCE * largest:
        raise MismatchError(f"The outputs of {what} differ by {difference:.1e}, in values of up to {largest:.3g}.")
    return float(difference), float(largest)
