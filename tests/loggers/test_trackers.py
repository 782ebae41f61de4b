"""Each tracker through its real client, and read back. Nothing leaves the loopback interface."""

import base64
import gzip
import io
import json
import logging
import os
import socket
import struct
import sys
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from werkzeug import Request, Response

import jcomposer
from jcomposer.checkpoint import open_checkpoint
from jcomposer.loggers import CometMLLogger, MLFlowLogger
from tests.loggers.support import IMAGES, KEY, MASK, NAME, ROWS, config, in_a_process, record
from tests.storage.conftest import free_port, serving
from tests.stores import OFFLINE, Server, use_environment
from tests.support import finish, python

pytestmark = pytest.mark.slow

LOSS, ACCURACY = "loss/train/total", "metrics/eval/accuracy"
WANDB_SETTINGS = {"x_disable_stats": True, "x_disable_machine_info": True}  # they may look for a cloud's metadata


@pytest.fixture(autouse=True)
def _no_accounts(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "NEPTUNE_", "COMET_"))]:
        monkeypatch.delenv(name)
    nowhere = f"http://127.0.0.1:{free_port()}"
    use_environment(
        monkeypatch,
        HOME=str(tmp_path),
        WANDB_BASE_URL=nowhere,
        WANDB_ERROR_REPORTING="false",
        COMET_URL_OVERRIDE=f"{nowhere}/clientlib/",
        COMET_ERROR_TRACKING_ENABLE="false",
        COMET_DISABLE_AUTO_LOGGING="1",
    )


def train(logger, variables=None, status=0, **changes):
    """The lines that it printed, but for the trainer's usual ones."""
    ended, output = in_a_process(variables, loggers=[logger], **changes)
    assert ended == status, output
    assert {path.name for path in Path().iterdir()} <= {"run", "note.txt", "tensorboard_logs", ".neptune"}
    assert not list(Path("..").glob("<*"))
    return [line for line in output.splitlines() if not line.startswith(("Resuming from", "Took ", "Hint: ", "  "))]


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def test_tensorboard_holds_each_step_once_after_a_kill():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data as parse

    train("tensorboard", {"KILL_AT": "8", "KILL_AFTER": "5"}, status=-9)
    (folder,) = Path("tensorboard_logs").glob("*/*")
    assert EventAccumulator(str(folder)).Reload().Scalars(LOSS)[-1].step == 8
    assert train("tensorboard") == []
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0, "images": 0, "text": 0}).Reload()

    def read(tag):
        return [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in events.Tensors(tag)]

    for key in (LOSS, ACCURACY, KEY):
        assert read(key) == record(key)
    assert [step for step, _ in read("Images/Train/truth/0")] == [3, 7]
    np.testing.assert_array_equal(pixels(read("Images/Train/1")[0][1][2]), IMAGES[1])
    assert read("a/table")[0][1][1] == [b"<pre>&lt;script&gt;</pre>", b"<pre>1</pre>"]
    hparams = parse(events.SummaryMetadata("_hparams_/session_start_info").plugin_data.content).hparams
    assert hparams["batch_size"].number_value == 8


