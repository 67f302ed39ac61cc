import argparse
import json
import sys

import pytest

from osic_jax.cli import main, score
from osic_jax.config import DataOptions
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.errors import OsicError
from osic_jax.metrics import spice
from osic_jax.metrics.extra import ExtraMetrics
from osic_jax.workflows.score import score_results

pytestmark = pytest.mark.usefixtures("without_java")

SPLITS = {"train": range(1, 7), "val": range(7, 10), "test": range(10, 13)}


def caption(number):
    return f"a café dog{number} runs in field{number}"


def entries(numbers, name=lambda number: number):
    return [{"image_id": name(number), "caption": caption(number)} for number in numbers]


def file_name(number):
    return f"COCO_val2014_{number:012}.jpg"


@pytest.fixture
def karpathy(tmp_path):
    images = [
        {"cocoid": n, "filename": file_name(n), "split": split, "sentences": [{"raw": caption(n)}]}
        for split, numbers in SPLITS.items()
        for n in numbers
    ]
    path = tmp_path / "dataset_coco.json"
    path.write_text(json.dumps({"images": images}))
    return DataOptions(str(path))


def table(tmp_path, names):
    path = tmp_path / "captions.csv"
    path.write_text("image,caption\n" + "".join(f"{name},{caption(n)}\n" for n, name in names.items()), "utf-8")
    return DataOptions(str(path))


@pytest.fixture
def results(tmp_path):
    def write(content):
        path = tmp_path / "results.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return write


def assert_perfect(scores, split, images):
    """Only each caption against its own reference gives these."""
    assert (scores["ROUGE-L"], scores["CIDEr"]) == pytest.approx((100, 1000))
    assert (scores["split"], scores["images"]) == (split, images)


@pytest.mark.parametrize(
    "name",
    [
        int,
        str,
        float,
        "{:012}".format,
        file_name,
        lambda n: f"C:\\coco\\{file_name(n)}",
        lambda n: file_name(n).removesuffix(".jpg"),
    ],
)
def test_ways_to_name_an_image(karpathy, results, name):
    assert_perfect(score_results(results(entries([9, 7, 8], name)), karpathy), "val", 3)


