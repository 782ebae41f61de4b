"""The operations of a compiled step, and where in the source each came from, read from its text."""

import re
from pathlib import PurePath
from typing import NamedTuple

from ..parallel.hlo import Instruction, computations

__all__ = ["Frame", "Operation", "Origin", "operations"]

_TABLE_ROW = re.compile(r'(\d+) (?:"(.*)"|\{(.*)\})')
_NOT_THE_MODEL = re.compile(r"[/\\](jax|flax|optax)[/\\]|[/\\]jcomposer[/\\](kernels|core[/\\]model[/\\]fast_paths)")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Origin(NamedTuple):
    path: str  # of scopes and transformations, down to the primitive
    frames: tuple[Frame, ...]  # from the inside out

    @property
    def source(self) -> str:
        """The line that called into a library."""
        frame = next((frame for frame in self.frames if not _NOT_THE_MODEL.search(frame.file)), None)
        frame = frame or next(iter(self.frames), None)
        return f"{PurePath(frame.file).name}:{frame.line} {frame.function}" if frame else ""


class Operation(NamedTuple):
    kind: str
    shape: str  # of its results on one device
    bytes: int
    origins: tuple[Origin, ...]  # its own, then those of what is fused into it

    @property
    def origin(self) -> Origin:
        return next((origin for origin in self.origins if origin.path), Origin("", ()))

    @property
    def title(self) -> str:
        """JAX's name for it, where XLA's says little."""
        path = self.origin.path
        name = path.rpartition("/")[2].rstrip(")") if path and self.kind in ("fusion", "custom-call") else self.kind
        return f"{name} (backward)" if "transpose(" in path else name


def operations(text: str) -> dict[str, Operation]:
    """By name. What lies inside a fusion is not listed, since it takes neither time nor memory of its own."""
    stacks, bodies = _stacks(text), computations(text)

    def fused_into(each: Instruction) -> list[str]:
        return each.called if each.kind == "fusion" else []

    def origins(each: Instruction) -> list[Origin]:
        path, frame = re.search(r'op_name="([^"]*)"', each.text), re.search(r"stack_frame_id=(\d+)", each.text)
        own = [Origin(path[1], stacks.get(int(frame[1]), ()) if frame else ())] if path else []
        return own + [x for called in fused_into(each) for inner in bodies[called][::-1] for x in origins(inner)]

    def operation(each: Instruction) -> Operation:
        shape = " ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in each.results)
        return Operation(each.kind, shape, sum(x.bytes for x in each.results), tuple(dict.fromkeys(origins(each))))

    fused = {called for body in bodies.values() for each in body for called in fused_into(each)}
    return {each.name: operation(each) for name, body in list(bodies.items()) if name not in fused for each in body}


def _stacks(text: str) -> dict[int, tuple[Frame, ...]]:
    def table(title: str) -> dict[int, tuple[str, list[int]]]:
        rows = _TABLE_ROW.findall(text.partition(f"\n{title}\n")[2].partition("\n\n")[0])
        return {int(index): (name, list(map(int, re.findall(r"=(\d+)", fields)))) for index, name, fields in rows}

    files, functions, places, links = map(table, ("FileNames", "FunctionNames", "FileLocations", "StackFrames"))
    shift = links[1][1][1] if links else 0  # the first has no parent, but XLA prints each parent one too high
    stacks: dict[int, tuple[Frame, ...]] = {}
    for index, (_, (place, parent)) in links.items():
        file, function, line, *_ = places[place][1]
        stacks[index] = (Frame(files[file][0], line, functions[function][0]), *stacks.get(parent - shift, ()))
    return stacks
