"""Text files beside images, in a folder or a shard."""

import json

import pytest
from data_builders import captions, opened, picture, tar, write

from osic_jax.data.images import find_images
from osic_jax.data.sources.readers.sidecar import caption_files
from osic_jax.errors import OsicError

PARAGRAPHS = "A dog runs.\n\nBehind it:\n- a fence\n- a shed"
OBJECT = {"description": "A dog runs.", "mood": "calm", "tags": ["dog", "grass"]}
TEXTS = {
    "a caption a line": ("A dog runs.\nA pup.\n\n", ["A dog runs.", "A pup."]),
    "paragraphs": (PARAGRAPHS + "\n", [PARAGRAPHS]),
    "paragraphs on Windows": (PARAGRAPHS.replace("\n", "\r\n"), [PARAGRAPHS]),
    "an indented object": (json.dumps(OBJECT, indent=2), ["A dog runs."]),
    "an object on one line": (json.dumps(OBJECT), ["A dog runs."]),
    "an object in a fence": (f"```json\n{json.dumps(OBJECT, indent=2)}\n```\n", ["A dog runs."]),
    "an object in an object": (json.dumps({"id": 1, "result": OBJECT}, indent=2), ["A dog runs."]),
    "a list": (json.dumps(["A dog runs.", "A pup."], indent=2), ["A dog runs.", "A pup."]),
    "reasoning": ("<think>\nFur.\n\nSo a dog.\n</think>\nA dog runs.", ["A dog runs."]),
    "brackets": ("[[rex]] runs.\n{rex} sits.", ["[[rex]] runs.", "{rex} sits."]),
}


@pytest.mark.parametrize("in_shard", [False, True])
@pytest.mark.parametrize("kind", TEXTS)
def test_what_a_text_file_may_hold(tmp_path, kind, in_shard):
    text, expected = TEXTS[kind]
    files = {"a.jpg": picture(1), "a.txt": text}
    assert captions(write(tmp_path, {"0.tar": tar(files)} if in_shard else files)) == {"a.jpg": expected}


def test_json_that_is_cut_short_or_has_rival_keys(tmp_path):
    rivals = {"short": "A cat sits.", "long": "A grey cat sits on a mat."}
    write(tmp_path, {"a.txt": json.dumps(OBJECT, indent=1)[:-9], "b.txt": rivals}, ["a.jpg", "b.jpg"])
    with pytest.raises(OsicError, match=r"JSON.*'short', 'long'.*caption_column"):
        opened(tmp_path)
    assert captions(tmp_path, caption_column="short") == {"b.jpg": ["A cat sits."]}
    assert "not valid JSON" in opened(tmp_path, caption_column="short").problems[0].what


@pytest.mark.parametrize("blank", ["", " \r\n", "\ufeff", "\n".encode("utf-16")])
def test_a_blank_file_is_no_caption(tmp_path, blank):
    write(
        tmp_path, {"a.txt": blank, "b.txt": blank, "b.caption": "A cat", "c.txt": "A cow"}, ["a.jpg", "b.jpg", "c.jpg"]
    )
    names = [file.name for file in tmp_path.iterdir()]
    assert caption_files(tmp_path, names) == {"b.jpg": tmp_path / "b.caption", "c.jpg": tmp_path / "c.txt"}
    assert captions(tmp_path) == {"b.jpg": ["A cat"], "c.jpg": ["A cow"]}


def test_a_mask_is_no_picture(tmp_path):
    write(tmp_path, {"a.txt": "A dog", "a-masklabel.txt": "A white blot"}, ["a.jpg", "a-masklabel.png"])
    assert list(find_images([tmp_path])) == [tmp_path / "a.jpg"]
    assert captions(tmp_path) == {"a.jpg": ["A dog"]}


DRAFTS = {"captions.csv": "image,caption\n./a.jpg,a dog\nb.jpg,a cat\n", "a.txt": "a dog\n", "b.txt": "a cat\n"}


@pytest.mark.parametrize(
    "change", [{"b.txt": "a fox"}, {"a.txt": "a cat", "b.txt": "a dog"}, {"b.txt": "a cat\na pet"}, {"c.txt": "a cow"}]
)
def test_a_table_and_sidecars_that_differ_are_not_chosen_between(tmp_path, change):
    write(tmp_path, DRAFTS | change, ["a.jpg", "b.jpg", "c.jpg"])
    with pytest.raises(OsicError, match=r"captions\.csv and the sidecars.*format=sidecar.*format=table"):
        opened(tmp_path)
    corrected = {name[0] + ".jpg": text.splitlines() for name, text in (DRAFTS | change).items() if name[1] == "."}
    assert captions(tmp_path, format="sidecar") == corrected
    assert captions(tmp_path, format="table") == {"a.jpg": ["a dog"], "b.jpg": ["a cat"]}


@pytest.mark.parametrize("change", [{}, {"b.txt": ""}, dict.fromkeys(["a.txt", "b.txt"], "0 0.5 0.5 0.1 0.1")])
def test_a_table_is_read_if_the_files_beside_its_images_hold_no_other_caption(tmp_path, change):
    assert captions(write(tmp_path, DRAFTS | change, ["a.jpg", "b.jpg"])) == {"a.jpg": ["a dog"], "b.jpg": ["a cat"]}
