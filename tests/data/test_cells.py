"""Lists, objects and languages inside a row."""

import csv
import io
import json

import pytest
from data_builders import captions, opened, parquet, write

from osic_jax.errors import OsicError

TEXTS = ["A dog, running.", 'The "best" dog']


def as_csv(rows):
    buffer = io.StringIO()
    csv.writer(buffer).writerows([list(rows[0]), *(row.values() for row in rows)])
    return buffer.getvalue()


SAVED = {
    "c.csv": as_csv,
    "c.json": json.dumps,
    "c.parquet": lambda rows: parquet({key: [row[key] for row in rows] for key in rows[0]}),
}


@pytest.mark.parametrize("file", SAVED)
@pytest.mark.parametrize(
    "cell",
    [
        json.dumps([{"caption": text, "conf": 0.5} for text in TEXTS]),
        repr([{"raw": text, "tokens": text.split()} for text in TEXTS]),
        json.dumps({"captions": TEXTS}),
        json.dumps(TEXTS, indent=1),
        repr(tuple(TEXTS)),
        f"[{TEXTS[0]!r}\n {TEXTS[1]!r}]",
    ],
    ids=["JSON objects", "Python objects", "one object", "indented", "tuple", "NumPy"],
)
def test_a_cell_that_spells_out_its_captions(tmp_path, file, cell):
    write(tmp_path, {file: SAVED[file]([{"image": "a.jpg", "caption": cell}])})
    assert captions(tmp_path / file) == {"a.jpg": TEXTS}


def test_objects_after_a_bare_key(tmp_path):
    write(tmp_path, {"c.tsv": "".join(f"{n}\t{json.dumps([{'caption': t} for t in TEXTS])}\n" for n in (7, 8))})
    assert list(captions(tmp_path / "c.tsv").values()) == [TEXTS, TEXTS]


def test_a_conversation_and_a_path_in_cells(tmp_path):
    turns = [{"from": "human", "value": "What is it?"}, {"from": "gpt", "value": "A dog."}]
    write(tmp_path, {"c.csv": as_csv([{"image": {"bytes": None, "path": "a.jpg"}, "conversations": turns}])})
    assert captions(tmp_path) == {"a.jpg": ["A dog."]}


def test_an_object_that_was_cut_short_is_no_caption(tmp_path):
    rows = [{"image": "a.jpg", "caption": '[{"caption": "A d'}, {"image": "b.jpg", "caption": "A cat"}]
    assert captions(write(tmp_path, {"c.csv": as_csv(rows)})) == {"b.jpg": ["A cat"]}
    assert opened(tmp_path).problems[0].where.endswith("c.csv:2")


SAID = {"de": "Ein Hund", "en": "A dog", "zh": "一只狗在跑步"}
LANGUAGES = {
    "objects": [{"image": "a.jpg"} | {code: {"caption": [text]} for code, text in SAID.items()}],
    "columns": [{"image": "a.jpg", "de": SAID["de"], "zh": SAID["zh"]}],
    "keys of a cell": [{"image": "a.jpg", "caption": SAID}],
    "keys of a CSV cell": as_csv([{"image": "a.jpg", "caption": json.dumps(SAID)}]),
    "marked objects": [{"image": "a.jpg", "captions": [{"lang": code, "text": t} for code, t in SAID.items()]}],
    "a row each": as_csv([{"image": "a.jpg", "language": code, "caption": text} for code, text in SAID.items()]),
    "tokens": "".join(f"a.jpg#{code}#0\t{text}\n" for code, text in SAID.items()),
    "COCO": {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "caption": text, "lang": code} for code, text in SAID.items()],
    },
}


@pytest.mark.parametrize("layout", LANGUAGES)
def test_languages_are_neither_mixed_nor_chosen_between(tmp_path, layout):
    write(tmp_path, {"c.txt": LANGUAGES[layout]})
    with pytest.raises(OsicError, match=r"'de',.*'zh'.*caption_column"):
        opened(tmp_path)
    assert list(captions(tmp_path, caption_column="zh").values()) == [[SAID["zh"]]]


def test_a_second_language_far_down_is_found(tmp_path):
    rows = [{"image": f"{n}.jpg", "lang": "en" if n < 300 else "de", "caption": f"Dog {n}"} for n in range(301)]
    with pytest.raises(OsicError, match="'en', 'de'"):
        opened(write(tmp_path, {"c.csv": as_csv(rows)}))
    assert len(captions(tmp_path, caption_column="en,de")) == 301
