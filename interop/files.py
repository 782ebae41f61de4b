"""Exporting to a file, checked wherever there is a PyTorch module to check with."""

import copy
import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jcomposer.core.model.job import Job
from jcomposer.storage import Location, locate
from jcomposer.utils.errors import JComposerError, suggest

from . import formats
from .composer import write_composer
from .destinations import MARK, check_destination, drafting
from .donors import metadata_of
from .export_source import ExportSource, export_source_of
from .hazards import warn_of_alibi
from .hugging_face import check_stock, load_written, write_adapter, write_model
from .mapping import Rules
from .module_exports import check_rewrites, difference_between, reloaded, served, write_module
from .modules import loaded_module, streaming_twin
from .serving import require_onnx, write_onnx, write_program
from .state_dict import StateDict, import_torch, save_torch
from .verification import MismatchError, Trial, made_up_inputs

__all__ = ["Export", "check_export", "export"]

_BY_SUFFIX = {".pt": "torch", ".pth": "torch", ".safetensors": "safetensors", ".pt2": "program", ".onnx": "onnx"}
_PROGRAMS = {"program": write_program, "onnx": write_onnx}
_FOLDERS = {"hf": (write_model, "config.json"), "peft": (write_adapter, "adapter_config.json")}
_TURNED_OFF = "verification was turned off."


class Export(NamedTuple):
    """A file that was written, with the largest difference between both sides' outputs, or why there is none."""

    path: str
    difference: float | None
    unverified: str = ""
    largest_output: float | None = None

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        if self.difference is None:
            return f"Wrote {self.path}. It is not verified: {self.unverified}"
        figures = f"differ by at most {self.difference:.1e}, in values of up to {self.largest_output:.3g}"
        return f"Wrote {self.path}. Verified in float32: the outputs {figures}."


def export(
    source: Any,
    out: str | os.PathLike[str] | Location,
    *,
    format: str | None = None,
    into: Any = None,
    model: Any = None,
    sample: Any = None,
    raw: bool = False,
    dtype: Any = None,
    tokenizer: str | None = None,
    verify: bool = True,
    allow_imports: bool = False,
    **rules: Any,
) -> Export:
    """Writes a file that appears only once it is whole and, where that is possible, verified.

    Args:
        out: A path or URL that ends in `.pt` or `.safetensors` for a state dict, `.pt2` for `torch.export`, or `.onnx`.
        format: `hf` or `peft`, for a folder that transformers or peft loads; or `composer`, for a checkpoint that
            Composer goes on from.
        tokenizer: The one to write into such a folder, in place of the run's.
        verify: Whether to compare outputs. The other arguments are those of `to_torch` and `to_torch_module`.
    """
    target = locate(out, "out")
    kind = _format_of(target.name, format)
    meaningless = {
        "dtype": dtype and kind not in ("torch", "safetensors", *_FOLDERS),
        "raw": raw and kind == "composer",
        "tokenizer": tokenizer and kind not in _FOLDERS,
        **{name: value and kind in _FOLDERS for name, value in rules.items()},
    }
    if option := next(filter(meaningless.get, meaningless), None):
        raise JComposerError(f"{option} has no meaning for {target.name}. Leave it out.")
    exported = export_source_of(source, model, sample, into=into, raw=raw, allow_imports=allow_imports)
    if into is not None and kind in _FOLDERS and not exported.is_torch_model:
        raise JComposerError(f"into has no meaning for {target.name}. Leave it out.")
    if jax.process_index():
        return Export(str(target), None, "only the first process writes and verifies it.")
    check_destination(target, kind, exported.config())
    if exported.is_torch_model and kind in (*_FOLDERS, *_PROGRAMS):
        state = StateDict(exported, Rules(**rules), dtype or "float32")
        return _export_module(state, target, kind, into, tokenizer, sample, verify)
    if kind in _FOLDERS:
        state = StateDict(exported, Rules(), dtype or "float32")
        return _export_folder(state, target, kind, tokenizer, sample, verify)
    exact, written = StateDict(exported, Rules(**rules), "float32"), StateDict(exported, Rules(**rules), dtype)
    is_needed = kind in _PROGRAMS or into is not None
    difference, unverified = None, _TURNED_OFF
    try:
        if exported.is_torch_model:
            unverified = "the run compared its model with PyTorch's, and the weights are written as they are."
            if into is not None:
                check_rewrites(loaded_module(exact, into), exported, sample)
        elif verify or kind in _PROGRAMS:
            module, trial = _trial(exact, into, sample, whole=is_needed)
            difference = trial.check(module) if verify else None
    except JComposerError as error:
        is_guessed = exported.model_class == "Sequential"  # its twin may take another axis for the channels
        if is_needed or (isinstance(error, MismatchError) and not is_guessed):
            raise
        unverified = str(error)
    if not is_needed:  # the weights will go into a module that has not been seen
        exported.check_hazards(exact.rules)
    if kind not in _PROGRAMS:
        warn_of_alibi(exported.layers)

    with drafting(target, kind) as draft:
        if kind in _PROGRAMS:
            program = _PROGRAMS[kind](module, trial.torch_inputs, draft)
            difference = trial.check(program, target.name) if verify else None
        elif kind == "composer":
            write_composer(source, exact.rules, draft)
        elif kind == "safetensors":
            metadata = {"format": "pt", "origin": MARK, **metadata_of(exported.served)}
            formats.write_safetensors(draft, list(written), written.values(), metadata)
        else:
            save_torch(written.tensors(), draft)
    return (
        Export(str(target), None, unverified)
        if difference is None
        else Export(str(target), difference, largest_output=trial.largest_output)
    )


