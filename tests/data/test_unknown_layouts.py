"""The first message shows what was seen, and the key that settles it."""

import pytest
from data_builders import captions, opened, workbook, write

from osic_jax.errors import OsicError

ROWS = [["work", "remark"], ["dog", "A dog runs."], ["cat", "A cat sits."]]


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.csv", "\n".join(map(",".join, ROWS))),
        ("c.xlsx", workbook({"Sheet1": ROWS})),
        ("c.jsonlines", [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]),
    ],
    ids=["csv", "xlsx", "json"],
)
def test_unknown_columns(tmp_path, name, content, by_name):
    write(tmp_path, {name: content}, ["dog.jpg", "cat.jpg"])
    path = tmp_path / name if by_name else tmp_path
    with pytest.raises(OsicError, match=r"(?s)work.*remark.*--config.data.image_column"):
        opened(path)
    assert sorted(captions(path, image_column="work", caption_column="remark").values()) == [
        ["A cat sits."],
        ["A dog runs."],
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"c.csv.gz": b"\x1f\x8b\x08"}, r"c\.csv\.gz: it is compressed"),
        (
            {"train/0.arrow": b"\xff\xff\xff\xff", "train/dataset_info.json": {"features": {"image": {}, "text": {}}}},
            r"0\.arrow: it is an Arrow file.*to_parquet",
        ),
        ({"c.yaml": "- picture: a\n"}, r"c\.yaml: its first line is '- picture: a'"),
        (
            {f"{n}.jpg.info.json": {"title": f"{n}.jpg", "description": f"See {n} here"} for n in "ab"},
            r"its keys are 'title', 'description'.*data\.format",
        ),
        (
            {
                "files.csv": "uid,filename\n1,a.jpg\n",
                "reports.csv": "uid,image,report\n1,Chest seen from behind,Clear\n",
            },
            r"files\.csv: its first line is 'uid,filename'.*data\.format",
        ),
    ],
)
def test_files_that_are_not_read_are_described(tmp_path, files, message):
    with pytest.raises(OsicError, match=f"(?s){message}"):
        opened(write(tmp_path, files, ["a.jpg", "b.jpg"]))
