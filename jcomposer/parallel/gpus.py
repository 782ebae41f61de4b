"""The GPUs that a process sees, and its share of them, told without starting JAX."""

import contextlib
import itertools
import os
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..utils.errors import JComposerError, warn

__all__ = ["ask_driver", "name_gpus", "own_gpus", "share_of", "visible_gpus"]

_DEV = Path("/dev")
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_SMI_IN_WSL = "/usr/lib/wsl/lib"  # not on the path of a service or of ssh


def ask_driver(*fields: str) -> list[list[str]]:
    """What `nvidia-smi` says of each GPU. Nothing, where there is none to ask."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    env = os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), _SMI_IN_WSL])}
    try:
        answer = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in answer.stdout.splitlines() if line]


def visible_gpus(environ: Mapping[str, str] = os.environ, dev: Path = _DEV) -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` names them."""
    if (listed := environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops at the first entry that names no device, such as -1.
        return list(itertools.takewhile(re.compile(r"\d|GPU-|MIG-").match, map(str.strip, listed.split(","))))
    found = _granted(dev) or (ask_driver("index") if (dev / "dxg").exists() else [])  # WSL has one file for all
    return [str(index) for index in range(len(found))]


def name_gpus(dev: Path = _DEV) -> list[str]:
    """The visible ones, by names that two processes share only if they mean the same GPU.

    CUDA numbers those that a process is granted, so under SLURM or in a container each may have a GPU 0 of its own.
    """
    host = platform.node()
    with contextlib.suppress(OSError):
        host += _BOOT.read_text()  # cloned machines may share a name
    granted = dict(enumerate(_granted(dev)))
    return [f"{host} {granted.get(int(gpu), gpu) if gpu.isdecimal() else gpu}" for gpu in visible_gpus(dev=dev)]


def share_of(gpus: int, place: int, processes: int) -> tuple[int, ...]:
    """The positions of one process's GPUs. None are left for it if there are more processes."""
    each, spare = divmod(gpus, processes)
    if each and spare and place == 0:
        warn(f"{processes} processes cannot share {gpus} GPUs evenly, which leaves {spare} idle.")
    return tuple(range(place * each, (place + 1) * each))


def own_gpus(seen: Sequence[Sequence[str]], rank: int) -> list[str]:
    """Deals out the GPUs that several processes see, since NCCL takes only one process on each.

    Args:
        seen: Each process's `name_gpus`, by rank.
    """
    groups: dict[tuple[str, ...], list[int]] = {}
    for other, gpus in enumerate(seen):
        groups.setdefault(tuple(sorted(gpus)), []).append(other)
    holders: dict[str, list[int]] = {}
    for gpus, ranks in groups.items():
        if 0 < len(gpus) < len(ranks):
            raise JComposerError(
                f"The processes {ranks} see the same {len(gpus)} GPU(s), and each needs its own. "
                "Start fewer, or keep them on the CPU with device: cpu or JAX_PLATFORMS=cpu."
            )
        for gpu in gpus:
            if (others := holders.setdefault(gpu, ranks)) is not ranks:
                raise JComposerError(
                    f"The processes {others[0]} and {ranks[0]} share only some of their GPUs. "
                    "Let all see the same GPUs, which are then divided among them, or give each its own."
                )
    ranks = groups[gpus := tuple(sorted(seen[rank]))]
    return [gpus[position] for position in share_of(len(gpus), ranks.index(rank), len(ranks))]


def _granted(dev: Path) -> list[str]:
    """A scheduler's control group leaves the others' files in place, and denies access."""
    names = (path.name for path in dev.glob("nvidia[0-9]*") if os.access(path, os.R_OK))
    return sorted(names, key=lambda name: (len(name), name))
