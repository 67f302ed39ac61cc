"""The layouts that the field's tools write, and the columns and files that are no captions."""

import json

import pytest
from data_builders import captions, coco_json, ids, opened, write

from osic_jax.errors import OsicError

TEXTS = {"p1.jpg": "A dog runs.", "p2.jpg": "A cat, asleep.", "p3.jpg": "A red kite."}
EXPECTED = {name: [text] for name, text in TEXTS.items()}
ASKED = "Say what is here."


def rows(row):
    return [row(name, text) for name, text in TEXTS.items()]


def lines(row):
    return "".join(f"{line}\n" for line in rows(row))


def task(name, text):
    def said(words, **more):
        return {"result": [{"from_name": "what", "type": "textarea", "value": {"text": [words]}}], **more}

    done = [said("Skipped", was_cancelled=True), said(text)]
    return {"id": 1, "data": {"captioning": name}, "annotations": done, "predictions": [said("A guess")]}


JSON = {
    "LLaVA": rows(
        lambda n, t: {
            "id": 1,
            "image": n,
            "conversations": [{"from": "human", "value": f"<image>\n{t}?"}, {"from": "gpt", "value": t}] * 2,
        }
    ),
    "LLaMA-Factory": rows(
        lambda n, t: {
            "messages": [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": t}],
            "images": [n],
        }
    ),
    "chat parts": rows(
        lambda n, t: {
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": n}}]},
                {"role": "assistant", "content": [{"type": "text", "text": t}]},
            ]
        }
    ),
    "Qwen-VL": rows(
        lambda n, t: {
            "conversations": [{"from": "user", "value": f"<img>{n}</img>"}, {"from": "assistant", "value": t}]
        }
    ),
    "one prompt": rows(lambda n, t: {"image": n, "text": ASKED, "model says": t}),
    "many prompts": rows(lambda n, t: {"image": n, "prompt": f"Describe {n} now", "response": t}),
    "questions": rows(lambda n, t: {"image": n, "text": f"What is {n} of?", "answer": t}),
    "PaliGemma": rows(lambda n, t: {"image": n, "prefix": "caption en", "suffix": t}),
    "prompts alone": rows(lambda n, t: {"image": n, "prompt": t}),
    "Label Studio": rows(task),
    "inner objects": rows(lambda n, t: {"row_idx": 0, "row": {"image": n, "caption": t}}),
    "lists for columns": {"file_name": list(TEXTS), "text": list(TEXTS.values())},
    "columns, and more": {"name": "Mine", "images": list(TEXTS), "captions": list(TEXTS.values())},
    "a caption for each view": [{"images": list(TEXTS), "captions": list(TEXTS.values())}],
    "images for an index": {"caption": TEXTS, "width": dict.fromkeys(TEXTS, 3)},
    "keyed, under a key": {"version": 1, "captions": TEXTS},
    "keyed, with objects": {name: [{"caption": text}] for name, text in TEXTS.items()},
    "keyed, a line each": lines(lambda n, t: json.dumps({n: t})),
    "objects end to end": lines(lambda n, t: json.dumps({"image": n, "caption": t}, indent=1)),
    "flags": [
        *rows(lambda n, t: {"image": n, "caption": t, "is_rejected": False}),
        {"image": "p1.jpg", "caption": "Spam", "is_rejected": True},
    ],
}


@pytest.mark.parametrize("layout", JSON)
def test_json_as_tools_write_it(tmp_path, layout):
    assert captions(write(tmp_path, {"data.json": JSON[layout]}, TEXTS)) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        {"p1": {"caption": "A dog runs.", "tags": "a, b"}, "p2": {"caption": "A cat, asleep.", "tags": "c, d"}},
        {"p1": [{"image_id": "p1", "caption": "A dog runs."}], "p2": [{"image_id": "p2", "caption": "A cat, asleep."}]},
        {"p1": ["A dog runs."], "p2": ["A cat, asleep."]},
        "p1#0\tA dog runs.\np2#0\tA cat, asleep.\n",
        "p1#en#0 A dog runs.\np2#en#0 A cat, asleep.\n",
        "p1 A dog runs.\np2 A cat, asleep.\n",
        "p1\tA dog runs.\np2\tA cat, asleep.\n",
    ],
)
def test_names_that_lack_their_suffix(tmp_path, content):
    dataset = opened(write(tmp_path, {"data.txt": content}, [f"images/{name}" for name in TEXTS]))
    found = {r.image.name: list(r.captions) for records in dataset.splits.values() for r in records}
    assert found == {f"{tmp_path}/images/{name}": EXPECTED[name] for name in ("p1.jpg", "p2.jpg")}


