"""PEFT's adapters, against their weights merged by hand. `make parity` trains some with PEFT itself."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from osic_jax import Captioner, OsicError, train
from osic_jax.cli import main
from osic_jax.runs.trained import open_model

LAYER = "model.text_model.layers.1"
IN_THE_LLAMA = [f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.v_proj", f"{LAYER}.mlp.up_proj"]
IN_THE_LLAMA += ["model.text_model.layers.0.mlp.down_proj", "model.connector.modality_projection.proj"]
ELSEWHERE = ["model.vision_model.encoder.layers.0.self_attn.q_proj", "lm_head"]
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)


def write_adapter(folder, base, modules, **settings):
    """Returns the base's tensors with the adapter merged into them, at a scale of 3."""
    folder.mkdir(exist_ok=True)
    merged, rng, tensors = safetensors.numpy.load_file(base / "model.safetensors"), np.random.default_rng(0), {}
    for module in modules:
        outputs, inputs = merged[f"{module}.weight"].shape
        a, b = (np.float32(rng.normal(0, 0.2, shape)) for shape in ((4, inputs), (outputs, 4)))
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        merged[f"{module}.weight"] = merged[f"{module}.weight"] + 3 * b @ a
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


def logits(model, checkpoint="best"):
    opened = open_model(model, checkpoint)

    def run(params):
        bound = opened.recipe.blueprint().bind(params)
        encoded = bound.read(opened.recipe.model_input(PIXELS))
        return bound.logits(encoded, np.array([[70, 71]]), np.array([[0, 1]]), unpacked=(1, 2))

    return jax.jit(run)(opened.params)


@pytest.mark.parametrize(
    ("modules", "settings", "beside_its_base"),
    [
        (IN_THE_LLAMA, {}, False),
        (ELSEWHERE, {"use_rslora": True, "lora_alpha": 6}, False),
        (IN_THE_LLAMA + ELSEWHERE, {"base_model_name_or_path": "/gone"}, True),
    ],
)
def test_an_adapter_gives_the_logits_of_its_merged_weights(vlm, tmp_path, modules, settings, beside_its_base):
    adapter = shutil.copytree(vlm, tmp_path / "adapter") if beside_its_base else tmp_path / "adapter"
    merged = shutil.copytree(vlm, tmp_path / "merged")
    safetensors.numpy.save_file(write_adapter(adapter, vlm, modules, **settings), merged / "model.safetensors")
    np.testing.assert_allclose(ours := logits(adapter), logits(merged), atol=5e-3)
    assert np.abs(ours - logits(vlm)).max() > 0.3


def test_an_adapter_trains_further_and_goes_out_as_it_came_in(vlm, tiny, tmp_path):
    write_adapter(tmp_path / "adapter", vlm, IN_THE_LLAMA)
    overrides = {"data.path": tiny["data.path"], "train.init_from": tmp_path / "adapter", "train.report": False}
    overrides |= {"train.max_steps": 3, "train.learning_rate": 0.05, "model.decoder.prompt": "a", "data.max_words": 5}
    run = train("finetune_vlm", tmp_path / "run", overrides)
    out = tmp_path / "out"
    assert main(["export", "--workdir", str(run), "--checkpoint", "last", "--format", "peft", "--out", str(out)]) == 0
    np.testing.assert_allclose(logits(out), logits(run, "last"), atol=1e-5)
    again, trained = open_model(out).recipe, open_model(run, "last").recipe
    assert again.config.model.decoder == trained.config.model.decoder and again.trained_on == trained.trained_on
    assert Captioner.load(out)(PIXELS[0]) == Captioner.load(run, checkpoint="last")(PIXELS[0])
    untargeted = safetensors.numpy.load_file(out / "adapter_model.safetensors")
    assert untargeted[f"base_model.model.{LAYER}.self_attn.o_proj.lora_B.weight"].any()
    card = (out / "README.md").read_text()
    assert "prompt = 'a'" in card and "do_image_splitting=False" in card and str(vlm) not in card


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 2}, "not of rank 2"),
        ({"base_model_name_or_path": "/gone"}, "is for /gone"),
    ],
)
def test_other_kinds_are_refused_by_name(vlm, tmp_path, settings, says):
    write_adapter(tmp_path, vlm, IN_THE_LLAMA, **settings)
    with pytest.raises(OsicError, match=says):
        open_model(tmp_path)


def test_a_module_that_the_base_lacks_is_not_passed_over(vlm, tmp_path):
    write_adapter(tmp_path, vlm, ELSEWHERE)
    tensors = safetensors.numpy.load_file(file := tmp_path / "adapter_model.safetensors")
    safetensors.numpy.save_file({name.replace("layers.0", "layers.7"): x for name, x in tensors.items()}, file)
    with pytest.raises(OsicError, match=r"no matrix model\.vision_model\.encoder\.layers\.7"):
        open_model(tmp_path)


def test_what_peft_cannot_hold_is_refused_by_name(vlm, xe_run, tmp_path, capsys):
    write_adapter(tmp_path / "adapter", vlm, IN_THE_LLAMA + ELSEWHERE[:1])
    causes = {vlm: "has no LoRA", xe_run: "transformers doesn't know", tmp_path / "adapter": "backbone.blocks.0"}
    for model, cause in causes.items():
        assert main(["export", "--model", str(model), "--format", "peft", "--out", str(tmp_path / "out")]) == 2
        assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
