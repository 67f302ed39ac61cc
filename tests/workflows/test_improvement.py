"""A fine-tuning run says whether it helped, takes added pictures, and is described beforehand by `check-data`."""

import contextlib
import io
import json
import re
import shutil

import jax
import numpy as np
import pytest
from tiny import flags, lines_of

from osic_jax import OsicError, evaluate, train
from osic_jax.cli import main
from osic_jax.data.sources.shapes import write_shapes
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.rounds import archive_round
from osic_jax.runs.trained import open_model
from osic_jax.runs.validations import Validation, change_between, read_validation
from osic_jax.workflows.compare import compare
from osic_jax.workflows.improvement import Improvement, read_improvement
from osic_jax.workflows.report import write_report

pytestmark = pytest.mark.usefixtures("without_java")

CAPTIONS = ["Ein <b>großes</b> Bild, bunt.", "Ein <b>großes</b> Bild, bunt.", "Zwei Formen, grün."]


def improvement(start, final, keeps_start=False):
    sides = [
        Validation(list(range(len(each))), [""] * len(each), {"CIDEr": np.array(each, float)})
        for each in (start, final)
    ]
    return Improvement(*sides, 5, keeps_start)


def test_the_sentence_follows_the_paired_interval():
    spread = np.arange(0, 200, 10)  # Unpaired, it would hide a steady gain of 5.
    assert improvement(spread, spread + 5).sentence(True) == (
        "Better: CIDEr on 20 validation pictures went from 95.0 to 100.0 (+5.0, 95% interval +5.0 to +5.0), "
        "so use this run with `caption` or `export`."
    )
    worse = improvement(spread + 5, spread, keeps_start=True).sentence(True)
    assert worse.startswith("Worse: ") and "(-5.0, 95% interval -5.0 to -5.0), so the run keeps the starting" in worse
    noisy = improvement([100] * 20, [153, 53] * 10)
    assert (
        noisy.sentence(True).startswith("Too close to tell")
        and change_between(noisy.start, noisy.final).difference == 3
    )
    assert "add pictures" in noisy.sentence(True) and "add pictures" not in noisy.sentence(False)
    assert improvement([0] * 20, [0] * 20).outcome == improvement([1] * 5, [9] * 5).outcome == "Too close to tell"


def write_sheet(folder, numbers):
    rows = "".join(f'{n}.png,"{CAPTIONS[n % 3]}"\n' for n in numbers)
    (folder / "captions.csv").write_text(f"image,caption\n{rows}", encoding="utf-8")


@pytest.fixture(scope="module")
def first(xe_run, tmp_path_factory):
    """A finished run on 70 of a folder's 100 pictures, its overrides, and what it printed."""
    folder = tmp_path_factory.mktemp("rounds")
    write_shapes(folder / "shapes", {"train": 100})
    write_sheet(folder / "shapes/images", range(30, 100))  # `xe_run` was trained on those below 48.
    overrides = {"data.path": folder / "shapes/images", "train.init_from": xe_run, "data.max_words": 12}
    overrides |= {"train.epochs": 6, "train.learning_rate": 0.03, "train.average": 0.5, "data.val_fraction": 0.2}
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        run = train("finetune", folder / "run", overrides)
    return run, overrides, printed.getvalue()


@pytest.fixture
def copy(first, tmp_path):
    run, overrides, _ = first
    data = shutil.copytree(overrides["data.path"], tmp_path / "photos")
    return shutil.copytree(run, tmp_path / "run"), overrides | {"data.path": data, "train.report": False}


def test_a_run_ends_with_the_interval_that_compare_gives(first, xe_run):
    run, overrides, printed = first
    found = read_improvement(RunFolder(run))
    scores = [line["val_cider"] for line in lines_of(run) if "val_cider" in line]
    assert (found.start.cider, found.final.cider) == (scores[0], max(scores))
    assert printed.splitlines()[-1] == found.sentence(True) and found.outcome == "Better"
    against = compare([str(run), str(xe_run)], {"data.path": overrides["data.path"]})["rows"][1]["against_baseline"]
    change = change_between(found.start, found.final)
    assert against["CIDEr"]["interval"] == pytest.approx([-change.high, -change.low], abs=0.01)
    assert len(list((run / "val_captions").iterdir())) <= 5 < len(scores)


def test_the_report_has_both_models_captions(first, copy):
    found = read_improvement(RunFolder(first[0]))
    page = (first[0] / "report.html").read_text()
    rows = re.findall(r'alt="Image (\S+)"></td>\s*<td><b dir="auto">(.*?)</b>.*?<b dir="auto">(.*?)</b>', page, re.S)
    assert found.finding in page and len(rows) == 12 and "<b>großes" not in page
    for name, start, final in rows:
        index = found.start.ids.index(name)
        assert start == found.start.captions[index]
        assert final == found.final.captions[index].replace("<", "&lt;").replace(">", "&gt;")
    assert found.finding in write_report(copy[0], {"data.path": copy[0] / "gone"}).read_text()