def test_splits_keyed_by_image(tmp_path):
    write(tmp_path, {"c.json": {"train": {"a.jpg": "A dog", "b.jpg": "A cat"}, "val": {"c.jpg": "A cow"}}})
    assert ids(opened(tmp_path)) == {"train": ["a.jpg", "b.jpg"], "val": ["c.jpg"]}


def test_a_studys_views_share_its_text_and_its_drawn_split(tmp_path):
    studies = [
        {"id": n, "report": f"Study {n} is clear.", "image_path": [f"{n}/0.png", f"{n}/1.png"]} for n in range(20)
    ]
    dataset = opened(write(tmp_path, {"annotation.json": studies}))
    assert [len(records) for records in dataset.splits.values()] == [32, 4, 4]
    for records in dataset.splits.values():
        assert len({record.captions for record in records}) == len(records) / 2
        assert all(record.captions == (f"Study {record.id[:-6]} is clear.",) for record in records)


def test_keys_given_twice_and_flagged_captions_are_counted(tmp_path):
    write(tmp_path, {"twice.json": '{"a.jpg": "A dog", "b.jpg": "A cat", "a.jpg": ["A pup"]}'})
    assert captions(tmp_path / "twice.json") == {"a.jpg": ["A dog", "A pup"], "b.jpg": ["A cat"]}
    assert [p.what[-7:] for p in opened(tmp_path / "twice.json").problems] == ["kept: 1"]
    value = coco_json({1: "a.jpg"})
    value["annotations"] += [{"image_id": 1, "caption": "Too blurred.", "is_precanned": True}] * 3
    write(tmp_path, {"flags.json": value})
    assert captions(tmp_path / "flags.json") == {1: ["Picture 1."]}
    assert [p.what[-23:] for p in opened(tmp_path / "flags.json").problems] == ["is_precanned is true: 3"]


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("prompt", lambda n: ASKED, "same on every row"),
        ("text", lambda n: "val" if n == "p1.jpg" else "train", "names of splits"),
        ("question", lambda n: f"What is in {n} here", "what was asked"),
    ],
)
def test_columns_that_are_no_captions(tmp_path, name, cell, reason):
    write(tmp_path, {"t.csv": f"image,{name}\n" + lines(lambda n, t: f"{n},{cell(n)}")})
    with pytest.raises(OsicError, match=f"{reason}.*caption_column"):
        opened(tmp_path)
    assert captions(tmp_path, caption_column=name)["p1.jpg"] == [cell("p1.jpg")]


@pytest.mark.parametrize(
    "cells",
    [
        ("2020-01-01T10:00Z", "2020-01-02T10:00Z", "2020-01-03T10:00Z"),
        ("https://example.org/a", "https://example.org/b", "https://example.org/c"),
        ("P001", "P002", "P003"),
        ("True", "False", "True"),
        ("TRAIN", "Validation", "holdout"),
    ],
)
def test_a_lone_column_of_codes_is_no_caption(tmp_path, cells):
    write(tmp_path, {"t.csv": "image,other\n" + "".join(f"{n}.jpg,{cell}\n" for n, cell in enumerate(cells))})
    with pytest.raises(OsicError, match="caption_column"):
        opened(tmp_path)


def test_single_words_are_read_and_pointed_out(tmp_path):
    write(tmp_path, {"t.csv": "image,label\na.jpg,cat\nb.jpg,dog\n"})
    assert captions(tmp_path) == {"a.jpg": ["cat"], "b.jpg": ["dog"]}
    assert "class labels" in opened(tmp_path).notes[0]


def test_a_column_that_varies_only_far_down_is_not_constant(tmp_path):
    write(tmp_path, {"t.csv": "image,text\n" + "".join(f"{n}.jpg,Class {n // 300}\n" for n in range(301))})
    assert captions(tmp_path)["300.jpg"] == ["Class 1"]


@pytest.mark.parametrize("name", ["c.jsonl", "c.csv"])
def test_a_very_long_first_caption(tmp_path, name):
    def content(text):
        pairs = [(text, "a.jpg"), ("A cat", "b.jpg")]
        if name == "c.csv":
            return "".join(f'"{caption}",{image}\n' for caption, image in pairs)
        return "".join(json.dumps({"caption": caption, "image": image}) + "\n" for caption, image in pairs)

    text = "A dog, " * 20_000 + "end"
    assert captions(write(tmp_path, {name: content(text)})) == {"a.jpg": [text], "b.jpg": ["A cat"]}
    with pytest.raises(OsicError, match="limit of 1,000,000 characters"):
        opened(write(tmp_path, {name: content(text * 8)}))


