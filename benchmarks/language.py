"""Tokens a second and peak memory of GPT-2 with its full vocabulary, beside Composer's with the same model.

    python benchmarks/language.py --composer-python PATH/TO/VENV/bin/python

The sides take turns. Memory is each whole process's peak resident size, from start to end.
"""

import argparse
import os
import statistics
import sys

from turns import block, ratio, start
from workloads import LANGUAGE


def measure(name, composer_python, rounds):
    sides = [start(sys.executable, "jcomposer_side.py", name), start(composer_python, "composer_side.py", name)]
    times = {side: [] for side in sides}
    try:
        for index in range(rounds + 2):  # the first two compile and warm up
            for side in sides[:: 1 if index % 2 else -1]:
                times[side].append(block(side, "trainer"))
    finally:
        for side in sides:
            side.stdin.close()
        peaks = [os.wait4(side.pid, 0)[2].ru_maxrss * 1024 / 1e9 for side in sides]
    return [times[side][2:] for side in sides], peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=list(LANGUAGE), help=", ".join(LANGUAGE))
    parser.add_argument("--composer-python", required=True, help="the Python of an environment that has mosaicml[nlp]")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    print("| Work | Tokens/s | Composer's | Speed over Composer | Peak GB | Composer's | Memory over Composer |")
    print("|---|---|---|---|---|---|---|")
    for name in args.workloads:
        (ours, theirs), peaks = measure(name, args.composer_python, args.rounds)
        tokens = LANGUAGE[name].batch_size * LANGUAGE[name].shape[0]
        speeds = (f"{tokens / statistics.median(times):,.0f}" for times in (ours, theirs))
        cells = [name, *speeds, ratio(theirs, ours), *(f"{peak:.2f}" for peak in peaks), f"{peaks[0] / peaks[1]:.2f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
