"""How a task calls a model."""

import inspect
from collections.abc import Mapping
from typing import Any

from ..model.modes import mode_arguments

__all__ = ["arguments_by_name", "call_model"]


def call_model(model: Any, inputs: Any, columns: Mapping[str, Any], **needed: Any) -> Any:
    """`model(inputs, **needed)`, with those of the batch's other `columns` that it takes by name."""
    named = {name: columns[name] for name in arguments_by_name(model) if name in columns}
    # In a step the model has been told its mode. Elsewhere only shapes are asked for, and either mode will do.
    outputs = model(inputs, **mode_arguments(type(model).__call__, 1, train=False) | named | needed)
    return getattr(outputs, "logits", outputs) if hasattr(model, "argument_names") else outputs


def arguments_by_name(model: Any) -> list[str]:
    """What its `__call__` takes after the input. One that takes only `*args` and `**kwargs` defers to its base."""
    if hasattr(model, "argument_names"):  # those of a PyTorch module's `forward`
        return model.argument_names[1:]
    for cls in type(getattr(model, "linen_module", model)).__mro__:
        taken = inspect.signature(vars(cls)["__call__"]).parameters.values() if "__call__" in vars(cls) else ()
        if names := [each.name for each in taken if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)][1:]:
            return names[1:]
    return []
