"""Tiles and a prompt for each picture, on a tiny Idefics3. `make parity` compares pixels and ids with transformers'."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from PIL import Image
from tiny import TINY_SCST, lines_of
from tiny_llama import llama_logits

from osic_jax import OSIC, Captioner, OsicError, evaluate, train
from osic_jax.cli import main
from osic_jax.config import DataOptions
from osic_jax.data.images import Resizing, load_resized, tile_grid
from osic_jax.data.records import ImageFile, Record, by_prompt
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.tiles import cut
from osic_jax.devices import DeviceMesh
from osic_jax.inference.features import FeatureExtractor, pixel_inputs
from osic_jax.model.layers import Compute
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.trained import open_model

SIZES = [(90, 30), (50, 80), (7, 7)]  # With three tiles along the longer side: grids of 1x3, 3x2 and 3x3.
PROMPTS = ["a", "What is above the square?", ""]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number, size in enumerate(SIZES):
        Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize(size).save(folder / f"{number}.png")
    return sorted(map(str, folder.iterdir()))


def oracle(vlm, opened, file, prompt, caption):
    """The logits for the conversation as Idefics3's processor writes it, with each tile through the tower alone."""
    tensors = safetensors.numpy.load_file(vlm / "model.safetensors")
    inner = tokenizers.Tokenizer.from_file(str(vlm / "tokenizer.json"))
    resizing = opened.recipe.resizing
    tiles, (rows, columns) = cut(load_resized(file, resizing), resizing)
    (grids,) = opened.recipe.blueprint().bind(opened.params).features(tiles)
    squares = [grid[row : row + 2, at : at + 2].ravel() for grid in np.array(grids) for row in (0, 2) for at in (0, 2)]
    around, tile = "<fake_token_around_image>", "<image>" * 4
    text = "<turn>user:"
    for row in range(1, rows + 1):
        text += "".join(f"{around}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
    text += f"\n{around}<global-img>{tile}{around}{prompt}<done><turn>assistant:"
    ids = np.array([*inner.encode(text).ids, *caption])
    x = tensors["model.text_model.embed_tokens.weight"][ids].astype(float)
    connector = tensors["model.connector.modality_projection.proj.weight"]
    x[ids == inner.token_to_id("<image>")] = np.array(squares, float) @ connector.T
    return llama_logits(tensors, x)[-len(caption) - 1 :]


def test_pictures_with_other_tiles_and_prompts_share_a_batch_and_the_cache_holds_each_tile_once(vlm, files):
    opened = open_model(vlm, overrides={"data.tiles": 3, "model.decoder.prompt": "red"})
    recipe = opened.recipe
    records = [Record(0, ImageFile(file), (), prompt=prompt) for file, prompt in zip(files, PROMPTS, strict=True)]
    pixels = pixel_inputs(recipe, [*records, records[0]])
    cached = FeatureExtractor(recipe, Compute(), opened.params).cached(pixels, DeviceMesh())
    assert cached.views[0].path.stat().st_size == (4 + 7 + 10) * 4 * 4 * 8 * 2

    @jax.jit
    def logits(inputs):
        model = recipe.blueprint().bind(opened.params)
        tokens, positions = np.tile([recipe.tokenizer.special.start, 70], (3, 1)), np.tile([0, 1], (3, 1))
        return model.logits(model.read(inputs), tokens, positions, unpacked=(1, 2))

    expected = [oracle(vlm, opened, file, prompt or "red", [70]) for file, prompt in zip(files, PROMPTS, strict=True)]
    for inputs in (pixels, cached):
        np.testing.assert_allclose(logits(inputs.load(range(3))), expected, atol=5e-3)


def test_no_padding_goes_through_the_tower_and_a_new_prompt_compiles_nothing(vlm, files, monkeypatch):
    seen, traces, features = [], [], OSIC.features

    def counted(model, images):
        traces.append(images.shape)
        jax.debug.callback(lambda: seen.append(1))
        return features(model, images)

    captioner = Captioner.load(vlm, tiles=3, max_words=3)
    monkeypatch.setattr(OSIC, "features", counted)
    together = list(captioner.describe(files, prompt="a"))
    assert len(seen) == 4 + 7 + 10 and set(traces) == {(1, 32, 32, 3)}
    traces.clear()
    other = list(captioner.describe(files, prompt="a red square"))
    assert not traces and all(a.log_prob != b.log_prob for a, b in zip(together, other, strict=True))
    (alone,) = Captioner.load(vlm, tiles=3, max_words=3, prompt="a").describe(files[0])
    assert alone.captions == together[0].captions and alone.log_prob == pytest.approx(together[0].log_prob, abs=1e-3)


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_the_grid_is_known_before_a_picture_is_loaded(tmp_path, kind, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.new("RGB", (300, 110)).save(file := tmp_path / "picture", kind, exif=exif)
    resizing = Resizing(32, "lanczos", 3)
    expected = (2, 3) if orientation < 5 else (3, 2)
    assert tile_grid(file.read_bytes(), resizing) == cut(load_resized(file, resizing), resizing)[1] == expected


def read(folder, name, text, **options):
    for picture in "abc":
        Image.new("RGB", (4, 4), (ord(picture), 0, 0)).save(folder / f"{picture}.png")
    (folder / name).write_text(text)
    records = by_prompt(open_dataset(DataOptions(str(folder / name), **options)).records)
    return {record.id: (record.prompt, *record.captions) for record in records}


def chat(image, *texts):
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    return json.dumps({"image": image, "conversations": turns}) + "\n"


ROWS = [("a.png", "Be brief.", "A dog."), ("a.png", "Say more.", "A dog runs."), ("b.png", "Be brief.", "A cat.")]
TABLE = "\n".join(map(",".join, ROWS))


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("c.csv", "image,prompt,caption\n" + TABLE, {}),
        ("c.csv", "image,instruction,response\n" + TABLE, {}),
        ("c.csv", "image,asked,said\n" + TABLE, {"prompt_column": "asked"}),
        ("c.jsonl", "".join(chat(image, f"<image>\n{prompt}", text) for image, prompt, text in ROWS), {}),
    ],
)
def test_references_are_grouped_by_picture_and_prompt(tmp_path, name, text, options):
    assert read(tmp_path, name, text, **options) == {
        "a.png|1": ROWS[0][1:],
        "a.png|2": ROWS[1][1:],
        "b.png": ROWS[2][1:],
    }