def files_of(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def checked(capsys, run, overrides, status=0):
    capsys.readouterr()
    assert main(["check-data", "--config", "finetune", "--workdir", str(run), "--json", *flags(overrides)]) == status
    return json.loads(capsys.readouterr().out)


def test_added_pictures_start_a_round_from_the_last_model(copy, capsys):
    run, overrides = copy
    evaluate(run)
    before, was = files_of(run), RunFolder(run).stored_split().splits
    old_captions = read_improvement(RunFolder(run)).final
    write_sheet(overrides["data.path"], range(100))
    planned = checked(capsys, run, overrides)["run"]
    assert planned["starts_from"] == str(run) and files_of(run) == before

    train("finetune", run, overrides | {"train.max_steps": 1})
    assert "New pictures since the run" in capsys.readouterr().err
    assert files_of(run / "rounds/1") == {path: data for path, data in before.items() if path.name != ".lock"}
    assert not (run / "eval").exists() and not (run / "report.html").exists()
    now = RunFolder(run).stored_split().splits
    assert set(was["train"]) < set(now["train"]) and set(was["val"]) <= set(now["val"])
    assert (len(now["train"]), len(now["val"])) == (planned["train_images"], planned["val_images"])
    assert len(now["train"]) + len(now["val"]) == 100
    jax.tree.map(np.testing.assert_array_equal, open_model(run, 0).params, open_model(run / "rounds/1").params)
    start = read_validation(RunFolder(run), 0)
    assert [start.captions[start.ids.index(name)] for name in old_captions.ids] == old_captions.captions

    train("finetune", run, overrides | {"train.max_steps": 1})
    assert "has finished" in capsys.readouterr().err and not (run / "rounds/2").exists()


def test_a_round_that_stopped_before_its_first_checkpoint_still_starts_from_the_last(copy, capsys):
    run, overrides = copy
    archive_round(RunFolder(run))
    assert checked(capsys, run, overrides)["run"]["starts_from"] == str(run / "rounds/1")


@pytest.mark.parametrize("failing", ["shutil.copystat", "osic_jax.runs.rounds.fresh_partial_beside"])
def test_an_archive_that_fails_at_any_stage_costs_no_checkpoint(copy, failing, monkeypatch):
    run = RunFolder(copy[0])
    before = run.checkpoints.resume()

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises((OSError, OsicError)):
        patch.setattr(failing, full_disk)
        archive_round(run)
    assert all(RunFolder(each).checkpoints.steps() for each in run.path.glob("rounds/[0-9]*"))
    jax.tree.map(np.testing.assert_array_equal, run.checkpoints.resume(), before)
    archived = archive_round(run)
    assert archived.path.name == "1"
    jax.tree.map(np.testing.assert_array_equal, archived.checkpoints.resume(), before)


@pytest.mark.parametrize("numbers", [range(40), range(35, 100)], ids=["other pictures", "fewer pictures"])
def test_other_changes_of_the_data_are_refused(copy, numbers, capsys):
    run, overrides = copy
    write_sheet(overrides["data.path"], numbers)
    with pytest.raises(OsicError, match="The data has changed"):
        train("finetune", run, overrides)
    report = checked(capsys, run, overrides, status=2)
    assert report["run"] is None and "The data has changed" in report["error"] and not (run / "rounds").exists()


def test_check_data_describes_the_run_that_training_made(first, tmp_path, capsys):
    run, overrides, _ = first
    report = checked(capsys, tmp_path / "new", overrides)
    model = open_model(run, "last")
    assert report["run"] == {
        "workdir": str(tmp_path / "new"),
        "starts_from": str(overrides["train.init_from"]),
        "resumes_at": None,
        "train_images": 56,
        "val_images": 14,
        "tokens": len(model.recipe.tokenizer),
        "trained_parameters": sum(x.size for name, x in model.params.items() if not name.startswith("backbone.")),
        "batch_size": model.recipe.config.train.batch_size,
        "epochs": 6,
        "steps": model.step,
        "patience": model.recipe.config.train.patience,
    }
    assert {name: split["images"] for name, split in report["splits"].items()} == {"train": 56, "val": 14}
    assert not (tmp_path / "new").exists()

    keys = flags({name: value for name, value in overrides.items() if name != "data.path"})
    assert main(["check-data", str(overrides["data.path"]), "--config", "finetune", "--workdir", str(run), *keys]) == 0
    assert f"The run in {run} is at step {model.step}," in capsys.readouterr().out
    assert main(["check-data", "--config", "cpu_scst", f"--config.train.init_from={run}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["run"]["train_images"] == 56  # SCST takes that run's data.
    assert main(["check-data"]) == main(["check-data", "--config", "finetune"]) == 2
