import json

import pytest
from data_builders import captions, coco_json, files_of, ids, opened, write

from osic_jax.data.sources.coco_images import read_images_to_caption
from osic_jax.errors import OsicError


def karpathy(splits, folder=None):
    images = []
    for number, (name, split) in enumerate(splits.items()):
        sentences = [{"tokens": ["a", "dog"], "raw": f"A dog, {number}.", "imgid": number}] * (5 + number % 3)
        extra = {"filepath": folder, "cocoid": 100 + number} if folder else {}
        images.append({"filename": name, "imgid": number, "split": split, "sentences": sentences, **extra})
    return {"images": images, "dataset": "any"}


@pytest.mark.parametrize("entry", ["", "Flickr8k_text", "Flickr8k_text/Flickr8k.token.txt"])
def test_flickr8k_as_unzipped(tmp_path, entry):
    tokens = (
        'a.jpg#0\tPlayer #5 , running .\r\na.jpg#1\t" Go " says a sign\r\nx.jpg.1#0\tA ghost\r\n'
        "b.jpg#0\tA cat\r\nc.jpg#0\tA cow\r\nd.jpg#0\tIn no list\r\ny.jpg#0\tAnother ghost\r\n"
    )
    text = {
        "Flickr8k.token.txt": tokens,
        "Flickr8k.lemma.token.txt": tokens.replace("running", "run"),
        "ExpertAnnotations.txt": "a.jpg\tb.jpg#0\t1\t1\t2\n",
        "Flickr_8k.trainImages.txt": "a.jpg\r\n",
        "Flickr_8k.devImages.txt": "b.jpg\r\n",
        "Flickr_8k.testImages.txt": "c.jpg",
        "readme.txt": "Please cite us, and see a.jpg",
    }
    images = [f"{folder}Flicker8k_Dataset/{n}.jpg" for n in "abcd" for folder in ("", "__MACOSX/")]
    write(tmp_path, {f"Flickr8k_text/{name}": content for name, content in text.items()}, images)
    dataset = opened(tmp_path / entry)
    assert (dataset.format, dataset.split_is_ours) == ("flickr", False)
    assert ids(dataset) == {"train": ["a.jpg", "d.jpg"], "val": ["b.jpg"], "test": ["c.jpg"]}
    assert dataset.splits["train"][0].captions == ("Player #5 , running .", '" Go " says a sign')
    assert files_of(dataset, tmp_path)["b.jpg"] == "Flicker8k_Dataset/b.jpg"
    assert [(p.where[-11:], p.what.split()[0]) for p in dataset.problems] == [
        ("token.txt:3", "x.jpg.1"),
        ("token.txt:7", "y.jpg"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        'image,caption\n1.jpg,A dog runs .\n2.jpg,"A cat , asleep"\n',
        "1.jpg#0\tA dog runs .\n2.jpg#0\tA cat , asleep\n",
        "1.jpg#0 A dog runs .\n2.jpg#0 A cat , asleep\n",
        "1.jpg A dog runs .\n2.jpg A cat , asleep\n",
        "image_name|caption_number|caption_text\n1.jpg|0|A dog runs .\n2.jpg|0|A cat , asleep\n",
        "image_name| comment_number| comment\n1.jpg| 4   A dog runs .\n2.jpg| 0| A cat , asleep\n",
        'image_name,comment_number,comment\n1.jpg,4   A dog runs .,\n2.jpg,0,"A cat , asleep"\n',
    ],
)
def test_the_many_files_called_captions_txt(tmp_path, content):
    write(tmp_path, {"captions.txt": content})
    assert captions(tmp_path) == {"1.jpg": ["A dog runs ."], "2.jpg": ["A cat , asleep"]}


def test_kaggles_flickr30k_holds_everything_twice(tmp_path):
    results = "image_name| comment_number| comment\n1.jpg| 0| A dog\n2.jpg| 0| A cat\n"
    images = [f"{'flickr30k_images/' * depth}{n}.jpg" for depth in (2, 3) for n in (1, 2)]
    write(tmp_path, {f"{'flickr30k_images/' * depth}results.csv": results for depth in (1, 2)}, images)
    assert captions(tmp_path) == {"1.jpg": ["A dog"], "2.jpg": ["A cat"]}
    assert sorted(files_of(opened(tmp_path), tmp_path).values()) == images[:2]


def test_flickr30k_tokens_with_lists_of_bare_ids(tmp_path):
    tokens = "".join(f"{n}.jpg#0\tPicture {n}\n" for n in (1, 2, 3))
    write(tmp_path, {"results_20130124.token": tokens, "train.txt": "1\n", "val.txt": "2\n9\n", "test.txt": "3"})
    dataset = opened(tmp_path)
    assert ids(dataset) == {"train": ["1.jpg"], "val": ["2.jpg"], "test": ["3.jpg"]}
    assert [(p.where[-9:], p.what) for p in dataset.problems] == [("val.txt:2", "9 is listed but has no captions")]


