"""Images a second on one core: jcomposer's `imagenet` against torchvision's ImageFolder and transforms.

    python benchmarks/image_pipeline.py DATADIR --torchvision-python PATH/TO/VENV/bin/python

Both sides read, decode, crop and stack uint8 batches, and leave normalising to the device. Each is a process that
is held to the same core and counts its CPU time. They take turns, and a ratio is formed within each round.
"""

import argparse
import itertools
import os
import statistics
import sys
import time

from turns import block, ratio, start

BATCH_SIZE = 40
BATCHES_A_BLOCK = 4
MODES = ("train", "val")


def jcomposer_batches(datadir, mode):
    from jcomposer.data import ImageNet

    return ImageNet(datadir).loader(BATCH_SIZE, seed=0, training=mode == "train").epochs()


def torchvision_batches(datadir, mode):
    import torch
    from torchvision import datasets, transforms

    torch.set_num_threads(1)
    if mode == "train":
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    else:
        steps = [transforms.Resize(256), transforms.CenterCrop(224)]
    images = datasets.ImageFolder(f"{datadir}/{mode}", transforms.Compose([*steps, transforms.PILToTensor()]))
    loader = torch.utils.data.DataLoader(images, BATCH_SIZE, shuffle=mode == "train", drop_last=mode == "train")
    return itertools.chain.from_iterable(itertools.repeat(loader))


def serve(side, datadir):
    """Answers each line of the input with the CPU seconds an image of one block of batches."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    batches = {mode: globals()[f"{side}_batches"](datadir, mode) for mode in MODES}
    last = time.process_time()
    for line in sys.stdin:
        taken = itertools.islice(batches[line.strip()], BATCHES_A_BLOCK)
        images = sum(batch.samples if side == "jcomposer" else len(batch[0]) for batch in taken)
        now = time.process_time()  # since the last block, so that reading ahead counts too
        print((now - last) / images, flush=True)
        last = now


def measure(sides, mode, rounds):
    times = {name: [] for name in sides}
    for index in range(-1, rounds):  # the first warms up
        for name in list(sides)[:: 1 if index % 2 else -1]:
            times[name].append(block(sides[name], mode))
    return {name: seconds[1:] for name, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("datadir", help="with train/ and val/ of class folders")
    parser.add_argument("--torchvision-python", help="a Python that has torchvision")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.datadir)

    pythons = {"jcomposer": sys.executable, "torchvision": args.torchvision_python}
    sides = {name: start(python, __file__, args.datadir, "--serve", name) for name, python in pythons.items() if python}
    try:
        for mode in MODES:
            times = measure(sides, mode, args.rounds)
            rates = ", ".join(f"{name} {1 / statistics.median(seconds):.0f}" for name, seconds in times.items())
            against = f"; {ratio(times['torchvision'], times['jcomposer'])} times as fast" if len(times) > 1 else ""
            print(f"{mode}: {rates} images a CPU second{against}")
    finally:
        for side in sides.values():
            side.stdin.close()
            side.wait()
    return None


if __name__ == "__main__":
    main()
