import subprocess
import sys
from pathlib import Path

import pytest

from jcomposer.storage import StorageError, locate, urls
from jcomposer.storage.clouds import GCS
from jcomposer.storage.credentials import redact
from jcomposer.storage.urls import is_url
from jcomposer.utils.errors import ConfigError


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(urls, "_is_installed", lambda module: True)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("S3://bucket//a/{run_name}/", "s3://bucket/a/my run"),
        ("$BUCKET/${FOLDER}/a?b#c", "gs://bucket/folder/a?b#c"),
        ("abfss://container@account.dfs.core.windows.net/a", None),
        ("oci://bucket@namespace/a", None),
        ("runs:/123/a", None),
        ("mlflow-artifacts:/0/123/artifacts/a", None),
        ("mlflow-artifacts://user:hunter2@host:5000/0/a", "mlflow-artifacts://host:5000/0/a"),
        ("dbfs:/databricks/mlflow-tracking/1/2/artifacts/a", None),
        ("dbfs:/Volumes/catalog/schema/volume/a", None),
        ("ftp://user:hunter2@host:21/a", "ftp://host:21/a"),
        ("https://token@host/{run_name}?sig=x", "https://host/my%20run"),
    ],
)
def test_urls(written, shown, installed, monkeypatch):
    monkeypatch.setenv("BUCKET", "gs://bucket")
    monkeypatch.setenv("FOLDER", "folder")
    location = locate(written, "key", run_name="my run")
    assert (str(location), location.local, is_url(str(location))) == (shown or written, None, True)
    assert {(location / "b/c").parent.parent, locate(location, "key")} == {location}
    assert (location / "b/c").name == "c" and location < location / "b"


def test_paths(tmp_path):
    assert locate("a/{run_name}/../b", "key", run_name="x").local == Path.cwd() / "a" / "b"
    assert locate((tmp_path / "a b").as_uri(), "key") == locate(tmp_path, "key") / "/a b"
    assert locate("/s3/bucket/a", "key").local == Path("/s3/bucket/a")
    assert not any(map(is_url, ["a/b", "runs/a", "runs:1", tmp_path]))
    with pytest.raises(StorageError, match="leads out of"):
        locate(tmp_path, "key") / "a/../../b"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("s4://bucket", "unknown scheme s4://. Choose from: .*s3"),
        ("s3:///a", "names no bucket"),
        (Path("s3://bucket/a"), "starts with s3://"),
        (" https://user:hunter2@host", "neither a path nor a URL"),
        ("s3://id:hunter2/x@bucket/a", "holds credentials"),
        ("az://container/a?sv=1&sig=hunter2", "holds credentials"),
        ("https://user:hunter2/x@host/a", "Percent-encode"),
        ("ftp://user:hunter2/x@host/a", "no valid host"),
        ("s3://bucket/$NOT_SET", r"\$NOT_SET, which is not set"),
        ("s3://bucket/{runname}", "Did you mean 'run_name'"),
        ("s3://bucket/../a", "Write the path out"),
        ("dbfs:/FileStore/a", "must start with dbfs:/Volumes"),
    ],
)
def test_mistakes(written, message, installed):
    with pytest.raises(ConfigError, match=f"^save_folder: .*{message}") as caught:
        locate(written, "save_folder", run_name="x")
    assert "hunter2" not in str(caught.value)


def test_a_missing_client_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    with pytest.raises(ConfigError, match=r"^key: needs adlfs. Run: pip install 'jcomposer\[azure\]'$"):
        locate("azure://container", "key")


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("at https://user:pass@host/a?sig=x&se=1, then", "at https://host/a, then"),
        ("'https://token@host:443/a?token'", "'https://host:443/a'"),
        ("s3://id:se/cr+et@bucket/a and ftp://me:p@ss@host", "s3://bucket/a and ftp://host"),
        ("with url: /a?X-Amz-Signature=x (Caused by", "with url: /a (Caused by"),
        ("az://container@account/a?sv=1&sig=x", "az://container@account/a"),
        ("oci://bucket@namespace/a?b or http://host:9000/a@b. Did you mean 'c'?", None),
    ],
)
def test_redact(text, redacted):
    assert redact(text) == (redacted or text)


def test_it_loads_without_jax_or_any_client():
    script = "import sys, jcomposer.storage as s; s.locate('.', 'key').names(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True).split()
    assert not {"jax", "fsspec", "botocore", "aiohttp", "mlflow"} & set(loaded)


@pytest.mark.parametrize(("key_file", "token"), [("key.json", "google_default"), ("", None)])
def test_gcs_is_not_left_to_pass_over_a_key_file(key_file, token, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key_file)
    monkeypatch.setattr(GCS, "_kind", lambda self: dict)
    assert GCS("gs", "bucket").connect().get("token") == token
