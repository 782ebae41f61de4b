"""Works out this process's place among a run's processes, from the environment and /dev alone."""

import ipaddress
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..utils.errors import JComposerError, warn
from .gpus import share_of, visible_gpus

__all__ = ["Cluster", "detect_cluster"]

_DEV = Path("/dev")
_LOOPBACK = "127.0.0.1"
_JOB_PORTS = range(20_000, 30_000)  # below those that Kubernetes and the kernel hand out
_SLURM_OWN_STEPS = 0xFFFFFFF0  # from here up: the batch script, salloc's shell, and the like


@dataclass(frozen=True)
class Cluster:
    """One process of several, in the terms of `jax.distributed.initialize`."""

    rank: int
    size: int
    local_rank: int
    local_size: int  # processes on this host
    coordinator: str  # host:port, with an IPv6 host in brackets
    bind_address: str | None  # a loopback coordinator again, so that it listens nowhere else
    gpus: tuple[int, ...] | None  # positions among the visible GPUs, or None for all of them


class _Place(NamedTuple):
    """What the program that started this process says of it."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    advice: str  # how to give rank 0's address under that program
    first_host: str | None = None
    job: str | None = None  # the same in all processes of a run, and in no other run
    owns_gpus: bool = False  # the scheduler has chosen its GPUs, which a few others may see too


def detect_cluster(environ: Mapping[str, str] = os.environ) -> Cluster | None:
    """Reads torchrun's variables, else Open MPI's, else SLURM's. None means a single process."""
    env = {name: value.strip() for name, value in environ.items() if value.strip()}
    place = _torchrun(env) or _open_mpi(env) or _slurm(env)
    _check_leftovers(env, place)
    if place is None or place.size == 1:
        return None
    host, port = _coordinator(env, place)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return Cluster(
        rank=place.rank,
        size=place.size,
        local_rank=place.local_rank,
        local_size=place.local_size,
        coordinator=address,
        bind_address=address if _is_loopback(host) else None,
        gpus=_deal_gpus(environ, place),
    )


