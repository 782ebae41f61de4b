"""The handler that XLA calls through its foreign function interface. It shares a kernel's tasks among XLA's threads.

No Python runs in it, so a program with such calls can be cached, and a call costs about a microsecond.
"""

import functools
import mmap
import re
from pathlib import Path
from typing import Any

import jax
from llvmlite import ir

from .language import (
    INDEX,
    INT32,
    POINTER,
    Trace,
    Value,
    Variable,
    alike,
    builder,
    external,
    loop,
    repeat,
    select,
    when,
)
from .memory import CACHE_LINE

__all__ = ["add_handler", "api_version", "define"]

# The start of each struct of `c_api.h` that the handler reads, as a pattern over its fields' names.
_STRUCTS = {
    "CallFrame": "struct_size extension_start api ctx stage args rets ",
    "Args": "struct_size extension_start size types args $",
    "Rets": "struct_size extension_start size types rets $",
    "Buffer": "struct_size extension_start dtype data ",
    "Api": r"\w+ extension_start api_version internal_api \w+ \w+ \w+_Destroy (\w+ ){8}\w+_Schedule \w+_NumThreads ",
    "Api_Version": "struct_size extension_start major_version minor_version $",
    "Metadata": "struct_size api_version traits ",
    "Metadata_Extension": "extension_base metadata ",
    "Error_Destroy_Args": "struct_size extension_start error $",
    "ThreadPool_Schedule_Args": "struct_size extension_start ctx task data $",
    "ThreadPool_NumThreads_Args": "struct_size extension_start ctx num_threads $",
}
# So these are the offsets of what it uses, in words of 8 bytes.
_EXTENSION, _API, _CONTEXT, _ARGS, _RETS = 1, 2, 3, 9, 14  # in a call frame
_DESTROY_ERROR, _SCHEDULE, _COUNT_THREADS = 8, 17, 18
_DATA, _METADATA, _VERSION, _TRAITS = 3, 3, 3, 4

# A job is what the threads of one call share. Its last user frees it, since a helper may start after the call is over.
_NEXT_TASK, _TASKS_DONE, _USERS, _BUFFERS = 0, 1, 2, 8
_HUGE_PAGE = 2**21
_VOID = ir.VoidType()


@functools.cache
def api_version() -> tuple[int, int] | None:
    """That of the installed header, or None if it lays out its structs in another way."""
    path = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    header = re.sub("//.*", "", path.read_text() if path.exists() else "")
    for name, expected in _STRUCTS.items():
        body = re.search(rf"struct XLA_FFI_{name} {{(.*?)}}", header, re.DOTALL)
        if not body or not re.match(expected, "".join(f"{field} " for field in re.findall(r"(\w+)\)?;", body[1]))):
            return None
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    return major, minor


def define(module: ir.Module, name: str, result: ir.Type, *parameters: ir.Type) -> ir.IRBuilder:
    """A new function, with an entry block of its own for the variables."""
    function = ir.Function(module, ir.FunctionType(result, parameters), name)
    function.attributes.add("nounwind")
    entry, start = ir.IRBuilder(function.append_basic_block()), function.append_basic_block()
    entry.branch(start)
    return ir.IRBuilder(start)


def add_handler(name: str, kernel: Trace, sizes: list[int], inputs: int) -> None:
    """For a kernel that takes a task's index, scratch memory, outputs of these `sizes` in bytes, and its inputs."""
    module, outputs = kernel.builder.module, len(sizes)
    work = _add_work(kernel, outputs + inputs)
    with Trace(define(module, "help", _VOID, INDEX)).active():
        helper = builder().function
        helper.linkage, job = "internal", Value(helper.args[0])
        builder().call(work, [job.llvm])
        _release(job)
        builder().ret_void()

    with Trace(define(module, name, INDEX, INDEX)).active():
        frame = Value(builder().function.args[0])
        for _ in when(_word(frame, _EXTENSION) != 0):  # XLA asks for the handler's version, and runs nothing
            metadata, (major, minor) = _word(_word(frame, _EXTENSION), _METADATA), api_version() or (0, 0)
            _set_word(metadata, _VERSION, major | minor << 32)
            _set_word(metadata, _TRAITS, 0)
            builder().ret(INDEX(0))

        job = _allocate(8 * (_BUFFERS + outputs + inputs))
        buffers = [_word(_word(frame, part), i) for part, n in ((_RETS, outputs), (_ARGS, inputs)) for i in range(n)]
        for buffer, size in zip(buffers, sizes, strict=False):
            _ask_for_huge_pages(_word(buffer, _DATA), size)
        helpers = _count_helpers(frame, kernel.tasks)
        words = {_NEXT_TASK: 0, _TASKS_DONE: 0, _USERS: helpers + 1}
        for index, word in (words | dict(enumerate([_word(each, _DATA) for each in buffers], _BUFFERS))).items():
            _set_word(job, index, word)
        for _ in loop(helpers):
            _call_api(frame, _SCHEDULE, _word(frame, _CONTEXT), Value(builder().ptrtoint(helper, INDEX)), job)
        builder().call(work, [job.llvm])
        # Only for tasks that are running, so it cannot hang, however busy the pool is.
        for _ in repeat(lambda: _add_to(job, _TASKS_DONE, 0) < kernel.tasks):
            external("sched_yield", INT32)
        _release(job)
        builder().ret(INDEX(0))


