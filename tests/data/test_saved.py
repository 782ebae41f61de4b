"""`lm` on folders from `save_to_disk`."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest

from jcomposer import JComposerError
from jcomposer.data import LM
from jcomposer.storage import locate


def table(*firsts):
    """Rows of one length, as Composer's `lm` had them."""
    ids = [[first, 7, 8, 9] for first in firsts]
    return datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * 4] * len(ids), "labels": ids})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    datasets.DatasetDict(train=table(10, 11, 12), validation=table(20), test=table(30)).save_to_disk(root / "0")
    datasets.DatasetDict(train=table(13), test=table(31)).save_to_disk(root / "1")
    datasets.DatasetDict(train=table(14)).save_to_disk(root / "only")
    table().save_to_disk(root / "empty")
    return root


def firsts(files, training, **settings):
    source = LM(files, seq_len=4, **settings).for_model(None, False).source(0, training=training)
    batch = source.take(np.arange(source.size), epoch=0)
    assert list(batch) == ["input_ids"] and (batch["input_ids"][:, 1:] == [7, 8, 9]).all()
    return batch["input_ids"][:, 0].tolist()


@pytest.mark.parametrize(
    ("training", "settings", "expected"),
    [
        (True, {}, [10, 11, 12, 13]),
        (False, {"split": "train"}, [10, 11, 12, 13]),
        (False, {}, [20, 31]),
        (False, {"split": "validation"}, [20, 31]),
        (False, {"split": "test"}, [30, 31]),
        (True, {"val_fraction": 0.25}, [10, 11, 12]),
        (False, {"val_fraction": 0.25}, [13]),
    ],
)
def test_the_split_picks_each_folder_s_subfolder(saved, training, settings, expected):
    assert firsts([saved / "0", saved / "1"], training, **settings) == expected


def test_a_range_a_subfolder_and_a_store(saved, tmp_path):
    assert firsts(saved / "{0..1}", False) == [20, 31]
    assert firsts([saved / "0/test", saved / "1/train"], True) == [30, 13]
    for name in (folder := locate(saved / "0", "")).files():
        locate(f"memory://{tmp_path.name}/{name}", "").write((folder / name).read())
    assert firsts(f"memory://{tmp_path.name}", False) == [20]


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["only"], r"only has no val split, only \['train'\]. .*val_fraction"),
        (["0", "1/test"], "folders that have splits and files that have none"),
        (["empty"], "empty has no rows"),
    ],
)
def test_what_cannot_be_evaluated(saved, names, problem):
    with pytest.raises(JComposerError, match=problem):
        firsts([saved / name for name in names], False)


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        ({"_data_files": [], "_indices_data_files": [{"filename": "indices.arrow"}]}, "flatten_indices"),
        ({"_data_files": [1]}, "state.json is damaged"),
        ([], "state.json is damaged"),
        ({"_data_files": [{"filename": "gone.arrow"}]}, "gone.arrow: No such file"),
    ],
)
def test_a_state_that_cannot_be_followed(state, problem):
    Path("dataset_info.json").touch()
    Path("state.json").write_text(json.dumps(state))
    with pytest.raises(JComposerError, match=problem):
        firsts(".", True)
