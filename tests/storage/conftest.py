"""Every kind of store. Those with an emulator or a client that is not installed are skipped."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
import uuid

import fsspec
import pytest

from jcomposer.storage import filesystems, locate, retries
from tests.storage import stand_ins
from tests.stores import OFFLINE, Server, new_s3_bucket, s3_bucket, use_environment  # noqa: F401

STORES = ["local", "memory", "s3_bucket", "seaweedfs", "gcs", "azure", "mlflow", "oci", "volume"]


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(retries, "DELAYS", (0, 0, 0))
    monkeypatch.setattr(filesystems, "PART", 5 * 2**20)  # the least that S3 takes


@pytest.fixture(params=STORES)
def kind(request):
    return request.param


@pytest.fixture
def root(kind, request):
    return locate(request.getfixturevalue(kind), "root") / "run"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(command, folder, **variables):
    """Runs `command`, in which `{port}` is the server's port and each `{spare}` another. Yields its URL."""
    port = free_port()
    program, *arguments = (word.format(port=port, spare=free_port()) for word in command.split())
    if not shutil.which(program):
        pytest.skip(f"needs {program} on the PATH")
    url, env = f"http://127.0.0.1:{port}", os.environ | OFFLINE | variables
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [program, *arguments], cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 120
        while not answers(url):
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.2)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True


@pytest.fixture
def local(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def memory():
    yield (url := f"memory://{uuid.uuid4().hex}")
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(scope="session")
def seaweedfs_server(tmp_path_factory):
    ports = " ".join(f"-{part}.port={{spare}} -{part}.port.grpc={{spare}}" for part in ("master", "volume", "filer"))
    command = (
        "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64 "
        f"-volume.max=1000 {ports} -s3 -s3.ip.bind=127.0.0.1 -s3.port={{port}} -s3.port.grpc={{spare}} "
        "-s3.port.iceberg=0 -s3.iam=false"
    )
    with serving(command, tmp_path_factory.mktemp("seaweedfs")) as url:
        yield url


@pytest.fixture
def seaweedfs(seaweedfs_server, monkeypatch):
    return new_s3_bucket(monkeypatch, seaweedfs_server)


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    command = "gcp-storage-emulator start --host 127.0.0.1 --port {port} --in-memory"
    with serving(command, tmp_path_factory.mktemp("gcs")) as url:
        yield url


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    # The client's default class asks Google about each bucket over gRPC, which the emulator does not speak.
    use_environment(monkeypatch, STORAGE_EMULATOR_HOST=gcs_server, GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
    pytest.importorskip("gcsfs")
    bucket = f"b{uuid.uuid4().hex}"
    body, headers = json.dumps({"name": bucket}).encode(), {"Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{gcs_server}/storage/v1/b?project=test", body, headers)).close()
    return f"gs://{bucket}"


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    command = "azurite-blob --blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --skipApiVersionCheck --silent"
    with serving(command, tmp_path_factory.mktemp("azure"), AZURITE_ACCOUNTS="dummy:ZHVtbXk=") as url:
        yield url


@pytest.fixture
def azure(azure_server, monkeypatch):
    connection = (
        f"DefaultEndpointsProtocol=http;AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={azure_server}/dummy"
    )
    use_environment(monkeypatch, AZURE_STORAGE_CONNECTION_STRING=connection)
    pytest.importorskip("adlfs")
    from azure.storage.blob import BlobServiceClient

    container = BlobServiceClient.from_connection_string(connection).create_container(f"b{uuid.uuid4().hex}")
    return f"abfs://{container.container_name}@dummy"


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    command = "mlflow server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///runs.db"
    with serving(command, tmp_path_factory.mktemp("mlflow"), MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as url:
        yield url


@pytest.fixture
def mlflow(mlflow_server, monkeypatch):
    use_environment(monkeypatch, MLFLOW_TRACKING_URI=mlflow_server)
    return f"runs:/{pytest.importorskip('mlflow').MlflowClient().create_run('0').info.run_id}"


@pytest.fixture
def oci(monkeypatch, tmp_path):
    use_environment(monkeypatch, OCI_CONFIG_FILE=str(tmp_path / "oci"))
    pytest.importorskip("ocifs")
    stand_ins.write_oci_config(tmp_path / "oci")
    server = Server(stand_ins.object_storage("bucket"))
    monkeypatch.setitem(fsspec.config.conf, "oci", {"config_kwargs": {"service_endpoint": server.url}})
    yield "oci://bucket@namespace"
    server.stop()


@pytest.fixture
def volume(monkeypatch):
    pytest.importorskip("databricks.sdk")
    server = Server(stand_ins.files_api("/Volumes/catalog/schema/volume"))
    settings = {
        "HOST": server.url,
        "TOKEN": "dummy",
        "AUTH_TYPE": "pat",
        "DISABLE_EXPERIMENTAL_FILES_API_CLIENT": "true",
    }
    use_environment(monkeypatch, **{f"DATABRICKS_{name}": value for name, value in settings.items()})
    yield "dbfs:/Volumes/catalog/schema/volume"
    server.stop()
