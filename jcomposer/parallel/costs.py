"""What a compiled step costs one device: its communication, its arithmetic, and its waits for the host."""

import collections
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from .hlo import Array, Instruction, executed
from .targets import Target

__all__ = ["Collective", "Costs"]

# What a device sends in a ring of n, for each byte of the result.
_SENT = {
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}
_KERNEL = re.compile(r'cudnn\$fmha\w*?(Backward)?"|name = "(\w+)", num_stages')
# How many products over all pairs of positions each attention kernel takes. The first two are cuDNN's.
_ATTENTION = {"": 2, "Backward": 5, "attention_forward": 2, "attention_query_grad": 3, "attention_key_grad": 4}
_MOVE_NOTHING = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "while", "conditional", "call"}

# The shares of a data sheet's rates that the estimate assumes, and the seconds that any kernel takes.
_OF_PRODUCTS, _OF_ATTENTION, _OF_BANDWIDTH, _LAUNCH = 0.65, 0.4, 0.8, 3e-6


class Collective(NamedTuple):
    kind: str
    results: list[Array]
    times: int  # a step
    sent: float  # bytes, each time
    blocks: bool  # whether XLA found nothing to run beside it

    @property
    def bytes(self) -> int:
        return sum(x.bytes for x in self.results)


class Costs:
    """For one device and one step.

    Attributes:
        product_flops: Of matrix products and convolutions outside attention, by the type of their operands.
        attention_flops: Of fused attention, as if no row were padded, packed or windowed.
        host_waits: The loops and branches for which the host must read a value from the device.
    """

    def __init__(self, compiled: jax.stages.Compiled) -> None:
        self.instructions = instructions = executed(compiled.as_text() or "")
        self.collectives = list(_collectives(instructions))
        self.wire_bytes = round(sum(each.times * each.sent for each in self.collectives))
        self.product_flops = collections.Counter[str]()
        for each in instructions:
            if flops := _product_flops(each):
                self.product_flops[each.operands[0].dtype] += each.times * flops
        self.attention_flops = sum(each.times * _attention_flops(each) for each in instructions)
        has_plain = any("plain_attention" in each.text for each in instructions)
        self.fused_attention = bool(self.attention_flops) and not has_plain
        waits = (x for x in instructions if x.kind == "conditional" or (x.kind == "while" and x.trips is None))
        self.host_waits = sum(each.times for each in waits)

    def seconds(self, target: Target) -> float:
        """An estimate: kernels run one after another, beside all the communication that does not block."""
        speedups = {"f32": 0.5, "f8e": 2 if target.capability >= 9 else 1}
        work = sum(flops / speedups.get(dtype[:3], 1) for dtype, flops in self.product_flops.items())
        busy = (work / _OF_PRODUCTS + self.attention_flops / _OF_ATTENTION) / target.flops
        for each in self.instructions:
            is_counted = each.kind.startswith((*_SENT, "async", "custom-call")) or each.kind.endswith("-done")
            if not (each.is_fused or is_counted or each.kind in _MOVE_NOTHING):
                busy += each.times * max(_moved_bytes(each) / (_OF_BANDWIDTH * target.bandwidth), _LAUNCH)
        blocking, link = sum(x.times * x.sent for x in self.collectives if x.blocks), _OF_BANDWIDTH * target.link
        return max(busy + blocking / link, self.wire_bytes / link)


def _collectives(instructions: Sequence[Instruction]) -> Iterator[Collective]:
    for each in instructions:
        if (kind := each.kind.removesuffix("-start")) in _SENT:
            results = [x for x in each.results if x.shape or kind != "collective-permute"]
            results = results[-len(each.operands) :]  # a start lists its operands first
            sent = sum(x.bytes for x in results) * _SENT[kind](_group_size(each.text))
            yield Collective(kind, results, each.times, sent, '"is_sync":true' in each.text)


def _group_size(text: str) -> int:
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", text):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(counted[1])
    listed = re.search(r"replica_groups=\{\{(.*?)\}", text)
    return listed[1].count(",") + 1 if listed else 2


def _kernel(each: Instruction) -> str | None:
    found = _KERNEL.search(each.text) if each.kind == "custom-call" else None
    return (found[1] or found[2] or "") if found else None


def _product_flops(each: Instruction) -> int:
    is_call, (first, second, *_) = each.kind == "custom-call", [*each.operands, None, None]
    if not (first and second):
        return 0
    size = math.prod(each.results[0].shape) if each.results else 0
    if each.kind == "dot" or (is_call and "__cublas" in each.text):
        summed = re.findall(r'lhs_contracting_dim\w+"?[=:][\[{](.*?)[\]}]', each.text)
        return 2 * size * math.prod(first.shape[int(axis)] for axis in re.findall(r"\d+", "".join(summed)))
    if each.kind == "convolution" or (is_call and "__cudnn$conv" in each.text):
        kernel, image = (each.results[0], second) if "BackwardFilter" in each.text else (second, each.results[0])
        image = first if "BackwardInput" in each.text else image
        outputs = kernel.shape[re.findall(r"dim_labels=\w+_(\w+)->", each.text)[0].index("o")]
        return 2 * math.prod(image.shape) * math.prod(kernel.shape) // outputs
    if _kernel(each) == "grouped_product":
        return 2 * size * first.shape[-1]
    return 2 * math.prod(first.shape) * second.shape[-1] if _kernel(each) == "grouped_matrix_grads" else 0


def _attention_flops(each: Instruction) -> int:
    if (products := _ATTENTION.get(_kernel(each))) is None:  # type: ignore[arg-type]
        return 0
    query, key, *_ = (x.shape for x in each.operands if len(x.shape) == 4)
    return products * math.prod(query) * key[1] * (1 if "causal_attention" in each.text else 2)


def _moved_bytes(each: Instruction) -> int:
    read, written = ([x.bytes for x in arrays] for arrays in (each.operands, each.results))
    if "dynamic-update-slice" in each.kinds:  # in place
        return 2 * sum(size for size in read if size < max(written))
    if each.kinds & {"slice", "dynamic-slice", "gather"}:
        written = written[-1:] if each.kind.endswith("-start") else written  # which lists its operands first
        return sum(min(size, max(written)) for size in read) + sum(written)
    return sum(read) + sum(written)