def test_tensorboard_keeps_an_evaluation_before_the_fit_and_a_restarted_run_apart():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    trainer = jcomposer.Trainer(config(loggers=["tensorboard"], callbacks=[]))
    trainer.eval()
    trainer.fit()
    (folder,) = Path("tensorboard_logs").glob("*/*")
    events = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    assert [event.step for event in events.Tensors(ACCURACY)] == [0, 5, 10]
    jcomposer.train(config(loggers=["tensorboard"], callbacks=[]), restart=True)
    assert len(list(Path("tensorboard_logs").glob("*/*"))) == 2


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, with records that may span them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 2**15) < 7:
            at += left
        size, kind = struct.unpack_from("<HB", data, at + 4)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def test_wandb_offline():
    logger = {"wandb": {"project": "p", "log_artifacts": True}}
    logger["wandb"]["init_kwargs"] = {"mode": "offline", "settings": WANDB_SETTINGS}
    assert train(logger, {"PAUSE_AT": "5"}) == train(logger) == []
    assert "already ended" in train(logger)[0]
    files = sorted(Path("run/logs/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2
    records = [each for file in files for each in wandb_records(file)]

    def of(kind):
        return [getattr(each, kind) for each in records if each.HasField(kind)]

    def values(items):
        return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}

    assert {(run.run_id, run.display_name, run.project) for run in of("run")} == {(run_id(), NAME, "p")}
    rows = {row["_step"]: row for row in (values(history.item) for history in of("history"))}
    for key in (LOSS, ACCURACY, KEY):
        assert [(step, row[key]) for step, row in rows.items() if key in row] == record(key)
    assert any(values(each.update).get("batch_size") == 8 for each in of("config"))
    media = files[0].parent / "files"
    assert json.loads((media / rows[3]["a/table.path"]).read_text())["data"] == ROWS
    np.testing.assert_array_equal(pixels((media / rows[3]["Images/Train.filenames"][1]).read_bytes()), IMAGES[1])
    mask = rows[3]["Images/Train.all_masks"][1]["truth"]["path"]
    np.testing.assert_array_equal(pixels((media / mask).read_bytes()), MASK[1])
    models = [artifact for artifact in of("artifact") if artifact.type == "model"]
    assert [set(model.aliases) for model in models] == [{"latest", "ep1-ba5"}, {"latest", "ep2-ba10"}]
    for entry in models[0].manifest.contents:
        Path("fetched", entry.path).parent.mkdir(parents=True, exist_ok=True)
        Path("fetched", entry.path).write_bytes(Path(entry.local_path).read_bytes())
    open_checkpoint("fetched").verify()
    notes = [artifact.manifest.contents[0] for artifact in of("artifact") if artifact.type == "file"]
    assert [Path(note.local_path).read_text() for note in notes] == ["step 3", "step 7"]


def wandb_stand_in(rows, is_up, deleted=(), status=409):
    """It knows the run's last step from the `rows` that it was sent."""

    @Request.application
    def service(request):
        body = json.loads(gzip.decompress(request.data) if request.content_encoding else request.data or b"{}")
        if request.path.endswith("file_stream"):
            is_up.wait(150)
            rows.extend(map(json.loads, body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])))
            return Response("{}")
        run = {"id": "1", "name": body.get("variables", {}).get("name"), "displayName": "d", "config": "{}"}
        if run["name"] in deleted and "upsertBucket" in body["query"]:
            problem = f"run {run['name']} was previously created and deleted; try a new run id"
            return Response(json.dumps({"errors": [{"message": problem}]}), status)
        run |= {"project": {"name": "p", "entity": {"name": "e"}}, "wandbConfig": '{"t": 1}', "summaryMetrics": "{}"}
        run |= {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"}
        run |= {"historyTail": json.dumps(list(map(json.dumps, rows[-1:])))}
        data = {"upsertBucket": {"bucket": run}, "model": {"bucket": run if rows else None}}
        data["createRunFiles"] = {"runID": "1", "uploadHeaders": [], "files": []}
        return Response(json.dumps({"data": data | {"viewer": {"id": "1", "entity": "e", "username": "u"}}}))

    server = Server(service)
    return server, {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "d" * 40}


@pytest.mark.parametrize("status", [409, 410])
def test_wandb_sends_the_whole_history_again_once_its_run_was_deleted(status):
    rows, is_up, deleted = [], threading.Event(), []
    server, variables = wandb_stand_in(rows, is_up, deleted, status)
    logger = {"wandb": {"project": "p", "entity": "e", "init_kwargs": {"settings": WANDB_SETTINGS}, "timeout": 12}}
    is_up.set()
    train(logger, variables | {"PAUSE_AT": "3"}, callbacks=["tests.loggers.support:Ends"])
    rows.clear(), deleted.append(run_id())
    said = train(logger, variables, callbacks=["tests.loggers.support:Ends"])
    server.stop()
    assert said == [f"Weights & Biases: {server.url}/e/p/runs/{run_id()}-2"]
    assert [(row["_step"], row[LOSS]) for row in rows] == record(LOSS)


def test_wandb_online_resumes_and_gives_up_on_a_server_that_stalls():
    rows, is_up = [], threading.Event()
    server, variables = wandb_stand_in(rows, is_up)
    logger = {"wandb": {"project": "p", "entity": "e", "init_kwargs": {"settings": WANDB_SETTINGS}}}
    is_up.set()
    assert train(logger, variables | {"PAUSE_AT": "3"}, callbacks=["tests.loggers.support:Ends"]) == [
        f"Weights & Biases: {server.url}/e/p/runs/{run_id()}"
    ]
    del rows[-1]  # as a kill would lose it
    train(logger, variables, callbacks=["tests.loggers.support:Ends"])
    assert [(row["_step"], row[LOSS]) for row in rows] == record(LOSS)

    is_up.clear()
    output = "\n".join(train(logger, variables, callbacks=[], run_dir="run/stalled"))
    is_up.set()
    server.stop()
    assert (output.count("has a problem"), output.count("wandb sync")) == (1, 1)


def test_each_process_has_a_file_and_on_request_a_tracker():
    loggers = ["file", {"tensorboard": {"rank_zero_only": False}}]
    job = {"model": "mlp", "train_dataset": "digits", "batch_size": 64, "max_duration": "2ba", "run_name": "run"}
    Path("job.yaml").write_text(json.dumps(job | {"loggers": loggers}))
    finish(python("-m", "jcomposer", "launch", "-n", "2", "--", "train", "job.yaml"))
    for rank in (0, 1):
        assert f"[metric][batch=2]: {LOSS}" in Path(f"runs/run/logs/rank{rank}.txt").read_text()
        assert list(Path(f"tensorboard_logs/run-rank{rank}").iterdir())


def run_id():
    return open_checkpoint("run").manifest.start["id"]


def test_neptune_offline():
    logger = {"neptune": {"mode": "offline", "upload_checkpoints": True, "api_token": "hunter2-token", "tags": ["t"]}}
    assert train(logger, {"PAUSE_AT": "5"}) == train(logger) == []
    assert "hunter2" not in Path("run/config.yaml").read_text()
    fields = {}
    for file in sorted(Path(".neptune/offline").glob("*/data-*.log"), key=lambda file: file.stat().st_mtime):
        for operation in (json.loads(line)["obj"] for line in file.read_text().splitlines()):
            fields.setdefault("/".join(operation["path"]), []).append(operation | {"folder": file.parent})

    def series(field):
        return [(point["step"], point["value"]) for each in fields[f"training/{field}"] for point in each["values"]]

    def content(operation):
        return (operation["folder"] / "upload_path" / operation["tmp_file_name"]).read_bytes()

    for key in (LOSS, ACCURACY, KEY):
        assert series(f"metrics/{key.replace('//', '/')}") == record(key)
    assert [each["value"] for each in fields["training/run_id"]] == [run_id()] * 2
    assert fields["sys/name"][0]["value"] == NAME
    assert fields["training/hyperparameters/batch_size"][0]["value"] == 8
    np.testing.assert_array_equal(pixels(base64.b64decode(series("images/Images/Train/1")[0][1]["data"])), IMAGES[1])
    assert json.loads(content(fields["training/tables/a/table/7"][0]))[0] == {"text": "<script>", "number": 1}
    assert content(fields["training/files/notes/note.txt"][-1]) == b"step 7"
    for field in (field for field in fields if field.startswith("training/checkpoints/5/")):
        Path(field).parent.mkdir(parents=True, exist_ok=True)
        Path(field).write_bytes(content(fields[field][0]))
    open_checkpoint("training/checkpoints/5").verify()


def test_comet_offline():
    logger = {"comet": {"project_name": "p", "upload_checkpoints": True, "exp_kwargs": {"online": False}}}
    assert train(logger, {"PAUSE_AT": "5"}) == train(logger) == []
    archives = [zipfile.ZipFile(file) for file in sorted(Path("run/logs/comet").iterdir(), key=os.path.getmtime)]
    assert len(archives) == 2
    assert len({json.loads(archive.read("experiment.json"))["offline_id"] for archive in archives}) == 1
    messages = [
        json.loads(line) | {"archive": archive} for archive in archives for line in archive.open("messages.json")
    ]

    def of(kind):
        return [message["payload"] | {"archive": message["archive"]} for message in messages if message["type"] == kind]

    metrics = [each["metric"] for each in of("metric_msg")]
    for key in (LOSS, ACCURACY, KEY):
        assert [(x["step"], x["metricValue"]) for x in metrics if x["metricName"] == key] == record(key)
    assert {"paramName": "batch_size", "paramValue": 8}.items() <= next(
        each["param"] for each in of("parameter_msg") if each["param"]["paramName"] == "batch_size"
    ).items()
    assert not of("cloud_details")
    uploads = [(each["additional_params"], each["archive"].read(each["file_path"])) for each in of("file_upload")]

    def uploaded(name):
        return {about["step"]: data for about, data in uploads if name in (about.get("fileName"), about.get("figName"))}

    np.testing.assert_array_equal(pixels(uploaded("Images_Train_1")[7]), IMAGES[1])
    assert uploaded("notes/note.txt") == {3: b"step 3", 7: b"step 7"}
    assert b"<script>,1" in uploaded("a_table.csv")[3]
    for about, data in uploads:
        if about.get("groupingName") == "checkpoint-5":
            Path("fetched", about["fileName"]).parent.mkdir(parents=True, exist_ok=True)
            Path("fetched", about["fileName"]).write_bytes(data)
    open_checkpoint("fetched").verify()


@pytest.fixture(scope="module")
def mlflow_url(tmp_path_factory):
    command = "mlflow server --host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///runs.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
        with serving(command, tmp_path_factory.mktemp("mlflow"), MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as url:
            yield url


@pytest.fixture
def client(mlflow_url, monkeypatch, request, _no_accounts):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_url)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    from mlflow import MlflowClient

    client = MlflowClient(mlflow_url)
    client.runs = lambda: client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])
    client.series = lambda run, key: sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, key))
    return client


