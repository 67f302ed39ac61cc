"""The training loop, for every objective. The host waits for a card only to log, validate or save."""

import contextlib
import signal
import time
from dataclasses import dataclass
from typing import Any

import jax

from osic_jax.console import progress, say, warn
from osic_jax.data.pipeline import Pixels
from osic_jax.data.records import Dataset
from osic_jax.devices import Layout
from osic_jax.errors import OsicError
from osic_jax.model.paths import HEAD
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.logs import MetricsLog
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.validations import Validation, prune_validations, write_validation
from osic_jax.training.clock import ClockWithoutCompiling
from osic_jax.training.inputs import batches_on_devices, inputs_of
from osic_jax.training.new_words import StartingModel
from osic_jax.training.schedule import Schedule
from osic_jax.training.state import totals_of
from osic_jax.training.stopping import Interrupted, Patience, listening_for_stop, until_stopped
from osic_jax.training.trainer import Trainer
from osic_jax.training.validation import Validator
from osic_jax.training.word_meanings import with_meanings


@dataclass
class Setup:
    recipe: Recipe
    dataset: Dataset
    schedule: Schedule
    layout: Layout
    checkpoint: Checkpoint  # To go on from. A new run's has only the weights.
    is_resumed: bool
    starting_model: StartingModel | None = None