def _add_work(kernel: Trace, buffers: int) -> ir.Function:
    """A function that takes a job's tasks until none is left."""
    with Trace(define(kernel.builder.module, "work", _VOID, INDEX)).active():
        work = builder().function
        work.linkage, job = "internal", Value(work.args[0])
        work.attributes.add("noinline")
        task, done = Variable(_add_to(job, _NEXT_TASK, 1)), Variable(Value(INDEX(0)))
        for _ in when(task.value < kernel.tasks):
            memory = _allocate(kernel.scratch_peak + CACHE_LINE)
            addresses = [(memory | CACHE_LINE - 1) + 1, *(_word(job, _BUFFERS + i) for i in range(buffers))]
            pointers = list(map(_pointer, addresses))
            for _ in repeat(lambda: task.value < kernel.tasks):
                builder().call(kernel.builder.function, [task.value.llvm, *pointers])
                task.value, done.value = _add_to(job, _NEXT_TASK, 1), done.value + 1
            external("free", _VOID, _pointer(memory))
            _add_to(job, _TASKS_DONE, done.value)
        builder().ret_void()
    return work


def _ask_for_huge_pages(address: Value, size: int) -> None:
    """As NumPy does. An untuned allocator maps a step's memory anew each time, and small pages fault in slowly."""
    if size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE"):
        start, end = address & -_HUGE_PAGE, address + size + _HUGE_PAGE - 1 & -_HUGE_PAGE
        external("madvise", INT32, _pointer(start), (end - start).llvm, INT32(mmap.MADV_HUGEPAGE))


def _count_helpers(frame: Value, tasks: int) -> Any:
    if tasks == 1:
        return 0
    threads = _struct(1)
    error = _call_api(frame, _COUNT_THREADS, _word(frame, _CONTEXT), threads)
    for _ in when(error != 0):  # there is no pool
        _call_api(frame, _DESTROY_ERROR, error)
    count = _word(threads, 0)
    return select(count > tasks, tasks, select(count < 1, 1, count)) - 1


def _call_api(frame: Value, function: int, *fields: Value) -> Value:
    kind = ir.FunctionType(INDEX, [INDEX]).as_pointer()
    callee = builder().inttoptr(_word(_word(frame, _API), function).llvm, kind)
    return Value(builder().call(callee, [_struct(8 * (2 + len(fields)), 0, *fields).llvm]))


def _struct(*words: Any) -> Value:
    with builder().goto_entry_block():
        slot = builder().alloca(INDEX, len(words))
    address = Value(builder().ptrtoint(slot, INDEX))
    for index, word in enumerate(words):
        _set_word(address, index, word)
    return address


def _allocate(size: int) -> Value:
    address = Value(builder().ptrtoint(external("malloc", POINTER, INDEX(size)).llvm, INDEX))
    for _ in when(address == 0):
        external("abort", _VOID)
    return address


def _release(job: Value) -> None:
    for _ in when(_add_to(job, _USERS, -1) == 1):
        external("free", _VOID, _pointer(job))


def _pointer(address: Value) -> ir.Value:
    return builder().inttoptr(address.llvm, POINTER)


def _word(address: Value, index: int) -> Value:
    return Value(builder().load(_pointer(address + 8 * index), typ=INDEX))


def _set_word(address: Value, index: int, word: Any) -> None:
    builder().store(*alike(word), _pointer(address + 8 * index))


def _add_to(address: Value, index: int, amount: Any) -> Value:
    """Atomically. Returns what the word held before."""
    return Value(builder().atomic_rmw("add", _pointer(address + 8 * index), *alike(amount), "acq_rel"))
