"""`files/` holds one run of Composer 0.32.1 over two processes, as its own code saved it sharded and whole."""

import argparse
import collections
import contextlib
import datetime
import gc
import gzip
import hashlib
import io
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tracemalloc
import warnings
import weakref
import zipfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from jcomposer import JComposerError
from jcomposer.checkpoint.archives import pack
from jcomposer.data.language.tokenizer import load_tokenizer
from jcomposer.interop import formats
from jcomposer.interop.formats import Opaque, Tensor, read, write_compressed, write_safetensors
from jcomposer.storage import locate
from jcomposer.storage.hub import visiting
from jcomposer.utils import pickles
from tests.stores import Server

FILES = Path(__file__).parent / "files"
WEIGHTS = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.tensor([7, 8])}
TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
NEWER_TYPES = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2"
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save(content, name="a.pt", zipped=True, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".safetensors"):
        safetensors.torch.save_file(content, name)
    else:
        torch.save(content, name, _use_new_zipfile_serialization=zipped, **options)
    return Path(name)


def plain(value):
    """Either side's content, in a form that `==` compares bit for bit."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), data
    if isinstance(value, Tensor | np.ndarray):
        return value.dtype.name, value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def of_each(types):
    return {name: torch.arange(15).reshape(3, 5).to(getattr(torch, name)) for name in types.split()}


def recognizes(source):
    return formats.recognizes(locate(source, "source"))


def assert_refused(source, message):
    with pytest.raises(JComposerError, match=message) as refusal:
        plain(read(source))
    assert Path(source).name in str(refusal.value) and "\n" not in str(refusal.value)


def tar(name, members):
    with tarfile.open(name, "w") as archive:
        for member, file in members.items():
            archive.add(file, member)
    return name


@contextlib.contextmanager
def serving(answer, monkeypatch):
    def app(environ, start_response):
        status, headers, body = answer(environ)
        start_response(f"{status} Status", [*headers.items(), ("Content-Length", str(len(body)))])
        return [body]

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = Server(app)
    yield server
    server.stop()


# torch.save and safetensors.


@both_formats
def test_every_type_and_view_reads_as_pytorch_saved_it(zipped):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    noted = torch.ones(2)
    noted.note = "has attributes"
    content = of_each(f"{TYPES} complex128 {NEWER_TYPES}") | {
        "views": [base[1], base.permute(2, 0, 3, 1), base[:, 1:, ::2, 3], base[0, 0, 0].expand(3, 5), base[1, 2, 3, 4]],
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "empty": [torch.ones(0, 3), torch.ones(0, dtype=torch.int64), base[2:]],
        "deferred": [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag],
        "parameter": torch.nn.Parameter(base),
        "noted": noted,
        "norm": torch.nn.BatchNorm1d(2).state_dict(),
    }
    assert plain(read(save(content, "no-suffix", zipped))) == plain(content)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_values_and_numpy_come_back(protocol):
    content = {
        "time": datetime.timedelta(1, 2, 3),
        "size": torch.Size([2, 3]),
        "arrays": [np.arange(6, dtype=">i4").reshape(2, 3), np.asfortranarray(np.eye(2, 3)), np.ones((0, 2), bool)],
        "numpy": [np.float32(0.1), np.dtype("uint32")],
        "others": [collections.defaultdict(list, a=[1]), collections.Counter([3, 3]), {1}, b"\xff", "é", 2**70, 1j],
    }
    assert plain(read(save(content, pickle_protocol=protocol))) == plain(content)


@both_formats
def test_only_tied_tensors_share_a_key(zipped):
    base = torch.eye(2)
    views = [base, base.detach(), base.T, base[0], base[1], base.clone()]
    keys = [tensor.storage_key for tensor in read(save(views, zipped=zipped))]
    assert keys[0] == keys[1] and len(set(keys)) == 5


def test_opening_reads_no_data_and_a_tensor_takes_about_its_own_memory(monkeypatch):
    for module in (formats.spans, formats.tensor):
        monkeypatch.setattr(module, "CHUNK", 1 << 15)
    base = torch.arange(2.0**20).reshape(1024, 1024)
    path = save({"whole": base, "transposed": base.T, "column": base[:, 5]})
    tracemalloc.start()
    try:
        content = read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**19
        for tensor in content.values():
            tracemalloc.reset_peak()
            assert np.asarray(tensor).nbytes + 2**19 > tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert plain(content) == plain(torch.load(path))


@both_formats
def test_a_pickle_runs_and_imports_nothing(zipped):
    class Command:
        def __reduce__(self):
            return os.system, ("touch ran",)

    others = [argparse.Namespace(lr=0.1), torch.__version__, np.array([Command()]), torch.eye(2).to_sparse()]
    content = read(save({"command": Command(), "others": others} | WEIGHTS, zipped=zipped))
    assert not Path("ran").exists()
    assert (content["command"].name, content["others"][0].name) == ("posix.system", "argparse.Namespace")
    assert all(isinstance(value, Opaque) for value in content["others"])
    assert plain(content["a"]) == plain(WEIGHTS["a"])
    torch.load("a.pt", weights_only=False)
    assert Path("ran").exists()
    assert pickles.parse(io.BytesIO(b"(ithis\ns\n.")).name == "this.s" and "this" not in sys.modules


def test_a_zip_that_was_deflated_or_has_no_checksums_reads():
    with zipfile.ZipFile(save(WEIGHTS)) as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        save(WEIGHTS, "c.pt")
    assert plain(read("b.pt")) == plain(read("c.pt")) == plain(WEIGHTS)


def test_a_tensor_outlives_its_file_but_notices_a_rewrite():
    kept, stale = read(save(WEIGHTS, "a.pt")), read(save(WEIGHTS, "b.pt", zipped=False))
    Path("a.pt").unlink()
    save({"other": torch.ones(999)}, "b.pt")
    assert plain(kept) == plain(WEIGHTS)
    with pytest.raises(JComposerError, match=r"b\.pt has changed"):
        np.asarray(stale["a"])


def test_a_view_past_its_storage_is_refused():
    path = save(torch.zeros(77)[:66], zipped=False)
    path.write_bytes(path.read_bytes().replace(b"K\x42\x85", b"K\x4e\x85"))
    assert_refused(path, "reaches past its data")


def test_safetensors_read_as_the_library_wrote_them():
    content = of_each(f"{TYPES} {NEWER_TYPES}") | {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 2)}
    assert plain(read(save(content, "a.safetensors").rename("misnamed.pt"))) == plain(content)


def test_written_safetensors_are_aligned_and_load_in_the_library(monkeypatch):
    monkeypatch.setattr(formats.safetensors, "CHUNK", 16)
    expected = of_each(f"{TYPES} {NEWER_TYPES}") | {"0-d é": torch.tensor(2.0), "empty": torch.ones(0, 2)}
    expected |= {"transposed": torch.arange(24.0).reshape(1, 4, 6).mT, "swapped": torch.arange(3.0)}
    arrays = {name: np.asarray(tensor) for name, tensor in read(save(expected)).items()}
    arrays |= {"transposed": expected["transposed"].numpy(), "swapped": np.arange(3, dtype=">f4")}
    assert arrays["bfloat16"].dtype == ml_dtypes.bfloat16
    path = Path("new/a.safetensors")
    write_safetensors(path, list(arrays), arrays.values(), {"format": "pt"})
    assert plain(safetensors.torch.load_file(path)) == plain(read(path)) == plain(expected)
    assert safetensors.safe_open(path, "pt").metadata() == {"format": "pt"}
    length = int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8 : 8 + length])
    assert not any((length + header[name]["data_offsets"][0]) % array.itemsize for name, array in arrays.items())


def test_writing_holds_one_array_and_a_failure_leaves_nothing():
    earlier = []

    def make(dtype):
        assert all(reference() is None for reference in earlier)
        earlier.append(weakref.ref(array := np.ones(3, dtype)))
        return array

    with pytest.raises(JComposerError, match="c is of type complex128"):
        write_safetensors(Path("a"), ["a", "b", "c"], map(make, ["f4", "f8", "c16"]), {})
    with pytest.raises(JComposerError, match="a name of its own"):
        write_safetensors(Path("a"), ["a", "a"], [], {})
    assert not list(Path().iterdir())


# Folders.


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_sharded_set_reads_by_its_index_or_its_folder(name):
    files = {key: name.replace(".", f"-0000{number}-of-00002.") for number, key in enumerate(WEIGHTS, 1)}
    for key, file in files.items():
        save({key: WEIGHTS[key]}, f"model/{file}")
    assert_refused("model", "shards, but not their")
    index = Path(f"model/{name}.index.json")
    index.write_text(json.dumps({"weight_map": files}), "utf-8-sig")
    assert plain(read("model")) == plain(read(index)) == plain(WEIGHTS)
    assert recognizes("model") and recognizes(index)
    for weight_map, message in [
        ({"c": files["a"]}, "expects 'c'"),
        ({"a": "gone"}, "lists 'gone'"),
        ([], "no weight_map"),
    ]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        assert_refused(index, message)
    index.write_text(json.dumps({"weight_map": {"a": f"../{save(WEIGHTS)}"}}))
    with pytest.raises(JComposerError, match="leads out of"):
        read(index)


def test_a_folder_gives_its_best_file_and_never_guesses():
    save({}, "run/ba1.pt")
    save({"step": 2}, "run/ba2.pt")
    assert_refused("run", r"several checkpoints \(ba1.pt, ba2.pt\)")
    Path("run/latest-rank0.pt").symlink_to("ba2.pt")
    assert read("run") == read("run/latest-rank0.pt") == {"step": 2}
    Path("run/ba2.pt").unlink()
    assert_refused("run/latest-rank0.pt", r"link to ba2\.pt, which does not exist")
    save({}, "run/pytorch_model.bin")
    save(WEIGHTS, "run/model.safetensors")
    assert plain(read("run")) == plain(WEIGHTS)


def test_composer_s_sharded_folder_equals_its_whole_file():
    with tarfile.open(FILES / "whole.tar.gz") as archive:
        whole = torch.load(io.BytesIO(archive.extractfile("composer_states.pt").read()), weights_only=False)
    assert plain(read(FILES / "whole.tar.gz")) == plain(whole)
    Path("latest-rank0.pt").symlink_to(FILES / "sharded")
    for source in (FILES / "sharded", FILES / "sharded" / ".metadata", "latest-rank0.pt", "."):
        assert recognizes(source)
        state = read(source)["state"]
        for key in ("model", "optimizers", "timestamp", "algorithms", "run_name"):
            assert plain(state[key]) == plain(whole["state"][key])


def test_a_sharded_folder_with_a_part_missing_is_refused():
    folder = Path(shutil.copytree(FILES / "sharded", "sharded"))
    assert_refused(folder / "__0_0.distcp", "Name its folder")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata["state.model.module.0.weight"].chunks.pop()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_refused(folder, r"chunks of state\.model\.module\.0\.weight do not add up")
    (folder / "__1_0.distcp").unlink()
    assert_refused(folder, r"lacks __1_0\.distcp")
    (folder / ".metadata").unlink()
    assert_refused(folder, r"lacks the hidden file \.metadata")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_this_pytorch_s_distributed_checkpoints_read():
    from torch.distributed.checkpoint import save as save_distributed

    state = {"model": of_each("bfloat16 bool") | {"a.b": torch.tensor(1.0)}, "lists": [WEIGHTS["a"], {"x": [1, 2]}]}
    save_distributed({"state": state, "optimizers": {"SGD": WEIGHTS}}, checkpoint_id="folder", no_dist=True)
    assert plain(read("folder")) == plain({"state": state | {"optimizers": {"SGD": WEIGHTS}}})


# Packed files, and whose they are.

PROGRAMS = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "lzma": "lzma", "zst": "zstd", "lz4": "lz4", "lzo": "lzop"}


@pytest.mark.parametrize("suffix", PROGRAMS)
def test_compressed_files_agree_with_the_standard_programs(suffix):
    if not shutil.which(program := PROGRAMS[suffix]):
        pytest.skip(f"needs {program}")
    raw, ours = save(WEIGHTS), Path(f"a.pt.{suffix}")
    write_compressed(raw, ours)
    assert subprocess.check_output([program, "-dc"], input=ours.read_bytes()) == raw.read_bytes()
    Path("theirs").write_bytes(subprocess.check_output([program, "-c"], input=raw.read_bytes()))
    assert formats.is_composer_name(ours.name) and recognizes("theirs")
    assert plain(read("theirs")) == plain(WEIGHTS)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tgz", "tar.bz2", "tar.lzma"])
def test_tars_hold_composer_s_member_and_leave_no_copy(suffix, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    raw, packed = save(WEIGHTS), Path(f"a.{suffix}")
    write_compressed(raw, packed)
    with tarfile.open(packed) as archive:
        assert archive.extractfile("composer_states.pt").read() == raw.read_bytes()
    content = read(packed)
    assert recognizes(packed) and plain(content) == plain(WEIGHTS)
    assert not list(tmp_path.iterdir()) and set(Path().iterdir()) == {raw, packed}


def test_files_close_with_their_last_tensor():
    tensor = read(FILES / "whole.tar.gz")["state"]["model"]["module.2.bias"]
    file = weakref.ref(tensor.storage_key[0])
    assert np.asarray(tensor).shape == (3,)
    del tensor
    gc.collect()
    assert file() is None


def test_our_own_checkpoints_are_left_alone():
    Path("run/checkpoints/5").mkdir(parents=True)
    (manifest := Path("run/checkpoints/5/manifest.json")).write_text("{}")
    archives = ["packed/ba5.pt", "a.pt.gz", "a.tar.zst"]
    for name in archives:
        pack([("manifest.json", manifest)], {"manifest.json": 2}, Path(name))
    save(WEIGHTS, "run/model.safetensors")
    by_hand = tar("hand.tar", {"5": manifest.parent})
    ours = [*archives, by_hand, "packed", "run", "run/checkpoints", manifest.parent, manifest, "run/best", "absent.pt"]
    assert not [source for source in ours if recognizes(source)]
    assert recognizes("run/model.safetensors") and recognizes(save(WEIGHTS, "imagenet.pth.tar"))


def test_urls_and_markers_are_followed(monkeypatch):
    def answer(environ):
        file = Path("bucket" + environ["PATH_INFO"])
        return (200, {}, file.read_bytes()) if file.is_file() else (404, {}, b"")

    write_compressed(save(WEIGHTS, "bucket/run/ba2.pt"), Path("bucket/run/ba2.pt.gz"))
    pack([], {}, Path("bucket/run/ours.pt"))
    shutil.copytree(FILES / "sharded", "bucket/run/ep0-ba2")
    Path("bucket/run/latest-rank0.pt.symlink").write_text("run/ba2.pt.gz")
    Path("bucket/run/sharded.symlink").write_text("run/ep0-ba2")
    with serving(answer, monkeypatch) as server:
        for root in (server.url, "bucket"):
            for name in ("ba2.pt", "latest-rank0.pt", "latest-rank0.pt.symlink", ""):
                assert recognizes(f"{root}/run/{name}")
                assert plain(read(f"{root}/run/{name}")) == plain(WEIGHTS)
            assert plain(read(f"{root}/run/sharded")) == plain(read(FILES / "sharded"))
            assert not recognizes(f"{root}/run/ours.pt") and not recognizes(f"{root}/absent.pt")
            assert_refused(f"{root}/absent.pt", "does not exist")


# Refusals.


def test_deepspeed_is_refused_by_name():
    part = save(WEIGHTS, "run/global_step5/mp_rank_00_model_states.pt")
    zero = save(WEIGHTS, "zero/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    packed = tar("a.tar", {"composer_states.pt": save({}), "deepspeed": part.parent})
    for source in ("run", part.parent, part, zero.parent, packed):
        assert recognizes(source)
        assert_refused(source, "DeepSpeed.*zero_to_fp32")


@both_formats
def test_programs_are_refused(zipped):
    module = torch.nn.Linear(1, 1)
    for content in (module, {"model": module, "epoch": 1}):
        assert_refused(save(content, zipped=zipped), r"whole torch.nn.modules.linear.Linear.*state_dict\(\)")
    assert isinstance(read(save({"model": WEIGHTS, "loss": module}, zipped=zipped))["loss"], Opaque)


def test_torchscript_is_refused():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save("a.pt")
    assert_refused("a.pt", r"TorchScript.*state_dict\(\)")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\3\4", "damaged or cut short"),
        (gzip.compress(bytes(999), mtime=0), "not a PyTorch"),
    ],
)
def test_what_is_not_weights_is_named(content, message):
    Path("a.pt").write_bytes(content)
    assert recognizes("a.pt")
    assert_refused("a.pt", message)


@pytest.mark.parametrize("name", ["zip.pt", "a.pt.gz", "a.pt.zst", "a.tar", "legacy.pt", "a.safetensors", ".metadata"])
def test_damage_gives_an_error_or_a_result(name):
    path, raw = Path(name), save(WEIGHTS, "raw.pt")
    if name == ".metadata":
        shutil.copytree(FILES / "sharded", ".", copy_function=shutil.copyfile, dirs_exist_ok=True)
    elif formats.is_composer_name(name):
        write_compressed(raw, path)
    else:
        save(WEIGHTS, name, zipped=name == "zip.pt")
    has_checksums = name not in ("legacy.pt", "a.safetensors", ".metadata")
    sound, draw, refusals = path.read_bytes(), random.Random(0), 0
    for trial in range(trials := 30 if name == ".metadata" else 150):
        at = draw.randrange(min(len(sound), 3000) if name == "a.tar" else len(sound))
        flipped = bytes([sound[at] ^ draw.randrange(1, 256)]) + sound[at + 1 :]
        path.write_bytes(sound[:at] + (flipped if trial % 3 else b""))
        try:
            recognizes(path)
            found = plain(read(path))
        except JComposerError:
            refusals += 1
        else:
            assert trial % 3 and (found == plain(WEIGHTS) or not has_checksums)
    assert refusals >= trials // 3


# The hub.


def test_hub_names_are_told_from_paths():
    Path("runs/real").mkdir(parents=True)
    assert all(map(formats.is_hub_name, ["timm/resnet18.a1_in1k", "a/b@refs/pr/1", "hf://runs/real", "a/typo", "gpt2"]))
    assert not any(map(formats.is_hub_name, ["runs/real", "runs/a.pt", "./a", "/a/b", "a/b/c", "a", "s3://a/b", "~/a"]))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub on loopback with the model `owner/model`. Yields its files, and the tokens that it was shown."""
    constants = pytest.importorskip("huggingface_hub.constants")
    files, tokens, commit = {"config.json": b"{}"}, set(), {"X-Repo-Commit": "a" * 40}
    refusals = {"gated": (403, {"X-Error-Code": "GatedRepo"}), "typo": (404, {"X-Error-Code": "RepoNotFound"})}

    def answer(environ):
        if "/resolve/" not in environ["PATH_INFO"]:
            return 404, {}, b""
        _, _, repo, _, revision, name = environ["PATH_INFO"].split("/", 5)
        tokens.add(environ.get("HTTP_AUTHORIZATION"))
        if repo != "model":
            return *(refusals.get(repo) or (int(repo), {})), b""
        if revision not in ("main", "a" * 40):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"} | commit, b""
        return 200, {"ETag": hashlib.sha256(files[name]).hexdigest()} | commit, files[name]

    with serving(answer, monkeypatch) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        yield files, tokens


