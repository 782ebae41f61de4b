"""An S3 server on loopback, which tests can make fail. Import the fixture: `from tests.stores import s3_bucket`."""

import functools
import logging
import os
import threading
import urllib.request
import uuid

import pytest

# No client may look for a cloud's metadata address, report its use, or go through a proxy.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_GCE_CHECK": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "no_proxy": "127.0.0.1",
}
SECRET = "dummy/secret+key"


class Server:
    """A WSGI application on a free port.

    Attributes:
        requests: Each request so far, as `METHOD /path?query`.
        fault: Gets each request in that form. It may return an S3 error, as `(status, code)`, to answer with.
    """

    def __init__(self, app):
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.app, self.requests, self.fault = app, [], None
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()

    def _answer(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        self.requests.append(request)
        if not (error := self.fault and self.fault(request)):
            return self.app(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(f"{error[0]} Fault", [("Content-Type", "application/xml")])
        body = f"<Error><Code>{error[1]}</Code><Message>{error[1]} for {SECRET}</Message></Error>"
        return [] if request.startswith("HEAD") else [body.encode()]


@functools.cache
def s3_server():
    """One moto server for the whole session. A fixture would start anew in each module that imports it."""
    from moto.moto_server.werkzeug_app import create_backend_app

    return Server(create_backend_app("s3"))


def use_environment(monkeypatch, **variables):
    """In place of any real credentials and endpoints."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "S3_", "AZURE_", "GOOGLE_", "OCI", "MLFLOW_", "DATABRICKS_")):
            monkeypatch.delenv(name)
    for name, value in (OFFLINE | variables).items():
        monkeypatch.setenv(name, value)


def new_s3_bucket(monkeypatch, endpoint):
    credentials = {"AWS_ACCESS_KEY_ID": "dummy-id", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
    use_environment(monkeypatch, AWS_ENDPOINT_URL=endpoint, **credentials)
    bucket = f"b{uuid.uuid4().hex}"
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/{bucket}", method="PUT"), timeout=30).close()
    return f"s3://{bucket}"


@pytest.fixture
def s3_bucket(monkeypatch):
    """The URL of an empty bucket, which child processes reach too. Set `s3_server().fault` to make it fail."""
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    server = s3_server()
    url = new_s3_bucket(monkeypatch, server.url)
    server.requests.clear()
    yield url
    server.fault = None
