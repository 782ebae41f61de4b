"""`save_filename`: the name of a checkpoint's packed copy, with Composer's placeholders."""

import re
import string
from pathlib import PurePosixPath

from ..core.timeline.clock import Clock
from ..utils.errors import ConfigError, suggest
from .archives import check_packable
from .manifest import stays_inside

__all__ = ["check_filename", "filename_pattern", "format_filename", "placeholders"]


def format_filename(pattern: str, run_name: str, clock: Clock, world_size: int = 1) -> str:
    return pattern.format(**placeholders(run_name, clock, world_size))


def filename_pattern(pattern: str, run_name: str) -> re.Pattern[str]:
    """Matches every name that this run could give a file."""
    parts = string.Formatter().parse(pattern)
    fields = {None: "", "run_name": re.escape(run_name)}
    return re.compile("".join(re.escape(text) + fields.get(field, r"[\d ,_]+") for text, field, _, _ in parts))


def check_filename(pattern: str) -> str:
    known = placeholders("run", Clock(), 1)
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(pattern) if field is not None]
        unknown = [field for field in fields if field not in known]
        name = "" if unknown else pattern.format(**known)
    except (ValueError, KeyError, IndexError) as error:
        raise ConfigError(f"is not a pattern such as ep{{epoch}}-ba{{batch}}.tar.gz: {error}.") from None
    if unknown:
        raise ConfigError(f"has the unknown placeholder {{{unknown[0]}}}. {suggest(unknown[0], known)}")
    if not stays_inside(name) or name.startswith(".") or "\0" in name or PurePosixPath(name).parts[0].isdigit():
        raise ConfigError(
            "must name a file within save_folder, neither hidden nor a bare number, such as ba{batch}.tar."
        )
    check_packable(name)
    return pattern


def placeholders(run_name: str, clock: Clock, world_size: int) -> dict[str, object]:
    counters = clock._asdict()
    ranks = dict.fromkeys(("rank", "local_rank", "node_rank"), 0)  # one file holds all the shards
    return (
        {"run_name": run_name, "total_wct": int(counters.pop("seconds")), "world_size": world_size} | counters | ranks
    )
