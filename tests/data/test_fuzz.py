"""Whatever is done to a file, a reader gives sound examples or a `JComposerError`."""

import functools
import gzip
import io
import json
import pickle
import struct
from pathlib import Path

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from jcomposer import JComposerError
from jcomposer.data.io.cache import Cache
from jcomposer.data.io.rows import read_rows
from jcomposer.data.io.tf_example import decode_example, encode_example
from jcomposer.data.language.auto_tokenizer import read_parts
from jcomposer.data.language.documents import Encoder
from jcomposer.data.language.glue_files import read_glue
from jcomposer.data.language.inputs import open_input
from jcomposer.data.language.questions import read_questions
from jcomposer.data.language.tokenizer import Tokenizer
from jcomposer.data.medical.brats_volume import Volume
from jcomposer.data.medical.nifti import read_scan
from jcomposer.data.vision.cifar import read_cifar10
from jcomposer.data.vision.class_index import read_class_index
from jcomposer.data.vision.decoding import Picture
from jcomposer.data.vision.mnist import read_mnist
from jcomposer.data.vision.tars import tar_packs
from tests.data.pictures import encoded, noise, tar_of, zip_of

pytestmark = pytest.mark.filterwarnings("ignore")
fuzzed = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])

TROUBLE = [b"", b"\0", b"\xff" * 4, b"\x7f\xff\xff\x7f", b"\x80", b'"', b"\t", b"\n", b",", b"[" * 2000, b"9" * 5000]
EDITS = st.lists(
    st.tuples(st.integers(0, 1500), st.sampled_from(TROUBLE) | st.binary(max_size=4), st.booleans()),
    min_size=1,
    max_size=3,
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2**70, 0.5, float("nan"), "", "a", "[1]", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["content", "role", "0"]), inner),
    max_leaves=3,
)


def edited(content, edits):
    for place, new, overwrites in edits:
        place %= len(content) + 1
        content = content[:place] + new + content[place + len(new) * overwrites :] if new else content[:place]
    return content


def written(write):
    write(out := io.BytesIO())
    return out.getvalue()


def write_arrow(out):
    with pa.ipc.new_stream(out, TABLE.schema) as writer:
        writer.write_table(TABLE)


def mnist(datadir):
    images, labels = read_mnist(Path(datadir), train=False)
    return images.shape == (len(labels), 28, 28, 1) and labels.max() < 10


def cifar():
    images, labels = read_cifar10(Path(), train=False)
    return images.shape == (len(labels), 32, 32, 3) and 0 <= labels.min() <= labels.max() < 10


def shard():
    packs = tar_packs(Path("a.tar"), "a.tar", Cache(Path("a.tar")))  # a cache that cannot be written
    return all(isinstance(pack.read(position), bytes) for pack in packs for position in range(len(pack.names)))


def glue():
    table = read_glue(Path(), "sst2", "dev")
    return len(table.texts[0]) == len(table.labels) and set(table.labels) <= {0, 1}


def scan():
    image, labels = read_scan([Path("x.nii")], Path("x.nii"))
    return image.shape[1:] == labels.shape


def volume():
    return Volume(Path("x.npy"), Path("x.npy"), None, Path("x.npy")).counts.sum() > 0


def tokenizer():
    made = Tokenizer("made", read_parts(str(Path.cwd())))
    ids = [*made.encode(["a ab é"])[0], *made.stop_ids, *made.frame[0]]
    return made.fingerprint and made.vocab_size > 0 and all(isinstance(id, int) for id in ids)


def tokens(name):
    spans = Encoder(None, None, bare=False).spans(open_input([Path(name).absolute()], Cache(), ()), lambda count: None)
    return all(0 <= id < 2**31 for span in spans for id in span.ids)


def questions():
    _, found = read_questions(read_rows("a.jsonl"), None, categories=False, cot_delimiter="")
    return all(0 <= question.gold < len(question.options) for question in found)


