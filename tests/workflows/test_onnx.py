"""`osic export --format onnx`, and the folder that it writes."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx_speed
import pytest
from PIL import Image
from tiny import TINY

from osic_jax.cli import main
from osic_jax.config import load_config, resolve
from osic_jax.pretrained.swin.model import SwinConfig
from osic_jax.pretrained.vit.model import ViTConfig
from osic_jax.runs.export import write_export
from osic_jax.runs.recipe import Recipe
from osic_jax.text.subwords import Subwords
from osic_jax.text.words import Vocabulary
from osic_jax.workflows.onnx.operators import RULES

CAPTIONS = ["A dog's ball (red) rolls, and 3 cats watch.", "Zwei Hunde laufen über die Straße!", "one two three four"]
SWIN = SwinConfig(width=4, depths=(2, 1), heads=(1, 2), window=2, image_size=16, resize_filter="bilinear")
VIT = ViTConfig(8, 4, 2, 8, image_size=18, patch=4, grid=2, activation="gelu_pytorch_tanh", embed_norm=True)
PAPER = {"model.dmse.enabled": True, "model.dmse.merge": "patch", "model.ddr.layers": 1, "model.backbone.frozen": False}

# Runs a script that may import only the standard library and these packages.
CONFINED = """
import runpy, sys, pathlib
allowed, script = {*sys.stdlib_module_names, "osic_lib", *sys.argv[1].split()}, pathlib.Path(sys.argv[2])
class Gate:
    def find_spec(name, *_):
        if name.partition(".")[0] not in allowed and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
