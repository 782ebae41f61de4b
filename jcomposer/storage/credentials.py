"""Keeps credentials out of what is shown or saved."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

__all__ = ["LOST_QUERY", "redact", "redact_environment", "scrub", "without_secrets"]

LOST_QUERY = "?***"  # ends a saved URL whose query may have chosen the file

# A password may hold slashes, as AWS secrets do, so only digits tell `host:9000/a@b` apart.
_PASSWORD = re.compile(r"(?<=://)[^\s/:?\[]*:(?![0-9]*(?:[/?\s]|$))[^\s@]*@(?:[^\s/?@]*@)*")
_TOKEN = re.compile(r"\b(https?://)[^\s/?]*@", re.IGNORECASE)  # elsewhere a lone name is a container, bucket or user
_QUERY_TEXT = r"""(?:[^\s'"<>]*[^\s'"<>.,:;)])?"""  # without the punctuation of the sentence around it
_WEB_QUERY = re.compile(rf"""\b(https?://[^\s?'"]*)\?{_QUERY_TEXT}""", re.IGNORECASE)
_QUERY = re.compile(rf"(?<=\S)\?[\w%.-]+={_QUERY_TEXT}")  # clients also quote a request without its scheme
_SECRET_VARIABLE = re.compile(r"(SECRET|TOKEN|PASSWORD|_KEY|_KEY_ID|CONNECTION_STRING)$")

_KIND = (
    "access|account|api|app|auth|client|encryption|licen[cs]e|master|private|refresh|secret|signing|ssh|subscription"
)
_SECRET_NAME = re.compile(
    rf"(({_KIND})_?(key|token)s?(_?id)?|^token|secrets?|password|passwd|passphrase|credentials?|authorization"
    r"|webhook(_?url)?|connection_?string)$"
)
# Under these, only a value that looks random is one.
_SUSPECT_NAME = re.compile(
    r"(^|_)(auth|bearer|cookie|dsn|jwt|key|pass|password|pat|pwd?|sas|secret|sig|token)s?(_|\d|$)"
)
_NAME_OF_A_COLUMN = re.compile(r"(input|target|label|image|text|mask)_key$")
_RANDOM = re.compile(r"(?=.*[A-Za-z])(?=.*\d|.*[a-z][A-Z])(\w+ )?[^\s/~.]\S{11,}")
_SECRET_VALUE = re.compile(
    r"^(hf_|sk-|xox[a-z]-|gh[a-z]_|github_pat_|glpat-)(?=.*[A-Z])[\w-]{20,}$|^A[KS]IA[A-Z0-9]{16}$|^Bearer \S{8,}$"
    r"|PRIVATE KEY-----|(?i:\b(password|pwd|accountkey)=[^\s;])"
    r"|\bcurl\b.*\s(-[A-Za-z]*[uU]\s*|--(proxy-)?user[\s=]+)['\"]?[^\s:]*:[^\s$'\"]"
    r"|\s--(\w+-)?password\s+['\"]?[^\s$'\"-]|(?i:\bauthorization:\s*(basic|bearer|token)\s+[^\s$<])"
    r"|^https://(hooks\.slack\.com/|discord(app)?\.com/api/webhooks/|api\.telegram\.org/bot|\S*webhook\.office)[^$]*$"
)


def redact(text: str) -> str:
    """`text` without the passwords, tokens and query strings of any URL in it."""
    text = _TOKEN.sub(r"\1", _PASSWORD.sub("", text))
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", text))


def redact_environment(text: str) -> str:
    """`text` without the values of secret environment variables, which servers and clients may echo."""
    for name, value in _secret_variables(shortest=8).items():
        text = text.replace(value, f"${name}")
    return text


def without_secrets(settings: Any, *, lost_query: str = "") -> Any:
    """Plain data with null for each secret, which sends most clients to their environment variable.

    URLs lose their login and their query, in whose place `lost_query` stands.
    """
    variables = _secret_variables(shortest=16).values()

    def cleaned(name: object, value: Any, in_a_list: bool = False) -> Any:
        if isinstance(value, str) and "://" in value:
            is_prose, has_query = re.search(r"\s", value), _WEB_QUERY.match(value)
            value = _PASSWORD.sub("", value) if is_prose else redact(value) + (lost_query if has_query else "")
        if _is_secret(name, value) or (isinstance(value, str) and value in variables):
            return None
        if isinstance(value, Mapping):
            return {key: cleaned(key, item) for key, item in value.items()}
        is_pair = (in_a_list or "header" in str(name).lower()) and isinstance(value, list) and len(value) == 2
        if is_pair and _RANDOM.fullmatch(str(value[1])) and _is_secret(*value):
            return [cleaned(name, value[0]), None]  # a header, as a pair
        return [cleaned(name, item, True) for item in value] if isinstance(value, list) else value

    return cleaned("", settings)


def scrub(text: str, settings: Any) -> str:
    """`text` without the secrets in `settings`, in the environment, and in URLs."""
    for secret in sorted(_secrets_in("", settings), key=len, reverse=True):
        text = text.replace(secret, "***")
    return redact_environment(redact(text))


def _is_secret(name: object, value: Any) -> bool:
    """By its name or by its look. A switch, a small number and a variable's name are none."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-./ ]", "_", str(name)).lower()
    is_named = bool(_SECRET_NAME.search(words)) and ":" not in words
    if isinstance(value, str):
        is_suspect = _SUSPECT_NAME.search(words) and not _NAME_OF_A_COLUMN.search(words) and _RANDOM.fullmatch(value)
        is_text = re.fullmatch(r"\$\{?[A-Z_][A-Z0-9_]*\}?|<.*>|\[.*\]", value)
        return bool(_SECRET_VALUE.search(value) or ((is_named or is_suspect) and not is_text))
    return is_named and (isinstance(value, Mapping | list | tuple) or (type(value) is int and value >= 10**5))


def _secrets_in(name: object, value: Any, is_inside: bool = False, depth: int = 8) -> Iterator[str]:
    is_inside = is_inside or _is_secret(name, value)
    if is_inside and type(value) in (str, int) and len(str(value)) >= 4:
        yield str(value)
    elif depth and isinstance(value, Mapping | list | tuple) and len(value) < 1000:  # a longer one is data
        for key, item in list(value.items() if isinstance(value, Mapping) else enumerate(value)):
            yield from _secrets_in(key, item, is_inside, depth - 1)


def _secret_variables(shortest: int) -> dict[str, str]:
    return {name: x for name, x in os.environ.copy().items() if _SECRET_VARIABLE.search(name) and len(x) >= shortest}
