"""From a config and a folder to all that the loop needs. Whatever can be refused is refused here."""

from pathlib import Path
from typing import Any

from osic_jax.backbones import starting_backbone
from osic_jax.config import Config, bundled_names
from osic_jax.config.succession import as_begun, changes, inherit
from osic_jax.console import say, warn
from osic_jax.data.fingerprint import describe_data
from osic_jax.data.sources.check import usable
from osic_jax.data.sources.dataset import with_extra_train
from osic_jax.data.sources.stored_split import StoredSplit
from osic_jax.devices import Layout, choose_precision, describe_devices
from osic_jax.errors import OsicError
from osic_jax.runs.documents import Trust, require_trust
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained import NoSuchModel, TrainedModel, open_model
from osic_jax.runs.trained_on import TrainedOn
from osic_jax.text.words import Vocabulary
from osic_jax.training.memory import check_size
from osic_jax.training.new_words import Start, carry_over, same_tokens
from osic_jax.training.phase import Setup
from osic_jax.training.schedule import Schedule
from osic_jax.workflows.train.data import (
    check_held_out,
    check_same_data,
    history_for,
    inherited_record,
    open_training_data,
)
from osic_jax.workflows.train.text import blank_tokenizer, learn_tokenizer

_FEW_STEPS = 200
_MOST_RISE = 1.1  # Of the learning rate, at a resume.


def _open_source(name: str, trust: Trust) -> TrainedModel:
    try:
        source = open_model(name, trust=trust)
    except NoSuchModel as error:
        stem = Path(name).name
        first = f"python main.py --config {stem}" if stem in bundled_names() else "a cross-entropy config"
        raise OsicError(
            f"{error}\nRun {first} first, or start from another model with --config.train.init_from=MODEL."
        ) from error
    if source.run:
        config, last = source.trained_with, source.run.checkpoints.steps()[-1]
        planned = Schedule.of(config, source.recipe.data["train"]["images"]).planned_steps
        if not source.run.checkpoints.info(last).get("finished"):
            warn(f"The run in {source.run} has not finished. Starting from its best weights so far.")
        elif last < planned and last == config.train.max_steps:
            warn(
                f"train.max_steps cut the run in {source.run} short, at step {last:,} of {planned:,}. "
                "Starting from its best weights; to finish it first, resume it without that key."
            )
    return source


def _layout(config: Config) -> Layout:
    layout, train = Layout(config.train.shard_parameters), config.train
    say(f"Training on {describe_devices()}, in {choose_precision(train.precision, layout.device)}.")
    if train.expects_gpu and layout.device.platform == "cpu":
        warn(
            "This recipe is meant for a GPU, and JAX found only a CPU, where it may take months. "
            "`pip install -r requirements.txt` installs the CUDA build; --config cpu_xe suits a CPU."
        )
    if train.batch_size % train.micro_batches:
        raise OsicError(
            f"train.batch_size ({train.batch_size}) must be a multiple of train.micro_batches ({train.micro_batches})."
        )
    if train.batch_size % layout.devices:
        raise OsicError(
            f"train.batch_size ({train.batch_size}) must be a multiple of the number of devices ({layout.devices}). "
            "CUDA_VISIBLE_DEVICES limits the devices."
        )
    return layout


def _schedule(config: Config, images: int) -> Schedule:
    if images < config.train.batch_size:
        raise OsicError(f"train.batch_size ({config.train.batch_size}) exceeds the {images} training images.")
    schedule = Schedule.of(config, images)
    if 2 * schedule.warmup_steps > schedule.last_step:
        warn(
            f"The warm-up ({schedule.warmup_steps:,} steps) covers most of this run ({schedule.last_step:,}). "
            "Set --config.train.warmup_steps lower."
        )
    if schedule.planned_steps < _FEW_STEPS and not config.train.init_from:
        warn(
            f"This run has only {schedule.planned_steps} steps, too few to learn much. "
            f"Set --config.train.epochs={-(-_FEW_STEPS // schedule.steps_per_epoch)} or more."
        )
    return schedule


def _refuse_jump(before: Schedule, now: Schedule, step: int, run: RunFolder) -> None:
    """More epochs stretch a cosine, and so lift the rate of a run that is well down it."""
    if now.planned_steps == before.planned_steps:
        return
    old_rate, new_rate = (float(schedule.learning_rate(max(step - 1, 0))) for schedule in (before, now))
    if new_rate > _MOST_RISE * old_rate:
        raise OsicError(
            f"train.epochs={now.options.epochs} would lift the learning rate of the run in {run} from {old_rate:.2g} "
            f"to {new_rate:.2g} at step {step:,}, since its schedule is for {before.options.epochs} epochs.\n"
            f"Keep train.epochs={before.options.epochs} to resume it. To train longer, use another --workdir: from the "
            f"start, or from its weights with --config.train.init_from={run} and a lower --config.train.learning_rate."
        )


