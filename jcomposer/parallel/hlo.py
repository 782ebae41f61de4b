"""The instructions of a compiled program, read from its text."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

__all__ = ["Array", "Instruction", "computations", "executed"]

_HEADER = re.compile(r"(ENTRY )?%([\w.-]+) .*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)")
_ARRAY = re.compile(r"\b([a-z]+(\d*)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|calls|to_apply|(?:true|false)_computation|branch_computations)=(\{.*?\}|%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]  # on one device
    bytes: int


class Instruction(NamedTuple):
    name: str
    kind: str
    results: list[Array]
    operands: list[Array]
    text: str
    times: int = 1  # a step, by the loops around it
    is_fused: bool = False  # into another's kernel
    kinds: frozenset[str] = frozenset()  # its own, and those that are fused into it

    @property
    def called(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(self.text)))

    @property
    def trips(self) -> int | None:
        """Of a loop whose length does not depend on the data."""
        return int(found[1]) if self.kind == "while" and (found := _TRIPS.search(self.text)) else None


def computations(text: str) -> dict[str, list[Instruction]]:
    """By name. The program itself is `ENTRY`."""
    found, name = collections.defaultdict[str, list[Instruction]](list), ""
    results: dict[str, list[Array]] = {}
    for line in text.splitlines():
        if header := _HEADER.fullmatch(line):
            name, results = "ENTRY" if header[1] else header[2], {}
        elif parts := _INSTRUCTION.match(line):
            results[parts[1]] = own = _arrays(parts[2])
            operands = [x for operand in re.findall(r"%([\w.-]+)", parts[4]) for x in results.get(operand, [])]
            found[name].append(Instruction(parts[1], parts[3], own, operands, line))
    return found


def executed(text: str) -> list[Instruction]:
    """All that a step may run. Every branch of a conditional counts, and a loop of unknown length counts once."""
    bodies = computations(text)

    def walk(name: str, times: int, is_fused: bool) -> Iterator[Instruction]:
        for each in bodies[name]:
            inner = (x.kind for called in each.called for x in bodies[called] if each.kind.startswith("fusion"))
            yield each._replace(times=times, is_fused=is_fused, kinds=frozenset([each.kind, *inner]))
            runs_kernels = each.kind in ("while", "conditional", "call", "async-start")
            for called in each.called if not each.kind.endswith("-done") else ():
                yield from walk(called, times * (each.trips or 1), is_fused or not runs_kernels)

    return list(walk("ENTRY", 1, False))


def _arrays(text: str) -> list[Array]:
    found = [(dtype, int(bits or 8), re.findall(r"\d+", sizes)) for dtype, bits, sizes in _ARRAY.findall(text)]
    return [
        Array(dtype, tuple(map(int, sizes)), bits * math.prod(map(int, sizes)) // 8) for dtype, bits, sizes in found
    ]
