"""One node of a graph, computed by its operator's rule: in the run's precision, and with images' channels last."""

import functools
import inspect
import operator
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jcomposer.models.language import platform_of

from . import images, layers, operators, sequences
from .exporting import NO_AUTOCAST, refusal, user_line
from .masks import mask_of
from .operators import Call, Rule

__all__ = ["compute", "follows_autocast", "in_torch_order", "is_skipped", "padding_of", "refusal_at"]

_RULES = operators.RULES | images.RULES | sequences.RULES
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
# Under mixed precision, as under PyTorch's autocast.
_NARROW = {"linear", "addmm", "convolution", "mm", "bmm", "scaled_dot_product_attention"}
_WIDE = {
    *("_softmax", "_log_softmax", "native_layer_norm", "linalg_vector_norm", "sum", "mean", "var", "var_mean", "prod"),
    *("cumsum", "cumprod", "exp", "expm1", "log", "log1p", "pow", "reciprocal", "rsqrt", "avg_pool2d", "avg_pool3d"),
}
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n +(.*)')


class _ChannelsLast(NamedTuple):
    """A tensor whose second axis is kept at the end, for as long as the operators on it allow."""

    array: jax.Array


def in_torch_order(value: Any) -> Any:
    return jnp.moveaxis(value.array, -1, 1) if isinstance(value, _ChannelsLast) else value


def is_skipped(node: Any) -> bool:
    return node.op != "call_function" or "assert" in str(node.target)


def padding_of(node: Any) -> tuple[Any, ...]:
    """The further nodes that it reads, if it is an attention or can skip padding."""
    if "read" in node.meta:
        return (node.meta["read"].present,)
    mask = mask_of(node) if getattr(node.target, "_opname", None) == "scaled_dot_product_attention" else None
    return mask.padding if mask else ()


def follows_autocast(node: Any) -> bool:
    return NO_AUTOCAST not in (node.meta.get("stack_trace") or "")


def compute(call: Call, args: Any, kwargs: Any, layer: Any = None) -> Any:
    """`layer` is the Flax layer whose call the node is, if there is one."""
    node, model = call.node, call.model
    if node.target is operator.getitem:
        if (value := args[0][args[1]]) is None and node.users:
            raise refusal_at(node, f"uses a further output of {node.args[0].target}, which has no rule")
        return value
    name, out = getattr(node.target, "_opname", None), node.meta.get("val")
    if name in ("_local_scalar_dense", "nonzero", "sym_size") or any(
        _has_unknown_shape(x) for x in jax.tree.leaves(out)
    ):
        raise refusal_at(
            node, "has a shape or a number that depends on a tensor's values", "Use torch.where or a mask."
        )
    if name not in _RULES:
        raise refusal_at(node, f"calls {node.target}, which has no rule", "Write it with other operators.")

    kwargs = {keyword: x for keyword, x in kwargs.items() if keyword not in _PLACEMENT}
    if model.dtype and (name in _NARROW or name in _WIDE):
        is_narrow = name in _NARROW and follows_autocast(node)
        args = (*_cast(args[:3], model.dtype if is_narrow else jnp.float32), *args[3:])
    args, keeps_channels_last = _arranged(name, args, out)
    kwargs = jax.tree.map(in_torch_order, kwargs, is_leaf=_is_channels_last)
    if "read" in node.meta and platform_of(model) == "cpu":  # whose products compute equal rows once
        is_read = call.padding[0][:, 0, 0] | np.isin(range(out.shape[1]), list(node.meta["read"].positions))
        args = (jnp.where(is_read[..., None], args[0], 1), *args[1:])  # a zero could become an infinity
    try:
        rule = _RULES[name] if layer is None else functools.partial(layers.RULES[name], layer)
        takes_call = layer is None and _takes_call(rule)
        result = rule(*args, **kwargs, **{"call": call} if takes_call else {})
    except (NotImplementedError, TypeError) as error:
        raise refusal_at(node, f"calls {node.target} in a way that has no rule ({error})") from error

    results, likes = (result, out) if isinstance(out, tuple | list) else ([result], [out])
    results = [_typed(x, like, is_cast=name == "_to_copy") for x, like in zip(results, likes, strict=True)]
    if keeps_channels_last:
        results[0] = _ChannelsLast(results[0])
    return results if isinstance(out, tuple | list) else results[0]


def _arranged(name: str, args: Any, out: Any) -> tuple[Any, bool]:
    """The operands as the rule takes them, and whether its first result will have its channels last."""
    if name in images.RULES:
        return (_with_channels_last(args[0], 0), *map(in_torch_order, args[1:])), True
    if name in operators.POINTWISE and any(_is_channels_last(x) and x.array.ndim == out.ndim for x in args):
        return tuple(_with_channels_last(x, out.ndim) for x in args), True
    return jax.tree.map(in_torch_order, args, is_leaf=_is_channels_last), False


def _with_channels_last(x: Any, rank: int) -> Any:
    if _is_channels_last(x) and x.array.ndim >= rank:
        return x.array
    x = in_torch_order(x)
    return jnp.moveaxis(jnp.expand_dims(x, range(rank - x.ndim)), 1, -1) if getattr(x, "ndim", 0) else x


def _is_channels_last(x: Any) -> bool:
    return isinstance(x, _ChannelsLast)


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if _is_float(x) else x, tree)


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)


def _typed(x: Any, like: Any, *, is_cast: bool) -> Any:
    """PyTorch's own inference settles the type. What mixed precision has made 16 bits stays so, until a cast."""
    if x is None or (like.dtype == torch.float32 and _is_float(x) and x.dtype.itemsize == 2 and not is_cast):
        return x
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(str(like.dtype).removeprefix("torch.")))
    return jnp.asarray(x).astype(dtype)


def _has_unknown_shape(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not all(isinstance(size, int) for size in x.shape)


@functools.cache
def _takes_call(rule: Rule) -> bool:
    return "call" in inspect.signature(rule).parameters


def refusal_at(node: Any, problem: str, cure: str = "") -> Exception:
    frames = [(file, int(line), text) for file, line, text in _FRAME.findall(node.meta.get("stack_trace") or "")]
    return refusal(f"{problem}, {user_line(frames)}. {cure}".strip())