class Loop:
    def __init__(self, setup: Setup, run: RunFolder) -> None:
        self.setup = setup
        self.options = setup.recipe.config.train
        self.schedule = setup.schedule
        self.layout = setup.layout
        self.folder = run
        self.step = setup.checkpoint.step
        self.saved_step = self.step if setup.is_resumed else None
        self.patience = Patience(self.options, setup.checkpoint.info)
        self.log = MetricsLog(run.path, self.saved_step, setup.recipe.config) if self.layout.host == 0 else None
        self.best_captions: list[str] | None = None
        self._best = (-1.0, -1, [""])  # The best validation since this process began: CIDEr, step and captions.
        self._learning_rate = jax.jit(self.schedule.learning_rate)
        self._progress_note = "compiling"
        self._skipped = 0

    @property
    def finished(self) -> bool:
        return self.patience.has_run_out or self.step >= self.schedule.last_step

    def run(self) -> bool:
        """False if there was nothing left to do."""
        first_step = self.step
        last_step = self.schedule.last_step
        checkpoints = self.folder.checkpoints
        if self.setup.is_resumed:
            say("This run has finished." if self.finished else f"Resuming from step {self.step:,} of {last_step:,}.")
        with self.log or contextlib.nullcontext():
            try:
                while not self.finished:
                    self.load_trainer()
                    is_waiting = self.step < self.schedule.unfreeze_step
                    self.train_until(min(self.schedule.unfreeze_step, last_step) if is_waiting else last_step)
                    if not self.finished:
                        self.unload_trainer()
            finally:
                checkpoints.wait()
        if (best := checkpoints.best()) is not None:
            cider = checkpoints.info(best)["cider"]
            say(f"The best validation CIDEr is {cider:.1f}, at step {best:,}. The run is in {self.folder}")
            if best == 0:
                warn("Training did not beat the starting model, so the run gives that. --checkpoint last is the other.")
            self.best_captions = self._best[2] if self._best[1] == best else None
        return first_step < self.step

    def load_trainer(self) -> None:
        """Moves the setup's checkpoint to the devices. What trains stays the same until the backbone is unfrozen."""
        setup = self.setup
        references = [record.captions for record in setup.dataset.splits["train"]]
        memory = self.layout.memory()
        self.trainer = trainer = Trainer(setup.recipe, references, self.schedule, self.layout, memory, self.step)
        say(
            f"The backbone {'is frozen' if trainer.backbone_is_frozen else 'trains'}, with "
            f"train.remat={trainer.plan.remat} and train.micro_batches={trainer.plan.micro_batches}: "
            f"about {trainer.plan.estimate / 1e9:.1f} of {memory / 1e9:.1f} GB."
        )
        if self.options.extra_loss:
            trainer.try_step()
        frozen = trainer.frozen(setup.checkpoint.params)
        self.folder.checkpoints.store_frozen(frozen)
        self.train_inputs, self.val_inputs = inputs_of(trainer, setup.dataset, frozen)
        self.validator = Validator(setup.recipe, trainer, setup.dataset.splits["val"], self.val_inputs)
        # With cached features the devices have no use for the backbone.
        self.frozen = self.layout.put_state(frozen if isinstance(self.val_inputs, Pixels) else HEAD.select(frozen))
        if setup.starting_model and self.step == 0:
            say("Matching the new tokens to the starting model's own, by what it says of the training pictures.")
            pictures = (setup.dataset.splits["train"], self.train_inputs)
            params = with_meanings(setup.checkpoint.params, self.frozen, setup.starting_model, trainer, *pictures)
            setup.checkpoint = setup.checkpoint._replace(params=params)
        self.state = self.layout.put_state(trainer.first_state(setup.checkpoint))
        # The host keeps only what a second trainer will need.
        will_unfreeze = self.step < self.schedule.unfreeze_step < self.schedule.last_step
        setup.checkpoint = Checkpoint(self.step, frozen if will_unfreeze else {}, {}, {})

    def unload_trainer(self) -> None:
        params = self.setup.checkpoint.params | self.weights()
        optimiser = self.state.stored_optimiser(self.trainer.optimiser)
        self.setup.checkpoint = Checkpoint(self.step, params, optimiser, self.read_counters())
        del self.state, self.frozen  # The next trainer needs their room on the devices.

    def train_until(self, stop: int) -> None:
        layout = self.layout
        checkpoints = self.folder.checkpoints
        steps = range(self.step, stop)
        self._timed_from = (time.monotonic(), self.step)
        with (
            listening_for_stop() as request,
            batches_on_devices(
                self.trainer, self.train_inputs, self.frozen, steps, self.setup.dataset.may_skip
            ) as batches,
            ClockWithoutCompiling() as clock,
            progress("Training", self.schedule.last_step, self.step, clock=clock) as advance,
        ):
            if self.saved_step is None and self.options.init_from:
                self.record(validate=True)  # The weights that later ones have to beat.
            for batch in until_stopped(batches, request):
                if layout.device.platform == "cpu":  # JAX queues 32 steps, and a stop would wait minutes for them.
                    self.state.counters.step.block_until_ready()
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
                if (logs or layout.hosts == 1) and layout.on_any_host(must_stop):
                    break
            if self.step < stop or layout.on_any_host(bool(request.signal)):
                self.save()
                checkpoints.wait()
                say(f"Stopped, with step {self.saved_step} saved. Run the same command again to resume.")
                raise Interrupted(128 + (request.signal or signal.SIGTERM))

    def read_counters(self) -> dict[str, Any]:
        """Also stops a run that has diverged, or whose reward has failed, before it can save anything."""
        fetched = jax.device_get((self.state.counters._asdict(), self.state.totals))
        counters, totals = jax.tree.map(lambda x: x.item(), fetched)
        failure = self.trainer.objective.failure
        if self.layout.on_any_host(failure is not None):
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
            line["val_cider"] = validation.cider
            when = f"Epoch {line['epoch']:.4g}, step {self.step:,}" if self.step else "The starting model"
            say(f"{when}: validation CIDEr {line['val_cider']:.1f}")
            self.patience.note(self.step, line["val_cider"])
        if self.log:
            self.log.write(line)
        if validate:
            self.save_validated(validation)
        self._timed_from = (time.monotonic(), self.step)

    def save_validated(self, validation: Validation) -> None:
        """A run from a trained model also keeps the captions, to be compared with that model's."""
        keeps_captions = self.options.init_from and self.layout.host == 0
        if keeps_captions:
            write_validation(self.folder, self.step, validation)  # First, so that no checkpoint lacks them.
        self.save(validation.cider)
        if keeps_captions:
            prune_validations(self.folder, saving=self.step)
        self._best = max(self._best, (validation.cider, self.step, validation.captions))

    def training_figures(self) -> dict[str, float]:
        """Means over the steps since the last line."""
        counters, totals = self.read_counters().values()
        metrics = self.trainer.objective.metrics
        since, first_step = self._timed_from
        speed = (self.step - first_step) * self.options.batch_size / (time.monotonic() - since)
        self.state = self.state._replace(totals=self.layout.put_state(totals_of(metrics, {})))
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
        """Those that aren't frozen. Step 0 is the starting model as it was, with its own tokens."""
        start = self.setup.starting_model
        weights = self.state.weights(self.trainer.optimiser)
        return weights | self.layout.put_state(start.token_weights) if start and self.step == 0 else weights

    def validate(self) -> Validation:
        validator = self.validator
        if self.setup.starting_model and self.step == 0:
            records = self.setup.dataset.splits["val"]
            validator = Validator(self.setup.starting_model.recipe, self.trainer, records, self.val_inputs)
        return validator(self.frozen | self.layout.put_state(self.weights()))

    def save(self, cider: float | None = None) -> None:
        if self.saved_step == self.step:
            return
        info = self.read_counters()
        info |= {"cider": cider, "finished": self.finished, "peak": self.patience.peak, "stale": self.patience.stale}
        # Weights that keep giving non-finite losses must not push sound checkpoints out.
        if info["counters"]["skipped_in_a_row"] <= 1:
            optimiser = self.state.stored_optimiser(self.trainer.optimiser)
            self.folder.checkpoints.save(self.step, self.weights(), optimiser, info)
            self.saved_step = self.step
