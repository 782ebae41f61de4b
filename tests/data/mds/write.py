"""Writes the shards in this folder, from made-up data. It needs `mosaicml-streaming`; these came from 0.13.0."""

import io
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).parent
SCALARS = [
    f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64) if kind != "float" or bits > 8
]
COMPRESSIONS = {None: "sha1", "br": "md5", "bz2:3": "blake2b", "gz": "xxh3_128", "snappy": "xxh32", "zstd:7": "xxh64"}


def picture(row):
    return Image.new("RGB", (4, 3), (128, 128, 128) if row % 2 else (0, 0, 0))  # which JPEG keeps exactly


def every_type(row):
    """Values by the type of their column."""
    picture(row).save(jpeg := io.BytesIO(), "JPEG")
    return {
        **{kind: np.dtype(kind).type(row + 3) for kind in SCALARS},
        "int": -row,
        "bytes": bytes(range(row)),
        "str": "é" * row,
        "json": {"row": [row]},
        "str_int": 10**30 + row,
        "str_float": row / 3,
        "str_decimal": Decimal(row) / 10,
        "ndarray": np.full((300 if row else 2, 1), row, "uint8" if row else "float16"),
        "ndarray:int16": -np.arange(row + 1, dtype="int16"),
        "ndarray:float32:2,3": np.arange(6, dtype="float32").reshape(2, 3) + row,
        **dict.fromkeys(("pil", "jpeg", "png"), picture(row)),
        **{f"list[{kind}]": [picture(row), picture(row + 1)] for kind in ("pil", "jpeg", "png")},
        "jpeg_array": [jpeg.getvalue()] * 2,
    }


def point(row):
    return {"x": np.arange(3, dtype="float32") + row, "y": row % 3}


def write(name, columns, samples, **settings):
    from streaming import MDSWriter

    with MDSWriter(out=str(HERE / name), columns=columns, **settings) as writer:
        for sample in samples:
            writer.write(sample)


if __name__ == "__main__":
    from streaming.base.util import merge_index

    for folder in filter(Path.is_dir, HERE.iterdir()):
        shutil.rmtree(folder)
    write("types", {kind: kind for kind in every_type(0)}, map(every_type, range(2)), compression="gz")
    write("pickles", {"thing": "pkl", "y": "int"}, [{"thing": {1}, "y": 7}])
    for part, (compression, algorithm) in enumerate(COMPRESSIONS.items()):
        samples = map(point, range(4 * part, 4 * part + 4))
        write(
            f"points/{part}", {"x": "ndarray:float32", "y": "int"}, samples, compression=compression, hashes=[algorithm]
        )
    merge_index(str(HERE / "points"), keep_local=True)
