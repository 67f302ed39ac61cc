"""Refusals and warnings about a run's devices, its schedule and the run that it starts from."""

from osic_jax.config import Config
from osic_jax.console import say, warn
from osic_jax.devices import DeviceMesh, choose_precision, describe_devices
from osic_jax.errors import OsicError
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.trained import TrainedModel
from osic_jax.training.schedule import Schedule

_FEW_STEPS = 200
_MOST_RISE = 1.1  # Of the learning rate, at a resume.


def checked_mesh(config: Config) -> DeviceMesh:
    train = config.train
    mesh = DeviceMesh(train.shard_parameters)
    say(f"Training on {describe_devices()}, in {choose_precision(train.precision, mesh.device)}.")
    if train.expects_gpu and mesh.device.platform == "cpu":
        warn(
            "This recipe is meant for a GPU, and JAX found only a CPU, where it may take months. "
            "`pip install -r requirements.txt` installs the CUDA build; --config cpu_xe suits a CPU."
        )
    if train.batch_size % train.micro_batches:
        raise OsicError(
            f"train.batch_size ({train.batch_size}) must be a multiple of train.micro_batches ({train.micro_batches})."
        )
    if train.batch_size % mesh.devices:
        raise OsicError(
            f"train.batch_size ({train.batch_size}) must be a multiple of the number of devices ({mesh.devices}). "
            "CUDA_VISIBLE_DEVICES limits the devices."
        )
    return mesh


def checked_schedule(config: Config, images: int) -> Schedule:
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


def refuse_rise_of_rate(before: Schedule, now: Schedule, step: int, run: RunFolder) -> None:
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


def warn_if_unfinished(source: TrainedModel) -> None:
    if not source.run:
        return
    config = source.trained_with
    last = source.run.checkpoints.steps()[-1]
    planned = Schedule.of(config, source.recipe.training_examples).planned_steps
    if not source.run.checkpoints.info(last).get("finished"):
        warn(f"The run in {source.run} has not finished. Starting from its best weights so far.")
    elif last < planned and last == config.train.max_steps:
        warn(
            f"train.max_steps cut the run in {source.run} short, at step {last:,} of {planned:,}. "
            "Starting from its best weights; to finish it first, resume it without that key."
        )
