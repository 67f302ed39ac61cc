"""A model that knows English words is adapted to German sentences."""

import json
import shutil

import jax
import numpy as np
import pytest
from tiny import TINY_SCST, lines_of

from osic_jax import Captioner, OsicError, evaluate, train
from osic_jax.config import load_config, resolve
from osic_jax.inference.split_decoder import SplitDecoder
from osic_jax.runs.checkpoints import Checkpoints
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.trained import open_model
from osic_jax.text.alignment import Links
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import END
from osic_jax.training.new_words import StartingModel, carry_over, moved_to_meanings, same_tokens
from osic_jax.workflows.train.setup import plan

GERMAN = ["Ein großes Bild (bunt) für 5 €.", "Ein großes Bild, Nummer 2.", "Zwei Formen, grün."]


@pytest.fixture(scope="module")
def german(tiny, xe_run, tmp_path_factory):
    data = shutil.copytree(f"{tiny['data.path']}/images", tmp_path_factory.mktemp("german") / "data")
    rows = [f'{i}.png;"{GERMAN[i % 3]}"\n' for i in range(60)]
    (data / "captions.csv").write_text("Bild;caption\n" + "".join(rows), encoding="utf-8")
    fixed = {"train.init_from": xe_run, "train.learning_rate": 0.03, "train.patience": 6, "data.max_words": 9}
    return fixed | {
        "data.path": data,
        "train.epochs": 40,
        "train.average": 0.8,
        "model.dropout": 0.0,
        "train.report": False,
    }


@pytest.fixture(scope="module")
def tuned(german, tmp_path_factory):
    return train("finetune", tmp_path_factory.mktemp("runs") / "tuned", german)


def test_it_speaks_the_new_language_in_sentences(german, tuned):
    caption = Captioner.load(tuned)(german["data.path"] / "0.png")
    assert caption in GERMAN


def test_captions_are_sentences_if_most_of_the_users_are(german, tiny, xe_run, tuned, tmp_path):
    assert RunFolder(tuned).config().decode.sentences
    for overrides in (german | {"data.path": tiny["data.path"]}, german | {"decode.sentences": False}):
        setup, *_ = plan(resolve(load_config("finetune"), overrides), RunFolder(tmp_path), False)
        assert not setup.recipe.config.decode.sentences
    resumed, *_ = plan(resolve(load_config("finetune"), german), RunFolder(tuned), False)
    assert resumed.recipe.config.decode.sentences


def test_it_stops_when_validation_stops_improving_and_stays_stopped(german, tuned, capsys):
    scores = [line["val_cider"] for line in lines_of(tuned) if "val_cider" in line]
    assert len(scores) < 41 and np.argmax(scores) == len(scores) - 7
    before = lines_of(tuned)
    assert lines_of(train("finetune", tuned, german)) == before and "has finished" in capsys.readouterr().err


def test_an_interrupted_run_with_its_average_resumes_exactly(german, tuned, tmp_path):
    last = RunFolder(tuned).checkpoints.steps()[-1]
    for steps in (1, last - 7, 0):
        train("finetune", tmp_path, german | {"train.max_steps": steps})
        if steps == 1:  # As if it had been killed before its first step was saved.
            shutil.rmtree(tmp_path / "checkpoints/1")
        elif steps:  # `max_steps` validates where a kill would not have.
            shutil.rmtree(tmp_path / f"checkpoints/{steps}")
    ours, theirs = (RunFolder(run).checkpoints.resume() for run in (tmp_path, tuned))
    assert ours.step == last
    jax.tree.map(np.testing.assert_array_equal, ours[1:3], theirs[1:3])


def test_if_training_does_harm_the_run_gives_the_starting_model(tiny, xe_run, tmp_path, capsys, without_java):
    harm = {"data.path": tiny["data.path"], "train.init_from": xe_run, "train.learning_rate": 9.0, "train.max_steps": 2}
    run = train("finetune", tmp_path, harm | {"train.report": False})
    assert "did not beat the starting model" in capsys.readouterr().err
    kept, start = open_model(run), open_model(xe_run)
    jax.tree.map(np.testing.assert_array_equal, kept.params, start.params)
    assert kept.recipe.tokenizer.words == start.recipe.tokenizer.words
    best = max(line.get("val_cider", 0) for line in lines_of(xe_run))
    assert lines_of(run)[0]["val_cider"] == best == pytest.approx(evaluate(run, "val")["CIDEr"])
    assert isinstance(open_model(run, "last").recipe.tokenizer, Subwords)


