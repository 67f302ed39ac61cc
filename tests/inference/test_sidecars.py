import os

from data.data_builders import captions, write

from osic_jax.inference.outputs import sidecars_to_write, write_sidecar


def caption_folder(folder):
    missing = sidecars_to_write(sorted(str(file) for file in folder.iterdir() if file.suffix in (".jpg", ".png")))
    return [write_sidecar(file, ["a model wrote this"]) for file in missing.values()]


def test_a_persons_caption_file_is_not_hidden(tmp_path):
    write(
        tmp_path, {"a.caption": "My dog runs on the grass", "b.jpg.CAPTION": "My cat sits"}, ["a.jpg", "b.jpg", "c.jpg"]
    )
    assert caption_folder(tmp_path) == [True]
    expected = {"a.jpg": ["My dog runs on the grass"], "b.jpg": ["My cat sits"], "c.jpg": ["a model wrote this"]}
    assert captions(tmp_path) == expected


def test_the_longest_names(tmp_path, capsys):
    stem = os.pathconf(tmp_path, "PC_NAME_MAX") - len(".jpg")
    # Twins need `.jpg.txt`, for which these have no room.
    write(tmp_path, {}, ["a" * stem + ".jpg", "a" * stem + ".png", "b" * stem + ".jpg", "c.jpg"])
    assert caption_folder(tmp_path) == [False, False, True, True]
    assert "too long" in capsys.readouterr().err
    assert sorted(captions(tmp_path)) == ["b" * stem + ".jpg", "c.jpg"]


def test_blank_files_are_filled_and_masks_get_none(tmp_path):
    blank = {"a.txt": "", "b.jpg.txt": "\ufeff \r\n", "c.caption": "", "twin.txt": ""}
    pictures = ["a.jpg", "b.jpg", "c.jpg", "d.jpg", "twin.jpg", "twin.png"]
    write(tmp_path, blank | {"d.txt": "", "d.caption": "My own"}, [*pictures, "a-masklabel.png"])
    assert caption_folder(tmp_path) == [True] * 5 and caption_folder(tmp_path) == []
    assert captions(tmp_path) == {name: ["a model wrote this"] for name in pictures} | {"d.jpg": ["My own"]}
    assert not (tmp_path / "a-masklabel.txt").exists() and not (tmp_path / "b.txt").exists()


def test_a_file_that_was_filled_meanwhile_is_kept(tmp_path):
    write(tmp_path, {"a.txt": ""}, ["a.jpg"])
    (file,) = sidecars_to_write([str(tmp_path / "a.jpg")]).values()
    file.write_text("My own")
    assert write_sidecar(file, ["a model wrote this"]) and file.read_text() == "My own"
