import json
import shutil
from pathlib import Path

import pytest

from osic_jax import evaluate
from osic_jax.cli import main

pytestmark = pytest.mark.usefixtures("without_java")

HOSTILE = "[b]5%_$x&{y}\x1b.json"
STORED = Path(__file__).parents[1] / "stored/v1"


def caption(n):
    return f"a dog{n} runs in field{n % 7} today"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {
        "refs.json": {f"{n}.jpg": [caption(n), "a pet"] for n in range(60)},
        "base.json": {f"{n}.jpg": caption(n + n % 2) for n in range(60)},
        "reversed.json": {f"{n}.jpg": caption(n + n % 2) for n in reversed(range(60))},
        HOSTILE: {f"{n}.jpg": caption(n) for n in range(60)},
        "fewer.json": {f"{n}.jpg": caption(n) for n in range(58)},
    }.items():
        Path(name).write_text(json.dumps(content))


@pytest.fixture
def osic(capsys):
    def run(*arguments, status=0):
        found, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
        assert found == status, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


def test_labels_take_the_place_of_the_rows_names(files, osic):
    command = ("compare", "base.json", HOSTILE, "--references", "refs.json")
    plain = osic(*command, "--json")["rows"]
    labelled = osic(*command, "--name", "XE", "--name", "SCST_2", "--json")["rows"]
    assert labelled == [plain[0] | {"name": "XE"}, plain[1] | {"name": "SCST_2"}]
    table = osic(*command, "--name", "XE", "SCST_2", "--latex")
    assert "\nXE & " in table and "\nSCST\\_2 & " in table and ".json" not in table
    assert "each of the 2 rows, and was given 1" in osic(*command, "--name", "XE", status=2)


def test_results_files(files, osic):
    common = ("--references", "refs.json", "--metrics", "diversity", "--json")
    base, better, same = osic("compare", "base.json", HOSTILE, "reversed.json", *common)["rows"]
    assert (base["name"], better["name"], base["against_baseline"]) == ("base.json", HOSTILE, None)
    assert [base["scores"], better["scores"]] == [osic("score", name, *common) for name in ("base.json", HOSTILE)]
    for metric in ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L", "CIDEr"):
        found = better["against_baseline"][metric]
        assert found["difference"] == better["scores"][metric] - base["scores"][metric]
        assert 0 < found["interval"][0] < found["difference"] < found["interval"][1] and found["p"] < 0.001
        assert same["against_baseline"][metric] == {"difference": 0, "interval": [0, 0], "p": 1}
    assert better["against_baseline"]["distinct_words"] == {"difference": 29, "interval": None, "p": None}
    assert "METEOR" not in better["against_baseline"]


def test_names_stay_text(files, osic):
    command = ("compare", "base.json", HOSTILE, "--references", "refs.json")
    assert r"[b]5%_$x&{y}\x1b.json 100.0 +16.7 (" in " ".join(osic(*command).split())
    lines = osic(*command, "--latex").splitlines()
    assert lines[6].startswith(r"{[}b]5\%\_\$x\&\{y\}\textbackslash{}x1b.json & 100.0 & ")
    assert lines[8].startswith(r"95\% interval & (+") and lines[9].startswith(r"p & \textless{}0.001")
    assert {line.count(" & ") for line in lines if line.endswith(r"\\")} == {6}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "base.json fewer.json --references refs.json",
            "different images, so they can't be compared.\nOnly base.json has 58.jpg, 59.jpg.",
        ),
        ("fewer.json base.json --references refs.json --subset", "cover different images"),
        ("fewer.json fewer.json --references refs.json", "missing 2 of the 60"),
        ("base.json reversed.json", "Add --references"),
        ("base.json absent.json --references refs.json", "Cannot read absent.json"),
        ("base.json absent --references refs.json", "no run or export at absent"),
        ("base.json base.json --references refs.json --metrics cider", "always computed"),
        ("base.json --references refs.json", "required: OTHER"),
    ],
)
def test_refusals(files, osic, arguments, message):
    assert message in osic("compare", *arguments.split(), status=2)


def test_one_unsegmented_file_puts_all_in_characters(tmp_path, osic):
    words = {"1.jpg": "黑狗 在 草地 上 跑", "2.jpg": "白猫 在 沙发 上 睡觉"}
    (tmp_path / "words.json").write_text(json.dumps(words))
    (tmp_path / "joined.json").write_text(json.dumps({name: text.replace(" ", "") for name, text in words.items()}))
    words, joined = tmp_path / "words.json", tmp_path / "joined.json"
    first, second = osic("compare", words, joined, "--references", words, "--json")["rows"]
    assert first["scores"] == second["scores"] and first["scores"]["tokenizer"] == "characters"


def test_a_run_its_export_and_its_results_are_equal(tmp_path, osic):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    run, data = stored / "sweep/runs/full-seed42", stored / "data"
    scores = evaluate(run, "val", overrides={"data.path": data})
    names = (stored / "export", run, run / "eval/val/captions.json")
    rows = osic("compare", *names, "--references", data, "--json")["rows"]
    assert [(row["scores"]["ROUGE-L"], row["scores"]["split"]) for row in rows] == [(scores["ROUGE-L"], "val")] * 3
    assert scores["ROUGE-L"] > 0 and rows[2]["against_baseline"]["ROUGE-L"]["p"] == 1
