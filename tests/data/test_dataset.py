import pytest
from data_builders import damaged_in_the_middle, files_of, ids, opened, picture, write

from osic_jax.config import DataOptions
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.sources.splits import History, StoredSplit
from osic_jax.errors import OsicError


def table(names):
    return "image,caption\n" + "".join(f"{name},A picture\n" for name in names)


def numbered(count):
    return [f"{number}.jpg" for number in range(count)]


@pytest.mark.parametrize(
    ("count", "sizes"),
    [(2, [1, 1]), (4, [3, 1]), (100, [80, 10, 10]), (51_000, [41_000, 5_000, 5_000])],
)
def test_sizes_of_a_drawn_split(tmp_path, count, sizes):
    dataset = opened(write(tmp_path, {"t.csv": table(numbered(count))}))
    assert dataset.split_is_ours
    assert [len(records) for records in dataset.splits.values()] == sizes


def test_a_drawn_split_follows_the_seed_and_not_the_order_of_rows(tmp_path):
    write(tmp_path, {"a.csv": table(numbered(100)), "b.csv": table(numbered(100)[::-1])})
    val = set(ids(opened(tmp_path / "a.csv"))["val"])
    assert val == set(ids(opened(tmp_path / "b.csv"))["val"])
    assert val != set(ids(opened(tmp_path / "a.csv", split_seed=1))["val"])


def test_a_missing_image_is_never_drawn_for_evaluation(tmp_path):
    write(tmp_path, {"t.csv": table(numbered(20))}, numbered(12))
    drawn = ids(opened(tmp_path, val_fraction=0.25, test_fraction=0.25))
    assert len(drawn["val"] + drawn["test"]) == 10
    assert set(drawn["val"] + drawn["test"]) <= set(numbered(12))


def test_a_damaged_image_is_never_drawn_for_evaluation(tmp_path):
    first = ids(opened(write(tmp_path, {"t.csv": table(numbered(30))}, numbered(30))))
    broken = {first["val"][0]: damaged_in_the_middle(0), first["test"][0]: picture(0)[:-50]}
    second = ids(opened(write(tmp_path, broken)))
    assert set(broken) <= set(second["train"]) and list(map(len, second.values())) == [24, 3, 3]


@pytest.mark.parametrize("before", [20, 100, 1000])
def test_an_inherited_split_keeps_its_images_and_draws_the_rest(tmp_path, before):
    stored = ids(opened(write(tmp_path, {"t.csv": table(numbered(before))})))
    names = numbered(20) + [f"new{name}" for name in numbered(180)]
    write(tmp_path, {"t.csv": table(names)})
    now = ids(open_dataset(DataOptions(str(tmp_path)), History(StoredSplit(stored), inherited=True)))
    assert list(map(len, now.values())) == [160, 20, 20]
    assert all(set(stored[split]) & set(names) <= set(now[split]) for split in now)


def test_other_pictures_with_the_same_names_get_their_own_draw(tmp_path):
    source = opened(write(tmp_path / "a", {"t.csv": table(numbered(30))}, numbered(30)), split_seed=5)
    others = {name: picture(name, "PNG") for name in numbered(30)}
    write(tmp_path / "b", others | {"t.csv": table(numbered(30)).replace("picture", "drawing")})

    def inheriting(folder):
        options = DataOptions(str(tmp_path / folder))
        return ids(open_dataset(options, History(stored, inherited=True)))

    stored = StoredSplit.of(source)
    assert inheriting("b") == ids(opened(tmp_path / "b")) != ids(source)
    write(tmp_path / "a", {"t.csv": table(numbered(30)).replace("picture", "photograph")})
    assert inheriting("a") == ids(source)


@pytest.mark.parametrize(
    ("captions", "name", "images", "is_found"),
    [
        ("annotations", "0.jpg", "images", True),
        ("annotations", "0.jpg", "flickr30k-images", True),
        ("annotations", "0.jpg", "holiday-photos", False),
        ("annotations", "https://example.org/0.jpg", "images", False),
        ("web", "0.jpg", "photos", False),
    ],
)
def test_a_neighbouring_folder_serves_only_if_it_belongs(tmp_path, captions, name, images, is_found):
    write(tmp_path, {f"{captions}/t.csv": table([name])}, [f"{images}/0.jpg"])
    dataset = opened(tmp_path / captions)
    assert (files_of(dataset, tmp_path)[name] == f"{images}/0.jpg") == is_found
    assert any(f"{images}/0.jpg" in note for note in dataset.notes) == is_found


@pytest.mark.parametrize(
    ("captions", "image", "is_found"),
    [
        ("t.csv", "downloads/0.jpg", True),
        ("annotations/t.csv", "images/0.jpg", True),
        ("web/t.csv", "mirror/site/0.jpg", True),
        ("web/t.csv", "holiday-photos/0.jpg", False),
    ],
)
def test_a_urls_last_name_serves_only_near_its_captions(tmp_path, captions, image, is_found):
    url = "https://example.org/site/0.jpg"
    dataset = opened(write(tmp_path, {captions: table([url])}, [image]))
    assert files_of(dataset, tmp_path)[url] == (image if is_found else url)
    assert any(image in note for note in dataset.notes) == is_found
    assert files_of(opened(tmp_path, images=str((tmp_path / image).parent)), tmp_path)[url] == image


