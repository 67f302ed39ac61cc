import io
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from data_builders import picture, write
from PIL import Image, ImageOps, JpegImagePlugin

from osic_jax.data import images
from osic_jax.data.images import find_images, load_image, try_decoding
from osic_jax.errors import OsicError

NOISE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


def clear_palette():
    image = Image.new("P", (9, 7), 0)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("L", (9, 7), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (9, 7), 1), "PNG", (255, 255, 255)),
        (Image.new("I;16", (9, 7), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("I;16B", (9, 7), 90 * 257), "TIFF", (90, 90, 90)),
        (Image.new("F", (9, 7), 0.2), "TIFF", (51, 51, 51)),
        (Image.new("RGB", (9, 7), (200, 30, 60)).quantize(), "GIF", (200, 30, 60)),
        (clear_palette(), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (9, 7), (255, 0, 0, 128)), "PNG", (255, 127, 127)),
        (Image.new("LA", (9, 7), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (9, 7), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGB", (9, 7), (200, 30, 60)), "WEBP", (200, 30, 60)),
        (Image.new("RGB", (9, 7), (200, 30, 60)), "BMP", (200, 30, 60)),
    ],
)
def test_every_kind_of_image_keeps_its_colour_whatever_it_is_named(tmp_path, image, format, colour):
    image.save(tmp_path / "a.jpg", format)
    loaded = load_image(tmp_path / "a.jpg", 4)
    assert (loaded.shape, loaded.dtype) == ((4, 4, 3), np.uint8)
    assert np.abs(loaded.astype(int) - colour).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(tmp_path / "a", format, exif=exif)
    with Image.open(tmp_path / "a") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(load_image(tmp_path / "a", 16), expected)


def test_the_whole_picture_is_squashed_not_cropped():
    wide = np.zeros((10, 100, 3), np.uint8)
    wide[:, :10, 0] = wide[:, -10:, 2] = 255
    loaded = load_image(wide, 20)
    assert (loaded[:, 0].tolist(), loaded[:, -1].tolist()) == ([[255, 0, 0]] * 20, [[0, 0, 255]] * 20)


@pytest.mark.parametrize(
    "image", [NOISE, NOISE / 255, NOISE.astype(int), NOISE.astype(np.uint16) * 257, Image.fromarray(NOISE)]
)
def test_an_image_of_the_right_size_is_untouched(image):
    np.testing.assert_array_equal(load_image(image, 16), NOISE)


@pytest.mark.parametrize("image", [NOISE.transpose(2, 0, 1), NOISE - 0.5 * 255, np.full((4, 4), np.nan), None])
def test_what_is_not_pixels_is_refused(image):
    with pytest.raises(OsicError):
        load_image(image, 16)


def test_a_large_jpeg_is_decoded_small_and_looks_the_same(tmp_path, monkeypatch):
    Image.fromarray(NOISE).resize((1600, 1200)).save(tmp_path / "a.jpg", quality=95)
    with Image.open(tmp_path / "a.jpg") as image:
        expected = np.asarray(image.resize((64, 64), Image.Resampling.BICUBIC))
    sizes, load = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda self: (sizes.append(self.size), load(self))[1])
    assert np.abs(load_image(tmp_path / "a.jpg", 64).astype(int) - expected).mean() < 1
    assert set(sizes) == {(200, 150)}