def test_mlflow_goes_on_with_one_run_through_kills(client):
    logger = {"mlflow": {"flush_interval": 0.1, "upload_checkpoints": True, "log_duplicated_metric_every_n_steps": 0}}
    for step in ("4", "8"):  # the first comes before any checkpoint
        train(logger, {"KILL_AT": step, "KILL_AFTER": "25"}, status=-9)
        (run,) = client.runs()
        assert client.series(run, LOSS)[-1][0] == int(step)
    (found,) = train(logger, keep_last=2)
    assert run.info.run_id in found
    (run,) = client.runs()
    assert (run.info.status, run.info.run_name) == ("FINISHED", NAME)
    for key, name in {LOSS: LOSS, ACCURACY: ACCURACY, KEY: "__/_i_x/_/y__31m_"}.items():
        assert client.series(run, name) == record(key)
    assert (run.data.params["keep_last"], run.data.tags["keep_last"]) == ("1", "2")
    artifacts = Path(client.download_artifacts(run.info.run_id, "", "."))
    assert (artifacts / "notes/note.txt").read_text() == "step 7"
    assert json.loads((artifacts / "a/table.json").read_text())["data"][-2:] == [[7, *row] for row in ROWS]
    np.testing.assert_array_equal(pixels(next(artifacts.glob("images/*Train_1+step+7*.png")).read_bytes()), IMAGES[1])
    for step in (5, 10):
        open_checkpoint(f"runs:/{run.info.run_id}/checkpoints/{step}").verify()

    jcomposer.train(config(loggers=[logger], keep_last=2))
    assert [each.info.end_time for each in client.runs()] == [run.info.end_time]
    jcomposer.train(config(loggers=[logger]), restart=True)
    assert len(client.runs()) == 2


