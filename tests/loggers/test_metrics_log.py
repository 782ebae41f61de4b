"""The run folder's record, and what loggers are handed, through kills, resumes and restarts."""

import json
import shutil
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jcomposer
from jcomposer.checkpoint import open_checkpoint
from jcomposer.config import load
from jcomposer.config.resolve import resolve
from jcomposer.loggers.media import Media, as_rows, safe_name
from jcomposer.loggers.pictures import as_images, as_masks
from jcomposer.parallel import World
from jcomposer.trainer.folder import RunFolder
from tests.loggers.support import IMAGES, MASK, config
from tests.support import finish, python, saved_steps


class Tracker(jcomposer.Logger):
    """Starts on the uploads only when it is told to."""

    def __init__(self):
        self.ids, self.outcomes, self.files, self.checkpoints, self.may_upload = [], [], [], [], threading.Event()

    def begin(self, run):
        self.ids.append(run.id)
        ignored = shutil.ignore_patterns("*.*l", "*.tmp")  # a draft may be renamed meanwhile
        shutil.copytree("run/logs", "as-a-kill-leaves-it", dirs_exist_ok=True, ignore=ignored)

    def log_file(self, path, name, step):
        self.may_upload.wait(30)
        self.files.append((name, path.read_text()))

    def log_checkpoint(self, folder, step):
        open_checkpoint(folder).verify()
        self.checkpoints.append(step)

    def end(self, outcome):
        self.outcomes.append(outcome)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def media(folder):
    files = (path for kind in ("tables", "images") for path in Path(folder, kind).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in files}


def of_steps(*steps):
    images = {f"images/Images_Train/{s}-{i}{mask}.png" for s in steps for i in (0, 1) for mask in ("", "-truth")}
    return images | {f"tables/a_table/{step}.jsonl" for step in steps}


def test_the_life_of_a_run(monkeypatch):
    tracker, users_own = Tracker(), "images/cat/7-0.png"
    tracker.may_upload.set()
    Path("run", users_own).parent.mkdir(parents=True)
    Path("run", users_own).touch()

    def train(variable, step, **options):
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(step))
            jcomposer.train(config(loggers=[tracker, "file"]), **options)

    with pytest.raises(ZeroDivisionError):
        train("FAIL_AT", 4)
    shutil.copytree("as-a-kill-leaves-it", "run/logs", dirs_exist_ok=True, ignore=shutil.ignore_patterns("rank*"))
    with pytest.raises(ZeroDivisionError):
        train("FAIL_AT", 8)
    assert media("run") == of_steps(3, 7) | {users_own}
    first_times = lines("run/logs/timing.jsonl")
    with Path("run/logs/timing.jsonl").open("a") as file:
        file.write('{"step": 9, "sec')

    train("PAUSE_AT", 6)
    assert media("run") == of_steps(3) | {users_own}
    times = lines("run/logs/timing.jsonl")
    assert [row["step"] for row in times] == [row["step"] for row in lines("run/metrics.jsonl")]
    times = times[:6]  # a pause adds a line for its evaluation
    assert times[:5] == first_times[:5]
    assert all(np.diff([row[key] for row in times]).min() > 0 for key in ("seconds", "time"))
    assert times[-1]["seconds"] == pytest.approx(open_checkpoint("run").manifest.clock["seconds"], abs=1e-5)
    assert lines("run/tables/a_table/3.jsonl")[0] == {"text": "<script>", "number": 1}
    np.testing.assert_array_equal(Image.open("run/images/Images_Train/3-1.png"), IMAGES[1])
    tinted = np.asarray(Image.open("run/images/Images_Train/3-1-truth.png"))
    np.testing.assert_array_equal((tinted != IMAGES[1]).any(-1), MASK[1] > 0)
    assert Path("run/logs/rank0.txt").read_text().count("[metric][batch=1]: loss/train/total") == 2

    train("PAUSE_AT", 1, restart=True)
    assert (media("run"), media("run.old1")) == ({users_own}, of_steps(3))
    assert lines("run.old1/logs/timing.jsonl")[:6] == times
    assert Path("run/logs/rank0.txt").read_text().count("loss/train/total") == 1
    for folder in ("run", "run.old1"):
        environment = json.loads(Path(folder, "logs/environment.json").read_text())
        assert {
            "jax_version": jax.__version__,
            "model/mlp/hidden": [8],
            "num_devices": 1,
        }.items() <= environment.items()
    assert [tracker.ids.index(each) for each in tracker.ids] == [0, 0, 0, 3]
    assert tracker.outcomes == ["failed", "failed", "paused", "paused"]
    assert tracker.checkpoints == [5, 6, 1]


