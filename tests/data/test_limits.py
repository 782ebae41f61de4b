"""Sizes that a file declares, or unpacks to, are refused before they are allocated."""

import gzip
import io
import itertools
import pickle
import struct
import tarfile
from pathlib import Path

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jcomposer import JComposerError
from jcomposer.data import GLUE, ICL, LM, MNIST, BraTS, ImageFolder
from jcomposer.data.io import files, limits
from jcomposer.data.io.rows import read_rows
from jcomposer.data.vision.cifar import read_cifar10
from jcomposer.data.vision.decoding import Picture, is_image
from tests.data.pictures import encoded, noise, tar_of, zip_of
from tests.data.texts import tokenizer_folder, write_rows

IDX = {"t10k-images-idx3-ubyte": bytes(2000), "t10k-labels-idx1-ubyte": b""}


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 1000)
    monkeypatch.setattr(files, "_USUAL_SIZE", 100)


def test_gzip_unpacks_up_to_the_limit(small_limits):
    assert files.gunzip(gzip.compress(b"a" * 1000), "a.gz") == b"a" * 1000
    with pytest.raises(JComposerError, match=r"Unpacked, a\.gz is larger than"):
        files.gunzip(gzip.compress(b"a" * 1001), "a.gz")


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_a_member_of_an_archive(pack, small_limits):
    Path("archive").write_bytes(pack(IDX))
    with pytest.raises(JComposerError, match="archive/t10k-images-idx3-ubyte is larger than"):
        MNIST("archive").read(False)


@pytest.mark.parametrize(("text", "name"), [("{}\n" + "a" * 1001, "Line 2 of"), ("[\n" + "{},\n" * 300, "The list in")])
def test_a_line_or_a_json_list(text, name, small_limits):
    Path("a.json").write_text(text)
    with pytest.raises(JComposerError, match=f"{name} .*a.json is larger than"):
        list(read_rows("a.json"))


@pytest.mark.parametrize(("kind", "size"), [(tarfile.REGTYPE, -512), (tarfile.GNUTYPE_LONGNAME, 2**70)])
def test_a_tar_header_with_an_impossible_size(kind, size):
    member = tarfile.TarInfo("a/0.png")
    member.type, member.size = kind, size
    Path("a.tar").write_bytes(tarfile.TarInfo("first").tobuf() + member.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    for dataset in MNIST("a.tar"), ImageFolder("a.tar"):
        with pytest.raises(JComposerError, match=r"a\.tar is damaged"):
            dataset.read(True)


def test_scans_that_declare_more_than_they_hold():
    header = nibabel.Nifti1Header()
    header.set_data_shape([30_000] * 3)
    header.set_data_offset(352)
    Path("a.nii").write_bytes(header.binaryblock + bytes(100))
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**12,) * 4})
    for name, problem in ("a.nii", "too short for the shape"), ("a.npy", "not a complete .npy array"):
        with pytest.raises(JComposerError, match=f"{name} .*{problem}"):
            BraTS(images=[name], labels=[name], cache_dir="cache").read(True)


def test_short_pickles_that_ask_for_much_memory():
    nested = [0]
    for _ in range(30):
        nested = [nested, nested]
    numbered = b"\x80\x02}r" + struct.pack("<I", 2**30) + b"."
    for content in numbered, pickle.dumps({"labels": nested}):
        Path("test_batch").write_bytes(content)
        with pytest.raises(JComposerError, match="test_batch is not a CIFAR-10 batch"):
            read_cifar10(Path(), train=False)


def test_an_arrow_file_whose_offsets_lead_out_of_it():
    table = pa.table({"text": ["one", "two"]})
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    Path("a.arrow").write_bytes(out.getvalue().replace(struct.pack("<3i", 0, 3, 6), struct.pack("<3i", 0, 2**30, 6)))
    with pytest.raises(JComposerError, match=r"a\.arrow .* damaged"):
        list(read_rows("a.arrow"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "problem"), [(b"12000 12000", "pixels"), (b"60000 60000", "pixels"), (b"1 1001", "side")]
)
def test_a_picture_s_size(size, problem):
    content = b"P5 %s 255 " % size
    assert is_image(io.BytesIO(content))  # so that it is not left out
    with pytest.raises(JComposerError, match=f"a.pgm cannot be decoded .*{problem}"):
        Picture(content, "a.pgm")


def test_a_class_s_number():
    Path("a.tar").write_bytes(tar_of({"0.png": encoded(noise()), "0.cls": b"999999999"}))
    with pytest.raises(JComposerError, match=r"0\.cls holds .* from 0 to 16,777,215"):
        ImageFolder("a.tar").read(True)


def test_a_range_of_names():
    with pytest.raises(JComposerError, match="more than 1,000,000 files"):
        LM("{0..9999}-{0..9999}.txt").read(True)


@pytest.mark.parametrize("name", ["train.tsv", "a.jsonl.gz", "a.parquet"])
def test_what_unpacks_too_far_is_refused_long_before_the_limit_is_read(name, monkeypatch):
    monkeypatch.setattr(limits, "_HARMLESS_BYTES", 2**22)
    monkeypatch.setattr(files, "_USUAL_SIZE", 2**22)
    Path(name).write_bytes(gzip.compress(b"{}\n" * 2**21))
    if name == "a.parquet":
        pq.write_table(pa.table({"text": ["a" * 2**23]}), name, compression="zstd")
    with pytest.raises(JComposerError, match=f"{name} unpacks to more than 200 times"):
        GLUE("sst2", ".", "bytes").read(True) if name == "train.tsv" else list(itertools.islice(read_rows(name), 2**19))


def test_text_that_is_tokenised_or_held_whole(monkeypatch):
    monkeypatch.setattr(limits, "MOST_CHARACTERS", 50_000)
    monkeypatch.setattr(limits, "MOST_ROWS", 3)
    long, row = "a" * 200_000, {"context": "a", "answer": "b"}
    Path("word.txt").write_text(long)
    Path("train.tsv").write_text(f"sentence\tlabel\n{long}\t1\n")
    Path("dev.tsv").write_text("sentence\tlabel\n" + "a\t1\n" * 4)
    for dataset, problem in [
        (LM("word.txt", tokenizer_folder("bert")), "The word that begins 'aaa.* 50,000 characters"),
        (LM(write_rows("a.jsonl", [{"prompt": long, "response": "a"}])), "line 1: the row has more than 50,000"),
        (GLUE("sst2", ".", "bytes", split="train"), "line 2, has more than 50,000"),
        (GLUE("sst2", ".", "bytes"), "more than 3 rows"),
        (ICL([row | {"context": long}], tokenizer="bytes"), "more than 50,000"),
        (ICL([row] * 4, tokenizer="bytes"), "more than 3 rows"),
    ]:
        with pytest.raises(JComposerError, match=problem):
            dataset.source(0, training=False)
