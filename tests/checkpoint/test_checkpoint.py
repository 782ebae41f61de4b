"""The format, and what damage and full disks do."""

import errno
import json
import random
import shutil
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax.sharding import NamedSharding, PartitionSpec as P

import jcomposer
from jcomposer import JComposerError, JComposerWarning
from jcomposer.checkpoint import DamageError, open_checkpoint, pieces, writer
from jcomposer.checkpoint.manifest import Manifest
from jcomposer.cli import main
from jcomposer.parallel import make_layout
from jcomposer.storage import retries
from tests.support import StopAt, assert_close, assert_same_bits, points, saved_steps, tiny


def config(**changes):
    return tiny(save_interval="1ep", run_dir="run") | changes


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return jcomposer.train(config(run_dir=tmp_path_factory.mktemp("finished") / "run"))


@pytest.fixture
def run(finished):
    """A copy to damage, with the steps 5 and 10."""
    return Path(shutil.copytree(finished.run_dir, "run"))


def flip(file, position=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    file.write_bytes(content)


def largest_file(folder):
    return max(folder.glob("state/00-0/**/d/*"), key=lambda file: file.stat().st_size)


def command(capsys, *args):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, args)))
    return exit.value.code or 0, capsys.readouterr().out


def test_a_checkpoint_is_complete_without_its_run_and_stores_an_average_once(tmp_path):
    result = jcomposer.train(config(methods=[{"ema": {"half_life": "1ba"}}]))
    checkpoint = open_checkpoint((result.run_dir / "checkpoints" / "10").rename(tmp_path / "moved [1]"))
    assert checkpoint.manifest.weights["fc1.kernel"] == "methods.ema.params.fc1.kernel"
    assert checkpoint.history() == (result.run_dir / "metrics.jsonl").read_bytes()
    assert_same_bits(jcomposer.load_model(checkpoint.folder)(points()["x"]), result.model(points()["x"]))
    assert (result.model.fc1.kernel[...] != result.state.params["fc1.kernel"]).any()


def test_plain_orbax_reads_the_arrays(finished):
    import orbax.checkpoint as ocp

    arrays = ocp.PyTreeCheckpointer().restore(finished.run_dir / "checkpoints/10/state/00-0")
    assert_same_bits(arrays["params.fc1.kernel"], finished.state.params["fc1.kernel"])


SPECS = st.sampled_from([P(), P("fsdp"), P(None, "tensor"), P("tensor", "fsdp"), P(("replicas", "fsdp", "tensor"))])


@given(SPECS, SPECS, st.sampled_from(["float32", "bfloat16", "int8", "key"]), st.sampled_from([0, 4]))
@settings(max_examples=25)
def test_pieces_of_any_sharding_make_any_other(saved, wanted, dtype, columns):
    mesh = make_layout(replicas=2, fsdp=2, tensor=2).mesh
    values = np.arange(8 * columns).reshape(8, columns)
    array = (
        jax.random.wrap_key_data(np.stack([values, values + 1], -1).astype("uint32"))
        if dtype == "key"
        else values.astype(dtype)
    )
    copies = pieces.copy_to_host({"x": jax.device_put(array, NamedSharding(mesh, saved))})
    assembly = pieces.Assembly(
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, wanted)), list(copies)
    )
    for piece, data in copies.items():
        assembly.add(piece, data)
    result = assembly.finish()
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, wanted), 2) or not columns
    assert result.dtype == array.dtype
    assert_same_bits(*(jax.random.key_data(x) if dtype == "key" else np.asarray(x) for x in (result, array)))


@pytest.mark.xdist_group("elastic")
@pytest.mark.parametrize("then", [{"fsdp": 2}, {"fsdp": 1}, {"fsdp": 2, "tensor": 2}])
def test_eight_devices_go_on_as_any_other_number(then, from_eight):
    job, stopped, unbroken = from_eight
    shutil.copytree(stopped.run_dir, "run")
    trainer = jcomposer.Trainer(job, parallelism=then)
    assert_same_bits(trainer.state, stopped.state)
    result = trainer.fit()
    assert_close((result.history, result.state), (unbroken.history, unbroken.state), 1e-4)


@pytest.fixture(scope="module")
def from_eight(tmp_path_factory):
    methods = [{"ema": {"half_life": "1ba"}}, {"sam": {"interval": 2}}]
    job = config(model={"mlp": {"hidden": [512]}}, methods=methods, optimizer={"sgd": {"lr": 0.1, "momentum": 0.9}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_SMALLEST_PART", 2**14)
        stopped = jcomposer.train(
            job, run_dir=tmp_path_factory.mktemp("eight"), parallelism={"fsdp": 8}, callbacks=[StopAt(3)]
        )
    assert len(open_checkpoint(stopped.run_dir).manifest.parts) > 3
    return job, stopped, jcomposer.train(job, run_dir=tmp_path_factory.mktemp("one"))


def test_any_flipped_bit_in_any_file_is_found(run):
    rng = random.Random(0)
    for file in [file for file in (run / "checkpoints/10").rglob("*") if file.is_file()] * 5:
        flip(file, position := rng.randrange(file.stat().st_size))
        with pytest.raises(DamageError, match="10 is damaged"):
            open_checkpoint(run).verify()
        flip(file, position)
    open_checkpoint(run).verify()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: flip(largest_file(folder)), "does not match its checksum"),
        (lambda folder: largest_file(folder).write_bytes(b"short"), "has 5 of its"),
        (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
    ],
    ids=["flipped", "truncated", "no manifest"],
)
def test_autoresume_warns_and_takes_the_last_sound_one(run, finished, damage, message):
    damage(run / "checkpoints/10")
    with pytest.raises(JComposerError, match=message):
        jcomposer.load_model(run)
    with pytest.warns(JComposerWarning, match=f"10 is damaged: .*{message}.*resumes from step 5"):
        jcomposer.train(config(keep_last=1, callbacks=[StopAt(7)]))
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["10.damaged", "7"]
    assert_same_bits(jcomposer.train(config()).state, finished.state)