def test_karpathy_trains_on_restval_and_wins_over_cocos_own_split(tmp_path):
    splits = {"a.jpg": "train", "b.jpg": "restval", "c.jpg": "val", "d.jpg": "test"}
    files = {
        "annotations/captions_val2014.json": coco_json({1: "a.jpg"}),
        "caption_datasets/dataset_coco.json": karpathy(splits, "val2014"),
        "caption_datasets/dataset_flickr8k.json": karpathy({"absent.jpg": "train"}),
    }
    write(tmp_path, files, [f"val2014/{name}" for name in splits])
    for path in (tmp_path, tmp_path / "caption_datasets/dataset_coco.json"):
        dataset = opened(path)
        assert ids(dataset) == {"train": [100, 101], "val": [102], "test": [103]}
        assert dataset.splits["val"][0].captions == ("A dog, 2.",) * 7
        assert files_of(dataset, tmp_path)[103] == "val2014/d.jpg"


def test_several_data_sets_in_one_folder_are_not_guessed_between(tmp_path):
    write(tmp_path, {f"dataset_{name}.json": karpathy({"a.jpg": "train"}) for name in ("coco", "flickr8k")})
    with pytest.raises(OsicError, match=r"(?s)dataset_coco.json, dataset_flickr8k.json.*--config.data.path"):
        opened(tmp_path)


@pytest.mark.parametrize(("year", "name"), [(2014, "COCO_{}2014_{:012d}.jpg"), (2017, "{1:012d}.jpg")])
def test_coco_as_unzipped(tmp_path, year, name):
    for split, numbers in {"train": (9, 25), "val": (42, 73)}.items():
        names = {number: name.format(split, number) for number in numbers}
        boxes = coco_json(names) | {"annotations": [{"image_id": 9, "bbox": [0, 0, 1, 1], "category_id": 1}]}
        files = {
            f"annotations/captions_{split}{year}.json": coco_json(names),
            f"annotations/instances_{split}{year}.json": boxes,
        }
        write(tmp_path, files, [f"{split}{year}/{name}" for name in names.values()])
    write(tmp_path, {"annotations/captions_train2011.json": coco_json({1: "not downloaded.jpg"})})
    dataset = opened(tmp_path)
    assert (dataset.format, ids(dataset)) == ("coco", {"train": [9, 25], "val": [42, 73]})
    assert dataset.splits["val"][0].captions == ("Picture 42.",)
    alone = opened(tmp_path / f"annotations/captions_val{year}.json")
    assert alone.split_is_ours
    assert files_of(alone, tmp_path) == {n: f"val{year}/{names[n]}" for n in (42, 73)}


def test_coco_annotations_that_lead_nowhere(tmp_path):
    value = coco_json({1: "a.jpg", 2: "b.jpg"})
    value["images"] += [{"id": 3, "file_name": "c.jpg"}, {"id": 2, "file_name": "twin.jpg"}]
    value["annotations"] += [
        {"image_id": "1", "caption": "Two\nlines \n"},
        {"image_id": 8, "caption": "Lost"},
    ]
    write(tmp_path, {"c.json": value})
    assert captions(tmp_path) == {1: ["Picture 1.", "Two\nlines"]}
    said = "\n".join(f"{p.where}: {p.what}" for p in opened(tmp_path).problems)
    for part in (
        "annotations[3]: image_id 8",
        "images[2]: c.jpg has no caption",
        "twin.jpg and b.jpg share id 2",
    ):
        assert part in said


ROWS = [
    {"file_name": "a.jpg", "text": "A\u2028dog"},
    {"file_name": "a.jpg", "text": "犬"},
    {"file_name": "b.jpg", "text": "A cat"},
]
GROUPED = {"a.jpg": ["A\u2028dog", "犬"], "b.jpg": ["A cat"]}


@pytest.mark.parametrize(
    "content",
    [
        "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
        json.dumps(ROWS, indent=2).encode("utf-16"),
        {"version": 1, "data": ROWS},
        {"images": [{"size": 1}], "annotations": ROWS},
        GROUPED,
        {name: {"caption": texts, "width": 3} for name, texts in GROUPED.items()},
        [{"image": {"path": name, "bytes": None}, "captions": texts} for name, texts in GROUPED.items()],
        [list(row.values()) for row in ROWS],
    ],
)
def test_shapes_of_json(tmp_path, content):
    assert captions(write(tmp_path, {"metadata.jsonl": content})) == GROUPED


