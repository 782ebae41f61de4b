import gzip
import io
import shutil
import tarfile
import uuid
from pathlib import Path

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from jcomposer import JComposerError
from jcomposer.data import ImageFolder
from jcomposer.data.io.tf_example import decode_example, encode_example
from jcomposer.storage import locate
from tests.data.pictures import CLASSES, encoded, everything, noise, tar_of, write, write_set
from tests.stores import Server

pytestmark = pytest.mark.filterwarnings("error::jcomposer.utils.errors.JComposerWarning")

PNG = encoded(noise())


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_set(tmp_path / "set")


def write_tar(path, members):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return Path(path)


def web_dataset(root):
    for split, index in ("train", 0), ("train", 1), ("val", 0):
        files = sorted(root.glob(f"{split}/*/*"))[6 * index : 6 * index + 6]
        pairs = [{"png": file.read_bytes(), "cls": b"%d\n" % CLASSES.index(file.parent.name)} for file in files]
        members = [(f"{key}.{suffix}", content) for key, pair in enumerate(pairs) for suffix, content in pair.items()]
        write_tar(f"shards/set-{split}-{index:02}.tar", members)
    return "shards"


def one_tar(root):
    files = sorted(root.glob("*/*/*"), reverse=True)
    members = [(f"./{file.relative_to(root.parent)}", file.read_bytes()) for file in files]
    return write_tar("all.tar", [*members, ("__MACOSX/set/._train", b"litter")])


def tars_in_folders(root):
    Path("shards").mkdir()
    for folder in root.glob("*/*"):
        members = [(f"{folder.name}/{file.name}", file.read_bytes()) for file in folder.iterdir()]
        write_tar(f"shards/{folder.parent.name}/{folder.name}.tar", members)
    return "shards"


def array_records(root, destination="shards"):
    for split in ("train", "val"):
        ImageFolder(root, split=split).write_array_records(destination, images_per_shard=5)
    return destination


def remote_records(root):
    return array_records(root, f"memory://{uuid.uuid4().hex}/set")


@pytest.mark.parametrize("pack", [web_dataset, one_tar, tars_in_folders, array_records, remote_records])
def test_shards_give_the_batches_of_their_folders(root, pack):
    packed, folders = ImageFolder(pack(root), crop_size=8, num_workers=2), ImageFolder(root, crop_size=8)
    for training in (True, False, True):  # the last time by the saved indexes
        np.testing.assert_equal(everything(packed, training), everything(folders, training))
    assert packed.read(True).facts == {"num_classes": 3}


def test_shards_on_the_web_are_fetched_once_and_only_if_there_is_room(root, monkeypatch):
    folder = Path(web_dataset(root)).absolute()

    def app(environ, start_response):
        content = (folder / environ["PATH_INFO"][1:]).read_bytes()
        start_response("200 OK", [("Content-Length", str(len(content))), ("ETag", '"1"')])
        return [content]

    server = Server(app)
    try:
        dataset = ImageFolder(server.url + "/set-train-{00..01}.tar", crop_size=8, cache_dir="copies")
        with monkeypatch.context() as patch, pytest.raises(JComposerError, match="Set cache_dir to a larger disk"):
            usage = shutil.disk_usage(folder)._replace(free=10)
            patch.setattr(shutil, "disk_usage", lambda _: usage)
            dataset.read(True)
        np.testing.assert_equal(everything(dataset, True), everything(ImageFolder(root, crop_size=8), True))
        copies = {path: path.stat().st_ino for path in Path("copies").glob("*.shard")}
        assert dataset.read(True).size == 12
        assert len(copies) == 2 and copies == {path: path.stat().st_ino for path in copies}
    finally:
        server.stop()


def test_a_missing_remote_shard_is_named(root):
    url = f"memory://{uuid.uuid4().hex}"
    (locate(url, "url") / "train-0.tar").write(b"")
    with pytest.raises(JComposerError, match=r"train-1\.tar"):
        ImageFolder(url + "/train-{0..1}.tar").read(True)


def test_a_changed_shard_is_indexed_anew(root):
    for label in (b"1", b"12"):
        shard = write_tar("train.tar", [("a.png", PNG), ("a.cls", label)])
        assert ImageFolder(shard).read(True).data.labels.tolist() == [int(label)]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.png", PNG), ("a.cls", b"0"), ("b.png", PNG)], "train.tar/b needs one image and one .cls"),
        ([("a.png", PNG), ("a.cls", b"0"), ("b.cls", b"0")], "train.tar/b needs one image and one .cls"),
        ([("a.png", PNG), ("a.cls", b"cat")], "a.cls holds b'cat'"),
        ([("a.png", PNG)], "class of .*a.png cannot be read"),
        ([("cat/a.png", PNG), ("cat/old/b.png", PNG)], "class of .*b.png cannot be read"),
        ([("cat/a.png", PNG), ("cat/a.png", PNG)], "holds cat/a.png twice"),
        ([("cat/a.png", b"")], "train.tar/cat/a.png is empty"),
    ],
)
def test_a_bad_tar(root, members, message):
    with pytest.raises(JComposerError, match=message):
        ImageFolder(write_tar("train.tar", members)).read(True).known()


