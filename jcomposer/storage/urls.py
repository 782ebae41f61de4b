"""Turns what a user wrote into a `Location`."""

import contextlib
import importlib.util
import os
import re
import urllib.parse
from pathlib import Path

from ..utils.errors import ConfigError, printable, require, suggest
from ..utils.validation import expand_path
from .artifacts import Artifacts
from .clouds import GCS, OCI, S3, Azure
from .credentials import LOST_QUERY, redact
from .disk import Disk
from .filesystems import Filesystem
from .location import Location
from .remote import Remote
from .volumes import Volume
from .web import Web

__all__ = ["is_url", "local", "locate"]

_CLOUDS: dict[str, type[Filesystem]] = {
    **dict.fromkeys(["s3", "s3a"], S3),
    **dict.fromkeys(["gs", "gcs"], GCS),
    **dict.fromkeys(["azure", "az", "abfs", "abfss"], Azure),
    "oci": OCI,
}
_SCHEMES = sorted([*_CLOUDS, "dbfs", "file", "http", "https", "memory", "mlflow-artifacts", "runs"])

_URL = re.compile(r"[a-z][a-z0-9+.:_-]*://|(runs|mlflow-artifacts|dbfs):/", re.IGNORECASE)
_ARTIFACTS = re.compile(
    r"(runs:/[^/]+|mlflow-artifacts:(?://[^/]+)?/|dbfs:/databricks/mlflow-tracking/[^/]+/[^/]+/artifacts(?=/|$))(.*)"
)
_VOLUME = re.compile(r"dbfs:(/Volumes(?:/[^/]+){3})(.*)")
_SIGNED = re.compile(r"[?&][\w-]*(sig|signature|token|credential|secret|key)=", re.IGNORECASE)
_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))")


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def locate(location: str | os.PathLike[str] | Location, key: str, **placeholders: str) -> Location:
    """A path or a URL, with environment variables and placeholders such as `{run_name}` filled in.

    Args:
        key: The config key that errors name.
    """
    if isinstance(location, Location):
        return location
    text = os.fspath(location)
    if is_url(os.path.expandvars(text)):
        url = _filled(text, key, placeholders)
        scheme = url.partition(":")[0].lower()
        url = scheme + url[len(scheme) :]
        if scheme != "file":
            return _on_the_web(url, text, key) if scheme in ("http", "https") else _in_a_store(scheme, url, key)
        text = urllib.parse.unquote(re.sub(r"^file://(localhost(?=/))?", "", url))
    scheme, colon, _ = text.strip().partition(":/")
    problem = f"is neither a path nor a URL. Write it as a string that starts with {scheme}://."
    require(not (colon and scheme in _SCHEMES), key, problem)  # pathlib drops a slash
    require("://" not in text, key, "is neither a path nor a URL. A URL starts with its scheme, such as s3://.")
    return local(expand_path(text, key, **placeholders))


def local(path: str | os.PathLike[str]) -> Location:
    """A path as it stands, in which nothing is filled in."""
    return Location(Disk(), "") / Path(os.path.abspath(path)).as_posix()  # noqa: PTH100  (resolving would follow links)


def _filled(url: str, key: str, placeholders: dict[str, str]) -> str:
    def variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        require(name in os.environ, key, f"uses ${name}, which is not set.")
        return os.environ[name]

    def placeholder(match: re.Match[str]) -> str:
        name = match[1]
        require(name in placeholders, key, f"has the unknown placeholder {{{name}}}. {suggest(name, placeholders)}")
        is_encoded = url.lower().startswith(("http:", "https:", "file:"))
        return urllib.parse.quote(placeholders[name]) if is_encoded else placeholders[name]

    url = _VARIABLE.sub(variable, url)
    url = re.sub(r"\{(\w+)\}", placeholder, url) if placeholders else url
    require(not re.search(r"[\x00-\x1f]", url), key, "has a line break or another control character in it.")
    return url


def _on_the_web(url: str, written: str, key: str) -> Location:
    require(not url.endswith(LOST_QUERY), key, "was saved without its query, which may be a secret. Give it again.")
    names = ("".join(groups) for groups in _VARIABLE.findall(written))
    try:
        return Location(*Web.parse(url, {name: os.environ[name] for name in names}))
    except ValueError:  # not quoted, since we cannot tell which part is a secret
        raise ConfigError("has no valid host and port. Percent-encode any password in it.", (key,)) from None


def _in_a_store(scheme: str, url: str, key: str) -> Location:
    leak = "holds credentials, which would be saved with the run. Put them in the store's environment variables."
    require(not _SIGNED.search(url), key, leak)
    store: Remote
    if match := _ARTIFACTS.match(url):
        store, path = Artifacts(match[1]), match[2]
    elif match := _VOLUME.match(url):
        store, path = Volume(match[1]), match[2]
    else:
        forms = "dbfs:/Volumes/<catalog>/<schema>/<volume>, dbfs:/databricks/mlflow-tracking/<id>/<run>/artifacts"
        require(scheme not in ("dbfs", "runs"), key, f"must start with {forms} or runs:/<run>.")
        authority, _, path = url.partition("://")[2].partition("/")
        if scheme in _CLOUDS:
            require(":" not in authority or "@ocid1.lake" in authority, key, f"has a port, or it {leak}")
            require(authority, key, f"names no bucket. Write it as {scheme}://bucket/folder.")
        else:
            require(re.fullmatch(r"([^@]*@)*(\[.*\]|[^:]*)(:\d*)?", authority), key, "has no valid host and port.")
            _require_registered(scheme, key)
        store = _CLOUDS.get(scheme, Filesystem)(scheme, authority)
    require(_is_installed(store.module), key, f"needs {store.module}. Run: pip install 'jcomposer[{store.extra}]'")
    require(".." not in path.split("/"), key, f"{redact(url)} has '..' in it. Write the path out.")
    return Location(store, "") / path


def _require_registered(scheme: str, key: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        problem = f"has the unknown scheme {printable(scheme)}://. Choose from: {', '.join(_SCHEMES)}."
        raise ConfigError(problem, (key,)) from None
    except ImportError as error:
        advice = error.args[0] or error.__cause__
        raise ConfigError(f"needs a client for {scheme}://. {' '.join(str(advice).split())}", (key,)) from None


def _is_installed(module: str) -> bool:
    with contextlib.suppress(ModuleNotFoundError):  # of its parent package
        return importlib.util.find_spec(module) is not None
    return False
