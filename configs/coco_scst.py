"""The paper's self-critical stage on COCO. Its model and data are those of the coco_xe run.

    python main.py --config coco_scst [--config.train.init_from=RUN]

212,400 steps, on a GPU. The paper reports CIDEr 137.2 on the test split; we have not run it. Its captions are
sampled; docs/model.md says why they don't come from beam search.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config()
    config.train.objective = "scst"
    config.train.init_from = "runs/coco_xe"
    config.train.learning_rate = 4e-5
    config.train.decay_after = (4, 8, 12)
    config.train.validations_per_epoch = 4
    config.scst.temperature = 0.7  # At 1, label smoothing leaves too many random words in the samples.
    return config