def test_with_none_sound_it_stops_and_changes_nothing(run, capsys):
    flip(largest_file(run / "checkpoints/10"))
    (run / "checkpoints/5/manifest.json").write_text("{")
    before = sorted(run.rglob("*"))
    with pytest.raises(
        JComposerError, match=r"(?s)Every checkpoint of this run is damaged.*10 is damaged.*5 is damaged"
    ):
        jcomposer.train(config())
    assert sorted(run.rglob("*")) == before
    status, text = command(capsys, "inspect", run)
    assert (status, text.count("is damaged")) == (1, 2)


def test_a_newer_format_is_no_damage_and_a_manifest_cannot_point_outside(run):
    folder = run / "checkpoints/10"
    fields = vars(open_checkpoint(folder).manifest)
    (folder / "manifest.json").write_bytes(b"\xef\xbb\xbf" + Manifest(**fields).dumps().replace(b"\n", b"\r\n"))
    open_checkpoint(folder).verify()
    for change, message in (({"format_version": 99}, "Upgrade"), ({"files": {"../../x": [1, 1]}}, "outside")):
        (folder / "manifest.json").write_bytes(Manifest(**fields | change).dumps())
        with pytest.raises(JComposerError, match=message):
            jcomposer.train(config()) if "format_version" in change else open_checkpoint(folder)


def test_inspect(finished, capsys):
    status, text = command(capsys, "inspect", finished.run_dir, "--json")
    summary = json.loads(text)
    assert (status, summary["step"], summary["sound"], summary["config"]["batch_size"]) == (0, 10, True, 8)
    assert summary["bytes"]["parameters"] == 4 * summary["parameters"] == 4 * (6 * 8 + 8 + 8 * 3 + 3)
    assert [entry["step"] for entry in summary["checkpoints"]] == [5, 10]
    assert "step 5  not checked" in command(capsys, "inspect", finished.run_dir / "checkpoints/5", "--no-verify")[1]


@pytest.fixture
def disk(monkeypatch):
    """Set `disk["failures"]` to the number of writes that find it full."""
    disk, write = {"failures": 0}, writer.write_arrays

    def filling(folder, arrays):
        write(folder, arrays)
        if disk["failures"]:
            disk["failures"] -= 1
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "write_arrays", filling)
    monkeypatch.setattr(retries, "DELAYS", (0, 0))
    return disk


def test_a_brief_full_disk_is_retried(disk, finished):
    disk["failures"] = 2
    jcomposer.train(config())
    assert_same_bits(open_checkpoint("run").weights(), finished.state.params)


@pytest.mark.parametrize("duration", ["2ep", "1000000ep"], ids=["the last save", "in the background"])
def test_a_lasting_one_gives_path_and_cause_and_the_checkpoint_before_survives(disk, duration):
    job = config(keep_last=1, max_duration=duration, save_interval="10ba")
    jcomposer.train(job, callbacks=[StopAt(5)])
    disk["failures"] = 99
    with pytest.raises(JComposerError, match=r"step 10 in .*checkpoints failed.*No space left.*Step 5 is safe"):
        jcomposer.train(job)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["5"]
    open_checkpoint("run").verify()


def test_a_large_state_on_a_cpu_is_saved_from_its_own_memory_before_the_next_step(monkeypatch):
    monkeypatch.setattr("jcomposer.trainer.saver._MOST_COPIED", 0)
    write, borrowed, states = writer.write_arrays, [], {}

    class Keep(jcomposer.Callback):
        def batch_end(self, run):
            states[run.step] = jax.tree.map(np.array, run.state.params)

    def slowly(folder, arrays):
        time.sleep(0.2)
        borrowed.extend(not array.flags.owndata for array in arrays.values() if array.ndim)
        write(folder, arrays)

    monkeypatch.setattr(writer, "write_arrays", slowly)
    jcomposer.train(tiny(run_dir="large", save_interval="5ba", callbacks=[Keep()]))
    assert borrowed
    assert all(borrowed)
    assert_same_bits(open_checkpoint("large/checkpoints/5").weights(), states[5])


def test_training_goes_on_while_a_save_is_written_and_cannot_change_it(monkeypatch, finished):
    went_on, write = threading.Event(), writer.write_arrays

    class Release(jcomposer.Callback):
        def batch_end(self, run):
            if run.step == 9:
                assert not saved_steps("run")
                went_on.set()

    monkeypatch.setattr(writer, "write_arrays", lambda *args: went_on.wait(60) and write(*args))
    jcomposer.train(config(callbacks=[Release()]))
    assert_same_bits(*(open_checkpoint(f"{run}/checkpoints/5").weights() for run in ("run", finished.run_dir)))