def test_a_starting_model_that_scores_nothing_is_not_preferred(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (0, 5):
        checkpoints.save(step, {"w": np.ones(1, np.float32)}, {"w": np.ones(1, np.float32)}, {"cider": 0.0})
    checkpoints.wait()
    assert checkpoints.best() == 5


def test_every_known_word_keeps_its_weights_under_the_new_tokenizer(xe_run, tuned):
    old, new = open_model(xe_run), open_model(tuned).recipe.tokenizer
    params = carry_over(old.params, same_tokens(old.recipe.tokenizer, new), open_model(tuned).recipe)
    for word in old.recipe.tokenizer.words[4:]:
        ((was,), (now,)) = old.recipe.tokenizer.encode(word), new.encode(word)
        np.testing.assert_array_equal(params["decoder.words"][now], old.params["decoder.words"][was])
    assert params["decoder.word_bias"][END] == old.params["decoder.word_bias"][END]


def test_a_new_token_moves_to_the_old_ones_that_it_is_linked_with(xe_run, tuned):
    old, recipe = open_model(xe_run), open_model(tuned).recipe
    kept = same_tokens(old.recipe.tokenizer, recipe.tokenizer)
    params = carry_over(old.params, kept, recipe)
    (word,), known = recipe.tokenizer.encode("großes"), max(kept)
    links = Links(np.array([5, 6, 7]), np.array([word, word, known]), np.array([3.0, 1.0, 2.0]))
    moved = moved_to_meanings(params, StartingModel.of(old.recipe, old.params), links, recipe)
    table = old.params["decoder.words"]
    expected = params["decoder.words"].copy()
    expected[word] += 0.9 * table[5] + 0.1 * table[6] - table.mean(0)
    assert moved.keys() == {"decoder.words"}
    np.testing.assert_allclose(moved["decoder.words"], expected, atol=1e-6)


def test_new_words_start_at_what_the_starting_model_says_of_their_pictures(german, xe_run, tmp_path, monkeypatch):
    old = open_model(xe_run)
    first, second = old.recipe.tokenizer.words[6:8]
    overrides = german | {"train.max_steps": 1, "train.learning_rate": 1e-9}
    records = plan(resolve(load_config("finetune"), overrides), RunFolder(tmp_path), False)[0].dataset.splits["train"]
    drafts = [second if "Formen" in record.captions[0] else first for record in records]
    monkeypatch.setattr(SplitDecoder, "__call__", lambda *_: drafts)
    new = open_model(train("finetune", tmp_path, overrides), "last")
    for word, meaning in {"großes": first, "Formen": second}.items():
        row = new.params["decoder.words"][new.recipe.tokenizer.encode(word)]
        nearest = np.linalg.norm(old.params["decoder.words"] - row, axis=1).argmin()
        assert old.recipe.tokenizer.words[nearest] == meaning


def test_a_vocabulary_of_words_grows(german, tiny, xe_run, tmp_path, capsys):
    overrides = tiny | {"data.path": german["data.path"], "train.init_from": xe_run, "train.max_steps": 1}
    old = open_model(xe_run).recipe.tokenizer.words
    new = json.loads((train("cpu_xe", tmp_path, overrides) / "vocab.json").read_text(encoding="utf-8"))["words"]
    assert new[: len(old)] == old and {"großes", "grün", "€"} < set(new[len(old) :])
    assert f"those of {len(old)} of its {len(old)} tokens. {len(new) - len(old)} tokens" in capsys.readouterr().err


def test_scst_goes_on_with_sub_words_and_refuses_other_tokens(tuned, tmp_path):
    overrides = TINY_SCST | {"train.init_from": tuned, "train.max_steps": 1}
    with pytest.raises(OsicError, match=r"data\.tokenizer=words doesn't fit"):
        train("cpu_scst", tmp_path, overrides | {"data.tokenizer": "words"})
    assert lines_of(train("cpu_scst", tmp_path, overrides))[-1]["reward"] > 0