@pytest.mark.parametrize("synchronous", [False, True])
def test_mlflow_s_options(client, monkeypatch, synchronous):
    options = {"rename_metrics": {LOSS: "loss"}, "ignore_metrics": ["time/*"], "ignore_hyperparameters": ["*_version"]}
    options |= {"run_name": "it's", "run_group": "g", "tags": {"a": 1}, "log_duplicated_metric_every_n_steps": 4}
    monkeypatch.setenv("FAIL_AT", "9")
    with pytest.raises(ZeroDivisionError):
        jcomposer.train(config(loggers=[{"mlflow": options | {"synchronous": synchronous}}]))
    (run,) = client.runs()
    assert run.info.status == "FAILED"
    assert {"run_group": "g", "a": "1", "run_name": "it's"}.items() <= run.data.tags.items()
    assert client.series(run, "loss") == record(LOSS)
    assert [step for step, _ in client.series(run, "lr")] == [1, 5, 9]
    assert not [key for key in [*run.data.metrics, *run.data.params] if "time/" in key or "_version" in key]

    monkeypatch.delenv("FAIL_AT")
    jcomposer.train(config(loggers=[{"mlflow": {"run_name": "it's", "resume": True}}], run_dir="another"))
    assert [each.info.status for each in client.runs()] == ["FINISHED"]


