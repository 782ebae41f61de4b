"""How a step runs a model's blocks: recomputed in the backward pass, and scanned where they are alike."""

import collections
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ...utils.errors import ConfigError, suggest, warn
from ..paths import path_name
from .layout import Layout, Placement
from .modules import extend, layers_by_path
from .variables import Arrays, Frozen, Variables, split

__all__ = ["Blocks", "Checkpointing", "Policy", "Stack", "default_blocks"]

Policy = Literal["full", "dots", "offload"]

_FUSED = ("pallas_call", "dot_product_attention_fwd_wrapper")  # attention, and the experts' products
_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    "dots": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable, lambda primitive, *_, **__: primitive.name in _FUSED
    ),
    "offload": jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
}
_VIEWS = {"sharding_constraint", "convert_element_type", "transpose", "reshape", "rev"}
_RESHARDED_FROM = 2**28  # parameters; a smaller model is faster if it stays gathered
_MOST_UNROLLED = 12  # unrolled blocks run faster, and this many still compile quickly
_MOST_UNROLLED_ON_A_CPU = 48  # its kernels are compiled once for all blocks, and a scan's copies cost it more
_MOST_FROZEN_STACKED = 2**30  # on a device; a scan copies them, and they are most of an adapter's memory
_MEMORY_FIRST = {
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
_WEIGHTS = (nnx.Param, Frozen)
_MUTABLE = nnx.Not(_WEIGHTS)  # statistics and generators, which a forward pass may change


@dataclass(frozen=True)
class Checkpointing:
    """Activation checkpointing: the backward pass computes each block again.

    Attributes:
        policy: What a block keeps besides its inputs: nothing (`full`), its linear layers' outputs (`dots`),
            or those in the host's memory (`offload`).
        blocks: Globs over modules' paths. By default, the entries of the model's outermost lists of blocks.
    """

    policy: Policy = "full"
    blocks: Sequence[str] = ()


class Stack(nnx.List):
    """Blocks that run in turn, as `x = block(x, *args, **options)`.

    They are stored apart. In a deep stack, the step scans over those that are alike, and so compiles them once.
    """

    scanned = False  # the step sets it, in its private copy

    def __call__(self, x: Any, *args: Any, **options: Any) -> Any:
        def call(block: Any, x: Any) -> Any:
            return block(x, *args, **options)

        scans = self.scanned and not _nodes_in((args, options))  # generators that all blocks share cannot be scanned
        for alike in _groups(list(self)) if scans else ([block] for block in self):
            x = _scan(call, alike, x)
        return x


@dataclass(frozen=True)
class Blocks:
    """The paths of what a step scans and recomputes. Each such block gathers its own weights when it runs.

    Attributes:
        keeps: Where weights are resharded after the forward pass, the policy that keeps all but those.
    """

    scanned: tuple[str, ...] = ()
    recomputed: tuple[str, ...] = ()
    policy: Policy = "full"
    keeps: Callable[..., bool] | None = None

    @classmethod
    def find(
        cls, model: nnx.Module, layout: Layout, checkpointing: Checkpointing | None, scan: bool | None
    ) -> "Blocks":
        layers = layers_by_path(model)
        stacks = {path: layer for path, layer in layers.items() if isinstance(layer, Stack)}
        if scan and not stacks:
            raise ConfigError("found nothing to scan. Put the blocks in a jcomposer.layers.Stack.", ("scan_layers",))
        skeleton, variables = split(model)
        if scan is None:
            frozen = layout.abstract({name: variables.buffers[name] for name in skeleton.frozen})
            is_cheap = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in frozen.values()) <= _MOST_FROZEN_STACKED
            is_one_cpu = layout.device.platform == "cpu" and layout.mesh.size == 1
            most = _MOST_UNROLLED_ON_A_CPU if is_one_cpu else _MOST_UNROLLED
            scanned = tuple(path for path, stack in stacks.items() if len(stack) > most and is_cheap)
        else:
            scanned = tuple(stacks) if scan else ()
        keeps = _all_but_weights(skeleton.weights(variables), layout)
        if checkpointing is None:
            return cls(scanned, keeps=keeps)
        policy = checkpointing.policy
        if policy == "offload" and layout.device.platform == "cpu":
            warn("A CPU has no other memory to offload to, so activation_checkpointing uses the policy 'dots'.")
            policy = "dots"
        return cls(scanned, _recomputed(layers, checkpointing.blocks), policy, keeps)

    def compiler_options(self, layout: Layout, microbatches: int) -> dict[str, Any]:
        """The layout's, for a training step."""
        # Left to itself, XLA's CPU compiler drops every barrier, and gathers all weights at the start.
        saves_memory = layout.device.platform == "cpu" and (self.recomputed or self.keeps or self.scanned)
        # These suit a loop over blocks. In one over microbatches they repeat work, or double the time to compile.
        suits = {"double_buffering": self.scanned, "all_gather": self.scanned and microbatches == 1}
        unwanted = tuple(suffix for suffix in suits if not suits[suffix])
        options = {name: x for name, x in layout.compiler_options.items() if not name.endswith(unwanted)}
        return options | (_MEMORY_FIRST if saves_memory else {})

    def resharding(self, objective: Callable[..., Any]) -> Any:
        """For a model whose blocks do not reshard their own weights. Around a scan, this would stack all of them."""
        is_whole = self.keeps and not self.scanned and not self.recomputed
        return jax.checkpoint(objective, policy=self.keeps) if is_whole else objective

    def unstacked(self, grads: Arrays) -> Arrays:
        """Fused with its slice of a scan's gradients, each block's update would be a kernel to compile of its own."""
        return jax.lax.optimization_barrier(grads) if self.scanned else grads

    def owner(self, name: str) -> str | None:
        """The innermost block that holds a parameter."""
        path = name
        while path:
            parent = path.rpartition(".")[0]
            if path != name and (path in self.recomputed or parent in self.scanned):
                return path
            path = parent
        return None

    def gather_rest(self, variables: Variables, narrow: Arrays, weights: Collection[str], layout: Layout) -> Variables:
        """Gathers all but those `weights` that lie in the blocks. `narrow` has some of them in fewer bits."""

        def gathered(name: str, x: jax.Array) -> jax.Array:
            if name in weights and self.owner(name):
                return narrow.get(name, x)
            if name not in weights:
                return layout.gather({name: x})[name]
            return layout.gather_weight(narrow.get(name, x), layout.placement(name, x.shape)).astype(x.dtype)

        return Variables(*({name: gathered(name, x) for name, x in group.items()} for group in variables))

    def arrange(self, model: nnx.Module, params: Mapping[str, Any], layout: Layout, frozen: Collection[str]) -> None:
        """Changes `model` in place."""
        if not self.scanned and not self.recomputed:
            return
        layers, held = layers_by_path(model), collections.defaultdict[str, list[_Weight]](list)
        for name, x in params.items():
            if owner := self.owner(name):
                within = name.removeprefix(f"{owner}.")
                held[owner].append(_Weight(within, layout.placement(name, x.shape), x.dtype, name in frozen))
        for path in self.scanned:
            layers[path].scanned = True
        for path in {*held, *self.recomputed}:
            policy = _POLICIES[self.policy] if path in self.recomputed else self.keeps
            extend(layers[path], _Block).handling = _Handling(layout, tuple(held[path]), policy)


