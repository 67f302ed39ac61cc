import io
import json
import shutil

import jax
import numpy as np
import pytest

from osic_jax import OSIC, Captioner
from osic_jax.cli import main
from osic_jax.data.images import load_image
from osic_jax.data.records import ImageFile, Record
from osic_jax.runs.trained import open_model
from osic_jax.text.tokens import END, PAD, START, UNKNOWN
from osic_jax.workflows.evaluate import caption_records


def probabilities(model, picture, tokens):
    """Of each token, by teacher forcing, which shares nothing with the search."""
    blueprint, backbone = model.recipe.blueprint(), model.recipe.backbone
    pixels = load_image(picture, backbone.image_size, backbone.resize_filter)[None]

    def logits(params):
        bound = blueprint.bind(params)
        image = bound.read(model.recipe.model_input(pixels)).context
        return bound.decoder(image, np.array([[START, *tokens[:-1]]]), np.arange(len(tokens))[None])[0]

    weights = np.exp(np.asarray(jax.jit(logits)(model.params), float))
    weights[:, [PAD, START, UNKNOWN]] = weights[0, END] = 0
    return weights[range(len(tokens)), tokens] / weights.sum(1)


def test_probabilities_are_the_members_mean_and_a_shared_backbone_runs_once(exports, pictures, monkeypatch):
    names, runs, sights = [exports[name] for name in ("a", "large", "pooled")], [], OSIC.sights
    models, ensemble = list(map(open_model, names)), Captioner.load(names)
    monkeypatch.setattr(OSIC, "sights", lambda self, pixels, *key: runs.append(pixels.shape[1]) or sights(self, pixels))
    stream = io.BufferedReader(io.BytesIO(pictures[0].read_bytes()))
    stream.seekable = bool  # It can be read once, though two sizes are needed.
    (found,) = ensemble.describe(stream)
    assert runs == [8, 12]

    tokens = [*models[0].recipe.tokenizer.encode(found.captions[0]), END][:5]
    expected = np.mean([probabilities(model, pictures[0], tokens) for model in models], axis=0)
    assert [word for word, _ in found.words] == found.captions[0].split()
    np.testing.assert_allclose([p for _, p in found.words], expected[: len(found.words)], rtol=1e-3)
    assert found.log_prob == pytest.approx(np.log(expected).sum(), abs=1e-3)
    # Here one backbone is given pixels, and the other's features come from the cache.
    assert caption_records(models[0], [Record(0, ImageFile(str(pictures[0])), ())], models[1:]) == found.captions


def test_an_ensembles_scores_leave_a_members_own(xe_run, tmp_path, capsys, without_java):
    run = shutil.copytree(xe_run, tmp_path / "run")
    assert main(["eval", "--model", str(run), "--json"]) == 0
    alone, kept = json.loads(capsys.readouterr().out), {file: file.read_bytes() for file in run.glob("eval/*/*")}
    assert main(["eval", "--model", str(run), "--model", str(xe_run), "--json"]) == 0
    twice = json.loads(capsys.readouterr().out)
    assert twice["CIDEr"] == alone["CIDEr"] and [each["model"] for each in twice["members"]] == [str(run), str(xe_run)]
    assert kept and kept == {file: file.read_bytes() for file in run.glob("eval/*/*")}


@pytest.mark.parametrize(
    ("command", "other", "message"),
    [
        ("caption x.jpg", "german", "different tokenizers"),
        ("coco-submission --data . --out out.zip", "german", "different tokenizers"),
        ("export --average --out out", "german", "different tokenizers"),
        ("export --average --out out", "pooled", "differ in shape (dmse, merge)"),
    ],
)
def test_models_that_do_not_go_together_are_named(command, other, message, exports, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), "--model", exports["a"], "--model", exports[other]]) == 2
    error = capsys.readouterr().err
    assert message in error and exports["a"] in error and exports[other] in error and not list(tmp_path.iterdir())


def test_an_average_has_the_mean_weights(exports, tmp_path, capsys):
    names = [exports["a"], exports["b"], exports["b"]]
    assert main(["export", "--average", "--out", str(tmp_path), *(f"--model={name}" for name in names)]) == 0
    assert "started from the same weights" in capsys.readouterr().err
    a, b, mean = (open_model(name).params for name in (*names[:2], tmp_path))
    for name, value in mean.items():
        np.testing.assert_allclose(value, (a[name] + 2 * b[name]) / 3, atol=1e-6)
        assert np.array_equal(value, a[name]) == name.startswith("backbone.")
