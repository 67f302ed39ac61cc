"""From a config and a folder to all that the loop needs: a new run, a run from a trained model, or a resumed run.

Whatever can be refused is refused here, the quickest checks first.
"""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.config import Config, bundled_names
from osic_jax.config.inheritance import changes, inherit, with_prompts_of
from osic_jax.console import say
from osic_jax.data.fingerprint import describe_data
from osic_jax.data.records import Dataset, captions_of
from osic_jax.data.sources.check import usable
from osic_jax.data.sources.dataset import with_extra_train
from osic_jax.data.sources.splits import History, StoredSplit
from osic_jax.errors import OsicError
from osic_jax.metrics.match import open_matcher
from osic_jax.model.parameters import BACKBONE, Role
from osic_jax.pretrained.backbones import starting_backbone
from osic_jax.pretrained.language_models import open_language_model
from osic_jax.pretrained.locate import locate_pretrained
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.documents import Trust, require_trust
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained import NoSuchModel, TrainedModel, open_model
from osic_jax.runs.trained_on import TrainedOn
from osic_jax.text.tokens import Tokenizer
from osic_jax.text.words import Vocabulary
from osic_jax.training.loop import Setup
from osic_jax.training.memory import check_fits_memory
from osic_jax.training.new_words import StartingModel, carry_over, same_tokens
from osic_jax.training.objectives import frozen_model_names
from osic_jax.training.schedule import Schedule
from osic_jax.workflows.train.added_pictures import clear_for_new_round, has_added_pictures, starting_model
from osic_jax.workflows.train.checks import checked_mesh, checked_schedule, refuse_rise_of_rate, warn_if_unfinished
from osic_jax.workflows.train.data import (
    check_held_out,
    check_same_data,
    inherited_record,
    open_training_data,
    resumed_data,
)
from osic_jax.workflows.train.text import (
    blank_tokenizer,
    learn_tokenizer,
    refuse_other_tokenizer,
    with_sentences_like,
    with_usual_prompt,
)

_USED_SPLITS = ("train", "val")


class Plan(NamedTuple):
    setup: Setup
    checkpoint: Checkpoint
    found: Dataset  # The data as it was found, whose split is to be stored.


def plan(config: Config, run: RunFolder, trust: Trust) -> Plan:
    """Writes nothing."""
    config = config.with_absolute_paths()
    run.check_may_write()
    # A run without a checkpoint has nothing to lose, so it may start again with another config.
    if run.checkpoints.steps():
        return _resumed_run(config, run, trust)
    if config.train.init_from:
        return _run_from_model(config, run, trust)
    return _new_run(config, run, trust)


