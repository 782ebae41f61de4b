"""MLflow's experiments, runs and registered models."""

import os
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..utils.errors import JComposerError, require

__all__ = ["RUN_ID", "STEP", "MLFlowModels", "find_or_create_run"]

RUN_ID = "jcomposer.run_id"  # the tag by which a resumed run finds its own
STEP = "jcomposer.step"  # the last one whose metrics were sent

_SECONDS_TO_CREATE = 60


def find_or_create_run(client: Any, experiment_name: str | None, tags: Mapping[str, Any], *, by_name: bool) -> Any:
    """It is marked as running, and gets the tags."""
    from mlflow.entities import RunTag

    if not (run_id := os.environ.get("MLFLOW_RUN_ID")):
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or _experiment(client, experiment_name)
        found = client.search_runs([experiment], f"tags.`{RUN_ID}` = '{tags[RUN_ID]}'", max_results=1)
        found = found or (by_name and _named(client, experiment, tags["run_name"]))
        if not found:
            return client.create_run(experiment, tags={k: str(v) for k, v in tags.items()}, run_name=tags["run_name"])
        run_id = found[0].info.run_id
    client.update_run(run_id, status="RUNNING")
    client.log_batch(run_id, tags=[RunTag(key, str(value)) for key, value in tags.items()], synchronous=True)
    return client.get_run(run_id)


def _named(client: Any, experiment: str, name: str) -> list[Any]:
    """Newest first. A filter has no way to escape a quote, so there it matches any character."""
    pattern = "".join("_" if c in "'\"\\" or not c.isprintable() else c for c in name)
    runs = client.search_runs([experiment], f"tags.run_name LIKE '{pattern}'", order_by=["start_time DESC"])
    return [run for run in runs if run.data.tags["run_name"] == name]


def _experiment(client: Any, name: str | None) -> str:
    from mlflow.exceptions import MlflowException

    name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "my-mlflow-experiment"
    on_databricks = os.environ.get("DATABRICKS_TOKEN") and client.tracking_uri.startswith("databricks")
    if on_databricks and not name.startswith(("/Users/", "/Shared/")):
        from databricks.sdk import WorkspaceClient

        name = f"/Users/{WorkspaceClient().current_user.me().user_name}/{name.strip('/')}"
    if not client.get_experiment_by_name(name):
        try:
            return client.create_experiment(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another process was quicker
                raise
    return client.get_experiment_by_name(name).experiment_id


class MLFlowModels:
    """The calls of `MLFlowLogger` that are the user's to make. They wait for the server, and raise its faults."""

    def __init__(self, tracking_uri: str | Path | None, registry_uri: str | None, prefix: str) -> None:
        is_complete = registry_uri != "databricks-uc" or (prefix.count(".") == 1 and all(prefix.split(".")))
        require(is_complete, "model_registry_prefix", "must be catalog.schema, for databricks-uc.")
        self._tracking_uri, self._registry_uri, self._prefix = tracking_uri, registry_uri, prefix
        self._created, self._mlflow_id = threading.Event(), ""

    @property
    def mlflow_run_id(self) -> str:
        if not self._created.wait(_SECONDS_TO_CREATE):
            raise JComposerError("The MLflow run does not exist yet. It is created once training has begun.")
        return self._mlflow_id

    def register_model(
        self, model_uri: str, name: str, await_registration_for: int = 300, tags: dict[str, Any] | None = None
    ) -> Any:
        """A new version of the model `<prefix>.<name>`, which is created if need be."""
        return self._register(model_uri, name, None, await_registration_for, tags)

    def register_model_with_run_id(
        self, model_uri: str, name: str, await_creation_for: int = 300, tags: dict[str, Any] | None = None
    ) -> Any:
        """As `register_model`, with the version tied to this run."""
        return self._register(model_uri, name, self.mlflow_run_id, await_creation_for, tags)

    def save_model(self, flavor: str, **arguments: Any) -> None:
        """Calls `mlflow.transformers.save_model`."""
        if flavor != "transformers":
            raise JComposerError(f"The only flavor is 'transformers', not {flavor!r}.")
        import mlflow.transformers

        mlflow.transformers.save_model(**arguments)

    def log_model(self, flavor: str, artifact_path: str = "model", **arguments: Any) -> str:
        """Saves it as an artifact of this run. Returns the URI to register."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_model(flavor, path=f"{folder}/model", **arguments)
            self._connect().log_artifacts(self.mlflow_run_id, f"{folder}/model", artifact_path)
        return f"runs:/{self.mlflow_run_id}/{artifact_path}"

    def _connect(self) -> Any:
        from mlflow import MlflowClient

        uri = self._tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        uri = uri or ("databricks" if os.environ.get("DATABRICKS_TOKEN") else None)
        return MlflowClient(uri and str(uri), self._registry_uri)

    def _register(self, uri: str, name: str, run_id: str | None, seconds: int, tags: dict[str, Any] | None) -> Any:
        from mlflow.exceptions import MlflowException

        client, name = self._connect(), f"{self._prefix}.{name}" if self._prefix else name
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
                raise
        if uri.startswith("runs:/"):  # MLflow would look it up on the process's default server
            source_run, _, path = uri.removeprefix("runs:/").partition("/")
            uri, run_id = f"{client.get_run(source_run).info.artifact_uri}/{path}", run_id or source_run
        return client.create_model_version(name, uri, run_id, tags, await_creation_for=seconds)