def test_coco_ids_against_a_table_of_file_names(tmp_path, results):
    options = table(tmp_path, {n: file_name(n) for n in (1, 2, 3)})
    assert_perfect(score_results(results(entries([3, 1, 2])), options), "all", 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(karpathy, results, encoding):
    text = json.dumps(entries(SPLITS["test"]), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert_perfect(score_results(results(text.encode(encoding)), karpathy), "test", 3)


@pytest.mark.parametrize("wrap", [str, lambda text: [text], lambda text: [{"caption": text}]])
def test_results_keyed_by_image(karpathy, results, wrap):
    assert_perfect(score_results(results({file_name(n): wrap(caption(n)) for n in (9, 7, 8)}), karpathy), "val", 3)


def test_json_lines_and_the_caption_commands_keys(karpathy, results):
    lines = [json.dumps({"image": f"val2014/{file_name(n)}", "Caption": caption(n)}) for n in SPLITS["val"]]
    assert_perfect(score_results(results("\n\n".join(lines).encode()), karpathy), "val", 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no captions"),
        ([], "holds no captions"),
        (b'[\n{"image_id": 7, "caption": "a"},\n', "line 3, column 1: not valid JSON"),
        (b"[" * 100_000, "A results file is a JSON list"),
        (b'[{"image_id": 7, "caption": "a", "caption": "b"}]', '"caption" twice'),
        ({"images": [], "annotations": []}, "goes after --references"),
        ({"id": 7, "caption": "a dog"}, 'no "image_id"'),
        ({"7": ["a dog", "a pup"]}, "2 captions for 7"),
        (b'{"7": "a", "8": "b", "9": "c", "7": "d"}', "duplicate ids: 7"),
        (["a dog"], "entry 1: expected an object"),
        ([*entries([7]), {"image": "8.jpg", "error": "unreadable"}], 'entry 2: no "caption"'),
        ([{"image_id": 7, "caption": None}], "must be one string, not null"),
        ([{"image_id": 7, "caption": ["a", "b"]}], "must be one string"),
        ([{"image_id": True, "caption": "a"}], "whole number or a file name, not true"),
        ([{"image_id": 7.5, "caption": "a"}], "whole number or a file name, not 7.5"),
        (entries([7, 9]), "missing 1 of the 3 images of the val split of .*: 8\\."),
        (entries([7, 8, 9, 10]), "missing 2 of the 6 images of the val\\+test split of .*: 11, 12\\."),
        (entries([7, 8, 9, 99]), "unknown ids, .*: 99\\."),
        (entries(range(100, 125)), ": 100, 101, .*, 109 and 15 more\\."),
        (entries([7, 8, 9]) + entries([8], file_name), "duplicate ids: 8\\."),
    ],
)
def test_faults_are_named(karpathy, results, content, message):
    with pytest.raises(OsicError, match=f"results.json.*{message}"):
        score_results(results(content), karpathy)


def test_an_absent_results_file(karpathy, tmp_path):
    with pytest.raises(OsicError, match=r"Cannot read .*nothing\.json"):
        score_results(tmp_path / "nothing.json", karpathy)


def test_choosing_a_split(karpathy, results, capsys):
    path = results(entries(range(7, 13)))
    assert_perfect(score_results(path, karpathy), "val+test", 6)
    assert_perfect(score_results(path, karpathy, "test"), "test", 3)
    assert "Left out 3 results" in capsys.readouterr().err
    with pytest.raises(OsicError, match="no caption for any image of the train split"):
        score_results(path, karpathy, "train", subset=True)
    with pytest.raises(OsicError, match="missing 6 of the 12"):
        score_results(path, karpathy, "all")


def test_a_subset_is_scored_only_on_request_and_says_so(karpathy, results, capsys):
    scores = score_results(results(entries([7, 9])), karpathy, subset=True)
    assert_perfect(scores, "val", 2)
    assert scores["missing_images"] == 1
    assert "missing 1 of the 3" in capsys.readouterr().err


def test_data_without_splits(tmp_path, results, capsys):
    name = "{}.jpg".format
    options = table(tmp_path, {n: name(n) for n in range(30)})
    drawn = {split: [int(r.id[:-4]) for r in rs] for split, rs in open_dataset(options).splits.items()}
    assert_perfect(score_results(results(entries(range(30), name)), options), "all", 30)
    assert "drawn" not in capsys.readouterr().err
    assert_perfect(score_results(results(entries(drawn["val"], name)), options), "val", 3)
    assert "drawn as in training" in capsys.readouterr().err
    for numbers in (drawn["train"], drawn["train"] + drawn["val"]):
        with pytest.raises(OsicError, match=f"missing {30 - len(numbers)} of the 30"):
            score_results(results(entries(numbers, name)), options)


def test_a_file_name_in_two_folders(tmp_path, results):
    names = {1: "cats/a.jpg", 2: "dogs/a.jpg"}
    options = table(tmp_path, names)
    assert_perfect(score_results(results(entries(names, lambda n: f"/photos/{names[n]}")), options), "all", 2)
    with pytest.raises(OsicError, match=r"fit several images: a\.jpg"):
        score_results(results(entries([1], lambda _: "a.jpg")), options, subset=True)


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    score.add_arguments(parser)
    return score.run(parser.parse_args(map(str, arguments), argparse.Namespace(overrides={})))


def test_the_command(karpathy, results, capsys):
    path = results(entries(SPLITS["val"]))
    assert run_command(path, "--references", karpathy.path, "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert_perfect(scores, "val", 3)
    assert scores["METEOR"] is None

    assert run_command(results(entries([7, 8])), "--references", karpathy.path, "--subset") == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"METEOR n/a", "CIDEr 1000.0 (95% interval 1000.0 to 1000.0)", "missing images 1"} <= set(rows)

    score.print_scores(scores | {"bad_endings": 1.25001, "novel_captions": None, "step": 0}, as_json=False)
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[7:] == ["bad endings 1.3%", "split val", "images 3", "step 0", "tokenizer osic"]


def test_diversity(karpathy, results, capsys):
    captions = {7: "A café dog1 runs in field1.", 8: "a new dog", 9: "a dog with"}  # The first is a training caption.
    scores = score_results(results(captions), karpathy, metrics=ExtraMetrics(["diversity"]))
    expected = {"distinct_words": 9, "mean_length": 4, "novel_captions": 200 / 3}
    assert {name: scores[name] for name in scores["metrics"]["diversity"]} == pytest.approx(expected)
    assert "mean_length" not in score_results(results(captions), karpathy)

    assert run_command(results(entries(range(1, 13))), "--references", karpathy.path, "--metrics", "diversity") == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[8:11] == ["mean length 6.0", "distinct words 28", "novel captions n/a"]


def test_the_command_says_that_it_counts_characters(tmp_path, results, capsys):
    (tmp_path / "refs.json").write_text(json.dumps({"1.jpg": ["黑狗在跑。"], "2.jpg": ["白猫在睡觉。"]}))
    path = results({"1.jpg": "白狗在跑。", "2.jpg": "白猫"})
    assert run_command(path, "--references", tmp_path / "refs.json", "--metrics", "diversity") == 0
    out = " ".join(capsys.readouterr().out.split())
    assert all(text in out for text in ("by character", "METEOR is left out", "mean length 3.0 distinct words 5"))


def test_spice_says_what_to_fetch_and_then_runs_its_jar(karpathy, results, tmp_path, without_java, monkeypatch, capsys):
    monkeypatch.setenv("OSIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(spice, "_JAR", tmp_path / "spice-1.0.jar")  # Wherever CoreNLP is installed, it isn't there.
    command = ["score", str(results(entries([7, 8, 9]))), "--references", karpathy.path, "--metrics", "SPICE", "--json"]
    assert main(command) == 2 and "-m pycocoevalcap.spice.get_stanford_models" in capsys.readouterr().err
    (tmp_path / "corenlp").mkdir()
    for name in ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar"):
        (tmp_path / "corenlp" / name).touch()
    assert main(command) == 2 and "SPICE needs it" in capsys.readouterr().err

    (without_java / "java").write_text(
        f"#!{sys.executable}\nimport shutil, sys\n"
        "if '-lowerCase' in sys.argv: sys.stdout.buffer.write(sys.stdin.buffer.read())\n"
        "elif 'models.jar' in sys.argv[-3]:\n"
        f"    shutil.copy(sys.argv[-1], {str(tmp_path / 'asked.json')!r})\n"
        "    print('All tuples\\n  f-score:\\t0.213 (SPICE metric)\\n  precision:\\t0.500')\n"
    )
    (without_java / "java").chmod(0o755)
    assert main(command) == 0 and json.loads(capsys.readouterr().out)["SPICE"] == 21.3
    assert json.loads((tmp_path / "asked.json").read_text())[1] == {
        "image_id": 1,
        "test": caption(8),
        "refs": [caption(8)],
    }

    (tmp_path / "refs.json").write_text(json.dumps({"1.jpg": ["собака бежит"]}))
    with pytest.raises(OsicError, match="SPICE is for English"):
        score_results(
            results({"1.jpg": "собака"}), DataOptions(str(tmp_path / "refs.json")), metrics=ExtraMetrics(["spice"])
        )


def test_the_published_form_of_reports_through_the_command(tmp_path, results, capsys):
    (tmp_path / "refs.json").write_text(json.dumps({"1.png": ["1. Lungs clear. 2. No effusion."]}))
    path = results({"1.png": "Lungs hazy. No effusion."})
    assert run_command(path, "--references", tmp_path / "refs.json", "--tokenizer", "r2gen", "--json") == 0
    assert json.loads(capsys.readouterr().out)["BLEU-1"] == pytest.approx(100 * 5 / 6)
