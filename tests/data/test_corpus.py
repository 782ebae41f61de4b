"""Where the text of `lm` may come from, and the cache that holds its tokens."""

import concurrent.futures
import gzip
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest

from jcomposer import JComposerError
from jcomposer.data import LM, Examples
from jcomposer.data.datasets import as_dataset
from jcomposer.data.io.cache import Cache
from jcomposer.data.language.documents import Encoder
from jcomposer.storage import Location, locate
from tests.data.texts import CHATML, prose, tokenizer_folder, write_rows
from tests.stores import Server
from tests.support import finish, python

ROWS = [{"text": f"{prose(20, seed)}.", "number": seed} for seed in range(30)]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def content(files, **settings):
    return LM(files, **{"seq_len": 16} | settings).read(True).fingerprint()


def test_the_fingerprint_is_of_all_the_content_wherever_it_is(tmp_path, monkeypatch):
    expected, table = content(write_rows("a.jsonl", ROWS)), datasets.Dataset.from_list(ROWS)
    table.to_csv("a.csv")
    table.to_parquet("a.parquet")
    table.save_to_disk("saved", num_shards=2)
    store, shards = f"memory://{tmp_path.name}", {}
    for index in range(3):
        shards[f"/{index:02}.jsonl.gz"] = gzip.compress(Path(write_rows("part", ROWS[10 * index :][:10])).read_bytes())
        locate(f"{store}/set/{index}.jsonl.gz", "").write(shards[f"/{index:02}.jsonl.gz"])
    locate(f"{store}/set/below/notes.md", "").write(b"notes")

    def app(environ, start_response):
        start_response("200 OK", [("Content-Length", str(len(body := shards[environ["PATH_INFO"]])))])
        return [body]

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = Server(app)
    remote = [f"{store}/set/*", f"{store}/*/*.gz", f"{store}/**/*.gz", f"{server.url}/{{00..02}}.jsonl.gz?sig=1"]
    views = [table.with_format("numpy"), table.select(range(29, -1, -1)).sort("number"), table.with_transform(dict)]
    assert {content(files) for files in ["a.csv", "a.parquet", "saved", table, *views, *remote]} == {expected}
    server.stop()

    changed = [*ROWS[:20], ROWS[20] | {"text": ROWS[20]["text"][:-1] + "!"}, *ROWS[21:]]
    upper = table.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    others = [write_rows("a.jsonl", changed), table.shuffle(seed=0), table.select(range(29)), upper]
    assert len({expected, *map(content, others)}) == 5
    with pytest.raises(JComposerError, match="No file matches"):
        content(f"{store}/set/*.csv")
    with pytest.raises(JComposerError, match="subfolder below"):
        content(f"{store}/set")


def test_a_hugging_face_data_set_is_taken_for_text_only_if_it_is():
    ids = datasets.Dataset.from_dict({"input_ids": [[70_000, 1, 2, 0], [3, 4, 0, 0]]})
    ids = ids.add_column("attention_mask", [[1, 1, 1, 0], [1, 1, 0, 0]])
    assert isinstance(as_dataset(datasets.Dataset.from_list(ROWS)), LM) and isinstance(as_dataset(ids), LM)
    for other in ids.add_column("label", [0, 1]), ids.add_column("labels", [0, 1]), ids.remove_columns("input_ids"):
        assert isinstance(as_dataset(other), Examples)
    with pytest.raises(JComposerError, match=r"Pass one, such as data\['train'\]"):
        as_dataset(datasets.DatasetDict(train=ids))
    with pytest.raises(JComposerError, match="without streaming"):
        as_dataset(ids.to_iterable_dataset())

    dataset = LM(ids.add_column("labels", [[-100, 1, 2, -100], [-100, 4, -100, -100]]), seq_len=5).for_model(
        None, False
    )
    assert dataset.tokenizer is None and not (source := dataset.read(True)).facts
    assert {key: rows.tolist() for key, rows in source.known().items()} == {
        "input_ids": [[70_000, 1, 2, 3, 4]],
        "segment_ids": [[1, 1, 1, 2, 2]],
        "labels": [[-100, 1, 2, -100, 4]],
    }


def test_ids_that_have_their_frame_get_no_second_one_when_masked():
    write_rows("a.jsonl", [{"input_ids": [2, 9, 8, 3]}, {"input_ids": [7, 6]}])
    batch = LM("a.jsonl", tokenizer_folder("bert"), 4, mlm_probability=1e-9).read(True).known()
    assert batch["input_ids"].tolist() == [[2, 9, 8, 3], [2, 7, 6, 3]]