sys.meta_path.insert(0, Gate)
sys.path[0], sys.argv = str(script.parent), sys.argv[2:]
runpy.run_path(str(script), run_name="__main__")
"""


def caption_py(folder, *arguments, without=""):
    needs = re.findall(r"(?m)^\w+", (folder / "requirements.txt").read_text().replace("pillow", "PIL"))
    allowed = " ".join(name for name in needs if name != without)
    command = [sys.executable, "-c", CONFINED, allowed, folder / "caption.py", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def to_onnx(model, out, *options):
    return main(["export", "--model", str(model), "--out", str(out), "--format", "onnx", *options])


@pytest.fixture(scope="module")
def random_model(random_params, tmp_path_factory):
    def make(backbone, tokenizer, overrides, dtype="float32"):
        config = resolve(load_config("cpu_xe"), TINY | {"model.backbone.name": "/none"} | overrides)
        data = {split: {"images": 1} for split in ("train", "val")}
        recipe, out = Recipe(config, backbone, tokenizer.grown(CAPTIONS, 1, 4), data), tmp_path_factory.mktemp("model")
        params = random_params(recipe.blueprint())
        # Without gains near 1 and a loud image, every picture would get the same caption.
        params = {name: x + name.endswith(".scale") for name, x in params.items()}
        params["decoder.layers.0.cross_out.kernel"] *= 10
        tokens = range(len(recipe.tokenizer))  # Most sub-words are bytes that spell nothing: favour whole words.
        params["decoder.word_bias"] += [5 * (len(recipe.tokenizer.decode([token])) > 1) for token in tokens]
        write_export(out, recipe, params, 1, dtype)
        return out

    return make


@pytest.fixture(scope="module")
def vit(random_model):
    return random_model(VIT, Subwords.of_bytes(), {"data.max_words": 4, "decode.sentences": True}, "float16")


@pytest.fixture(scope="module")
def swin(random_model, tmp_path_factory):
    """The model and its ONNX export."""
    model, out = random_model(SWIN, Vocabulary(), PAPER), tmp_path_factory.mktemp("onnx") / "new/out"
    assert to_onnx(model, out) == 0
    return model, out


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Those that a plain `Image.open` and `resize` would get wrong, and one that is none."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    clear = Image.fromarray(rng.integers(0, 256, (3, 4, 4), np.uint8))
    clear.save(folder / "clear\x1b[31m.png")
    (exif := Image.Exif())[0x0112] = 6
    clear.convert("RGB").resize((400, 300)).save(folder / "sideways.jpg", exif=exif)
    (folder / "deep").mkdir()
    Image.fromarray(rng.integers(50_000, 65_536, (2, 2), np.uint16)).save(folder / "deep/sixteen.png")
    Image.fromarray(rng.integers(0, 40, (3, 4), np.uint8)).save(folder / "no suffix", "GIF")
    (folder / "page.jpg").write_text("<html>")
    return folder


def assert_prints_as_osic_caption(model, folder, pictures, capsys):
    capsys.readouterr()
    assert main(["caption", "--model", str(model), str(pictures)]) == 1
    expected, done = capsys.readouterr().out, caption_py(folder, pictures, "--batch-size=3")
    assert (done.returncode, done.stdout) == (1, expected)
    assert re.fullmatch(r"warning: Cannot read .*page.jpg: it is HTML.*\n(warning: .* cut.\n)?", done.stderr)
    assert len({line.split("\t")[1] for line in expected.splitlines()}) > 1


def test_the_papers_model_prints_what_osic_caption_prints(swin, pictures, capsys):
    assert_prints_as_osic_caption(*swin, pictures, capsys)
    assert (swin[1] / "requirements.txt").read_text().count("\n") == 4


def test_so_does_a_frozen_vit_with_subwords_in_float16(vit, pictures, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx.data").write_text("Another export's.")
    assert to_onnx(vit, "out", "--float16") == 0
    assert not list(tmp_path.rglob("__pycache__"))
    assert (tmp_path / "out/model.onnx.data").stat().st_mode == (tmp_path / "model.onnx.data").stat().st_mode
    assert_prints_as_osic_caption(vit, tmp_path / "out", pictures, capsys)


def test_its_json_has_the_same_scores_and_errors(swin, pictures, capsys):
    main(["caption", "--model", str(swin[0]), "--json", str(pictures)])
    expected, found = json.loads(capsys.readouterr().out), json.loads(caption_py(swin[1], "--json", pictures).stdout)
    for field in ("error", "cut"):
        assert [entry.get(field) for entry in found] == [entry.get(field) for entry in expected]
    log_probs = [entry["log_prob"] for entry in expected if "caption" in entry]
    # On a picture of little contrast, the norm along the token axis magnifies rounding.
    assert [entry["log_prob"] for entry in found if "caption" in entry] == pytest.approx(log_probs, abs=0.01)


@pytest.mark.parametrize(
    ("primitive", "rule", "message"),
    [
        ("sin", RULES["cos"], "differs from the original"),
        ("sin", lambda graph, out, x, **_: graph.op("Not", x.name), "does not run"),
        ("tanh", None, "uses JAX's primitive `tanh`"),
    ],
)
def test_a_failed_export_leaves_nothing(primitive, rule, message, vit, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(RULES, primitive, rule) if rule else monkeypatch.delitem(RULES, primitive)
    assert to_onnx(vit, tmp_path / "new/out") == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named_before_the_model_is_opened(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert to_onnx(tmp_path / "no model", tmp_path / "out") == 2
    assert "needs onnxruntime. Install the extra: pip install 'osic-jax[onnx]'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("onnx.json", '{"format_version": 99}', "format version 99"), ("model.onnx.data", "", "Copy or export it again")],
)
def test_a_damaged_folder_is_named(file, content, message, swin, pictures, tmp_path):
    folder = shutil.copytree(swin[1], tmp_path / "copy")
    (folder / file).write_text(content)
    done = caption_py(folder, pictures)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_zeroed_bytes_give_no_caption(name, swin, pictures, tmp_path):
    file = shutil.copytree(swin[1], tmp_path / "copy") / name
    data = file.read_bytes()
    tenth = len(data) // 10
    file.write_bytes(data[:tenth] + bytes(tenth) + data[2 * tenth :])
    done = caption_py(file.parent, pictures)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{name} is damaged" in done.stderr


def test_a_missing_package_is_named(swin, pictures, tmp_path):
    assert "pip install -r" in caption_py(swin[1], pictures, without="onnxruntime").stderr
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    assert "phone.heic: it needs `pip install pillow_heif`" in caption_py(swin[1], tmp_path).stderr


def test_the_benchmark_reads_each_caption_and_refuses_a_failed_run(swin, pictures):
    command = [sys.executable, str(swin[1] / "caption.py")]
    assert len(onnx_speed.timed([*command, str(pictures / "deep")]).lines) == 1
    with pytest.raises(SystemExit, match="There are no images"):
        onnx_speed.timed([*command, str(swin[1])])


def test_a_frozen_backbone_for_large_pictures_exports(random_model, tmp_path):
    model = random_model(ViTConfig(8, 4, 2, 8, image_size=512, patch=128, grid=2), Vocabulary(), {})
    assert to_onnx(model, tmp_path / "onnx") == 0
