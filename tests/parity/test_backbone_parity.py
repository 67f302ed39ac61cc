"""Our backbones against timm and transformers, through the files that those libraries save."""

import dataclasses
import math

import jax
import numpy as np
import pytest
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

from osic_jax.config import BackboneOptions
from osic_jax.data.images import load_image
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint
from osic_jax.pretrained.backbones import architecture_named, load_pretrained, starting_backbone

TOLERANCE = 1e-4
# Narrow Swins with the released models' windows. One has a stage deep enough to be scanned.
SWINS = {
    "window7": {"size": 224, "window": 7, "width": 12, "depths": (2, 2, 2, 2), "heads": (3, 6, 12, 24)},
    "window12": {"size": 384, "window": 12, "width": 16, "depths": (2, 2, 8, 2), "heads": (1, 2, 4, 8)},
}


def randomise(model):
    """The libraries start biases at 0 and gains at 1, which would hide a tensor loaded into the wrong place."""
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        if "position_bias_table" in name:
            tensor.data.normal_(0, 1)
        elif tensor.ndim > 1:
            tensor.data.normal_(0, 0.7 * tensor[0].numel() ** -0.5)
        else:
            tensor.data.normal_(float(name.endswith("weight")), 0.1)
    return model.eval()


def timm_swin(size, window, width, depths, heads):
    name = "swin_tiny_patch4_window7_224" if window == 7 else "swin_base_patch4_window12_384"
    arguments = {"embed_dim": width, "depths": depths, "num_heads": heads}
    model = randomise(timm.create_model(name, **arguments))
    return (
        model,
        lambda pixels: timm_swin_sights(model, pixels),
        lambda folder: save_for_hf(model, folder, model_args=arguments, safe_serialization=True),
    )


def timm_swin_sights(model, pixels):
    x, found = model.patch_embed(pixels), []
    for stage in model.layers:
        found.append(x := stage(x))
    return [*found[:-1], model.norm(x)]


def transformers_swin(size, window, width, depths, heads):
    config = transformers.SwinConfig(
        image_size=size, window_size=window, embed_dim=width, depths=list(depths), num_heads=list(heads)
    )
    model = randomise(transformers.SwinForImageClassification(config))
    return model, lambda pixels: swin_sights(model.swin, pixels), model.save_pretrained


def as_grid(tokens):
    """Without the class token, if there is one."""
    side = math.isqrt(tokens.shape[1])
    return tokens[:, -side * side :].reshape(len(tokens), side, side, -1)


def swin_sights(model, pixels):
    found, stages = [], model.encoder.layers[:3]
    hooks = [s.downsample.register_forward_pre_hook(lambda _, args: found.append(args[0])) for s in stages]
    found.append(model(pixels).last_hidden_state)
    for hook in hooks:
        hook.remove()
    return [as_grid(x) for x in found]


def vit_sights(model, pixels, blocks, grid, **options):
    """The outputs of these blocks, counted from 1, through the final norm and pooled."""
    modules = dict(model.named_modules())
    norm = next(m for name, m in modules.items() if name.rpartition(".")[2] in ("layernorm", "post_layernorm"))
    layers = next(m for m in modules.values() if isinstance(m, torch.nn.ModuleList))
    found = []
    hooks = [layers[i - 1].register_forward_hook(lambda _, args, out: found.append(out)) for i in blocks]
    model(pixels, **options)
    for hook in hooks:
        hook.remove()
    grids = [as_grid(norm(x)).permute(0, 3, 1, 2) for x in found]
    return [torch.nn.functional.adaptive_avg_pool2d(x, grid).permute(0, 2, 3, 1) for x in grids]


def assert_sights_agree(sights, expected):
    """Relative, since a real Swin's third stage has values in the hundreds."""
    for number, (sight, theirs) in enumerate(zip(sights, expected, strict=True), start=1):
        theirs = theirs.detach().numpy()
        scale = np.sqrt(np.square(theirs).mean())
        print(f"sight {number}: {(np.abs(sight - theirs) / (scale + np.abs(theirs))).max():.1e}")
        np.testing.assert_allclose(sight, theirs, rtol=TOLERANCE, atol=TOLERANCE * scale, strict=True)


def ours(name, image_size=0):
    config, weights = starting_backbone(BackboneOptions(str(name), image_size=image_size))
    blueprint = Blueprint(lambda rngs: config.build(Compute(), rngs))
    return config, weights, lambda params, pixels: blueprint.bind(params)(pixels)