def test_json_keyed_by_id(tmp_path):
    write(tmp_path, {"refs.json": {"139": ["A dog", "A pup"], "285": "A cat"}})
    assert captions(tmp_path / "refs.json") == {139: ["A dog", "A pup"], 285: ["A cat"]}


def test_results_and_boxes_are_not_taken_for_captions(tmp_path):
    write(tmp_path, {"a.txt": "A dog", "results.json": [{"image_id": "a.jpg", "caption": "a cat"}]}, ["a.jpg"])
    assert captions(tmp_path) == {"a.jpg": ["A dog"]}
    with pytest.raises(OsicError, match="labels or boxes"):
        opened(write(tmp_path, {"a.txt": "0 0.5 0.5 0.1 0.1"}))


def test_hugging_face_folders_may_reuse_a_file_name(tmp_path):
    rows = '{"file_name": "1.jpg", "text": "A dog"}\n{"file_name": "2.jpg", "text": "A cat"}\n'
    files = {
        "train/metadata.jsonl": rows,
        "validation/metadata.csv": "file_name,text\n1.jpg,A cow\n2.jpg,A hen\n",
    }
    dataset = opened(write(tmp_path, files, ["train/1.jpg", "train/2.jpg", "validation/1.jpg"]))
    assert ids(dataset) == {
        "train": ["train/1.jpg", "train/2.jpg"],
        "val": ["validation/1.jpg", "validation/2.jpg"],
    }
    assert all(key == name for key, name in files_of(dataset, tmp_path).items())


def test_text_files_beside_images(tmp_path):
    files = {
        "train/a.txt": "\r\nA dog, b.jpg\r\nA pup\r\n\r\n",
        "train/b.png.txt": "A cat",
        "val/c.TXT": "A cow",
        "val/e.txt": " ",
    }
    write(tmp_path, files, ["train/a.JPG", "train/b.png", "val/c.jpg", "val/d.jpg", "val/e.jpg"])
    dataset = opened(tmp_path)
    assert (dataset.format, ids(dataset)) == (
        "sidecar",
        {"train": ["train/a.JPG", "train/b.png"], "val": ["val/c.jpg"]},
    )
    assert dataset.splits["train"][0].captions == ("A dog, b.jpg", "A pup")
    assert {p.where.removeprefix(f"{tmp_path}/val/") for p in dataset.problems} == {"d.jpg", "e.jpg"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"PK\x03\x04\x14\x00", "Unzip it"),
        (b"\x80\x04\x95", "pickle"),
        (bytes(range(1, 256)), "--config.data.encoding"),
        ("Just some words.\n", "--config.data.image_column"),
        ("image,caption\n", "no image with a caption"),
        ("[]", "holds no object"),
        (json.dumps(coco_json({1: "a.jpg"}), indent=1)[:-9], r"data:\d+: the JSON stops short"),
        ('{"image": "a.jpg", "text": "A dog"}\n\n{"image": b.jpg}\n', "data:3: not valid JSON at column 11"),
    ],
)
def test_broken_files_are_explained(tmp_path, content, message):
    with pytest.raises(OsicError, match=message):
        opened(write(tmp_path, {"data": content}) / "data")


def test_images_for_the_coco_server(tmp_path):
    names = {number: f"COCO_test2014_{number:012d}.jpg" for number in (1, 14)}
    info = {"images": coco_json(names)["images"], "categories": []}
    write(tmp_path, {"annotations/image_info_test2014.json": info}, [f"test2014/{n}" for n in names.values()])
    expected = [(number, str(tmp_path / "test2014" / name), ()) for number, name in names.items()]
    for path in ("test2014", "annotations/image_info_test2014.json"):
        assert [(r.id, r.image.name, r.captions) for r in read_images_to_caption(tmp_path / path)] == expected
    with pytest.raises(OsicError, match=r"dog\.jpg has no COCO id"):
        read_images_to_caption(write(tmp_path, {}, ["test2014/dog.jpg"]) / "test2014")


def test_a_token_file_whose_names_have_spaces(tmp_path):
    write(tmp_path, {"c.txt": "my dog 1.jpg#0\tA dog\nmy dog 1.jpg#1\tSign #3 says left | right\n"})
    assert captions(tmp_path) == {"my dog 1.jpg": ["A dog", "Sign #3 says left | right"]}


def test_bars_in_the_last_column_of_a_file_that_also_has_quotes(tmp_path):
    content = 'image_name| comment_number| comment\n1.jpg| 0| A "red" kite\n1.jpg| 1| Left | right\n'
    assert captions(write(tmp_path, {"results.csv": content})) == {"1.jpg": ['A "red" kite', "Left | right"]}
