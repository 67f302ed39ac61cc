"""From a language model's tokenizer files and chat template to the tokens around a picture, a prompt and a caption."""

import time
from pathlib import Path
from typing import Any

import jinja2
import jinja2.ext
import jinja2.parser
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from osic_jax.errors import OsicError
from osic_jax.pretrained.settings import Settings, read_settings
from osic_jax.text.chat import IMAGE, Chat, ChatTokenizer, shared_start
from osic_jax.text.subwords import read_tokenizer
from osic_jax.text.tokens import check_text

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")  # In the order that transformers reads them.

# Stand-ins, by which we find where the template puts each text.
_PROMPT, _CAPTION = "PROMPT-HERE", "CAPTION-HERE"
# For a model that was not tuned on conversations.
_NO_TEMPLATE = "{{ bos_token }}{{ messages[0].content }}\n{% if messages[1] %}{{ messages[1].content }}{{ eos_token }}{% endif %}"  # noqa: E501  # fmt: skip

Marks = tuple[str, str] | None  # What a processor writes around a picture. A model of text alone has no processor.


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the answer for transformers' trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _template(folder: Path, settings: Settings) -> str:
    jinja_file, json_file = (folder / name for name in TEMPLATE_FILES)
    if jinja_file.is_file():
        return jinja_file.read_text("utf-8", errors="replace")
    if json_file.is_file():
        settings = read_settings(json_file)
    template = settings.get("chat_template") or _NO_TEMPLATE
    if isinstance(template, list):
        template = {str(each.get("name")): each.get("template") for each in template if isinstance(each, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        raise OsicError('Its chat template must be text, or a list with one that is named "default".')
    return template


def special_texts(settings: Settings) -> dict[str, Any]:
    """Returns `bos_token`, `eos_token` and the like, which a template may use."""
    marks = {name: mark for name, mark in settings.items() if name.endswith("_token") and mark}
    return {name: mark.get("content") if isinstance(mark, dict) else mark for name, mark in marks.items()}


def _conversation(template: str, settings: Settings, marks: Marks) -> tuple[str, str]:
    """Returns the text up to where the model takes over, and the text with its answer."""
    question: Any = IMAGE + _PROMPT
    answer: Any = _CAPTION
    if marks:
        question = [{"type": "image"}, {"type": "text", "text": _PROMPT}]
        answer = [{"type": "text", "text": _CAPTION}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    extensions = [_GenerationTag, jinja2.ext.loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    names = {"bos_token": "", "eos_token": "", "strftime_now": time.strftime} | special_texts(settings)
    try:
        compiled = environment.from_string(template, names)
        return compiled.render(messages=messages[:1], add_generation_prompt=True), compiled.render(messages=messages)
    except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
        raise OsicError(f"Its chat template fails: {error}.") from error


def _chat(inner: tokenizers.Tokenizer, asked: str, answered: str, marks: Marks, bos: tuple[int, ...]) -> Chat:
    def ids(text: str) -> tuple[int, ...]:
        return tuple(inner.encode(text, add_special_tokens=False).ids)

    def ids_after(context: str, text: str) -> tuple[int, ...]:
        whole = ids(context + text)
        return whole[shared_start(whole, ids(context)) :]

    before, found, after = asked.partition(IMAGE + _PROMPT)
    lead, _, ending = answered.removeprefix(asked).partition(_CAPTION)
    after_prompt = ids_after(_PROMPT, after)
    special = {i: token.content for i, token in inner.get_added_tokens_decoder().items() if token.special}
    end = next((token for token in ids(ending) if token in special), None)
    if not (found and after_prompt and answered.startswith(asked)) or end is None or len(special) < 2:
        raise OsicError(
            "Its chat template must put the picture just before the prompt, go on to the answer, and end that with a "
            "special token. Its tokenizer needs one more special token, to pad with."
        )
    before_tile, after_tile = (before + marks[0], marks[1]) if marks else (before, "")
    return Chat(
        before_picture=(*bos, *ids(before_tile)),
        after_picture=ids_after(before_tile, after_tile),
        after_prompt=after_prompt,
        lead=lead,
        end=end,
        bos=bos,
        opening=before_tile + after_tile,
        closing=after,
        trail=ending.partition(special[end])[0],
    )


def _as_transformers_builds_it(inner: tokenizers.Tokenizer, settings: Settings) -> None:
    """transformers' LlamaTokenizer takes its rule for "▁" from the settings, whatever tokenizer.json says."""
    is_sentencepiece = getattr(inner.model, "byte_fallback", False)
    if is_sentencepiece and settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        scheme = "always" if settings.get("legacy") else "first"
        if settings.get("add_prefix_space") is False:
            scheme = "never"
        inner.normalizer = None
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def chat_tokenizer(folder: Path, size: int, marks: Marks) -> ChatTokenizer:
    """`size` is the number of rows in the model's table of tokens."""
    tokenizer_file, settings_file = (folder / name for name in TOKENIZER_FILES)
    inner = read_tokenizer(tokenizer_file.read_bytes(), str(tokenizer_file))
    if (tokens := max(inner.get_vocab().values(), default=0) + 1) > size:
        raise OsicError(f"Its tokenizer has {tokens:,} tokens, and its vocab_size is only {size:,}.")
    inner.no_padding()
    inner.no_truncation()
    settings = read_settings(settings_file)
    _as_transformers_builds_it(inner, settings)
    asked, answered = _conversation(_template(folder, settings), settings, marks)
    check_text(asked + answered, "Its chat template's text")

    # A processor, unlike a tokenizer's apply_chat_template, adds the first token if the template doesn't.
    marked = inner.encode(_PROMPT)
    writes_bos = asked.startswith(str(special_texts(settings).get("bos_token")))
    bos = marked.ids[: marked.special_tokens_mask.index(0)] if marks and not writes_bos else []
    return ChatTokenizer(inner, _chat(inner, asked, answered, marks, tuple(bos)), size)
