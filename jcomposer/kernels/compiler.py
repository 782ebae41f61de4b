"""From a kernel's Python to machine code that XLA can call. Each set of shapes gets code of its own."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from . import ffi, processor
from .language import INDEX, POINTER, Trace
from .memory import Ref

__all__ = ["compiling_kernels", "is_supported", "launch"]

_CHECK_BOUNDS = "JCOMPOSER_CHECK_BOUNDS"
_SWITCH_SECONDS = 1e-4

_llvm_thread = ThreadPoolExecutor(1, "llvm")  # it compiles one kernel while Python traces the next
_lock, _lowering = threading.Lock(), threading.RLock()
_registrations: dict[str, Future[None]] = {}


def is_supported() -> bool:
    return os.name == "posix" and processor.host().has_fma and ffi.api_version() is not None


def launch(kernel: Callable[..., None], outputs: Any, *inputs: jax.Array, in_place: Any = None, **settings: Any) -> Any:
    """Runs `kernel(*outputs, *inputs, **settings)` on `Ref`s. Call it while `compiling_kernels`.

    `outputs` is a shape with its type, or a list of them. The `repr` of a setting must say all about it. `in_place`
    gives the index of an output for each input whose memory it takes over.
    """
    arrays = [(each.dtype.name, each.shape) for each in (*jax.tree.leaves(outputs), *inputs)]
    checks_bounds, host = os.environ.get(_CHECK_BOUNDS) == "1", processor.host()
    facts = (_source_digest(), ffi.api_version(), host.name, sorted(host.features), checks_bounds)
    key = repr((facts, kernel.__module__, kernel.__qualname__, arrays, len(inputs), in_place, settings))
    name = f"jcomposer_{kernel.__name__.strip('_')}_{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def start() -> Future[None]:
        if code := _cached(path := _cache_path(name)):
            return _llvm_thread.submit(_register, name, code)
        shared = {len(arrays) - len(inputs) + index: output for index, output in (in_place or {}).items()}
        body = _traced(functools.partial(kernel, **settings), arrays, shared, checks_bounds)
        ffi.add_handler(name, body, [y.size * y.dtype.itemsize for y in jax.tree.leaves(outputs)], len(inputs))
        source = str(body.builder.module)
        return _llvm_thread.submit(lambda: _register(name, _stored(path, _compiled(source))))

    with _lock:
        _registrations[name] = _registrations.get(name) or start()
    return jax.ffi.ffi_call(name, outputs, input_output_aliases=in_place)(*inputs)


@contextlib.contextmanager
def compiling_kernels() -> Iterator[None]:
    """All that have been launched are ready at its end."""
    with _lowering:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)  # LLVM's thread waits for the GIL after each of its many calls
        try:
            yield
            for registration in list(_registrations.values()):
                registration.result()
        finally:
            sys.setswitchinterval(usual)


def _traced(kernel: Callable[..., None], arrays: Sequence[Any], shared: dict[int, int], checks_bounds: bool) -> Trace:
    builder = ffi.define(ir.Module(), "task", ir.VoidType(), INDEX, POINTER, *[POINTER] * len(arrays))
    builder.function.linkage = "internal"
    builder.function.attributes.add("noinline")
    for pointer in builder.function.args[1:]:
        pointer.add_attribute("noalias")
    pointers = builder.function.args[2:]
    with Trace(builder, checks_bounds).active() as trace:
        kernel(*(Ref.dense(pointers[shared.get(index, index)], *array) for index, array in enumerate(arrays)))
    builder.ret_void()
    return trace


def _compiled(source: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are vectorised and unrolled as they are written, so a few passes do what `-O2` would.
    passes = llvm.create_new_module_pass_manager()
    for name in ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "simplify_cfg"):
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = processor.host()
    features = ",".join(f"{'+-'[name not in host.features]}{name}" for name in llvm.get_host_cpu_features())
    return llvm.Target.from_default_triple().create_target_machine(host.name, features, opt=2, jit=True)


def _register(name: str, code: bytes) -> None:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(engine.get_function_address(name)), platform="cpu")
    engine.detach()  # its code must outlast Python's teardown, in which XLA's threads may still run


def _cache_path(name: str) -> Path | None:
    """Beside JAX's compile cache, if that is on a disk."""
    folder = jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]
    return Path(folder, "jcomposer-kernels", name) if folder and "://" not in folder else None


def _cached(path: Path | None) -> bytes | None:
    """zlib's checksum finds a damaged file."""
    with contextlib.suppress(OSError, zlib.error):
        return zlib.decompress(path.read_bytes()) if path else None
    return None


def _stored(path: Path | None, code: bytes) -> bytes:
    if path:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(zlib.compress(code))
            Path(file.name).replace(path)
    return code


@functools.cache
def _source_digest() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py*"))]
    return hashlib.sha256(b"\0".join([llvmlite.__version__.encode(), *sources])).hexdigest()
