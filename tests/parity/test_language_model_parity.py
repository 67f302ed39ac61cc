"""Our Llama and Idefics3 against transformers, on SmolLM2's and SmolVLM's real weights and on random ones."""

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from PIL import Image, ImageDraw
from tiny_llama import SENTENCEPIECE_TEMPLATES, TEXT, conversation_ids, use_sentencepiece, write_llama

from osic_jax import Captioner, ModelInput
from osic_jax.data.images import load_image
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint
from osic_jax.pretrained.backbones import describe_pretrained
from osic_jax.pretrained.language_models import open_language_model, read_language_model
from osic_jax.pretrained.locate import locate_pretrained
from osic_jax.runs.trained import open_model
from osic_jax.runs.vision_language import ONE_SENTENCE
from osic_jax.text.tokens import PICTURE

SMOLLM2, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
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


@pytest.mark.parametrize("name", [SMOLVLM, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"])
def test_smolvlms_logits_and_greedy_caption(name, picture):
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": ONE_SENTENCE}]}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    theirs = model.generate(**inputs, max_new_tokens=60, output_logits=True, return_dict_in_generate=True)
    tokens = theirs.sequences[:, inputs.input_ids.shape[1] - 1 :].numpy()

    opened = open_model(name)

    def logits(params, inputs):
        ours = opened.recipe.blueprint().bind(params)
        return ours.decoder(ours.read(inputs).context, tokens[:, :-1], np.arange(tokens.shape[1] - 1)[None])

    pixels = load_image(picture, 512, opened.recipe.backbone.resize_filter)[None]
    ours = jax.jit(logits)(opened.params, opened.recipe.model_input(pixels))
    np.testing.assert_allclose(ours, torch.stack(theirs.logits, 1), atol=5e-3)
    caption = Captioner(opened.recipe, opened.params)(picture)
    assert caption == processor.decode(tokens[0, 1:], skip_special_tokens=True).strip()
