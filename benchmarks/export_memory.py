"""The peak memory of `jcomposer export` to safetensors, for 2 GB of weights that four devices saved. Linux only.

python benchmarks/export_memory.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = {"tiny": [8], "large": [4096] * 31}


def run(*args, **variables):
    """The command's seconds, and its peak memory in GB."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "jcomposer", *map(str, args)]
    process = subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def main():
    print("| Weights, GB | Verified | Peak memory, GB | Seconds |\n|---|---|---|---|")
    for hidden in MODELS.values():
        with tempfile.TemporaryDirectory() as folder:
            job = f"model.hidden={hidden}", "optimizer={sgd: {lr: 0.01}}", "max_duration=1ba", "val_dataset=null"
            run("train", "digits", *job, f"run_dir={folder}", JAX_NUM_CPU_DEVICES="4")
            for flag in ("--no-verify", "--verify"):
                seconds, peak = run("export", folder, out := Path(folder, "model.safetensors"), flag)
                verified = "no" if "no" in flag else "yes"
                print(f"| {out.stat().st_size / 1e9:.2f} | {verified} | {peak:.2f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
