"""A language model's files besides its weights: its tokenizer, its chat template and any adapter."""

import json
import shutil

import jinja2
import pytest
from huggingface_hub import constants
from tiny_llama import (
    SENTENCEPIECE_TEMPLATES,
    TEMPLATE,
    conversation_ids,
    use_sentencepiece,
    write_idefics3,
    write_llama,
)

from osic_jax import Captioner, OsicError
from osic_jax.config import BackboneOptions
from osic_jax.pretrained.backbones import starting_backbone
from osic_jax.pretrained.language_models import open_language_model, open_vision_language_model
from osic_jax.runs.trained import open_model
from osic_jax.text.captions import tokenizer_from_json
from osic_jax.text.chat import ChatTokenizer
from osic_jax.text.tokens import PICTURE

PROMPT, CAPTION = "what is it?", "a red circle, and a square."


@pytest.fixture
def vlm(tmp_path):
    return write_idefics3(tmp_path / "vlm")


@pytest.mark.parametrize("template", SENTENCEPIECE_TEMPLATES, ids=range(4))
@pytest.mark.parametrize("style", ["first", "always", "normalizer"])
def test_sentencepiece_ids_are_those_of_the_whole_conversation(tmp_path, style, template):
    inner = use_sentencepiece(folder := write_llama(tmp_path / "llama"), style, template)
    messages = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": CAPTION}]
    text = jinja2.Template(template).render(messages=messages, bos_token="<s>", eos_token="</s>").removesuffix("\n")
    tokenizer = open_language_model(str(folder)).tokenizer
    for each in (tokenizer, tokenizer_from_json(json.loads(json.dumps(tokenizer.to_json())))):
        assert conversation_ids(each, PROMPT, CAPTION) == inner.encode(text, add_special_tokens=False).ids
    assert tokenizer.decode(tokenizer.encode(CAPTION)).strip() == CAPTION
    assert tokenizer.special.end not in tokenizer.encode("a </s>")


def test_a_picture_gets_the_first_token_as_from_a_processor(vlm):
    inner = use_sentencepiece(vlm, "first", TEMPLATE)
    tile = "<fake_token_around_image><global-img><fake_token_around_image>"
    expected = inner.encode(f"<turn>user:{tile}{PROMPT}<done><turn>assistant:{CAPTION}<done>").ids
    tokenizer = open_vision_language_model(str(vlm)).tokenizer
    assert conversation_ids(tokenizer, PROMPT, CAPTION) == expected
    prompt = tokenizer.prompt(PROMPT)
    assert prompt[prompt.index(PICTURE) - 1] == inner.token_to_id("<global-img>")


def test_a_stored_tokenizer_without_the_templates_text_keeps_its_ids(tmp_path):
    inner = use_sentencepiece(folder := write_llama(tmp_path / "llama"), "first", SENTENCEPIECE_TEMPLATES[2])
    stored = open_language_model(str(folder)).tokenizer.to_json()
    stored["chat"] = dict(list(stored["chat"].items())[:5])  # As in format 3.
    assert tokenizer_from_json(stored).encode(CAPTION) == inner.encode(CAPTION, add_special_tokens=False).ids


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE.replace("<done>", "{% generation %}<done>{% endgeneration %}"),
        TEMPLATE.replace("<done>", "<done>{% continue %}"),
        [{"name": "tool_use", "template": "{{ tools[0] }}"}, {"name": "default", "template": TEMPLATE}],
    ],
    ids=["generation", "continue", "list"],
)
def test_other_forms_of_a_template_give_the_same_chat(vlm, template):
    expected = open_vision_language_model(str(vlm)).tokenizer.chat
    (vlm / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    assert open_vision_language_model(str(vlm)).tokenizer.chat == expected


def test_huge_texts_are_refused_before_they_are_tokenized_or_weights_are_read(vlm, monkeypatch):
    captioner = Captioner.load(vlm)
    plain_ids = ChatTokenizer._plain_ids
    monkeypatch.setattr(ChatTokenizer, "_plain_ids", lambda self, text: len(text) < 999 and plain_ids(self, text))
    with pytest.raises(OsicError, match="The prefix has 20,000,000 characters"):
        captioner.describe([], prefix="a" * 20_000_000)
    (vlm / "model.safetensors").write_bytes(b"unread")
    with pytest.raises(OsicError, match="The prompt has 20,000,000 characters"):
        Captioner.load(vlm, prompt="a" * 20_000_000)
    (vlm / "chat_template.jinja").write_text("{{ 'a' * 100000 }}" + TEMPLATE)
    with pytest.raises(OsicError, match=r"template's text has 200,\d+ characters"):
        Captioner.load(vlm)


def test_an_adapter_beside_a_backbone_or_a_llama_is_not_ignored(vlm, tmp_path):
    llama = write_llama(tmp_path / "llama")
    for folder in (vlm, llama):
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(OsicError, match="holds a PEFT adapter"):
        starting_backbone(BackboneOptions(str(vlm)))
    with pytest.raises(OsicError, match="holds a PEFT adapter"):
        open_language_model(str(llama))


@pytest.mark.parametrize("template_file", ["chat_template.json", "tokenizer_config.json"])
def test_a_downloaded_repository_opens_offline(vlm, tmp_path, monkeypatch, template_file):
    """`hf download` fills the cache as here, with no note of the files that the repository lacks."""
    shutil.copy(vlm / "tokenizer_config.json", tmp_path / template_file)
    (vlm / "tokenizer_config.json").write_text("{}")
    shutil.copy(tmp_path / template_file, vlm)
    snapshot = shutil.copytree(vlm, tmp_path / "models--lab--vlm/snapshots" / ("0" * 40))
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model("lab/vlm").recipe.tokenizer.chat == open_model(vlm).recipe.tokenizer.chat
    (snapshot / "model.safetensors").unlink()  # An unfinished download may lack its template too.
    with pytest.raises(OsicError, match="HF_HUB_OFFLINE"):
        open_vision_language_model("lab/vlm")
