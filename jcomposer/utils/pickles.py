"""Reads any pickle without importing or calling what it names.

`parse` only records each call that the pickle asks for, as an `Opaque`. `resolve` then replaces those that it knows.
"""

import datetime
import pickle
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

import numpy as np

__all__ = ["Opaque", "Rule", "parse", "resolve"]


@dataclass(eq=False)
class Opaque:
    """Stands for a class, a function or an object of theirs, such as `argparse.Namespace`.

    Attributes:
        args: What it would have been called with, or None for the class or function itself.
        state: Usually the object's attributes, as a dict.
        entries: Its items, if it is a kind of dict.
        elements: Its items, if it is a kind of list.
    """

    name: str
    args: tuple[Any, ...] | None = field(default=None, repr=False)
    state: Any = field(default=None, repr=False)
    entries: dict[Any, Any] = field(default_factory=dict, repr=False)
    elements: list[Any] = field(default_factory=list, repr=False)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)


Rule = Callable[..., Any]  # Gets the call, whose parts are resolved, and then its arguments.


def parse(stream: IO[bytes], persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in `stream`. `persistent` gives the objects that it keeps elsewhere."""
    parser = _Parser(stream, encoding="latin-1")
    if persistent:
        parser.persistent_load = persistent  # type: ignore[method-assign, assignment]
    return parser.load()


def resolve(parsed: Any, rules: Mapping[str, Rule] | None = None) -> Any:
    """Plain values for the calls that `rules` or this module know. What was shared stays shared."""
    known = {**_RULES, **(rules or {})}
    done: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if id(value) in done:
            return done[id(value)]
        # Whatever can hold itself is noted before it is filled.
        if isinstance(value, dict):
            done[id(value)] = {}
            done[id(value)].update({visit(key): visit(item) for key, item in value.items()})
        elif isinstance(value, list):
            done[id(value)] = []
            done[id(value)].extend(map(visit, value))
        elif isinstance(value, tuple | set | frozenset):
            done[id(value)] = type(value)(map(visit, value))
        elif isinstance(value, Opaque) and value.args is not None:
            call = done[id(value)] = Opaque(value.name)
            call.args, call.state = visit(value.args), visit(value.state)
            call.entries, call.elements = visit(value.entries), visit(value.elements)
            if rule := known.get(call.name):
                done[id(value)] = rule(call, *call.args)
        return done.get(id(value), value)

    return visit(parsed)


class _Parser(pickle._Unpickler):
    """The unpickler that is written in Python, since the one in C lets no instruction be replaced."""

    stack: list[Any]
    read: Callable[[int], bytes]

    def find_class(self, module: str, name: str) -> Opaque:
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        return Opaque(f"{module}.{name}".replace("numpy._core.", "numpy.core."))

    def get_extension(self, code: int) -> None:
        self.stack.append(Opaque(f"extension {code}"))

    def _instantiate(self, callee: Any, args: Iterable[Any]) -> None:
        call = Opaque(callee.name, tuple(args))
        if call.name == "copyreg._reconstructor" and call.args:  # how protocols 0 and 1 make an object
            call = Opaque(call.args[0].name, ())
        self.stack.append(call)

    def _call(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Opaque):
            raise pickle.UnpicklingError("state for a plain value")
        self.stack[-1].state = state

    def _bytearray(self) -> None:  # The original fills as much memory as the file claims to need.
        self.stack.append(bytearray(self.read(*struct.unpack("<Q", self.read(8)))))

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
    }


def _dtype(call: Opaque, code: str, *flags: object) -> Any:
    is_numeric = code[:1] in ("b", "i", "u", "f", "c") and code[1:].isdecimal()
    return np.dtype(code).newbyteorder(call.state[1]) if is_numeric else call


def _array(call: Opaque, data: Any, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    if not isinstance(dtype, np.dtype):
        return call
    values = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype)
    return (values.reshape(shape, order=order) if axes is None else values.reshape(shape).transpose(axes)).copy()


def _reconstruct(call: Opaque, kind: Opaque, *placeholders: object) -> Any:
    if kind.name != "numpy.ndarray":
        return call
    shape, dtype, is_fortran, data = call.state[-4:]
    return _array(call, data, dtype, shape, "F" if is_fortran else "C")


def _scalar(call: Opaque, dtype: Any, data: Any) -> Any:
    return _array(call, data, dtype, ())[()] if isinstance(dtype, np.dtype) else call


_RULES: dict[str, Rule] = {
    "collections.OrderedDict": lambda call, pairs=(): dict(pairs) | call.entries,
    "collections.defaultdict": lambda call, factory=None: call.entries,
    "collections.Counter": lambda call, entries=(): dict(entries),
    "builtins.set": lambda call, values=(): set(values),
    "builtins.frozenset": lambda call, values=(): frozenset(values),
    "builtins.complex": lambda call, *parts: complex(*parts),
    "builtins.bytes": lambda call, *args: call if args else b"",
    "_codecs.encode": lambda call, text, codec: text.encode("latin-1"),  # how protocols 0 to 2 write bytes
    "datetime.timedelta": lambda call, *parts: datetime.timedelta(*parts),
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array,
    "torch.Size": lambda call, sizes=(): tuple(sizes),
}