def pictures(size, count=2):
    pixels = np.random.default_rng(0).normal(size=(count, size, size, 3)).astype(np.float32)
    return pixels, torch.from_numpy(pixels).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("library", "shape"), [(timm_swin, "window12"), (transformers_swin, "window7")])
def test_swin_sights_and_gradients(library, shape, tmp_path):
    model, their_sights, save = library(**SWINS[shape])
    save(tmp_path / "weights")
    config, weights, forward = ours(tmp_path / "weights")
    pixels, their_pixels = pictures(SWINS[shape]["size"])
    assert config.image_size == SWINS[shape]["size"]

    expected = their_sights(their_pixels)
    probes = [np.random.default_rng(1).normal(size=x.shape).astype(np.float32) / x[0].numel() ** 0.5 for x in expected]

    @jax.jit
    def both_passes(params):
        sights, pull_back = jax.vjp(lambda params: forward(params, pixels), params)
        return sights, pull_back(probes)[0]

    sights, gradients = both_passes(weights)
    assert_sights_agree(sights, expected)

    # Saved as if they were weights, their gradients come back under our names.
    torch.autograd.backward(expected, [torch.from_numpy(probe) for probe in probes])
    for tensor in model.parameters():
        if tensor.grad is not None:
            tensor.data = tensor.grad
    save(tmp_path / "gradients")
    for name, theirs in load_pretrained(str(tmp_path / "gradients"))[1].items():
        assert np.abs(theirs).max() > 10 * TOLERANCE, name
        np.testing.assert_allclose(gradients[name], theirs, rtol=0, atol=TOLERANCE, err_msg=name)


@pytest.mark.parametrize(
    "name",
    [f"swin_{size}_patch4_window7_224" for size in ("tiny", "small", "base", "large")]
    + [f"swin_{size}_patch4_window12_384" for size in ("base", "large")],
)
def test_swin_sizes_have_timms_parameter_counts(name):
    with torch.device("meta"):
        theirs = timm.create_model(name, num_classes=0)
    shapes = Blueprint(lambda rngs: architecture_named(name).build(Compute(), rngs)).shapes
    assert sum(shape.size for shape in shapes.values()) == sum(tensor.numel() for tensor in theirs.parameters())


@pytest.mark.parametrize(("shape", "size"), [("window7", 384), ("window12", 224), ("window7", 768), ("window7", 32)])
def test_a_swin_at_another_size_is_timms(shape, size, tmp_path):
    model, their_sights, save = timm_swin(**SWINS[shape] | {"depths": (2, 2, 2, 2)})
    save(tmp_path)
    config, weights, forward = ours(tmp_path, size)
    model.set_input_size((size, size))
    for stage in range(4):
        theirs = model.layers[stage].blocks[1].attn.relative_position_bias_table.detach()
        np.testing.assert_allclose(weights[f"stages.{stage}.1.position_bias"], theirs, rtol=0, atol=TOLERANCE)
    if size in (224, 384):
        pixels, their_pixels = pictures(config.image_size, 1)
        assert_sights_agree(jax.jit(forward)(weights, pixels), their_sights(their_pixels))


def test_timms_arguments_and_statistics_travel_with_its_weights(tmp_path):
    arguments = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 2, 2), "img_size": 128, "window_size": 2}
    overlay = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
    model = timm.create_model("swin_tiny_patch4_window7_224", pretrained_cfg_overlay=overlay, **arguments)
    save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    config = load_pretrained(str(tmp_path))[0]
    assert (config.image_size, config.window, config.mean, config.std) == (128, 2, *overlay.values())


SMALL = {"hidden_size": 16, "num_hidden_layers": 5, "num_attention_heads": 2, "image_size": 56, "patch_size": 4}
WIDE = SMALL | {"intermediate_size": 24}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("kind", "settings", "size", "grid"),
    [
        ("CLIPModel", {"vision_config": WIDE, "text_config": TEXT}, 0, 7),
        ("CLIPVisionModelWithProjection", WIDE | {"hidden_act": "gelu"}, 84, 7),
        ("CLIPVisionModel", WIDE, 20, 5),
        ("SiglipVisionModel", WIDE, 64, 8),
        ("SiglipVisionModel", WIDE | {"image_size": 59}, 0, 7),  # As in so400m, where patches of 14 leave 6 of 384 px.
        ("ViTModel", WIDE, 36, 9),
        ("Dinov2ForImageClassification", SMALL, 96, 12),
    ],
)
def test_random_vits_at_their_own_size_and_others(kind, settings, size, grid, tmp_path):
    kind = getattr(transformers, kind)
    model = randomise(kind(kind.config_class(**settings)))
    model.save_pretrained(tmp_path)
    config, weights, forward = ours(tmp_path, size)
    assert config.image_size == (size or settings.get("image_size", 56))
    pixels, their_pixels = pictures(config.image_size)
    tower = getattr(model, "vision_model", model)
    expected = vit_sights(tower, their_pixels, (1, 2, 3, 5), grid, interpolate_pos_encoding=bool(size))
    assert_sights_agree(jax.jit(forward)(weights, pixels), expected)