IDX = {
    "t10k-labels-idx1-ubyte": struct.pack(">II", 0x801, 1) + b"\7",
    "t10k-images-idx3-ubyte": struct.pack(">4I", 0x803, 1, 28, 28) + bytes(784),
}
BATCH = {"labels": [3], "name": "batch", "data": np.zeros((1, 3072), np.uint8)}
VOXELS = np.arange(8, dtype=np.int16).reshape(2, 2, 2)
TABLE = pa.table({"text": ["one", "two"]})
VOCABULARY = {"vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n##b\n"}
# The first file of each is the one that is changed.
READERS = {
    "idx labels": (IDX, functools.partial(mnist, ".")),
    "idx images": (dict(reversed(IDX.items())), functools.partial(mnist, ".")),
    "zip": ({"a.zip": zip_of(IDX)}, functools.partial(mnist, "a.zip")),
    "tar": ({"a.tar": tar_of({f"é/{name}": IDX[name] for name in IDX})}, functools.partial(mnist, "a.tar")),
    "tgz": ({"a.tgz": gzip.compress(tar_of(IDX), mtime=0)}, functools.partial(mnist, "a.tgz")),
    "pickle": ({"test_batch": pickle.dumps(BATCH, 3)}, cifar),
    "shard": ({"a.tar": tar_of({"é.cls": b"1", "é.png": b"png"})}, shard),
    "picture": ({"a": encoded(noise(4, 4))}, lambda: Picture(Path("a").read_bytes(), "a").decode().mode in "RGB L"),
    "nifti": ({"x.nii": nibabel.Nifti1Image(VOXELS, np.eye(4)).to_bytes()}, scan),
    "npy": ({"x.npy": written(lambda out: np.save(out, VOXELS[None]))}, volume),
    "glue": ({"dev.tsv": b'sentence\tlabel\n"a" b\t1\nc\t0\n'}, glue),
    "csv": ({"a.csv": b'n,text\n1,"a, ""b"""\n2,c\n'}, functools.partial(tokens, "a.csv")),
    "tsv": ({"a.tsv": b'n\tinput_ids\n1\t"[1, 2]"\n2\t[3]\n'}, functools.partial(tokens, "a.tsv")),
    "json": ({"a.json": b'[{"text": "a"},\n{"text": 1}]'}, functools.partial(tokens, "a.json")),
    "parquet": ({"a.pq": written(lambda out: pa.parquet.write_table(TABLE, out))}, functools.partial(tokens, "a.pq")),
    "arrow": ({"a.arrow": written(write_arrow)}, functools.partial(tokens, "a.arrow")),
    "class_index": ({"a": b'{"a": 0, "b": 1}'}, lambda: min(read_class_index(Path("a")).values()) >= 0),
    "vocab": (VOCABULARY, tokenizer),
    "merges": ({"merges.txt": b"#version: 0.2\na b\n", "vocab.json": b'{"a": 0, "b": 1, "ab": 2}'}, tokenizer),
}
# A JSON file, sound objects for it, the keys that are given other values, and the files beside it.
OBJECTS = {
    "questions": (
        "a.jsonl",
        [{"query": "q", "choices": ["a", "b"], "gold": 1}, {"context": "c", "answer": "a"}],
        "query choices gold context answer aliases context_options continuation chain_of_thought",
        {},
        questions,
    ),
    "lm": (
        "a.jsonl",
        [{"input_ids": [1]}, {"prompt": "a", "response": "b"}],
        "input_ids labels attention_mask prompt response messages tools",
        {},
        functools.partial(tokens, "a.jsonl"),
    ),
    "tokenizer_config": (
        "tokenizer_config.json",
        [{"do_lower_case": True}],
        "unk_token eos_token cls_token added_tokens_decoder chat_template additional_special_tokens tokenizer_class",
        VOCABULARY,
        tokenizer,
    ),
    "generation_config": ("generation_config.json", [{}], "eos_token_id", VOCABULARY, tokenizer),
}


def is_sound_or_refused(files, read):
    for name, content in files.items():
        Path(name).write_bytes(content)
    try:
        return read()
    except JComposerError as error:
        return len(str(error)) < 600


@pytest.mark.parametrize("kind", READERS)
def test_the_samples_are_sound(kind):
    files, read = READERS[kind]
    assert is_sound_or_refused(files, read) and read()


@pytest.mark.parametrize("kind", READERS)
@fuzzed
@given(EDITS)
def test_changed_bytes(kind, edits):
    files, read = READERS[kind]
    name = next(iter(files))
    assert is_sound_or_refused(files | {name: edited(files[name], edits)}, read)


@pytest.mark.parametrize("kind", OBJECTS)
@fuzzed
@given(data=st.data())
def test_changed_values(kind, data):
    name, samples, keys, others, read = OBJECTS[kind]
    changes = data.draw(st.dictionaries(st.sampled_from(keys.split()), VALUES, max_size=2))
    assert is_sound_or_refused(
        others | {name: json.dumps(data.draw(st.sampled_from(samples)) | changes).encode()}, read
    )


@fuzzed
@given(EDITS)
def test_a_changed_example(edits):
    try:
        features = decode_example(edited(encode_example({"image": b"png", "label": 300}), edits))
    except ValueError:  # which `array_records` words, with the file and the record
        return
    assert all(isinstance(value, memoryview | int) for value in features.values())
