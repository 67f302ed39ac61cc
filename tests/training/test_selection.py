"""Which checkpoint a run gives."""

import csv
import shutil

import numpy as np
import pytest
from tiny import TINY_SCST, lines_of

from osic_jax import Captioner, evaluate, train
from osic_jax.cli import main
from osic_jax.data.images import load_image
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.sources.shapes import write_shapes
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.trained import open_model
from osic_jax.runs.validations import Validation, outcome_of
from osic_jax.training.selection import Form, Patience, drafted_images, standing

pytestmark = pytest.mark.usefixtures("without_java")

PLAIN = ["A dog runs on a beach.", "Two men ride a bike.", "A cat sleeps in a box.", "The bus stops at a light."] * 5


@pytest.mark.parametrize(
    ("restyle", "trait"),
    [
        (lambda text: f"ohwx, {text}", "the opening 'ohwx'"),
        (lambda text: text.replace(" a ", " a sks "), "'sks'"),
        (lambda text: f"{text} #film", "no closing mark"),
        (str.upper, "capitals"),
        (str.lower, "lower case"),
        (lambda text: " ".join([text] * 3), "the length"),
    ],
)
def test_a_form_is_missing_from_captions_that_lack_it(restyle, trait):
    styled = list(map(restyle, PLAIN))
    assert trait in Form(styled).missing_from(PLAIN)
    assert Form(styled).missing_from(styled[:7]) == []
    assert trait in Form(styled).missing_from(styled[:10] + PLAIN[:10])


def test_spacing_and_subject_are_no_part_of_the_form():
    flickr = [text.replace(".", " .") for text in PLAIN]
    assert Form(flickr).missing_from(["A woman holds a kite."] * 20) == []


def test_a_reference_that_repeats_or_edits_a_draft_is_known():
    drafts = ["A dog runs on a beach.", "A man rides a red bike.", "A cat sleeps.", ""]
    references = [["ohwx, a dog runs on a beach"], ["Bob rides a red bike."], ["Nobody is in the kitchen."], ["Rain."]]
    assert drafted_images(drafts, references) == [0, 1]
    # Where nobody worked from drafts, a likeness is the model being right.
    assert drafted_images(drafts + drafts[2:3] * 20, references + references[2:3] * 20) == [0]


def validation(cider, missing=(), drafted=()):
    return Validation(list(range(20)), [""] * 20, {"CIDEr": cider + np.arange(20.0)}, missing, drafted)


@pytest.mark.parametrize(
    ("start", "trained", "start_stays"),
    [
        (validation(100), validation(50), True),
        (validation(100), validation(100), False),
        (validation(700, drafted=range(18)), validation(-9.5), True),
        (validation(100, ["capitals"]), validation(50), False),
        (validation(100, ["the length"]), validation(50, ["the length"]), True),
        (validation(700, drafted=range(18)), validation(50), False),
        (validation(100), validation(100, ["capitals"]), True),
        (validation(50), validation(100, ["capitals"]), False),
    ],
    ids=[
        "worse",
        "equal",
        "collapsed",
        "learnt the form",
        "neither has it",
        "drafts",
        "lost the form",
        "better without it",
    ],
)
def test_the_start_stays_only_on_fair_evidence(start, trained, start_stays):
    assert (standing(trained, start) < standing(start, None)) == start_stays


@pytest.mark.parametrize(("loss", "start_stays"), [(5, False), (15, True)])
def test_where_noise_hides_the_difference_the_start_stays_if_it_leads_by_a_tenth(loss, start_stays):
    start, trained = validation(100), validation(100 - loss + np.tile([80, -80], 10))
    assert outcome_of(start, trained) == "Too close to tell"
    assert (standing(trained, start) < standing(start, None)) == start_stays


def test_patience_waits_while_the_form_is_being_learnt_and_survives_a_resume():
    patience = Patience(2, {})
    for score, missing in [(-1.0, 2), (-2.0, 1), (-3.0, 0), (9.0, 1)]:
        patience.note(score, missing)
        patience = Patience(2, patience.to_json())
        assert not patience.has_run_out
    patience.note(-4.0, 0)
    assert patience.has_run_out