def check_export(job: Job, name: str, format: str | None, into: Any, **rules: Any) -> None:
    """Raises now what `export` would once this job is trained."""
    kind, state = _format_of(name, format), StateDict(ExportSource.outline(job), Rules(**rules))
    if kind in _FOLDERS:
        check_stock(state.exported, kind)
    elif into is None and kind in _PROGRAMS and not state.exported.is_torch_model:
        streaming_twin(state)
    elif into is None:
        state.exported.check_hazards(state.rules)


def _export_folder(
    state: StateDict, target: Location, kind: str, tokenizer: str | None, sample: Any, verify: bool
) -> Export:
    """Checked as its own library loads it. Without that, or in 16 bits, a whole model is checked against its twin."""
    write, config = _FOLDERS[kind]
    exported, exact = state.exported, StateDict(state.exported, Rules(), "float32")
    check_stock(exported, kind)
    with drafting(target / config, kind) as draft:
        write(state, draft.parent, tokenizer)
        if not verify:
            return Export(str(target), None, _TURNED_OFF)
        module = load_written(exported, draft.parent, kind) if state.dtype == exact.dtype else None
        if module is None and (kind == "peft" or importlib.util.find_spec("torch") is None):
            needs = "peft, float32 and a pretrained base" if kind == "peft" else "PyTorch"
            return Export(str(target), None, f"the comparison needs {needs}.")
        trial = Trial(exact, made_up_inputs(exported) if sample is None else sample)
        difference = trial.check(module or streaming_twin(exact))
    return Export(str(target), difference, largest_output=trial.largest_output)


def _export_module(
    state: StateDict, target: Location, kind: str, into: Any, tokenizer: str | None, sample: Any, verify: bool
) -> Export:
    """A folder or a program for a model that trained as a PyTorch module, held against that module."""
    exported = state.exported
    if kind in _FOLDERS:
        check_stock(exported, kind)
    module = loaded_module(StateDict(exported, state.rules, "float32"), copy.deepcopy(into))
    if verify:
        check_rewrites(module, exported, sample)
    plain, inputs = served(module.float().cpu(), exported, sample)
    expected = plain(*inputs)
    with drafting(target / _FOLDERS[kind][1] if kind in _FOLDERS else target, kind) as draft:
        written = None
        if kind in _PROGRAMS:
            written = _PROGRAMS[kind](plain, inputs, draft)
        elif kind == "hf":
            write_module(state, module, draft.parent, tokenizer)
            written = served(reloaded(module, draft.parent), exported, sample)[0] if verify else None
        else:
            write_adapter(state, draft.parent, tokenizer)
            adapted = load_written(exported, draft.parent, kind) if verify else None
            written = adapted and served(adapted.get_base_model(), exported, sample)[0]
        if not (verify and written and state.dtype == "float32"):
            return Export(
                str(target),
                None,
                "the comparison needs float32, and for an adapter peft and its base." if verify else _TURNED_OFF,
            )
        difference, largest = difference_between(written(*inputs), expected, f"{target.name} and the trained module")
    return Export(str(target), difference, largest_output=largest)


def _format_of(name: str, format: str | None = None) -> str:
    """What to write under this name. It also checks that the libraries for that are there."""
    kind = format or _BY_SUFFIX.get(Path(name).suffix.lower())
    if kind is None:
        raise JComposerError(
            f"Cannot tell a format from the name {name}. End it in {', '.join(_BY_SUFFIX)}, or give --format hf."
        )
    if kind not in (known := {*_BY_SUFFIX.values(), *_FOLDERS, "composer"}):
        raise JComposerError(f"There is no format '{kind}'. {suggest(kind, known)}")
    if kind == "composer" and not (name.endswith(".pt") or formats.is_composer_name(name)):
        raise JComposerError(f"Composer would not read a file called {name}. End the name in .pt, .pt.gz or .tar.")
    if kind not in ("safetensors", *_FOLDERS):
        import_torch()
    if kind == "onnx":
        require_onnx()
    return kind


def _trial(state: StateDict, into: Any, sample: Any, *, whole: bool) -> tuple[Any, Trial]:
    if importlib.util.find_spec("torch") is None:
        raise JComposerError("PyTorch is not installed.")
    module = loaded_module(state, into) if whole else streaming_twin(state)
    if (inputs := made_up_inputs(state.exported) if sample is None else sample) is None:
        raise JComposerError("The model's input is not known. Pass one as sample=.")
    # Traced with one row, a program would take no other number.
    inputs = jax.tree.map(
        lambda x: np.repeat(x, 2, 0) if len(x) == 1 else x, inputs, is_leaf=lambda x: not isinstance(x, tuple)
    )
    return module, Trial(state, inputs)