def prepare(config: Config, run: RunFolder, trust: Trust) -> tuple[Setup, Checkpoint]:
    """Readies the run's folder for its first or next checkpoint."""
    setup, checkpoint, found = plan(config, run, trust)
    recipe, params = setup.recipe, checkpoint.params
    if not setup.is_resumed:
        saves = max(1, setup.schedule.last_step // setup.schedule.steps_per_epoch)
        run.checkpoints.require_room_for_run(params, recipe.trainable(recipe.blueprint()), saves)
    setup.mesh.on_any_host(False)  # Every host has read the folder before one changes it.
    if setup.mesh.host == 0:
        if not setup.is_resumed:
            clear_for_new_round(run)
        run.write(recipe, StoredSplit.of(found) if found.split_is_ours else None)
        if setup.is_resumed:
            run.checkpoints.set_aside(after=checkpoint.step)
        else:
            run.write_start(setup.starting_model.recipe if setup.starting_model else None)
    say(
        f"{recipe.data['train']['images']:,} training and {recipe.data['val']['images']:,} validation images, "
        f"{len(recipe.tokenizer):,} tokens, {sum(p.size for p in params.values()) / 1e6:.1f}M parameters."
    )
    return setup, checkpoint


def _new_run(config: Config, run: RunFolder, trust: Trust) -> Plan:
    config.check()
    _load_components(config, trust, run.path)
    others = _open_frozen_models(config, trust)
    decoder = config.model.decoder
    language_model = None
    blank: Tokenizer
    if decoder.is_pretrained:
        refuse_other_tokenizer(config)
        language_model, blank, _ = open_language_model(decoder.name)
    else:
        blank = blank_tokenizer(config.data.tokenizer)
    mesh = checked_mesh(config)
    found = open_training_data(config.data, History())
    joined = with_extra_train(found, config.data, download=True)

    backbone, pretrained = starting_backbone(config.model.backbone)
    # Before the images are checked, which takes long. The vocabulary is not known yet, and is small beside the rest.
    draft = Recipe(config, backbone, blank if language_model else Vocabulary(), language_model=language_model)
    draft.check_input()
    check_fits_memory(draft.try_out(), draft.trainable(draft.blueprint()), mesh.memory() * mesh.devices)

    dataset = usable(joined, config.data, _USED_SPLITS)
    data = describe_data(dataset)
    dataset = draft.examples_of(dataset)
    config = with_usual_prompt(dataset.splits["train"], config)
    schedule = checked_schedule(config, len(dataset.splits["train"]))
    tokenizer = learn_tokenizer(config.data, captions_of(dataset.splits["train"]), blank, None)
    recipe = Recipe(config, backbone, tokenizer, data, TrainedOn.of(dataset.splits["train"]), language_model)
    params = recipe.first_weights(pretrained)
    if language_model:
        files = locate_pretrained(decoder.name, option="--config.model.decoder.name=FOLDER")
        params |= recipe.language_model_weights(decoder.name, files.weights)
    first = Checkpoint(0, params, {}, {})
    if config.code("model.decoder"):
        recipe.blueprint().bind(first.params).check_causal()
    return Plan(Setup(recipe, dataset, schedule, mesh, is_resumed=False, frozen_models=others), first, found)


def _run_from_model(config: Config, run: RunFolder, trust: Trust) -> Plan:
    source = _open_source(starting_model(config, run), trust)
    config = inherit(config, source.trained_with)
    config.check()
    dataclasses.replace(source.recipe, config=config).check_input()
    _load_components(config, trust, source.folder)
    others = _open_frozen_models(config, trust)
    learns_tokens = not config.train.continues
    blank = None
    if source.recipe.language_model:
        refuse_other_tokenizer(config)
    elif learns_tokens and "data.tokenizer" in config.explicit:
        blank = blank_tokenizer(config.data.tokenizer)
    mesh = checked_mesh(config)

    # Inheriting the split keeps the source's validation images out of training.
    inherited = inherited_record(source, config.data)
    history = History(source.history().stored, inherited=True, trained_on=inherited.pictures)
    found = open_training_data(config.data, history)
    dataset = usable(with_extra_train(found, config.data, download=True), config.data, _USED_SPLITS)
    check_held_out(source, inherited, dataset, config.data)
    data = describe_data(dataset)
    dataset = source.recipe.examples_of(dataset)
    config = with_usual_prompt(dataset.splits["train"], config)
    schedule = checked_schedule(config, len(dataset.splits["train"]))

    tokenizer = source.recipe.tokenizer
    if learns_tokens:
        captions = captions_of(dataset.splits["train"])
        if not others:  # A frozen model would not know new tokens.
            tokenizer = learn_tokenizer(config.data, captions, blank, tokenizer)
        config = with_sentences_like(captions, config)
    record = inherited | TrainedOn.of(dataset.splits["train"])
    recipe = dataclasses.replace(source.recipe, config=config, tokenizer=tokenizer, data=data, trained_on=record)
    params: dict[str, Any] = source.params
    if config.model.decoder.lora_rank != source.trained_with.model.decoder.lora_rank:
        fresh = recipe.first_weights(BACKBONE.select(params))
        params = params | {path: fresh[path] for path in recipe.blueprint().paths(Role.ADAPTER)}
    setup = Setup(recipe, dataset, schedule, mesh, is_resumed=False, frozen_models=others)
    planned = Plan(setup, Checkpoint(0, params, {}, {}), found)
    if not source.recipe.tokenizer.extends(tokenizer):
        return _with_new_tokens(planned, source.recipe)
    if learns_tokens:
        say("Kept all of the starting model's weights, and its tokens.")
    return planned


def _resumed_run(config: Config, run: RunFolder, trust: Trust) -> Plan:
    asked = config
    stored_config = run.config()
    config = with_prompts_of(config, stored_config)
    if config.train.init_from:
        config = inherit(config, stored_config, resuming=True)
    config.check()
    if lines := changes(config, stored_config):
        raise OsicError(
            "\n  ".join([f"{run} holds a run with another config:", *lines])
            + "\nGive the run's values to resume it, or another --workdir to start anew."
        )
    _load_components(config, trust, run.path)
    stored = run.recipe(trust)
    mesh = checked_mesh(config)

    found = open_training_data(config.data, run.history())
    dataset = resumed_data(found, config.data, stored)
    if has_added_pictures(config, dataset, stored, run, trust):
        # The first starting model may be gone, and a relative path to it would then pass for a hub id.
        return _run_from_model(asked.updated({"train.init_from": stored_config.train.init_from}), run, trust)
    data = describe_data(dataset)
    check_same_data(data, stored, run)
    dataset = stored.examples_of(dataset)
    schedule = checked_schedule(config, len(dataset.splits["train"]))

    checkpoint = run.checkpoints.resume()
    refuse_rise_of_rate(Schedule.of(stored_config, len(dataset.splits["train"])), schedule, checkpoint.step, run)
    recipe = dataclasses.replace(stored, config=config)
    setup = Setup(recipe, dataset, schedule, mesh, is_resumed=True, frozen_models=_open_frozen_models(config, trust))
    start = run.start(trust) if checkpoint.step == 0 else None
    planned = Plan(setup, checkpoint, found)
    return _with_new_tokens(planned, start) if start else planned


def _open_frozen_models(config: Config, trust: Trust) -> dict[str, TrainedModel]:
    return {option: open_model(name, trust=trust) for option, name in frozen_model_names(config.train).items()}


def _open_source(name: str, trust: Trust) -> TrainedModel:
    try:
        source = open_model(name, trust=trust)
    except NoSuchModel as error:
        stem = Path(name).name
        first = f"python main.py --config {stem}" if stem in bundled_names() else "a cross-entropy config"
        raise OsicError(
            f"{error}\nRun {first} first, or start from another model with --config.train.init_from=MODEL."
        ) from error
    warn_if_unfinished(source)
    return source


def _load_components(config: Config, trust: Trust, named_in: Path) -> None:
    require_trust(config.code(), trust, named_in)
    for component in config.components():
        component.load()
    if "match" in config.scst.rewards:
        open_matcher(config.scst.match_model)


def _with_new_tokens(planned: Plan, start: Recipe) -> Plan:
    """The plan's weights are still those of the starting model, which has the tokens of `start`."""
    setup, checkpoint, found = planned
    recipe, params = setup.recipe, checkpoint.params
    kept = same_tokens(start.tokenizer, recipe.tokenizer)
    say(
        f"Kept the starting model's weights, with those of {len(set(kept.values())):,} of its "
        f"{len(start.tokenizer):,} tokens. {len(recipe.tokenizer) - len(kept):,} tokens are new."
    )
    setup = dataclasses.replace(setup, starting_model=StartingModel.of(recipe.with_text_of(start), params))
    return Plan(setup, checkpoint._replace(params=carry_over(params, kept, recipe)), found)
