"""Loading pretrained files. That the loaded models compute the right thing is in tests/parity."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
from tiny import dinov2_tensors, write_dinov2

from osic_jax import OsicError
from osic_jax.config import BackboneOptions
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint
from osic_jax.model.protocols import IMAGENET_MEAN, IMAGENET_STD
from osic_jax.pretrained.backbones import (
    architecture_named,
    backbone_from_json,
    backbone_to_json,
    load_pretrained,
    starting_backbone,
)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("encoder.layer.2.norm1.bias"), "2.layer_norm1.bias is missing"),
        (lambda t: t.update({"dinov2.layernorm.bias": np.zeros(8)}), "for the same place"),
        (lambda t: t.update({"embeddings.position_embeddings": np.zeros((1, 27, 8))}), "no square grid"),
        (lambda t: t.update({"embeddings.patch_embeddings.projection.weight": np.zeros(8)}), r"has shape \(8,\)"),
        (lambda t: t.update({"embeddings.register_tokens": np.zeros(4)}), "no place.*register_tokens"),
        (lambda t: t.update({"encoder.layer.1.mlp.fc1.bias": np.zeros(3)}), r"mlp.up.bias has shape \(3,\)"),
    ],
)
def test_a_missing_surplus_or_misshapen_tensor_is_named(tmp_path, change, message):
    tensors = dinov2_tensors()
    change(tensors)
    with pytest.raises(OsicError, match=message):
        load_pretrained(write_dinov2(tmp_path, tensors))


def test_a_classifier_and_bfloat16_are_accepted(tmp_path):
    plain = dinov2_tensors()
    tensors = {f"dinov2.{name}": value.astype(ml_dtypes.bfloat16) for name, value in plain.items()}
    _, weights = load_pretrained(write_dinov2(tmp_path, tensors | {"classifier.weight": np.zeros((2, 16))}))
    assert weights["norm.scale"].dtype == np.float32
    np.testing.assert_allclose(weights["norm.scale"], plain["layernorm.weight"], rtol=0.01)


def test_a_cut_file_and_a_pickle_are_refused(tmp_path):
    write_dinov2(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(OsicError, match="damaged"):
        load_pretrained(str(tmp_path))
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(OsicError, match=r"no model\.safetensors"):
        load_pretrained(str(tmp_path))


def test_tensors_that_are_passed_over_are_not_read(tmp_path, monkeypatch):
    read, safe_open = [], safetensors.safe_open

    class Watched:
        def __init__(self, *args, **options):
            self.file = safe_open(*args, **options)
            self.keys = self.file.keys

        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

        def get_tensor(self, name):
            read.append(name)
            return self.file.get_tensor(name)

    monkeypatch.setattr(safetensors, "safe_open", Watched)
    load_pretrained(write_dinov2(tmp_path, dinov2_tensors() | {"classifier.weight": np.zeros((2, 16))}))
    assert sorted(read) == sorted(dinov2_tensors().keys() - {"embeddings.mask_token"})


@pytest.mark.parametrize(
    ("preprocessor", "mean", "std", "size"),
    [
        ({}, IMAGENET_MEAN, IMAGENET_STD, 32),
        ({"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5, "size": 20}, (0.1, 0.2, 0.3), (0.5,) * 3, 20),
        ({"image_mean": 0.5, "do_normalize": False, "size": {"height": 8, "width": 8}}, (0,) * 3, (1,) * 3, 8),
        ({"image_mean": 1, "image_std": 1, "rescale_factor": 1 / 127.5}, (0.5,) * 3, (0.5,) * 3, 32),
        ({"image_mean": 51, "image_std": 102, "do_rescale": False}, (0.2,) * 3, (0.4,) * 3, 32),
        ({"size": {"shortest_edge": 40}, "do_center_crop": True, "crop_size": 36}, IMAGENET_MEAN, IMAGENET_STD, 36),
        ({"size": 33}, IMAGENET_MEAN, IMAGENET_STD, 33),
    ],
)
def test_statistics_and_size_travel_with_the_weights_and_the_run(tmp_path, preprocessor, mean, std, size):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    config, weights = starting_backbone(options := BackboneOptions(write_dinov2(tmp_path)))
    assert (config.mean, config.std, config.image_size) == (mean, std, size)
    assert len(weights["positions"]) == 1 + (size // 2) ** 2
    assert backbone_from_json(json.loads(json.dumps(backbone_to_json(config))), options) == config


@pytest.mark.parametrize(
    "text", ['{"image_std": [1, 0, 1]}', '{"image_mean": [1, 2]}', '{"image_mean": NaN}', "[", "[]"]
)
def test_impossible_statistics_are_refused(tmp_path, text):
    (tmp_path / "preprocessor_config.json").write_text(text)
    with pytest.raises(OsicError, match=r"It has image_(mean|std)=|preprocessor_config.json is damaged"):
        load_pretrained(write_dinov2(tmp_path))


@pytest.mark.parametrize(
    ("processor", "mean", "resize_filter"),
    [
        ({"image_processor": {"image_mean": 0.25, "resample": 1}}, 0.25, "lanczos"),
        ({"image_processor": {"image_processor_type": "ViTImageProcessor"}}, IMAGENET_MEAN[0], "bilinear"),
        ({"image_processor": {"image_processor_type": "BitImageProcessor"}}, IMAGENET_MEAN[0], "bicubic"),
        ({"processor_class": "CLIPProcessor"}, 0.75, "nearest"),
        (
            {"image_processor": {"resample": 1, "max_image_size": {}, "size": {"longest_edge": 64}}},
            IMAGENET_MEAN[0],
            "lanczos via 64",
        ),
    ],
)
def test_the_processors_file_comes_first_and_names_the_filter(tmp_path, processor, mean, resize_filter):
    (tmp_path / "processor_config.json").write_text(json.dumps(processor))
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0.75, "resample": 0}')
    config = load_pretrained(write_dinov2(tmp_path))[0]
    assert (config.mean[0], config.resize_filter) == (mean, resize_filter)
    assert backbone_from_json(backbone_to_json(config), BackboneOptions()) == config


def test_pixels_that_fill_no_patch_are_dropped_and_not_squashed_in(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"size": 33}')
    config, weights = load_pretrained(folder := write_dinov2(tmp_path))
    assert config.image_size == 33 and load_pretrained(folder, 33)[0] == config
    pixels = np.random.default_rng(0).normal(size=(1, 33, 33, 3))

    def sights(config, pixels):
        return jax.jit(lambda x: Blueprint(lambda rngs: config.build(Compute(), rngs)).bind(weights)(x))(pixels)

    np.testing.assert_allclose(sights(config, pixels), sights(load_pretrained(folder, 32)[0], pixels[:, :32, :32]))


def test_a_stored_backbone_without_statistics_has_imagenets():
    stored = {"family": "dinov2", "width": 8, "depth": 4, "heads": 1, "image_size": 32, "patch": 2, "grid": 8}
    config = backbone_from_json(stored, BackboneOptions())
    assert (config.mean, config.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert config.resize_filter == "bicubic"


@pytest.mark.parametrize(
    ("name", "size", "sights"),
    [
        ("microsoft/swin-large-patch4-window12-384", 0, [(96, 192), (48, 384), (24, 768), (12, 1536)]),
        ("swin_tiny_patch4_window7_224", 384, [(96, 96), (48, 192), (24, 384), (12, 768)]),
        ("swin_demo", 32, [(8, 16), (4, 32), (2, 64), (1, 128)]),
        ("dinov2-base", 378, [(9, 768)] * 4),
        ("google/siglip-base-patch16-384", 0, [(12, 768)] * 4),
        ("openai/clip-vit-base-patch32", 0, [(7, 768)] * 4),
        ("clip-vit-large-patch14-336", 224, [(8, 1024)] * 4),
        ("google/vit-base-patch16-224-in21k", 0, [(7, 768)] * 4),
    ],
)
def test_names_spell_out_architectures(name, size, sights):
    config, weights = starting_backbone(options := BackboneOptions(name, pretrained=False, image_size=size))
    assert (config.sights, weights) == (sights, {})
    assert backbone_from_json(json.loads(json.dumps(backbone_to_json(config))), options) == config


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("resnet50", 0, "names no architecture"),
        ("swin_tiny_patch4_window7_224", 300, "multiples of 32 up to 768, such as 288 or 320,"),
        ("swin_base_patch4_window12_384", 2048, "such as 768,"),
        ("dinov2-small", 256, "multiples of 14 up to 896, such as 252 or 266,"),
        ("siglip-base-patch16-224", 8, "such as 16,"),
    ],
)
def test_names_and_sizes_that_cannot_work_are_refused(name, size, message):
    with pytest.raises(OsicError, match=message):
        architecture_named(name, size)


def test_the_grid_of_a_vit_can_be_chosen(tmp_path):
    random = BackboneOptions("siglip-base-patch16-224", pretrained=False, grid=14)
    assert starting_backbone(random)[0].sights == [(14, 768)] * 4
    assert starting_backbone(BackboneOptions(write_dinov2(tmp_path), grid=1))[0].sights[-1][0] == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("siglip-base-patch16-224", "one of 1, 2, 7, 14"), ("swin_demo", "is for the ViTs"), ("lab:NET", "Your own")],
)
def test_a_grid_that_cannot_work_is_refused(name, message):
    with pytest.raises(OsicError, match=message):
        starting_backbone(BackboneOptions(name, pretrained=False, grid=4))
