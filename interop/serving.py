"""Programs that run without the model's code: `torch.export` and ONNX."""

import contextlib
import importlib.util
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jcomposer.utils.errors import JComposerError

from .destinations import MARK, marked_path
from .state_dict import import_torch

__all__ = ["require_onnx", "write_onnx", "write_program"]

_OF_ONE_SIZE = ("MLP", "MnistClassifier", "ResNet9", "SameConv2d")  # their maps or their padding fit one size


def write_program(module: Any, inputs: tuple[Any, ...], path: Path) -> Callable[..., Any]:
    """Returns what was written, loaded again."""
    torch = import_torch()
    with _quietly():
        with marked_path(path) as marked:
            torch.export.save(
                torch.export.export(module, inputs, dynamic_shapes=_dynamic_shapes(module, inputs)), marked
            )
        program = torch.export.load(path).module()
    return lambda *inputs: program(*inputs)


def write_onnx(module: Any, inputs: tuple[Any, ...], path: Path) -> Callable[..., Any]:
    """Returns what was written, as onnxruntime runs it. Weights over 2 GB go to `<path>.data`."""
    import onnxruntime

    names = ["input", *(f"input{index}" for index in range(1, len(inputs)))]
    with _quietly():
        options = {"input_names": names, "output_names": ["output"], "dynamic_shapes": _dynamic_shapes(module, inputs)}
        program = import_torch().onnx.export(module, inputs, dynamo=True, **options)
        program.model.doc_string = MARK
        program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda *inputs: session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise JComposerError("Export to ONNX needs its extra: pip install 'jcomposer[onnx]'.")


def _dynamic_shapes(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The batch is free, and so are the length of token ids and the sides of images, where the module allows it."""

    def free_axes(x: Any) -> list[int]:
        if x.ndim == 2 and not x.is_floating_point():
            return [0, 1]
        is_fixed = any(type(layer).__name__ in _OF_ONE_SIZE for layer in module.modules())
        return [0, 2, 3] if x.ndim == 4 and not is_fixed else [0]

    shapes = tuple(dict.fromkeys(free_axes(x), import_torch().export.Dim.AUTO) for x in inputs)
    return (shapes,) if "*inputs" in str(inspect.signature(module.forward)) else shapes


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters report each of their stages."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
