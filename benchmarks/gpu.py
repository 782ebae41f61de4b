"""One GPU: tokens and images a second beside plain PyTorch with `torch.compile`, and a check of auto microbatching.

    python benchmarks/gpu.py           # sized for an H100, in bf16
    python benchmarks/gpu.py --tiny    # at toy sizes on a CPU, in float32 and with a made-up memory limit

Inputs are synthetic. The two sides share the GPU and take turns. MFU counts 6 operations for each
weight and token, and 12 x layers x width x length for attention, as llm-foundry does.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
import time

from gpu_jobs import JOBS, TINY
from turns import HERE, block, ratio

MINUTES = 9.5  # for all of it
SECONDS_KEPT = 90  # for each job that is still to come, however long an earlier one takes


def start(script, name, tiny, deadline, **variables):
    command = [sys.executable, str(HERE / script), name, *["tiny"] * tiny]
    env = os.environ | variables | ({"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"} if tiny else {})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parent), env.get("PYTHONPATH")]))
    side = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
    timer = threading.Timer(deadline - time.monotonic(), side.kill)
    timer.daemon = True
    timer.start()
    return side


def speed(name, tiny, rounds, deadline):
    job = (TINY if tiny else JOBS)[name]
    ours = start("gpu_jcomposer_side.py", name, tiny, deadline, XLA_PYTHON_CLIENT_MEM_FRACTION="0.48")
    theirs = start("gpu_torch_side.py", name, tiny, deadline)
    times, facts, first = {ours: [], theirs: []}, {}, {}
    try:
        for side in times:  # one compiles at a time, since both time their kernels to choose them
            began = time.monotonic()
            block(side, "go")
            first[side], facts[side] = time.monotonic() - began, json.loads(side.stdout.readline())
            if side is ours:  # so that a fault on the other side does not lose everything
                print(f"{name} alone: {job.units / block(side, 'go'):,.0f} a second", file=sys.stderr, flush=True)
        assert facts[ours]["parameters"] == facts[theirs]["parameters"], "The sides' models differ."
        for index in range(rounds + 1):
            for side in list(times)[:: 1 if index % 2 else -1]:
                times[side].append(block(side, "go"))
    finally:
        for side in times:
            side.kill()
            side.wait()
    cells = [f"{name}, {facts[ours]['parameters'] / 1e6:,.0f}M, on {facts[ours]['device']}"]
    for side in times:
        rate = job.units / statistics.median(times[side][1:])
        flops, peak = job.flops_a_unit(facts[side]["parameters"]), facts[ours]["peak"]
        cells += [f"{rate:,.0f}", f"{rate * flops / peak:.1%}" if flops and peak else "", f"{first[side]:.0f}"]
    print("|", " | ".join([*cells, ratio(times[theirs][1:], times[ours][1:])]), "|", flush=True)


def microbatching(tiny, deadline):
    side = start("gpu_jcomposer_side.py", "microbatching", tiny, deadline)
    print(f"\n{side.communicate()[0]}", end="")
    if side.returncode:
        sys.exit("The check of microbatching failed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "microbatching"], help=", ".join([*JOBS, "microbatching"]))
    parser.add_argument("--tiny", action="store_true", help="to see that it runs; its figures mean nothing")
    args = parser.parse_args()
    end, failed = time.monotonic() + 60 * MINUTES, []
    print(
        "| Work | Tokens or images/s | MFU | First block, s | PyTorch's | MFU | First block, s | Speed over PyTorch |"
    )
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for done, name in enumerate(args.jobs, 1):
        deadline = end - SECONDS_KEPT * (len(args.jobs) - done)
        try:
            if name == "microbatching":
                microbatching(args.tiny, deadline)
            else:
                speed(name, args.tiny, 2 if args.tiny else 6, deadline)
        except (SystemExit, Exception) as error:  # the other jobs are still worth the machine's time
            failed.append(f"{name}: {'out of time' if time.monotonic() > deadline else error}")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
