"""flickr8k-dinov2's second stage: self-critical training after cpu_xe_long.

    python main.py --config cpu_scst_long [--config.train.init_from=RUN]

On Flickr8k it takes 11 minutes on one core of a Zen 5, and raises dev CIDEr from 70 to 78.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("cpu_scst")
    config.train.init_from = "runs/cpu_xe_long"
    config.train.epochs = 10
    config.train.batch_size = 32
    config.train.learning_rate = 2e-4  # With Adam: here Muon does worse.
    config.train.validations_per_epoch = 1
    config.decode.length_penalty = 1.0  # About 1.4 points of CIDEr. A wider beam adds none.
    return config
