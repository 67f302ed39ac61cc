"""The match against transformers, on SigLIP's real weights and on a random CLIP."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny_matchers import SIZES, write_tokenizer
from torchvision import transforms

from osic_jax.config.sections import DEFAULT_MATCHER
from osic_jax.data.records import ImageFile
from osic_jax.metrics.match import Matcher


def test_siglips_logits():
    captions = ["A red STOP sign, beside a country road.", "A man's dog (wet) can't swim at the café!", "word " * 80]
    processor = transformers.AutoProcessor.from_pretrained(DEFAULT_MATCHER)
    picture = Image.open("docs/example.png").convert("RGB")
    inputs = processor(text=captions, images=[picture], padding="max_length", truncation=True, return_tensors="pt")
    with torch.inference_mode():
        theirs = transformers.AutoModel.from_pretrained(DEFAULT_MATCHER)(**inputs).logits_per_image[0]
    matcher = Matcher(DEFAULT_MATCHER)
    np.testing.assert_array_equal(matcher.tokenize(captions)[0], inputs.input_ids)
    ours = matcher.score(captions, [[]] * 3, [ImageFile("docs/example.png")] * 3)["Match"].counts[:, 0]
    np.testing.assert_allclose(ours, theirs, atol=0.03)  # A picture's vector is cached in float16.


def test_clipscore_and_refclipscore_follow_their_paper(tmp_path):
    text = SIZES | {"vocab_size": 21, "max_position_embeddings": 12, "eos_token_id": 20, "bos_token_id": 0}
    vision = SIZES | {"image_size": 16, "patch_size": 8}
    torch.manual_seed(1)
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=3))
    for weights in model.parameters():
        weights.data.normal_(0, 0.6)
    model.text_projection.weight.data.neg_()  # Cosines above 0, which CLIPScore doesn't clip.
    model.eval().save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"), pad_token="<pad>")
    normalise = transforms.Normalize((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
    resize = transforms.Resize(16, transforms.InterpolationMode.BICUBIC)
    prepare = transforms.Compose([resize, transforms.CenterCrop(16), transforms.ToTensor(), normalise])

    captions = ["a red circle", "a dog", "a large cat left of a square", "blue"]
    references = [["a small circle", "a dog"], ["a cat"], ["green and yellow", "a triangle", "a cat"], ["red"]]
    files, expected, rng = [], [], np.random.default_rng(0)
    for number, size in enumerate([(50, 31), (20, 47), (16, 16), (64, 40)]):
        picture = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize(size)
        picture.save(file := tmp_path / f"{number}.png")
        files.append(ImageFile(str(file)))
        texts = [captions[number], *(f"a photo depicts {text}" for text in (captions[number], *references[number]))]
        with torch.inference_mode():
            ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
            found = model(input_ids=ids, pixel_values=prepare(picture)[None])
        fit = 2.5 * max(float(found.text_embeds[1] @ found.image_embeds[0]), 0)
        nearest = max(float((found.text_embeds[2:] @ found.text_embeds[1]).max()), 0)
        expected.append([float(found.logits_per_image[0, 0]), 100 * fit, 200 * fit * nearest / (fit + nearest + 1e-12)])
    scores = Matcher(str(tmp_path)).score(captions, references, files)
    ours = np.array([scores[name].counts[:, 0] for name in ("Match", "CLIPScore", "RefCLIPScore")]).T
    assert ours == pytest.approx(np.array(expected), rel=0.01, abs=0.02) and ours[:, 2].max() > 10
