"""From a command line to a config. Composer let any key be a flag, which Typer does not."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..utils.errors import ConfigError, JComposerError

if TYPE_CHECKING:
    from ..config import Config

__all__ = ["FLAG", "as_typer_reads", "load_config"]

FLAG = "--flag"  # carries one of Composer's flags with its values, as JSON


def as_typer_reads(args: Sequence[str], options: Mapping[str, Collection[str]]) -> list[str]:
    """`options` are each command's own. One that has `FLAG` among them takes a config."""
    if not args or FLAG not in options.get(args[0], ()):
        return list(args)
    command, *rest = args
    own = {"--help", *options[command]} - {"--methods", FLAG}
    files: list[str] = []
    kept: list[str] = []
    while rest:
        flag, equals, value = (word := rest.pop(0)).partition("=")
        if flag in ("-d", "--dump"):
            command = "config"
        elif flag in ("-f", "--file"):
            files += [value] if equals else [rest.pop(0)] if rest else []
        elif word == "--":
            kept, rest = [*kept, word, *rest], []
        elif flag in own or not flag.startswith("--"):
            kept.append(word)
        else:
            values = [value] if equals else []
            while rest and not equals and _is_value(rest[0], is_first=not values):
                values.append(rest.pop(0))
            is_methods = flag in ("--methods", "--algorithms") and values
            kept += [f"--methods={name}" for name in values] if is_methods else [FLAG, json.dumps([flag[2:], *values])]
    if len(files) > 1:
        raise JComposerError("Give one file. To combine several, list them under inherits in another.")
    return [command, *files, *kept]


def _is_value(word: str, *, is_first: bool) -> bool:
    is_argument = re.match(r"[\w.+]+=|.*\.(ya?ml|json)$", word) and not is_first  # an override, or the config
    return not is_argument and not re.match(r"--?[A-Za-z]", word)


def load_config(
    name: str, overrides: list[str] | None, methods: list[str] | None, datadir: str | None, flags: list[str] | None
) -> "Config":
    """The flags that pick components come first, so that the others can give them arguments."""
    from .. import config as configs
    from ..config.composer.keys import RENAMED
    from ..config.kinds import KINDS

    config = configs.load(name)
    settings: list[tuple[str, list[str]]] = []
    for path, *values in [*([["methods", *methods]] if methods else []), *map(json.loads, flags or [])]:
        key = RENAMED.get(path, path)
        if key in KINDS and all(re.fullmatch(r"[\w.:+]+", value) for value in values):
            config = configs.with_listed(config, key, [value for value in values if value not in ("None", "null")])
        else:
            settings.append((path, values))
    changes = [_change(config, path, values) for path, values in settings]
    config = configs.with_overrides(config, [*changes, *map(configs.parse_override, overrides or [])])
    return config if datadir is None else configs.with_datadir(config, datadir)


def _change(config: "Config", flag: str, values: list[str]) -> tuple[str, Any]:
    """A flag without a value is a switch, and one with several a list."""
    from ..config import parse_override
    from ..config.overrides import full_path

    try:
        path = full_path(config, flag.replace("-", "_"))
    except ConfigError as error:
        raise ConfigError(error.problem, origin=f"--{flag}") from None
    parsed = [parse_override(f"{path}={'null' if value == 'None' else value}")[1] for value in values or ["true"]]
    return path, parsed if len(parsed) > 1 else parsed[0]
