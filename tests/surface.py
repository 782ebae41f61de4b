"""All that a user's program can rely on. To record additions, run: python -m tests.surface"""

import enum
import functools
import inspect
import re
from pathlib import Path

import typer

import jcomposer
from jcomposer.callbacks import EVENTS
from jcomposer.cli.app import app
from jcomposer.config import recipes
from jcomposer.config.composer.keys import RENAMED, TRANSLATED
from jcomposer.config.kinds import KINDS, registry_of
from jcomposer.config.schema import KEYS
from jcomposer.core.timeline.clock import Clock
from jcomposer.data.language.tokenizer import Tokenizer
from jcomposer.data.pipeline.source import Source
from jcomposer.utils.validation import arguments_of

RECORD = Path(__file__).with_name("surface.txt")
# Users are handed these objects, and neither build them nor call the rest of their methods.
TRAINER_S_OWN = (
    r"jcomposer\.(callbacks\.Run(\.(adopt|requests))?|methods\.Job(\.skeleton)?|parallel\.Layout(\.(?!put$|share$)\w+)?"
    r"|Step(\.(has_reading|reading|try_out|blank_state|phase_at|phases))?|storage\.Location|data\.Dataset\.(?!read$)\w+"
    r"|interop\.Rules\.renamed|loggers\.\w+\.(ranked|run_id)|callbacks\.\w+Stopper\.check"
    r"|parallel\.World(\.failing_together)?|(Config|trainer\.TrainerHparams)\.locating_errors)"
    r"|jcomposer\.(data\.(Table|Preference)\.\w+|models\.\w+\.balanced)"
    r"|a Clock\.after_\w+|a Tokenizer\.(encode_pairs|fingerprint|offsets|signature)"
)


def surface():
    """By name, the arguments of what can be called: `x` is required, `x=` is not, and those after `*` go by name."""
    found = {f"key {key}": [] for key in (*KEYS, *RENAMED, *TRANSLATED)}
    found |= {f"recipe {name}": [] for name in recipes()} | {f"event {name}": [] for name in EVENTS}
    for registry in map(registry_of, KINDS):
        for name in (*registry.entries, *registry.aliases):
            factory = registry.entries[registry.aliases.get(name, name)]
            names = [*(word for word in arguments(factory) if word != "*"), *(f"{x}=" for x in old_names(factory))]
            found[f"{registry.kind} {name}"] = ["*", *names] if names else []
    for name, command in typer.main.get_group(app).commands.items():
        flags = [f"{flag}=" for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"]
        given = [each.name + "=" * (not each.required) for each in command.params if each.param_type_name == "argument"]
        found[f"command {name}"] = [*given, "*", *flags]
    for module in public_modules():
        for name in module.__all__:
            found |= members(f"{module.__name__}.{name}", getattr(module, name))
    for handed in (Clock, Tokenizer):
        found |= {key: words for key, words in members(f"a {handed.__name__}", handed).items() if "." in key}
    found["a Source.known"] = arguments(Source.known)
    return {name: words for name, words in found.items() if not re.fullmatch(TRAINER_S_OWN, name)}


def public_modules():
    named = (getattr(jcomposer, name) for name in dir(jcomposer))
    return [jcomposer, *filter(inspect.ismodule, named)]


@functools.cache
def public_classes():
    return set(filter(inspect.isclass, (getattr(each, name) for each in public_modules() for name in each.__all__)))


def is_ours(cls):
    return cls.__module__.startswith("jcomposer.")


def old_names(factory):
    return [old for old, new in getattr(factory, "renamed", {}).items() if new in arguments_of(factory)]


def members(name, value):
    found = {name: arguments(value)}
    if inspect.isclass(value):
        listed = (base for base in value.__mro__[1:] if base in public_classes() or not is_ours(base))
        inherited = {key for base in listed for key in vars(base)}
        own = {key: member for base in value.__mro__ for key, member in vars(base).items() if key not in inherited}
        found |= {f"{name}.{key}": arguments(member) for key, member in own.items() if is_offered(member)}
        found |= {f"{name}.{key}": [] for key in attributes(value) if f"{name}.{key}" not in found}
    return {key: words for key, words in found.items() if "._" not in key}


def attributes(cls):
    """Those of the objects that users are handed, or subclass. Other classes' fields are their arguments."""
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    is_handed = cls.__name__ in ("Run", "Job", "Method", "Callback", "Logger", "Scheduler", "Clock")
    return [*inspect.get_annotations(cls), *(key for key, x in vars(cls).items() if not callable(x))] * is_handed


def is_offered(member):
    return inspect.isroutine(member) or isinstance(member, property | functools.cached_property)


def arguments(value):
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(inspect.unwrap(function) if callable(function) else None):
        return []
    if function.__module__.startswith(("flax.", "enum")):  # theirs to change
        return []
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD, each.VAR_POSITIONAL) and "*" not in words:
            words.append("*")
        if each.name not in ("self", "cls", *getattr(value, "internal", ())):
            is_optional = each.default is not each.empty or each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            words.append(each.name + "=" * is_optional)
    return words


def breaks(old, new):
    """Whether some call that fits the arguments `old` does not fit `new`."""

    def names(words):
        return [word.rstrip("=") for word in words]

    in_order = names(old[: old.index("*")] if "*" in old else old)
    newly_required = {word for word in new if not word.endswith("=")} - {*old, "*"}
    return bool(newly_required or {*names(old)} - {*names(new), "*"} or names(new)[: len(in_order)] != in_order)


def recorded():
    lines = (line.partition(":") for line in RECORD.read_text().splitlines())
    return {name: words.split() for name, _, words in lines}


def broken(old, new):
    return [name for name in old if name not in new or breaks(old[name], new[name])]


if __name__ == "__main__":
    now = surface()
    if lost := broken(recorded(), now):
        raise SystemExit(f"These would break a program: {', '.join(lost)}")
    RECORD.write_text("".join(f"{name}: {' '.join(words)}".strip(": ") + "\n" for name, words in sorted(now.items())))
