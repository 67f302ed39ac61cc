import itertools
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import MAIN, flags

import osic_jax
from osic_jax.cli import main
from osic_jax.cli.reference import reference


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config cpu_xe --config.train.epoch=3", "Did you mean train.epochs"),
        ("--config cpu_xe --config.model.ddr=1", "model.ddr.mode or model.ddr.layers"),
        ("--config cpu_xe --config.train.epochs=2.5", "train.epochs must be a whole number"),
        ("--config cpu_xe --config.train.learning_rate=nan", "must be above 0"),
        ("--config cpu_xe --config.model.ddr.mode=both", "one of spatial, channel, parallel, cascade"),
        ("--config cpu_xe --config.model.dmse.enabled maybe", "True or False"),
        ("--config cpu_xe --config.model.dmse.enabled", "needs a value"),
        ("--config demo_xe --config.model.heads=5", "multiple of model.heads"),
        ("--config cpu_xe", "--config.data.path="),
        ("--config cpu_xe --config.data.path=nowhere", "nowhere"),
        ("--config cpu", "cpu_xe"),
        ("--config broken.py", "broken.py, line 3"),
        ("--workdir x", "--config"),
        ("--config demo_xe --workdir gs://bucket/run", "--workdir is a URL (gs://...)"),
        ("sweep table4 --config demo_xe --workdir s3://bucket/sweep", "--workdir is a URL (s3://...)"),
        ("report --workdir gs://bucket/run", "--workdir is a URL"),
        ("export --model a --out hf://lab/model", "--out is a URL"),
        ("coco-submission --model a --data b --out gs://bucket/c.zip", "--out is a URL"),
        ("evaluate --workdir x", "Did you mean eval"),
        ("eval --workdir x", "no run or export at x"),
        ("eval --workdir .", "not a run's folder"),
        ("caption --model runs x.jpg", "no run or export at runs"),
        ("caption --n-best 2 --coco x.jpg", "--n-best"),
        ("sweep table5 --config demo_xe --workdir runs/s", "figure5, table4"),
        ("sweep table4 --config demo_xe --workdir runs/s --seeds 1-3", "such as 1,2,3"),
        ("sweep table4 --config demo_xe --workdir runs/s --index 10", "from 0 to 9"),
        ("sweep table4 --config cpu_xe --workdir runs/s", "--config.data.path="),
        ("--config demo_xe --config.train.warmup_steps=1e12", "train.warmup_steps must be from 0 to 1,000,000,000"),
        ("--config demo_xe --config.model.width=1000000", "model.width must be from 2 to 16,384"),
        ("--config demo_xe --workdir runs/a --workdir runs/b", "--workdir takes one value"),
        ("caption --backbone a --backbone b x.jpg", "--backbone takes one value"),
        ("caption --attention a --attention b x.jpg", "--attention takes one value"),
        ("eval --workdir a --workdir b", "--workdir takes one value"),
        ("export --model a --model b --out runs/e", "Add --average"),
        ("export --model a --average --out runs/e", "two or more"),
        ("caption --no-repeat -1 x.jpg", "--no-repeat must be"),
        ("caption --csv --sidecar x.jpg", "not allowed with"),
        ("eval --model a --workdir b", "--workdir"),
        ("sweep deep.json --config demo_xe --workdir runs/s", "deep.json is not a sweep"),
        ("sweep table4 --config demo_xe --workdir runs/s --metrics nowhere:f", "metric nowhere:f can't be imported"),
        ("check-data x --config.seed=1", "only data.* keys"),
        ("--config ~configs/mine.py", "no config ~configs/mine.py"),
        ("--config cpu_xe --config.data.path=~photos/cats", "~photos/cats does not exist"),
        ("score ~results/a.json --references x", "Cannot read ~results/a.json"),
        ("compare ~results/a.json b.json", "Cannot read ~results/a.json"),
        ("eval --model ~runs/a", "no run or export at ~runs/a"),
        ("report --workdir ~runs/a", "~runs/a is not a run's folder"),
        ("sweep ~sweeps/a.json --config demo_xe --workdir ~runs/s", "no sweep ~sweeps/a.json"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("import osic_jax\ndef get_config():\n    osic_jax.load_config().sed = 1\n")
    (tmp_path / "deep.json").write_text('{"a":' * 100_000)
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert message in err and not out and len(err.splitlines()) <= 5
    assert not list(tmp_path.glob("runs/*"))


def test_overrides_in_both_forms_and_the_default_workdir(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    extra = [
        "--config.train.max_steps",
        "1",
        "--config.data.augment",
        "False",
        "--config.train.expects_gpu=true",
    ]
    assert main(["--config", "configs/cpu_xe.py", *flags(tiny), *extra, "--config.train.decay_after=(2, 4)"]) == 0
    config = json.loads((tmp_path / "runs/cpu_xe/config.json").read_text())["config"]
    assert config["data"]["augment"] is False and config["train"]["decay_after"] == [2, 4]
    out, err = capsys.readouterr()
    assert not out and "1 x cpu" in err and "meant for a GPU" in err and "warm-up" in err


def imported_by(arguments):
    program = f"import sys\nfrom osic_jax.cli import main\ntry: main({arguments})\nfinally: print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return set(result.stdout.split())


def test_help_and_caption_import_only_what_they_need(tiny, xe_run):
    assert not imported_by(["--help"]) & {"jax", "numpy"}
    modules = imported_by(["caption", "--model", str(xe_run), f"{tiny['data.path']}/images/0.png"])
    assert "jax" in modules and not modules & {"grain", "tensorflow_datasets", "pyarrow", "pycocoevalcap", "torch"}
    assert "check-data" in subprocess.run([*MAIN, "--help"], capture_output=True, text=True, check=True).stdout


def test_caption_goes_on_past_an_unreadable_image(tiny, xe_run, tmp_path, capsys):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.jpg").write_text("not a picture")
    good = shutil.copy(f"{tiny['data.path']}/images/0.png", tmp_path / "deep/[b]é.png")
    assert main(["caption", "--model", str(xe_run), "--json", str(tmp_path)]) == 1
    bad_entry, good_entry = json.loads(capsys.readouterr().out)
    assert set(bad_entry) == {"image", "error"} and good_entry["image"] == str(good)
    picture = Image.open(good)
    assert osic_jax.Captioner.load(xe_run)([picture, np.asarray(picture)]) == [good_entry["caption"]] * 2


def test_n_best_and_coco_results(tiny, xe_run, tmp_path, capsys):
    for number in (0, 1):
        shutil.copy(f"{tiny['data.path']}/images/{number}.png", tmp_path / f"COCO_val2014_00000000004{number}.jpg")
    assert main(["caption", "--model", str(xe_run), "--json", "--n-best", "3", str(tmp_path)]) == 0
    entries = json.loads(capsys.readouterr().out)
    for entry in entries:
        captions, log_probs = ([each[key] for each in entry["n_best"]] for key in ("caption", "log_prob"))
        assert len(set(captions)) == 3 and captions[0] == entry["caption"] and np.exp(log_probs).sum() < 1
    assert main(["caption", "--model", str(xe_run), "--beam-size", "3", "--coco", str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out) == [
        {"image_id": 40 + i, "caption": entry["caption"]} for i, entry in enumerate(entries)
    ]
    assert osic_jax.Captioner.load(xe_run, beam_size=3)(tmp_path) == [entry["caption"] for entry in entries]


def test_a_captioner_reads_one_batch_ahead_at_most(xe_run):
    endless = (np.full((8, 8, 3), number % 256, np.uint8) for number in itertools.count())
    assert next(osic_jax.Captioner.load(xe_run).describe(endless)).captions
    assert next(endless)[0, 0, 0] == 32


def test_the_reference_is_what_the_program_prints():
    assert (Path(__file__).parents[2] / "docs/reference.md").read_text() == reference(), "run `make docs`"


def test_eval_and_score_print_the_same_json(tiny, xe_run, tmp_path, capsys, without_java):
    run = shutil.copytree(xe_run, tmp_path / "run")
    assert main(["eval", "--workdir", str(run), "--checkpoint", "44", "--beam-size", "1", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert [scores[key] for key in ("split", "step", "beam_size")] == ["test", 44, 1]
    assert {"bad_endings", "mean_length", "distinct_words", "novel_captions"} < set(scores)
    (captions,) = run.glob("eval/test-*/captions.json")
    assert main(["score", str(captions), "--references", tiny["data.path"], "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["CIDEr"] == scores["CIDEr"] > 0
    assert main(["eval", "--workdir", str(run), "--checkpoint", "3"]) == 2


def test_coco_submission(tiny, xe_run, tmp_path):
    for split in ("val2014", "test2014"):
        (tmp_path / split).mkdir()
        shutil.copy(f"{tiny['data.path']}/images/0.png", tmp_path / split / f"COCO_{split}_000000000042.jpg")
    out = tmp_path / "results.zip"
    assert main(["coco-submission", "--workdir", str(xe_run), "--data", str(tmp_path), "--out", str(out)]) == 0
    caption = osic_jax.Captioner.load(xe_run)(f"{tiny['data.path']}/images/0.png")
    with zipfile.ZipFile(out) as archive:
        assert [json.loads(archive.read(name)) for name in archive.namelist()] == [
            [{"image_id": 42, "caption": caption}]
        ] * 2


def test_every_exported_name_exists():
    assert [getattr(osic_jax, name).__name__ for name in osic_jax.__all__] == osic_jax.__all__
