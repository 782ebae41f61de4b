"""`lm` on MDS shards, and on `.npy` and `.bin` files."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jcomposer
from jcomposer import JComposerError
from jcomposer.data import LM
from jcomposer.utils.errors import JComposerWarning
from tests.data.shards import epoch, upload, write_shards
from tests.stores import s3_bucket, s3_server  # noqa: F401
from tests.support import StopAt, assert_close, losses, tiny

IDS = np.arange(1000, 1960)


def shards(folder="set", ids=IDS, encoding="ndarray:int32", width=8, per_shard=10):
    rows = ids.reshape(-1, width)
    samples = [{"tokens": row.tobytes() if encoding == "bytes" else row} for row in rows]
    return write_shards(folder, {"tokens": encoding}, samples, per_shard)


def files(ids=IDS):
    Path("set").mkdir()
    np.save("set/a.npy", ids[:333].astype(">u2")), ids[333:].astype("u4").tofile("set/b.BIN")
    return "set"


def llm_c():
    Path("a.bin").write_bytes(np.int32([20240520, 1, len(IDS), *[0] * 253]).tobytes() + IDS.astype("u2").tobytes())
    return "a.bin"


def ids(dataset, **settings):
    return epoch(dataset, "input_ids", **settings)


@pytest.mark.parametrize("write", [shards, lambda: shards(encoding="bytes"), files, llm_c])
@pytest.mark.parametrize("seq_len", [4, 8, 21])
def test_stored_ids_run_on_from_row_to_row(write, seq_len):
    dataset = LM(write(), seq_len=seq_len, drop_last=False, cache_dir="cache")
    whole = len(IDS) // seq_len * seq_len
    assert sorted(ids(dataset).tolist()) == IDS[:whole].reshape(-1, seq_len).tolist()
    assert ids(dataset, training=False).ravel()[: len(IDS)].tolist() == IDS.tolist()
    if whole < len(IDS):
        assert epoch(dataset, "attention_mask", training=False).sum() == len(IDS)
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("columns", "rows", "settings"),
    [
        ({"text": "str", "url": "str"}, [{"text": "é" * n, "url": "a"} for n in range(30)], {}),
        ({"prompt": "str", "response": "str"}, [{"prompt": "a?", "response": "b" * n} for n in range(1, 5)], {}),
        ({"input_ids": "ndarray:int32"}, [{"input_ids": np.arange(1, n)} for n in range(2, 30)], {}),
        ({"input_ids": "ndarray:int32"}, [{"input_ids": np.arange(n, n + 5)} for n in range(30)], {"pack": False}),
        ({"body": "str", "x": "pkl"}, [{"body": "abc" * 9, "x": b"?"}], {"columns": {"text": "body"}}),
    ],
)
def test_other_shards_give_the_rows_of_a_table(columns, rows, settings):
    Path("a.jsonl").write_text("\n".join(json.dumps(row, default=lambda x: np.array(list(x)).tolist()) for row in rows))
    a, b = (LM(each, seq_len=8, **settings).read(True) for each in (write_shards("set", columns, rows), "a.jsonl"))
    assert a.fingerprint() == b.fingerprint()
    assert_close(a.take(np.arange(a.size), 0), b.take(np.arange(b.size), 0), 0)


def test_splits_fractions_and_limits():
    shards("set/train"), shards("set/val", IDS[:16] + 5000)
    assert ids(LM("set", seq_len=None), training=False).tolist() == (IDS[:16] + 5000).reshape(2, 8).tolist()
    carved = LM("set", seq_len=8, val_fraction=0.105, drop_last=False)
    assert sorted(ids(carved).ravel()) + list(ids(carved, training=False).ravel()) == list(IDS)
    assert sorted(ids(LM("set", seq_len=8, limit=16), epoch=1).ravel()) == list(IDS[:128])
    with pytest.raises(JComposerError, match="overlaps the training text"):
        LM("set", seq_len=8).read(True).check_held_out(carved.read(False))


def test_a_mix_keeps_its_weights_and_few_shards_in_use():
    np.save("other.npy", np.arange(5000, 5320))
    mix = [{"files": shards(), "weight": 1}, {"files": "other.npy", "weight": 1}]
    dataset = LM(mix=mix, seq_len=8, shuffled_shards=2)
    firsts = [ids(dataset, epoch=number)[:, 0] for number in range(3)]
    assert ((firsts[0] < 5000).reshape(-1, 8).sum(1) == 4).all()
    seen, counts = np.unique(firsts, return_counts=True)
    assert counts.tolist() == [2] * 120 + [6] * 40 and seen[:120].tolist() == IDS[::8].tolist()
    for each in firsts:
        numbers = (each[each < 5000] - 1000) // 80
        assert max(len({*numbers[:place]} & {*numbers[place:]}) for place in range(80)) == 2
    assert ids(dataset, batch_size=5, epoch=1, batch=7, sample_in_epoch=35)[:, 0].tolist() == firsts[1][35:].tolist()


def test_training_rows_come_before_the_download_ends(s3_bucket):  # noqa: F811
    dataset = LM(upload(shards(), s3_bucket), seq_len=8, shuffled_shards=2, cache_dir="cache", cache_limit=3000)
    next(dataset.loader(2, 0, training=True).epoch())
    assert len([each for each in s3_server().requests if each.startswith("GET") and ".mds?" in each]) <= 3
    assert ids(dataset).tolist() == ids(LM("set", seq_len=8, shuffled_shards=2)).tolist()
    assert sum(file.stat().st_size for file in Path("cache").rglob("*.shard")) <= 3000


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
def test_the_type_of_bare_ids_is_told_from_their_values(dtype, recwarn):
    (expected := np.arange(16, 240)).astype(dtype).tofile("a.bin")
    for path in ("a.bin", shards(ids=expected.astype(dtype), encoding="bytes")):
        assert ids(LM(path, "bytes", 8), training=False).ravel().tolist() == expected.tolist()
    assert not recwarn


def test_a_type_that_cannot_be_confirmed_is_never_taken_in_silence():
    np.arange(128, dtype="u1").tofile("a.bin")
    with pytest.warns(JComposerWarning, match="read as uint16. Set token_dtype"):
        LM("a.bin", seq_len=8).read(True)
    with pytest.raises(JComposerError, match="a.bin, token 0: 256 is not an id .* read as uint16. Set token_dtype"):
        LM("a.bin", "bytes", 8).read(True).known()
    assert ids(LM("a.bin", seq_len=8, token_dtype="uint8"), training=False).ravel().tolist() == list(range(128))


def cut(name, count):
    Path(name).write_bytes(Path(name).read_bytes()[:-count])
    return name


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: files() and cut("set/a.npy", 2), "a.npy is not a complete .npy array"),
        (lambda: files() and cut("set/a.npy", 10**6), "a.npy is not a complete .npy array"),
        (lambda: files() and cut("set/b.BIN", 2), "b.BIN is cut short"),
        (lambda: files() and cut("set/b.BIN", 10**6), "b.BIN holds no tokens"),
        (lambda: cut(llm_c(), 2), "a.bin is cut short"),
        (lambda: np.save("a.npy", np.ones(99)) or "a.npy", r"a.npy holds float64\[99\]"),
        (lambda: np.save("a.npy", np.array([{}])) or "a.npy", "a.npy is not a complete .npy array"),
        (lambda: np.save("a.npy", np.arange(99) + 2**32) or "a.npy", "a.npy, token 0: 4294967296 is not an id"),
        (lambda: files() and Path("set/meta.pkl").write_text("?") and "set", "meta.pkl does not. Pick one kind"),
        (lambda: shards() / "*", "shard.00000.mds is an MDS shard. Name the folder"),
        (lambda: cut(shards() / "shard.00000.mds", 1).parent, "shard.00000.mds is damaged or cut short"),
        (lambda: write_shards("set", {"text": "str", "a": "pkl"}, [{"text": "a", "a": b"?"}]), "'a' .* holds pickles"),
        (lambda: write_shards("set", {"a": "str"}, [{"a": "a"}]), "set: found no column text"),
    ],
)
def test_bad_files_are_named(write, message):
    with pytest.raises(JComposerError, match=message):
        LM(write(), seq_len=8).read(True).known()


def test_rows_that_only_add_up_to_one_length_are_refused():
    write_shards("set", {"tokens": "ndarray:int32"}, [{"tokens": np.arange(n)} for n in (8, 8, 7, 9)], per_shard=2)
    with pytest.raises(JComposerError, match="shard.00001.mds, sample 0 differs from the first"):
        LM("set", seq_len=8).read(True).known()


def test_a_table_may_be_called_index_json():
    Path("set").mkdir(), Path("set/index.json").write_text('{"text": "abcdefg"}')
    assert LM("set", seq_len=8).read(True).size == 1


def test_a_large_file_takes_little_memory():
    with Path("a.bin").open("wb") as file:
        file.truncate(2**34)
    tracemalloc.start()
    loader = LM("a.bin", seq_len=16, token_dtype="uint16").loader(8, 0, training=True)
    next(loader.epoch())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert loader.source.size == 2**29 and peak < 2**27


def test_stored_ids_are_masked():
    np.save("a.npy", np.arange(200))
    batch = LM("a.npy", "bytes", 20, mlm_probability=0.5).read(True).known()
    hidden = batch["labels"] != -100
    assert hidden.any() and np.where(hidden, batch["labels"], batch["input_ids"]).ravel().tolist() == [*range(160)]


@pytest.mark.long
def test_a_run_on_shards_resumes_on_another_layout():
    model = {"gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 8, "n_positions": 8, "dropout": 0.0}}
    data = {"lm": {"files": str(shards(ids=IDS[:320] % 250)), "tokenizer": "bytes", "seq_len": 8, "shuffled_shards": 2}}
    config = tiny(model=model, train_dataset=data, run_name="a")
    whole = jcomposer.train(config | {"run_name": "whole"})
    jcomposer.train(config | {"callbacks": [StopAt(3)], "save_interval": "1ep"})
    assert_close(losses(jcomposer.train(config | {"parallelism": {"fsdp": 4}})), losses(whole), 1e-4)
