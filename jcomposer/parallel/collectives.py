"""The communication in a compiled program, read from its text."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

__all__ = ["Collective", "collectives"]

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) .*\{$")
_COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\(")
_CALLED = re.compile(
    r"(?:body|calls|to_apply|true_computation|false_computation|branch_computations)=(\{.*?\}|%[\w.-]+)"
)
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    shapes: tuple[tuple[int, ...], ...]  # of its results on one device
    bytes: int
    times: int  # a step, by the loops around it; every branch of a conditional counts


def collectives(compiled: jax.stages.Compiled) -> list[Collective]:
    computations, name = collections.defaultdict[str, list[str]](list), ""
    for line in (compiled.as_text() or "").splitlines():
        if header := _COMPUTATION.match(line):
            name = "ENTRY" if header[1] else header[2]
        else:
            computations[name].append(line)

    def walk(name: str, times: int) -> Iterator[Collective]:
        for line in computations[name]:
            if found := _COLLECTIVE.search(line):
                arrays = [
                    (int(bits or 8), tuple(map(int, re.findall(r"\d+", dims))))
                    for bits, dims in _ARRAY.findall(found[1])
                ]
                size = sum(bits * math.prod(shape) // 8 for bits, shape in arrays)
                yield Collective(found[2], tuple(shape for _, shape in arrays), size, times)
            trips = int(loop[1]) if (loop := _TRIPS.search(line)) else 1
            for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line))):
                yield from walk(called, times * trips)

    return list(walk("ENTRY", 1))
