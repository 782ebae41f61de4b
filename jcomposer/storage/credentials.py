"""Keeps credentials out of text that is shown or saved."""

import os
import re

__all__ = ["redact", "redact_environment"]

# A password may hold slashes, as AWS secrets do, so only digits tell `host:9000/a@b` apart.
_PASSWORD = re.compile(r"(?<=://)[^\s/:?\[]*:(?![0-9]*(?:[/?\s]|$))[^\s@]*@(?:[^\s/?@]*@)*")
_TOKEN = re.compile(r"\b(https?://)[^\s/?]*@", re.IGNORECASE)  # elsewhere a lone name is a container, bucket or user
_QUERY_TEXT = r"""(?:[^\s'"<>]*[^\s'"<>.,:;)])?"""  # without the punctuation of the sentence around it
_WEB_QUERY = re.compile(rf"""\b(https?://[^\s?'"]*)\?{_QUERY_TEXT}""", re.IGNORECASE)
_QUERY = re.compile(rf"(?<=\S)\?[\w%.-]+={_QUERY_TEXT}")  # clients also quote a request without its scheme
_SECRET_VARIABLE = re.compile(r"(SECRET|TOKEN|PASSWORD|_KEY|_KEY_ID|CONNECTION_STRING)$")


def redact(text: str) -> str:
    """`text` without the passwords, tokens and query strings of any URL in it."""
    text = _TOKEN.sub(r"\1", _PASSWORD.sub("", text))
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", text))


def redact_environment(text: str) -> str:
    """`text` without the values of secret environment variables, which servers and clients may echo."""
    for name, value in os.environ.copy().items():
        if _SECRET_VARIABLE.search(name) and len(value) >= 8:
            text = text.replace(value, f"${name}")
    return text