def test_clips_preset_is_transformers_default(tmp_path):
    """No real CLIP is tested, so its usual statistics are held to the library's."""
    config, theirs = architecture_named("clip-vit-base-patch32"), transformers.CLIPVisionConfig()
    processor = transformers.CLIPImageProcessor()
    assert (config.mean, config.std) == (tuple(processor.image_mean), tuple(processor.image_std))
    assert (config.epsilon, config.activation) == (theirs.layer_norm_eps, theirs.hidden_act)
    with torch.device("meta"):
        expected = sum(tensor.numel() for tensor in transformers.CLIPVisionModel(theirs).parameters())
    assert sum(s.size for s in Blueprint(lambda rngs: config.build(Compute(), rngs)).shapes.values()) == expected


def real_sights(name):
    """Our sights of a picture that is neither square nor of the backbone's size, and that picture."""
    config, weights, forward = ours(name)
    coarse = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    image = Image.fromarray(coarse).resize((400, 300), Image.Resampling.NEAREST)
    pixels = (load_image(image, config.image_size, config.resize_filter)[None] / 255 - config.mean) / config.std
    return config, jax.jit(forward)(weights, pixels.astype(np.float32)), image


@pytest.mark.parametrize(
    ("name", "kind", "grid"),
    [
        ("microsoft/swin-tiny-patch4-window7-224", "SwinModel", None),
        ("facebook/dinov2-small", "Dinov2Model", 8),
        ("google/siglip-base-patch16-224", "SiglipVisionModel", 7),
        ("google/vit-base-patch16-224", "ViTModel", 7),
    ],
)
@torch.no_grad()
def test_real_weights_in_transformers(name, kind, grid):
    config, sights, image = real_sights(name)
    assert dataclasses.replace(config, resize_filter="bicubic") == architecture_named(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    whole = {"size": {"height": 224, "width": 224}, "do_center_crop": False}
    pixels = processor(image, **whole, return_tensors="pt").pixel_values
    model = getattr(transformers, kind).from_pretrained(name).eval()
    assert_sights_agree(sights, vit_sights(model, pixels, (3, 6, 9, 12), grid) if grid else swin_sights(model, pixels))


def timm_pixels(model, image):
    settings = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
    return timm.data.create_transform(**settings)(image)[None]


@torch.no_grad()
def test_a_real_swin_in_timms_layout():
    _, sights, image = real_sights("timm/swin_tiny_patch4_window7_224.ms_in1k")
    model = timm.create_model("swin_tiny_patch4_window7_224.ms_in1k", pretrained=True).eval()
    assert_sights_agree(sights, timm_swin_sights(model, timm_pixels(model, image)))


@torch.no_grad()
def test_the_example_is_timms_resnet():
    _, sights, image = real_sights("examples.backbone:resnet")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4)).eval()
    assert_sights_agree(sights, [x.permute(0, 2, 3, 1) for x in model(timm_pixels(model, image))])


@pytest.mark.parametrize("size", [56, 59])  # The second leaves pixels over, as 384 does with patches of 14.
def test_shards_and_a_processor_as_transformers_saves_them(tmp_path, size):
    model = randomise(transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**WIDE)))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    settings = {"image_mean": [0.1, 0.2, 0.3], "resample": 1, "size": {"height": size, "width": size}}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    transformers.SiglipProcessor(transformers.SiglipImageProcessor(**settings), tokenizer).save_pretrained(tmp_path)
    assert not {"model.safetensors", "preprocessor_config.json"} & {file.name for file in tmp_path.iterdir()}

    _, sights, image = real_sights(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    pixels = processor(image, return_tensors="pt").pixel_values
    assert_sights_agree(sights, vit_sights(model, pixels, (1, 2, 3, 5), 7))