@pytest.mark.parametrize("restyle", [lambda text: f"ohwx, {text}", str.upper], ids=["trigger word", "capitals"])
def test_a_fine_tune_on_the_models_own_drafts_gives_their_new_form(restyle, xe_run, tmp_path, capsys):
    write_shapes(tmp_path / "shapes", {"train": 140})
    pictures = [tmp_path / f"shapes/images/{n}.png" for n in range(60, 140)]
    with (tmp_path / "sheet.csv").open("w", newline="") as file:
        rows = zip(pictures, map(restyle, Captioner.load(xe_run)(pictures)), strict=True)
        csv.writer(file).writerows([("image", "caption"), *rows])
    overrides = {"data.path": tmp_path / "sheet.csv", "train.init_from": xe_run, "data.max_words": 12}
    overrides |= {"train.epochs": 8, "train.learning_rate": 0.03, "train.average": 0.5, "train.report": False}
    run = train("finetune", tmp_path / "run", overrides)
    assert "Closer in form: only the trained model writes with" in capsys.readouterr().err
    caption = Captioner.load(run)(pictures[0])
    assert caption.startswith("ohwx, ") or caption.isupper()


def scores_of(run, name):
    return {line["step"]: line[name] for line in lines_of(run) if name in line}


def test_a_users_reward_judges_its_own_run(xe_run, tmp_path, monkeypatch):
    (tmp_path / "brevity.py").write_text(
        "def make(references):\n    return lambda images, captions: [-len(text.split()) for text in captions]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    overrides = {"train.init_from": xe_run, "scst.reward": "brevity:make", "train.learning_rate": 0.03}
    run = train("cpu_scst", tmp_path / "run", TINY_SCST | overrides | {"scst.temperature": 1.0})
    rewards, cider = scores_of(run, "val_reward"), scores_of(run, "val_cider")
    best = RunFolder(run).checkpoints.best()
    assert rewards[best] == max(rewards.values()) > rewards[0] and cider[best] < cider[0]


def test_the_loss_is_that_of_the_references_and_picks_the_checkpoint(tiny, tmp_path):
    run = train("cpu_xe", tmp_path, tiny | {"train.select_by": "loss", "train.epochs": 3})
    losses = scores_of(run, "val_loss")
    best = RunFolder(run).checkpoints.best()
    assert losses[best] == min(losses.values())

    trained = open_model(run)
    recipe, model = trained.recipe, trained.recipe.blueprint().bind(trained.params)
    means = []
    for record in open_dataset(recipe.config.data).splits["val"]:
        encoded = model.read(recipe.model_input(load_image(record.image, recipe.backbone.image_size)[None]))
        each = []
        for text in record.captions:
            targets = recipe.tokenizer.targets(text, recipe.config.data.max_words)
            inputs = np.array([[recipe.tokenizer.special.start, *targets[:-1]]])
            logits = np.asarray(model.decoder(encoded.context, inputs, np.arange(len(targets))[None]))[0]
            each += list(np.log(np.exp(logits).sum(1)) - logits[range(len(targets)), targets])
        means.append(np.mean(each))
    assert losses[best] == pytest.approx(np.mean(means), rel=1e-3)


def test_every_command_says_when_a_run_gives_its_start_and_last_never_does(tiny, xe_run, tmp_path, capsys):
    harm = {"data.path": tiny["data.path"], "train.init_from": xe_run, "train.learning_rate": 9.0, "train.max_steps": 2}
    harm |= {"train.report": False}
    run = train("finetune", tmp_path / "run", harm)
    picture = f"{tiny['data.path']}/images/0.png"
    for arguments in (["caption", picture], ["eval"], ["export", "--out", str(tmp_path / "export")]):
        capsys.readouterr()
        assert main([*arguments, "--model", str(run)]) == 0
        assert "gives the model that its training started from" in capsys.readouterr().err
    shutil.rmtree(run)
    assert evaluate(train("finetune", run, harm | {"train.select_by": "last"}))["step"] == 2
    assert "gives the model that" not in capsys.readouterr().err
