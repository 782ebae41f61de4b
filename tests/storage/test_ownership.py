"""Nothing replaces or deletes a file that it did not write."""

from pathlib import Path

import pytest

import jcomposer
from jcomposer import JComposerError, JComposerWarning, interop
from tests.support import StopAt, command, long, tiny

MINE = b"the only copy"
EXPORTING = {"callbacks": ["export_for_inference"]}


def write(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(MINE)


def holding(content):
    return sorted(str(path) for path in Path().rglob("*") if path.is_file() and path.read_bytes() == content)


def short(**changes):
    return tiny(max_duration="2ba", run_name="run") | changes


def mirror(destination):
    return {"callbacks": [{"run_directory_uploader": {"destination": destination}}]}


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("project/logs/environment.json", {"run_dir": "project"}),
        ("project/save_folder.txt", {"run_dir": "project"}),
        ("a.safetensors", {"callbacks": [{"export_for_inference": {"save_path": "a.safetensors"}}]}),
        ("models/ba2.tar", {"save_folder": "models", "save_filename": "ba{batch}.tar", "save_interval": "1ba"}),
        ("backup/config.yaml", mirror("backup")),
        ("status.json", {"loggers": [{"status": {"destination": "status.json"}}]}),
    ],
)
def test_a_run_is_refused_where_it_would_overwrite_a_file(file, settings):
    write(file)
    with pytest.raises(JComposerError, match=Path(file).name):
        jcomposer.train(short(**settings))
    assert holding(MINE) == [file]


@pytest.mark.parametrize(
    ("file", "aside", "settings"),
    [
        ("runs/run/model.safetensors", "runs/run/model.old1.safetensors", EXPORTING),
        ("models/2.x.tar", "models/2.old1.x.tar", {"save_folder": "models", "save_filename": "{batch}.x.tar"}),
    ],
)
def test_a_file_that_turns_up_during_the_run_is_set_aside(file, aside, settings):
    config = short(save_interval="1ba", **settings)
    jcomposer.train(config, callbacks=[*config.get("callbacks", []), StopAt(1)])
    write(file)
    with pytest.warns(JComposerWarning, match="to make room"):
        jcomposer.train(config)
    assert holding(MINE) == [aside] and Path(file).exists()


@pytest.mark.parametrize(
    ("name", "format"),
    [("a.safetensors", None), ("a.pt", None), long("a.pt2", None), long("a.onnx", None), long("a.tar.gz", "composer")],
)
def test_an_export_replaces_only_an_export(name, format):
    result = jcomposer.train(short(save_interval="1dur"))
    for _ in range(2):
        interop.export(result, name, format=format, verify=False)
    write(name)
    with pytest.raises(JComposerError, match="would be overwritten"):
        interop.export(result, name, format=format, verify=False)
    assert holding(MINE) == [name]


def test_an_export_spares_the_export_that_its_run_started_from():
    interop.export(jcomposer.train(short()), "start.safetensors", verify=False)
    tuned = jcomposer.train(short(run_name="tuned", load_path="start.safetensors"))
    with pytest.raises(JComposerError, match="the run started from"):
        interop.export(tuned, "start.safetensors", verify=False)


@pytest.mark.long
def test_an_export_to_a_folder_replaces_only_files_that_are_as_it_left_them():
    Path("text.txt").write_text("the cat sat on the mat. " * 20)
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 16}}
    result = jcomposer.train(short(model=model, train_dataset={"lm": {"files": "text.txt", "seq_len": 16}}))
    write("served/README.md")
    for _ in range(2):
        interop.export(result, "served", format="hf", verify=False)
    write("served/config.json")
    with pytest.raises(JComposerError, match=r"config\.json would be overwritten"):
        interop.export(result, "served", format="hf", verify=False)
    assert holding(MINE) == ["served/README.md", "served/config.json"]


@pytest.mark.long
def test_no_runs_export_is_lost_to_a_restart_or_to_another_run():
    jcomposer.train(short(**EXPORTING))
    first = Path("runs/run/model.safetensors").read_bytes()
    jcomposer.train(short(seed=1, **EXPORTING), restart=True)
    assert holding(first) == ["runs/run.old1/model.safetensors"]

    second = Path("runs/run/model.safetensors").read_bytes()
    with pytest.warns(JComposerWarning, match="to make room"):
        jcomposer.train(
            short(run_name="b", callbacks=[{"export_for_inference": {"save_path": "runs/run/model.safetensors"}}])
        )
    assert holding(second) == ["runs/run/model.old1.safetensors"]


@pytest.mark.long
def test_a_mirror_is_kept_for_the_run_that_made_it():
    for _ in range(2):
        jcomposer.train(short(**mirror("backup")))
        with pytest.raises(JComposerError, match="would be overwritten"):
            jcomposer.train(short(run_name="other", **mirror("backup")))
        Path("backup/.jcomposer-files.json").unlink()


def test_a_saved_copy_and_a_report_replace_only_their_own_kind(capsys):
    trainer = jcomposer.Trainer(short())
    trainer.fit()
    for _ in range(2):
        trainer.save_checkpoint("copy.tar.gz")
        assert command(capsys, "report", "runs/run")[0] == 0
    write("copy.tar.gz"), write("report.html")
    with pytest.raises(JComposerError, match="would be overwritten"):
        trainer.save_checkpoint("copy.tar.gz")
    assert command(capsys, "report", "runs/run")[0] == 2
    assert holding(MINE) == ["copy.tar.gz", "report.html"]


def test_a_runs_name_is_not_expanded_again(monkeypatch, capsys):
    monkeypatch.setenv("PRICE", "/elsewhere")
    run = jcomposer.train(short(run_name="..low$PRICE", save_interval="1dur", **EXPORTING)).run_dir
    assert (run / "model.safetensors").exists() and (run / "checkpoints/2").exists()
    assert [record.name for record in jcomposer.report.read_runs(["runs"])] == ["..low$PRICE"]
