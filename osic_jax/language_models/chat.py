"""From a language model's tokenizer files and chat template to the tokens around a picture, a prompt and a caption."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from osic_jax.backbones.settings import Settings, read_settings
from osic_jax.errors import OsicError
from osic_jax.text.chat import Chat, ChatTokenizer
from osic_jax.text.subwords import read_tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")  # In the order that transformers reads them.

# Stand-ins, by which we find where the template puts each text.
_PROMPT, _CAPTION, _PICTURE = "PROMPT-HERE", "CAPTION-HERE", "<image>"
# For a model that was not tuned on conversations.
_NO_TEMPLATE = "{{ bos_token }}{{ messages[0].content }}\n{% if messages[1] %}{{ messages[1].content }}{{ eos_token }}{% endif %}"  # noqa: E501  # fmt: skip
# What Idefics3's processor writes around a picture that is one tile.
_BEFORE_TILE, _AFTER_TILE = "<fake_token_around_image><global-img>", "<fake_token_around_image>"


def _template(files: Mapping[str, Path], settings: Settings) -> str:
    if "chat_template.jinja" in files:
        return files["chat_template.jinja"].read_text("utf-8", errors="replace")
    if "chat_template.json" in files:
        settings = read_settings(files["chat_template.json"])
    return str(settings.get("chat_template") or _NO_TEMPLATE)


def _conversation(template: str, settings: Settings, multimodal: bool) -> tuple[str, str]:
    """The text up to where the model takes over, and the text with its answer."""
    question: Any = _PICTURE + _PROMPT
    answer: Any = _CAPTION
    if multimodal:
        question = [{"type": "image"}, {"type": "text", "text": _PROMPT}]
        answer = [{"type": "text", "text": _CAPTION}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    marks = {name: settings.get(name) or "" for name in ("bos_token", "eos_token")}
    marks = {name: mark["content"] if isinstance(mark, dict) else mark for name, mark in marks.items()}
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    try:
        compiled = environment.from_string(template, marks)
        return compiled.render(messages=messages[:1], add_generation_prompt=True), compiled.render(messages=messages)
    except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
        raise OsicError(f"Its chat template fails: {error}.") from error


def _chat(inner: tokenizers.Tokenizer, asked: str, answered: str, multimodal: bool) -> Chat:
    def ids(text: str) -> tuple[int, ...]:
        return tuple(inner.encode(text, add_special_tokens=False).ids)

    before, found, after = asked.partition(_PICTURE + _PROMPT)
    lead, _, ending = answered.removeprefix(asked).partition(_CAPTION)
    special = {i for i, token in inner.get_added_tokens_decoder().items() if token.special}
    end = next((token for token in ids(ending) if token in special), None)
    if not (found and ids(after) and answered.startswith(asked)) or end is None or len(special) < 2:
        raise OsicError(
            "Its chat template must put the picture just before the prompt, go on to the answer, and end that with a "
            "special token. Its tokenizer needs one more special token, to pad with."
        )
    return Chat(
        before_picture=ids(before + _BEFORE_TILE * multimodal),
        after_picture=ids(_AFTER_TILE * multimodal),
        after_prompt=ids(after),
        lead=lead,
        end=end,
    )


def chat_tokenizer(files: Mapping[str, Path], size: int, multimodal: bool) -> ChatTokenizer:
    """`files` are by name. `size` is the number of rows in the model's table of tokens."""
    inner = read_tokenizer(files["tokenizer.json"].read_bytes(), str(files["tokenizer.json"]))
    if (tokens := max(inner.get_vocab().values(), default=0) + 1) > size:
        raise OsicError(f"Its tokenizer has {tokens:,} tokens, and its vocab_size is only {size:,}.")
    settings = read_settings(files["tokenizer_config.json"])
    asked, answered = _conversation(_template(files, settings), settings, multimodal)
    return ChatTokenizer(inner, _chat(inner, asked, answered, multimodal), size)
