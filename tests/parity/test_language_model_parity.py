"""Our Llama and Idefics3 against transformers, on SmolLM2's and SmolVLM's real weights and on random ones."""

import itertools

import jax
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from flax import nnx
from PIL import Image, ImageDraw
from tiny_llama import SENTENCEPIECE_TEMPLATES, TEXT, conversation_ids, use_sentencepiece, write_llama

from osic_jax import Captioner, ModelInput
from osic_jax.cli import main
from osic_jax.data.images import load_image
from osic_jax.data.records import ImageFile, Record
from osic_jax.inference.features import pixel_inputs
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint
from osic_jax.pretrained.backbones import describe_pretrained
from osic_jax.pretrained.language_models import open_language_model, read_language_model
from osic_jax.pretrained.locate import locate_pretrained
from osic_jax.runs.trained import open_model
from osic_jax.runs.vision_language import DEFAULT_PROMPT, vision_language_recipe
from osic_jax.text.tokens import PICTURE

SMOLLM2, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CAPTION = "Zwei Hunde, and a red ball."


def compare_llama(name, compute=None):
    """Both get the same five vectors as the picture, between the tokens of transformers' own conversation."""
    config, tokenizer, _ = open_language_model(name)
    prompt = tokenizer.prompt("What is it?")
    targets = tokenizer.targets(CAPTION, 20)
    inputs = ModelInput(prompt_ids=np.array([prompt]), prompt_mask=np.ones((1, len(prompt)), bool))
    conversation = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": CAPTION}]
    ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(conversation, return_dict=False)
    ours = conversation_ids(tokenizer, "What is it?", CAPTION)
    assert ours == ids[: len(ours)]

    def build(rngs):
        return nnx.Dict(decoder=config.build(len(tokenizer), config.width, 0, compute or Compute(), rngs))

    blueprint = Blueprint(build)
    shapes = {path: like.shape for path, like in config.pretrained.select(blueprint.shapes).items()}
    params = read_language_model(name, locate_pretrained(name).weights, config, shapes)
    params |= {"decoder.connector.kernel": np.eye(config.width, dtype="f"), "decoder.connector.bias": np.float32([0])}
    picture = np.random.default_rng(0).normal(0, 0.1, (1, 5, config.width)).astype(np.float32)

    def logits(params):
        decoder = blueprint.bind(params).decoder
        return decoder(
            decoder.read(picture, inputs), np.array([ours[-len(targets) - 1 : -1]]), np.arange(len(targets))[None]
        )

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    with torch.inference_mode():
        before, after = model.get_input_embeddings()(torch.tensor([ours[:-1]])).tensor_split([prompt.index(PICTURE)], 1)
        theirs = model(inputs_embeds=torch.cat([before, torch.from_numpy(picture), after], 1)).logits
    return np.array(jax.jit(logits)(params)), theirs[:, -len(targets) :].numpy()


def test_smollm2():
    np.testing.assert_allclose(*compare_llama(SMOLLM2), atol=2e-3)


def test_smollm2_in_float16_as_on_a_card():
    ours, theirs = map(jax.nn.softmax, compare_llama(SMOLLM2, Compute("float16")))
    np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_llama3s_rotations_wider_heads_and_an_untied_output(tmp_path):
    folder = write_llama(tmp_path / "llama")
    rotary = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
    rotary |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {name: value for name, value in TEXT.items() if name not in ("model_type", "rope_theta")}
    config = transformers.LlamaConfig(**sizes, head_dim=16, rope_parameters=rotary, initializer_range=0.3)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    np.testing.assert_allclose(*compare_llama(str(folder)), atol=1e-4)


@pytest.mark.parametrize("template", SENTENCEPIECE_TEMPLATES, ids=range(4))
@pytest.mark.parametrize("style", ["first", "always", "normalizer"])
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True},
        {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False},
    ],
)
def test_sentencepiece_conversations(tmp_path, settings, style, template):
    use_sentencepiece(folder := write_llama(tmp_path / "llama"), style, template, **settings)
    conversation = [{"role": "user", "content": "what is it?"}, {"role": "assistant", "content": CAPTION}]
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(conversation, return_dict=False)
    ours = conversation_ids(open_language_model(str(folder)).tokenizer, "what is it?", CAPTION)
    assert ours == theirs[: len(ours)] and len(theirs) - len(ours) <= 2  # A line break may follow the end token.


@pytest.fixture(scope="module")
def picture():
    image = Image.new("RGB", (640, 483), "white")
    ImageDraw.Draw(image).ellipse((60, 80, 300, 320), "red")
    ImageDraw.Draw(image).text((120, 380), "OPEN", "black", font_size=90)
    return image


@pytest.mark.parametrize("size", [(640, 427), (333, 500), (224, 224), (4032, 3024), (900, 3)])
def test_smolvlms_pixels(tmp_path, size):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    Image.fromarray(noise).resize(size).save(file := tmp_path / "photo.jpg")
    processor = transformers.AutoImageProcessor.from_pretrained(SMOLVLM, do_image_splitting=False, backend="pil")
    theirs = processor(Image.open(file), do_rescale=False, do_normalize=False, return_tensors="np").pixel_values
    tower = describe_pretrained(SMOLVLM)
    np.testing.assert_array_equal(load_image(file, 512, tower.resize_filter), theirs[0, 0].transpose(1, 2, 0))


