"""What `caption` does with a finished caption: Markdown, --prepend, --overwrite, --attention and its confidence."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from osic_jax import Captioner, OsicError, train
from osic_jax.cli import main
from osic_jax.data.images import load_image
from osic_jax.inference.guidance import Word, _as_shown
from osic_jax.runs.documents import read_recipe
from osic_jax.runs.familiar import Familiar
from osic_jax.runs.trained import SHIPPED, open_model
from osic_jax.text.sentences import without_markdown


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (
            "### Scene\n- **Dog:** a *brown* one\n* A `red` ball.\n\nIt is day.",
            "Scene: Dog: a brown one. A red ball. It is day.",
        ),
        ("**A dog runs.**", "A dog runs."),
        ("A sign says 2 * 3 * 4 - x_y_z #1 **", "A sign says 2 * 3 * 4 - x_y_z #1 **"),
    ],
)
def test_markdown_is_removed_and_each_word_keeps_its_probability(written, shown):
    assert without_markdown(written).split() == shown.split()
    words = [Word(word, 1 / len(word.strip("*`:.")) if word.strip("#*-") else 1) for word in written.split()]
    for word, probability in _as_shown(words, shown.split()):
        assert probability == (1 / len(word.strip(":.")) if word.strip("*-") else 1)


def test_prepend_steers_nothing_and_overwrite_keeps_every_old_caption(exports, captioner, pictures, tmp_path):
    for picture in pictures[:2]:
        shutil.copy(picture, tmp_path)
    (tmp_path / "0.caption").write_text("My own")
    command = ["caption", "--model", exports["a"], "--sidecar", str(tmp_path)]
    for text in ("ohwx,", "zxc:", "zxc:"):
        assert main([*command, "--overwrite", "--prepend", text]) == 0
    first, second = captioner(pictures[:2])
    assert {file.name: file.read_text() for file in tmp_path.iterdir() if file.suffix != ".png"} == {
        "0.caption": f"zxc: {first}\n",
        "0.caption.bak": "My own",
        "0.caption.2.bak": f"ohwx, {first}\n",
        "1.txt": f"zxc: {second}\n",
        "1.txt.bak": f"ohwx, {second}\n",
    }
    assert main(["check-data", str(tmp_path)]) == 0 and main([*command[:3], "--overwrite", str(tmp_path)]) == 2


def test_each_word_gets_the_map_that_predicted_it_and_no_picture_is_overwritten(exports, captioner, pictures, tmp_path):
    (found,) = captioner.describe(pictures[0], attention=True)
    opened = open_model(exports["a"])
    model, tokenizer = opened.recipe.blueprint().bind(opened.params), opened.recipe.tokenizer
    context = model.read(opened.recipe.model_input(load_image(pictures[0], 8)[None])).context
    inputs = np.array([[tokenizer.special.start, *tokenizer.encode(found.captions[0])[:-1]]])
    expected = model.decoder.attention_maps(context, inputs, np.indices(inputs.shape)[1])[0]
    assert [word for word, _ in found.attention] == found.captions[0].split()
    np.testing.assert_allclose([weights.ravel() for _, weights in found.attention], expected, atol=1e-5)

    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        shutil.copy(pictures[0], tmp_path / folder)
    assert main(["caption", "--model", exports["a"], "--attention", str(tmp_path / "a"), str(tmp_path)]) == 0
    assert sorted(file.name for file in (tmp_path / "a").iterdir()) == ["0.attention.png", "0.attention2.png", "0.png"]
    assert Image.open(tmp_path / "a/0.attention.png").width > 400
    with pytest.raises(OsicError, match="for a single model"):
        Captioner.load([exports["a"], exports["b"]]).describe(pictures[0], attention=True)


def test_familiarity_is_high_for_fresh_pictures_of_a_known_kind_and_low_for_another():
    rng = np.random.default_rng(0)
    kinds = rng.normal(size=(2, 3, 40))

    def draw(kind, count):
        return (rng.normal(1, 1, (count, 3)) @ kinds[kind] + rng.normal(0, 0.3, (count, 40))).astype(np.float32)

    one = Familiar.from_json(Familiar().including(draw(0, 200)).to_json(), 40)
    both = one.including(draw(1, 200))
    shares = [np.mean([each.familiarity(x) == 1 for x in draw(kind, 400)]) for each in (one, both) for kind in (0, 1)]
    assert shares[0] == pytest.approx(0.95, abs=0.04) and shares[1] < 0.4 and min(shares[2:]) > 0.9


def test_a_run_knows_its_pictures_and_caption_says_when_one_is_unlike_them(tiny, tmp_path, capsys):
    run = train("cpu_xe", tmp_path / "run", tiny | {"train.max_steps": 1})
    assert main(["export", "--workdir", str(run), "--out", str(tmp_path / "export")]) == 0
    Image.new("RGB", (32, 32), "magenta").save(strange := tmp_path / "strange.png")
    capsys.readouterr()
    assert (
        main(
            [
                "caption",
                "--model",
                str(tmp_path / "export"),
                "--json",
                f"{tiny['data.path']}/images/1.png",
                str(strange),
            ]
        )
        == 0
    )
    output = capsys.readouterr()
    scene, other = json.loads(output.out)
    assert scene["confidence"] == pytest.approx(np.exp(scene["log_prob"] / (len(scene["words"]) + 1)))
    assert other["confidence"] == 0 and "strange.png is unlike" in output.err and "SmolVLM" in output.err


@pytest.mark.parametrize("name", SHIPPED)
def test_the_shipped_models_know_their_pictures(name):
    assert read_recipe(SHIPPED[name], False).familiar.subspaces