def test_mlflow_s_system_metrics_outlast_an_outage(client, monkeypatch):
    import mlflow

    get_run, failed = mlflow.MlflowClient.get_run, []

    def failing_once(self, run_id):
        if threading.current_thread().name == "SystemMetricsMonitor" and not failed:
            failed.append(threading.current_thread())
            raise ConnectionError
        return get_run(self, run_id)

    def has_them():
        return any(key.startswith("system/") for run in client.runs() for key in run.data.metrics)

    class Wait(jcomposer.Callback):
        def batch_end(self, run):
            for _ in range(20):
                time.sleep(0 if has_them() else 0.1)

    monkeypatch.setattr(mlflow.MlflowClient, "get_run", failing_once)
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.05")
    jcomposer.train(config(loggers=[{"mlflow": {"synchronous": True}}]) | {"callbacks": [Wait()]})
    assert failed
    assert has_them()


def test_mlflow_gets_what_it_missed_and_registers_models(client, monkeypatch, capsys):
    from transformers import GPT2Config, GPT2LMHeadModel

    monkeypatch.setenv("PAUSE_AT", "5")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.05")
    with pytest.warns(jcomposer.JComposerWarning, match="MLFlowLogger has a problem") as caught:
        jcomposer.train(config(loggers=[{"mlflow": {"tracking_uri": f"http://127.0.0.1:{free_port()}"}}]))
    assert len(caught) == 1
    assert "5 step(s) of metrics" in capsys.readouterr().err
    logger = MLFlowLogger(model_registry_prefix="a.b")
    jcomposer.train(config(loggers=[logger]))
    (run,) = client.runs()
    assert client.series(run, LOSS) == record(LOSS)
    assert any(key.startswith("system/") for key in run.data.metrics)

    from transformers import AutoTokenizer

    from jcomposer.data.language.tokenizer import load_tokenizer

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=300))
    model.config.save_pretrained("tokenizer")
    load_tokenizer("bytes").save(Path("tokenizer"))
    parts = {"model": model, "tokenizer": AutoTokenizer.from_pretrained("tokenizer")}
    uri = logger.log_model("transformers", transformers_model=parts, task="text-generation", pip_requirements=[])
    versions = [logger.register_model_with_run_id(uri, "m", tags={"k": "v"}), logger.register_model(uri, "m")]
    assert [(x.name, x.version, x.run_id) for x in versions] == [("a.b.m", n, run.info.run_id) for n in "12"]
    assert client.get_model_version("a.b.m", "1").tags == {"k": "v"}
    assert "model/MLmodel" in [each.path for each in client.list_artifacts(run.info.run_id, "model")]


def test_mlflow_takes_databricks_settings_from_the_environment(mlflow_url, client):
    """The workspace is a stand-in, which names the user and passes the rest on to the MLflow server."""
    import requests

    tokens = set()

    @Request.application
    def workspace(request):
        if request.path.endswith("/scim/v2/Me"):
            return Response(json.dumps({"userName": "ada@example.com"}))
        if not request.path.startswith("/api/2.0/mlflow/"):
            return Response("{}", 404)
        tokens.add(request.headers["Authorization"])
        headers = {"Content-Type": "application/json"}
        answer = requests.request(request.method, mlflow_url + request.full_path, data=request.data, headers=headers)
        return Response(answer.content, answer.status_code)

    server = Server(workspace)
    variables = {"DATABRICKS_HOST": server.url, "DATABRICKS_TOKEN": "dummy-token", "MLFLOW_TRACKING_URI": ""}
    train({"mlflow": {"experiment_name": "mine"}}, OFFLINE | variables, callbacks=[])
    server.stop()
    (run,) = client.search_runs([client.get_experiment_by_name("/Users/ada@example.com/mine").experiment_id])
    assert client.series(run, LOSS) == record(LOSS)
    assert tokens == {"Bearer dummy-token"}


