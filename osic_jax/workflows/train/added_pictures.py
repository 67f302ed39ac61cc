"""A fine-tuning run whose data has grown goes on from its own model, in a new round."""

from osic_jax.config import Config
from osic_jax.console import say
from osic_jax.data.fingerprint import describe_data
from osic_jax.data.records import Dataset
from osic_jax.runs.documents import Trust
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.migrations import trained_on
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.rounds import archive_round, earlier_rounds, remove_results
from osic_jax.runs.trained import open_model


def takes_added_pictures(config: Config) -> bool:
    return bool(config.train.init_from) and not config.train.continues


def has_added_pictures(config: Config, dataset: Dataset, stored: Recipe, run: RunFolder, trust: Trust) -> bool:
    """Returns whether the run's data has grown. Data that lacks most of its pictures is other data."""
    if not takes_added_pictures(config) or describe_data(dataset) == stored.data:
        return False
    known = trained_on(open_model(run.path, trust=trust), config.data).pictures.keys()
    train = {record.digest for record in dataset.splits["train"] if record.digest}
    growth = {split: len(dataset.splits[split]) - was["images"] for split, was in stored.data.items()}
    # Only the count shows an added picture that the starting model was trained on.
    added = max(len(train - known), growth["train"]) + max(0, growth["val"])
    if not added or 2 * len(train & known) < stored.data["train"]["images"]:
        return False
    say(f"New pictures since the run in {run} began: {added:,}. A new round starts from its model.")
    return True


def starting_model(config: Config, run: RunFolder) -> str:
    """Returns the model that a new round starts from. The last round may have stopped before its first checkpoint."""
    if run.checkpoints.steps():
        return str(run.path.absolute())
    rounds = earlier_rounds(run)
    if rounds and takes_added_pictures(config) and rounds[-1].config().train.init_from == config.train.init_from:
        return str(rounds[-1].path.absolute())
    return config.train.init_from


def clear_for_new_round(run: RunFolder) -> None:
    if run.checkpoints.steps():
        say(f"The run so far is kept in {archive_round(run)}")
    if earlier_rounds(run):
        remove_results(run)
