"""Writes MDS shards of any size. A test holds it to the bytes that MosaicML's library wrote."""

import hashlib
import io
import json
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent / "mds"


def _encoded(encoding, value):
    if isinstance(value, bytes):
        return value
    if encoding in ("str", "json"):
        return (value if encoding == "str" else json.dumps(value)).encode()
    if encoding == "int":
        return np.int64(value).tobytes()
    if encoding == "pil":
        return np.uint32([*value.size, len(value.mode)]).tobytes() + value.mode.encode() + value.tobytes()
    if encoding in ("png", "jpeg"):
        value.save(file := io.BytesIO(), encoding)
        return file.getvalue()
    width = int(max(value.shape) > 255)
    head = bytes([4 * value.ndim + width]) + np.array(value.shape, f"u{1 + width}").tobytes()
    return head + value.astype(encoding.split(":")[1]).tobytes()


def write_shards(folder, columns, samples, per_shard=10, hashes=()):
    folder, names, samples, entries = Path(folder), sorted(columns), list(samples), []
    folder.mkdir(parents=True, exist_ok=True)
    sizes = [8 if columns[name] == "int" else None for name in names]
    settings = {"column_encodings": [columns[name] for name in names], "column_names": names, "column_sizes": sizes}
    settings |= {"compression": None, "format": "mds", "hashes": list(hashes), "size_limit": 2**26, "version": 2}

    def encoded(sample):
        cells = [_encoded(columns[name], sample[name]) for name in names]
        head = np.uint32([len(cell) for cell, size in zip(cells, sizes, strict=True) if not size])
        return head.tobytes() + b"".join(cells)

    for number, start in enumerate(range(0, len(samples), per_shard)):
        rows, config = list(map(encoded, samples[start : start + per_shard])), json.dumps(settings).encode()
        offsets = np.cumsum([4 * (len(rows) + 2) + len(config), *map(len, rows)])
        content = np.uint32([len(rows), *offsets]).tobytes() + config + b"".join(rows)
        (file := folder / f"shard.{number:05}.mds").write_bytes(content)
        digests = {name: hashlib.new(name, content).hexdigest() for name in hashes}
        raw = {"basename": file.name, "bytes": len(content), "hashes": digests}
        entries.append(settings | {"raw_data": raw, "samples": len(rows), "zip_data": None})
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}, sort_keys=True))
    return folder


def upload(folder, url):
    from jcomposer.storage import locate

    for file in filter(Path.is_file, Path(folder).rglob("*")):
        (locate(url, "url") / file.relative_to(folder).as_posix()).upload(file)
    return url


def epoch(dataset, key, batch_size=8, seed=0, training=True, **position):
    from jcomposer.core.timeline.clock import Clock

    items = dataset.loader(batch_size, seed, training=training).epoch(Clock(**position))
    return np.concatenate([item.batch[key] for item in items])