@pytest.mark.parametrize("refuses", [False, True])
@pytest.mark.parametrize("name", ["wandb", "mlflow", "neptune", "comet"])
def test_a_server_that_never_answers_holds_up_neither_the_run_nor_the_exit(name, refuses):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url, secret = f"http://127.0.0.1:{free_port() if refuses else silent.getsockname()[1]}", "d" * 40
        token = base64.b64encode(json.dumps({"api_address": url, "api_url": url, "api_key": secret}).encode()).decode()
        variables = {"WANDB_BASE_URL": url, "WANDB_API_KEY": secret, "COMET_URL_OVERRIDE": f"{url}/clientlib/"}
        options = {
            "wandb": {"init_kwargs": {"settings": WANDB_SETTINGS}},
            "mlflow": {"tracking_uri": url},
            "neptune": {"project": "a/b", "api_token": token},
            "comet": {"exp_kwargs": {"api_key": secret}},
        }
        output = "\n".join(train({name: options[name] | {"timeout": 25}}, variables))
        silent.setblocking(False)
        if not refuses:
            silent.accept()[0].close()  # the client did get as far as waiting
    assert (output.count("has a problem"), output.count("\n")) == (1, 1), output
    assert "10 step(s) of metrics" in output
    assert open_checkpoint("run").manifest.step == 10
    for text in [output, *(file.read_text() for file in Path("run").rglob("*") if file.suffix in (".yaml", ".json"))]:
        assert secret not in text
        assert token not in text


def script(*lines):
    start = "import jcomposer, sys; from tests.loggers.support import config, stay_on_loopback; stay_on_loopback()"
    finish(python("-c", "\n".join([start, *lines]), variables={"PYTHONPATH": str(Path(__file__).parents[2])}))


def test_wandb_logs_to_a_script_s_open_run_and_leaves_it_open():
    script(
        f"import wandb; run = wandb.init(mode='offline', settings={WANDB_SETTINGS})",
        "jcomposer.train(config(loggers=['wandb'], callbacks=[]))",
        "run.log({'afterwards': 1}); run.finish()",
    )
    (file,) = Path().rglob("offline-run-*/*.wandb")
    keys = [".".join(item.nested_key) or item.key for each in wandb_records(file) for item in each.history.item]
    assert (keys.count(LOSS), keys.count("afterwards")) == (10, 1)


def test_comet_logs_to_a_script_s_open_experiment_and_keeps_long_keys_apart():
    script(
        "import comet_ml",
        "settings = comet_ml.ExperimentConfig(offline_directory='own', log_env_details=False)",
        "experiment = comet_ml.start(online=False, experiment_config=settings)",
        "class Long(jcomposer.Callback):",
        "    def fit_start(self, run): run.log({'k' * 100 + end: 1 for end in 'ab'})",
        "jcomposer.train(config(loggers=['comet'], callbacks=[Long()]))",
        "experiment.log_metric('afterwards', 1); experiment.end()",
    )
    (archive,) = map(zipfile.ZipFile, Path("own").iterdir())
    messages = [each for each in map(json.loads, archive.open("messages.json")) if each["type"] == "metric_msg"]
    keys = [each["payload"]["metric"]["metricName"] for each in messages]
    assert (keys.count(LOSS), keys.count("afterwards"), len({key for key in keys if "kkk" in key})) == (10, 1, 2)


def test_comet_s_word_of_lost_data_reaches_the_user(capsys):
    from comet_ml import logging_messages as said

    class Outage(jcomposer.Callback):
        def fit_end(self, run):
            log = logging.getLogger("comet_ml.streamer")
            log.warning("Some advice")
            log.warning(said.FALLBACK_STREAMER_ONLINE_FAILED_ARCHIVE_UPLOAD_MESSAGE, "rest.zip")
            log.warning(said.EXPERIMENT_THROTTLED, "")

    logger = CometMLLogger(exp_kwargs={"online": False})
    logger.background = False
    with pytest.warns(jcomposer.JComposerWarning, match="has been throttled"):
        jcomposer.train(config(loggers=[logger], callbacks=[Outage()]))
    assert "comet upload --force-reupload rest.zip" in capsys.readouterr().err