def test_a_token_file_in_two_languages_is_not_mixed(tmp_path):
    write(tmp_path, {"c.txt": "a.jpg#en#0 A dog\na.jpg#de#0 Ein Hund\n"})
    with pytest.raises(OsicError, match=r"'en', 'de'.*caption_column"):
        opened(tmp_path)
    assert captions(tmp_path, caption_column="de") == {"a.jpg": ["Ein Hund"]}


@pytest.mark.parametrize("entry", ["", "images.txt", "captions.txt"])
def test_names_and_captions_line_by_line(tmp_path, entry):
    write(tmp_path, {"images.txt": lines(lambda n, t: n), "captions.txt": lines(lambda n, t: t)}, TEXTS)
    assert captions(tmp_path / entry) == EXPECTED
    write(tmp_path, {"captions.txt": "A dog runs.\nA red kite.\n"})
    with pytest.raises(OsicError, match=r"3 lines.*has 2"):
        opened(tmp_path / entry)


def test_multi30k(tmp_path):
    files = {"image_splits/train.txt": "a.jpg\nb.jpg\n", "image_splits/val.txt": "c.jpg\n"}
    files |= {f"raw/train.{n}.en": f"Dog {n}\nCat {n}\n" for n in (1, 2)} | {"raw/val.1.en": "A cow\n"}
    write(tmp_path / "data/task1", files | {"raw/train.1.de": "Ein Hund\nEine Katze\n", "raw/val.1.de": "Eine Kuh\n"})
    with pytest.raises(OsicError, match="caption_column=de"):
        opened(tmp_path)
    assert ids(opened(tmp_path, caption_column="en")) == {"train": ["a.jpg", "b.jpg"], "val": ["c.jpg"]}
    assert captions(tmp_path, caption_column="en")["b.jpg"] == ["Cat 1", "Cat 2"]


@pytest.mark.parametrize(("sentences", "tags"), [("caption", "txt"), ("txt", "caption")])
def test_sentences_are_read_and_tags_passed_over(tmp_path, sentences, tags):
    files = {f"a.{sentences}": "A dog runs on grass, fast.", f"a.{tags}": "dog, green grass, no_humans"}
    write(tmp_path, files, ["a.png"])
    assert captions(tmp_path) == {"a.png": [files[f"a.{sentences}"]]}
    assert f"1 .{tags} files, which hold tags" in opened(tmp_path).notes[0] and not opened(tmp_path).problems
    assert captions(tmp_path, caption_column=tags) == {"a.png": [files[f"a.{tags}"]]}


def test_rtf_is_no_sidecar(tmp_path):
    write(tmp_path, {"a.txt": r"{\rtf1\ansi A dog}", "b.txt": "A cat"}, ["a.jpg", "b.jpg"])
    assert captions(tmp_path) == {"b.jpg": ["A cat"]}
    assert "RTF" in opened(tmp_path).problems[0].what


def test_sidecars_share_one_code_page(tmp_path):
    texts = ["Mały żółty pies śpi na łące", "Dziewczynka trzyma różową parasolkę", "Koń", "Mężczyzna w łodzi"]
    write(tmp_path, {f"{n}.txt": text.encode("cp1250") for n, text in enumerate(texts)}, [f"{n}.jpg" for n in range(4)])
    assert captions(tmp_path) == {f"{n}.jpg": [text] for n, text in enumerate(texts)}


def test_lavis_keeps_a_second_file_for_scoring(tmp_path):
    files = {f"{split}.json": [{"image": f"{split}.jpg", "caption": ["A dog"]}] for split in ("train", "val")}
    files["val_gt.json"] = {"images": [{"id": 1}], "annotations": [{"id": 1, "image_id": 1, "caption": "A dog"}]}
    dataset = opened(write(tmp_path, files))
    assert (ids(dataset), dataset.notes) == ({"train": ["train.jpg"], "val": ["val.jpg"]}, ["Not read: val_gt.json."])


def test_json_lines_named_as_scrapy_names_them(tmp_path):
    assert captions(write(tmp_path, {"items.jl": lines(lambda n, t: json.dumps({"image": n, "text": t}))})) == EXPECTED


def test_a_file_that_only_describes_the_data_is_passed_over(tmp_path):
    info = {"mine": {"file_name": "mine.json", "columns": {"messages": "messages", "images": "images"}}}
    assert captions(write(tmp_path, {"dataset_info.json": info, "mine.json": JSON["LLaMA-Factory"]}, TEXTS)) == EXPECTED
