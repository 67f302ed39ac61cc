"""How one config follows another: what a run inherits from the model it starts from, and what a resume may change."""

import os

from osic_jax.config.keys import Role
from osic_jax.config.typed import Config
from osic_jax.config.values import key_of
from osic_jax.console import say
from osic_jax.errors import OsicError

_CONTINUED = ("data.", "model.", "decode.")  # What a stage that continues a model, as SCST does, takes from it.
_ALWAYS = ("data.tiles",)  # What any run takes from it, besides its shape and its text.
_TEXT = (
    "data.tokenizer",
    "data.min_count",
    "data.max_words",
    "decode.beam_size",
    "decode.length_penalty",
    "decode.sentences",
)


def inherit(config: Config, source: Config, resuming: bool = False) -> Config:
    """The model's shape is the source's. For SCST, so is any data, model or decode key that wasn't given."""
    may_change_text = not config.train.continues and not resuming
    ours, theirs = config.values, source.values
    new_reader = "data.format" in config.explicit and config.data.format != source.data.format
    for name in ("model.backbone.name", "model.decoder.name"):
        if os.path.basename(str(ours[name])) == theirs[name]:  # An export keeps no paths.
            theirs[name] = ours[name]
    if not (resuming or source.model.decoder.lora_rank):  # LoRA starts at zero, so a model that has none may gain it.
        theirs["model.decoder.lora_rank"] = config.model.decoder.lora_rank
    if "data.path" in config.explicit and not resuming:
        theirs["data.images"] = source.images_for(config.data.path)
    if resuming and "decode.sentences" not in config.explicit:  # The run may have taken it from its captions.
        ours["decode.sentences"] = source.decode.sentences
    for name in {**ours, **theirs}:
        role = key_of(name).role
        if role is Role.TEXT and may_change_text and name in config.explicit:
            continue
        if role in (Role.SHAPE, Role.TEXT):
            if name in config.explicit and ours[name] != theirs.get(name):
                if name in config.overridden:
                    raise OsicError(
                        f"{name}={ours[name]} doesn't fit the weights that this run starts from, "
                        f"which have {theirs.get(name)}. Leave it out."
                    )
                say(f"{name} is {theirs.get(name)}, as in the model that this run starts from.")
        elif name in config.explicit or not name.startswith(_CONTINUED if config.train.continues else _ALWAYS):
            continue
        ours.pop(name, None)
        if name in theirs and not (new_reader and name.startswith("data.options.")):
            ours[name] = theirs[name]
    return Config.of(ours, config.explicit, config.overridden)


def with_prompts_of(config: Config, stored: Config) -> Config:
    """For a resume. The run may have taken its prompt from its data, or have begun before prompts were read."""
    names = {"data.prompt_column", "model.decoder.prompt"} - config.explicit
    return config.updated({name: stored.values[name] for name in names})


def with_text_of(config: Config, other: Config) -> Config:
    return config.updated({name: other.values[name] for name in _TEXT})


def changes(config: Config, stored: Config) -> list[str]:
    """What keeps `config` from resuming the run that has `stored`, a line a key."""
    now, was = config.values, stored.values
    if os.path.abspath(config.train.init_from) == stored.train.init_from:  # That folder may be gone by now.
        now["train.init_from"] = stored.train.init_from
    names = [name for name in {**now, **was} if key_of(name).role is not Role.FREE and now.get(name) != was.get(name)]
    names += ["train.epochs"] if config.train.epochs < stored.train.epochs else []
    return [f"{name}: {was.get(name)!r} in the run, {now.get(name)!r} now" for name in names]