def test_namesakes_are_told_apart_by_as_much_of_their_path_as_it_takes(tmp_path):
    names = [f"/old/{patient}/front/0.jpg" for patient in "abc"]
    write(tmp_path, {"t.csv": table(names)}, ["scans/a/front/0.jpg", "scans/b/front/0.jpg"])
    assert [files_of(opened(tmp_path), tmp_path)[name] for name in names] == [
        "scans/a/front/0.jpg",
        "scans/b/front/0.jpg",
        names[2],
    ]


def test_val_is_drawn_from_train_and_test_is_left_alone(tmp_path):
    dataset = opened(write(tmp_path, {"train.csv": table(numbered(20)), "test.csv": table(["t.jpg"])}))
    assert dataset.split_is_ours
    assert (len(ids(dataset)["train"]), len(ids(dataset)["val"]), ids(dataset)["test"]) == (18, 2, ["t.jpg"])


def test_a_stored_split_holds_when_the_data_changes(tmp_path):
    stored = ids(opened(write(tmp_path, {"t.csv": table(numbered(30))})))
    gone = stored["val"][0]
    write(tmp_path, {"t.csv": table(name for name in numbered(60) if name != gone)})
    dataset = opened(tmp_path, stored, split_seed=7)
    assert ids(dataset) == {
        "train": stored["train"] + numbered(60)[30:],
        "val": stored["val"][1:],
        "test": stored["test"],
    }
    assert [problem.where for problem in dataset.problems] == [gone]


def test_an_image_in_train_and_val_is_not_trained_on(tmp_path):
    files = {"train.csv": table(["a.jpg", "b.jpg"]), "val.csv": table(["images/B.JPG"])}
    dataset = opened(write(tmp_path, files, ["images/a.jpg", "images/b.jpg"]))
    assert ids(dataset) == {"train": ["a.jpg"], "val": ["b.jpg"]}
    assert [(p.where[-11:], p.what[:33]) for p in dataset.problems] == [
        ("train.csv:3", "b.jpg is in both train and val, s")
    ]


def test_a_folder_of_trains_is_not_a_split(tmp_path):
    names = [f"{folder}/{name}" for folder in ("train_station", "test tubes") for name in numbered(10)]
    assert len(ids(opened(write(tmp_path, {"t.csv": table(names)})))["test"]) == 2


@pytest.mark.parametrize(
    ("written", "on_disk"),
    [
        ("photos\\a.jpg", "photos/a.jpg"),
        ("C:\\Users\\me\\a.jpg", "pics/a.jpg"),
        ("/elsewhere/photos/a.jpg", "photos/a.jpg"),
        ("a.jpg", "deep/down/a.jpg"),
        ("A.JPG", "a.jpg"),
        ("a", "images/a.png"),
        ("/data/upload/3/0a1b2c3d-a.jpg", "photos/a.jpg"),
        ("/data/local-files/?d=photos/a%20b.jpg", "photos/a b.jpg"),
        ("139", "images/000000000139.jpg"),
        ("café #1.jpg", "images/cafe\u0301 #1.jpg"),
    ],
)
def test_images_are_found_as_people_name_them(tmp_path, written, on_disk):
    write(tmp_path, {"t.csv": table([written])}, [on_disk])
    assert list(files_of(opened(tmp_path), tmp_path).values()) == [on_disk]


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    write(tmp_path / "1", {"t.csv": table(["cats/1.jpg", "dogs/1.jpg"])}, ["dogs/1.jpg"])
    assert files_of(opened(tmp_path / "1"), tmp_path / "1")["cats/1.jpg"] == "cats/1.jpg"
    files = {"train.csv": table(numbered(2)), "val.csv": table(numbered(2))}
    write(tmp_path / "2", files, ["train/0.jpg", "train/1.jpg", "val/0.jpg"])
    splits = opened(tmp_path / "2").splits
    names = [record.image.name.removeprefix(f"{tmp_path}/2/") for record in splits["train"] + splits["val"]]
    assert names == ["train/0.jpg", "train/1.jpg", "val/0.jpg", "1.jpg"]


def test_two_folders_that_fit_are_settled_by_the_images_key(tmp_path):
    write(tmp_path, {"t.csv": table(["a.jpg"])}, ["day/a.jpg", "night/a.jpg"])
    assert "--config.data.images" in opened(tmp_path).problems[0].what
    assert files_of(opened(tmp_path, images=str(tmp_path / "night")), tmp_path) == {"a.jpg": "night/a.jpg"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "excel"}, "data.format=excel is not one of auto, karpathy"),
        ({"format": "coco"}, "no captions in the format coco"),
        ({"options": (("tag", 1),)}, "data.options.tag is for a reader"),
        ({"encoding": "klingon"}, "data.encoding=klingon"),
        ({"val_fraction": 0.95}, "add up to less than 1"),
        ({"images": "nowhere"}, r"nowhere does not exist.*data\.images"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(OsicError, match=message):
        opened(write(tmp_path, {"t.csv": table(["a.jpg"])}), **options)


def test_wrong_paths(tmp_path):
    with pytest.raises(OsicError, match=r"typo does not exist.*data\.path"):
        opened(tmp_path / "typo")
    with pytest.raises(OsicError, match=r"only 2 images\. The files in .*:\n  text\.zip: "):
        opened(write(tmp_path, {"text.zip": b"PK"}, numbered(2)))
