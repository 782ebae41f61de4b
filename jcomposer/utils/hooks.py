"""Mistakes in a subclass's hooks, which would otherwise do nothing, or fail far from their cause."""

import difflib
import inspect
from collections.abc import Collection

from .errors import ConfigError, suggest, warn

__all__ = ["check_hooks"]

_ALIKE = 0.86  # evl_end is that close to eval_end, and eval_loss is not
_COMPOSER_S = ("match", "apply", "run_event")


def check_hooks(owner: object, base: type, hooks: Collection[str], *, strict: bool = False) -> None:
    """Refuses a hook with the wrong arguments. One with a wrong name is refused if `strict`, else warned of."""
    kind = type(owner)
    members = dict(inspect.getmembers(kind, inspect.isfunction))
    functions = [name for name in members if not name.startswith("_")]
    overridden = [name for name in functions if name in hooks and getattr(kind, name) is not getattr(base, name)]
    for name in overridden:
        arguments = list(inspect.signature(getattr(base, name)).parameters)
        try:
            inspect.signature(getattr(owner, name)).bind(*arguments[1:])
        except TypeError:
            raise ConfigError(f"{kind.__name__}.{name} must take ({', '.join(arguments)}).") from None
    unused = set(hooks) - set(overridden)
    called = {name for function in members.values() for name in function.__code__.co_names}
    for name in (name for name in functions if not hasattr(base, name) and name not in called):
        bare = name.removeprefix("on_")
        is_foreign = not overridden and (name != bare or name in _COMPOSER_S)
        if is_foreign or difflib.get_close_matches(bare, unused, cutoff=_ALIKE):
            problem = f"{kind.__name__}.{name} is not a hook of a {base.__name__}, so nothing calls it."
            if strict:
                raise ConfigError(
                    f"{problem} {suggest(bare, hooks)} If it is a helper, start its name with an underscore."
                )
            warn(f"{problem} {suggest(bare, hooks)}")
