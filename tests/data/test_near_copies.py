"""A picture that was resized or compressed again is known, and one that only looks like it is not."""

import io
import json

import numpy as np
import pytest
from data_builders import ids, opened, write
from near_copies import COPIES, encoded, page, product, scaled, x_ray
from PIL import ExifTags, Image
from test_copies import prepared, table

from osic_jax.cli import main
from osic_jax.config import DataOptions
from osic_jax.data import identity
from osic_jax.data.fingerprint import describe_data, describe_split
from osic_jax.data.identity import identity_of, near_copies
from osic_jax.data.sources.check import usable
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.sources.shapes import write_shapes
from osic_jax.data.sources.splits import History, StoredSplit


def photo(number):
    """Blotches of colour with a finer texture, as in a photograph."""
    rng = np.random.default_rng(number)
    layers = [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize((320, 240)) for side in (5, 30)]
    return Image.blend(*layers, 0.25)


def large(number):
    return encoded(photo(number), "JPEG", quality=90)


def small(number):
    return encoded(scaled(photo(number), 0.6), "JPEG")


def data_of(folder, files, splits=None):
    return write(folder, files | {"t.csv": table(dict.fromkeys(files, "") | (splits or {}))})


def numbers(dataset):
    return {split: sorted(int(name[1:-4]) for name in names) for split, names in ids(dataset).items()}


@pytest.fixture(scope="module")
def pairs():
    return {f"{size.__name__[0]}{n}.jpg": size(n) for n in range(30) for size in (large, small)}


@pytest.mark.parametrize("draw", [photo, page, product, x_ray])
def test_copies_are_found_and_look_alikes_are_not(draw):
    pictures, families = {}, []
    for number in range(12):
        original = draw(number).convert("RGB")
        copies = [COPIES[name](original) for name in ("half, q75", "224x224, q90", "q30")]
        family = dict(map(identity_of, [encoded(original, "BMP"), *copies]))
        pictures |= family
        families.append(set(family))
    groups = near_copies(pictures)
    found = [{digest for digest in groups if groups[digest] == group} for group in set(groups.values())]
    assert sorted(map(sorted, found)) == sorted(map(sorted, families))


def test_the_demos_scenes_are_all_different_and_so_are_their_recoloured_twins(tmp_path):
    write_shapes(tmp_path, {"train": 300})
    files = [file.read_bytes() for file in tmp_path.glob("images/*")]
    turned = [np.roll(Image.open(io.BytesIO(file)), 1, axis=2) for file in files[:100]]  # Red to green, and so on.
    swapped = [encoded(Image.fromarray(pixels), "JPEG") for pixels in turned]
    scenes, recoloured = dict(map(identity_of, files)), dict(map(identity_of, swapped))
    assert len(scenes) == 300 and near_copies(scenes | recoloured) == {}


def test_the_hash_never_changes():
    """Stored records would forget their pictures. Rounding may turn a bit or two on another machine."""
    pixels = np.indices((90, 120, 3)).prod(axis=0) // 40 + np.arange(120)[:, None]
    hashed = identity_of(encoded(Image.fromarray(pixels.astype(np.uint8)))).hash
    assert (int(hashed, 16) ^ 0xAD701D5762FCD02A0F079CCD1831DB5CFD9AD678B2).bit_count() <= 2


