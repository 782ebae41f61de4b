"""One GPU, in ten minutes: the tests marked `gpu`, the speed of jobs and kernels, and a check of auto microbatching.

    python benchmarks/gpu.py [PART...]    # sized for an H100 and 16 cores
    python benchmarks/gpu.py --tiny       # at toy sizes on a CPU, with a made-up memory limit

Compiles take most of the time, so the parts of a group compile side by side, and hold little memory meanwhile. Then
each is timed while the others wait. XLA chooses kernels by timing them, so name one job alone for its best figure.

Inputs are synthetic. MFU is of the peak in bf16, also under fp8. As in llm-foundry, it counts 6 operations for each
token and each weight that it meets (4 under LoRA), and 12 x layers x width x length for attention.
"""

import argparse
import contextlib
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

from gpu_jobs import BESIDE_PYTORCH, JOBS, TINY
from turns import HERE, block, ratio, start

# Each group, with the second by which it must have compiled. A group is as much as the GPU's memory allows.
GROUPS = {
    ("tests", "gpt2", "llama", "scanned"): 270,
    ("resnet50", "packed", "fp8", "muon", "mixtral", "lora", "kernels"): 500,
    ("microbatching",): 570,
}
SECONDS, SECONDS_A_TURN = 580, 90
SHARE = {"XLA_CLIENT_MEM_FRACTION": "0.48", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
BEGAN = time.monotonic()

failed = []


def now():
    return time.monotonic() - BEGAN


def say(text):
    print(f"[{now():3.0f} s] {text}", flush=True)


@contextlib.contextmanager
def going_on_after(name):
    """The other parts are still worth the machine's time."""
    try:
        yield
    except Exception as error:
        failed.append(name)
        say(f"{name} failed: {error}")


@contextlib.contextmanager
def ending_by(second, *processes, how=signal.SIGKILL):
    def end():
        say("Out of time.")
        for process in processes:
            process.send_signal(how)

    timer = threading.Timer(min(second, SECONDS) - now(), end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        stop(*processes)


def stop(*processes):
    for process in processes:
        process.kill()
        process.wait()


def launch(name, args):
    """A job's or the kernels' processes, by what they are called. Each prints a line of facts once it has compiled."""
    tiny = ["tiny"] * args.tiny
    if name == "kernels":
        return {name: start(sys.executable, "gpu_kernels.py", *tiny, env=SHARE)}
    sides = {name: start(sys.executable, "gpu_jcomposer_side.py", name, args.out, *tiny, env=SHARE)}
    if name in BESIDE_PYTORCH:
        sides[f"{name} in PyTorch"] = start(sys.executable, "gpu_torch_side.py", name, *tiny)
    return sides


def facts_of(side, deadline):
    is_in_time = select.select([side.stdout], [], [], max(deadline - now(), 0))[0]
    if is_in_time and (line := side.stdout.readline()):
        return json.loads(line)
    stop(side)
    raise ChildProcessError("Its process ended." if is_in_time else "It did not compile in time.")


def run_tests(tiny, deadline):
    options = ["-m", "gpu", "-n", "0" if tiny else "8", "-q", "--tb=short", "--show-capture=no", "-rs"]
    tests = subprocess.Popen([sys.executable, "-m", "pytest", "tests/gpu", *options], cwd=HERE.parent)
    with ending_by(deadline + 15, tests), ending_by(deadline, tests, how=signal.SIGINT):  # so that it still reports
        if tests.wait():
            raise ChildProcessError("See pytest's report above.")


def speed(name, job, sides, facts, rounds):
    ours, own = sides[name], facts[name]

    def rate(times):
        units = job.units / statistics.median(times)
        mfu = f", {units * job.flops_a_unit / own['peak_flops']:.1%} MFU" if job.flops_a_unit else ""
        return f"{units:,.0f} {job.unit} a second{mfu}"

    _, *times = (block(ours, "go") for _ in range(4))
    say(f"{name}: {rate(times)}. A step takes {1000 * statistics.median(times):.0f} ms.")
    if (peer := f"{name} in PyTorch") in facts:
        with going_on_after(peer):
            assert own["parameters"] == facts[peer]["parameters"], "The sides' models differ."
            turns = {sides[peer]: [], ours: []}
            block(sides[peer], "go")
            for index in range(rounds):
                for side in list(turns)[:: 1 if index % 2 else -1]:
                    turns[side].append(block(side, "go"))
            say(f"{peer}: {rate(turns[sides[peer]])}. jcomposer is {ratio(*turns.values())} times as fast.")
    relay(ours, "profile")


def relay(side, mode):
    """Lets a process run to its end, and prints what it says."""
    print(mode, file=side.stdin, flush=True)
    for line in side.stdout:
        say(line.rstrip())
    if side.wait():
        raise ChildProcessError("Its process ended early.")


def run_group(names, deadline, args):
    parts = {name: launch(name, args) for name in names if name in (*JOBS, "kernels")}
    if "tests" in names:
        with going_on_after("tests"):
            run_tests(args.tiny, deadline)
    facts = {}
    for sides in parts.values():
        for name, side in sides.items():
            with going_on_after(name):
                facts[name] = facts_of(side, deadline)
                say(f"{name} compiled {facts[name]['summary']}")
    for name, sides in parts.items():
        with going_on_after(name), ending_by(now() + SECONDS_A_TURN, *sides.values()):
            if name in facts and name in JOBS:
                speed(name, (TINY if args.tiny else JOBS)[name], sides, facts, 2 if args.tiny else 6)
            elif name in facts:
                relay(sides[name], "go")
    if "microbatching" in names:
        side = start(sys.executable, "gpu_jcomposer_side.py", "microbatching", args.out, *["tiny"] * args.tiny)
        with going_on_after("microbatching"), ending_by(deadline, side):
            relay(side, "go")


def main():
    parts = [name for group in GROUPS for name in group]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--out", default="runs/profiles", help="the folder for a profile of each job's step")
    parser.add_argument("--tiny", action="store_true", help="to see that it runs; its figures mean nothing")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"There is no part called {min(unknown)}. Choose from {', '.join(parts)}.")
    if not (args.tiny or Path("/dev/nvidiactl").exists()):
        parser.error("There is no NVIDIA GPU here. Pass --tiny to try the benchmark on a CPU.")
    Path(args.out).mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"} if args.tiny else {"JAX_PLATFORMS": "cuda,cpu"}
    chosen = {names: by for group, by in GROUPS.items() if (names := tuple(x for x in group if x in args.parts))}
    for index, (names, deadline) in enumerate(chosen.items(), 1):
        is_last = index == len(chosen)
        run_group(names, max(deadline, SECONDS - 60) if is_last else deadline, args)
    sys.exit(f"These failed: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