def test_the_hub_gives_one_set_of_weights_and_then_works_offline(hub, monkeypatch):
    files, tokens = hub
    index = json.dumps({"weight_map": dict.fromkeys(WEIGHTS, "part.safetensors")}).encode()
    files |= {"model.safetensors.index.json": index, "part.safetensors": safetensors.torch.save(WEIGHTS)}
    files |= {"preprocessor_config.json": b"{ }", "generation_config.json": b"{  }", "pytorch_model.bin": b"unwanted"}
    folder = formats.fetch("owner/model")
    assert {file.name for file in folder.iterdir()} == set(files) - {"pytorch_model.bin"}
    assert plain(read(folder)) == plain(WEIGHTS) and tokens == {"Bearer dummy"}
    tokens.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert formats.fetch("hf://owner/model@main") == formats.fetch(folder) == folder
    with pytest.raises(JComposerError, match="called runs/typo, and.*unset HF_HUB_OFFLINE"):
        formats.fetch("runs/typo")
    assert not tokens


def test_a_tokenizer_comes_from_the_hub_and_then_works_offline(hub, monkeypatch):
    files, tokens = hub
    with pytest.raises(JComposerError, match="owner/model has no tokenizer.json"):
        load_tokenizer("owner/model")
    shutil.rmtree(next(Path(sys.modules["huggingface_hub.constants"].HF_HUB_CACHE).glob("models--*")))
    del files["config.json"]
    files |= {"vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n", "tokenizer_config.json": b"{}"}
    assert load_tokenizer("owner/model@main").encode(["Cat"]) == [[2, 5, 3]] and tokens == {"Bearer dummy"}
    with pytest.raises(JComposerError, match="the hub has no such model"):
        load_tokenizer("owner/typo")
    files.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_tokenizer("hf://owner/model").mask_id == 4