def test_a_copy_that_was_turned_upright_is_found():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = encoded(photo(0).transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    assert len(near_copies(dict(map(identity_of, [sideways, small(0)])))) == 2


def test_animations_that_fade_in_are_different_pictures():
    black = Image.new("RGB", (320, 240))
    first, second = (identity_of(encoded(black, "GIF", save_all=True, append_images=[photo(n)])) for n in (0, 1))
    assert first.digest != second.digest and not near_copies(dict([first, second]))


def test_the_search_is_not_quadratic_even_if_all_look_alike(monkeypatch):
    compared = []
    count_bits = np.bitwise_count
    monkeypatch.setattr(np, "bitwise_count", lambda words: compared.append(len(words)) or count_bits(words))
    rng = np.random.default_rng(0)
    pictures = {str(number): rng.bytes(identity.HASH_BYTES).hex() for number in range(10_000)}
    assert near_copies(pictures | {"twin": pictures["7"]}).keys() == {"7", "twin"} and sum(compared) < 10_000
    assert near_copies(dict.fromkeys(pictures, pictures["7"])) == {} and sum(compared) < 800 * 10_000


def test_near_copies_stay_in_one_drawn_split_and_are_counted(pairs, tmp_path, capsys):
    splits = numbers(prepared(data_of(tmp_path, pairs)))
    assert list(map(len, splits.values())) == [48, 6, 6]
    assert all(found[::2] == found[1::2] for found in splits.values())
    assert main(["check-data", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["near_copies"], report["problems"]) == (30, [])


def test_near_copies_join_the_groups_that_the_data_names(pairs, tmp_path):
    rows = [{"images": [f"l{n}.jpg", f"s{n ^ 1}.jpg"], "caption": "Two views"} for n in range(30)]
    splits = numbers(opened(write(tmp_path, pairs | {"t.json": rows})))
    assert all(found.count(n) == found.count(n ^ 1) == 2 for found in splits.values() for n in found)


def test_named_splits_stay_as_published_but_extra_data_loses_its_near_copies(tmp_path, capsys):
    files = {"l0.jpg": large(0), "s1.jpg": small(1), "l1.jpg": large(1), "l2.jpg": large(2)}
    named = data_of(tmp_path / "named", files, dict(zip(files, ["train", "train", "val", "val"], strict=True)))
    extra = data_of(tmp_path / "extra", {"s2.jpg": small(2), "s3.jpg": small(3)})
    splits = ids(prepared(named, extra_train=str(extra)))
    assert splits == {"train": ["l0.jpg", "s1.jpg", "extra_train[1]/s3.jpg"], "val": ["l1.jpg", "l2.jpg"]}
    assert "s1.jpg is in train, and is a near copy of" in capsys.readouterr().err


def test_a_near_copy_that_is_added_later_does_not_leak(pairs, tmp_path):
    before = opened(data_of(tmp_path, {name: file for name, file in pairs.items() if name[0] == "l"}))
    options = DataOptions(str(data_of(tmp_path, pairs)))
    for inherited in (False, True):
        dataset = open_dataset(options, History(StoredSplit.of(before), inherited))
        now = numbers(usable(dataset, options, ("train", "val")))
        assert {split: sorted(set(found)) for split, found in now.items()} == numbers(before)


def test_a_run_of_format_3_resumes_with_its_near_copies_where_they_were(pairs, tmp_path):
    stored = StoredSplit({"train": list(pairs)[1:], "val": ["l0.jpg"]})
    options = DataOptions(str(data_of(tmp_path, pairs)))
    then = open_dataset(options, History(stored))
    began = {"train": describe_split(then.splits["train"]) | {"merged": 0}, "val": describe_split(then.splits["val"])}
    now = usable(then, options, ("train", "val"), began)
    assert (ids(now), describe_data(now)) == (stored.splits, began)


def test_a_near_copy_of_what_was_trained_on_is_not_drawn(tmp_path):
    trained_on = dict(identity_of(large(n)) for n in range(2, 20))
    options = DataOptions(str(data_of(tmp_path, {f"s{n}.jpg": small(n) for n in range(20)})), test_fraction=0)
    assert numbers(open_dataset(options, History(inherited=True, trained_on=trained_on)))["val"] == [0, 1]


@pytest.mark.parametrize("count", [10, 40])
def test_forms_that_differ_in_one_mark_are_not_merged_and_stop_nothing(tmp_path, count):
    forms = [scaled(page(0), 0.5)]
    for number in range(1, count):
        forms.append(forms[0].copy())
        forms[-1].putpixel((number, 5), (0, 0, 0))
    dataset = prepared(data_of(tmp_path, {f"f{n}.png": encoded(form) for n, form in enumerate(forms)}))
    assert list(map(len, dataset.splits.values())) == [0.8 * count, 0.1 * count, 0.1 * count]
