import argparse
import json
import re

import pytest
from data_builders import damaged_in_the_middle, ids, opened, picture, write
from PIL import Image

from osic_jax.cli import check_data
from osic_jax.config import DataOptions
from osic_jax.data.fingerprint import describe_data
from osic_jax.data.records import Dataset, ImageFile, Record
from osic_jax.data.sources.benchmarks import split_note
from osic_jax.data.sources.check import usable
from osic_jax.data.sources.survey import examine
from osic_jax.errors import OsicError
from osic_jax.runs.migrations import guess_skipped

SPLIT_OF = {**{f"{n}.jpg": "train" for n in range(10)}, "v.jpg": "val", "t.jpg": "test"}


@pytest.fixture
def data(tmp_path):
    texts = {"train": "A dog runs.", "val": "A dog eats food", "test": "A dog"}
    rows = "".join(f"{name},{texts[split]},{split}\n" for name, split in SPLIT_OF.items())
    return write(tmp_path / "data", {"t.csv": "image,caption,split\n" + rows}, SPLIT_OF)


def checked(data, splits=("train", "val"), **options):
    return usable(opened(data), DataOptions(str(data), **options), splits)


def run(data, *flags, **overrides):
    parser = argparse.ArgumentParser()
    check_data.add_arguments(parser)
    return check_data.run(parser.parse_args([str(data), *flags], argparse.Namespace(overrides=overrides)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_few_bad_training_images_are_named_and_skipped(data, capsys, format):
    write(data, {"3.jpg": picture(3, format)[:-100], "4.jpg": picture(4, format) + b"a camera's trailer"})
    (data / "5.jpg").unlink()
    assert ids(checked(data))["train"] == [f"{n}.jpg" for n in range(10) if n not in (3, 5)]
    said = capsys.readouterr().err
    assert f"t.csv:5: cannot read {data}/3.jpg" in said
    assert f"t.csv:7: cannot read {data}/5.jpg: no such file" in said


def test_damage_in_the_middle_of_a_jpeg_is_found(data):
    write(data, {"3.jpg": damaged_in_the_middle(3)})
    assert "3.jpg" not in ids(checked(data))["train"]


def test_train_stays_as_it_began_when_images_break_or_mend(data):
    def resumed():
        return usable(opened(data), DataOptions(str(data), max_bad_share=0.3), ("train", "val"), began)

    write(data, {"3.jpg": b"broken"})
    first = checked(data)
    began = json.loads(json.dumps(describe_data(first)))
    write(data, {"3.jpg": picture(3), "4.jpg": b"broken since"})
    (data / "5.jpg").unlink()
    assert (ids(resumed()), describe_data(resumed()), resumed().may_skip) == (ids(first), began, 3)
    write(data, {"t.csv": (data / "t.csv").read_text().replace("runs", "sits")})
    assert describe_data(resumed()) != began


def test_a_run_of_format_1_that_stopped_at_a_damaged_jpeg_resumes(data):
    write(data, {"3.jpg": picture(3)[:-100], "4.jpg": damaged_in_the_middle(4)})
    then = opened(data)
    del then.splits["train"][3]  # All that its check found.
    began = describe_data(then)
    options = DataOptions(str(data))
    now = usable(opened(data), options, ("train", "val"), began, guess_skipped(opened(data), options, began))
    assert (ids(now), describe_data(now)) == (ids(then), began)


def test_cut_captions_are_counted(data, capsys):
    checked(data, max_words=3)
    assert "max_words" not in capsys.readouterr().err
    checked(data, max_words=2)
    assert "10 of the 10 training captions (100%) are longer than 2 words" in capsys.readouterr().err
    run(data, **{"data.max_words": "2"})
    assert "--config.data.max_words" in capsys.readouterr().out


@pytest.mark.parametrize(("count", "words", "message"), [(201, 2, "limit of 200"), (20, 300, "limit of 4,096")])
def test_too_much_text_for_one_image(data, count, words, message):
    write(data, {"t.csv": (data / "t.csv").read_text() + f"0.jpg,{'dog ' * words},train\n" * count})
    with pytest.raises(OsicError, match=f"0.jpg has {count + 1} captions.*{message}"):
        checked(data, max_words=512)
    assert len(checked(data, ["val"], max_words=512).splits["val"]) == 1


def test_too_many_bad_training_images(data):
    write(data, {"0.jpg": b""})
    with pytest.raises(OsicError, match="1 of the 10 train images"):
        checked(data, max_bad_share=0)
    write(data, {"1.jpg": b"", "2.jpg": b""})
    with pytest.raises(OsicError, match=r"(?s)3 of the 10 train images.*--config.data.max_bad_share"):
        checked(data)
    assert len(checked(data, max_bad_share=0.3).splits["train"]) == 7


def test_a_bad_evaluation_image_stops_only_what_needs_it(data):
    write(data, {"t.jpg": b"broken"})
    assert ids(checked(data))["test"] == ["t.jpg"]
    with pytest.raises(OsicError, match=r"(?s)t\.jpg.*change the score"):
        checked(data, ["test"])


def test_a_split_that_is_not_there(tmp_path):
    write(tmp_path, {"t.csv": "image,caption\na.jpg,A dog\nb.jpg,A cat\n"}, ["a.jpg", "b.jpg"])
    with pytest.raises(OsicError, match=r"no test images, only train \(1\), val \(1\)"):
        checked(tmp_path, ["test"])


def test_a_renamed_copy_of_a_held_out_image_is_not_trained_on(data, capsys):
    write(data, {"0.jpg": picture("v.jpg"), "1.jpg": picture("t.jpg")})
    assert ids(checked(data))["train"] == [f"{n}.jpg" for n in range(2, 10)]
    assert f"same picture as {data}/v.jpg in val" in capsys.readouterr().err


def test_a_second_check_reads_only_what_changed_and_writes_nothing_beside_the_data(data, monkeypatch):
    before = set(data.rglob("*"))
    checked(data)
    reads, read = [], ImageFile.read
    monkeypatch.setattr(ImageFile, "read", lambda self: (reads.append(self.name), read(self))[1])
    write(data, {"3.jpg": b"broken since"})
    assert "3.jpg" not in ids(checked(data))["train"]
    assert reads == [str(data / "3.jpg")]
    assert set(data.rglob("*")) == before


def test_a_benchmark_with_other_sizes_than_the_papers_is_pointed_out():
    def note(path, *sizes):
        record = Record(1, ImageFile("/pictures/1000092795.jpg"), ())
        splits = {split: [record] * size for split, size in zip(("train", "val", "test"), sizes, strict=True)}
        return split_note(Dataset("table", splits, files=[path]))

    assert note("/flickr30k/c.csv", 29_000, 1_014, 1_000) is None
    assert note("/mine/c.csv", 80, 10, 10) is None
    assert "80 / 10 / 10 images here and 29,000 / 1,014 / 1,000" in note("/flickr30k/c.csv", 80, 10, 10)
    assert "Flickr30k" in note("/mine/c.csv", 29_783, 1_000, 1_000)


def test_check_data_as_json(data, capsys):
    write(
        data,
        {
            "t.csv": (data / "t.csv").read_text() + "0.jpg,,train\n0.jpg,One more here ok,train\n",
            "1.jpg": b"",
        },
    )
    assert run(data, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["vocabulary"]) == ("table", 3)
    assert report["splits"]["train"] == {
        "images": 10,
        "captions": 11,
        "words": {"min": 3, "mean": 34 / 11, "p99": 4, "max": 4},
        "coverage": 30 / 34,
    }
    assert (report["image_folder"], report["encoding"], report["trainable"]) == (str(data), "utf-8", True)
    assert [example["image"] for example in report["examples"]] == [f"{data}/{n}.jpg" for n in range(10)]
    assert report["examples"][0]["captions"] == ["A dog runs.", "One more here ok"]
    assert report["splits"]["val"]["coverage"] == 0.5
    assert report["problems"] == [
        {"where": f"{data}/t.csv:14", "what": "empty caption for 0.jpg"},
        {"where": f"{data}/t.csv:3", "what": f"cannot read {data}/1.jpg: the file is empty"},
    ]


def test_check_data_prints_its_report_before_refusing(data, capsys):
    (data / "v.jpg").unlink()
    with pytest.raises(OsicError, match="1 of the 1 val images"):
        run(data, **{"data.min_count": "11"})
    said = capsys.readouterr().out
    assert "Vocabulary: 0 words seen 11 times" in said
    assert f"t.csv:12: cannot read {data}/v.jpg: no such file" in said


def test_check_data_says_when_training_would_refuse_what_can_be_read(tmp_path, capsys):
    write(tmp_path, {"t.csv": "image,caption\na.jpg,A dog\nb.jpg,A \x1b[2J cat\n"}, ["a.jpg", "b.jpg"])
    assert run(tmp_path) == 0
    said = capsys.readouterr().out
    assert "data.min_count=1" in said and "train.batch_size=1" in said and "\\x1b[2J" in said
    assert run(tmp_path, "--json") == 0
    assert json.loads(capsys.readouterr().out)["trainable"] is False


def test_pictures_that_are_altered_to_be_seen_are_counted(data):
    icon = Image.new("RGBA", (8, 8))
    icon.paste("white", (2, 2, 6, 6))
    icon.save(data / "0.jpg", "PNG")
    for name, level in (("1.jpg", 3000), ("2.jpg", 4000), ("3.jpg", 50_000)):
        Image.new("I;16", (8, 8), level).save(data / name, "PNG")
    for _ in range(2):  # The second time, checks may be remembered.
        notes = "\n".join(examine(opened(data), DataOptions(path=str(data))).notes)
        assert re.search(r"1 of the pictures, such as \S*0.jpg, .* transparent", notes)
        assert re.search(r"2 of the pictures, such as \S*1.jpg, are 16-bit", notes)