class _Weight(NamedTuple):
    name: str  # within its block
    placement: Placement
    dtype: Any  # which the layer sees, and sums the gradients of several uses in
    is_frozen: bool


@dataclass(frozen=True)
class _Handling:
    """Equal for blocks that can share a scan. Frozen ones cannot share one with others, or they get gradients too."""

    layout: Layout
    weights: tuple[_Weight, ...]
    policy: Any  # what the backward pass keeps, or None for everything

    def gather(self, params: nnx.State) -> nnx.State:
        weights = {weight.name: weight for weight in self.weights}

        def gathered(path: Any, x: jax.Array) -> jax.Array:
            weight = weights.get(path_name(path))
            return self.layout.gather_weight(x, weight.placement).astype(weight.dtype) if weight else x

        return jax.tree.map_with_path(gathered, params)


class _Block(nnx.Module):
    handling: _Handling

    def __call__(self, *args: Any, **options: Any) -> Any:
        handling = self.handling
        graphdef, params, state = nnx.graphdef(self), nnx.state(self, _WEIGHTS), nnx.state(self, _MUTABLE)

        nodes = _nodes_in((args, options))
        nodes_def, nodes_state = nnx.split(nodes)

        def run(params: nnx.State, state: nnx.State, nodes_state: nnx.State) -> tuple[Any, nnx.State, nnx.State]:
            block = nnx.merge(graphdef, handling.gather(params), state, copy=True)
            copies = nnx.merge(nodes_def, nodes_state, copy=True)
            own = dict(zip(map(id, nodes), copies, strict=True))
            inputs, settings = jax.tree.map(lambda x: own.get(id(x), x), (args, options), is_leaf=_is_node)
            before = _contents((inputs, settings))
            y = super(_Block, block).__call__(*inputs, **settings)
            if _contents((inputs, settings)) != before:
                raise ConfigError(
                    f"cannot recompute or scan {type(block).__mro__[2].__name__}, which changes a list or a dict that "
                    "it is given. Return those values instead, or set this key and scan_layers to false.",
                    ("activation_checkpointing",),
                )
            return y, nnx.state(block, _MUTABLE), nnx.state(copies, _MUTABLE)

        run = jax.checkpoint(run, policy=handling.policy) if handling.policy else run
        y, state, nodes_state = run(params, state, nodes_state)
        nnx.update(self, state)
        nnx.update(nodes, nodes_state)
        return y