def test_what_is_no_prompt_is_not_taken_for_one(tmp_path):
    rows = "".join(f"{name}.png,by {name} oil on canvas,A view of {name}.\n" for name in "abc")
    plain = {f"{name}.png": ("", f"A view of {name}.") for name in "abc"}
    assert read(tmp_path, "c.csv", "image,prompt,caption\n" + rows) == plain  # Each picture was made from its own.
    assert read(tmp_path, "c.csv", "image,user,caption\n" + rows) == plain
    assert read(tmp_path, "c.csv", "image,prompt,caption\n" + rows, prompt_column="prompt") != plain
    assert read(tmp_path, "c.csv", "image,prompt,caption\n" + TABLE, prompt_column="none")["a.png"][0] == ""


@pytest.fixture(scope="module")
def two_prompts(vlm, tiny, tmp_path_factory):
    """One prompt asks for "red", and the other for "a circle", of every picture."""
    folder = tmp_path_factory.mktemp("two_prompts")
    with (folder / "captions.csv").open("w", newline="") as file:
        rows = [(n, *pair) for n in range(20) for pair in (("left", "red"), ("above", "a circle"))] + [
            (20, "left", "red")
        ]
        csv.writer(file).writerows([("image", "prompt", "caption"), *((f"{n}.png", *pair) for n, *pair in rows)])
    overrides = {"data.path": folder / "captions.csv", "data.images": f"{tiny['data.path']}/images", "data.tiles": 2}
    overrides |= {"train.init_from": vlm, "train.epochs": 20, "train.learning_rate": 0.02, "train.select_by": "last"}
    overrides |= {"data.max_words": 4, "model.decoder.lora_rank": 8, "decode.beam_size": 1, "train.batch_size": 8}
    return train("finetune_vlm", folder / "run", overrides), overrides


def test_one_model_learns_an_answer_to_each_prompt(two_prompts, tiny, tmp_path, capsys, without_java):
    run, overrides = shutil.copytree(two_prompts[0], tmp_path / "run"), two_prompts[1]
    captioner, picture = Captioner.load(run), f"{tiny['data.path']}/images/30.png"
    assert [captioner(picture, prompt=prompt) for prompt in ("above", "left", None)] == ["a circle", "red", "red"]
    assert RunFolder(run).config().model.decoder.prompt == "left" and "data:image" in (run / "report.html").read_text()

    scores = evaluate(run, "val")
    assert scores["images"] == 6 and scores["ROUGE-L"] == pytest.approx(100)
    assert evaluate(run, "val", overrides={"model.decoder.prompt": "above"})["images"] == 3
    data = ["--references", str(overrides["data.path"]), f"--config.data.images={overrides['data.images']}"]
    assert main(["score", str(run / "eval/val/captions.json"), *data, "--subset", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ROUGE-L"] == pytest.approx(100)

    changed = tmp_path / "captions.csv"
    changed.write_text(overrides["data.path"].read_text().replace("above", "below"))
    assert train("finetune_vlm", run, overrides) == run
    with pytest.raises(OsicError, match="has other prompts"):
        train("finetune_vlm", run, overrides | {"data.path": changed})


def test_scst_rewards_each_caption_against_the_references_of_its_prompt(two_prompts, tmp_path):
    overrides = TINY_SCST | {"train.init_from": two_prompts[0], "train.max_steps": 1, "scst.temperature": 0.05}
    line = lines_of(train("finetune_scst", tmp_path / "run", overrides))[-1]
    assert 5 <= line["reward"] <= 7.5  # CIDEr-D gives a copy of its one reference 2.5 for each length of n-gram.


def test_compare_gives_the_prompt_and_the_tiles_to_the_models_that_take_them(vlm, xe_run, files, capsys, without_java):
    arguments = ["--prompt", "a", "--config.data.tiles=2", "--config.data.max_words=3"]
    assert main(["compare", str(xe_run), str(vlm), *arguments]) == 0
    assert main(["compare", str(xe_run), str(xe_run), *arguments]) == 2
    assert main(["caption", "--model", str(xe_run), "--tiles", "2", files[0]]) == 2
    assert "none is being compared" in (errors := capsys.readouterr().err) and "sees each picture whole" in errors
