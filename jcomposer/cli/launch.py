"""`jcomposer launch`: from Composer's launcher flags to a command and the ranks that run it."""

import os
import re
import shlex
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import __version__
from ..parallel.gpus import visible_gpus
from ..utils.errors import JComposerError
from .ranks import Rank, say, supervise

__all__ = ["LAUNCH_SETTINGS", "launch"]

LAUNCH_SETTINGS: dict[str, Any] = {"allow_interspersed_args": False}  # Flags after the first word are the command's.


def _option(name: str, *short: str, **settings: Any) -> Any:
    """An option that is spelled with dashes or, as in Composer, with underscores."""
    return typer.Option(*short, *dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), **settings)


def _variable(name: str, text: str, **limits: int) -> Any:
    """An option that defaults to the environment variable of its name."""
    return _option(name, envvar=name.upper(), metavar="N" if limits else "HOST", help=text, **limits)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jcomposer {__version__}")
        raise typer.Exit


def launch(
    words: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="A command such as `train CONFIG`, or a Python script.")
    ],
    nproc: Annotated[
        int | None,
        _option(
            "nproc",
            "-n",
            envvar="LOCAL_WORLD_SIZE",
            min=1,
            max=1024,
            metavar="N",
            help="The number of processes on this node. By default, one for each GPU.",
        ),
    ] = None,
    world_size: Annotated[int | None, _variable("world_size", "Total processes on all nodes.", min=1)] = None,
    base_rank: Annotated[int | None, _variable("base_rank", "The first rank on this node.", min=0)] = None,
    node_rank: Annotated[int | None, _variable("node_rank", "This node's number, from 0.", min=0)] = None,
    master_addr: Annotated[str | None, _variable("master_addr", "The host of rank 0.")] = None,
    master_port: Annotated[int | None, _variable("master_port", "A free port on that host.", min=1, max=65535)] = None,
    module_mode: Annotated[bool, _option("module_mode", "-m", help="Run a module, like `python -m`.")] = False,
    command_mode: Annotated[bool, _option("command_mode", "-c", help="Run any program, without Python.")] = False,
    log_dir: Annotated[Path | None, _option("log_dir", metavar="DIR", help="Where the ranks' logs go.")] = None,
    stdout: Annotated[str | None, _option("stdout", metavar="FILE", help="A log's name, such as {rank}.txt.")] = None,
    stderr: Annotated[str | None, _option("stderr", metavar="FILE", help="A separate log for errors.")] = None,
    grace: Annotated[float, _option("grace", min=0, metavar="SECONDS", help="How long ranks get to stop.")] = 30,
    verbose: Annotated[bool, _option("verbose", "-v", help="Print what is started.")] = False,
    version: Annotated[
        bool, _option("version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run a command in several processes, as one node of a run."""
    command = _command(words, module_mode, command_mode)
    node = _node(nproc or max(len(visible_gpus()), 1), world_size, base_rank, node_rank, master_addr, master_port)
    if stdout is None and log_dir is None:
        stdout = _mosaicml_log()
    log_dir = log_dir or Path("runs", f"launch-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    ranks = [node.rank(local_rank, log_dir, stdout, stderr) for local_rank in range(node.size)]
    if stdout is None and node.size > 1:
        say(f"Rank {node.base_rank} prints here. The others' logs are in {log_dir}")
    for rank in ranks if verbose else []:
        say(shlex.join([*(f"{name}={value}" for name, value in rank.variables.items()), *command]))
    raise typer.Exit(supervise(command, ranks, grace))


def _command(words: list[str], module_mode: bool, command_mode: bool) -> list[str]:
    if module_mode and command_mode:
        raise JComposerError("--module-mode and --command-mode exclude each other. Give one of them.")
    if command_mode:
        return words
    if module_mode:
        return [sys.executable, "-m", *words]
    first = words[0]
    if re.fullmatch(r"jcomposer|python[\d.]*", first):
        raise JComposerError(f"Leave out `{first}`: launch takes a command such as `train CONFIG`, or a script.")
    if first.lower().endswith((".yaml", ".yml")):
        raise JComposerError(f"{first} is a config. Put `train` before it.")
    if not re.search(r"[./]", first):  # No command has either in its name.
        return [sys.executable, "-m", "jcomposer", *words]
    if not Path(first).exists():
        raise JComposerError(f"There is no script {first}. Check the path, or pass -m for a module.")
    return [sys.executable, *words]


@dataclass(frozen=True)
class _Node:
    size: int
    world_size: int
    base_rank: int
    node_rank: int
    master_addr: str
    master_port: int

    def rank(self, local_rank: int, log_dir: Path, stdout: str | None, stderr: str | None) -> Rank:
        number = self.base_rank + local_rank
        place = {
            "rank": number,
            "world_size": self.world_size,
            "local_rank": local_rank,
            "local_world_size": self.size,
            "node_rank": self.node_rank,
        }
        settings = {**place, "master_addr": self.master_addr, "master_port": self.master_port, "pythonunbuffered": 1}
        variables = {name.upper(): str(value) for name, value in settings.items()}
        out, err = _fill("--stdout", stdout, place), _fill("--stderr", stderr, place)
        if local_rank == 0:
            return Rank(number, variables)
        return Rank(number, variables, out or log_dir / f"rank{number}.log", err)


def _node(
    size: int, world_size: int | None, base_rank: int | None, node_rank: int | None, host: str | None, port: int | None
) -> _Node:
    world_size = world_size or size
    if world_size < size:
        raise JComposerError(f"--world-size (or WORLD_SIZE) counts all nodes' processes, so it must be {size} or more.")
    if world_size == size:
        if base_rank or node_rank:
            raise JComposerError(
                "--node-rank or --base-rank (NODE_RANK, BASE_RANK) is above 0, but this is the only node. "
                "Give --world-size, the count of processes on all nodes."
            )
        return _Node(size, size, 0, 0, host or "127.0.0.1", port or _free_port())
    if not (host and port):
        raise JComposerError("Several nodes need --master-addr and --master-port (or MASTER_ADDR and MASTER_PORT).")
    if base_rank is None or node_rank is None:
        if base_rank is None and node_rank is None:
            raise JComposerError("Several nodes need --node-rank or --base-rank (or NODE_RANK or BASE_RANK).")
        if world_size % size or (base_rank or 0) % size:
            raise JComposerError("Nodes with unequal counts of processes need both --node-rank and --base-rank.")
        node_rank = node_rank or (base_rank or 0) // size
        base_rank = node_rank * size
    if base_rank + size > world_size:
        raise JComposerError(
            f"This node would run rank {base_rank + size - 1}, but --world-size is {world_size}. "
            "Count --node-rank and --base-rank from 0."
        )
    return _Node(size, world_size, base_rank, node_rank, host, port)


def _fill(flag: str, pattern: str | None, place: dict[str, int]) -> Path | None:
    try:
        return Path(pattern.format(**place)).expanduser() if pattern else None
    except (LookupError, ValueError, AttributeError, TypeError):
        known = ", ".join(f"{{{name}}}" for name in place)
        raise JComposerError(f"Cannot fill in {flag} {pattern}. Its placeholders may be {known}.") from None


def _mosaicml_log() -> str | None:
    """Where the MosaicML platform looks for each rank's output."""
    folder, prefix = os.environ.get("MOSAICML_LOG_DIR"), os.environ.get("MOSAICML_GPU_LOG_FILE_PREFIX")
    return f"{folder}/{prefix}{{local_rank}}.txt" if folder and prefix else None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
