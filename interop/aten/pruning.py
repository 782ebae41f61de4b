"""Leaves out the work on tokens that nothing reads.

A classifier takes one token of its last layer's output, so that layer's feed-forward part need run on no other.
Attention reads no padding, so in such a model no layer need run on that.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from .masks import mask_of

__all__ = ["Read", "mark_read_tokens", "prune_tokens"]

aten = torch.ops.aten
_ON_EACH_TOKEN = (aten.linear.default, aten.native_layer_norm.default, aten.native_dropout.default, aten.clone.default)
_ATTENTION = aten.scaled_dot_product_attention.default


class Read(NamedTuple):
    """The tokens whose results are read: those that the node `present` has, and those at these positions."""

    present: Any
    positions: set[int]


def prune_tokens(graph: Any) -> None:
    """Moves each choice of one token from (rows, tokens, features) as far up as it can go, in place."""
    for choice in graph.find_nodes(op="call_function", target=aten.select.int):
        source, axis, index = choice.args
        if axis != 1 or len(shape := _shape(source)) != 3 or shape[1] == 1:
            continue
        narrowed = {choice}
        for node in reversed(graph.nodes):
            if _is_on_each_token(node) and _shape(node)[:-1] == shape[:-1] and node.users.keys() <= narrowed:
                narrowed.add(node)
        if source in narrowed:
            choice.update_arg(2, 0)
            for node in [node for node in graph.nodes if node in narrowed - {choice}]:
                _narrow(node, index % shape[1], narrowed)


def mark_read_tokens(graph: Any) -> None:
    """Gives a `Read` to each linear layer whose results at padding reach no output."""
    masks = list(map(mask_of, graph.find_nodes(op="call_function", target=_ATTENTION)))
    paddings = {mask.padding if mask else () for mask in masks}
    if len(paddings) != 1 or len(padding := paddings.pop()) != 1 or len(_shape(padding[0])) != 4:
        return
    read, axes = Read(padding[0], set()), dict[Any, int]()
    rows, *_, length = _shape(read.present)
    for node in reversed(graph.nodes):
        found = {_token_axis(node, user, axes.get(user), read) for user in node.users if "assert" not in user.name}
        if len(found) == 1 and (axis := found.pop()) and (_shape(node)[0], _shape(node)[axis]) == (rows, length):
            axes[node] = axis
            if node.target is aten.linear.default and len(_shape(node)) == 3 and axis == 1 and read.present < node:
                node.meta["read"] = read


def _token_axis(node: Any, user: Any, axis: int | None, read: Read) -> int | None:
    """The axis of `node` along which `user` needs only what is `read`, given such an `axis` of its own result."""
    shape, own = _shape(node), _shape(user)
    if user.target is _ATTENTION:
        return 2 if len(shape) == 4 and node is not user.args[3] and (axis == 2 or node is not user.args[0]) else None
    if user.target in (aten.select.int, aten.slice.Tensor) and len(shape) == 3 and user.args[1:2] in ((1,), (-2,)):
        cut = slice(*(*user.args[2:], None, None)[:2])
        read.positions.update([user.args[2] % shape[1]] if user.target is aten.select.int else range(shape[1])[cut])
        return 1
    if not axis:
        return None
    if user.target is aten.permute.default:
        return user.args[1][axis] % len(shape) if user.args[1][0] == 0 else None
    if user.target is aten.view.default:
        return axis if shape[: axis + 1] == own[: axis + 1] else None
    return axis if _is_on_each_token(user) and axis + 1 < len(shape) == len(own) else None


def _is_on_each_token(node: Any) -> bool:
    if node.target is operator.getitem:
        return node.args[1] == 0 and _is_on_each_token(node.args[0]) and len(node.args[0].users) == 1
    if node.target is aten.native_layer_norm.default:
        return len(node.args[1]) == 1
    return node.target in _ON_EACH_TOKEN or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _narrow(node: Any, index: int, narrowed: set[Any]) -> None:
    has_weights = node.target in (aten.linear.default, aten.native_layer_norm.default)
    for operand in node.all_input_nodes[: 1 if has_weights else None]:
        if operand not in narrowed and _shape(operand)[-2:-1] not in ((), (1,)):
            with node.graph.inserting_before(node):
                token = node.graph.call_function(aten.slice.Tensor, (operand, -2, index, index + 1))
            token.meta = node.meta | {"val": operand.meta["val"].narrow(-2, index, 1)}
            node.replace_input_with(operand, token)
    node.meta["val"] = pytree.tree_map_only(torch.Tensor, lambda x: x.narrow(-2, index, 1), node.meta["val"])


def _shape(node: Any) -> tuple[int, ...]:
    """Of its first result."""
    return tuple(getattr(next(iter(pytree.tree_leaves(node.meta.get("val"))), None), "shape", ()))
