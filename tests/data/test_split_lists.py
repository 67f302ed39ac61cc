import pytest
from data_builders import ids, opened, write

from osic_jax.errors import OsicError

SPLITS = {"train": [1, 2, 3], "val": [4, 5], "test": [6]}
# Each file is named for another image's id.
ROWS = [{"image_id": n, "file_name": f"{7 - n}.jpg", "caption": f"Picture {n}"} for n in range(1, 7)]
NAMES = {split: [f"{7 - n}.jpg" for n in numbers] for split, numbers in SPLITS.items()}
LISTS = {
    "ids": {f"{split}_split.json": numbers for split, numbers in SPLITS.items()},
    "names": {f"{split}.json": names for split, names in NAMES.items()},
    "one object": {"splits.json": {f"{split}_ids": numbers for split, numbers in SPLITS.items()}},
    "keyed by image": {"split.json": {name: split for split, names in NAMES.items() for name in names}},
    "in a folder": {f"splits/{split}.txt": "\n".join(names) for split, names in NAMES.items()},
    "one column": {f"{split}.csv": "\n".join(["image", *names]) for split, names in NAMES.items()},
    "a wide table": {"split.tsv": "".join(f"{s}\t0\t{n}\t\n" for s, names in NAMES.items() for n in names)},
    "a table": {"splits.csv": "image,split\n" + "".join(f"{n},{s}\n" for s, names in NAMES.items() for n in names)},
}


@pytest.mark.parametrize("layout", LISTS)
def test_splits_that_are_listed_beside_the_captions(tmp_path, layout):
    dataset = opened(write(tmp_path, {"captions.json": ROWS} | LISTS[layout]))
    assert (ids(dataset), dataset.split_is_ours, dataset.problems) == (SPLITS, False, [])


def test_a_list_that_cannot_be_used_is_not_passed_over_in_silence(tmp_path):
    write(tmp_path, {"captions.json": ROWS, "test.json": [98, 99]})
    assert opened(tmp_path).problems[0].where.endswith("test.json")
    with pytest.raises(OsicError, match=r"test\.json.*stops short"):
        opened(write(tmp_path, {"test.json": "[5, 6"}))
    with pytest.raises(OsicError, match=r"splits\.json.*not valid JSON"):
        opened(write(tmp_path, {"test.json": "[6]", "splits.json": '{"val": [5],}'}))
