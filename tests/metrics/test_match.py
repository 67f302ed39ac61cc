"""The match as a metric. `make parity` compares its logits with transformers'."""

import json
import shutil

import numpy as np
import pytest

from examples import clipscore
from osic_jax import ExtraMetrics, OsicError, evaluate
from osic_jax.cli import main
from osic_jax.data.records import ImageFile
from osic_jax.metrics.match import Matcher, ranks_first


def test_recall_counts_captions_that_fit_their_own_picture_best():
    rng = np.random.default_rng(0)
    pictures = rng.normal(size=(1500, 12))
    pictures /= np.linalg.norm(pictures, axis=1, keepdims=True)
    pictures[1] = pictures[0]  # One picture with two prompts.
    texts = pictures + rng.normal(0, 0.2, pictures.shape) * (np.arange(1500) > 1)[:, None]
    expected = [
        np.isclose(max(pictures @ text), own @ text, 0, 1e-12) for text, own in zip(texts, pictures, strict=True)
    ]
    assert ranks_first(texts, pictures).tolist() == expected and 0.3 < np.mean(expected) < 0.95 and all(expected[:2])


def test_eval_score_and_compare_agree_and_score_needs_no_references(
    xe_run, tiny, siglip, tmp_path, capsys, without_java
):
    run = shutil.copytree(xe_run, tmp_path / "run")
    scores = evaluate(run, "val", metrics=ExtraMetrics(["match"], match_model=siglip))
    assert scores["Match-95%"][0] < scores["Match"] < scores["Match-95%"][1] and len(scores["R@1-95%"]) == 2
    assert scores["metrics"] == {"match": ["Match", "R@1"]} and scores["match_model"] == "siglip"

    def printed(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--metrics", "match", "--match-model", siglip, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    results = run / "eval/val/captions.json"
    rows = printed("compare", results, run)["rows"]
    assert rows[0]["scores"]["Match"] == pytest.approx(scores["Match"]) and rows[1]["against_baseline"]["R@1"]["p"] == 1

    captions = json.loads(results.read_text())
    files = [f"{tiny['data.path']}/images/{each['image_id']}" for each in captions]
    by_path = [{"image": file, "caption": each["caption"]} for file, each in zip(files, captions, strict=True)]
    (tmp_path / "mine.json").write_text(json.dumps(by_path))
    alone = printed("score", tmp_path / "mine.json")
    assert (alone["Match"], alone["R@1"], alone["CIDEr"]) == (pytest.approx(scores["Match"]), scores["R@1"], None)
    assert main(["score", str(tmp_path / "mine.json")]) == 2
    assert "--references PATH is required" in capsys.readouterr().err


def test_a_text_is_lower_cased_cut_to_fit_and_cannot_spell_a_special_token(siglip):
    ids, read_at = Matcher(siglip).tokenize(["A Dog", "a dog", "dog " * 50, "</s> \ud800"])
    assert ids[0].tolist() == ids[1].tolist() == [2, 3, 20, *[0] * 9] and ids[2].tolist() == [3] * 11 + [20]
    assert ids[3].tolist().count(20) == 1 and read_at.tolist() == [11] * 4


def test_other_languages_and_other_models_are_refused(siglip, tiny):
    german = ["Ein Hund läuft auf der Wiese.", "Zwei Männer sitzen vor einem Haus.", "Eine Frau und ein Kind."]
    with pytest.raises(OsicError, match="knows only English, and the captions are in another language"):
        Matcher(siglip).score(german, [[]] * 3, [ImageFile("never read")] * 3)
    with pytest.raises(OsicError, match="of type 'dinov2', and must be siglip or clip"):
        ExtraMetrics(["match"], match_model=tiny["model.backbone.name"])
    with pytest.raises(OsicError, match="--match-model needs --metrics match"):
        ExtraMetrics([], match_model=siglip)


def test_the_example_is_the_cosine_that_is_behind_the_logit(siglip, tiny, monkeypatch):
    monkeypatch.setattr(clipscore, "MODEL", siglip)
    images = [ImageFile(f"{tiny['data.path']}/images/{number}.png") for number in range(6)]
    captions = ["a dog", "a red circle", "blue", "a small square above", "cat cat", "green and yellow"]
    logits = Matcher(siglip).score([f"A photo depicts {text}" for text in captions], [[]] * 6, images)["Match"].counts
    expected = 250 * np.maximum((logits[:, 0] + 1) / np.exp(2), 0)
    np.testing.assert_allclose(clipscore.clipscore(captions, [], images)["CLIPScore (SigLIP)"], expected, atol=1e-3)
    assert expected.any()
