import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from osic_jax.data.feature_cache import FeatureCache, weights_digest
from osic_jax.data.images import UnreadableImage
from osic_jax.data.records import ImageFile
from osic_jax.errors import OsicError

SHAPES = [(2, 2, 3), (1, 1, 3)]


class Backbone:
    """Its features are an image's own pixels. It counts the batches of grey pictures, which the probe is not."""

    def __init__(self, fail_after=None, gain=1):
        self.batches, self.fail_after, self.gain = 0, fail_after, gain

    def __call__(self, pixels):
        if (pixels == pixels[..., :1]).all():
            if self.batches == self.fail_after:
                raise KeyboardInterrupt
            self.batches += 1
        features = (self.gain * pixels.astype(np.float32)).astype(np.float16)
        return [features, features[:, :1, :1] + 1]


def paint(path, level):
    Image.new("RGB", (2, 2), (level,) * 3).save(path, "BMP")
    return ImageFile(str(path))


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setenv("OSIC_CACHE_DIR", str(tmp_path / "cache"))
    return [paint(tmp_path / f"{i}.bmp", i) for i in range(7)]


def levels(images, backbone, name="weights"):
    first, second = FeatureCache(name, SHAPES, 2).fill(images, backbone, 2).load(range(len(images)))
    assert first.dtype == np.float16
    np.testing.assert_array_equal(second, first[:, :1, :1] + 1)
    return first.mean((1, 2, 3)).tolist()


def test_each_image_is_extracted_once_even_if_it_moves(images, tmp_path, capsys):
    assert levels(images, Backbone()) == list(range(7))
    assert "7 images: 0.00 GB" in capsys.readouterr().err
    moved = ImageFile(shutil.copy(images[5].name, str(tmp_path / "moved.bmp")))
    assert levels([moved, *images[::-1]], Backbone(fail_after=0)) == [5, 6, 5, 4, 3, 2, 1, 0]


def test_a_file_replaced_with_the_same_size_and_time_is_extracted_again(images):
    levels(images, Backbone())
    before = os.stat(images[2].name)
    while os.stat(images[2].name).st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        paint(images[2].name, 99)
    os.utime(images[2].name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert levels(images, Backbone()) == [0, 1, 99, 3, 4, 5, 6]


def test_other_weights_or_preprocessing_share_nothing(monkeypatch):
    digests = [weights_digest({"w": np.float32([1, x])}) for x in (2, 2.0001)]
    folders = {FeatureCache(digest, SHAPES, size).folder for digest in digests for size in (2, 4)}
    monkeypatch.setattr("osic_jax.data.feature_cache.PREPROCESSING_VERSION", -1)
    assert len(folders | {FeatureCache(digests[0], SHAPES, 2).folder}) == 5


def test_a_backbone_whose_code_changed_gets_features_of_its_own(images, capsys):
    assert levels(images, Backbone()) == list(range(7))
    assert levels(images, Backbone(gain=2)) == list(range(0, 14, 2))
    assert "computes other features" in capsys.readouterr().err
    assert levels(images, Backbone(fail_after=0, gain=2)) == list(range(0, 14, 2))
    assert levels(images, Backbone(fail_after=0, gain=1.0005)) == list(range(7))  # Another machine's rounding.


def test_rows_without_a_probe_are_not_trusted(images):
    levels(images, Backbone())
    (FeatureCache("weights", SHAPES, 2).folder / "probe.f16").unlink()
    assert levels(images, Backbone(gain=2)) == list(range(0, 14, 2))


def test_each_filter_has_its_own_features(images, tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 5, 3), np.uint8))
    picture.save(tmp_path / "noise.png")
    for name in ("bicubic", "bilinear"):
        cached = FeatureCache("weights", SHAPES, 2, name).fill([ImageFile(str(tmp_path / "noise.png"))], Backbone(), 2)
        np.testing.assert_array_equal(cached.load([0])[0][0], picture.resize((2, 2), Image.Resampling[name.upper()]))


def test_filling_resumes_past_torn_writes(images):
    with pytest.raises(KeyboardInterrupt):
        levels(images, Backbone(fail_after=2))
    for name in ("rows.f16", "index"):
        with (FeatureCache("weights", SHAPES, 2).folder / name).open("ab") as file:
            file.write(b"torn!")
    assert levels(images, Backbone(fail_after=2)) == list(range(7))


def test_entries_whose_rows_were_lost_are_not_used(images):
    levels(images, Backbone())
    os.truncate(FeatureCache("weights", SHAPES, 2).folder / "rows.f16", 45)
    assert levels(images[::-1], Backbone()) == [6, 5, 4, 3, 2, 1, 0]
    assert levels(images, Backbone(fail_after=0)) == list(range(7))


def flip(name, at):
    file = FeatureCache("weights", SHAPES, 2).folder / name
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def test_a_damaged_row_is_noticed_and_alone_is_extracted_again(images, capsys):
    cached = FeatureCache("weights", SHAPES, 2).fill(images, Backbone(), 2)
    flip("rows.f16", 3 * 30 + 1)
    with pytest.raises(OsicError, match="damaged while in use"):
        cached.load([3])
    assert levels(images, Backbone(fail_after=1)) == list(range(7))
    assert "1 images are damaged" in capsys.readouterr().err
    assert levels(images, Backbone(fail_after=0)) == list(range(7))


@pytest.mark.parametrize("at", [-28, -12, -1], ids=["digest", "row", "checksum"])
def test_a_damaged_index_leads_to_no_other_images_row(images, at):
    levels(images[:6], Backbone())
    flip("index", at)
    assert levels(images[:6], Backbone(fail_after=1)) == list(range(6))


def test_unreadable_images_fail_only_when_they_are_loaded(images, tmp_path):
    (tmp_path / "2.bmp").write_text("broken")
    (tmp_path / "4.bmp").unlink()
    cached = FeatureCache("weights", SHAPES, 2).fill(images, Backbone(), 2)
    assert cached.load([0, 1, 3, 5, 6])[0].mean((1, 2, 3)).tolist() == [0, 1, 3, 5, 6]
    for index in (2, 4):
        with pytest.raises(UnreadableImage, match=f"{index}.bmp"):
            cached.load([index])


def test_a_small_disk_is_left_alone(images, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    assert FeatureCache("weights", SHAPES, 2).fill(images, Backbone(fail_after=0), 2) is None
    assert "OSIC_CACHE_DIR" in capsys.readouterr().err
