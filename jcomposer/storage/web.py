"""Read-only files behind http(s), through the standard library."""

import base64
import contextlib
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, NoReturn

from . import store
from .credentials import redact
from .retries import StorageError

__all__ = ["Web"]

_AS_WRITTEN = "%/?:@!$&'()*+,;=[]"  # a signature covers the URL's exact spelling
_SHORTEST_SECRET = 8
_RENEWED = re.compile(r"(x-(amz|goog)-[\w-]+|expires|policy|sig(nature)?|sk?[te])=", re.IGNORECASE)  # with each signing


@dataclass(frozen=True)
class Web(store.Store):
    """Its paths are percent-encoded. The query goes with every request, as a folder's token must."""

    origin: str
    query: str = field(repr=False)
    login: str = field(repr=False)
    variables: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)  # that filled in its URL

    @classmethod
    def parse(cls, url: str, variables: Mapping[str, str]) -> tuple["Web", str]:
        """The store and the path. A malformed URL is a `ValueError`."""
        parts = urllib.parse.urlsplit(url)
        if not parts.hostname or parts.port == 0:
            raise ValueError("no host")
        login, _, host = parts.netloc.rpartition("@")
        path, query = (urllib.parse.quote(text, _AS_WRITTEN) for text in (parts.path.strip("/"), parts.query))
        return cls(f"{parts.scheme}://{host}", query, urllib.parse.unquote(login), tuple(variables.items())), path

    def quote(self, name: str) -> str:
        return urllib.parse.quote(name)

    def unquote(self, name: str) -> str:
        return urllib.parse.unquote(name).rpartition("/")[2]

    def show(self, path: str) -> str:
        """With each variable's name in place of its value, which may be a secret."""
        url = f"{self.origin}/{path}"
        for name, value in self.variables:
            if len(shown := urllib.parse.quote(redact(value), _AS_WRITTEN).strip("/")) >= _SHORTEST_SECRET:
                url = url.replace(shown, f"${{{name}}}", 1)
        return url

    def identify(self, path: str) -> str:
        lasting = (pair for pair in self.query.split("&") if not _RENEWED.match(pair))
        return f"{self.origin}/{path}?{'&'.join(lasting)}"

    def size(self, path: str) -> int:
        with self._get(path) as response:  # not HEAD, which a URL that is signed for GET refuses
            if response.length is not None:
                return response.length
            return sum(map(len, iter(lambda: response.read(store.CHUNK), b"")))

    def version(self, path: str) -> str | None:
        with self._get(path) as response:
            return " ".join(filter(None, map(response.getheader, ("ETag", "Last-Modified")))) or None

    def children(self, path: str) -> dict[str, int | None]:
        return {}

    def fetch(self, path: str, sink: store.Sink) -> None:
        with self._get(path) as response:
            while chunk := response.read(store.CHUNK):
                sink(chunk)
            if response.length:  # http.client takes an early end for the real one
                raise ConnectionError(f"the transfer ended {response.length} bytes short")

    def write(self, path: str, data: bytes, exclusive: bool) -> None:
        self._refuse(path)

    def upload(self, path: str, file: Path) -> None:
        self._refuse(path)

    def delete(self, path: str) -> None:
        self._refuse(path)

    def _refuse(self, path: str) -> NoReturn:
        raise StorageError(f"{self.show(path)} can only be read. Write to a folder or an object store.")

    @contextlib.contextmanager
    def _get(self, path: str) -> Iterator[HTTPResponse]:
        url = f"{self.origin}/{path}" + (f"?{self.query}" if self.query else "")
        request = urllib.request.Request(url, headers={"User-Agent": "jcomposer", "Cache-Control": "no-cache"})
        try:
            response = urllib.request.build_opener(_Login(self)).open(request, timeout=store.TIMEOUT)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in (404, 410):
                raise FileNotFoundError(path) from None
            raise
        with response:
            if urllib.parse.urlsplit(response.url).path.endswith("/"):  # a folder's index page
                raise FileNotFoundError(path)
            yield response


class _Login(urllib.request.BaseHandler):
    """Logs in to the URL's own scheme, host and port, and to no other that a redirect leads to."""

    def __init__(self, web: Web) -> None:
        self._web = web

    def http_request(self, request: Any) -> Any:
        if self._web.login and request.full_url.startswith(f"{self._web.origin}/"):
            user, _, password = self._web.login.partition(":")
            token = base64.b64encode(f"{user}:{password}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        return request

    https_request = http_request
