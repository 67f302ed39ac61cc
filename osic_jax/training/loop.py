"""The training loop, for every objective. The host waits for a card only to log, validate or save."""

import contextlib
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from osic_jax.console import progress, say, warn, working
from osic_jax.data.pipeline import Inputs
from osic_jax.data.records import Dataset
from osic_jax.devices import DeviceMesh
from osic_jax.errors import OsicError
from osic_jax.heap import release_stranded_memory
from osic_jax.model.parameters import HEAD
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.documents import write_recipe
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.logs import MetricsLog
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained import TrainedModel
from osic_jax.runs.validations import Validation, prune_validations, read_validation, write_validation
from osic_jax.training.clock import ClockWithoutCompiling
from osic_jax.training.inputs import batches_on_devices, familiar_after, inputs_of
from osic_jax.training.new_words import MOST_DRAFTS, StartingModel, link_tokens, moved_to_meanings
from osic_jax.training.schedule import Schedule
from osic_jax.training.selection import Patience, drafted_images, standing
from osic_jax.training.state import Frozen, totals_of
from osic_jax.training.stopping import Interrupted, listening_for_stop, until_stopped
from osic_jax.training.trainer import Trainer
from osic_jax.training.validation import Validator


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a run."""

    recipe: Recipe
    dataset: Dataset
    schedule: Schedule
    mesh: DeviceMesh
    is_resumed: bool
    starting_model: StartingModel | None = None  # If its tokens are not the run's.
    frozen_models: Mapping[str, TrainedModel] = field(default_factory=dict)  # Those that the objective names.


class Loop:
    def __init__(self, setup: Setup, checkpoint: Checkpoint, run: RunFolder) -> None:
        """It goes on from `checkpoint`. That of a new run has only the weights."""
        self.setup = setup
        self.options = setup.recipe.config.train
        self.schedule = setup.schedule
        self.mesh = setup.mesh
        self.folder = run
        self.step = checkpoint.step
        self.saved_step = self.step if setup.is_resumed else None
        self.patience = Patience(self.options.patience, checkpoint.info)
        self.log = MetricsLog(run.path, self.saved_step, setup.recipe.config) if self.mesh.host == 0 else None
        self.val_captions: dict[int, list[str]] = {}  # Of the kept checkpoints that this process validated, by step.
        self._on_host = checkpoint
        self._judged_by = checkpoint.info.get("judged_by", self.options.select_by)
        self._start = read_validation(run, 0) if setup.is_resumed else None
        self._learning_rate = jax.jit(self.schedule.learning_rate)
        self._progress_note = "compiling"
        self._skipped = 0

    @property
    def finished(self) -> bool:
        return self.patience.has_run_out or self.step >= self.schedule.last_step

    def run(self) -> bool:
        """Returns False if there was nothing left to do."""
        first_step = self.step
        last_step = self.schedule.last_step
        checkpoints = self.folder.checkpoints
        if self.setup.is_resumed:
            say("This run has finished." if self.finished else f"Resuming from step {self.step:,} of {last_step:,}.")
        with self.log or contextlib.nullcontext():
            try:
                while not self.finished:
                    with working("Preparing the training step"):
                        self.load_trainer()
                    is_waiting = self.step < self.schedule.unfreeze_step
                    self.train_until(min(self.schedule.unfreeze_step, last_step) if is_waiting else last_step)
                    if not self.finished:
                        self.unload_trainer()
            finally:
                checkpoints.wait()
        if (best := checkpoints.best()) is not None:
            cider = checkpoints.info(best)["cider"]
            say(f"The best checkpoint is step {best:,}, with validation CIDEr {cider:.1f}. The run is in {self.folder}")
            if best == 0:
                warn("Training did not beat the starting model, so the run gives that. --checkpoint last is the other.")
        return first_step < self.step

    def load_trainer(self) -> None:
        """Moves the weights to the devices. What trains stays the same until the backbone is unfrozen."""
        setup, checkpoint = self.setup, self._on_host
        splits = setup.dataset.splits
        memory = self.mesh.memory()
        others = {name: model.recipe for name, model in setup.frozen_models.items()}
        trainer = Trainer(setup.recipe, splits["train"], self.schedule, self.mesh, memory, self.step, others)
        self.trainer = trainer
        say(
            f"The backbone {'is frozen' if trainer.backbone_is_frozen else 'trains'}, with "
            f"train.remat={trainer.plan.remat} and train.micro_batches={trainer.plan.micro_batches}: "
            f"about {trainer.plan.estimate / 1e9:.1f} of {memory / 1e9:.1f} GB."
        )
        if self.options.extra_loss or setup.recipe.config.code("train.objective"):
            trainer.try_step()
        if self._judged_by == "auto":
            self._judged_by = trainer.objective.judged_by
        self.validator = Validator(setup.recipe, trainer, splits["val"], self._judged_by)

        frozen = trainer.frozen(checkpoint.params)
        self.folder.checkpoints.store_frozen(frozen)
        self.inputs = inputs = inputs_of(trainer, setup.dataset, frozen, setup.frozen_models)
        if self.step == 0 and not setup.is_resumed and self.mesh.host == 0:
            familiar = familiar_after(setup.recipe, inputs.train, len(splits["train"]))
            write_recipe(self.folder.path, replace(setup.recipe, familiar=familiar))
        models = {
            name: _in_use(model.params, inputs.frozen_models[name]) for name, model in setup.frozen_models.items()
        }
        self.frozen = self.mesh.put_state(Frozen(_in_use(frozen, inputs.val), models, dict(trainer.objective.weights)))
        if setup.starting_model and self.step == 0:
            checkpoint = checkpoint._replace(params=self._with_meanings(checkpoint.params, setup.starting_model))
        self.state = self.mesh.put_state(trainer.first_state(checkpoint))
        # The host keeps only what a second trainer will need.
        will_unfreeze = self.step < self.schedule.unfreeze_step < self.schedule.last_step
        self._on_host = Checkpoint(self.step, frozen if will_unfreeze else {}, {}, {})

    def unload_trainer(self) -> None:
        optimiser = self.state.stored_optimiser(self.trainer.optimiser)
        self._on_host = Checkpoint(self.step, self._on_host.params | self.weights(), optimiser, self.read_counters())
        del self.state, self.frozen  # The next trainer needs their room on the devices.

    def _with_meanings(self, params: dict[str, Any], start: StartingModel) -> dict[str, Any]:
        say("Matching the new tokens to the starting model's own, by what it says of the training pictures.")
        recipe, records = self.setup.recipe, self.setup.dataset.splits["train"]
        stride = -(-len(records) // MOST_DRAFTS)
        not_frozen = {path: params[path] for path in params.keys() - self.trainer.frozen(params).keys()}
        weights = self.frozen.params | self.mesh.put_state(not_frozen | start.token_weights)
        drafts = self._validator_of(start).decoder(weights, self.inputs.train, range(0, len(records), stride))
        links = link_tokens(drafts, records[::stride], start.recipe.tokenizer, recipe.tokenizer)
        moved = moved_to_meanings(params, start, links, recipe)
        return params | {path: table for path, table in moved.items() if path in self.trainer.trained}

    def _validator_of(self, start: StartingModel) -> Validator:
        return Validator(start.recipe, self.trainer, self.setup.dataset.splits["val"], self._judged_by)

    def train_until(self, stop: int) -> None:
        mesh = self.mesh
        checkpoints = self.folder.checkpoints
        steps = range(self.step, stop)
        self._timed_from = (time.monotonic(), self.step)
        with (
            listening_for_stop() as request,
            batches_on_devices(self.trainer, self.inputs, steps, self.setup.dataset.may_skip) as batches,
            ClockWithoutCompiling() as clock,
            progress("Training", self.schedule.last_step, self.step, clock=clock) as advance,
        ):
            if self.saved_step is None and self.options.init_from:
                self.record(validate=True)  # The weights that later ones have to beat.
            for batch in until_stopped(batches, request):
                if mesh.device.platform == "cpu":  # JAX queues 32 steps, and a stop would wait minutes for them.
                    self.state.counters.step.block_until_ready()
                    release_stranded_memory()
                self.state = self.trainer.step(self.state, self.frozen, batch)
                self.step += 1

                checkpoints.wait(only_if_done=True)
                validates = self.schedule.validates_at(self.step)
                logs = validates or self.step == 1 or self.step % self.options.log_every == 0
                if logs:
                    self.record(validates)
                if self.step % self.options.checkpoint_every == 0:
                    self.save()
                advance(note=self._progress_note)
                if self.patience.has_run_out:
                    say(f"{self.patience.stale} validations in a row were no better, so training ends here.")
                    return
                # Hosts must stop at the same step, and asking them all is a wait.
                must_stop = bool(request.signal or self.trainer.objective.failure)
                if (logs or mesh.hosts == 1) and mesh.on_any_host(must_stop):
                    break
            if self.step < stop or mesh.on_any_host(bool(request.signal)):
                self.save()
                checkpoints.wait()
                say(f"Stopped, with step {self.saved_step} saved. Run the same command again to resume.")
                raise Interrupted(128 + (request.signal or signal.SIGTERM))

    def read_counters(self) -> dict[str, Any]:
        """Also stops a run that has diverged, or whose reward has failed, before it can save anything."""
        fetched = jax.device_get((self.state.counters._asdict(), self.state.totals))
        counters, totals = jax.tree.map(lambda x: x.item(), fetched)
        failure = self.trainer.objective.failure
        if self.mesh.on_any_host(failure is not None):
            raise failure or OsicError("The reward failed on another host, whose own message gives the cause.")
        # A run that ends on a streak has no steps left in which to recover.
        limit = min(self.step, 2) if self.step == self.schedule.last_step else self.options.max_skipped_steps
        if counters["skipped_in_a_row"] >= min(limit, self.options.max_skipped_steps):
            saved = self.saved_step
            kept = "There is no checkpoint." if saved is None else f"Step {saved:,} is saved and sound."
            raise OsicError(
                f"The loss or its gradient was not finite for {counters['skipped_in_a_row']} steps in a row, up to "
                f"step {self.step:,}. {kept}\nTry --config.train.precision=float32, or a lower "
                "--config.train.learning_rate in a new --workdir."
            )
        return {"counters": counters, "totals": totals}

    def record(self, validate: bool) -> None:
        """Writes this step's line of the log. A validation also saves."""
        line = {"step": self.step, "time": time.time(), "epoch": self.step / self.schedule.steps_per_epoch}
        if self.step:
            line |= self.training_figures()
        if validate:
            validation = self.validate()
            means = {name: float(values.mean()) for name, values in validation.by_image.items()}
            line |= {f"val_{name.lower()}": mean for name, mean in means.items()}
            when = f"Epoch {line['epoch']:.4g}, step {self.step:,}" if self.step else "The starting model"
            other = "".join(f", {name} {mean:.3f}" for name, mean in means.items() if name != "CIDEr")
            say(f"{when}: validation CIDEr {validation.cider:.1f}{other}")
        if self.log:
            self.log.write(line)
        if validate:
            self.save_validated(validation)
        self._timed_from = (time.monotonic(), self.step)

    def save_validated(self, validation: Validation) -> None:
        """A run from a trained model also keeps the captions, to be compared with that model's."""
        score = self.step if self._judged_by == "last" else validation.score
        is_fine_tune = self._judged_by == "form" and not self.options.continues
        if self.step:
            self.patience.note(score, len(validation.missing_form))
        else:
            references = [record.captions for record in self.setup.dataset.splits["val"]]
            drafted = drafted_images(validation.captions, references) if is_fine_tune else ()
            self._start = validation = validation._replace(drafted=drafted)
        start = self._start if is_fine_tune and self.step else None
        keeps_captions = self.options.init_from and self.mesh.host == 0
        if keeps_captions:
            write_validation(self.folder, self.step, validation)  # First, so that no checkpoint lacks them.
        self.save({"cider": validation.cider, "score": score, "standing": standing(validation, start)})
        if keeps_captions:
            prune_validations(self.folder, saving=self.step)
        kept = self.val_captions.keys() & self.folder.checkpoints.steps()
        self.val_captions = {step: self.val_captions[step] for step in kept} | {self.step: validation.captions}

    def training_figures(self) -> dict[str, float]:
        """Returns the means over the steps since the last line."""
        counters, totals = self.read_counters().values()
        metrics = self.trainer.objective.metrics
        since, first_step = self._timed_from
        speed = (self.step - first_step) * self.options.batch_size / (time.monotonic() - since)
        self.state = self.state._replace(totals=self.mesh.put_state(totals_of(metrics, {})))
        updates = totals.pop("updates")
        figures = {name: total / updates if updates else float("nan") for name, total in totals.items()}
        figures |= {"learning_rate": float(self._learning_rate(self.step - 1)), "images_per_second": speed}
        # In float16 a skip now and then is how the loss scale finds its level.
        if counters["skipped"] > self._skipped and self.trainer.compute.dtype != "float16":
            warn(f"{counters['skipped']} updates so far were skipped, as their loss or gradient was not finite.")
        figures["skipped_steps"] = self._skipped = counters["skipped"]
        self._progress_note = f"{metrics[0]} {figures[metrics[0]]:.3f}  {speed:.1f} images/s"
        return figures

    def weights(self) -> dict[str, Any]:
        """Returns the weights that aren't frozen. Step 0 is the starting model as it was, with its own tokens."""
        start = self.setup.starting_model
        weights = self.state.weights(self.trainer.optimiser)
        return weights | self.mesh.put_state(start.token_weights) if start and self.step == 0 else weights

    def validate(self) -> Validation:
        start = self.setup.starting_model
        validator = self._validator_of(start) if start and self.step == 0 else self.validator
        return validator(self.frozen.params | self.mesh.put_state(self.weights()), self.inputs.val)

    def save(self, scores: Mapping[str, Any] | None = None) -> None:
        if self.saved_step == self.step:
            return
        info = self.read_counters() | self.patience.to_json() | dict(scores or {})
        info |= {"finished": self.finished, "judged_by": self._judged_by}
        # Weights that keep giving non-finite losses must not push sound checkpoints out.
        if info["counters"]["skipped_in_a_row"] <= 1:
            optimiser = self.state.stored_optimiser(self.trainer.optimiser)
            self.folder.checkpoints.save(self.step, self.weights(), optimiser, info)
            self.saved_step = self.step


def _in_use(params: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """With cached features the devices have no use for the backbone."""
    return HEAD.select(params) if inputs.is_cached else params
