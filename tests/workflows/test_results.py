"""Results in tables, and the ids that they may use."""

import json

import pytest
from data.data_builders import parquet, workbook, write

from osic_jax.config import DataOptions
from osic_jax.errors import OsicError
from osic_jax.inference.outputs import CSV_HEADER, csv_row
from osic_jax.workflows.results import read_results
from osic_jax.workflows.score import score_results

SAID = {"a.jpg": "a dog, running", "b.jpg": "", "c.jpg": "-1 cat"}
TRUTH = "what a person wrote"


def lines(header, row):
    return "\n".join([*header, *(row(name, text) for name, text in SAID.items())]) + "\n"


TABLES = {
    "ours.csv": CSV_HEADER + b"".join(csv_row(name, text, 0.5) for name, text in SAID.items()),
    "confidence.csv": lines(["image,caption,confidence"], lambda n, t: f'{n},"{t}",0.5'),
    "bare.tsv": lines([], lambda n, t: f"{n}\t{t}"),
    "objects.tsv": lines([], lambda n, t: f"{n}\t{json.dumps([{'caption': t}])}"),
    "with_references.csv": lines(["image;caption;prediction"], lambda n, t: f"{n};{TRUTH};{t}"),
    "output.csv": lines(["image;reference;output"], lambda n, t: f"{n};{TRUTH};{t}"),
    "sheet.xlsx": workbook({"a": [["image_path", "answer", "prediction"], *([n, TRUTH, t] for n, t in SAID.items())]}),
    "rows.parquet": parquet({"file_name": list(SAID), "generated_text": list(SAID.values())}),
    "rows.jsonl": lines([], lambda n, t: json.dumps({"file_name": n, "text": t})),
    "with_references.json": [{"image_id": n, "caption": TRUTH, "pred": t} for n, t in SAID.items()],
    "dated.json": [{"image_id": n, "caption": t, "generated": "2020-01-01"} for n, t in SAID.items()],
    "pandas.json": {"image": dict(enumerate(SAID)), "caption": dict(enumerate(SAID.values()))},
}


@pytest.mark.parametrize("name", TABLES)
def test_results_in_any_table(tmp_path, name):
    assert read_results(write(tmp_path, {name: TABLES[name]}) / name) == list(SAID.items())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,caption,blip\na.jpg,A dog runs,a dog sits\n", "'caption', 'blip'.*`prediction`"),
        ("image,reference\na.jpg,A dog runs\n", "'reference'.*`prediction`"),
        ("image,caption,confidence\na.jpg,a dog, running,0.5\n", r"r\.csv:2: 4 fields"),
        ("image\tcaption\na.jpg\t['a dog', 'a pup']\n", "2 captions"),
    ],
)
def test_doubtful_results_are_refused(tmp_path, content, message):
    with pytest.raises(OsicError, match=message):
        read_results(write(tmp_path, {"r.csv": content}) / "r.csv")


def text(number):
    return f"a dog{number} runs in field{number}"


def scored(folder, references, results):
    write(folder, {"references.json": references, "results.json": results})
    return score_results(folder / "results.json", DataOptions(str(folder / "references.json")))


def test_results_may_use_the_id_column_of_the_references(tmp_path, without_java):
    references = [{"id": 100 + n, "file_path": f"p{n}.jpg", "captions": [text(n)]} for n in range(3)]
    assert scored(tmp_path, references, {100 + n: text(n) for n in range(3)})["CIDEr"] == pytest.approx(1000)


def test_a_result_for_an_image_whose_references_are_all_flagged_is_left_out(tmp_path, without_java, capsys):
    references = {
        "images": [{"id": n, "file_name": f"p{n}.jpg"} for n in range(3)],
        "annotations": [{"image_id": n, "caption": text(n), "is_rejected": n == 2} for n in range(3)],
    }
    scores = scored(tmp_path, references, {n: text(n) for n in range(3)})
    assert (scores["images"], scores["CIDEr"]) == (2, pytest.approx(1000))
    assert "Left out 1 results" in capsys.readouterr().err


@pytest.mark.parametrize(("start", "end"), [("startseq", "endseq"), ("<start>", "<end>"), ("", "")])
def test_markers_are_named(tmp_path, without_java, capsys, start, end):
    scored(tmp_path, {n: [text(n)] for n in range(3)}, {n: f"{start} {text(n)} {end}" for n in range(3)})
    warned = [line for line in capsys.readouterr().err.splitlines() if "markers" in line]
    assert [f"{start}, {end}" in line for line in warned] == ([True] if start else [])