def _with_new_tokens(recipe: Recipe, first: Recipe, params: dict[str, Any]) -> tuple[Start, dict[str, Any]]:
    """`params` are the starting model's, which has the tokens of `first`."""
    old, new = first.tokenizer, recipe.tokenizer
    kept = same_tokens(old, new)
    say(
        f"Kept the starting model's weights, with those of {len(set(kept.values())):,} of its {len(old):,} tokens. "
        f"{len(new) - len(kept):,} tokens are new."
    )
    return Start.of(recipe.speaking_as(first), params), carry_over(params, kept, len(new), recipe.config.seed)


def prepare(config: Config, run: RunFolder, trust: Trust) -> Setup:
    """Writes the run's config, and nothing else."""
    config = config.with_absolute_paths()
    run.check_may_write()
    # A run without a checkpoint has nothing to lose, so it may start again with another config.
    stored = run.config() if run.checkpoints.steps() else None
    source = _open_source(config.train.init_from, trust) if config.train.init_from and not stored else None
    if config.train.init_from:
        config = inherit(config, stored or source.trained_with, bool(stored))  # type: ignore[union-attr]
    config = as_begun(config, stored) if stored else config
    config.check()
    if stored and (lines := changes(config, stored)):
        raise OsicError(
            "\n  ".join([f"{run} holds a run with another config:", *lines])
            + "\nGive the run's values to resume it, or another --workdir to start anew."
        )
    require_trust(config.code(), trust, source.folder if source else run.path)
    for component in config.components():
        component.load()
    known = source.recipe if source else run.recipe(trust) if stored else None
    learns_text = not stored and config.train.objective != "scst"
    is_asked = learns_text and (not source or "data.tokenizer" in config.given)
    blank, layout = blank_tokenizer(config.data.tokenizer) if is_asked else None, _layout(config)

    inherited = inherited_record(source, config.data) if source else TrainedOn(complete=True)
    found = open_training_data(config.data, history_for(run if stored else None, source, inherited))
    joined = with_extra_train(found, config.data, download=True)
    if not known:
        backbone, pretrained = starting_backbone(config.model.backbone)
        # Before the images are checked, which takes long. The vocabulary is not known yet, and is small beside this.
        check_size(Recipe(config, backbone, Vocabulary()).try_out(), layout.memory() * layout.devices)
    dataset = usable(joined, config.data, ("train", "val"), known.data if stored and known else None)
    data = describe_data(dataset)
    if stored and known:
        check_same_data(data, known, run)
    if source:
        check_held_out(source, inherited, dataset, config.data)
    record = known.trained_on if stored and known else inherited | TrainedOn.of(dataset.splits["train"])
    schedule = _schedule(config, data["train"]["images"])

    resumed, start = run.checkpoints.resume() if stored else None, None
    if stored and resumed:
        _refuse_jump(Schedule.of(stored, data["train"]["images"]), schedule, resumed.step, run)
    tokenizer: Any = known and known.tokenizer
    if learns_text:
        captions = [text for record in dataset.splits["train"] for text in record.captions]
        tokenizer = learn_tokenizer(config.data, captions, blank, tokenizer)
    if known:
        recipe, params = Recipe(config, known.backbone, tokenizer, data, record), (resumed or source).params  # type: ignore[union-attr]
        first = source.recipe if source else run.start(trust) if resumed and resumed.step == 0 else None
        if first and not first.tokenizer.extends(tokenizer):
            start, params = _with_new_tokens(recipe, first, params)
        elif source and learns_text:
            say("Kept all of the starting model's weights, and its tokens.")
    else:
        recipe = Recipe(config, backbone, tokenizer, data, record)
        params = recipe.first_weights(pretrained)

    if not resumed:
        run.checkpoints.require_room_for_run(params, saves=max(1, schedule.last_step // schedule.steps_per_epoch))
    layout.on_any_host(False)  # Every host has read the folder before one changes it.
    if layout.host == 0:
        run.write(recipe, StoredSplit.of(found) if found.split_is_ours else None)
        if resumed:
            run.checkpoints.set_aside(after=resumed.step)
        else:
            run.write_start(start.recipe if start else None)
    say(
        f"{data['train']['images']:,} training and {data['val']['images']:,} validation images, "
        f"{len(recipe.tokenizer):,} tokens, {sum(p.size for p in params.values()) / 1e6:.1f}M parameters."
    )
    return Setup(recipe, dataset, schedule, layout, params, resumed, start)
