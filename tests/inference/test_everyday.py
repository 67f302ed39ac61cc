import codecs
import csv
import io
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from osic_jax import Captioner
from osic_jax.cli import main
from osic_jax.data.records import ImageFile, Record
from osic_jax.inference.outputs import csv_row
from osic_jax.runs.trained import open_model
from osic_jax.text.tokens import END
from osic_jax.workflows.evaluate import caption_records


@pytest.fixture
def caption(captioner, tmp_path, monkeypatch, capsysbinary):
    """Runs `osic caption` in an empty folder, with a model that is loaded already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Captioner, "load", lambda *args, **kwargs: captioner)
    return lambda *arguments: (main(["caption", *map(str, arguments)]), capsysbinary.readouterr().out)


def read_back(path, capsysbinary):
    main(["check-data", path, "--json"])
    return {Path(e["image"]).name: e["captions"] for e in json.loads(capsysbinary.readouterr().out)["examples"]}


def test_bytes_and_open_files_are_single_pictures(captioner, pictures):
    (expected,), data = captioner.describe(pictures[0]), pictures[0].read_bytes()
    with pictures[0].open("rb") as file:
        for picture in (data, bytearray(data), io.BytesIO(data), file):
            assert captioner(picture) == expected.captions[0]
            assert [found.log_prob for found in captioner.describe(picture)] == [expected.log_prob]
    assert "Cannot read the bytes" in next(captioner.describe(b"not a picture")).error


def test_threads_share_a_captioner_and_even_a_picture(exports, captioner, pictures):
    expected, fresh = [next(captioner.describe(picture)).words for picture in pictures], Captioner.load(exports["a"])
    assert len(set(map(tuple, expected))) == 4
    shared = [Image.open(pictures[0]), io.BytesIO(pictures[1].read_bytes()), *pictures[2:]]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda picture: next(fresh.describe(picture)).words, shared * 8)) == expected * 8


def test_json_with_a_prefix_and_no_repeats(caption, pictures):
    status, out = caption("--json", "--prefix", "A Zebra,", "--no-repeat", 1, "--n-best", 2, *pictures)
    entries = json.loads(out)
    assert status == 0 and len(entries) == 4
    for entry in entries:
        assert [word["word"] for word in entry["words"]] == entry["caption"].split()
        assert entry["log_prob"] <= sum(math.log(word["probability"]) for word in entry["words"]) + 1e-5
        for text in (each["caption"] for each in entry["n_best"]):
            assert text.startswith("A Zebra,") and len(set(text.lower().split())) == len(text.split())
    assert caption("--csv", "--prefix", "a " * 6, pictures[0]) == (2, b"")


def test_csv_holds_no_formula_and_is_read_back(caption, captioner, pictures, capsysbinary):
    names = ["=1+1.png", '@a,"b".png', "+é.png", "plain.png"]
    for name, picture in zip(names, pictures, strict=True):
        shutil.copy(picture, name)
    status, out = caption("--csv", "--prefix", "=über", *names)
    assert status == 0 and out.startswith(codecs.BOM_UTF8) and out.count(b"\r\n") == 5
    header, *rows = csv.reader(io.StringIO(out.decode("utf-8-sig")))
    assert header == ["image", "caption", "confidence", "cut"]
    assert not any(cell[0] in "=+-@" for row in rows for cell in row)
    Path("captions.csv").write_bytes(out)
    expected = {name: [text] for name, text in zip(names, captioner(names, prefix="=über"), strict=True)}
    assert read_back("captions.csv", capsysbinary) == expected
    assert csv_row("\t=a\x1b.png", "-1\r=2", 0.12345) == b'"./\\t=a\\x1b.png","\'-1\\r=2",0.123,"false"\r\n'


def test_cut_captions_are_marked_counted_and_get_no_full_stop(exports, pictures, monkeypatch, capsys):
    model = open_model(exports["a"], overrides={"decode.sentences": True, "decode.beam_size": 8, "data.max_words": 2})
    monkeypatch.setattr(Captioner, "load", lambda *args, **kwargs: captioner)
    captioner = Captioner(model.recipe, model.params)

    def printed(*flags):
        assert main(["caption", *flags, *map(str, pictures)]) == 0
        return capsys.readouterr()

    out, err = printed("--json", "--n-best=8")
    ranked = [each for entry in json.loads(out) for each in entry["n_best"]]
    cuts = [each["cut"] for each in ranked]
    assert 0 < sum(cuts) < 32 and f"{sum(cuts)} of 32 captions reached the length limit" in err
    assert cuts == [len(each["caption"].split()) == 2 for each in ranked]
    assert cuts == [not each["caption"].endswith(".") for each in ranked]
    assert cuts[::8] == [entry["cut"] for entry in json.loads(out)] == [d.cut for d in captioner.describe(pictures)]
    assert cuts == [row["cut"] == "true" for row in csv.DictReader(io.StringIO(printed("--csv", "--n-best=8").out))]

    model.params["decoder.word_bias"] = model.params["decoder.word_bias"] - 99 * (np.arange(10) == END)
    captioner = Captioner(model.recipe, model.params)
    scored = caption_records(model, [Record(0, ImageFile(str(picture)), ()) for picture in pictures])
    assert [entry["caption"] for entry in json.loads(printed("--coco").out)] == scored
    assert [f"{text}." for text in captioner(pictures)] == scored


def test_confidence_is_the_geometric_mean_of_what_the_model_chose(caption, pictures):
    flags = ("--prefix", "A Zebra,", "--n-best", 2, *pictures)
    ranked = [each for entry in json.loads(caption("--json", *flags)[1]) for each in entry["n_best"]]
    rows = csv.DictReader(io.StringIO(caption("--csv", *flags)[1].decode("utf-8-sig")))
    for row, each in zip(rows, ranked, strict=True):
        words_and_end = len(each["caption"].removeprefix("A Zebra,").split()) + 1
        assert float(row["confidence"]) == pytest.approx(math.exp(each["log_prob"] / words_and_end), abs=5e-4)


def test_sidecars_are_never_overwritten_and_are_read_back(caption, captioner, pictures, capsysbinary):
    names = ["mine.png", "new.png", "twin.jpg", "twin.png"]
    for name, picture in zip(names, pictures, strict=True):
        shutil.copy(picture, name)
    Path("mine.txt").write_text("my own words\n")
    Path("bad.png").write_text("not a picture")
    assert caption("--sidecar", ".")[0] == 1
    Path("bad.png").unlink()
    assert sorted(map(str, Path().glob("*.txt"))) == ["mine.txt", "new.txt", "twin.jpg.txt", "twin.png.txt"]
    expected = {name: [text] for name, text in zip(names, captioner(names), strict=True)}
    assert read_back(".", capsysbinary) == expected | {"mine.png": ["my own words"]}
    assert caption("--sidecar", ".") == (0, b"")
    Path("new.txt").unlink()
    assert caption("--sidecar", ".") == (0, f"new.png\t{expected['new.png'][0]}\n".encode())


def test_samples_follow_the_seed_and_a_cold_one_is_the_greedy_caption(caption, exports, pictures):
    def sampled(*flags):
        return [entry["caption"] for entry in json.loads(caption(*pictures[:1] * 4, "--json", "--sample", *flags)[1])]

    assert sampled("--seed", 1) == sampled("--seed", 1) != sampled("--seed", 2) and len(set(sampled())) > 1
    model = open_model(exports["a"], overrides={"decode.beam_size": 1})
    greedy = Captioner(model.recipe, model.params)(pictures[0])
    assert sampled("--temperature", 1e-4) == sampled("--top-p", 1e-4) == [greedy] * 4
    for flags in (["--seed", 1], ["--sample", "--top-p", 0], ["--sample", "--temperature", "nan"]):
        assert caption(pictures[0], *flags)[0] == 2