def test_a_hub_out_of_reach_leaves_its_cache_but_proves_no_file_missing(hub, monkeypatch):
    with visiting("owner/model") as repository:
        assert repository.find("config.json") and not repository.find("absent.json")
    out_of_reach = sys.modules["huggingface_hub.errors"].LocalEntryNotFoundError("No connection")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=out_of_reach))
    with visiting("owner/model") as repository:
        assert repository.find("absent.json") is None
    with pytest.raises(JComposerError, match="No connection"), visiting("owner/model") as repository:
        repository.find("never_asked.json")


def test_the_hub_s_refusals_are_short(hub, monkeypatch):
    for name, message in {
        "runs/typo": "No file or folder is called runs/typo, and the hub has no such model",
        "hf://owner/gated": "Cannot load hf://owner/gated: .* is gated",
        "owner/401": "HF_TOKEN",
        "owner/403": "HTTP 403.*HF_TOKEN",
        "owner/404": "no such model",
        "owner/model@v9": "no revision v9",
        "owner/model": "has no model.safetensors",
    }.items():
        with pytest.raises(JComposerError, match=message) as refusal:
            formats.fetch(name)
        assert len(str(refusal.value)) < 200
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(JComposerError, match=r"pip install 'jcomposer\[text\]'"):
        formats.fetch("owner/model")