def _contents(arguments: Any) -> Any:
    leaves, tree = jax.tree.flatten(arguments, is_leaf=_is_node)
    return tree, list(map(id, leaves))


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree)


def _nodes_in(arguments: Any) -> list[Any]:
    """The arguments with state of their own, such as `nnx.Rngs`."""
    return list(filter(_is_node, jax.tree.leaves(arguments, is_leaf=_is_node)))


def _all_but_weights(weights: Arrays, layout: Layout) -> Callable[..., bool] | None:
    params, wanted = weights.values(), layout.reshard_after_forward
    wanted = sum(x.size for x in params) >= _RESHARDED_FROM if wanted is None else wanted
    if not wanted or not layout.shards_weights:
        return None
    shapes = {tuple(sorted(x.shape)) for x in params}

    def keeps(primitive: Any, *operands: Any, **options: Any) -> bool:
        return not (primitive.name in _VIEWS and tuple(sorted(operands[0].shape)) in shapes)

    return keeps


def _groups(blocks: list[Any]) -> list[list[Any]]:
    """Runs of blocks that differ only in their values, and share nothing that they change."""
    modules = [block for block in blocks if isinstance(block, nnx.Module)]
    changing = [x for block in modules for _, x in nnx.iter_graph(block) if isinstance(x, nnx.Variable)]
    changing = [x for x in changing if not isinstance(x, _WEIGHTS)]
    if len(modules) < len(blocks) or len({id(x) for x in changing}) < len(changing):
        return [[block] for block in blocks]

    def form(block: nnx.Module) -> Any:
        graphdef, state = nnx.split(block)
        return graphdef, _types(state)

    return [list(alike) for _, alike in itertools.groupby(blocks, form)]


def _scan(call: Callable[[Any, Any], Any], blocks: list[Any], x: Any) -> Any:
    if len(blocks) == 1:
        return call(blocks[0], x)
    graphdef, states = nnx.graphdef(blocks[0]), [nnx.state(block) for block in blocks]

    def run(x: Any, state: nnx.State) -> tuple[Any, nnx.State]:
        block = nnx.merge(graphdef, state, copy=True)
        return call(block, x), nnx.state(block, _MUTABLE)

    if _types(jax.eval_shape(run, x, states[0])[0]) != _types(x):  # a scan's carry must keep its type
        return _scan(call, blocks[1:], call(blocks[0], x))
    x, changed = jax.lax.scan(run, x, jax.tree.map(lambda *leaves: jnp.stack(leaves), *states))
    for index, block in enumerate(blocks):
        nnx.update(block, jax.tree.map(lambda stacked, index=index: stacked[index], changed))
    return x


def _types(tree: Any) -> Any:
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]


def _recomputed(layers: Mapping[str, Any], globs: Sequence[str]) -> tuple[str, ...]:
    callables = [path for path, layer in layers.items() if path and callable(layer)]
    for glob in globs:
        if not any(fnmatchcase(path, glob) for path in callables):
            problem = f"'{glob}' matches no module. {suggest(glob, callables[:200])}"
            raise ConfigError(problem, ("activation_checkpointing", "blocks"))
    matched = {path for path in callables if any(fnmatchcase(path, glob) for glob in globs)}
    found = _outermost(matched) if globs else default_blocks(layers)
    if not found:
        warn("activation_checkpointing found no list of blocks, and does nothing. Name some as {blocks: [glob]}.")
    return found


def default_blocks(layers: Mapping[str, Any]) -> tuple[str, ...]:
    """The entries of the outermost lists that have layers of their own."""
    listed = (path for path, layer in layers.items() if path.rpartition(".")[2].isdecimal() and callable(layer))
    return _outermost({path for path in listed if sum(1 for _ in nnx.iter_modules(layers[path])) > 1})


def _outermost(paths: set[str]) -> tuple[str, ...]:
    return tuple(sorted(path for path in paths if not any(path.startswith(f"{outer}.") for outer in paths)))
