"""Our speed over each peer's, on every job that a CPU can time. It makes its own data, and fetches two hub models.

    python benchmarks/speed.py --composer-python PATH/TO/VENV/bin/python [JOB ...]

Run it in the environment of `make test`, whose PyTorch and transformers are the peers other than Composer.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import checkpoints
import cifar10
import numpy as np
from turns import ALLOCATOR, block, ratio, start
from workloads import workload

IMAGES = {
    "resnet9_cifar10": ("100x32", "20x40"),
    "resnet18": ("12x224", "96x64"),
    "resnet50": ("6x224", "24x96"),
    "efficientnetb0": ("10x224", "40x96"),
    "unet": ("2x176", "10x64"),
    "own_cnn": ("200x28", "24x100"),
}
JOBS = (
    "resnet20",
    *(f"{model}:{size}" for model, sizes in IMAGES.items() for size in sizes),
    *("mlp", "gpt2_no_dropout", "bert", "lora", "generate_1", "generate_16"),
    *("resnet20:bf16", "gpt2_no_dropout:bf16", "first_step", "memory"),
)


def peer_of(job, composer_python):
    """Its name, and its command."""
    name = job.partition(":")[0]
    if name in ("resnet20", "mlp", "gpt2", "gpt2_no_dropout"):
        return "Composer", (composer_python, "composer_side.py", job, "--tuned")
    titles = {"bert": "transformers' Trainer", "lora": "transformers' Trainer", "generate": "transformers' `generate`"}
    return titles.get(workload(job).model, "PyTorch loop"), (sys.executable, "torch_side.py", job)


def in_turns(sides, rounds):
    """Seconds for each of `sides`, a process and a mode by name."""
    for side in [*sides.values()] * 2:  # compiling, then warming up
        block(*side)
    times = {name: [] for name in sides}
    for index in range(rounds):
        for name in list(sides)[:: 1 if index % 2 else -1]:
            times[name].append(block(*sides[name]))
    return times


def steps(job, args):
    """Rows of (work, peer, our seconds, the peer's)."""
    title, command = peer_of(job, args.composer_python)
    ours, peers = start(sys.executable, "jcomposer_side.py", job), {title: start(*command, env=ALLOCATOR)}
    if args.compile and not title.startswith("transformers"):
        with contextlib.suppress(ChildProcessError):  # it cannot compile every model
            block(compiled := start(*command, "--compile", env=ALLOCATOR), "train")
            peers[f"{title}, `torch.compile`"] = compiled
    try:
        for mode in ["train", "eval"] if title == "PyTorch loop" else ["train"]:
            sides = {name: (process, mode) for name, process in {"ours": ours, **peers}.items()}
            if args.bare and mode == "train":
                sides["Our step in a bare loop"] = (ours, "bare")
            times = in_turns(sides, args.rounds)
            for name in list(sides)[1:]:
                yield job + ", evaluation" * (mode == "eval"), name, times["ours"], times[name]
    finally:
        for process in (ours, *peers.values()):
            process.stdin.close()
            process.wait()


def first_step(job, args):
    """Of the recipe `cifar10_resnet20`, on noise in CIFAR-10's files."""
    with tempfile.TemporaryDirectory() as datadir:
        (folder := Path(datadir, "cifar-10-batches-bin")).mkdir()
        for index, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
            np.random.default_rng(index).integers(10, size=(10_000, 3073), dtype=np.uint8).tofile(
                folder / f"{name}.bin"
            )
        options = argparse.Namespace(datadir=datadir, composer_python=args.composer_python, first_step=True)
        sides = ["cifar10_resnet20", "composer_plain"]
        rounds = [{side: cifar10.run(side, 0, options)[0] for side in sides} for _ in range(args.rounds + 1)][1:]
    yield "Command to first step", "Composer", *([each[side] for each in rounds] for side in sides)


def memory(job, args):
    pythons = {"jcomposer": sys.executable, "composer": args.composer_python}
    rounds = [[checkpoints.measure(python, name)["peak"] for name, python in pythons.items()] for _ in range(2)]
    yield "Peak memory with a state of 1 GB", "Composer", *zip(*rounds, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--composer-python", help="the Python of an environment that has mosaicml[nlp]")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which needs a C++ compiler")
    parser.add_argument("--bare", action="store_true", help="also time our compiled step without the trainer")
    args = parser.parse_args()
    measures = {job: {"first_step": first_step, "memory": memory}.get(job, steps) for job in args.jobs}
    if not args.composer_python and any(f is not steps or not peer_of(job, None)[1][0] for job, f in measures.items()):
        parser.error("These jobs need --composer-python.")
    print("| Work | Against | Ours, ms or MB | Theirs | Theirs over ours |\n|---|---|---|---|---|")
    for job, measure in measures.items():
        for work, peer, *times in measure(job, args):
            medians = (f"{ms:,.0f}" if (ms := 1000 * statistics.median(each)) > 99 else f"{ms:.3g}" for each in times)
            print("|", " | ".join([work, peer, *medians, ratio(*times[::-1])]), "|", flush=True)


if __name__ == "__main__":
    main()