def test_uploads_outlast_retention_and_a_finished_run_contacts_no_tracker():
    class Release(jcomposer.Callback):
        def fit_end(self, run):
            assert saved_steps("run") == [10]
            tracker.may_upload.set()

    tracker = Tracker()
    settings = config(loggers=[tracker])
    settings["callbacks"].append(Release())
    trainer = jcomposer.Trainer(settings)
    trainer.fit()
    assert tracker.checkpoints == [5, 10]
    assert tracker.files == [("notes/note.txt", "step 3"), ("notes/note.txt", "step 7")]
    assert not Path("run/.logging").exists()
    trainer.fit()
    assert tracker.outcomes == ["finished"]
    trainer.eval()
    assert (tracker.outcomes, len(set(tracker.ids))) == (["finished"] * 2, 1)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../../x", "/etc/x", "a\\b", "\x1b[2J\x9b\u202e\n", "é" * 300, "\udc80"]
)
def test_a_name_stays_one_printable_part_of_a_path(name):
    Path("run").mkdir()
    Media(Path("run")).add_table(name, ["a"], [[1]], 1)
    assert media("run") == {f"tables/{safe_name(name)}/1.jsonl"}
    assert safe_name(name).isprintable()
    assert lines("run/logs/media.jsonl")[0]["name"] == name


def test_a_run_s_name_stays_one_printable_part_of_its_folder():
    settings = load({"run_name": "../a\x1b[2J\x9b\u202e"})
    assert RunFolder.of(settings, settings.run_name, World()).path == Path.cwd() / "runs" / ".._a_[2J__"


def test_names_that_look_alike_on_disk_keep_their_own_files():
    files = Media(Path())
    for name in ("a/b", "a_b", "A_b", "a/b"):
        files.add_table(name, ["name"], [[name]], 1)
    assert sorted(lines(file)[0]["name"] for file in media(".")) == ["A_b", "a/b", "a_b"]


def test_images_and_cells_of_any_type():
    def grey(values, dtype):
        return as_images("x", jnp.asarray(values, dtype).reshape(1, 1, -1, 1)).ravel().tolist()

    assert grey([0, 0.25, 1, np.nan], jnp.bfloat16) == [0, 64, 255, 0]
    assert grey([-2, -1, 2], jnp.float32) == [0, 64, 255]
    assert grey([0, 7], jnp.int32) == [0, 7]
    row = [jnp.float32(0.5), np.arange(2), np.nan, Path("p")]
    assert as_rows("x", "abcd", [row]) == [[0.5, [0, 1], None, "p"]]
    for wrong, problem in [
        (lambda: as_images("x", np.zeros((2, 3, 8, 8))), r"count, height, width.*\[2, 3, 8, 8\]"),
        (lambda: as_masks("x", {"m": np.zeros((2, 6, 5))}, IMAGES), "integer classes"),
        (lambda: as_rows("x", ["a", "b"], [[1]]), "a value for each"),
    ]:
        with pytest.raises(jcomposer.JComposerError, match=problem):
            wrong()


def test_secrets_stay_out_of_the_written_config_and_of_errors():
    loggers = [
        {"neptune": {"api_token": "hunter2"}},
        {"comet": {"exp_kwargs": {"api_key": "hunter2", "experiment_key": "kept"}}},
        {"wandb": {"init_kwargs": {"settings": {"api_key": "hunter2"}}}},
        {"slack": {"slack_logging_api_key": "hunter2"}},
        {"mlflow": {"tracking_uri": "postgresql://me:hunter2@host/db"}},
        {"status": {"destination": "https://host/a?sig=hunter2", "token": "hunter2"}},
    ]
    written = resolve(load({"loggers": loggers}), ("loggers",)).written
    assert ("hunter2" in str(written), "kept" in str(written)) == (False, True)
    resolve(load(written), ("loggers",))
    with pytest.raises(jcomposer.ConfigError, match="exp_kwargs") as raised:
        resolve(load({"loggers": {"comet": {"exp_kwargs": [{"api_key": "hunter2"}]}}}), ("loggers",))
    assert "hunter2" not in str(raised.value)


@pytest.mark.long
def test_no_client_is_imported_until_it_is_used():
    script = "import sys, jcomposer.loggers; print(*sys.modules)"
    clients = {"tensorboard", "wandb", "mlflow", "neptune", "comet_ml", "slack_sdk", "databricks", "pandas"}
    assert not clients & set(finish(python("-c", script)).split())