@pytest.mark.parametrize("size", [0, 700, 1024, 1100])
def test_a_cut_tar_is_refused_also_between_members(root, size):
    shard = write_tar("train.tar", [("a/0.png", bytes(300)), ("a/1.png", PNG)])
    shard.write_bytes(shard.read_bytes()[:size])
    with pytest.raises(JComposerError, match=r"train\.tar is damaged or cut short"):
        ImageFolder(shard).read(True)


def test_bad_array_records(root):
    dataset = ImageFolder(array_records(root))
    shard = Path("shards/train.array_record-00001-of-00003")
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(JComposerError, match="00001-of-00003 cannot be read"):
        dataset.read(True)
    for record in (PNG, encode_example({"image": PNG, "label": -1})):
        writer = ArrayRecordWriter(str(shard), "group_size:1")
        writer.write(record)
        writer.close()
        with pytest.raises(JComposerError, match=r"Record 0 of .* is not a tf\.train\.Example"):
            dataset.read(True)
    shard.unlink()
    with pytest.raises(JComposerError, match="has 2 of the shards"):
        dataset.read(True)
    with pytest.raises(JComposerError, match="has shards of the split train already"):
        array_records(root)


def test_examples_agree_with_protobuf():
    def field(name, number, kind, repeated=False):
        typed = f"type: TYPE_{kind.upper()}" if kind.islower() else f"type: TYPE_MESSAGE type_name: '{kind}'"
        return (
            f"field {{name: '{name}' number: {number} {typed} label: LABEL_{'REPEATED' if repeated else 'OPTIONAL'}}}"
        )

    messages = {
        "Example": field("features", 1, "Features"),
        "Features": field("feature", 1, "Entry", True),
        "Entry": field("key", 1, "string") + field("value", 2, "Feature"),
        "Feature": field("bytes_list", 1, "Bytes") + field("float_list", 2, "Floats") + field("int64_list", 3, "Ints"),
        "Bytes": field("value", 1, "bytes", True),
        "Floats": field("value", 1, "float", True),
        "Ints": field("value", 1, "int64", True),
    }
    schema = "".join(f"message_type {{name: '{name}' {fields}}}" for name, fields in messages.items())
    for syntax in ("proto2", "proto3"):  # with numbers one by one, and packed
        pool = descriptor_pool.DescriptorPool()
        pool.Add(text_format.Parse(f"name: 'e' syntax: '{syntax}' {schema}", descriptor_pb2.FileDescriptorProto()))
        example = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))()
        example.ParseFromString(encode_example({"image": PNG, "label": 999}))
        image, label = example.features.feature
        assert (image.key, image.value.bytes_list.value, label.value.int64_list.value) == ("image", [PNG], [999])
        example.features.feature.add(key="box").value.float_list.value.extend([0.5, 1])
        assert decode_example(example.SerializeToString()) == {"image": PNG, "label": 999}


def test_a_compressed_shard_is_never_passed_over():
    shard = tar_of({"0.png": PNG, "0.cls": "3\r\n".encode("utf-16")})
    Path("train-0.tar").write_bytes(shard)
    assert ImageFolder(".").read(True).data.labels.tolist() == [3]
    Path("train-1.tar.gz").write_bytes(gzip.compress(shard))
    with pytest.raises(JComposerError, match=r"train-1\.tar\.gz is compressed"):
        ImageFolder(".").read(True)
    Path("train-1.tar.gz").rename("train-1.tar")
    with pytest.raises(JComposerError, match=r"train-1\.tar is compressed"):
        ImageFolder(".").read(True)


@pytest.mark.parametrize("pack", [web_dataset, array_records])
def test_the_checksum_follows_a_replaced_image(root, pack):
    before = ImageFolder(pack(root)).read(True).checksum()
    shutil.rmtree("shards")
    (root / "train/car/1.png").write_bytes(PNG)
    assert ImageFolder(pack(root)).read(True).checksum() != before


def test_packing_spares_a_class_index_of_the_user_s(root):
    write(Path("shards/class_index.json"), b'{"mine": 0}')
    with pytest.raises(JComposerError, match="class_index.json would be overwritten"):
        array_records(root)
    assert [file.name for file in Path("shards").iterdir()] == ["class_index.json"]