def conversation(processor, picture, prompt=DEFAULT_PROMPT, **options):
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)
    return processor(text=text, images=[picture], return_tensors="pt", **options)


@pytest.mark.parametrize("name", [SMOLVLM, SMOLVLM2])
def test_the_pixels_and_the_ids_of_tiles(tmp_path, name):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    recipe = vision_language_recipe(name)
    for size, tiles in [
        ((700, 700), 2),
        ((333, 1000), 4),
        ((1920, 1080), 4),
        ((4032, 3024), 3),
        ((9, 5), 4),
        ((900, 3), 6),
    ]:
        noise.resize(size).save(file := tmp_path / f"{size}.jpg")
        options = {"size": {"longest_edge": 512 * tiles}, "do_rescale": False, "do_normalize": False}
        theirs = conversation(processor, Image.open(file), **options)
        ours = pixel_inputs(recipe.overridden({"data.tiles": tiles}), [Record(0, ImageFile(str(file)), ())]).load([0])
        np.testing.assert_array_equal(ours.pixels, theirs.pixel_values.permute(0, 1, 3, 4, 2))
        spelt = ([processor.image_token_id] * 64 if token == PICTURE else [token] for token in ours.prompt_ids[0])
        assert [*itertools.chain(*spelt), recipe.tokenizer.special.start] == theirs.input_ids[0].tolist()


@pytest.mark.parametrize(("name", "tiles"), [(SMOLVLM, 1), (SMOLVLM2, 2)])
def test_smolvlms_logits_and_greedy_caption(name, tiles, picture, tmp_path):
    picture.crop((0, 170, 640, 483)).save(file := tmp_path / "picture.png")
    settings = {"do_image_splitting": tiles > 1} | ({"size": {"longest_edge": 512 * tiles}} if tiles > 1 else {})
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", **settings)
    inputs = conversation(processor, Image.open(file))
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    theirs = model.generate(**inputs, max_new_tokens=60, output_logits=True, return_dict_in_generate=True)
    tokens = theirs.sequences[0, inputs.input_ids.shape[1] :]
    log_prob = torch.cat(theirs.logits).log_softmax(-1)[range(len(tokens)), tokens].sum()

    (ours,) = Captioner.load(name, tiles=tiles).describe(file)
    assert ours.captions[0] == processor.decode(tokens, skip_special_tokens=True).strip()
    assert ours.log_prob == pytest.approx(float(log_prob), abs=0.01)


def tiny_logits(folder, adapter=None):
    """Returns a function that gives transformers' logits, its model, and ours for the same picture and tokens."""
    opened = open_model(adapter or folder)
    inputs = opened.recipe.model_input(np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8))
    caption = [opened.recipe.tokenizer.special.start, 70, 71]
    image = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<image>")
    ids = [
        *itertools.chain(*([image] * 4 if token == PICTURE else [token] for token in inputs.prompt_ids[0])),
        *caption,
    ]
    pixels = torch.tensor(inputs.pixels / 127.5 - 1).float().permute(0, 1, 4, 2, 3)

    def ours(params):
        model = opened.recipe.blueprint().bind(params)
        return model.logits(model.read(inputs), np.array([caption]), np.arange(3)[None], unpacked=(1, 3))

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, image_token_id=image, dtype="float32")
    return (
        lambda model: model(torch.tensor([ids]), pixel_values=pixels).logits[:, -3:],
        model,
        jax.jit(ours)(opened.params),
    )


IN_THE_TEXT = r"model\.text_model.*(q|k|v|o|gate|up|down)_proj"


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": "all-linear", "lora_alpha": 3, "use_rslora": True},
        {"target_modules": r".*vision_model.*(fc1|fc2|out_proj|k_proj)", "lora_alpha": 16},
        {"target_modules": ["proj", "lm_head", "up_proj"], "init_lora_weights": "gaussian"},
        {"target_modules": IN_THE_TEXT, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"},
    ],
    ids=range(5),
)
def test_an_adapter_that_peft_trained_and_the_one_that_we_write(vlm, tmp_path, settings):
    logits, model, untuned = tiny_logits(vlm)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
    optimiser = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.03)
    for _ in range(5):
        optimiser.zero_grad()
        (-logits(model).log_softmax(-1)[..., 80].mean()).backward()
        optimiser.step()
    model.eval().save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    ours = tiny_logits(vlm, tmp_path / "theirs")[2]
    np.testing.assert_allclose(ours, logits(model).detach(), atol=5e-3)
    assert np.abs(ours - untuned).max() > 0.05

    if settings["target_modules"] == IN_THE_TEXT:
        assert (
            main(["export", "--model", str(tmp_path / "theirs"), "--format", "peft", "--out", str(tmp_path / "ours")])
            == 0
        )
        reopened = peft.PeftModel.from_pretrained(tiny_logits(vlm)[1], tmp_path / "ours")
        np.testing.assert_allclose(ours, logits(reopened).detach(), atol=5e-3)