def _torchrun(env: Mapping[str, str]) -> _Place | None:
    name = "RANK" if "RANK" in env else "JOB_COMPLETION_INDEX"
    if name not in env or "WORLD_SIZE" not in env:
        return None
    if name != "RANK" and env["WORLD_SIZE"] == "1":
        return None  # an indexed job of separate runs
    rank, size = _position(env, name, "WORLD_SIZE")
    advice = "Set MASTER_ADDR to rank 0's host in every process."
    if "LOCAL_WORLD_SIZE" in env:
        local = _local_position(env, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")
    elif (outer := _open_mpi(env) or _slurm(env)) and (outer.rank, outer.size) == (rank, size):
        return outer  # a script has copied the scheduler's numbers
    elif size > 1 and _is_loopback(_given_host(env) or ""):
        local = rank, size
    elif env.get("LOCAL_RANK", "0") == "0":
        local = 0, 1
    else:
        raise JComposerError("LOCAL_RANK is set but LOCAL_WORLD_SIZE is not. Set it to this host's count of processes.")
    return _Place(rank, size, *local, advice)


def _open_mpi(env: Mapping[str, str]) -> _Place | None:
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    rank, size = _position(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    local = _local_position(env, "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE")
    # Version 4 says where mpirun is, which serves if rank 0 is there too. Version 5 names no other host.
    mpirun = env.get("OMPI_MCA_orte_hnp_uri", "")
    rank_zero_is_elsewhere = rank == 0 and env.get("OMPI_MCA_orte_local_daemon_uri", mpirun) != mpirun
    host = None if rank_zero_is_elsewhere else _reachable_host(mpirun)
    job = env.get("PMIX_NAMESPACE") or mpirun.partition(";")[0] or None
    return _Place(rank, size, *local, "Pass `-x MASTER_ADDR=<rank 0's host>` to mpirun.", host, job)


def _reachable_host(uri: str) -> str | None:
    """The first address that other hosts can use, in such as `7.0;tcp://127.0.0.1,10.0.0.1:34911`."""
    for listed in re.findall(r"tcp6?://([^;]+):\d+", uri):
        for host in re.sub(r"[\[\]]", "", listed).split(","):
            if (address := _ip(host)) and not (address.is_loopback or address.is_link_local):
                return host
    return None


def _slurm(env: Mapping[str, str]) -> _Place | None:
    # SLURM_NTASKS counts what the job may start. Only srun's own variables count what has been started.
    if "SLURM_STEP_NUM_TASKS" not in env or _number(env, "SLURM_STEP_ID") >= _SLURM_OWN_STEPS:
        return None
    rank, size = _position(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    # An srun that is typed into an `srun --pty` shell inherits the variable, but not the terminal.
    if size == 1 or (rank == 0 and "SLURM_PTY_PORT" in env and _has_terminal()):
        return None
    counts, node, local_rank = _tasks_per_node(env), _number(env, "SLURM_NODEID"), _number(env, "SLURM_LOCALID")
    if sum(counts) != size or node >= len(counts) or local_rank >= counts[node]:
        names = "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS", "SLURM_NODEID", "SLURM_LOCALID"
        raise JComposerError(f"{_quote(env, *names)} disagree. Leave these as srun sets them.")
    host = None if rank == 0 and node != 0 else _first_node(_value(env, "SLURM_STEP_NODELIST"))
    job = f"{_value(env, 'SLURM_JOB_ID')}.{env['SLURM_STEP_ID']}"
    advice = "Export MASTER_ADDR=<rank 0's host> before srun."
    return _Place(rank, size, local_rank, counts[node], advice, host, job, _slurm_binds_gpus(env))


def _has_terminal() -> bool:
    try:
        os.close(os.open(_DEV / "tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _first_node(nodes: str) -> str:
    """`gpu007` of `gpu[007-009,012],x3`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _tasks_per_node(env: Mapping[str, str]) -> list[int]:
    """`4(x2),3` as [4, 4, 3]."""
    counts = []
    for run in _value(env, "SLURM_STEP_TASKS_PER_NODE").split(","):
        if not (match := re.fullmatch(r"(\d{1,6})(?:\(x(\d{1,6})\))?", run)):
            raise JComposerError(f"Cannot read {_quote(env, 'SLURM_STEP_TASKS_PER_NODE')}. Leave it as srun sets it.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _slurm_binds_gpus(env: Mapping[str, str]) -> bool:
    by_resource = re.search(r"gpu:([^+]+)", env.get("SLURM_TRES_BIND", ""))
    if binding := env.get("SLURM_GPU_BIND") or (by_resource and by_resource[1]):
        return "none" not in binding
    return "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


def _check_leftovers(env: Mapping[str, str], place: _Place | None) -> None:
    """Job scripts often export WORLD_SIZE and leave the rank to the scheduler. The two must then agree."""
    if "WORLD_SIZE" in env and (size := _number(env, "WORLD_SIZE")) != (place.size if place else 1):
        if place:
            raise JComposerError(f"WORLD_SIZE is {size}, but {place.size} processes were started. Correct or unset it.")
        raise JComposerError(
            f"WORLD_SIZE is {size} but RANK is not set. "
            "Start with `jcomposer launch`, srun or mpirun, or unset WORLD_SIZE for a single process."
        )
    if "RANK" in env and (place is None or _number(env, "RANK") != place.rank):
        raise JComposerError("RANK is set but WORLD_SIZE is not. Set it to the count of processes, or unset RANK.")
    if "JAX_COORDINATOR_ADDRESS" in env and "WORLD_SIZE" not in env and place is None:
        warn("JAX_COORDINATOR_ADDRESS is set, but this process trains alone. For several, set WORLD_SIZE and RANK.")


def _coordinator(env: Mapping[str, str], place: _Place) -> tuple[str, int]:
    host = _given_host(env) or (_LOOPBACK if place.local_size == place.size else place.first_host)
    if host is None:
        raise JComposerError(f"The {place.size} processes cannot tell where rank 0 is. {place.advice}")
    if "JAX_COORDINATOR_ADDRESS" in env:
        return host, _port(env, "JAX_COORDINATOR_ADDRESS", env["JAX_COORDINATOR_ADDRESS"].rpartition(":")[2])
    if "MASTER_PORT" in env:
        port = _port(env, "MASTER_PORT", env["MASTER_PORT"])
        if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun itself listens there
            port += 1 if port < 65535 else -1
        return host, port
    if place.job is None:
        raise JComposerError("MASTER_PORT is not set. Set it in every process, to a free port of rank 0's host.")
    return host, _JOB_PORTS[zlib.crc32(place.job.encode()) % len(_JOB_PORTS)]


def _given_host(env: Mapping[str, str]) -> str | None:
    if name := next((name for name in ("JAX_COORDINATOR_ADDRESS", "MASTER_ADDR") if name in env), None):
        has_port = name != "MASTER_ADDR"
        host = (env[name].rpartition(":")[0] if has_port else env[name]).strip("[]")
        if not (_ip(host) or re.fullmatch(r"[\w.-]+", host)):
            form = "host:port" if has_port else "one host's name or address, and put the port in MASTER_PORT"
            raise JComposerError(f"Cannot read {_quote(env, name)}. Write it as {form}.")
        # Processes could take the name for different addresses, ::1 being the other.
        return _LOOPBACK if host.lower() == "localhost" else host
    return None


def _port(env: Mapping[str, str], name: str, text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise JComposerError(f"{_quote(env, name)} needs a port from 1 to 65535.")
    return int(text)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    return (address := _ip(host)) is not None and address.is_loopback


def _deal_gpus(environ: Mapping[str, str], place: _Place) -> tuple[int, ...] | None:
    if place.local_size == 1 or place.owns_gpus or environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    return share_of(len(visible_gpus(environ, _DEV)), place.local_rank, place.local_size) or None


def _position(env: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(env, rank_name), _number(env, size_name)
    if rank >= size:
        raise JComposerError(f"{_quote(env, rank_name, size_name)} disagree. Ranks run from 0 to size - 1.")
    return rank, size


def _local_position(env: Mapping[str, str], rank_name: str, size_name: str, total_name: str) -> tuple[int, int]:
    if env.get(size_name) == "1" and rank_name not in env:
        return 0, 1
    rank, size = _position(env, rank_name, size_name)
    if size > _number(env, total_name):
        raise JComposerError(f"{_quote(env, size_name, total_name)} disagree. The second counts all hosts' processes.")
    return rank, size


def _number(env: Mapping[str, str], name: str) -> int:
    if not _value(env, name).isdecimal():
        raise JComposerError(f"{_quote(env, name)} must be a whole number, 0 or more.")
    return int(env[name])


def _value(env: Mapping[str, str], name: str) -> str:
    if name not in env:
        raise JComposerError(f"{name} is not set, though the variables that come with it are. Pass it on as well.")
    return env[name]


def _quote(env: Mapping[str, str], *names: str) -> str:
    return " and ".join(f"{name}={env[name]}" for name in names)