def test_the_tokenizer_follows_the_model_unless_it_is_given():
    name = str(Path(tokenizer_folder("gpt2")).absolute())
    dataset = LM(write_rows("a.jsonl", ROWS), seq_len=16)
    assert [dataset.for_model(given, False).tokenizer for given in (None, name)] == ["bytes", name]
    assert LM("a.jsonl", "bytes").for_model(name, False).tokenizer == "bytes"


def test_text_is_tokenised_once_for_each_content_and_tokenizer(monkeypatch, tmp_path):
    calls, spans = [], Encoder.spans
    monkeypatch.setattr(Encoder, "spans", lambda *args: calls.append(1) or spans(*args))
    expected = LM(write_rows("a.jsonl", ROWS), seq_len=16).read(True).known()["input_ids"].copy()
    content(write_rows("copy.jsonl", ROWS), seq_len=8, pack=False, val_fraction=0.2)
    assert len(calls) == 1
    content("a.jsonl", tokenizer=tokenizer_folder("gpt2"))
    content("a.jsonl", tokenizer=tokenizer_folder("gpt2", eos_token="a"))
    content("a.jsonl", columns={"text": "number"})
    assert len(calls) == 4
    for file in tmp_path.rglob("tokens"):
        file.write_bytes(b"cut")
    np.testing.assert_array_equal(LM("a.jsonl", seq_len=16).read(True).known()["input_ids"], expected)


def test_one_builds_an_entry_for_all_and_a_failure_leaves_nothing(tmp_path):
    cache, builds, arrived = Cache(tmp_path), [], threading.Barrier(4)

    def build(folder):
        (folder / "half").write_text("done")
        builds.append(folder)
        if len(builds) == 1:
            raise KeyboardInterrupt

    def ask(_):
        arrived.wait()
        return (cache.entry(["key"], build) / "half").read_text()

    with pytest.raises(KeyboardInterrupt):
        cache.entry(["key"], build)
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]
    builds[0].mkdir()  # as a killed process leaves it
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == ["done"] * 4
    assert len(builds) == 2 and sorted(path.suffix for path in tmp_path.iterdir()) == [".entry", ".lock"]


@pytest.mark.long
def test_bytes_of_text_need_no_extra():
    Path("a.txt").write_text(prose(100))
    script = "import sys; from jcomposer.data import LM; LM('a.txt', seq_len=8).read(True).known(); print(*sys.modules)"
    extras = {"tokenizers", "pyarrow", "jinja2", "huggingface_hub", "datasets", "transformers"}
    assert not extras & set(finish(python("-c", script)).split())


def test_rows_as_a_spreadsheet_or_pandas_leaves_them():
    Path("totals.csv").write_text("prompt,response,score\na,b,1\n,,1\n")
    assert content("totals.csv") == content(write_rows("a.jsonl", [{"prompt": "a", "response": "b"}]))
    write_rows("ids.jsonl", [{"input_ids": [1.0, 2.0]}])
    assert LM("ids.jsonl", seq_len=2).read(True).known()["input_ids"].tolist() == [[1, 2]]
    with pytest.raises(JComposerError, match="line 1: input_ids must be a list of whole numbers"):
        content(write_rows("ids.jsonl", [{"input_ids": [1.5, 2.0]}]))


@pytest.mark.parametrize("tells_version", [True, False])
def test_a_remote_file_is_fetched_again_once_it_is_corrected(tells_version, monkeypatch):
    served, fetches, download = [b"The answer is 0. "], [], Location.download

    def app(environ, start_response):
        version = [("ETag", f'"{len(served)}"')] if tells_version else []
        start_response("200 OK", [("Content-Length", "17"), *version])
        return [served[-1]]

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Location, "download", lambda *args: fetches.append(download(*args)))
    server = Server(app)

    def read():
        return Cache().files([locate(f"{server.url}/a.txt", "")])[0].read_bytes()

    assert read() == read() == served[0] and len(fetches) == (1 if tells_version else 2)
    served.append(b"The answer is 1. ")
    assert read() == served[1]
    server.stop()


@pytest.mark.long
def test_cached_chats_need_no_transformers():
    tokenizer_folder("llama3", chat_template=CHATML)
    write_rows("a.jsonl", [{"messages": [{"role": role, "content": "a"} for role in ("user", "assistant")]}])
    LM("a.jsonl", "llama3").read(True)
    script = "import sys; from jcomposer.data import LM; LM('a.jsonl', 'llama3').read(True); print(*sys.modules)"
    assert not {"transformers", "torch"} & set(finish(python("-c", script)).split())