def huge(format, side):
    """A small file whose header claims `side` x `side` pixels."""
    data = picture(0, format)
    if format == "JPEG":
        at = data.index(b"\xff\xc0") + 5
        return data[:at] + struct.pack(">HH", side, side) + data[at + 4 :]
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def postscript():
    buffer = io.BytesIO()
    Image.fromarray(NOISE).save(buffer, "EPS")
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (picture(0)[:-200], "truncated"),
        (picture(0)[:30], "damaged"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"\0\0\0\x18ftypheic", "damaged"),
        (postscript(), "not a JPEG"),
        (huge("PNG", 10_000), "limit of 89 million"),
        (huge("PNG", 50_000), "limit of 89 million"),
        (huge("JPEG", 50_000), "limit of 250 million"),
        (huge("JPEG", 15_000), "bytes cannot hold 15000x15000"),
        (huge("JPEG", 15_000).replace(b"\xff\xc0", b"\xff\xc2", 1) + bytes(300_000), "limit of 89 million"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_image_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(OsicError, match=rf"bad\.jpg: .*{cause}"):
        load_image(write(tmp_path, {"bad.jpg": content}) / "bad.jpg", 8)


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_found_and_loads_upright(tmp_path, orientation):
    stored, exif = Image.fromarray(NOISE[:2, :2]).resize((64, 64), Image.Resampling.BICUBIC), Image.Exif()
    exif[0x0112] = orientation
    pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save(
        tmp_path / "IMG.HEIC", quality=95, exif=exif.tobytes()
    )
    (found,) = find_images([tmp_path])
    expected = np.rot90(np.asarray(stored), -1 if orientation == 6 else 0)
    assert np.abs(load_image(found, 64).astype(int) - expected).mean() < 4


def test_bytes_and_open_files(tmp_path):
    buffer = io.BytesIO()
    Image.fromarray(NOISE).save(buffer, "PNG")
    write(tmp_path, {"a": buffer.getvalue()})
    with (tmp_path / "a").open("rb") as file:
        for image in (buffer, buffer.getvalue(), bytearray(buffer.getvalue()), file):
            np.testing.assert_array_equal(load_image(image, 16), NOISE)
    with (tmp_path / "a").open() as file, pytest.raises(OsicError, match='"rb"'):
        load_image(file, 16)


def test_find_images(tmp_path):
    litter = ["._a.jpg", ".cache/a.jpg", "__MACOSX/a.jpg"]
    write(tmp_path, {"notes.txt": "", "broken.jpg": ""}, ["z.PNG", "sub/b.jpg", "a.jpg", "no_suffix", *litter])
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    found = find_images([tmp_path, tmp_path / "notes.txt", tmp_path / "absent.jpg"])
    expected = ["a.jpg", "broken.jpg", "no_suffix", "z.PNG", "sub/b.jpg", "notes.txt", "absent.jpg"]
    assert list(found) == [tmp_path / name for name in expected]


def test_reading_data_imports_nothing_heavy():
    code = "import sys, osic_jax.data.sources.check, osic_jax.data.sources.dataset; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"jax", "grain", "tensorflow_datasets", "pyarrow", "pillow_heif"} & set(modules.split())


def encoded(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def photograph(mode="RGB", **options):
    noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    return encoded(Image.fromarray(noise).resize((320, 240)).convert(mode), "JPEG", quality=90, **options)


END = b"\xff\xd9"
SCAN = b"\x00\x3f\x00"  # The end of a baseline scan's header.
# Each is sound. libjpeg warns of those from "version" on.
SOUND_JPEGS = {
    "plain": photograph(),
    "grey": photograph("L"),
    "cmyk": photograph("CMYK"),
    "progressive": photograph(progressive=True),
    "restarts": photograph(restart_marker_rows=1),
    "thumbnail": photograph(comment=picture(0)),
    "version": photograph().replace(b"JFIF\0\1", b"JFIF\0\3", 1),
    "gap in the header": photograph().replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
    "zeros in the scan's header": photograph().replace(SCAN, bytes(3), 1),
    "spare bytes": photograph()[:-2] + bytes(range(40)) + END,
    "padded": photograph()[:-2] + bytes(9000) + END,
}


@pytest.mark.parametrize("kind", SOUND_JPEGS)
def test_a_sound_jpeg_has_pillows_pixels_and_is_refused_once_most_of_it_is_gone(kind):
    data = SOUND_JPEGS[kind]
    expected = Image.open(io.BytesIO(data)).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(load_image(data, 224), expected)
    assert try_decoding(data + b"a trailer") == ""

    cut = data[: len(data) // 10] + END
    for image in (cut, Image.open(io.BytesIO(cut))):
        with pytest.raises(OsicError, match=r"damaged \(Corrupt JPEG data"):
            load_image(image, 224)
    with pytest.raises(ValueError, match="damaged"):
        try_decoding(cut)


@pytest.mark.parametrize("kept_at_end", [2, 2000])
@pytest.mark.parametrize("optimize", [False, True])
def test_a_jpeg_that_was_overwritten_with_zeros_is_refused(kept_at_end, optimize):
    data = bytearray(photograph(optimize=optimize))
    data[3000:-kept_at_end] = bytes(len(data) - 3000 - kept_at_end)
    with pytest.raises(OsicError, match="damaged"):
        load_image(data, 224)


def deep_png(values):
    """Pillow writes no 16-bit colour."""
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_16_bit_file_is_as_bright_whatever_depth_it_uses(bits, channels):
    values = np.rint(NOISE[..., :channels] / 255 * (2**bits - 1)).astype(np.uint16)
    expected = np.broadcast_to(NOISE[..., :channels], NOISE.shape)
    data = deep_png(np.dstack([values, np.full((16, 16), 65535)]) if channels == 4 else values)
    for image in (data, values):
        assert np.abs(load_image(image, 16).astype(int) - expected).max() <= (bits == 16)
    assert ("16-bit" in try_decoding(data)) == (bits < 16)


def test_a_dark_picture_that_was_widened_to_16_bits_stays_dark():
    dark = NOISE // 20
    np.testing.assert_array_equal(load_image(deep_png(dark.astype(np.uint16) * 257), 16), dark)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("left", "right", "core", "ground"),
    [
        ("white", "white", "white", 0),
        ("white", "red", "red", 0),
        ("white", "black", "black", 128),
        ("black", "black", "white", 255),
        ("red", "blue", "blue", 255),
    ],
)
def test_a_drawing_is_laid_on_a_ground_that_shows_its_outline(left, right, core, ground, mode):
    icon = Image.new("RGBA", (32, 32))
    icon.paste(left, (4, 4, 16, 28))
    icon.paste(right, (16, 4, 28, 28))
    icon.paste(core, (6, 6, 26, 26))
    data = encoded(icon.convert(mode), "PNG")
    loaded = load_image(data, 32)
    assert (loaded[0] == ground).all()
    np.testing.assert_array_equal(loaded[4:28, 4:28], icon.convert(mode).convert("RGB").crop((4, 4, 28, 28)))
    assert ("transparent" in try_decoding(data)) == (ground != 255)


def test_large_pictures_are_all_decoded_by_one_thread(monkeypatch):
    monkeypatch.setattr(images, "_LARGE_PIXELS", 100)
    threads, to_rgb = set(), images.to_rgb
    monkeypatch.setattr(images, "to_rgb", lambda picture: threads.add(threading.get_ident()) or to_rgb(picture))
    data = encoded(Image.fromarray(NOISE), "PNG")
    np.testing.assert_array_equal(load_image(data, 16), NOISE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load_image, [data] * 4, [8] * 4))
    assert len(threads) == 1
    with pytest.raises(OsicError, match="damaged"):
        load_image(data[:200], 8)


def animation(gains, format):
    """Frames of one picture in eight colours, each at that share of its brightness."""
    frames = [Image.fromarray(np.uint8((NOISE > 127) * 240 * gain)) for gain in gains]
    frames[0].save(file := io.BytesIO(), format, save_all=True, append_images=frames[1:], lossless=True)
    return file.getvalue(), [np.asarray(frame) for frame in frames]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
@pytest.mark.parametrize(("gains", "shown"), [([0, 0.3, 0.6, 1, 0.95, 0], 3), ([0.95, 1, 0.5], 0)])
def test_an_animation_is_shown_by_its_first_clear_frame(format, gains, shown):
    data, frames = animation(gains, format)
    opened = Image.open(io.BytesIO(data))
    for source in (data, opened, opened):
        np.testing.assert_array_equal(load_image(source, 16), frames[shown])
    opened.seek(1)  # A frame that the caller chose.
    np.testing.assert_array_equal(load_image(opened, 16), frames[1])


def test_an_animation_that_is_damaged_later_is_shown_by_a_sound_frame():
    data, frames = animation([0.5, 1], "GIF")
    first_ends = len(animation([0.5], "GIF")[0])
    for length in range(first_ends + 30, len(data) - 10, 7):
        np.testing.assert_array_equal(load_image(data[:length], 16), frames[0])


def test_a_tiffs_further_pages_are_mentioned(tmp_path, capsys):
    for name, gains in (("one.tif", [1]), ("two.tif", [0.5, 1])):
        data, pages = animation(gains, "TIFF")
        (tmp_path / name).write_bytes(data)
        np.testing.assert_array_equal(images.load_to_caption(tmp_path / name, [images.Resizing(16)])[0], pages[0])
        assert (name in capsys.readouterr().err) == ("several pages" in try_decoding(data)) == (name == "two.tif")
