"""Reads shuffled epochs of MDS shards, by turns with MosaicML's `streaming`, which also writes them.

    python benchmarks/shards.py PYTHON_WITH_STREAMING

Each time covers opening the set and one epoch of batches, and the files are in the page cache. The library runs under
PyTorch's `DataLoader` with no workers, with two, and indexed at random without its iterator. The fastest counts. Its
`predownload` is raised, which makes it several times as fast as its default does.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
from turns import ALLOCATOR, block, ratio, start

SETS = {  # the column, its type and its length; then the samples, and those of a batch
    "small": ("x", "float32", 16, 40_000, 256),
    "tokens": ("tokens", "int32", 2048, 16_000, 32),
    "large": ("x", "uint8", 224 * 224 * 3, 1_600, 32),
}
SHARDS = 16


def write(root, *names):
    from streaming import MDSWriter

    for name in names:
        column, dtype, length, count, _ = SETS[name]
        columns = {column: f"ndarray:{dtype}"} | ({} if name == "tokens" else {"y": "int"})
        limit = count * (length * np.dtype(dtype).itemsize + 24) // SHARDS
        for form, settings in ("plain", {}), ("zstd", {"compression": "zstd", "hashes": ["xxh64"]}):
            random = np.random.default_rng(0)
            with MDSWriter(out=f"{root}/{name}-{form}", columns=columns, size_limit=limit, **settings) as writer:
                for row in range(count):
                    values = random.integers(50257 if name == "tokens" else 64, size=length).astype(dtype)
                    writer.write({column: values, "y": row % 10})


def ours(name, folder, cache, workers):
    from jcomposer.data import LM, Streaming

    if name == "tokens":
        dataset = LM(folder, seq_len=None, cache_dir=cache, drop_last=False)
    else:
        dataset = Streaming(folder, cache, num_classes=10, drop_last=False)
    return sum(item.samples for item in dataset.loader(SETS[name][-1], 0, training=True).epoch())


def theirs(name, folder, cache, workers):
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader, Subset

    column, *_, size = SETS[name]
    places = {"remote": folder, "local": cache, "validate_hash": "xxh64"} if cache else {"local": folder}
    dataset = StreamingDataset(**places, shuffle=True, batch_size=size, predownload=10**6)
    if workers == "indexed":
        loader = DataLoader(Subset(dataset, range(len(dataset))), size, shuffle=True)
    else:
        loader = DataLoader(dataset, size, num_workers=int(workers))
    return sum(len(batch[column]) for batch in loader)


def serve(read, root, workers):
    for line in sys.stdin:
        name, form = line.split()
        scratch = Path(root, uuid.uuid4().hex)  # the library refuses a folder that another of its data sets has used
        if form == "plain":
            scratch.symlink_to(f"{name}-plain")
        folder, cache = (str(scratch), None) if form == "plain" else (f"{root}/{name}-zstd", str(scratch))
        began = time.perf_counter()
        assert read(name, folder, cache, workers) == SETS[name][3]
        print(time.perf_counter() - began, flush=True)
        shutil.rmtree(scratch, ignore_errors=True)


def compare(python, sets, rounds):
    with tempfile.TemporaryDirectory() as root:
        assert not start(python, "shards.py", "write", root, *sets).wait()
        sides = [start(sys.executable, "shards.py", "ours", root, "0", env=ALLOCATOR)]
        sides += [
            start(python, "shards.py", "theirs", root, workers, env=ALLOCATOR) for workers in ("0", "2", "indexed")
        ]
        for side in sides:
            block(side, f"{sets[0]} zstd")  # for the imports
        print("| Samples | Shards | Ours, a second | Theirs | Times as fast |\n|---|---|---|---|---|")
        for name in sets:
            for form in ("plain", "zstd"):
                own, *others = zip(
                    *([block(side, f"{name} {form}") for side in sides] for _ in range(rounds)), strict=True
                )
                best = min(others, key=statistics.median)
                rates = [f"{SETS[name][3] / statistics.median(each):,.0f}" for each in (own, best)]
                print("|", " | ".join([name, form, *rates, ratio(best, own, 1)]), "|", flush=True)
        for side in sides:
            side.communicate()


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write(*sys.argv[2:])
    elif sys.argv[1:2] in (["ours"], ["theirs"]):
        serve(globals()[sys.argv[1]], *sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("python", help="an interpreter that has mosaicml-streaming")
        parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
        parser.add_argument("--rounds", type=int, default=3)
        compare(**vars(parser.parse_args()))
