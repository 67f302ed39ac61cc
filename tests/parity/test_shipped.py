"""The shipped models, with their real backbones."""

import pytest
from PIL import Image

from osic_jax import Captioner

COLOURS = ("red", "blue", "green", "yellow")


@pytest.mark.parametrize("name", ["osic-siglip", "flickr8k-siglip"])
def test_it_names_a_pictures_colour_in_a_sentence(name):
    captions = Captioner.load(name)([Image.new("RGB", (300, 200), colour) for colour in COLOURS])
    for colour, caption in zip(COLOURS, captions, strict=True):
        assert set(caption.rstrip(".").split()) & set(COLOURS) == {colour}
        assert caption[0].isupper() and caption.endswith(".")


def test_osic_swin_opens_with_the_hubs_backbone_and_looks_at_its_picture():
    captions = Captioner.load("osic-swin")([Image.new("RGB", (300, 200), "white"), "docs/example.png"])
    assert len(set(captions)) == 2 and all(caption[0].isupper() and caption.endswith(".") for caption in captions)
