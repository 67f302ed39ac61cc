"""CHAIR, on objects, synonyms and captions of our own, counted by hand."""

import json

import pytest

from osic_jax.cli import main
from osic_jax.metrics.chair import Synonyms

SYNONYMS = """person, man, woman, baby, adult, passenger, child
dog, Puppy
hot dog
train
airplane, jet
bus
knife
wine glass
chair,  seat
toilet
oven, stove, stove top oven
"""
NAMES = [line.split(",")[0] for line in SYNONYMS.splitlines()]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("Two men and a woman's puppies.", ["person", "person", "dog"]),
        ("People, children, buses, knives and wine glasses", ["person", "person", "bus", "knife", "wine glass"]),
        ("A dog eats two hot dogs", ["dog", "hot dog"]),
        ("A train on the train tracks", ["train"]),
        ("A baby dog, an adult animal and a baby", ["dog", "person"]),
        ("A passenger jet, a passenger train and a passenger", ["airplane", "train", "person"]),
        ("The seat of a toilet", ["toilet"]),
        ("A seat by a stove top oven", ["chair", "oven"]),
        ("A busy dogma", []),
    ],
)
def test_mentions(tmp_path, caption, expected):
    (tmp_path / "s.txt").write_text(SYNONYMS, "utf-8-sig", newline="\r\n")
    assert Synonyms.read(tmp_path / "s.txt").mentions(caption) == expected


@pytest.fixture
def run(tmp_path, capsys, monkeypatch, without_java):
    """Four images. The first three are labelled with a dog, and the second one's references name a man too."""
    monkeypatch.chdir(tmp_path)
    references = ["a dog runs", "a man with the dog", "the dog is wet", "a field in the sun"]
    files = {
        "references.json": {
            "images": [{"id": 10 + i, "file_name": f"COCO_val2014_{i:012}.jpg"} for i in range(4)],
            "annotations": [{"image_id": 10 + i, "caption": text} for i, text in enumerate(references)],
        },
        "instances.json": {
            "images": [{"id": i, "file_name": f"{i:012}.jpg"} for i in range(4)],
            "categories": [{"id": 1 + i, "name": name} for i, name in enumerate(NAMES)],
            "annotations": [{"image_id": i, "category_id": 2} for i in range(3)],
        },
    }
    captions = {"wrong": ["a man and a man with a dog", "a woman", "a puppy", "a bus"], "right": references}
    for name, texts in captions.items():
        files[f"{name}.json"] = [{"image_id": 10 + i, "caption": text} for i, text in enumerate(texts)]
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "synonyms.txt").write_text(SYNONYMS)

    def run(*command, objects="instances.json", synonyms="synonyms.txt"):
        flags = ["--metrics", "chair", "--chair-objects", objects, "--chair-synonyms", synonyms]
        status = main([*command, "--references", "references.json", *flags])
        return status, capsys.readouterr()

    return run


def test_the_scores_have_intervals_and_are_compared_in_pairs(run):
    scores = json.loads(run("score", "wrong.json", "--json")[1].out)
    assert (scores["CHAIRs"], scores["CHAIRi"]) == (100 * 2 / 4, 100 * 3 / 6)
    assert scores["CHAIRs-95%"] == [0, 100]  # Each end is one resample in 16.
    assert "50.0  (95% interval 0.0 to 100.0)" in run("score", "wrong.json")[1].out
    against = json.loads(run("compare", "wrong.json", "right.json", "--json")[1].out)["rows"][1]["against_baseline"]
    assert against["CHAIRs"]["difference"] == against["CHAIRi"]["difference"] == -50
    assert against["CHAIRs"]["p"] == pytest.approx(2 / 16, abs=0.02)


def test_files_that_dont_fit_are_named(run, tmp_path):
    instances = json.loads((tmp_path / "instances.json").read_text())
    (tmp_path / "few.json").write_text(json.dumps(instances | {"images": instances["images"][:3]}))
    (tmp_path / "short.txt").write_text("dog, puppy")
    cases = [
        ({"objects": "few.json"}, "lacks 1 of the 4 images"),
        ({"objects": "references.json"}, "is not a file of COCO's instances"),
        ({"synonyms": "short.txt"}, "starts with 'airplane'"),
        ({"synonyms": "gone.txt"}, "Cannot read --chair-synonyms"),
        ({"synonyms": ""}, "needs all three"),
    ]
    for files, message in cases:
        status, printed = run("score", "wrong.json", **files)
        assert status == 2 and message in printed.err


def test_a_metric_with_a_value_for_each_image_gets_an_interval(run, tmp_path):
    (tmp_path / "lengths.py").write_text(
        "def words(captions, *_):\n"
        "    return {'words': [len(c.split()) if 'field' not in c else float('nan') for c in captions]}\n"
    )
    rows = json.loads(run("compare", "wrong.json", "right.json", "--json", "--metrics", "lengths:words")[1].out)["rows"]
    assert [row["scores"]["words"] for row in rows] == [(8 + 2 + 2 + 2) / 4, (3 + 5 + 4) / 3]
    against = rows[1]["against_baseline"]["words"]
    assert against["interval"][0] < against["difference"] == 0.5 < against["interval"][1] and against["p"] > 0.05
