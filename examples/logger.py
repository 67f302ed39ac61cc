"""A logger: sends each line of metrics.jsonl to Weights & Biases. It needs `pip install wandb`.

    osic --config cpu_xe --config.data.path=FOLDER --config.train.logger=examples.logger:WeightsAndBiases

It only writes to the run's folder, for `wandb sync`, unless you add --config.train.logger_options.mode=online.
"""

from pathlib import Path

import wandb
from ml_collections import ConfigDict


class WeightsAndBiases:
    def __init__(self, config: ConfigDict, workdir: Path, project: str = "osic", mode: str = "offline") -> None:
        # Each resume is a run of its own there, and the group joins them.
        self.run = wandb.init(project=project, group=workdir.name, config=config.to_dict(), dir=workdir, mode=mode)

    def __call__(self, line: dict[str, float | None]) -> None:
        self.run.log(line, step=line["step"])

    def close(self) -> None:
        self.run.finish()
